#include <string.h>

#include "base/random.h"
#include "codec/crc32c.h"
#include "save/plan.h"

static struct claim claim_of(const struct save_plan *plan, const struct holding *holding)
{
    const struct item *item = &holding->item;
    struct claim claim = {.strict = item->flags & S3CKPT_MUST_MATCH};
    for (size_t i = 0; i < holding->sample_count; i++) {
        const struct chunk *sample = &plan->slices.items[holding->first_slice + i].chunk;
        claim.digest = crc32c_join(claim.digest, sample->crc32c, sample->raw_size);
    }
    /* Copies of what is no tensor are compared whatever their lengths. */
    if (item->form.kind != S3CKPT_KIND_TENSOR) {
        claim.digest = crc32c(claim.digest, item->form.shape, sizeof(int64_t));
        return claim;
    }
    size_t size = (size_t)item->view.ndim * sizeof(int64_t);
    claim.box_hash =
        hash_bytes(hash_bytes(HASH_START, item->view.box.offset, size), item->view.box.extent, size);
    return claim;
}

static s3ckpt_status add_holding(const struct save_plan *plan, size_t number, struct index_builder *builder,
                                 s3ckpt_error *error)
{
    const struct holding *holding = &plan->holdings.items[number];
    const struct item *item = &holding->item;
    if (holding->claims) {
        struct claim claim = claim_of(plan, holding);
        index_add_claim(builder, &claim);
    }
    for (size_t i = 0; i < holding->chunk_count; i++)
        index_add_chunk(builder, &plan->slices.items[holding->first_slice + holding->sample_count + i].chunk);
    if (holding->stores)
        index_add_piece(builder, item->view.ndim, &holding->piece);
    if (number + 1 < plan->holdings.count && strcmp(item->name, holding[1].item.name) == 0)
        return S3CKPT_OK;
    unsigned flags =
        (item->flags & S3CKPT_PER_RANK ? RECORD_PER_RANK : 0U) | (holding->loose ? RECORD_LOOSE : 0U);
    return index_add_record(builder, item->name, &item->form, flags, error);
}

s3ckpt_status save_plan_write_index(const struct save_plan *plan, const struct index_summary *summary,
                                    struct buffer *out, struct frame *head, s3ckpt_error *error)
{
    struct index_builder builder = {0};
    s3ckpt_status status = S3CKPT_OK;
    for (size_t i = 0; !status && i < plan->holdings.count; i++)
        status = add_holding(plan, i, &builder, error);
    if (!status)
        status = index_finish(&builder, summary, out, head, error);
    index_builder_free(&builder);
    return status;
}
