/*
 * This file chooses the saves that an incremental save may refer to: the checkpoint before it, and those that
 * that one needs. Each of them needs all the earlier ones, directly or in turn, so they form a chain, and
 * whatever keeps the last from a deleter keeps them all.
 */
#include "commit/commit.h"

#include <string.h>

#include "format/limits.h"
#include "series/needs.h"
#include "series/records.h"
#include "store/deletion.h"

/* A chain that takes so many times the state's size gets no further save. */
enum { CHAIN_SIZES = 2 };

static s3ckpt_status load_previous(struct commit *commit, const struct head *last, const struct buffer *text,
                                   struct manifest *manifest, const struct call *call)
{
    struct series *series = commit->series;
    struct head *previous = &commit->base_choice.previous;
    if (last->name[0] && last->id.timeline == commit->place.timeline) {
        *previous = *last;
        return manifest_parse(text->data, text->size, manifest, call->error);
    }
    int64_t step;
    if (name_to_step(series->name_template, series->restored_name, &step))
        TRY(series_head(series, series->restored_name, previous, call));
    else if (commit->place.top.id.timeline)
        *previous = commit->place.top;
    else
        TRY(series_top(series, previous, call));
    return previous->id.timeline ? manifest_load(series->store, previous->name, &previous->id, manifest, call)
                                 : S3CKPT_OK;
}

static int64_t step_of(const struct commit *commit, const struct need *base)
{
    int64_t step;
    return name_to_step(commit->series->name_template, base->name, &step) ? step : INT64_MAX;
}

/* Only lower steps are allowed, so that no two names ever need each other. */
static s3ckpt_status list_allowed(struct commit *commit, const struct manifest *previous, s3ckpt_error *error)
{
    need_list *bases = &commit->bases;
    if (!manifest_is_incremental(previous) ||
        strcmp(previous->name, commit->base_choice.previous.name) != 0 ||
        strcmp(previous->name_template, commit->series->name_template) != 0)
        return S3CKPT_OK;
    for (size_t i = 0; i <= previous->needs.count; i++) {
        struct need base = i < previous->needs.count ? previous->needs.items[i] : manifest_as_need(previous);
        if (step_of(commit, &base) >= commit->step)
            break;
        commit->base_choice.restart = MAX(i + 1, base.chain_saves) >= commit->longest_chain ||
                                      base.chain_bytes / CHAIN_SIZES >= previous->bytes;
        if (commit->base_choice.restart) {
            bases->count = bases->count && bases->items[0].chain_saves == 1;
            break;
        }
        if (!array_push(bases, base))
            return fail_memory(error);
    }
    return S3CKPT_OK;
}

/* Like a pin, the hold is written first, so of this save and a deleter at least one sees the other. */
static s3ckpt_status hold_bases(struct commit *commit, const struct call *call)
{
    struct series *series = commit->series;
    const need_list *bases = &commit->bases;
    const struct need *last = &bases->items[bases->count - 1];
    struct standing standings[LIMIT_BASES], *standing = &standings[bases->count - 1], again;
    commit->hold = key_hold(last->name, last->save, commit->save);
    TRY(store_put_bytes(series->store, commit->hold.text, "", 0, call));
    TRY(needs_list(series, bases->items, bases->count, 0, standings, call));
    TRY(need_look_for_deleters(series, last, 0, &again, call));
    standing->committed &= again.committed;
    standing->marked |= again.marked;
    for (size_t i = 0; i < bases->count; i++) {
        TRY(need_check(series, &bases->items[i], &standings[i], call->error));
        if (!standings[i].committed || standings[i].marked)
            return fail(call->error, S3CKPT_NOT_FOUND, "it needs data from %s, which is being deleted",
                        bases->items[i].name);
    }
    commit->base_choice.last_step = step_of(commit, last);
    return S3CKPT_OK;
}

static s3ckpt_status choose(struct commit *commit, const struct head *last,
                            const struct buffer *last_manifest, const struct call *call)
{
    SCOPED(manifest_free) struct manifest previous = {0};
    TRY(load_previous(commit, last, last_manifest, &previous, call));
    TRY(list_allowed(commit, &previous, call->error));
    return commit->bases.count ? hold_bases(commit, call) : S3CKPT_OK;
}

void commit_choose_bases(struct commit *commit, const struct head *last, const struct buffer *last_manifest,
                         const struct call *call)
{
    s3ckpt_error error;
    s3ckpt_status status =
        choose(commit, last, last_manifest, &(struct call){call->cancel, call->traffic, &error});
    if (!status && commit->bases.count)
        return;
    if (status && cancel_check(call->cancel, NULL) == S3CKPT_OK)
        log_warn(commit->series->log, &commit->warnings,
                 "%s is written whole, since it cannot build on the checkpoint before it: %s", commit->name,
                 error.message);
    commit->base_choice = (struct base_choice){0};
    commit->bases.count = 0;
    commit_release_hold(commit, call->traffic);
}

void commit_release_hold(struct commit *commit, struct traffic *traffic)
{
    if (commit->hold.text[0])
        store_remove_key(commit->series->store, commit->hold.text,
                         BRIEF_CALL(TIDY_UP_SECONDS / 2, NULL, traffic));
    commit->hold.text[0] = '\0';
}

s3ckpt_status commit_list_needs(struct commit *commit, s3ckpt_error *error)
{
    size_t used = 0;
    FOR_EACH (const struct need, base, commit->bases)
        if (table_has(&commit->merge.needs, base->save))
            commit->bases.items[used++] = *base;
    commit->bases.count = used;
    commit->manifest.needs = commit->bases;
    if (used != commit->merge.needs.keys.count)
        return fail(error, S3CKPT_MISMATCH,
                    "a rank builds on a save that the coordinator has not chosen; give each process its own "
                    "rank, and each launch a fresh run id");
    return S3CKPT_OK;
}
