#include "notes/meet.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "group/group.h"
#include "notes/notes.h"
#include "notes/pulse.h"

#define KIND "meet-"

static struct key result_key(const s3ckpt_root *root, uint32_t round)
{
    return note_key(root, KIND "%08" PRIx32 ".result", round);
}

static s3ckpt_status await_result(s3ckpt_root *root, uint32_t round, int from_rank, void *data, size_t size,
                                  const struct call *call)
{
    struct note note = {0};
    s3ckpt_status status = note_await(root, result_key(root, round).text, from_rank, &note, call);
    if (!status && note.verdict.status)
        status = error_copy(call->error, &note.verdict);
    if (!status && note.data.size != size)
        status = fail(call->error, S3CKPT_MISMATCH,
                      "rank %d is in another call; every rank must make the same ones", from_rank);
    if (!status)
        memcpy(data, note.data.data, size);
    buffer_free(&note.data);
    return status;
}

s3ckpt_status meet_share(s3ckpt_root *root, void *data, size_t size, int from_rank, const struct call *call)
{
    if (root->options.world_size == 1)
        return S3CKPT_OK;
    if (root->group)
        return root->group->ops->broadcast(root->group, data, size, from_rank, call);
    uint32_t round = root->meetings++;
    if (root->options.rank == from_rank)
        return note_post(root, result_key(root, round).text, NULL, data, size, call);
    return await_result(root, round, from_rank, data, size, call);
}

/* A rank's bytes are spelled in its note's key, so that one listing brings them all. */
struct gathering {
    struct vigil vigil;
    unsigned char *all;
    size_t size;
    int missing;
};

static s3ckpt_status see_arrival(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct gathering *gathering = user;
    char *hex;
    long rank = strtol(strrchr(item->key, '/') + 1, &hex, 10);
    if (rank < 0 || rank >= gathering->vigil.count || *hex++ != '-' || strlen(hex) != 2 * gathering->size)
        return fail(error, S3CKPT_MISMATCH, "rank %ld is in another call, or has another world size", rank);
    for (size_t i = 0; i < gathering->size; i++)
        gathering->all[(size_t)rank * gathering->size + i] =
            (unsigned char)strtoul((char[]){hex[2 * i], hex[2 * i + 1], '\0'}, NULL, 16);
    gathering->missing -= !gathering->vigil.ranks[rank].arrived;
    gathering->vigil.ranks[rank].arrived = true;
    return S3CKPT_OK;
}

static s3ckpt_status collect(s3ckpt_root *root, const char *folder, struct gathering *gathering,
                             const struct call *call)
{
    TRY(vigil_begin(&gathering->vigil, root, 0, root->options.world_size, call->error));
    gathering->vigil.ranks[root->options.rank].arrived = true;
    double pause = 0;
    for (;;) {
        TRY(root->store->ops->list(root->store, folder, false, see_arrival, gathering, call));
        if (!gathering->missing)
            return S3CKPT_OK;
        TRY(vigil_check(&gathering->vigil, call));
        TRY(notes_pause(root, &pause, call));
    }
}

static s3ckpt_status gather_in_store(s3ckpt_root *root, const unsigned char *mine, unsigned char *all,
                                     size_t size, const struct call *call)
{
    uint32_t round = root->meetings++;
    size_t total = size * (size_t)root->options.world_size;
    struct key folder = note_key(root, KIND "%08" PRIx32 "/", round);
    if (!root_coordinates(root)) {
        char hex[2 * MEET_GATHER_LIMIT + 1] = "";
        for (size_t i = 0; i < size; i++)
            text_print(hex + 2 * i, 3, "%02x", mine[i]);
        TRY(store_put_bytes(root->store, key_format("%s%d-%s", folder.text, root->options.rank, hex).text, "",
                            0, call));
        return await_result(root, round, root->options.coordinator, all, total, call);
    }

    s3ckpt_error error;
    struct call own = {call->cancel, call->traffic, &error};
    struct gathering gathering = {.all = all, .size = size, .missing = root->options.world_size - 1};
    pulse_start(root->pulse);
    s3ckpt_status status = collect(root, folder.text, &gathering, &own);
    pulse_stop(root->pulse);
    vigil_end(&gathering.vigil);
    if (status) {
        note_post_failure(root, result_key(root, round).text, &error);
        return error_copy(call->error, &error);
    }
    TRY(note_post(root, result_key(root, round).text, NULL, all, total, call));
    notes_clear(root, KIND, round, call); /* a rank that came has read all earlier results */
    return S3CKPT_OK;
}

s3ckpt_status meet_gather(s3ckpt_root *root, const void *mine, void *all, size_t size,
                          const struct call *call)
{
    memcpy((char *)all + (size_t)root->options.rank * size, mine, size);
    if (root->options.world_size == 1)
        return S3CKPT_OK;
    if (root->group && root->group->ops->all_gather)
        return root->group->ops->all_gather(root->group, mine, all, size, call);
    return gather_in_store(root, mine, all, size, call);
}

s3ckpt_status s3ckpt_any_rank(s3ckpt_root *root, bool signalled, bool *any, s3ckpt_error *error)
{
    struct cancel cancel;
    *any = signalled;
    TRY(root_enter(root, &cancel, error));
    size_t ranks = (size_t)root->options.world_size;
    unsigned char mine = signalled, *all = calloc(ranks, 1);
    if (!all)
        return fail_memory(error);
    s3ckpt_status status =
        meet_gather(root, &mine, all, 1, &(struct call){.cancel = &cancel, .error = error});
    *any |= !status && memchr(all, 1, ranks);
    free(all);
    return status;
}
