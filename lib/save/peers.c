#include "save/peers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ranks/notes.h"

#define KIND "save-"
#define DONE "done-"
#define FAILED "failed-"
/* A rank waits no longer for the coordinator to begin a save, since its trainer may be waiting meanwhile. */
#define BASE_CHOICE_SECONDS 60.0

static struct key folder_key(const struct peers *peers)
{
    return note_key(peers->ranks, KIND "%08" PRIx32 "/", peers->round);
}

static struct key outcome_key(const struct peers *peers)
{
    return note_key(peers->ranks, KIND "%08" PRIx32 ".outcome", peers->round);
}

static s3ckpt_status blame(s3ckpt_error *error, uint32_t rank)
{
    error->rank = (int)rank;
    return error->status;
}

s3ckpt_status peers_begin(struct peers *peers, s3ckpt_error *error)
{
    struct ranks *ranks = peers->ranks;
    if (!is_coordinator(ranks))
        return S3CKPT_OK;
    TRY(liveness_begin(&peers->liveness, ranks, 0, ranks->world_size, error));
    peers->liveness.watched[ranks->rank].arrived = true;
    peers->missing = ranks->world_size - 1;
    peers->receipts = calloc((size_t)ranks->world_size, sizeof *peers->receipts);
    return peers->receipts ? S3CKPT_OK : fail_memory(error);
}

void peers_end(struct peers *peers)
{
    liveness_end(&peers->liveness);
    free(peers->receipts);
}

/* ---- The coordinator ---- */

struct receipt_poll {
    struct peers *peers;
    struct key failure, stranger; /* These notes are to be read once the listing has ended. */
    uint32_t stranger_rank;
};

static s3ckpt_status see_rank(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct receipt_poll *poll = user;
    struct peers *peers = poll->peers;
    const char *name = strrchr(item->key, '/') + 1;
    struct receipt receipt;
    if (strncmp(name, FAILED, strlen(FAILED)) == 0)
        poll->failure = key_format("%s", item->key);
    if (strncmp(name, DONE, strlen(DONE)) != 0 || !receipt_parse(name + strlen(DONE), &receipt))
        return S3CKPT_OK;

    uint32_t rank = receipt.writer.rank;
    if (rank >= (uint32_t)peers->liveness.count) {
        error_set(error, S3CKPT_MISMATCH,
                  "rank %" PRIu32 " takes part, but the coordinator's world size is %d", rank,
                  peers->liveness.count);
        return blame(error, rank);
    }
    if (strcmp(receipt.save, peers->commit->save) != 0) {
        poll->stranger = key_format("%s", item->key);
        poll->stranger_rank = rank;
    } else if (!peers->liveness.watched[rank].arrived) {
        peers->liveness.watched[rank].arrived = true;
        peers->receipts[rank] = receipt;
        peers->missing--;
    } else if (peers->receipts[rank].writer.nonce != receipt.writer.nonce) {
        error_set(error, S3CKPT_MISMATCH,
                  "two processes claim rank %" PRIu32
                  "; give each its own rank, and each launch a fresh run id",
                  rank);
        return blame(error, rank);
    }
    return S3CKPT_OK;
}

static s3ckpt_status read_failure(const struct receipt_poll *poll, const struct call *call)
{
    const struct peers *peers = poll->peers;
    const struct commit *commit = peers->commit;
    SCOPED(note_free) struct note note = {0};
    TRY(note_read(peers->ranks, poll->failure.text[0] ? poll->failure.text : poll->stranger.text, &note,
                  call));
    if (!note.found)
        return S3CKPT_OK;
    if (note.verdict.status)
        return error_copy(call->error, &note.verdict);
    error_set(call->error, S3CKPT_MISMATCH,
              "rank %" PRIu32 " saves %.1024s, but rank %d saves %s/%s; all must give the same root and step",
              poll->stranger_rank, buffer_text(&note.data), peers->ranks->rank, commit->series->store->url,
              commit->name);
    return blame(call->error, poll->stranger_rank);
}

static s3ckpt_status poll_receipts(struct peers *peers, const struct call *call)
{
    struct store *store = peers->ranks->store;
    struct receipt_poll poll = {.peers = peers};
    TRY(store->ops->list(store, folder_key(peers).text, false, see_rank, &poll, call));
    return poll.failure.text[0] || poll.stranger.text[0] ? read_failure(&poll, call) : S3CKPT_OK;
}

