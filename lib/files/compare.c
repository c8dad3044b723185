/*
 * This file compares two checkpoints a window at a time. It reads a window of the first into memory, and
 * compares the same elements of the second with that as they arrive.
 */
#include <math.h>
#include <string.h>

#include "base/size.h"
#include "files/numbers.h"
#include "root_access.h"

enum { BATCH = 512, MOST_SLICES = 16384 };
#define MOST_WINDOW_BYTES (256 * MIB)

struct measures {
    uint64_t differing;
    double largest;
    long double squares, squares_before;
};

/* A pair is one entry, or one rank's copy of it, in both checkpoints. An absent side has no name. */
struct pair {
    s3ckpt_entry before, after;
    int rank;
    bool changed, measured, to_read;
    struct measures measures;
};

struct slice {
    struct comparison *comparison;
    struct pair *pair;
    s3ckpt_range range;
    char *before;
};

struct comparison {
    s3ckpt_checkpoint *before, *after;
    s3ckpt_compare_options options;
    ARRAY(struct pair) pairs;
    ARRAY(struct slice) slices;
    char *window;
    uint64_t window_size, window_used;

    pthread_mutex_t lock; /* It guards these, and the pairs while the second checkpoint is being read. */
    uint64_t done, total;
};

static uint64_t elements_of(const s3ckpt_entry *entry)
{
    return entry->bytes / s3ckpt_dtype_size(entry->dtype);
}

static bool is_by_rank(const s3ckpt_entry *entry)
{
    return entry->per_rank || entry->differs;
}

static size_t values_per_element(s3ckpt_dtype dtype)
{
    return numbers_widen((double[2]){0}, (const double[2]){0}, dtype, 1);
}

static s3ckpt_status add_pair(struct comparison *comparison, const s3ckpt_entry *before,
                              const s3ckpt_entry *after, int rank, s3ckpt_error *error)
{
    struct pair pair = {.rank = rank, .changed = true};
    if (before)
        pair.before = *before;
    if (after)
        pair.after = *after;
    if (before && after && before->kind == after->kind && is_by_rank(before) == is_by_rank(after) &&
        before->ndim == after->ndim &&
        memcmp(before->shape, after->shape, (size_t)before->ndim * sizeof *before->shape) == 0) {
        pair.changed = before->dtype != after->dtype;
        pair.measured = comparison->options.measure && before->kind == S3CKPT_KIND_TENSOR &&
                        values_per_element(before->dtype) == values_per_element(after->dtype);
        pair.to_read = pair.measured || !pair.changed;
        comparison->total += pair.to_read ? before->bytes : 0;
    }
    return (!before && !after) || array_push(&comparison->pairs, pair) ? S3CKPT_OK : fail_memory(error);
}

static s3ckpt_status add_name(struct comparison *comparison, const char *name, s3ckpt_error *error)
{
    const s3ckpt_entry *before = s3ckpt_checkpoint_find(comparison->before, name);
    const s3ckpt_entry *after = s3ckpt_checkpoint_find(comparison->after, name);
    if (!before || !after || !is_by_rank(before) || !is_by_rank(after))
        return add_pair(comparison, before, after, -1, error);
    int ranks = MAX(s3ckpt_checkpoint_info(comparison->before)->world_size,
                    s3ckpt_checkpoint_info(comparison->after)->world_size);
    for (int rank = 0; rank < ranks; rank++) {
        TRY(s3ckpt_checkpoint_find_rank(comparison->before, name, rank, &before, error));
        TRY(s3ckpt_checkpoint_find_rank(comparison->after, name, rank, &after, error));
        TRY(add_pair(comparison, before, after, rank, error));
    }
    return S3CKPT_OK;
}

/* With one dtype an element differs if its bits do, and with two if its value does. */
static void measure_batch(struct measures *measures, const struct pair *pair, const char *before,
                          const char *after, size_t count)
{
    double old[2 * BATCH], new[2 * BATCH];
    size_t size = s3ckpt_dtype_size(pair->before.dtype);
    size_t width = numbers_widen(old, before, pair->before.dtype, count) / count;
    bool by_bits = pair->before.dtype == pair->after.dtype;
    numbers_widen(new, after, pair->after.dtype, count);
    for (size_t element = 0; element < count; element++) {
        bool differs = false;
        for (size_t i = element * width; i < (element + 1) * width; i++) {
            if (isfinite(old[i]))
                measures->squares_before += (long double)old[i] * old[i];
            if (old[i] == new[i] || (isnan(old[i]) && isnan(new[i])))
                continue;
            double distance = isnan(old[i] - new[i]) ? INFINITY : fabs(old[i] - new[i]);
            measures->largest = MAX(measures->largest, distance);
            measures->squares += (long double)distance * distance;
            differs = true;
        }
        measures->differing +=
            differs || (by_bits && memcmp(before + element * size, after + element * size, size) != 0);
    }
}

static int compare_bytes(void *user, uint64_t offset, const void *data, size_t bytes)
{
    const struct slice *slice = user;
    struct comparison *comparison = slice->comparison;
    struct pair *pair = slice->pair;
    size_t size_before = s3ckpt_dtype_size(pair->before.dtype), size = s3ckpt_dtype_size(pair->after.dtype);
    size_t count = bytes / size;
    const char *before = slice->before + offset / size * size_before;
    struct measures more = {0};
    for (size_t done = 0; pair->measured && done < count; done += BATCH)
        measure_batch(&more, pair, before + done * size_before, (const char *)data + done * size,
                      MIN(count - done, BATCH));
    bool changed = pair->measured ? more.differing > 0 : memcmp(before, data, bytes) != 0;

    LOCKED(&comparison->lock);
    pair->changed |= changed;
    pair->measures.differing += more.differing;
    pair->measures.largest = MAX(pair->measures.largest, more.largest);
    pair->measures.squares += more.squares;
    pair->measures.squares_before += more.squares_before;
    comparison->done += count * size_before;
    if (comparison->options.progress)
        comparison->options.progress(comparison->options.user, comparison->done, comparison->total);
    return 0;
}

