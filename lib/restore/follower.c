/*
 * A follower looks for each new latest checkpoint, and reads it through its mirror. The coordinator looks,
 * and after each phase the ranks agree on how it went, so they all take a checkpoint or all do without.
 */
#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "base/fork.h"
#include "ranks/exchange.h"
#include "ranks/heartbeat.h"
#include "restore/fetch.h"
#include "restore/mirror.h"
#include "root.h"
#include "series/choose.h"

#define USUAL_POLL_SECONDS 1.0
/* In an outage, the other ranks hear from the coordinator this often. */
#define LOOK_SECONDS 30.0
/* A glance misses a step that was replaced or removed, so one look in so many is a full scan. */
enum { LOOKS_PER_SCAN = 30 };

struct s3ckpt_follower {
    s3ckpt_root *root;
    uint64_t process;
    const s3ckpt_state *state;
    s3ckpt_follow_options options;
    char *prefix;
    struct mirror mirror;
    struct head seen; /* This checkpoint was the last to be fetched, or passed over as damaged. */
    uint64_t looks;   /* So many have succeeded. */
    bool troubled;    /* The last try failed, and a warning has said so. */

    /* These belong to the checkpoint that was fetched last. */
    s3ckpt_checkpoint *checkpoint;
    s3ckpt_state *prepared;
    struct read_plan plan;
    struct table changed;
    s3ckpt_report report;
};

/* The coordinator broadcasts this after each look. */
struct news {
    struct head head;
    bool is_new;
    double seconds_left;
};

static void drop_checkpoint(s3ckpt_follower *follower)
{
    read_plan_free(&follower->plan);
    s3ckpt_state_free(follower->prepared);
    s3ckpt_checkpoint_close(follower->checkpoint);
    table_free(&follower->changed);
    follower->prepared = NULL;
    follower->checkpoint = NULL;
    follower->changed = (struct table){0};
}

static void follower_free(s3ckpt_follower *follower)
{
    drop_checkpoint(follower);
    mirror_free(&follower->mirror);
    free(follower->prefix);
    free(follower);
}

void s3ckpt_follower_close(s3ckpt_follower *follower)
{
    if (follower && follower->process == process_identity())
        follower_free(follower);
}

s3ckpt_status s3ckpt_follower_open(s3ckpt_follower **out, s3ckpt_root *root, const s3ckpt_state *state,
                                   const s3ckpt_follow_options *given, s3ckpt_error *error)
{
    struct cancel cancel;
    s3ckpt_follow_options options;
    *out = NULL;
    TRY(root_enter(root, &cancel, error));
    TRY(options_copy(&options, sizeof options, given, "s3ckpt_follow_options", error));
    if (!isfinite(options.poll_seconds) || options.poll_seconds < 0)
        return fail(error, S3CKPT_INVALID, "a follower cannot look every %g seconds", options.poll_seconds);
    if (!state && !options.prepare && !options.prefix)
        return fail(error, S3CKPT_INVALID, "a follower needs a state, a prepare callback or a prefix");
    if (options.mirror_folder && faccessat(AT_FDCWD, options.mirror_folder, W_OK | X_OK, AT_EACCESS) != 0)
        return fail(error, S3CKPT_INVALID, "the mirror folder %s is no folder that can be written to",
                    options.mirror_folder);
    if (state)
        TRY(state_check(state, error));
    s3ckpt_follower *follower = malloc(sizeof *follower);
    if (!follower)
        return fail_memory(error);
    options.poll_seconds = options.poll_seconds > 0 ? options.poll_seconds : USUAL_POLL_SECONDS;
    *follower =
        (s3ckpt_follower){.root = root, .process = root->engine.process, .state = state, .options = options};
    if ((options.prefix && !(follower->prefix = strdup(options.prefix))) ||
        (options.mirror_folder && !(follower->mirror.folder = strdup(options.mirror_folder)))) {
        follower_free(follower);
        return fail_memory(error);
    }
    *out = follower;
    return S3CKPT_OK;
}

static s3ckpt_status look(s3ckpt_follower *follower, struct news *news, const struct call *call)
{
    struct series *series = &follower->root->series;
    struct cancel limit = {.deadline = clock_now() + LOOK_SECONDS, .parent = call->cancel};
    struct call brief = {&limit, NULL, call->error};
    s3ckpt_status status = follower->seen.name[0] && follower->looks % LOOKS_PER_SCAN
                               ? choose_newer(series, &follower->seen, &news->head, &brief)
                               : choose_first(series, S3CKPT_LATEST, NULL, NULL, &news->head, &brief);
    news->is_new = !status && (strcmp(news->head.name, follower->seen.name) != 0 ||
                               commit_id_compare(&news->head.id, &follower->seen.id) != 0);
    if (status == S3CKPT_TIMEOUT)
        error_prepend(call->error, "%s does not answer: ", series->store->url);
    return status == S3CKPT_NOT_FOUND ? S3CKPT_OK : status;
}

