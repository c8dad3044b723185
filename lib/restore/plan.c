#include "restore/plan.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/name_list.h"
#include "restore/cover.h"
#include "restore/fetch.h"

/* Problems beyond this many bytes of text are only counted. */
#define PROBLEM_TEXT_LIMIT 3400

/* An order is a demand, with the records that can meet it. */
struct order {
    struct demand demand;
    bool has_own; /* The index of `own_writer` may hold the copy of the demand's rank. */
    size_t own_writer;
    size_t first_want, want_count; /* These locate, among the planner's wants, the writers that it needs. */
    bool borrowed;                 /* Some of its bytes come from another rank's copy. */
};

struct read_planner {
    struct read_plan *plan;
    s3ckpt_checkpoint *checkpoint;
    ARRAY(struct read_target *) sorted; /* The checkpoint has an entry for each of these targets. */
    ARRAY(struct order) orders;
    ARRAY(struct record_want) wants;
    struct buffer problems;
    size_t problem_count, untold;
    const struct item *last_problem;
};

static void PRINTF_LIKE(3)
    problem(struct read_planner *planner, struct read_target *target, const char *format, ...)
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

/*
 * Only the dtype and shape must match, so a blob or a value may be read as either, or as a tensor of bytes.
 */
static void match_form(struct read_planner *planner, struct read_target *target, const struct form *stored)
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

/*
 * Returns the rank whose copy the item asks for, or -1 if it asks for its own and the world size has changed.
 */
static int rank_asked_for(const struct read_planner *planner, const struct item *item)
{
    const s3ckpt_options *options = planner->checkpoint->engine->options;
    if (item->flags & S3CKPT_FROM_RANK)
        return item->from_rank;
    return planner->checkpoint->manifest.world_size == options->world_size ? options->rank : -1;
}

static s3ckpt_status aim(struct read_planner *planner, struct read_target *target, const struct item *item,
                         s3ckpt_error *error)
{
    *target = (struct read_target){
        .item = item, .view = item->view, .device = DEVICE_HOST, .rank = -1, .wanted = true};
    if (item->view.io.struct_size && !item->view.io.write)
        return fail(error, S3CKPT_INVALID, "\"%s\" has no write callback", item->name);
    TRY(item_locate(item, planner->checkpoint->engine->devices, &target->device, error));

    const struct catalog_entry *entry = catalog_find(&planner->checkpoint->catalog, item->name);
    if (!entry && (item->flags & S3CKPT_OPTIONAL))
        target->wanted = false;
    else if (!entry)
        problem(planner, target, "is missing");
    else if (entry->per_rank != !!(item->flags & S3CKPT_PER_RANK) && !(item->flags & S3CKPT_FROM_RANK))
        problem(planner, target,
                entry->per_rank ? "is stored per rank, but not asked for so"
                                : "is asked for per rank, but not stored so");
    else if (entry->per_rank || entry->difference == DIFFERENCE_KEPT)
        target->rank = rank_asked_for(planner, item);
    return !target->wanted || array_push(&planner->sorted, target) ? S3CKPT_OK : fail_memory(error);
}

static void lack_own_copy(struct read_planner *planner, struct read_target *target)
{
    const struct item *item = target->item;
    int saved_by = planner->checkpoint->manifest.world_size,
        now = planner->checkpoint->engine->options->world_size;
    if (item->flags & S3CKPT_OPTIONAL) {
        target->wanted = false;
        if (target->rank < 0)
            log_warn(&planner->checkpoint->engine->log, &planner->checkpoint->warnings,
                     "\"%s\" was saved per rank by %d ranks, so it is not restored on %d", item->name,
                     saved_by, now);
    } else if (target->rank < 0) {
        problem(planner, target,
                "was saved per rank by %d ranks, and there are now %d; mark it optional, or read an old "
                "rank's copy by number",
                saved_by, now);
    } else {
        problem(planner, target, "is per rank, and rank %d saved none", target->rank);
    }
}

/* True if the shape to match is that in the rank's own record, rather than the catalog's. */
static bool has_own_form(const struct order *order)
{
    const struct catalog_entry *entry = order->demand.entry;
    return order->has_own && (entry->per_rank || entry->form.kind != S3CKPT_KIND_TENSOR);
}

