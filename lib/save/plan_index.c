#include <string.h>

#include "codec/crc64.h"
#include "save/plan.h"

/*
 * Adds the shape to the checksum, since copies of a blob may differ in length. It avoids 0, which in a claim
 * means no checksum.
 */
static uint64_t seal(uint64_t crc, const struct form *form)
{
    crc = crc64(crc, form->shape, (size_t)form->ndim * sizeof *form->shape);
    return crc ? crc : 1;
}

static uint64_t probe_crc(const struct save_plan *plan, const struct source *source)
{
    return plan->slices.items[source->first_chunk - 1].crc64;
}

/* The digest does not depend on how the bytes were cut, so ranks with different roles can compare theirs. */
static uint64_t digest_of(const struct save_plan *plan, const struct source *source)
{
    enum digesting digesting = source->role.digesting;
    uint64_t crc = digesting == DIGESTS_PROBE ? probe_crc(plan, source) : 0;
    for (size_t i = 0; digesting == DIGESTS_CHUNKS && i < source->chunk_count; i++) {
        const struct slice *slice = &plan->slices.items[source->first_chunk + i];
        crc = crc64_join(crc, slice->crc64, slice->chunk.raw_size);
    }
    for (size_t i = 0; i < source->scan_count; i++) {
        const struct scan *scan = &plan->scans.items[source->first_scan + i];
        crc = crc64_join(crc, scan->crc64, scan->size);
    }
    return seal(crc, &source->item.form);
}

static struct claim claim_of(const struct save_plan *plan, const struct source *source)
{
    const struct save_role *role = &source->role;
    const struct view *view = &source->item.view;
    struct claim claim = {.terms = role->terms, .copy.box = view->box};
    if (role->digesting)
        claim.digest = digest_of(plan, source);
    if (role->probe.count && role->digesting != DIGESTS_PROBE)
        claim.samples = seal(probe_crc(plan, source), &source->item.form);
    if (role->storing == STORES_PIECE)
        claim.stored_bytes = (uint64_t)box_elements(view->ndim, &role->piece) * view->item_size;
    return claim;
}

static s3ckpt_status add_source(const struct save_plan *plan, size_t number, const struct reuse *reuse,
                                struct used_bases *used, struct index_builder *builder, s3ckpt_error *error)
{
    const struct source *own = &plan->sources.items[number], *source = own->tied_to ? own->tied_to : own;
    const struct item *item = &own->item;
    for (size_t i = 0; i < source->chunk_count; i++) {
        const struct slice *slice = &plan->slices.items[source->first_chunk + i];
        if (slice->reused)
            reuse_add_chunk(reuse, slice->reused, &slice->chunk, used, builder);
        else
            index_add_chunk(builder, &slice->chunk);
    }
    if (source->role.storing == STORES_PIECE)
        index_add_piece(builder, item->view.ndim, &source->role.piece);
    if (source->role.claims) {
        struct claim claim = claim_of(plan, source);
        index_add_claim(builder, item->view.ndim, &claim);
    }
    if (number + 1 < plan->sources.count && strcmp(item->name, own[1].item.name) == 0)
        return S3CKPT_OK;
    unsigned flags =
        (item->flags & S3CKPT_PER_RANK ? RECORD_PER_RANK : 0U) | (source->role.loose ? RECORD_LOOSE : 0U);
    return index_add_record(builder, item->name, &item->form, flags, error);
}

s3ckpt_status save_plan_write_index(const struct save_plan *plan, const struct reuse *reuse,
                                    struct index_summary summary, struct buffer *out, struct frame *head,
                                    s3ckpt_error *error)
{
    SCOPED(index_builder_free)
    struct index_builder builder = {.incremental = summary.features & FEATURE_BIT(FEATURE_INCREMENTAL)};
    struct used_bases used = {0};
    for (size_t i = 0; i < plan->sources.count; i++)
        TRY(add_source(plan, i, reuse, &used, &builder, error));
    summary.bases = used.items;
    summary.base_count = used.count;
    return index_finish(&builder, &summary, out, head, error);
}
