#include "retain/listing.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "retain/dependents.h"
#include "root.h"
#include "series/progress.h"

struct row {
    s3ckpt_item item;
    s3ckpt_info info;
    struct buffer reason;
    const char *series; /* This is the template of its series, or empty if it is in none. */
    int64_t order_ms;
    size_t order;
};

struct s3ckpt_listing {
    struct inventory inventory;
    struct buffer warnings;
    char name_template[NAME_SIZE];
    ARRAY(struct row) rows;
};

static const char *const plain_reasons[DROP_ASKED + 1] = {
    [KEEP_LATEST_COMMIT] = "the most recent commit",
    [KEEP_PINNED] = "pinned",
    [KEEP_WITHIN] = "committed recently",
    [KEEP_MARKED] = "marked by another deleter",
    [KEEP_NAMED] = "named",
    [KEEP_OTHER_SERIES] = "of another series",
    [KEEP_FALLBACK] = "replaced by a save that cannot be relied on",
    [KEEP_COVER] = "replaces a save by a newer s3ckpt",
    [KEEP_HELD] = "a save in flight builds on it",
    [KEEP_ACTIVE] = "unfinished, and may still be in flight",
    [KEEP_COPIED_IN] = "unfinished, and copied from elsewhere",
    [KEEP_CONTESTED] = "the root changed meanwhile; left for the next prune",
    [KEEP_NO_ROOM] = "unfinished, and too recent to sweep from a full store; `s3ckpt rm` deletes it",
    [DROP_OLD] = "no rule keeps it",
    [DROP_REPLACED] = "replaced by a later save",
    [DROP_DEAD] = "unfinished, and idle for the grace period",
    [DROP_HALF_DELETED] = "partly deleted",
};

/* Returns the verdict to show for a save when no policy has been applied. */
static enum verdict plain_verdict(const struct folder_summary *summary, const struct save *save)
{
    bool unsound_head = save == summary_head(summary) && save->soundness != SAVE_WHOLE;
    if (save->needed_by[0] && !unsound_head && !save->marked)
        return KEEP_NEEDED;
    if (save->half_deleted)
        return DROP_HALF_DELETED;
    if (save->soundness == SAVE_UNFINISHED)
        return save->native ? KEEP_ACTIVE : KEEP_COPIED_IN;
    if (save != summary_head(summary))
        return DROP_REPLACED;
    if (save->soundness != SAVE_WHOLE)
        return KEEP_UNSOUND;
    if (save_is_copy(summary, save))
        return KEEP_COPY;
    return save->marked ? KEEP_MARKED : UNJUDGED;
}

static void explain(struct buffer *to, const struct folder_summary *summary, const struct save *save,
                    const s3ckpt_policy *policy)
{
    enum verdict verdict = policy ? save->verdict : plain_verdict(summary, save);
    if (!save->id.save[0])
        buffer_print(to, "a pin without a checkpoint");
    else if (verdict == KEEP_UNSOUND)
        buffer_print(to, "%s", save->problem);
    else if (verdict == KEEP_NEEDED)
        buffer_print(to, "needed by %s", save->needed_by);
    else if (verdict == KEEP_COPY)
        buffer_print(to, "a copy of %s", save->manifest->name);
    else if (plain_reasons[verdict])
        buffer_print(to, "%s", plain_reasons[verdict]);
    else if (!policy)
        return;
    else if (verdict == KEEP_HIGHEST && policy->keep == 1)
        buffer_print(to, "the highest");
    else if (verdict == KEEP_HIGHEST)
        buffer_print(to, "among the %" PRId64 " highest", policy->keep);
    else if (verdict == KEEP_EVERY)
        buffer_print(to, "a multiple of %" PRId64, policy->keep_every);
    else if (verdict == KEEP_BEST)
        buffer_print(to, "among the best by %s (%g)", policy->metric, save->score);
    else if (verdict == KEEP_UNRANKED)
        buffer_print(to, "no checkpoint records %s", policy->metric);
}

static s3ckpt_info describe(const struct folder_summary *summary, const struct save *save,
                            const char *name_template)
{
    s3ckpt_info info = {.name_template = "",
                        .save_id = save->id.save,
                        .step = summary->step,
                        .timeline = save->id.timeline,
                        .stored_bytes = save->bytes,
                        .metadata = "{}"};
    if (save->manifest)
        info = manifest_info(save->manifest);
    else if (summary->step != S3CKPT_NO_STEP && (save->id.timeline || save->soundness == SAVE_UNFINISHED))
        info.name_template = name_template;
    info.name = summary->name;
    if (save_is_copy(summary, save)) {
        info.name_template = "";
        info.timeline = 0;
    }
    return info;
}

static bool add_row(s3ckpt_listing *listing, const struct folder_summary *summary, const struct save *save,
                    const struct outcome *outcome)
{
    struct row row = {.info = describe(summary, save, listing->name_template), .series = ""};
    row.item.condition = S3CKPT_IS_INCOMPLETE;
    if (save == summary_head(summary)) {
        row.item.condition = save->soundness == SAVE_WHOLE ? S3CKPT_IS_COMMITTED : S3CKPT_IS_DAMAGED;
        row.series = row.info.name_template;
    }
    row.item.pinned = summary->pinned;
    row.item.progress = save->progress.ranks_counted ? &save->progress : NULL;
    bool dropped = outcome->policy && save_is_dropped(save);
    row.item.deleted = dropped && (save->erased || outcome->dry_run);
    row.item.freed_bytes = row.item.deleted && !outcome->keeps_versions ? save->bytes : 0;
    row.order_ms = save->manifest ? save_committed_ms(save) : save->changed_ms;
    /* The store dates it to the second, so it may follow any commit in that second. */
    if (!save->manifest && row.order_ms % 1000 == 0)
        row.order_ms += 999;
    if (dropped && !row.item.deleted)
        buffer_print(&row.reason, "the prune failed before it was done with this one");
    else
        explain(&row.reason, summary, save, outcome->policy);
    if (!row.reason.failed && array_push(&listing->rows, row))
        return true;
    buffer_free(&row.reason);
    return false;
}

