#include "commit/commit.h"

#include <inttypes.h>

#include "base/spread.h"
#include "series/indexes.h"

/*
 * Indexes are fetched a window at a time, and the next window arrives while one is merged. At 30 ms a
 * request, this many connections stay just under the 5,500 reads a second that S3 allows a prefix.
 */
enum { WINDOW = 960, CONNECTIONS = 160 };
#define WINDOW_BYTES (32 * MIB)

struct window {
    struct commit *commit;
    const struct receipt *receipts;
    size_t count;
    struct loaded_index *indexes;
};

static s3ckpt_status fetch_index(void *user, size_t i, const struct call *call)
{
    struct window *window = user;
    const struct commit *commit = window->commit;
    const struct receipt *receipt = &window->receipts[i];
    bool own = receipt->writer.rank == commit->writer.rank && receipt->writer.nonce == commit->writer.nonce;
    struct key key = key_index(commit->name, commit->save, receipt->writer);
    struct index_source source = {commit->series->store, key, receipt->index_size, receipt->head,
                                  own ? &commit->index : NULL};
    s3ckpt_status status = index_load(&window->indexes[i], &source, true, call);
    if (status == S3CKPT_NOT_FOUND)
        return fail(call->error, S3CKPT_IO_ERROR,
                    "%s was deleted before the commit; give pruners a longer grace period", key.text);
    return status;
}

static s3ckpt_status merge_index(const struct commit *commit, const struct receipt *receipt,
                                 const struct loaded_index *index, struct merge *merge, s3ckpt_error *error)
{
    const struct index_summary *summary = &index->head.summary;
    if (summary->step != commit->step || summary->world_size != (uint32_t)commit->world_size)
        return fail(error, S3CKPT_MISMATCH,
                    "rank %" PRIu32 " saves step %" PRId64 " with %" PRIu32
                    " ranks, but rank %d saves step %" PRId64 " with %d",
                    receipt->writer.rank, summary->step, summary->world_size, (int)commit->writer.rank,
                    commit->step, commit->world_size);
    TRY(merge_writer(merge, receipt, &index->head, error));
    for (size_t i = 0; i < index->head.blocks.count; i++)
        TRY(merge_block(merge, &index->head,
                        wire_over(index->blocks[i].content.data, index->blocks[i].content.size), error));
    return S3CKPT_OK;
}

static size_t connections(void *user)
{
    (void)user;
    return CONNECTIONS;
}

static s3ckpt_status fetch_window(void *user, const struct call *call)
{
    struct window *window = user;
    return workers_each_within(window->commit->series->network, connections, window->count, fetch_index,
                               window, call);
}

/* Moves the window on to the receipts that follow it, up to `end`. */
static struct window next_window(struct window window, const struct receipt *end)
{
    window.receipts += window.count;
    window.indexes += window.count;
    window.count = 0;
    for (uint64_t bytes = 0;
         window.count < WINDOW && window.receipts + window.count < end && bytes < WINDOW_BYTES;)
        bytes += window.receipts[window.count++].index_size;
    return window;
}

static s3ckpt_status merge_window(const struct window *window, double *seconds, s3ckpt_error *error)
{
    for (size_t i = 0; i < window->count; i++) {
        TRY(merge_index(window->commit, &window->receipts[i], &window->indexes[i], &window->commit->merge,
                        error));
        seconds[i] = (double)window->indexes[i].head.summary.upload_micros * 1e-6;
        index_unload(&window->indexes[i]);
    }
    return S3CKPT_OK;
}

static s3ckpt_status merge_all(struct commit *commit, const struct receipt *receipts, size_t count,
                               struct loaded_index *indexes, double *seconds, const struct call *call)
{
    struct window next = next_window((struct window){commit, receipts, 0, indexes}, receipts + count);
    TRY(fetch_window(&next, call));
    while (next.count) {
        struct window window = next;
        struct side_task fetching = {0};
        next = next_window(window, receipts + count);
        if (next.count)
            side_start(&fetching, commit->series->network, fetch_window, &next, call);
        s3ckpt_status status = merge_window(&window, seconds + (window.receipts - receipts), call->error);
        TRY(side_finish(&fetching, status, call->error));
    }
    return S3CKPT_OK;
}

s3ckpt_status commit_gather(struct commit *commit, const struct receipt *receipts, size_t count,
                            const struct call *call)
{
    struct merge *merge = &commit->merge;
    SCOPED(array_free) double *seconds = allocate(count, sizeof *seconds);
    SCOPED(array_free) struct loaded_index *indexes = allocate(count, sizeof *indexes);
    s3ckpt_status status = seconds && indexes ? merge_all(commit, receipts, count, indexes, seconds, call)
                                              : fail_memory(call->error);
    for (size_t i = 0; indexes && i < count; i++)
        index_unload(&indexes[i]);
    TRY(status);
    commit->upload_seconds = spread_of(seconds, (size_t)commit->world_size);
    TRY(merge_finish(merge, commit->series->log, &commit->warnings, call->error));
    if (!merge->has_content)
        return fail(
            call->error, S3CKPT_INVALID,
            "there is nothing to save, since the state is empty on every rank; check what was passed");
    return S3CKPT_OK;
}
