#include "restore/plan.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/tiling.h"
#include "restore/fetch.h"

/* What does not fit in the message is counted. */
#define PROBLEM_TEXT_LIMIT 3400

struct planner {
    struct read_plan *plan;
    s3ckpt_checkpoint *checkpoint;
    ARRAY(struct record_want) wants; /* each target's, one after another */
    size_t *want_ends;
    struct buffer problems;
    size_t problem_count, untold;
    const struct item *last_problem;
};

static void PRINTF_LIKE(3) problem(struct planner *planner, struct target *target, const char *format, ...)
{
    const struct item *last = planner->last_problem;
    target->wanted = false;
    planner->last_problem = target->item;
    if (last && strcmp(last->name, target->item->name) == 0)
        return;
    planner->problem_count++;
    if (planner->problems.size > PROBLEM_TEXT_LIMIT) {
        planner->untold++;
        return;
    }
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    buffer_print(&planner->problems, "\n  \"%.200s\" %s", target->item->name, text);
}

/* Bytes of any kind may be read as any other, or as a tensor of bytes. */
static void match_form(struct planner *planner, struct target *target, const struct form *stored)
{
    const struct item *item = target->item;
    struct form wanted = item->form;
    if (item->scalar && stored->kind == S3CKPT_KIND_VALUE && stored->shape[0] > 0 &&
        stored->shape[0] <= SCALAR_TEXT_SIZE)
        scalar_redirect(&wanted, &target->view, target->text, (size_t)stored->shape[0]);
    else if (item->scalar)
        wanted.ndim = 0;
    else
        wanted.kind = stored->kind;
    if (!form_equal(&wanted, stored))
        problem(planner, target, "is stored as %s, but asked for as %s", form_label(stored).text,
                item->scalar ? "a number" : form_label(&item->form).text);
}

static bool want_own_copy(struct planner *planner, struct target *target, const struct catalog_entry *entry)
{
    const struct item *item = target->item;
    const s3ckpt_options *options = &planner->checkpoint->root->options;
    int saved_by = planner->checkpoint->manifest.world_size;
    int rank = item->flags & S3CKPT_FROM_RANK ? item->from_rank : options->rank;
    bool other_world = !(item->flags & S3CKPT_FROM_RANK) && saved_by != options->world_size;
    struct record_want want = {.name = entry->name};
    if (!other_world && checkpoint_writer_of(planner->checkpoint, entry, rank, &want.writer))
        return array_push(&planner->wants, want);
    if (item->flags & S3CKPT_OPTIONAL) {
        target->wanted = false;
        if (other_world)
            log_warn(&planner->checkpoint->root->log, &planner->checkpoint->warnings,
                     "\"%s\" was saved per rank by %d ranks, so it is not restored on %d", item->name,
                     saved_by, options->world_size);
    } else if (other_world) {
        problem(planner, target,
                "was saved per rank by %d ranks, and there are now %d; mark it optional, or read an old "
                "rank's copy by number",
                saved_by, options->world_size);
    } else {
        problem(planner, target, "is per rank, and rank %d saved none", rank);
    }
    return true;
}

static s3ckpt_status want_boxes(struct planner *planner, const struct target *target,
                                const struct catalog_entry *entry, s3ckpt_error *error)
{
    int64_t last = -1;
    struct layout_cursor boxes = catalog_boxes(&planner->checkpoint->catalog, entry);
    for (struct box common; layout_next(&boxes);) {
        if (boxes.at.writer == last ||
            !box_intersect(entry->form.ndim, &boxes.at.box, &target->view.box, &common))
            continue;
        last = boxes.at.writer;
        if (!array_push(&planner->wants, (struct record_want){(size_t)last, entry->name}))
            return fail_memory(error);
    }
    if (boxes.in.bad)
        return fail(error, S3CKPT_DAMAGED, "the catalog of %s has a malformed layout for \"%s\"",
                    planner->checkpoint->name, entry->name);
    return S3CKPT_OK;
}

