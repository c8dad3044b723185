#include "series/progress.h"

#include <inttypes.h>
#include <string.h>

#include "base/size.h"
#include "format/limits.h"
#include "s3/text.h"

enum { WHOLE = 1000 };

static struct key prefix_of(const char *save)
{
    return key_format(NOTES_FOLDER "%.*s/progress-%s-", S3CKPT_RUN_ID_SIZE - 1, save, save);
}

struct key progress_key(const char *save, const struct rank_progress *own)
{
    return key_format("%s%d-%d-%d-%" PRIu64, prefix_of(save).text, own->rank, own->world_size, own->expected,
                      own->bytes);
}

s3ckpt_status progress_post(struct store *store, const char *save, const struct rank_progress *own,
                            const struct call *call)
{
    static const char filler[WHOLE];
    return store_put_bytes(store, progress_key(save, own).text, filler, (size_t)(own->fraction * WHOLE),
                           call);
}

void progress_add(s3ckpt_progress *progress, const struct rank_progress *rank)
{
    if (!progress->ranks_counted++ || rank->fraction < progress->slowest_fraction) {
        progress->slowest_rank = rank->rank;
        progress->slowest_fraction = rank->fraction;
    }
    progress->world_size = rank->world_size;
    progress->bytes_total += rank->bytes;
    progress->bytes_done += MIN((uint64_t)(rank->fraction * (double)rank->bytes), rank->bytes);
}

struct reading {
    size_t prefix_length;
    int except;
    int64_t oldest_ms;
    bool expected;
    bool *heard;
    s3ckpt_progress sum;
};

static bool parse_note(const char *rest, uint64_t size, struct rank_progress *rank)
{
    enum { RANK, WORLD, EXPECTED, BYTES, FIELDS };
    uint64_t fields[FIELDS];
    for (int i = 0; i < FIELDS; i++) {
        rest = text_number(rest, &fields[i]);
        if (!rest || *rest++ != (i == BYTES ? '\0' : '-'))
            return false;
    }
    /* The limit on the bytes keeps their sum over all ranks from overflowing. */
    if (fields[RANK] >= fields[WORLD] || fields[WORLD] > LIMIT_RANKS ||
        fields[BYTES] > UINT64_MAX / LIMIT_RANKS || size > WHOLE)
        return false;
    *rank = (struct rank_progress){(int)fields[RANK], (int)fields[WORLD], fields[EXPECTED] != 0,
                                   fields[BYTES], (double)size / WHOLE};
    return true;
}

static s3ckpt_status see_note(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct reading *reading = user;
    struct rank_progress rank;
    (void)error;
    if (!parse_note(item->key + reading->prefix_length, item->size, &rank) || reading->heard[rank.rank])
        return S3CKPT_OK;
    reading->heard[rank.rank] = true;
    reading->expected = rank.expected;
    reading->sum.world_size = rank.world_size;
    if (rank.rank == reading->except)
        return S3CKPT_OK;
    progress_add(&reading->sum, &rank);
    if (item->modified_ms > 0)
        reading->oldest_ms = MIN(reading->oldest_ms, item->modified_ms);
    return S3CKPT_OK;
}

s3ckpt_status progress_read(struct store *store, const char *save, int except, s3ckpt_progress *progress,
                            const struct call *call)
{
    struct key prefix = prefix_of(save);
    SCOPED(array_free) bool *heard = allocate(LIMIT_RANKS, sizeof *heard);
    if (!heard)
        return fail_memory(call->error);
    struct reading reading = {.prefix_length = strlen(prefix.text),
                              .except = except,
                              .oldest_ms = INT64_MAX,
                              .heard = heard,
                              .sum.silent_rank = -1};
    TRY(store->ops->list(store, prefix.text, false, see_note, &reading, call));
    *progress = reading.sum;
    for (int rank = progress->world_size - 1; reading.expected && rank >= 0; rank--)
        if (!heard[rank] && rank != except)
            progress->silent_rank = rank;
    int64_t now_ms = store->ops->now_ms(store);
    progress->age_seconds = now_ms > reading.oldest_ms ? (double)(now_ms - reading.oldest_ms) / 1000 : 0;
    return S3CKPT_OK;
}