static s3ckpt_status open_head(s3ckpt_follower *follower, const struct head *head, const struct call *call)
{
    s3ckpt_root *root = follower->root;
    struct guess known = {0};
    memcpy(known.names[0], head->name, NAME_SIZE);
    struct read_ahead *ahead = read_ahead_pays(&root->series, root->ranks.world_size)
                                   ? read_ahead_start(&root->series, &known, call->cancel)
                                   : NULL;
    TRY(checkpoint_load(&follower->checkpoint, root, head, ahead, call));
    follower->checkpoint->mirror = &follower->mirror;
    follower->mirror.round++;
    return S3CKPT_OK;
}

static int discard(void *user, uint64_t offset, const void *data, size_t size)
{
    (void)user, (void)offset, (void)data, (void)size;
    return 0;
}

static void free_state(s3ckpt_state **state)
{
    s3ckpt_state_free(*state);
}

static s3ckpt_status fetch_prefixed(s3ckpt_checkpoint *checkpoint, const char *prefix,
                                    const struct call *call)
{
    SCOPED(free_state) s3ckpt_state *state = NULL;
    SCOPED(read_plan_free) struct read_plan plan = {0};
    if (s3ckpt_state_new(&state))
        return fail_memory(call->error);
    const s3ckpt_entry *entry;
    for (size_t i = 0; (entry = s3ckpt_checkpoint_entry(checkpoint, i)); i++) {
        if (entry->kind != S3CKPT_KIND_TENSOR || entry->per_rank ||
            strncmp(entry->name, prefix, strlen(prefix)) != 0)
            continue;
        s3ckpt_io nowhere = S3CKPT_IO_CALLBACKS(.write = discard);
        s3ckpt_tensor tensor = S3CKPT_TENSOR(.io = &nowhere, .dtype = entry->dtype, .ndim = entry->ndim);
        memcpy(tensor.shape, entry->shape, sizeof tensor.shape);
        s3ckpt_add_tensor(state, entry->name, &tensor); /* The plan reports a failure. */
    }
    if (!state->items.count && !state->error.status)
        return fail(call->error, S3CKPT_MISMATCH,
                    "%s has no tensor whose name starts with \"%s\"; `s3ckpt inspect` shows the names",
                    checkpoint->name, prefix);
    TRY(read_plan_make(&plan, checkpoint, state, call));
    return mirror_update(checkpoint, &plan, call);
}

static s3ckpt_status fetch_wanted(s3ckpt_follower *follower, const struct call *uncounted)
{
    s3ckpt_checkpoint *checkpoint = follower->checkpoint;
    const struct call *call = &(struct call){uncounted->cancel, &checkpoint->traffic, uncounted->error};
    if (follower->options.prepare)
        TRY(checkpoint_prepare(checkpoint, follower->options.prepare, follower->options.user,
                               &follower->prepared, call->error));
    const s3ckpt_state *state = follower->prepared ? follower->prepared : follower->state;
    if (state) {
        TRY(read_plan_make(&follower->plan, checkpoint, state, call));
        TRY(mirror_update(checkpoint, &follower->plan, call));
    }
    if (follower->prefix)
        TRY(fetch_prefixed(checkpoint, follower->prefix, call));
    return mirror_changes(&follower->mirror, &follower->changed, call->error);
}

enum follow_phase { FOLLOW_LOOK, FOLLOW_OPEN, FOLLOW_FETCH };

/* Runs the phase on every rank. They all get one verdict, unless they cannot meet, which is the result. */
static s3ckpt_status run_phase(s3ckpt_follower *follower, enum follow_phase phase, struct news *news,
                               s3ckpt_status *verdict, const struct call *call)
{
    struct ranks *ranks = &follower->root->ranks;
    heartbeat_start(ranks->heartbeat);
    *verdict = phase == FOLLOW_OPEN    ? open_head(follower, &news->head, call)
               : phase == FOLLOW_FETCH ? fetch_wanted(follower, call)
               : is_coordinator(ranks) ? look(follower, news, call)
                                       : S3CKPT_OK;
    heartbeat_stop(ranks->heartbeat);
    return exchange_agree(ranks, verdict, 0, NULL, call);
}

