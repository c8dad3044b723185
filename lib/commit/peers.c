#include "commit/peers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/size.h"
#include "notes/notes.h"

#define KIND "save-"
#define DONE "done-"
#define FAILED "failed-"

static struct key folder_key(const struct commit *commit)
{
    return note_key(commit->root, KIND "%08" PRIx32 "/", commit->round);
}

static struct key outcome_key(const struct commit *commit)
{
    return note_key(commit->root, KIND "%08" PRIx32 ".outcome", commit->round);
}

static s3ckpt_status blame(s3ckpt_error *error, uint32_t rank)
{
    error->rank = (int)rank;
    return error->status;
}

s3ckpt_status peers_begin(struct peers *peers, s3ckpt_error *error)
{
    s3ckpt_root *root = peers->commit->root;
    int ranks = root->options.world_size;
    if (!root_coordinates(root))
        return S3CKPT_OK;
    TRY(vigil_begin(&peers->vigil, root, 0, ranks, error));
    peers->vigil.ranks[root->options.rank].arrived = true;
    peers->missing = ranks - 1;
    peers->receipts = calloc((size_t)ranks, sizeof *peers->receipts);
    return peers->receipts ? S3CKPT_OK : fail_memory(error);
}

void peers_end(struct peers *peers)
{
    vigil_end(&peers->vigil);
    free(peers->receipts);
}

/* ---- The coordinator ---- */

struct roll {
    struct peers *peers;
    struct key failure, stranger; /* notes to read once the listing has ended */
    uint32_t stranger_rank;
};

