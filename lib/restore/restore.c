/*
 * This file runs a restore on all ranks. The coordinator chooses the checkpoint, and after each phase the
 * ranks agree on how it went.
 */
#include <stdlib.h>
#include <string.h>

#include "base/spread.h"
#include "ranks/exchange.h"
#include "ranks/heartbeat.h"
#include "ranks/notes.h"
#include "restore/share.h"
#include "root.h"
#include "series/choose.h"
#include "series/timeline.h"

struct restore {
    s3ckpt_root *root;
    s3ckpt_restore_options options;
    const s3ckpt_state *state;
    void *stream;
    struct call call;
    s3ckpt_error error;
    double started, seconds;
    double *times;
    bool chosen;
    struct head head;
    struct read_ahead *ahead;
    int64_t asked_ms; /* The restore was called at this time, by clock_wall_ms. */
    int64_t timeline; /* The launch moves to this timeline if the restore succeeds. It may be 0. */
    bool rewound;     /* That timeline is a new one. */
    struct buffer warnings;
    struct table written; /* A read has begun to fill the entries with these names. */

    /* These belong to the checkpoint that is being tried. */
    s3ckpt_checkpoint *checkpoint;
    s3ckpt_state *prepared;
    struct read_plan plan;
};

/*
 * A rewind claims its timeline before the data is read, since a successor may start at any time from here on.
 * Any other launch joins the latest timeline at its first restore, even if that reads an older step, as it
 * might for a teacher model.
 */
static s3ckpt_status choose_timeline(const struct restore *restore, int64_t step, bool rewinds,
                                     const struct head *head, int64_t *timeline, const struct call *call)
{
    s3ckpt_root *root = restore->root;
    if (rewinds)
        return restore->rewound ? S3CKPT_OK
                                : timeline_claim(&root->series, restore->asked_ms, timeline, call);
    *timeline = atomic_load(&root->series.timeline);
    if (*timeline || head->step == S3CKPT_NO_STEP || (step == S3CKPT_LATEST && !restore->options.name))
        return S3CKPT_OK;
    struct head top;
    TRY(series_top(&root->series, &top, call));
    *timeline = top.id.timeline;
    return S3CKPT_OK;
}

/* The coordinator broadcasts this. */
struct choice {
    s3ckpt_error error;
    struct head head;
    int64_t timeline;
};

static void read_ahead_of(struct restore *restore, const struct guess *guess)
{
    s3ckpt_root *root = restore->root;
    if (!guess->names[0][0] || !read_ahead_pays(&root->series, root->ranks.world_size))
        return;
    read_ahead_free(restore->ahead);
    restore->ahead = read_ahead_start(&root->series, guess, restore->call.cancel);
}

/* The ranks begin to read the likely checkpoint while the coordinator makes sure that it is the right one. */
static s3ckpt_status guess(struct restore *restore, int64_t step, head_list *listed, s3ckpt_error *failure)
{
    struct ranks *ranks = &restore->root->ranks;
    struct guess likely = {0};
    if (is_coordinator(ranks)) {
        heartbeat_start(ranks->heartbeat);
        failure->status = choose_likely(&restore->root->series, step, restore->options.name, listed, &likely,
                                        &(struct call){restore->call.cancel, NULL, failure});
        heartbeat_stop(ranks->heartbeat);
    }
    if (ranks->group)
        TRY(exchange_share(ranks, &likely, sizeof likely, ranks->coordinator, &restore->call));
    for (size_t i = 0; i < COUNT_OF(likely.names); i++)
        likely.names[i][NAME_SIZE - 1] = '\0';
    read_ahead_of(restore, &likely);
    return S3CKPT_OK;
}

static s3ckpt_status choose(struct restore *restore, int64_t step, bool older)
{
    s3ckpt_root *root = restore->root;
    struct choice choice;
    head_list listed = {0};
    bool rewinds = older || restore->options.rewind;
    memset(&choice, 0, sizeof choice);
    s3ckpt_status status = older ? S3CKPT_OK : guess(restore, step, &listed, &choice.error);
    if (!status && !choice.error.status && is_coordinator(&root->ranks)) {
        struct call call = {restore->call.cancel, NULL, &choice.error};
        choice.head = restore->head;
        choice.timeline = restore->timeline;
        heartbeat_start(root->ranks.heartbeat);
        choice.error.status =
            older ? choose_older(&root->series, &choice.head, &call)
                  : choose_first(&root->series, step, restore->options.name, &listed, &choice.head, &call);
        if (!choice.error.status)
            choice.error.status =
                choose_timeline(restore, step, rewinds, &choice.head, &choice.timeline, &call);
        heartbeat_stop(root->ranks.heartbeat);
    }
    free(listed.items);
    TRY(status);
    TRY(exchange_share(&root->ranks, &choice, sizeof choice, root->options.coordinator, &restore->call));
    error_sanitise(&choice.error);
    if (choice.error.status)
        return error_copy(&restore->error, &choice.error);
    choice.head.name[NAME_SIZE - 1] = choice.head.id.save[SAVE_ID_SIZE - 1] = '\0';
    restore->head = choice.head;
    restore->timeline = choice.timeline;
    restore->rewound = rewinds;
    restore->chosen = true;
    return S3CKPT_OK;
}

