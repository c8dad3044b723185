#include "restore/differences.h"

#include "codec/delta.h"

/* The gaps within a span take memory too. */
#define WIDEST_GAP (16 * KIB)
#define LONGEST_SPAN (4 * MIB)

/* A span is a range of one object. */
struct difference_span {
    uint32_t writer, base, object;
    uint64_t start, end;
    struct buffer bytes;
};

static struct difference_span span_of(const struct read *read, const struct layer *layer)
{
    return (struct difference_span){
        read->writer, layer->base, layer->object, layer->offset, layer->offset + layer->stored_size, {0}};
}

static int compare_objects(const struct difference_span *a, const struct difference_span *b)
{
    if (a->writer != b->writer)
        return COMPARE(a->writer, b->writer);
    return a->base != b->base ? COMPARE(a->base, b->base) : COMPARE(a->object, b->object);
}

static int compare_starts(const void *left, const void *right)
{
    const struct difference_span *a = left, *b = right;
    int order = compare_objects(a, b);
    return order ? order : COMPARE(a->start, b->start);
}

static int compare_within(const void *part, const void *whole)
{
    const struct difference_span *a = part, *b = whole;
    int order = compare_objects(a, b);
    return order ? order : a->start < b->start ? -1 : a->end > b->end;
}

uint64_t differences_size(const struct read *read)
{
    struct wire rest = read->chunk.differences;
    uint64_t size = 0;
    for (struct layer layer; index_next_difference(&rest, &layer);)
        size += layer.stored_size + WIDEST_GAP;
    return size;
}

/* Spans that overlap are always joined, so that each difference lies within exactly one. */
static void join_spans(struct differences *differences)
{
    struct difference_span *last = NULL;
    array_sort(&differences->spans, compare_starts);
    FOR_EACH (const struct difference_span, next, differences->spans) {
        bool near = last && !compare_objects(last, next) && next->start <= last->end + WIDEST_GAP;
        if (near && (next->start < last->end || last->end - last->start < LONGEST_SPAN)) {
            last->end = MAX(last->end, next->end);
        } else {
            last = last ? last + 1 : differences->spans.items;
            *last = *next;
        }
    }
    differences->spans.count = last ? (size_t)(last - differences->spans.items) + 1 : 0;
}

struct span_fetch {
    s3ckpt_checkpoint *checkpoint;
    struct difference_span *spans;
};

static s3ckpt_status fetch_span(void *user, size_t index, const struct call *call)
{
    const struct span_fetch *fetch = user;
    struct difference_span *span = &fetch->spans[index];
    struct store *store = fetch->checkpoint->reader;
    uint64_t size = span->end - span->start;
    atomic_fetch_add(&fetch->checkpoint->stored_bytes, size);
    if (!buffer_extend(&span->bytes, size))
        return fail_memory(call->error);
    buffer_truncate(&span->bytes, 0);
    TRY(store->ops->get(store,
                        checkpoint_data_key(fetch->checkpoint, span->writer, span->base, span->object).text,
                        span->start, size, store_append, &span->bytes, call));
    return span->bytes.size == size ? S3CKPT_OK
                                    : fail(call->error, S3CKPT_IO_ERROR, "the store ended a read early");
}

s3ckpt_status differences_fetch(struct differences *differences, s3ckpt_checkpoint *checkpoint,
                                const struct read *reads, size_t count, const struct call *call)
{
    for (size_t i = 0; i < count; i++) {
        struct wire rest = reads[i].chunk.differences;
        for (struct layer layer; index_next_difference(&rest, &layer);)
            if (!array_push(&differences->spans, span_of(&reads[i], &layer)))
                return fail_memory(call->error);
    }
    if (!differences->spans.count)
        return S3CKPT_OK;
    join_spans(differences);
    return workers_each(checkpoint->engine->network, differences->spans.count, fetch_span,
                        &(struct span_fetch){checkpoint, differences->spans.items}, call);
}

void differences_free(struct differences *differences)
{
    FOR_EACH (struct difference_span, span, differences->spans)
        buffer_free(&span->bytes);
    free(differences->spans.items);
    *differences = (struct differences){0};
}

s3ckpt_status differences_apply(const struct differences *differences, struct coder *coder,
                                const struct read *read, void *raw, uint32_t crc32c, size_t *layer)
{
    struct wire rest = read->chunk.differences;
    bool is_known = true; /* `crc32c` is that of `raw` as it now is. */
    for (struct layer next; index_next_difference(&rest, &next);) {
        struct difference_span wanted = span_of(read, &next);
        const struct difference_span *span = array_find(&differences->spans, &wanted, compare_within);
        if ((is_known && crc32c != next.crc32c_before) || !span)
            return S3CKPT_DAMAGED;
        if (layer)
            ++*layer;
        is_known = layer || !wire_more(&rest);
        TRY(delta_apply(coder, span->bytes.data + (next.offset - span->start), next.stored_size, raw,
                        read->chunk.raw_size, is_known ? &crc32c : NULL));
    }
    return is_known && crc32c == read->chunk.crc32c ? S3CKPT_OK : S3CKPT_DAMAGED;
}