static s3ckpt_status see_rank(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct roll *roll = user;
    struct peers *peers = roll->peers;
    const char *name = strrchr(item->key, '/') + 1;
    struct receipt receipt;
    if (strncmp(name, FAILED, strlen(FAILED)) == 0)
        roll->failure = key_format("%s", item->key);
    if (strncmp(name, DONE, strlen(DONE)) != 0 || !receipt_parse(name + strlen(DONE), &receipt))
        return S3CKPT_OK;

    uint32_t rank = receipt.writer.rank;
    if (rank >= (uint32_t)peers->vigil.count) {
        error_set(error, S3CKPT_MISMATCH,
                  "rank %" PRIu32 " takes part, but the coordinator's world size is %d", rank,
                  peers->vigil.count);
        return blame(error, rank);
    }
    if (strcmp(receipt.save, peers->commit->save) != 0) {
        roll->stranger = key_format("%s", item->key);
        roll->stranger_rank = rank;
    } else if (!peers->vigil.ranks[rank].arrived) {
        peers->vigil.ranks[rank].arrived = true;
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

static s3ckpt_status read_bad_news(const struct roll *roll, const struct call *call)
{
    const struct commit *commit = roll->peers->commit;
    struct note note = {0};
    s3ckpt_status status = note_read(
        commit->root, roll->failure.text[0] ? roll->failure.text : roll->stranger.text, &note, call);
    if (!status && note.found && note.verdict.status) {
        status = error_copy(call->error, &note.verdict);
    } else if (!status && note.found) {
        error_set(call->error, S3CKPT_MISMATCH,
                  "rank %" PRIu32
                  " saves %.1024s, but rank %d saves %s/%s; all must give the same root and step",
                  roll->stranger_rank, buffer_text(&note.data), commit->root->options.rank,
                  commit->root->store->url, commit->name);
        status = blame(call->error, roll->stranger_rank);
    }
    buffer_free(&note.data);
    return status;
}

static s3ckpt_status call_roll(struct peers *peers, const struct call *call)
{
    struct store *store = peers->commit->root->store;
    struct roll roll = {.peers = peers};
    TRY(store->ops->list(store, folder_key(peers->commit).text, false, see_rank, &roll, call));
    return roll.failure.text[0] || roll.stranger.text[0] ? read_bad_news(&roll, call) : S3CKPT_OK;
}

/* The nonces let each process see that the checkpoint holds its own data, and not a twin's. */
static s3ckpt_status post_success(struct peers *peers, const struct call *call)
{
    const struct commit *commit = peers->commit;
    struct buffer data = {0};
    wire_put(&data, (uint64_t)commit->place.timeline);
    wire_put_bytes(&data, &commit->upload_seconds, sizeof commit->upload_seconds);
    wire_put_bytes(&data, commit->warnings.data, commit->warnings.size);
    for (int rank = 0; rank < peers->vigil.count; rank++)
        wire_put(&data, peers->receipts[rank].writer.nonce);
    s3ckpt_status status =
        data.failed ? fail_memory(call->error)
                    : note_post(commit->root, outcome_key(commit).text, NULL, data.data, data.size, call);
    buffer_free(&data);
    return status;
}

static s3ckpt_status coordinate(struct peers *peers, const struct receipt *own, const struct call *call)
{
    struct commit *commit = peers->commit;
    s3ckpt_root *root = commit->root;
    double pause = 0;
    peers->receipts[root->options.rank] = *own;
    while (peers->missing) {
        TRY(call_roll(peers, call));
        TRY(vigil_check(&peers->vigil, call));
        if (peers->missing)
            TRY(notes_pause(root, &pause, call));
    }
    TRY(commit_publish(commit, peers->receipts, (size_t)peers->vigil.count, call));
    if (peers->vigil.count == 1)
        return S3CKPT_OK;

    /* The save is committed, so the others are told even if it has been cancelled since. */
    struct cancel brief = {.deadline = clock_now() + LAST_WORDS_SECONDS};
    if (post_success(peers, call) != S3CKPT_OK &&
        post_success(peers, &(struct call){&brief, call->traffic, call->error}) != S3CKPT_OK)
        log_warn(&root->log, &commit->warnings, "%s is committed, but the other ranks could not be told: %s",
                 commit->name, call->error->message);
    notes_clear(root, KIND, commit->round,
                call); /* a rank with a receipt here has read all earlier outcomes */
    return S3CKPT_OK;
}

/* ---- The others ---- */

static s3ckpt_status accept_outcome(struct peers *peers, const struct note *note, s3ckpt_error *error)
{
    struct commit *commit = peers->commit;
    int rank = commit->root->options.rank;
    peers->settled = true;
    if (note->verdict.status)
        return error_copy(error, &note->verdict);
    struct wire in = wire_over(note->data.data, note->data.size);
    commit->place.timeline = (int64_t)wire_get(&in, INT64_MAX / 2);
    struct wire spread = wire_get_bytes(&in), warnings = wire_get_bytes(&in);
    uint64_t nonce = 0;
    for (int i = 0; i <= rank; i++)
        nonce = wire_get(&in, UINT32_MAX);
    if (in.bad || nonce != commit->nonce || spread.end - spread.at != sizeof commit->upload_seconds)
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
    s3ckpt_root *root = peers->commit->root;
    struct key key = outcome_key(peers->commit);
    struct note note = {0};
    s3ckpt_status status = wait ? note_await(root, key.text, root->options.coordinator, &note, call)
                                : note_read(root, key.text, &note, call);
    if (!status && note.found)
        status = accept_outcome(peers, &note, call->error);
    buffer_free(&note.data);
    return status;
}

/* The receipt may be out, so only the coordinator can still say that the save failed. */
static s3ckpt_status withdraw(struct peers *peers, const struct call *call)
{
    struct commit *commit = peers->commit;
    s3ckpt_error cause = *call->error;
    if (cause.rank < 0)
        cause.rank = commit->root->options.rank;
    peers_fail(peers, &cause);
    struct cancel brief = {.deadline = clock_now() + 4 * notes_slowest_poll(commit->root)};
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
    s3ckpt_root *root = commit->root;
    char place[1025];
    text_print(place, sizeof place, "%s/%s", root->store->url, commit->name);
    TRY(cancel_check(call->cancel, call->error));
    commit->exposed = true;
    s3ckpt_status status =
        note_post(root, key_format("%s" DONE "%s", folder_key(commit).text, receipt_text(receipt).text).text,
                  NULL, place, strlen(place), call);
    pulse_stop(root->pulse);
    if (!status)
        status = hear_outcome(peers, true, call);
    if (status && !peers->settled)
        status = withdraw(peers, call);
    pulse_start(root->pulse);
    return status;
}

s3ckpt_status peers_poll(struct peers *peers, const struct call *call)
{
    const s3ckpt_root *root = peers->commit->root;
    if (root->options.world_size == 1)
        return S3CKPT_OK;
    return root_coordinates(root) ? call_roll(peers, call) : hear_outcome(peers, false, call);
}

s3ckpt_status peers_commit(struct peers *peers, const struct receipt *receipt, const struct call *call)
{
    return root_coordinates(peers->commit->root) ? coordinate(peers, receipt, call)
                                                 : follow(peers, receipt, call);
}

void peers_fail(struct peers *peers, const s3ckpt_error *failure)
{
    const struct commit *commit = peers->commit;
    s3ckpt_root *root = commit->root;
    if (peers->settled || root->options.world_size == 1)
        return;
    struct key key = root_coordinates(root) ? outcome_key(commit)
                                            : key_format("%s" FAILED "%d-%08" PRIx32, folder_key(commit).text,
                                                         root->options.rank, commit->nonce);
    note_post_failure(root, key.text, failure);
}