static void match_forms(struct read_planner *planner, const struct demand *demand, const struct form *stored)
{
    for (size_t i = 0; i < demand->count; i++)
        match_form(planner, demand->targets[i], stored);
}

/*
 * Asks for the records of the writers whose boxes overlap those in the tree, or with NULL of all the entry's
 * writers.
 */
static s3ckpt_status want_writers(struct read_planner *planner, struct order *order, struct box_tree *tree,
                                  s3ckpt_error *error)
{
    const struct catalog_entry *entry = order->demand.entry;
    int64_t last = -1;
    struct layout_cursor boxes = catalog_boxes(&planner->checkpoint->catalog, entry);
    order->first_want = planner->wants.count;
    while (layout_next(&boxes)) {
        if (boxes.at.writer == last || (tree && !box_tree_search(tree, &boxes.at.box)))
            continue;
        last = boxes.at.writer;
        if (!array_push(&planner->wants, (struct record_want){(size_t)last, entry->name}))
            return fail_memory(error);
        order->want_count++;
    }
    if (boxes.in.bad)
        return fail(error, S3CKPT_DAMAGED, "the catalog of %s has a malformed layout for \"%s\"",
                    planner->checkpoint->name, entry->name);
    return S3CKPT_OK;
}

static s3ckpt_status want_records(struct read_planner *planner, struct order *order, s3ckpt_error *error)
{
    const struct demand *demand = &order->demand;
    order->has_own =
        checkpoint_writer_of(planner->checkpoint, demand->entry, demand->rank, &order->own_writer);
    if (order->has_own &&
        !array_push(&planner->wants, (struct record_want){order->own_writer, demand->entry->name}))
        return fail_memory(error);
    if (demand->entry->per_rank) {
        for (size_t i = 0; !order->has_own && i < demand->count; i++)
            lack_own_copy(planner, demand->targets[i]);
        return S3CKPT_OK;
    }
    if (has_own_form(order))
        return want_writers(planner, order, NULL, error);
    match_forms(planner, demand, &demand->entry->form);
    SCOPED(box_tree_free) struct box_tree tree = {0};
    TRY(demand_tree(demand, &tree, error));
    return want_writers(planner, order, &tree, error);
}

static int compare_demands(const struct read_target *a, const struct read_target *b)
{
    int order = strcmp(a->item->name, b->item->name);
    return order                ? order
           : a->rank != b->rank ? COMPARE(a->rank, b->rank)
                                : COMPARE(a->item->scalar, b->item->scalar);
}

static int compare_targets(const void *left, const void *right)
{
    const struct read_target *a = *(const struct read_target *const *)left,
                             *b = *(const struct read_target *const *)right;
    int order = compare_demands(a, b);
    return order ? order : COMPARE(a, b);
}

/* The boxes of one tensor are planned together, so that its layout and records are walked only once. */
static s3ckpt_status make_orders(struct read_planner *planner, s3ckpt_error *error)
{
    struct read_target **sorted = planner->sorted.items;
    sort_items(sorted, planner->sorted.count, sizeof(struct read_target *), compare_targets);
    for (size_t first = 0, end; first < planner->sorted.count; first = end) {
        for (end = first + 1; end < planner->sorted.count && !compare_demands(sorted[first], sorted[end]);)
            end++;
        struct order order = {
            .demand = {catalog_find(&planner->checkpoint->catalog, sorted[first]->item->name),
                       sorted[first]->rank, sorted + first, end - first}};
        TRY(want_records(planner, &order, error));
        if (!array_push(&planner->orders, order))
            return fail_memory(error);
    }
    return S3CKPT_OK;
}

static s3ckpt_status fetch_wants(struct read_planner *planner, const struct call *call)
{
    size_t count = planner->wants.count;
    SCOPED(array_free) struct record_want *sorted = allocate(count, sizeof *sorted);
    if (!sorted)
        return fail_memory(call->error);
    for (size_t i = 0; i < count; i++)
        sorted[i] = planner->wants.items[i];
    return checkpoint_fetch_records(planner->checkpoint, sorted, count, call);
}