static s3ckpt_status read_side(struct comparison *comparison, bool after, s3ckpt_error *error)
{
    s3ckpt_state *state;
    if (s3ckpt_state_new(&state) != S3CKPT_OK)
        return fail_memory(error);
    FOR_EACH (struct slice, slice, comparison->slices) {
        const struct pair *pair = slice->pair;
        const s3ckpt_entry *entry = after ? &pair->after : &pair->before;
        s3ckpt_io io = S3CKPT_IO_CALLBACKS(.user = slice, .write = compare_bytes);
        s3ckpt_tensor tensor =
            S3CKPT_TENSOR(.data = after ? NULL : slice->before, .io = after ? &io : NULL,
                          .dtype = entry->dtype, .ndim = entry->ndim,
                          .flat = (uint64_t)slice->range.count < elements_of(entry) ? &slice->range : NULL,
                          .flags = pair->rank < 0 ? 0 : S3CKPT_FROM_RANK, .from_rank = MAX(pair->rank, 0));
        memcpy(tensor.shape, entry->shape, sizeof tensor.shape);
        /* If adding fails, the state remembers why, and the read reports it. */
        s3ckpt_add_tensor(state, entry->name, &tensor);
    }
    s3ckpt_status status =
        s3ckpt_checkpoint_read(after ? comparison->after : comparison->before, state, NULL, error);
    s3ckpt_state_free(state);
    return status;
}

static s3ckpt_status compare_window(struct comparison *comparison, s3ckpt_error *error)
{
    TRY(read_side(comparison, false, error));
    TRY(read_side(comparison, true, error));
    comparison->slices.count = comparison->window_used = 0;
    return S3CKPT_OK;
}

/* Once a pair is known to differ, the rest of it is read only to be measured. */
static s3ckpt_status add_slices(struct comparison *comparison, struct pair *pair, s3ckpt_error *error)
{
    uint64_t size = s3ckpt_dtype_size(pair->before.dtype), elements = elements_of(&pair->before), first = 0;
    while (first < elements && (pair->measured || !pair->changed)) {
        uint64_t count = MIN(elements - first, (comparison->window_size - comparison->window_used) / size);
        if (!count || comparison->slices.count == MOST_SLICES) {
            TRY(compare_window(comparison, error));
            continue;
        }
        if (!array_push(&comparison->slices, (struct slice){comparison,
                                                            pair,
                                                            {(int64_t)first, (int64_t)count},
                                                            comparison->window + comparison->window_used}))
            return fail_memory(error);
        comparison->window_used += count * size;
        first += count;
    }
    comparison->done += (elements - first) * size;
    return S3CKPT_OK;
}

static void report(const struct comparison *comparison, const struct pair *pair)
{
    s3ckpt_change change = {.name = pair->before.name ? pair->before.name : pair->after.name,
                            .rank = pair->rank,
                            .before = pair->before.name ? &pair->before : NULL,
                            .after = pair->after.name ? &pair->after : NULL,
                            .measured = pair->measured,
                            .differing = pair->measures.differing,
                            .largest = pair->measures.largest,
                            .norm = (double)sqrtl(pair->measures.squares),
                            .norm_before = (double)sqrtl(pair->measures.squares_before)};
    comparison->options.changed(comparison->options.user, &change);
}

static s3ckpt_status compare(struct comparison *comparison, const char *const *names, size_t count,
                             s3ckpt_error *error)
{
    for (size_t i = 0; i < count; i++)
        TRY(add_name(comparison, names[i], error));
    uint64_t budget = root_options(checkpoint_root(comparison->before))->memory_budget;
    comparison->window_size = MIN(MIN(budget, MOST_WINDOW_BYTES), comparison->total);
    comparison->window = allocate(comparison->window_size, 1);
    if (!comparison->window)
        return fail_memory(error);
    FOR_EACH (struct pair, pair, comparison->pairs)
        if (pair->to_read)
            TRY(add_slices(comparison, pair, error));
    if (comparison->slices.count)
        TRY(compare_window(comparison, error));
    FOR_EACH (const struct pair, pair, comparison->pairs)
        if (pair->changed)
            report(comparison, pair);
    return S3CKPT_OK;
}

s3ckpt_status s3ckpt_compare(s3ckpt_checkpoint *before, s3ckpt_checkpoint *after, const char *const *names,
                             size_t count, const s3ckpt_compare_options *options, s3ckpt_error *error)
{
    struct comparison comparison = {.before = before, .after = after, .lock = PTHREAD_MUTEX_INITIALIZER};
    TRY(options_copy(&comparison.options, sizeof comparison.options, options, "s3ckpt_compare_options",
                     error));
    if (!before || !after || (count && !names) || !comparison.options.changed)
        return fail(error, S3CKPT_INVALID, "s3ckpt_compare needs two checkpoints, the names, and `changed`");
    s3ckpt_status status = compare(&comparison, names, count, error);
    free(comparison.pairs.items);
    free(comparison.slices.items);
    free(comparison.window);
    return status;
}
