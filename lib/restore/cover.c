#include "restore/cover.h"

#include <stdlib.h>

#include "format/tiling.h"

/* In a longer row, the slices of some dozens of ranks have few chunks in common. */
#define LONGEST_SHARED_ROW (32 * CHUNK_MAX)

/* This tracks how much of one target the pieces have covered so far. */
struct filling {
    struct tiling tiling;
    uint32_t origin;  /* This is the number of the target's origin for the piece being added. */
    size_t last_read; /* This is the number of the target's last read, plus one. */
};

struct cover {
    struct read_plan *plan;
    const s3ckpt_checkpoint *checkpoint;
    const char *name;
    s3ckpt_error *error;

    const struct demand *demand; /* This is NULL if the chunks are only to be checked. */
    struct box_tree targets;
    struct filling *fillings; /* There is one for each of the demand's targets. */

    ARRAY(struct claim) claims; /* These claims were made by the demand's rank. */
    struct box_tree held;       /* This holds the boxes of those claims. */
};

s3ckpt_status demand_tree(const struct demand *demand, struct box_tree *tree, s3ckpt_error *error)
{
    *tree = (struct box_tree){0};
    for (size_t i = 0; i < demand->count; i++) {
        const struct read_target *target = demand->targets[i];
        if (!target->wanted || target->item->empty)
            continue;
        tree->ndim = target->view.ndim;
        if (!box_tree_add(tree, &target->view.box, i))
            return fail_memory(error);
    }
    return box_tree_build(tree) ? S3CKPT_OK : fail_memory(error);
}

/* The functions below that return a bool return false if memory runs out. */

/* Returns the outermost dimension, but never the first, from which on the piece's rows are shared. */
static int first_row_dimension(int ndim, const struct piece *piece)
{
    uint64_t bytes = piece->item_size;
    while (ndim > 1 && (bytes *= (uint64_t)piece->box.extent[ndim - 1]) <= LONGEST_SHARED_ROW)
        ndim--;
    return ndim;
}

static bool add_origin(struct cover *cover, const struct read_target *target, const struct piece *piece,
                       uint32_t *number)
{
    struct read_plan *plan = cover->plan;
    struct origin origin = {target, cover->name, piece->box, false};
    struct box common;
    int ndim = cover->targets.ndim;
    /* The ends of a flat range cut rows too, but each in a chunk that only one neighbour wants. */
    if (target && !target->item->flat && box_intersect(ndim, &target->view.box, &piece->box, &common))
        for (int d = first_row_dimension(ndim, piece); d < ndim; d++)
            origin.sliced |= common.extent[d] < piece->box.extent[d];
    plan->slices_alone |= origin.sliced;
    *number = (uint32_t)plan->origins.count;
    return *number < UINT32_MAX && array_push(&plan->origins, origin);
}

/*
 * Adds a chunk that no target overlaps, if it shares a row with a sliced one. Going by whole rows gives ranks
 * that hold different columns the very same chunks, even where a chunk is shorter than a row.
 */
static bool add_read_for_others(struct cover *cover, const struct piece *piece, struct read read)
{
    int ndim = cover->targets.ndim;
    int64_t count = (int64_t)(read.chunk.raw_size / piece->item_size);
    read.for_others = true;
    for (int64_t done = 0; done < count;) {
        struct box rows;
        done += box_take(ndim, &piece->box, read.start + done, count - done, &rows);
        for (int d = first_row_dimension(ndim, piece); d < ndim; d++) {
            rows.offset[d] = piece->box.offset[d];
            rows.extent[d] = piece->box.extent[d];
        }
        for (size_t i = 0, hits = box_tree_search(&cover->targets, &rows); i < hits; i++) {
            read.origin = cover->fillings[cover->targets.found[i]].origin;
            if (cover->plan->origins.items[read.origin].sliced)
                return array_push(&cover->plan->reads, read);
        }
    }
    return true;
}

