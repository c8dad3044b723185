#include "ranks/exchange.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "group/group.h"
#include "ranks/heartbeat.h"
#include "ranks/notes.h"
#include "root.h"

#define KIND "meet-"

static struct key result_key(const struct ranks *ranks, uint32_t round)
{
    return note_key(ranks, KIND "%08" PRIx32 ".result", round);
}

static s3ckpt_status await_result(struct ranks *ranks, uint32_t round, int from_rank, void *data, size_t size,
                                  const struct call *call)
{
    SCOPED(note_free) struct note note = {0};
    TRY(note_await(ranks, result_key(ranks, round).text, from_rank, &note, call));
    if (note.verdict.status)
        return error_copy(call->error, &note.verdict);
    if (note.data.size != size)
        return fail(call->error, S3CKPT_MISMATCH,
                    "rank %d is in another call; every rank must make the same ones", from_rank);
    memcpy(data, note.data.data, size);
    return S3CKPT_OK;
}

s3ckpt_status exchange_share(struct ranks *ranks, void *data, size_t size, int from_rank,
                             const struct call *call)
{
    if (ranks->world_size == 1)
        return S3CKPT_OK;
    if (ranks->group)
        return ranks->group->ops->broadcast(ranks->group, data, size, from_rank, call);
    uint32_t round = ranks->exchanges++;
    if (ranks->rank == from_rank)
        return note_post(ranks, result_key(ranks, round).text, NULL, data, size, call);
    return await_result(ranks, round, from_rank, data, size, call);
}

/* A rank's bytes are spelled in its note's key, so that one listing brings them all. */
struct gathering {
    struct liveness liveness;
    unsigned char *all;
    size_t size;
    int missing;
};

static s3ckpt_status see_arrival(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct gathering *gathering = user;
    char *hex;
    long rank = strtol(strrchr(item->key, '/') + 1, &hex, 10);
    if (rank < 0 || rank >= gathering->liveness.count || *hex++ != '-' || strlen(hex) != 2 * gathering->size)
        return fail(error, S3CKPT_MISMATCH, "rank %ld is in another call, or has another world size", rank);
    for (size_t i = 0; i < gathering->size; i++)
        gathering->all[(size_t)rank * gathering->size + i] =
            (unsigned char)strtoul((char[]){hex[2 * i], hex[2 * i + 1], '\0'}, NULL, 16);
    gathering->missing -= !gathering->liveness.watched[rank].arrived;
    gathering->liveness.watched[rank].arrived = true;
    return S3CKPT_OK;
}

static s3ckpt_status collect(struct ranks *ranks, const char *folder, struct gathering *gathering,
                             const struct call *call)
{
    TRY(liveness_begin(&gathering->liveness, ranks, 0, ranks->world_size, call->error));
    gathering->liveness.watched[ranks->rank].arrived = true;
    double pause = 0;
    for (;;) {
        TRY(ranks->store->ops->list(ranks->store, folder, false, see_arrival, gathering, call));
        if (!gathering->missing)
            return S3CKPT_OK;
        TRY(liveness_check(&gathering->liveness, call));
        TRY(notes_pause(ranks, &pause, call));
    }
}

static s3ckpt_status gather_in_store(struct ranks *ranks, const unsigned char *mine, unsigned char *all,
                                     size_t size, const struct call *call)
{
    uint32_t round = ranks->exchanges++;
    size_t total = size * (size_t)ranks->world_size;
    struct key folder = note_key(ranks, KIND "%08" PRIx32 "/", round);
    if (!is_coordinator(ranks)) {
        char hex[2 * EXCHANGE_GATHER_LIMIT + 1] = "";
        for (size_t i = 0; i < size; i++)
            text_print(hex + 2 * i, 3, "%02x", mine[i]);
        TRY(store_put_bytes(ranks->store, key_format("%s%d-%s", folder.text, ranks->rank, hex).text, "", 0,
                            call));
        return await_result(ranks, round, ranks->coordinator, all, total, call);
    }

    s3ckpt_error error;
    struct call own = {call->cancel, call->traffic, &error};
    struct gathering gathering = {.all = all, .size = size, .missing = ranks->world_size - 1};
    heartbeat_start(ranks->heartbeat);
    s3ckpt_status status = collect(ranks, folder.text, &gathering, &own);
    heartbeat_stop(ranks->heartbeat);
    liveness_end(&gathering.liveness);
    if (status) {
        note_post_failure(ranks, result_key(ranks, round).text, &error);
        return error_copy(call->error, &error);
    }
    TRY(note_post(ranks, result_key(ranks, round).text, NULL, all, total, call));
    notes_clear(ranks, KIND, round, call); /* A rank that has arrived has read all earlier results. */
    return S3CKPT_OK;
}

s3ckpt_status exchange_gather(struct ranks *ranks, const void *mine, void *all, size_t size,
                              const struct call *call)
{
    memcpy((char *)all + (size_t)ranks->rank * size, mine, size);
    if (ranks->world_size == 1)
        return S3CKPT_OK;
    if (ranks->group && ranks->group->ops->all_gather)
        return ranks->group->ops->all_gather(ranks->group, mine, all, size, call);
    return gather_in_store(ranks, mine, all, size, call);
}

struct vote {
    int64_t status;
    double seconds;
};

s3ckpt_status exchange_agree(struct ranks *ranks, s3ckpt_status *verdict, double seconds, double *times,
                             const struct call *call)
{
    s3ckpt_status own = *verdict;
    s3ckpt_error failure = own ? *call->error : (s3ckpt_error){0};
    failure.status = own;
    if (failure.rank < 0)
        failure.rank = ranks->rank;
    unsigned char vote[sizeof(struct vote)];
    memcpy(vote, &(struct vote){own, seconds}, sizeof vote);
    SCOPED(array_free) struct vote *votes = allocate((size_t)ranks->world_size, sizeof *votes);
    s3ckpt_status met =
        votes ? exchange_gather(ranks, vote, votes, sizeof vote, call) : fail_memory(call->error);
    if (met)
        return own && own != S3CKPT_DAMAGED ? error_copy(call->error, &failure) : met;
    int culprit = -1;
    for (int rank = 0; rank < ranks->world_size; rank++) {
        int64_t status = votes[rank].status;
        if (times)
            times[rank] = votes[rank].seconds;
        if (status && (culprit < 0 || (votes[culprit].status == S3CKPT_DAMAGED && status != S3CKPT_DAMAGED)))
            culprit = rank;
    }
    if (culprit < 0)
        return S3CKPT_OK;
    TRY(exchange_share(ranks, &failure, sizeof failure, culprit, call));
    error_sanitise(&failure);
    if (!failure.status)
        return fail(call->error, S3CKPT_DEVICE, "the broadcast did not bring the error of rank %d", culprit);
    *verdict = error_copy(call->error, &failure);
    return S3CKPT_OK;
}

s3ckpt_status s3ckpt_any_rank(s3ckpt_root *root, bool signalled, bool *any, s3ckpt_error *error)
{
    struct cancel cancel;
    *any = signalled;
    TRY(root_enter(root, &cancel, error));
    size_t count = (size_t)root->ranks.world_size;
    unsigned char mine = signalled;
    SCOPED(array_free) unsigned char *all = allocate(count, 1);
    if (!all)
        return fail_memory(error);
    TRY(exchange_gather(&root->ranks, &mine, all, 1, &(struct call){.cancel = &cancel, .error = error}));
    *any |= memchr(all, 1, count) != NULL;
    return S3CKPT_OK;
}
