#include "restore/choose.h"

#include <stdlib.h>
#include <string.h>

#include "survey/records.h"

/* Whatever else is wrong with the manifest comes out when the checkpoint is opened. */
static s3ckpt_status check_copy(s3ckpt_root *root, const struct head *head, bool *copy,
                                const struct call *call)
{
    *copy = false;
    if (save_id_is_native(head->id.save, root->store->url, head->name))
        return S3CKPT_OK;
    struct manifest manifest;
    s3ckpt_status status = manifest_load(root->store, head->name, &head->id, &manifest, call);
    *copy = !status && strcmp(manifest.name, head->name) != 0;
    manifest_free(&manifest);
    if (*copy)
        log_print(&root->log, S3CKPT_LOG_WARNING, "%s is a copy of %s, and is restored only by name",
                  head->name, manifest.name);
    return status == S3CKPT_DAMAGED || status == S3CKPT_TOO_NEW || status == S3CKPT_NOT_FOUND ? S3CKPT_OK
                                                                                              : status;
}

/* The last of the series that is no copy and, if `bound` is given, is older than that. */
static s3ckpt_status choose_last(s3ckpt_root *root, const struct head *bound, struct head *head,
                                 const struct call *call)
{
    head_list heads = {0};
    s3ckpt_status status = series_scan(root, &heads, call);
    bool passed_over = true;
    for (size_t i = heads.count; !status && passed_over && i--;) {
        const struct head *candidate = &heads.items[i];
        if (bound && (candidate->id.timeline > bound->id.timeline || candidate->step >= bound->step))
            continue;
        status = check_copy(root, candidate, &passed_over, call);
        *head = *candidate;
    }
    free(heads.items);
    if (!status && passed_over)
        return fail(call->error, S3CKPT_NOT_FOUND,
                    "%s holds no checkpoint named like %s; check the URL and the template", root->store->url,
                    root->name_template);
    return status;
}

s3ckpt_status choose_first(s3ckpt_root *root, int64_t step, const char *name, struct head *head,
                           const struct call *call)
{
    if (!name && step == S3CKPT_LATEST)
        return choose_last(root, NULL, head, call);
    char folder[NAME_SIZE];
    bool copy = false;
    TRY(root_name(root, step, name, folder, call->error));
    TRY(series_head(root, folder, head, call));
    if (!name)
        TRY(check_copy(root, head, &copy, call));
    if (copy)
        return fail(call->error, S3CKPT_NOT_FOUND,
                    "%s/%s is a copy of another checkpoint, not that step; restore it by name",
                    root->store->url, folder);
    return S3CKPT_OK;
}

s3ckpt_status choose_older(s3ckpt_root *root, struct head *head, const struct call *call)
{
    struct head bound = *head;
    return choose_last(root, &bound, head, call);
}
