#include "commit/commit.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/spread.h"
#include "series/indexes.h"

enum { WINDOW = 64 };
#define WINDOW_BYTES (64 * MIB)

struct window {
    struct commit *commit;
    const struct receipt *receipts;
    size_t count;
    struct loaded_index indexes[WINDOW];
};

static s3ckpt_status fetch_index(void *user, size_t i, const struct call *call)
{
    struct window *window = user;
    const struct commit *commit = window->commit;
    const struct receipt *receipt = &window->receipts[i];
    bool own = receipt->writer.rank == commit->writer.rank && receipt->writer.nonce == commit->writer.nonce;
    struct key key = key_index(commit->name, commit->save, receipt->writer);
    struct index_source source = {commit->series->store, key.text, receipt->index_size, receipt->head,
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

static s3ckpt_status merge_window(struct window *window, struct merge *merge, double *seconds,
                                  const struct call *call)
{
    s3ckpt_status status =
        workers_each(window->commit->series->network, window->count, fetch_index, window, call);
    for (size_t i = 0; i < window->count; i++) {
        if (!status)
            status =
                merge_index(window->commit, &window->receipts[i], &window->indexes[i], merge, call->error);
        seconds[i] = (double)window->indexes[i].head.summary.upload_micros * 1e-6;
        index_unload(&window->indexes[i]);
    }
    return status;
}

s3ckpt_status commit_gather(struct commit *commit, const struct receipt *receipts, size_t count,
                            struct merge *merge, const struct call *call)
{
    double *seconds = calloc(count, sizeof *seconds);
    s3ckpt_status status = seconds ? S3CKPT_OK : fail_memory(call->error);
    for (size_t done = 0; !status && done < count;) {
        struct window window = {.commit = commit, .receipts = receipts + done};
        for (uint64_t bytes = 0; window.count < MIN(WINDOW, count - done) && bytes < WINDOW_BYTES;
             window.count++)
            bytes += window.receipts[window.count].index_size;
        status = merge_window(&window, merge, seconds + done, call);
        done += window.count;
    }
    if (!status) {
        commit->upload_seconds = spread_of(seconds, (size_t)commit->world_size);
        status = merge_finish(merge, commit->series->log, &commit->warnings, call->error);
    }
    if (!status && !merge->has_content)
        status =
            fail(call->error, S3CKPT_INVALID,
                 "there is nothing to save, since the state is empty on every rank; check what was passed");
    free(seconds);
    return status;
}