static s3ckpt_status take(s3ckpt_follower *follower, struct news *news, s3ckpt_status *verdict,
                          const struct call *call)
{
    double started = clock_now();
    drop_checkpoint(follower);
    s3ckpt_status met = run_phase(follower, FOLLOW_OPEN, news, verdict, call);
    if (!met && !*verdict)
        met = run_phase(follower, FOLLOW_FETCH, news, verdict, call);
    if (!met && (!*verdict || *verdict == S3CKPT_DAMAGED))
        follower->seen = news->head;
    if (met || *verdict) {
        drop_checkpoint(follower);
        return met;
    }
    mirror_settle(&follower->mirror);
    follower->report = checkpoint_report(follower->checkpoint);
    follower->report.bytes += follower->plan.bytes;
    follower->report.seconds = follower->report.transfer_seconds = clock_now() - started;
    return S3CKPT_OK;
}

/* A store that has never answered is more likely named wrongly than down. */
static bool may_pass(const s3ckpt_follower *follower, s3ckpt_status status)
{
    return follower->looks && (status == S3CKPT_IO_ERROR || status == S3CKPT_TIMEOUT ||
                               status == S3CKPT_PRUNED || status == S3CKPT_DAMAGED);
}

/* Looks once, and fetches what is new. A failure that may pass is S3CKPT_IN_PROGRESS. */
static s3ckpt_status try_once(s3ckpt_follower *follower, double deadline, struct news *news,
                              const struct call *call)
{
    struct ranks *ranks = &follower->root->ranks;
    s3ckpt_status verdict;
    memset(news, 0, sizeof *news);
    TRY(run_phase(follower, FOLLOW_LOOK, news, &verdict, call));
    news->seconds_left = deadline - clock_now();
    TRY(exchange_share(ranks, news, sizeof *news, ranks->coordinator, call));
    news->head.name[NAME_SIZE - 1] = news->head.id.save[SAVE_ID_SIZE - 1] = '\0';
    follower->looks += !verdict;
    if (news->is_new)
        TRY(take(follower, news, &verdict, call));
    bool was_troubled = follower->troubled;
    follower->troubled = verdict && verdict != S3CKPT_DAMAGED;
    if (!may_pass(follower, verdict))
        return verdict;
    error_prepend(call->error,
                  verdict == S3CKPT_DAMAGED ? "waiting for the next checkpoint: " : "trying again: ");
    if (!was_troubled || verdict == S3CKPT_DAMAGED)
        log_print(ranks->log, S3CKPT_LOG_WARNING, "%s", call->error->message);
    return call->error->status = S3CKPT_IN_PROGRESS;
}

static s3ckpt_status follower_enter(const s3ckpt_follower *follower, struct cancel *cancel,
                                    s3ckpt_error *error)
{
    return follower ? root_enter(follower->root, cancel, error)
                    : fail(error, S3CKPT_INVALID, "the follower is NULL");
}

s3ckpt_status s3ckpt_follower_fetch(s3ckpt_follower *follower, double seconds, s3ckpt_checkpoint **checkpoint,
                                    s3ckpt_error *error)
{
    struct cancel cancel;
    *checkpoint = NULL;
    TRY(follower_enter(follower, &cancel, error));
    s3ckpt_error failure;
    for (double deadline = seconds < 0 ? (double)INFINITY : clock_now() + seconds;;) {
        struct news news;
        s3ckpt_status status = try_once(follower, deadline, &news, &(struct call){&cancel, NULL, &failure});
        if (!status && news.is_new) {
            *checkpoint = follower->checkpoint;
            return S3CKPT_OK;
        }
        if ((status && status != S3CKPT_IN_PROGRESS) || !(news.seconds_left > 0))
            return status ? error_copy(error, &failure) : S3CKPT_OK;
        TRY(cancel_sleep(&cancel, MIN(follower->options.poll_seconds, news.seconds_left), error));
    }
}

s3ckpt_status s3ckpt_follower_apply(s3ckpt_follower *follower, void *stream, s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(follower_enter(follower, &cancel, error));
    if (!follower->checkpoint)
        return fail(error, S3CKPT_INVALID, "the follower holds no checkpoint to apply; fetch one first");
    double started = clock_now();
    TRY(root_await_saves(follower->root, &cancel, error));
    TRY(fetch_state(follower->checkpoint, &follower->plan, stream, &(struct call){&cancel, NULL, error}));
    s3ckpt_report *report = &follower->report;
    report->copy_seconds = report->blocked_seconds = clock_now() - started;
    report->seconds = report->transfer_seconds + report->copy_seconds;
    return S3CKPT_OK;
}

bool s3ckpt_follower_changed(const s3ckpt_follower *follower, const char *name)
{
    return follower && name && table_has(&follower->changed, name);
}

const s3ckpt_report *s3ckpt_follower_report(s3ckpt_follower *follower)
{
    if (!follower || !follower->checkpoint)
        return NULL;
    /* Later reads of the checkpoint may have moved the text. */
    follower->report.warnings = buffer_text(&follower->checkpoint->warnings);
    return &follower->report;
}