static s3ckpt_status aim(struct planner *planner, struct target *target, const struct item *item,
                         s3ckpt_error *error)
{
    *target = (struct target){.item = item, .view = item->view, .device = DEVICE_HOST, .wanted = true};
    if (item->view.io.struct_size && !item->view.io.write)
        return fail(error, S3CKPT_INVALID, "\"%s\" has no write callback", item->name);
    if (!item->empty)
        TRY(view_locate(&item->view, planner->checkpoint->root->devices, &target->device, error));
    if (item->scalar && target->device != DEVICE_HOST)
        return fail(error, S3CKPT_INVALID, "\"%s\" is a number in GPU memory; add it as a tensor",
                    item->name);

    const struct catalog_entry *entry = catalog_find(&planner->checkpoint->catalog, item->name);
    if (!entry && (item->flags & S3CKPT_OPTIONAL))
        target->wanted = false;
    else if (!entry)
        problem(planner, target, "is missing");
    else if (entry->per_rank != !!(item->flags & S3CKPT_PER_RANK))
        problem(planner, target,
                entry->per_rank ? "is stored per rank, but not asked for so"
                                : "is asked for per rank, but not stored so");
    else if (entry->per_rank)
        return want_own_copy(planner, target, entry) ? S3CKPT_OK : fail_memory(error);
    else
        match_form(planner, target, &entry->form);
    return entry && target->wanted && !item->empty ? want_boxes(planner, target, entry, error) : S3CKPT_OK;
}

static bool overlaps(const struct view *view, const struct box *piece, int64_t start, int64_t count)
{
    for (int64_t done = 0; done < count;) {
        struct box part, common;
        done += box_take(view->ndim, piece, start + done, count - done, &part);
        if (box_intersect(view->ndim, &part, &view->box, &common))
            return true;
    }
    return false;
}

s3ckpt_status read_plan_add(struct read_plan *plan, const s3ckpt_checkpoint *checkpoint, size_t writer,
                            struct record record, const struct target *target, struct tiling *tiling,
                            s3ckpt_error *error)
{
    const struct index_summary *summary = &checkpoint->indexes[writer].head.summary;
    for (struct piece piece; index_next_piece(&record, &piece);) {
        if (tiling && !tiling_add(tiling, &piece.box))
            continue;
        struct read read = {.writer = (uint32_t)writer, .origin = (uint32_t)plan->origins.count};
        if (plan->origins.count == UINT32_MAX ||
            !array_push(&plan->origins, (struct origin){target, record.name, piece.box}))
            return fail_memory(error);
        while (index_next_chunk(&piece, summary, &read.chunk)) {
            int64_t count = (int64_t)(read.chunk.raw_size / piece.item_size);
            if ((!target || overlaps(&target->view, &piece.box, read.start, count)) &&
                !array_push(&plan->reads, read))
                return fail_memory(error);
            read.start += count;
        }
        if (piece.chunks.bad)
            return checkpoint_bad_index(checkpoint, writer, record.name, &piece.chunks, error);
    }
    return record.pieces.bad ? checkpoint_bad_index(checkpoint, writer, record.name, &record.pieces, error)
                             : S3CKPT_OK;
}

/* The pieces come from the indexes, so it is they, not the catalog's word, that must cover the target. */
static s3ckpt_status cover(struct planner *planner, struct target *target, size_t first_want, size_t end_want,
                           s3ckpt_error *error)
{
    const s3ckpt_checkpoint *checkpoint = planner->checkpoint;
    const struct catalog_entry *entry = catalog_find(&checkpoint->catalog, target->item->name);
    struct tiling tiling;
    tiling_begin(&tiling, target->view.ndim, &target->view.box);
    for (size_t i = first_want; i < end_want; i++) {
        struct record_want want = planner->wants.items[i];
        struct record record;
        TRY(checkpoint_record(checkpoint, want, &record, error));
        if (entry->per_rank)
            match_form(planner, target, &record.form);
        else if (!form_equal(&record.form, &entry->form))
            return checkpoint_bad_index(checkpoint, want.writer, want.name, NULL, error);
        if (!target->wanted || target->item->empty)
            return S3CKPT_OK;
        TRY(read_plan_add(planner->plan, checkpoint, want.writer, record, target, &tiling, error));
    }
    if (target->item->empty)
        return S3CKPT_OK;
    if (!tiling_exact(&tiling))
        return fail(error, S3CKPT_DAMAGED,
                    "the stored boxes of \"%s\" in %s do not cover what is asked for exactly once",
                    entry->name, checkpoint->name);
    planner->plan->bytes +=
        (uint64_t)box_elements(target->view.ndim, &target->view.box) * target->view.item_size;
    planner->plan->devices |= target->device == DEVICE_HOST ? 0 : UINT64_C(1) << target->device;
    return S3CKPT_OK;
}

