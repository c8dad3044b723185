#include "series/choose.h"

#include <inttypes.h>
#include <string.h>

#include "series/records.h"
#include "series/timeline.h"

s3ckpt_status series_folder_name(const struct series *series, int64_t step, const char *name,
                                 char folder[NAME_SIZE], s3ckpt_error *error)
{
    if (name) {
        TRY(name_check(name, error));
        text_print(folder, NAME_SIZE, "%s", name);
    } else if (step < 0) {
        return fail(error, S3CKPT_INVALID, "the step is %" PRId64 "; give one of 0 or more, or a name", step);
    } else {
        name_of_step(series->name_template, step, folder);
    }
    return S3CKPT_OK;
}

/*
 * Sets *copy if the manifest was written under another name. Any other fault in it shows when the checkpoint
 * is opened.
 */
static s3ckpt_status check_copy(struct series *series, const struct head *head, bool *copy,
                                const struct call *call)
{
    *copy = false;
    if (save_id_is_native(head->id.save, series->store->url, head->name))
        return S3CKPT_OK;
    SCOPED(manifest_free) struct manifest manifest = {0};
    s3ckpt_status status = manifest_load(series->store, head->name, &head->id, &manifest, call);
    *copy = !status && strcmp(manifest.name, head->name) != 0;
    if (*copy)
        log_print(series->log, S3CKPT_LOG_WARNING, "%s is a copy of %s, and is restored only by name",
                  head->name, manifest.name);
    return status == S3CKPT_DAMAGED || status == S3CKPT_TOO_NEW || status == S3CKPT_NOT_FOUND ? S3CKPT_OK
                                                                                              : status;
}

/*
 * Finds the latest checkpoint that is not a copy. If `bound` is given, the checkpoint must be older than that
 * one.
 */
static s3ckpt_status choose_last(struct series *series, head_list *listed, const struct head *bound,
                                 struct head *head, const struct call *call)
{
    SCOPED(array_free) head_list own = {0};
    head_list *heads = listed ? listed : &own;
    TRY(listed ? series_scan_listed(series, heads, call) : series_scan(series, heads, call));
    bool passed_over = true;
    for (size_t i = heads->count; passed_over && i--;) {
        const struct head *candidate = &heads->items[i];
        if (bound && (candidate->id.timeline > bound->id.timeline || candidate->step >= bound->step))
            continue;
        TRY(check_copy(series, candidate, &passed_over, call));
        *head = *candidate;
    }
    if (passed_over)
        return fail(call->error, S3CKPT_NOT_FOUND,
                    "%s holds no checkpoint named like %s; check the URL and the template",
                    series->store->url, series->name_template);
    return S3CKPT_OK;
}

s3ckpt_status choose_likely(struct series *series, int64_t step, const char *name, head_list *listed,
                            struct guess *guess, const struct call *call)
{
    if (name || step != S3CKPT_LATEST)
        return series_folder_name(series, step, name, guess->names[0], call->error);
    TRY(series_list(series, listed, call));
    for (size_t i = 0; i < MIN(listed->count, COUNT_OF(guess->names)); i++)
        text_print(guess->names[i], NAME_SIZE, "%s", listed->items[listed->count - 1 - i].name);
    return S3CKPT_OK;
}

s3ckpt_status choose_first(struct series *series, int64_t step, const char *name, head_list *listed,
                           struct head *head, const struct call *call)
{
    if (!name && step == S3CKPT_LATEST)
        return choose_last(series, listed, NULL, head, call);
    char folder[NAME_SIZE];
    bool copy = false;
    TRY(series_folder_name(series, step, name, folder, call->error));
    TRY(series_head(series, folder, head, call));
    if (!name)
        TRY(check_copy(series, head, &copy, call));
    if (copy)
        return fail(call->error, S3CKPT_NOT_FOUND,
                    "%s/%s is a copy of another checkpoint, not that step; restore it by name",
                    series->store->url, folder);
    return S3CKPT_OK;
}

s3ckpt_status choose_older(struct series *series, struct head *head, const struct call *call)
{
    struct head bound = *head;
    return choose_last(series, NULL, &bound, head, call);
}

s3ckpt_status choose_newer(struct series *series, const struct head *known, struct head *head,
                           const struct call *call)
{
    int64_t claimed;
    bool is_copy = false;
    TRY(timeline_last_claimed(series, &claimed, call));
    if (claimed <= known->id.timeline) {
        TRY(series_glance(series, known->step, head, call));
        if (head->id.timeline < known->id.timeline)
            *head = *known;
        else
            TRY(check_copy(series, head, &is_copy, call));
        if (!is_copy)
            return S3CKPT_OK;
    }
    return choose_last(series, NULL, NULL, head, call);
}