/* Adds the read once for each target that its chunk overlaps. */
static bool add_reads(struct cover *cover, const struct piece *piece, struct read read)
{
    struct read_plan *plan = cover->plan;
    size_t first = plan->reads.count;
    if (read.chunk.codec == CODEC_ZEROS)
        read.chunk.offset = first;
    if (!cover->demand)
        return array_push(&plan->reads, read);
    int64_t count = (int64_t)(read.chunk.raw_size / piece->item_size);
    for (int64_t done = 0; done < count;) {
        struct box part;
        done += box_take(cover->targets.ndim, &piece->box, read.start + done, count - done, &part);
        for (size_t i = 0, hits = box_tree_search(&cover->targets, &part); i < hits; i++) {
            struct filling *filling = &cover->fillings[cover->targets.found[i]];
            if (filling->last_read > first)
                continue;
            read.origin = filling->origin;
            if (!array_push(&plan->reads, read))
                return false;
            filling->last_read = plan->reads.count;
        }
    }
    return plan->reads.count > first || add_read_for_others(cover, piece, read);
}

static s3ckpt_status add_piece(struct cover *cover, size_t writer, struct piece piece)
{
    struct read read = {.writer = (uint32_t)writer};
    if (cover->demand) {
        size_t hits = box_tree_search(&cover->targets, &piece.box);
        if (!hits)
            return S3CKPT_OK;
        for (size_t i = 0; i < hits; i++) {
            size_t place = cover->targets.found[i];
            tiling_add(&cover->fillings[place].tiling, &piece.box);
            if (!add_origin(cover, cover->demand->targets[place], &piece, &cover->fillings[place].origin))
                return fail_memory(cover->error);
        }
    } else if (!add_origin(cover, NULL, &piece, &read.origin)) {
        return fail_memory(cover->error);
    }
    while (index_next_chunk(&piece, &cover->checkpoint->indexes[writer].head.summary, &read.chunk)) {
        if (!add_reads(cover, &piece, read))
            return fail_memory(cover->error);
        read.start += (int64_t)(read.chunk.raw_size / piece.item_size);
    }
    return checkpoint_check_index(cover->checkpoint, writer, cover->name, &piece.chunks, cover->error);
}

/* Adds the record's pieces, and any copies that are stored with its claims. */
static s3ckpt_status add_record(struct cover *cover, size_t writer, struct record record)
{
    for (struct piece piece; index_next_piece(&record, &piece);)
        TRY(add_piece(cover, writer, piece));
    TRY(checkpoint_check_index(cover->checkpoint, writer, cover->name, &record.pieces, cover->error));
    for (struct claim claim; index_next_claim(&record, &claim);)
        if (wire_more(&claim.copy.chunks))
            TRY(add_piece(cover, writer, claim.copy));
    return checkpoint_check_index(cover->checkpoint, writer, cover->name, &record.claims, cover->error);
}

s3ckpt_status cover_for_check(struct read_plan *plan, const s3ckpt_checkpoint *checkpoint, size_t writer,
                              struct record record, s3ckpt_error *error)
{
    struct cover cover = {.plan = plan, .checkpoint = checkpoint, .name = record.name, .error = error};
    return add_record(&cover, writer, record);
}

/* Call cover_end whatever happens. */
static s3ckpt_status cover_begin(struct cover *cover, struct read_plan *plan,
                                 const s3ckpt_checkpoint *checkpoint, const struct demand *demand,
                                 s3ckpt_error *error)
{
    *cover = (struct cover){.plan = plan,
                            .checkpoint = checkpoint,
                            .name = demand->entry->name,
                            .error = error,
                            .demand = demand,
                            .fillings = calloc(demand->count, sizeof *cover->fillings)};
    if (!cover->fillings)
        return fail_memory(error);
    for (size_t i = 0; i < demand->count; i++)
        tiling_begin(&cover->fillings[i].tiling, demand->targets[i]->view.ndim,
                     &demand->targets[i]->view.box);
    return demand_tree(demand, &cover->targets, error);
}

/*
 * Checks that the pieces from the indexes cover each target exactly once, rather than trusting the catalog's
 * layout.
 */