static s3ckpt_status fetch_wants(struct planner *planner, const struct call *call)
{
    size_t count = planner->wants.count;
    struct record_want *sorted = calloc(count + 1, sizeof *sorted);
    if (!sorted)
        return fail_memory(call->error);
    for (size_t i = 0; i < count; i++)
        sorted[i] = planner->wants.items[i];
    s3ckpt_status status = checkpoint_fetch_records(planner->checkpoint, sorted, count, call);
    free(sorted);
    return status;
}

static s3ckpt_status cover_all(struct planner *planner, bool scalars, s3ckpt_error *error)
{
    for (size_t i = 0; i < planner->plan->targets.count; i++) {
        struct target *target = &planner->plan->targets.items[i];
        if (target->wanted && (target->item->scalar != SCALAR_NONE) == scalars)
            TRY(cover(planner, target, planner->want_ends[i], planner->want_ends[i + 1], error));
    }
    return S3CKPT_OK;
}

/* Only its text tells whether a value fits a C variable. */
static s3ckpt_status read_numbers(struct planner *planner, const struct call *call)
{
    struct read_plan *plan = planner->plan;
    TRY(cover_all(planner, true, call->error));
    TRY(fetch_chunks(planner->checkpoint, plan, NULL, NULL, call));
    plan->reads.count = plan->origins.count = 0;
    for (size_t i = 0; i < plan->targets.count; i++) {
        struct target *target = &plan->targets.items[i];
        enum scalar type = target->item->scalar;
        size_t length = (size_t)target->view.box.extent[0];
        if (type && target->wanted && !scalar_read(type, target->text, length, &target->number))
            problem(planner, target, "is stored as %.*s, but asked for as %s", (int)length, target->text,
                    type == SCALAR_INT ? "a 64-bit integer" : "a number");
    }
    return S3CKPT_OK;
}

static s3ckpt_status make(struct planner *planner, const s3ckpt_state *state, const struct call *call)
{
    struct read_plan *plan = planner->plan;
    size_t count = state->items.count;
    planner->want_ends = calloc(count + 1, sizeof *planner->want_ends);
    if (!planner->want_ends || !array_reserve(&plan->targets, count))
        return fail_memory(call->error);
    for (size_t i = 0; i < count; i++) {
        TRY(aim(planner, &plan->targets.items[plan->targets.count++], &state->items.items[i], call->error));
        planner->want_ends[i + 1] = planner->wants.count;
    }
    TRY(fetch_wants(planner, call));
    TRY(read_numbers(planner, call));
    TRY(cover_all(planner, false, call->error));
    if (!planner->problem_count)
        return S3CKPT_OK;
    error_set(call->error, S3CKPT_MISMATCH, "the state does not fit %s, in %zu %s:%s",
              planner->checkpoint->name, planner->problem_count,
              planner->problem_count == 1 ? "entry" : "entries", buffer_text(&planner->problems));
    if (planner->untold)
        error_append(call->error, "\n  and %zu more", planner->untold);
    return S3CKPT_MISMATCH;
}

s3ckpt_status read_plan_make(struct read_plan *plan, s3ckpt_checkpoint *checkpoint, const s3ckpt_state *state,
                             const struct call *call)
{
    *plan = (struct read_plan){0};
    TRY(state_check(state, call->error));
    struct planner planner = {.plan = plan, .checkpoint = checkpoint};
    s3ckpt_status status = make(&planner, state, call);
    free(planner.wants.items);
    free(planner.want_ends);
    buffer_free(&planner.problems);
    return checkpoint_explain(checkpoint, status, call);
}

void read_plan_free(struct read_plan *plan)
{
    free(plan->targets.items);
    free(plan->origins.items);
    free(plan->reads.items);
    *plan = (struct read_plan){0};
}
