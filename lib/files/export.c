#include "files/export.h"

#include <string.h>

#include "files/names.h"

#define MOST_MEMORY (512 * MIB)

void export_advance(struct exporter *exporter, uint64_t bytes)
{
    log_progress(&exporter->meter, &exporter->done, bytes, exporter->plan.bytes);
}

s3ckpt_status export_exists(const struct exporter *exporter, const struct output *output, s3ckpt_error *error)
{
    const char *folder = exporter->destination;
    return fail(error, S3CKPT_EXISTS, "%s%s%s already exists; choose another destination, or overwrite it",
                folder, text_ends(folder, "/") ? "" : "/", output->path);
}

bool export_may_resume(s3ckpt_status status)
{
    return status != S3CKPT_DAMAGED && status != S3CKPT_PRUNED && status != S3CKPT_TOO_NEW;
}

static bool has_globs(const char *const *globs, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!globs || !globs[i])
            return false;
    return true;
}

static s3ckpt_status check_options(s3ckpt_export_options *options, s3ckpt_error *error)
{
    s3ckpt_dtype dtype = options->dtype;
    if (dtype && dtype != S3CKPT_F32 && dtype != S3CKPT_BF16 && dtype != S3CKPT_F16)
        return fail(error, S3CKPT_INVALID, "an export converts to fp32, bf16 or fp16 only");
    if (options->world_size < 0 || options->rank < 0 || options->rank >= MAX(options->world_size, 1))
        return fail(error, S3CKPT_INVALID, "there is no rank %d in a world of %d; ranks count from 0",
                    options->rank, options->world_size);
    if (options->dim < -S3CKPT_MAX_DIMS || options->dim >= S3CKPT_MAX_DIMS)
        return fail(error, S3CKPT_INVALID, "no tensor has a dimension %d", options->dim);
    if (!has_globs(options->select, options->select_count) ||
        !has_globs(options->exclude, options->exclude_count))
        return fail(error, S3CKPT_INVALID, "a glob to select or exclude is NULL");
    if (options->strip_prefix && !*options->strip_prefix)
        options->strip_prefix = NULL;
    return S3CKPT_OK;
}

s3ckpt_status s3ckpt_export(s3ckpt_checkpoint *checkpoint, const char *destination,
                            const s3ckpt_export_options *given, s3ckpt_error *error)
{
    if (!checkpoint || !destination || !*destination)
        return fail(error, S3CKPT_INVALID, "an export needs a checkpoint and a destination");
    s3ckpt_root *root = checkpoint_root(checkpoint);
    s3ckpt_export_options options;
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    TRY(options_copy(&options, sizeof options, given, "s3ckpt_export_options", error));
    TRY(check_options(&options, error));
    TRY(location_check(destination, error));

    struct exporter exporter = {
        .plan = {.checkpoint = checkpoint, .options = &options, .log = root_log(root)},
        .root = root,
        .destination = destination,
        .call = {.cancel = &cancel, .error = error},
        .memory_bytes = MIN(MOST_MEMORY, root_options(root)->memory_budget / 2),
        .meter = {.lock = PTHREAD_MUTEX_INITIALIZER, .user = options.user, .progress = options.progress},
    };
    s3ckpt_status status = export_plan_make(&exporter.plan, error);
    if (status == S3CKPT_OK)
        status = strstr(destination, "://") ? export_to_store(&exporter) : export_to_folder(&exporter);
    for (size_t i = 0; status == S3CKPT_OK && options.written && i < exporter.plan.outputs.count; i++) {
        const struct output *output = &exporter.plan.outputs.items[i];
        if (!output->folder)
            options.written(options.user, output->path, output->bytes);
    }
    export_plan_free(&exporter.plan);
    pthread_mutex_destroy(&exporter.meter.lock);
    return status;
}