static s3ckpt_status cover_end(struct cover *cover, s3ckpt_status status)
{
    for (size_t i = 0; !status && i < cover->demand->count; i++) {
        const struct read_target *target = cover->demand->targets[i];
        if (!target->wanted || target->item->empty)
            continue;
        if (!tiling_exact(&cover->fillings[i].tiling))
            status = fail(cover->error, S3CKPT_DAMAGED,
                          "the stored boxes of \"%s\" in %s do not cover what is asked for exactly once",
                          cover->name, cover->checkpoint->name);
        cover->plan->bytes +=
            (uint64_t)box_elements(target->view.ndim, &target->view.box) * target->view.item_size;
        cover->plan->devices |= target->device == DEVICE_HOST ? 0 : UINT64_C(1) << target->device;
    }
    box_tree_free(&cover->targets);
    box_tree_free(&cover->held);
    free(cover->fillings);
    free(cover->claims.items);
    return status;
}

s3ckpt_status cover_from_record(struct read_plan *plan, const s3ckpt_checkpoint *checkpoint,
                                const struct demand *demand, size_t writer, struct record record,
                                s3ckpt_error *error)
{
    struct cover cover;
    s3ckpt_status status = cover_begin(&cover, plan, checkpoint, demand, error);
    return cover_end(&cover, status ? status : add_record(&cover, writer, record));
}

static s3ckpt_status check_form(const struct cover *cover, size_t writer, const struct record *record)
{
    return form_equal(&record->form, &cover->demand->entry->form)
               ? S3CKPT_OK
               : checkpoint_bad_index(cover->checkpoint, writer, cover->name, cover->error);
}

static s3ckpt_status learn_held(struct cover *cover, struct record own)
{
    size_t writer = (size_t)cover->demand->rank;
    TRY(check_form(cover, writer, &own));
    for (struct claim claim; index_next_claim(&own, &claim);)
        if (!array_push(&cover->claims, claim))
            return fail_memory(cover->error);
    TRY(checkpoint_check_index(cover->checkpoint, writer, cover->name, &own.claims, cover->error));
    cover->held.ndim = own.form.ndim;
    for (size_t i = 0; i < cover->claims.count; i++)
        if (!box_tree_add(&cover->held, &cover->claims.items[i].copy.box, i))
            return fail_memory(cover->error);
    return box_tree_build(&cover->held) ? S3CKPT_OK : fail_memory(cover->error);
}

static s3ckpt_status add_piece_or_own_copy(struct cover *cover, size_t writer, struct piece piece,
                                           bool *borrowed)
{
    int rank = cover->demand->rank;
    if (rank >= 0 && writer == (size_t)rank)
        return add_piece(cover, writer, piece);
    size_t hits = box_tree_search(&cover->held, &piece.box);
    for (size_t i = 0; i < hits; i++) {
        const struct piece *copy = &cover->claims.items[cover->held.found[i]].copy;
        if (wire_more(&copy->chunks) && box_equal(cover->held.ndim, &copy->box, &piece.box))
            return add_piece(cover, (size_t)rank, *copy);
    }
    size_t origins = cover->plan->origins.count;
    TRY(add_piece(cover, writer, piece));
    *borrowed |= !hits && cover->plan->origins.count > origins;
    return S3CKPT_OK;
}

static s3ckpt_status add_pieces(struct cover *cover, struct record_want want, bool *borrowed)
{
    struct record record;
    TRY(checkpoint_record(cover->checkpoint, want, &record, cover->error));
    TRY(check_form(cover, want.writer, &record));
    for (struct piece piece; index_next_piece(&record, &piece);)
        TRY(add_piece_or_own_copy(cover, want.writer, piece, borrowed));
    return checkpoint_check_index(cover->checkpoint, want.writer, cover->name, &record.pieces, cover->error);
}

s3ckpt_status cover_from_layout(struct read_plan *plan, const s3ckpt_checkpoint *checkpoint,
                                const struct demand *demand, const struct record_want *wants, size_t count,
                                const struct record *own, bool *borrowed, s3ckpt_error *error)
{
    struct cover cover;
    s3ckpt_status status = cover_begin(&cover, plan, checkpoint, demand, error);
    if (!status && own)
        status = learn_held(&cover, *own);
    for (size_t i = 0; !status && i < count; i++)
        status = add_pieces(&cover, wants[i], borrowed);
    return cover_end(&cover, status);
}
