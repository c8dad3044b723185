#include "files/fetch.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "files/numbers.h"

/* This reads the elements of one region that cover a byte range. The range may cut the first and last. */
struct region_read {
    struct region_read *next;
    const struct region *region;
    uint64_t first_at; /* The first element lies at this offset in the file. */
    uint64_t begin, end;
    fetch_sink *sink;
    void *user;
};

static int pass_on(const struct region_read *read, uint64_t at, const char *data, size_t size)
{
    uint64_t begin = MAX(at, read->begin), end = MIN(at + size, read->end);
    return begin < end ? read->sink(read->user, begin, data + (begin - at), end - begin) : 0;
}

static int receive(void *user, uint64_t offset, const void *data, size_t bytes)
{
    const struct region_read *read = user;
    const struct region *region = read->region;
    if (region->file_dtype == region->dtype)
        return pass_on(read, read->first_at + offset, data, bytes);

    size_t size = s3ckpt_dtype_size(region->dtype), file_size = s3ckpt_dtype_size(region->file_dtype);
    size_t count = bytes / size, batch = MIN(count, 64 * KIB);
    char *converted = malloc(batch * file_size + 1);
    int number = converted ? 0 : ENOMEM;
    for (size_t done = 0; !number && done < count; done += batch) {
        size_t now = MIN(batch, count - done);
        numbers_convert(converted, region->file_dtype, (const char *)data + done * size, region->dtype, now);
        number =
            pass_on(read, read->first_at + (offset / size + done) * file_size, converted, now * file_size);
    }
    free(converted);
    return number;
}

static s3ckpt_status add_read(struct file_fetch *fetch, struct region_read wanted, s3ckpt_error *error)
{
    const struct region *region = wanted.region;
    uint64_t size = s3ckpt_dtype_size(region->file_dtype);
    uint64_t first = (wanted.begin - region->at) / size, end = (wanted.end - region->at + size - 1) / size;
    struct region_read *read =
        fetch->state || s3ckpt_state_new(&fetch->state) == S3CKPT_OK ? malloc(sizeof *read) : NULL;
    if (!read)
        return fail_memory(error);
    *read = wanted;
    read->first_at = region->at + first * size;
    read->next = fetch->reads;
    fetch->reads = read;

    s3ckpt_io io = S3CKPT_IO_CALLBACKS(.user = read, .write = receive);
    s3ckpt_tensor tensor = S3CKPT_TENSOR(.io = &io, .dtype = region->dtype, .ndim = region->ndim,
                                         .offset = region->offset, .extent = region->extent);
    memcpy(tensor.shape, region->shape, sizeof tensor.shape);
    s3ckpt_range range = {(int64_t)first, (int64_t)(end - first)};
    if ((end - first) * size < region->bytes)
        tensor.flat = &range;
    if (region->rank >= 0) {
        tensor.flags = S3CKPT_FROM_RANK;
        tensor.from_rank = region->rank;
    }
    /* If adding fails, the state remembers why, and the read reports it. */
    s3ckpt_add_tensor(fetch->state, region->entry, &tensor);
    return S3CKPT_OK;
}

static size_t first_region_past(const struct output *output, uint64_t at)
{
    size_t low = 0, high = output->regions.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (output->regions.items[middle].at + output->regions.items[middle].bytes <= at)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

s3ckpt_status fetch_add(struct file_fetch *fetch, const struct output *output, uint64_t begin, uint64_t end,
                        fetch_sink *sink, void *user, s3ckpt_error *error)
{
    struct region_read read = {.begin = begin, .end = end, .sink = sink, .user = user};
    int number = pass_on(&read, 0, output->head.data, output->head.size);
    if (number)
        return fail_system(error, number, "cannot write %s", output->path);
    for (size_t i = first_region_past(output, begin); i < output->regions.count; i++) {
        read.region = &output->regions.items[i];
        if (read.region->at >= end)
            break;
        read.begin = MAX(begin, read.region->at);
        read.end = MIN(end, read.region->at + read.region->bytes);
        if (read.begin < read.end)
            TRY(add_read(fetch, read, error));
    }
    return S3CKPT_OK;
}

s3ckpt_status fetch_finish(struct file_fetch *fetch, const struct export_plan *plan, s3ckpt_status status,
                           s3ckpt_error *error)
{
    if (status == S3CKPT_OK && fetch->state)
        status = s3ckpt_checkpoint_read(plan->checkpoint, fetch->state, NULL, error);
    s3ckpt_state_free(fetch->state);
    while (fetch->reads) {
        struct region_read *next = fetch->reads->next;
        free(fetch->reads);
        fetch->reads = next;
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