static s3ckpt_status cover(struct read_planner *planner, struct order *order, s3ckpt_error *error)
{
    const struct demand *demand = &order->demand;
    struct record own;
    bool held = false;
    if (order->has_own)
        TRY(checkpoint_own_record(planner->checkpoint, demand->entry, order->own_writer, &own, &held, error));
    if (has_own_form(order)) {
        match_forms(planner, demand, held ? &own.form : &demand->entry->form);
        if (held)
            return cover_from_record(planner->plan, planner->checkpoint, demand, order->own_writer, own,
                                     error);
    }
    order->borrowed = !held;
    return cover_from_layout(planner->plan, planner->checkpoint, demand,
                             order->want_count ? &planner->wants.items[order->first_want] : NULL,
                             order->want_count, held ? &own : NULL, &order->borrowed, error);
}

static s3ckpt_status cover_all(struct read_planner *planner, bool scalars, s3ckpt_error *error)
{
    FOR_EACH (struct order, order, planner->orders)
        if ((order->demand.targets[0]->item->scalar != SCALAR_NONE) == scalars)
            TRY(cover(planner, order, error));
    return S3CKPT_OK;
}

/* Warns about each entry only once, however many reads the checkpoint serves. */
static void warn_of_other_copies(const struct read_planner *planner)
{
    s3ckpt_checkpoint *checkpoint = planner->checkpoint;
    struct name_list dropped = {0}, borrowed = {0};
    FOR_EACH (const struct order, order, planner->orders) {
        const struct catalog_entry *entry = order->demand.entry;
        bool *warned = &checkpoint->warned[entry - checkpoint->catalog.entries.items];
        bool own = entry->difference == DIFFERENCE_KEPT && !order->borrowed;
        if (*warned || !entry->difference || own)
            continue;
        name_list_add(entry->difference == DIFFERENCE_KEPT ? &borrowed : &dropped, entry->name);
        *warned = true;
    }
    if (dropped.count)
        log_warn(&checkpoint->engine->log, &checkpoint->warnings,
                 "%s differed between the ranks that saved %s, and only the lowest rank's copy was kept",
                 dropped.text, checkpoint->name);
    if (borrowed.count)
        log_warn(
            &checkpoint->engine->log, &checkpoint->warnings,
            "%s differed between the %d ranks that saved %s; this reader has no copy of its own there, so it "
            "gets the lowest rank's",
            borrowed.text, checkpoint->manifest.world_size, checkpoint->name);
}

/* Numbers are read while planning, since only its text tells whether a value fits a C variable. */
static s3ckpt_status read_numbers(struct read_planner *planner, const struct call *call)
{
    struct read_plan *plan = planner->plan;
    TRY(cover_all(planner, true, call->error));
    TRY(fetch_chunks(planner->checkpoint, plan, NULL, NULL, call));
    plan->reads.count = plan->origins.count = 0;
    FOR_EACH (struct read_target, target, plan->targets) {
        enum scalar type = target->item->scalar;
        size_t length = (size_t)target->view.box.extent[0];
        if (type && target->wanted && !scalar_read(type, target->text, length, &target->number))
            problem(planner, target, "is stored as %.*s, but asked for as %s", (int)length, target->text,
                    type == SCALAR_INT ? "a 64-bit integer" : "a number");
    }
    return S3CKPT_OK;
}

static s3ckpt_status make(struct read_planner *planner, const s3ckpt_state *state, const struct call *call)
{
    struct read_plan *plan = planner->plan;
    size_t count = state->items.count;
    if (!array_reserve(&plan->targets, count))
        return fail_memory(call->error);
    for (size_t i = 0; i < count; i++)
        TRY(aim(planner, &plan->targets.items[plan->targets.count++], &state->items.items[i], call->error));
    TRY(make_orders(planner, call->error));
    TRY(fetch_wants(planner, call));
    TRY(read_numbers(planner, call));
    TRY(cover_all(planner, false, call->error));
    if (!planner->problem_count) {
        warn_of_other_copies(planner);
        return S3CKPT_OK;
    }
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
    struct read_planner planner = {.plan = plan, .checkpoint = checkpoint};
    s3ckpt_status status = make(&planner, state, call);
    free(planner.wants.items);
    free(planner.orders.items);
    free((void *)planner.sorted.items);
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