/*
 * The outcome lists every writer's nonce, so that a process can tell if another with its rank was committed
 * instead.
 */
static s3ckpt_status post_success(struct peers *peers, const struct call *call)
{
    const struct commit *commit = peers->commit;
    SCOPED(buffer_free) struct buffer data = {0};
    wire_put(&data, (uint64_t)commit->place.timeline);
    wire_put_bytes(&data, &commit->upload_seconds, sizeof commit->upload_seconds);
    wire_put_bytes(&data, commit->warnings.data, commit->warnings.size);
    for (int rank = 0; rank < peers->liveness.count; rank++)
        wire_put(&data, peers->receipts[rank].writer.nonce);
    return data.failed ? fail_memory(call->error)
                       : note_post(peers->ranks, outcome_key(peers).text, NULL, data.data, data.size, call);
}

static s3ckpt_status coordinate(struct peers *peers, const struct receipt *own, const struct call *call)
{
    struct commit *commit = peers->commit;
    struct ranks *ranks = peers->ranks;
    double pause = 0;
    peers->receipts[ranks->rank] = *own;
    while (peers->missing) {
        TRY(poll_receipts(peers, call));
        TRY(liveness_check(&peers->liveness, call));
        if (peers->missing)
            TRY(notes_pause(ranks, &pause, call));
    }
    if (!commit->catalog_sent)
        TRY(commit_gather(commit, peers->receipts, (size_t)peers->liveness.count, call));
    TRY(commit_publish(commit, call));
    if (peers->liveness.count == 1)
        return S3CKPT_OK;

    /* The save is committed, so the others are told even if it has been cancelled since. */
    const struct call *last_try = BRIEF_CALL(TIDY_UP_SECONDS, NULL, call->traffic);
    if (post_success(peers, call) != S3CKPT_OK && post_success(peers, last_try) != S3CKPT_OK)
        log_warn(ranks->log, &commit->warnings, "%s is committed, but the other ranks could not be told: %s",
                 commit->name, last_try->error->message);
    /* A rank that has posted its receipt for this save has read all earlier outcomes. */
    notes_clear(ranks, KIND, peers->round, call);
    return S3CKPT_OK;
}

/* ---- The others ---- */

static s3ckpt_status accept_outcome(struct peers *peers, const struct note *note, s3ckpt_error *error)
{
    struct commit *commit = peers->commit;
    int rank = peers->ranks->rank;
    peers->settled = true;
    /*
     * The coordinator deletes a save that found the store full, but may have done so before this rank's
     * objects landed.
     */
    if (note->verdict.status != S3CKPT_IN_DOUBT && store_is_full(&note->verdict))
        commit->exposed = false;
    if (note->verdict.status)
        return error_copy(error, &note->verdict);
    struct wire in = wire_over(note->data.data, note->data.size);
    commit->place.timeline = (int64_t)wire_get(&in, INT64_MAX / 2);
    struct wire spread = wire_get_bytes(&in), warnings = wire_get_bytes(&in);
    uint64_t nonce = 0;
    for (int i = 0; i <= rank; i++)
        nonce = wire_get(&in, UINT32_MAX);
    if (in.bad || nonce != commit->writer.nonce || spread.end - spread.at != sizeof commit->upload_seconds)
        return fail(error, S3CKPT_MISMATCH,
                    "it was committed without this process as rank %d; give each its own rank, and each "
                    "launch a fresh run id",
                    rank);
    memcpy(&commit->upload_seconds, spread.at, sizeof commit->upload_seconds);
    buffer_append(&commit->warnings, warnings.at, (size_t)(warnings.end - warnings.at));
    return S3CKPT_OK;
}

static s3ckpt_status hear_outcome(struct peers *peers, bool wait, const struct call *call)
{
    struct ranks *ranks = peers->ranks;
    struct key key = outcome_key(peers);
    SCOPED(note_free) struct note note = {0};
    TRY(wait ? note_await(ranks, key.text, ranks->coordinator, &note, call)
             : note_read(ranks, key.text, &note, call));
    return note.found ? accept_outcome(peers, &note, call->error) : S3CKPT_OK;
}

/*
 * Gives up after a failure. The receipt may have arrived, so only the coordinator can still say that the save
 * failed.
 */