static int by_series(const void *left, const void *right)
{
    const struct row *a = left, *b = right;
    int order = strcmp(b->series, a->series);
    if (!order)
        order = COMPARE(a->info.timeline, b->info.timeline);
    if (!order)
        order = COMPARE(a->info.step, b->info.step);
    if (!order)
        order = strcmp(a->info.name, b->info.name);
    return order ? order : strcmp(a->info.save_id, b->info.save_id);
}

static int by_age(const void *left, const void *right)
{
    const struct row *a = left, *b = right;
    return a->order_ms != b->order_ms ? COMPARE(a->order_ms, b->order_ms) : COMPARE(a->order, b->order);
}

/*
 * Sorts the rows by time, except that a series stays in its own order, so that its last row is the latest
 * checkpoint.
 */
static void sort_rows(struct row *rows, size_t count)
{
    sort_items(rows, count, sizeof *rows, by_series);
    for (size_t i = count; i-- > 0;) {
        rows[i].order = i;
        if (i + 1 < count && rows[i].series[0] && strcmp(rows[i].series, rows[i + 1].series) == 0)
            rows[i].order_ms = MIN(rows[i].order_ms, rows[i + 1].order_ms);
    }
    sort_items(rows, count, sizeof *rows, by_age);
    for (size_t i = 0; i < count; i++) {
        rows[i].item.info = &rows[i].info;
        rows[i].item.reason = buffer_text(&rows[i].reason);
    }
}

s3ckpt_status listing_make(s3ckpt_listing **listing, const char *name_template, struct inventory *inventory,
                           struct buffer *warnings, const struct outcome *outcome, s3ckpt_error *error)
{
    s3ckpt_listing *made = calloc(1, sizeof *made);
    bool good = made && text_print(made->name_template, NAME_SIZE, "%s", name_template);
    FOR_EACH (const struct folder_summary, summary, inventory->folders)
        FOR_EACH (const struct save, save, summary->saves)
            good = good && (save->verdict == VANISHED || add_row(made, summary, save, outcome));
    if (!good) {
        s3ckpt_listing_free(made);
        return fail_memory(error);
    }
    sort_rows(made->rows.items, made->rows.count);
    made->inventory = *inventory;
    made->warnings = *warnings;
    *inventory = (struct inventory){0};
    *warnings = (struct buffer){0};
    *listing = made;
    return S3CKPT_OK;
}

size_t s3ckpt_listing_count(const s3ckpt_listing *listing)
{
    return listing ? listing->rows.count : 0;
}

const s3ckpt_item *s3ckpt_listing_item(const s3ckpt_listing *listing, size_t index)
{
    return index < s3ckpt_listing_count(listing) ? &listing->rows.items[index].item : NULL;
}

const char *s3ckpt_listing_warnings(const s3ckpt_listing *listing)
{
    return listing ? buffer_text(&listing->warnings) : "";
}

void s3ckpt_listing_free(s3ckpt_listing *listing)
{
    if (!listing)
        return;
    for (size_t i = 0; i < listing->rows.count; i++)
        buffer_free(&listing->rows.items[i].reason);
    free(listing->rows.items);
    inventory_free(&listing->inventory);
    buffer_free(&listing->warnings);
    free(listing);
}

struct progress_search {
    struct store *store;
    const summary_list *folders;
};

/* Credentials that may not list the notes still get the rest of the listing. */
static s3ckpt_status read_progress(void *user, size_t index, const struct call *call)
{
    const struct progress_search *search = user;
    FOR_EACH (struct save, save, search->folders->items[index].saves) {
        if (save->soundness != SAVE_UNFINISHED || !save->native || save->half_deleted)
            continue;
        s3ckpt_status status = progress_read(search->store, save->id.save, -1, &save->progress, call);
        if (status && status != S3CKPT_DENIED)
            return status;
    }
    return S3CKPT_OK;
}

s3ckpt_status s3ckpt_list(s3ckpt_root *root, bool quick, s3ckpt_listing **listing, s3ckpt_error *error)
{
    struct cancel cancel;
    struct call call = {.cancel = &cancel, .error = error};
    if (!listing)
        return fail(error, S3CKPT_INVALID, "s3ckpt_list needs somewhere to put the listing");
    *listing = NULL;
    TRY(root_enter(root, &cancel, error));
    struct series *series = &root->series;
    SCOPED(inventory_free) struct inventory inventory = {0};
    SCOPED(buffer_free) struct buffer warnings = {0};
    struct scope scope = {.series = true, .others = true, .uploads = !quick};
    TRY(inventory_take(series, &scope, &inventory, &warnings, &call));
    TRY(inventory_examine(series, &inventory, &(struct examination){.quick = quick}, NULL, &call));
    TRY(dependents_name(&inventory.folders, error));
    TRY(workers_each(series->network, inventory.folders.count, read_progress,
                     &(struct progress_search){series->store, &inventory.folders}, &call));
    return listing_make(listing, series->name_template, &inventory, &warnings, &(struct outcome){0}, error);
}
