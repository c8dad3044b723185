#include "files/fetch.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "files/numbers.h"

/* The elements of one stretch that cover a range of its file. The range may cut the first and the last. */
struct tap {
    struct tap *next;
    const struct stretch *stretch;
    uint64_t first_at; /* where the first element lies in the file */
    uint64_t begin, end;
    fetch_sink *sink;
    void *user;
};

static int pass_on(const struct tap *tap, uint64_t at, const char *data, size_t size)
{
    uint64_t begin = MAX(at, tap->begin), end = MIN(at + size, tap->end);
    return begin < end ? tap->sink(tap->user, begin, data + (begin - at), end - begin) : 0;
}

static int receive(void *user, uint64_t offset, const void *data, size_t bytes)
{
    const struct tap *tap = user;
    const struct stretch *stretch = tap->stretch;
    if (stretch->file_dtype == stretch->dtype)
        return pass_on(tap, tap->first_at + offset, data, bytes);

    size_t size = s3ckpt_dtype_size(stretch->dtype), file_size = s3ckpt_dtype_size(stretch->file_dtype);
    size_t count = bytes / size, batch = MIN(count, 64 * KIB);
    char *converted = malloc(batch * file_size + 1);
    int number = converted ? 0 : ENOMEM;
    for (size_t done = 0; !number && done < count; done += batch) {
        size_t now = MIN(batch, count - done);
        numbers_convert(converted, stretch->file_dtype, (const char *)data + done * size, stretch->dtype,
                        now);
        number = pass_on(tap, tap->first_at + (offset / size + done) * file_size, converted, now * file_size);
    }
    free(converted);
    return number;
}

static s3ckpt_status add_tap(struct file_fetch *fetch, struct tap wanted, s3ckpt_error *error)
{
    const struct stretch *stretch = wanted.stretch;
    uint64_t size = s3ckpt_dtype_size(stretch->file_dtype);
    uint64_t first = (wanted.begin - stretch->at) / size, end = (wanted.end - stretch->at + size - 1) / size;
    struct tap *tap =
        fetch->state || s3ckpt_state_new(&fetch->state) == S3CKPT_OK ? malloc(sizeof *tap) : NULL;
    if (!tap)
        return fail_memory(error);
    *tap = wanted;
    tap->first_at = stretch->at + first * size;
    tap->next = fetch->taps;
    fetch->taps = tap;

    s3ckpt_io io = S3CKPT_IO_CALLBACKS(.user = tap, .write = receive);
    s3ckpt_tensor tensor = S3CKPT_TENSOR(.io = &io, .dtype = stretch->dtype, .ndim = stretch->ndim,
                                         .offset = stretch->offset, .extent = stretch->extent);
    memcpy(tensor.shape, stretch->shape, sizeof tensor.shape);
    s3ckpt_range range = {(int64_t)first, (int64_t)(end - first)};
    if ((end - first) * size < stretch->bytes)
        tensor.flat = &range;
    if (stretch->rank >= 0) {
        tensor.flags = S3CKPT_FROM_RANK;
        tensor.from_rank = stretch->rank;
    }
    /* The state keeps a failure to add, with its detail, for the read to report. */
    s3ckpt_add_tensor(fetch->state, stretch->entry, &tensor);
    return S3CKPT_OK;
}

static size_t first_stretch_past(const struct output *output, uint64_t at)
{
    size_t low = 0, high = output->stretches.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (output->stretches.items[middle].at + output->stretches.items[middle].bytes <= at)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

s3ckpt_status fetch_add(struct file_fetch *fetch, const struct output *output, uint64_t begin, uint64_t end,
                        fetch_sink *sink, void *user, s3ckpt_error *error)
{
    struct tap tap = {.begin = begin, .end = end, .sink = sink, .user = user};
    int number = pass_on(&tap, 0, output->head.data, output->head.size);
    if (number)
        return fail_system(error, number, "cannot write %s", output->path);
    for (size_t i = first_stretch_past(output, begin); i < output->stretches.count; i++) {
        tap.stretch = &output->stretches.items[i];
        if (tap.stretch->at >= end)
            break;
        tap.begin = MAX(begin, tap.stretch->at);
        tap.end = MIN(end, tap.stretch->at + tap.stretch->bytes);
        if (tap.begin < tap.end)
            TRY(add_tap(fetch, tap, error));
    }
    return S3CKPT_OK;
}

s3ckpt_status fetch_finish(struct file_fetch *fetch, const struct export_plan *plan, s3ckpt_status status,
                           s3ckpt_error *error)
{
    if (status == S3CKPT_OK && fetch->state)
        status = s3ckpt_checkpoint_read(plan->checkpoint, fetch->state, NULL, error);
    s3ckpt_state_free(fetch->state);
    while (fetch->taps) {
        struct tap *next = fetch->taps->next;
        free(fetch->taps);
        fetch->taps = next;
    }
    *fetch = (struct file_fetch){0};
    return status;
}

static int copy_to_memory(void *user, uint64_t at, const void *data, size_t size)
{
    memcpy((char *)user + at, data, size);
    return 0;
}

s3ckpt_status fetch_whole(const struct export_plan *plan, const struct output *output, struct buffer *to,
                          s3ckpt_error *error)
{
    struct file_fetch fetch = {0};
    void *memory = buffer_extend(to, output->bytes);
    if (!memory)
        return fail_memory(error);
    return fetch_finish(&fetch, plan,
                        fetch_add(&fetch, output, 0, output->bytes, copy_to_memory, memory, error), error);
}