static s3ckpt_status withdraw(struct peers *peers, const struct call *call)
{
    struct commit *commit = peers->commit;
    s3ckpt_error cause = *call->error;
    if (cause.rank < 0)
        cause.rank = peers->ranks->rank;
    peers_fail(peers, &cause);
    struct cancel brief = {.deadline = clock_now() + 4 * notes_slowest_poll(peers->ranks)};
    s3ckpt_status status = hear_outcome(peers, true, &(struct call){&brief, call->traffic, call->error});
    if (peers->settled)
        return status;
    peers->settled = true;
    if (commit_landed(commit))
        return S3CKPT_OK;
    cause.status = S3CKPT_IN_DOUBT;
    error_prepend(&cause, "the coordinator may still commit it: ");
    return error_copy(call->error, &cause);
}

static s3ckpt_status follow(struct peers *peers, const struct receipt *receipt, const struct call *call)
{
    struct commit *commit = peers->commit;
    struct ranks *ranks = peers->ranks;
    char place[1025];
    text_print(place, sizeof place, "%s/%s", ranks->store->url, commit->name);
    TRY(cancel_check(call->cancel, call->error));
    commit->exposed = true;
    s3ckpt_status status =
        note_post(ranks, key_format("%s" DONE "%s", folder_key(peers).text, receipt_text(receipt).text).text,
                  NULL, place, strlen(place), call);
    heartbeat_stop(ranks->heartbeat);
    if (!status)
        status = hear_outcome(peers, true, call);
    if (status && !peers->settled)
        status = withdraw(peers, call);
    heartbeat_start(ranks->heartbeat);
    return status;
}

static s3ckpt_status hear_base_choice(struct peers *peers, const char *key, const struct call *call)
{
    struct ranks *ranks = peers->ranks;
    struct commit *commit = peers->commit;
    struct base_choice *choice = &commit->base_choice;
    SCOPED(note_free) struct note note = {0};
    double give_up = clock_now() + MIN(BASE_CHOICE_SECONDS, commit->series->timeout_seconds / 2);
    TRY(note_read(ranks, key, &note, call));
    for (double pause = 0; !note.found && clock_now() < give_up;) {
        if (pause > CANCEL_POLL_SECONDS)
            TRY(hear_outcome(peers, false, call));
        TRY(notes_pause(ranks, &pause, call));
        TRY(note_read(ranks, key, &note, call));
    }
    if (note.found && note.data.size == sizeof *choice)
        memcpy(choice, note.data.data, sizeof *choice);
    else
        log_warn(
            ranks->log, &commit->warnings,
            "rank %d writes its part of %s whole, since the coordinator named no base in time; every rank "
            "must have the same incremental option",
            ranks->rank, commit->name);
    choice->previous.name[NAME_SIZE - 1] = choice->previous.id.save[SAVE_ID_SIZE - 1] = '\0';
    return S3CKPT_OK;
}

s3ckpt_status peers_share_base_choice(struct peers *peers, const struct call *call)
{
    struct ranks *ranks = peers->ranks;
    /* The key keeps this name so that ranks of different releases still find the note. */
    struct key key = note_key(ranks, KIND "%08" PRIx32 "/footing", peers->round);
    if (ranks->world_size == 1)
        return S3CKPT_OK;
    return is_coordinator(ranks) ? note_post(ranks, key.text, NULL, &peers->commit->base_choice,
                                             sizeof peers->commit->base_choice, call)
                                 : hear_base_choice(peers, key.text, call);
}

s3ckpt_status peers_poll(struct peers *peers, const struct call *call)
{
    const struct ranks *ranks = peers->ranks;
    if (ranks->world_size == 1)
        return S3CKPT_OK;
    return is_coordinator(ranks) ? poll_receipts(peers, call) : hear_outcome(peers, false, call);
}

s3ckpt_status peers_commit(struct peers *peers, const struct receipt *receipt, const struct call *call)
{
    return is_coordinator(peers->ranks) ? coordinate(peers, receipt, call) : follow(peers, receipt, call);
}

void peers_fail(struct peers *peers, const s3ckpt_error *failure)
{
    struct ranks *ranks = peers->ranks;
    if (peers->settled || ranks->world_size == 1)
        return;
    struct key key = is_coordinator(ranks) ? outcome_key(peers)
                                           : key_format("%s" FAILED "%d-%08" PRIx32, folder_key(peers).text,
                                                        ranks->rank, peers->commit->writer.nonce);
    note_post_failure(ranks, key.text, failure);
}