static s3ckpt_status open_chosen(struct restore *restore, int64_t step)
{
    const char *name = restore->options.name;
    const struct head *head = &restore->head;
    if (name ? strcmp(name, head->name) != 0 : step != S3CKPT_LATEST && step != head->step)
        return fail(&restore->error, S3CKPT_MISMATCH,
                    "rank %d asks for another checkpoint than %s, which the coordinator asks for",
                    restore->root->options.rank, head->name);
    if (!read_ahead_is_for(restore->ahead, head->name)) {
        struct guess known = {0};
        memcpy(known.names[0], head->name, NAME_SIZE);
        read_ahead_of(restore, &known);
    }
    struct read_ahead *ahead = restore->ahead;
    restore->ahead = NULL;
    return checkpoint_load(&restore->checkpoint, restore->root, head, ahead, &restore->call);
}

/* An optional entry that an older checkpoint lacks must not keep what a damaged one wrote there. */
static s3ckpt_status check_leftovers(struct restore *restore)
{
    const struct read_plan *plan = &restore->plan;
    FOR_EACH (const struct read_target, target, plan->targets) {
        const char *name = target->item->name;
        if (!target->wanted && table_has(&restore->written, name))
            return fail(&restore->error, S3CKPT_MISMATCH,
                        "\"%s\" has been filled from a damaged checkpoint, and %s has no copy to put in its "
                        "place; set it up afresh, and restore that step with rewind",
                        name, restore->head.name);
    }
    return S3CKPT_OK;
}

static s3ckpt_status note_written(struct restore *restore)
{
    FOR_EACH (const struct read_target, target, restore->plan.targets)
        if (target->wanted && !target->item->empty)
            TRY(table_add(&restore->written, target->item->name, &restore->error));
    return S3CKPT_OK;
}

static s3ckpt_status make_plan(struct restore *restore)
{
    const s3ckpt_restore_options *options = &restore->options;
    if (options->prepare)
        TRY(checkpoint_prepare(restore->checkpoint, options->prepare, options->user, &restore->prepared,
                               &restore->error));
    TRY(read_plan_make(&restore->plan, restore->checkpoint,
                       options->prepare ? restore->prepared : restore->state, &restore->call));
    return check_leftovers(restore);
}

static s3ckpt_status read_state(struct restore *restore)
{
    s3ckpt_status status = restore_shared(restore->checkpoint, &restore->root->ranks, &restore->plan,
                                          restore->stream, &restore->call);
    if (restore->options.fallback && (!status || status == S3CKPT_DAMAGED))
        TRY(note_written(restore));
    return status;
}

enum restore_phase { RESTORE_OPEN, RESTORE_PLAN, RESTORE_READ };

static s3ckpt_status try_chosen(struct restore *restore, int64_t step)
{
    for (enum restore_phase phase = RESTORE_OPEN; phase <= RESTORE_READ; phase++) {
        heartbeat_start(restore->root->ranks.heartbeat);
        s3ckpt_status status = phase == RESTORE_OPEN   ? open_chosen(restore, step)
                               : phase == RESTORE_PLAN ? make_plan(restore)
                                                       : read_state(restore);
        heartbeat_stop(restore->root->ranks.heartbeat);
        restore->seconds = clock_now() - restore->started;
        TRY(exchange_agree(&restore->root->ranks, &status, restore->seconds, restore->times, &restore->call));
        TRY(status);
    }
    return S3CKPT_OK;
}

static void end_try(struct restore *restore)
{
    read_plan_free(&restore->plan);
    s3ckpt_state_free(restore->prepared);
    s3ckpt_checkpoint_close(restore->checkpoint);
    restore->prepared = NULL;
    restore->checkpoint = NULL;
}

static void warn_of_waste(struct restore *restore)
{
    const s3ckpt_checkpoint *checkpoint = restore->checkpoint;
    uint64_t fetched = checkpoint->stored_bytes, kept = checkpoint->bytes;
    if (restore->root->ranks.world_size > 1 && restore->plan.slices_alone &&
        fetched > kept + kept / 4 + 2 * MIB)
        log_warn(&restore->root->engine.log, &restore->warnings,
                 "this rank fetched %.0f MB in order to keep %.0f MB, since %s is sharded along other "
                 "dimensions; %s",
                 (double)fetched / 1e6, (double)kept / 1e6, checkpoint->name,
                 restore->root->ranks.group ? "too few ranks want the same chunks to share them"
                                            : "with a collective, the ranks would fetch each chunk once");
}

