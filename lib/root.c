#include "root.h"

#include <inttypes.h>

#include "base/descriptor.h"
#include "base/fork.h"

s3ckpt_status root_enter(const s3ckpt_root *root, struct cancel *cancel, s3ckpt_error *error)
{
    if (!root)
        return fail(error, S3CKPT_INVALID, "the root is NULL");
    if (root->process != process_identity())
        return fail(error, S3CKPT_INVALID, "this root was opened before a fork; open another in the child");
    descriptors_reserve_standard();
    *cancel = (struct cancel){
        .interrupted = root->options.interrupted, .user = root->options.user, .owner = pthread_self()};
    return S3CKPT_OK;
}

const s3ckpt_options *root_options(const s3ckpt_root *root)
{
    return &root->options;
}

struct log *root_log(s3ckpt_root *root)
{
    return &root->log;
}

struct store *root_store(const s3ckpt_root *root)
{
    return root->store;
}

struct watchdog *root_watchdog(s3ckpt_root *root)
{
    return &root->watchdog;
}

s3ckpt_status root_run_each(s3ckpt_root *root, size_t count, indexed_work *work, void *user,
                            const struct call *call)
{
    return workers_each(root->network, count, work, user, call);
}

bool root_coordinates(const s3ckpt_root *root)
{
    return root->options.rank == root->options.coordinator;
}

s3ckpt_status root_name(const s3ckpt_root *root, int64_t step, const char *name, char folder[NAME_SIZE],
                        s3ckpt_error *error)
{
    if (name) {
        TRY(name_check(name, error));
        text_print(folder, NAME_SIZE, "%s", name);
    } else if (step < 0) {
        return fail(error, S3CKPT_INVALID, "the step is %" PRId64 "; give one of 0 or more, or a name", step);
    } else {
        name_of_step(root->name_template, step, folder);
    }
    return S3CKPT_OK;
}

size_t root_connections(const s3ckpt_root *root)
{
    return (size_t)(store_is_distant(root->store) ? root->options.connections : root->nearby_connections);
}
