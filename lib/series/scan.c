#include "series/scan.h"

#include <stdlib.h>
#include <string.h>

#include "series/folder.h"

enum { CAREFUL_PASSES = 4 };

/* Leaves head->id zero if the folder has no manifest. */
static s3ckpt_status find_manifest(struct store *store, struct head *head, const struct call *call)
{
    SCOPED(folder_free) struct folder manifests = {0};
    s3ckpt_status status = folder_list_part(store, head->name, "manifest-", SIZE_MAX, &manifests, call);
    const struct folder_object *found = folder_head(&manifests);
    if (found)
        head->id = found->id;
    return status;
}

s3ckpt_status series_head(struct series *series, const char *name, struct head *head, const struct call *call)
{
    *head = (struct head){0};
    text_print(head->name, NAME_SIZE, "%s", name);
    if (!name_to_step(series->name_template, name, &head->step))
        head->step = S3CKPT_NO_STEP;
    TRY(find_manifest(series->store, head, call));
    if (!head->id.save[0])
        return fail(call->error, S3CKPT_NOT_FOUND,
                    "there is no checkpoint %s in %s; `s3ckpt ls` shows those there are", name,
                    series->store->url);
    return S3CKPT_OK;
}

/*
 * A pass is one look through the series. It holds the folders in the order of their steps, each with its
 * manifest.
 */
struct pass {
    struct series *series;
    head_list folders;
    struct head top; /* This is the latest checkpoint seen. Its timeline is 0 if there was none. */
};

static s3ckpt_status see_folder(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct pass *pass = user;
    struct head head = {0};
    if (!item->folder || !text_print(head.name, NAME_SIZE, "%.*s", (int)strlen(item->key) - 1, item->key) ||
        !name_to_step(pass->series->name_template, head.name, &head.step))
        return S3CKPT_OK;
    return array_push(&pass->folders, head) ? S3CKPT_OK : fail_memory(error);
}

static int compare_heads(const void *left, const void *right)
{
    const struct head *a = left, *b = right;
    return a->id.timeline != b->id.timeline ? COMPARE(a->id.timeline, b->id.timeline)
                                            : COMPARE(a->step, b->step);
}

static int compare_steps(const void *left, const void *right)
{
    return COMPARE(((const struct head *)left)->step, ((const struct head *)right)->step);
}

static s3ckpt_status list_folders(struct pass *pass, const struct call *call)
{
    struct store *store = pass->series->store;
    pass->folders.count = 0;
    TRY(store->ops->list(store, "", true, see_folder, pass, call));
    array_sort(&pass->folders, compare_steps);
    return S3CKPT_OK;
}

static s3ckpt_status look_into_folder(void *user, size_t index, const struct call *call)
{
    struct pass *pass = user;
    return find_manifest(pass->series->store, &pass->folders.items[index], call);
}

static s3ckpt_status look_into_folders(struct pass *pass, const struct call *call)
{
    TRY(workers_each(pass->series->network, pass->folders.count, look_into_folder, pass, call));
    pass->top = (struct head){0};
    FOR_EACH (const struct head, head, pass->folders)
        if (head->id.timeline > 0 && compare_heads(head, &pass->top) > 0)
            pass->top = *head;
    return S3CKPT_OK;
}

/*
 * A pass is not a snapshot. A trainer can commit into a folder that the pass has already looked into or has
 * not listed, and then prune the previous checkpoint before the pass comes to it. That leaves one of two
 * traces: a folder that has newly lost its manifest, or a new folder in the listing after the pass.
 */
static bool may_have_missed(const struct pass *before, const struct pass *pass, const struct pass *after)
{
    FOR_EACH (const struct head, head, pass->folders) {
        const struct head *earlier = array_find(&before->folders, head, compare_steps);
        if (!head->id.save[0] && (!earlier || earlier->id.save[0]))
            return true;
    }
    for (size_t i = 0; i < after->folders.count; i++)
        if (!array_find(&pass->folders, &after->folders.items[i], compare_steps))
            return true;
    return false;
}

/* Repeats the pass until it cannot have missed the latest checkpoint. The result is in passes[1]. */
static s3ckpt_status make_passes(struct pass passes[3], const struct call *call)
{
    struct pass *before = &passes[0], *pass = &passes[1], *after = &passes[2];
    const struct series *series = pass->series;
    double give_up = clock_now() + series->timeout_seconds;
    struct head first_top = {0};

    for (int count = 1;; count++) {
        TRY(look_into_folders(pass, call));
        TRY(list_folders(after, call));
        if (count == 1)
            first_top = pass->top;
        /*
         * A trainer that saves quickly disturbs every pass, but a checkpoint that it commits meanwhile is new
         * enough.
         */
        if (!may_have_missed(before, pass, after) ||
            (count >= CAREFUL_PASSES && compare_heads(&pass->top, &first_top) > 0))
            return S3CKPT_OK;
        if (count >= 2 * CAREFUL_PASSES && clock_now() > give_up)
            return fail(
                call->error, S3CKPT_TIMEOUT,
                "%s changes too quickly to tell its latest checkpoint; keep more checkpoints, or name a step",
                series->store->url);
        struct pass spare = *before;
        *before = *pass;
        *pass = *after;
        *after = spare;
    }
}

s3ckpt_status series_list(struct series *series, head_list *heads, const struct call *call)
{
    struct pass pass = {.series = series};
    s3ckpt_status status = list_folders(&pass, call);
    *heads = pass.folders;
    heads->count = status ? 0 : heads->count;
    return status;
}

s3ckpt_status series_scan_listed(struct series *series, head_list *heads, const struct call *call)
{
    struct pass passes[3] = {{.series = series}, {.series = series, .folders = *heads}, {.series = series}};
    s3ckpt_status status = make_passes(passes, call);
    free(passes[0].folders.items);
    free(passes[2].folders.items);
    *heads = passes[1].folders;
    heads->count = 0;
    for (size_t i = 0; i < passes[1].folders.count && !status; i++)
        if (heads->items[i].id.timeline > 0)
            heads->items[heads->count++] = heads->items[i];
    array_sort(heads, compare_heads);
    return status;
}

s3ckpt_status series_scan(struct series *series, head_list *heads, const struct call *call)
{
    TRY(series_list(series, heads, call));
    return series_scan_listed(series, heads, call);
}

s3ckpt_status series_glance(struct series *series, int64_t step, struct head *top, const struct call *call)
{
    SCOPED(array_free) head_list all = {0};
    TRY(series_list(series, &all, call));
    struct pass pass = {.series = series, .folders = all};
    for (; pass.folders.count && pass.folders.items->step <= step; pass.folders.count--)
        pass.folders.items++;
    TRY(look_into_folders(&pass, call));
    *top = pass.top;
    return S3CKPT_OK;
}

s3ckpt_status series_top(struct series *series, struct head *top, const struct call *call)
{
    SCOPED(array_free) head_list heads = {0};
    s3ckpt_status status = series_scan(series, &heads, call);
    *top = heads.count ? heads.items[heads.count - 1] : (struct head){0};
    return status;
}