static void record_success(struct restore *restore)
{
    s3ckpt_root *root = restore->root;
    const s3ckpt_checkpoint *checkpoint = restore->checkpoint;
    bool in_series =
        restore->head.step != S3CKPT_NO_STEP && strcmp(checkpoint->manifest.name, checkpoint->name) == 0;
    /* A rewind that stalled may have read a successor's checkpoint, and must still not share its timeline. */
    int64_t restored_from = in_series && !restore->rewound ? checkpoint->manifest.id.timeline : 0;
    timeline_join(&root->series, MAX(restore->timeline, restored_from));
    atomic_store(&root->series.highest_step, S3CKPT_NO_STEP);
    if (restore->rewound)
        atomic_store(&root->series.rewind_asked_ms, 0);

    warn_of_waste(restore);
    buffer_append(&restore->warnings, checkpoint->warnings.data, checkpoint->warnings.size);
    buffer_free(&root->restored_warnings);
    root->restored_warnings = restore->warnings;
    restore->warnings = (struct buffer){0};
    memcpy(root->series.restored_name, checkpoint->name, NAME_SIZE);
    double seconds = clock_now() - restore->started;
    s3ckpt_report *report = &root->restored;
    *report = checkpoint_report(checkpoint);
    report->name = root->series.restored_name;
    report->seconds = report->blocked_seconds = seconds;
    report->transfer_seconds = restore->seconds;
    report->ranks = spread_of(restore->times, (size_t)root->options.world_size);
    report->warnings = buffer_text(&root->restored_warnings);
}

static s3ckpt_status run(struct restore *restore, int64_t step)
{
    TRY(choose(restore, step, false));
    for (bool fell_back = false;; fell_back = true) {
        s3ckpt_status status = try_chosen(restore, fell_back ? S3CKPT_LATEST : step);
        if (!status)
            record_success(restore);
        /* The rank that met the damage may have failed to flag it, and it is the coordinator that prunes. */
        if (status == S3CKPT_DAMAGED && restore->checkpoint && is_coordinator(&restore->root->ranks) &&
            restore->error.rank != restore->root->options.rank)
            checkpoint_explain(restore->checkpoint, status, &restore->call);
        end_try(restore);
        if (status != S3CKPT_DAMAGED || restore->options.name)
            return status;
        if (!restore->options.fallback) {
            error_append(&restore->error, "; restore an earlier step, or ask to fall back");
            return status;
        }
        s3ckpt_error damage = restore->error;
        status = choose(restore, step, true);
        if (status == S3CKPT_NOT_FOUND) {
            error_append(&damage, "; there is no older checkpoint to fall back to");
            return error_copy(&restore->error, &damage);
        }
        TRY(status);
        log_warn(&restore->root->engine.log, &restore->warnings, "falling back to %s: %s", restore->head.name,
                 damage.message);
    }
}

static s3ckpt_status restore_or_resume(s3ckpt_root *root, int64_t step, const s3ckpt_state *state,
                                       void *stream, const s3ckpt_restore_options *options,
                                       bool may_be_absent, int64_t *restored, s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    struct restore restore = {
        .root = root, .state = state, .stream = stream, .call = {&cancel, NULL, &restore.error}};
    TRY(options_copy(&restore.options, sizeof restore.options, options, "s3ckpt_restore_options", error));
    restore.asked_ms = clock_wall_ms();
    /* Saves in flight may read this memory, and may commit a later checkpoint. */
    TRY(root_await_saves(root, &cancel, error));
    restore.started = clock_now();
    restore.times = calloc((size_t)root->options.world_size, sizeof *restore.times);
    s3ckpt_status status = restore.times ? run(&restore, step) : fail_memory(&restore.error);
    read_ahead_free(restore.ahead);
    free(restore.times);
    buffer_free(&restore.warnings);
    table_free(&restore.written);
    if (!status && restored)
        *restored = root->restored.step;
    if (!status || (status == S3CKPT_NOT_FOUND && may_be_absent && !restore.chosen))
        return S3CKPT_OK;
    if (restore.chosen && root->options.world_size > 1 && restore.error.rank >= 0)
        error_prepend(&restore.error, "restore of %s failed on rank %d: ", restore.head.name,
                      restore.error.rank);
    return error_copy(error, &restore.error);
}

s3ckpt_status s3ckpt_restore(s3ckpt_root *root, int64_t step, const s3ckpt_state *state, void *stream,
                             const s3ckpt_restore_options *options, int64_t *restored, s3ckpt_error *error)
{
    return restore_or_resume(root, step, state, stream, options, false, restored, error);
}

s3ckpt_status s3ckpt_resume(s3ckpt_root *root, const s3ckpt_state *state, void *stream, int64_t *step,
                            s3ckpt_error *error)
{
    TRY(restore_or_resume(root, S3CKPT_LATEST, state, stream, NULL, true, step, error));
    root_expect_saves(root, state);
    return S3CKPT_OK;
}

const s3ckpt_report *s3ckpt_restore_report(const s3ckpt_root *root)
{
    return root && root->restored.name ? &root->restored : NULL;
}
