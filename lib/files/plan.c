/* This file chooses which entries an export takes from a checkpoint, and what it calls them. */
#include "files/plan.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "files/imported.h"
#include "files/names.h"
#include "files/numbers.h"

#define MODEL_PREFIX "model/"
#define MODEL_CONFIG "config.json"
#define ADAPTER_CONFIG "adapter_config.json"

/* A region list holds what goes into one model, or into values.json. */
struct region_list {
    ARRAY(struct named_region) list;
    json_t *entry_of_name;
};

struct export_planner {
    struct export_plan *plan;
    const s3ckpt_export_options *options;
    s3ckpt_error *error;
    struct buffer name, plain;
    struct imported imported;
    bool *glob_used;
    bool files_follow; /* No glob names a file, so the files come along with the tensors. */
    bool as_imported;  /* The model's files come out byte for byte as they were imported. */
    bool split_model;  /* The tensors under MODEL_PREFIX become a model of their own. */
    struct region_list model, rest, values;
};

static const s3ckpt_entry *entry_at(const struct export_planner *planner, size_t index)
{
    return s3ckpt_checkpoint_entry(planner->plan->checkpoint, index);
}

static bool has_file(const struct export_planner *planner, const char *name)
{
    const s3ckpt_entry *entry = s3ckpt_checkpoint_find(planner->plan->checkpoint, name);
    return entry && entry->kind == S3CKPT_KIND_FILE;
}

static const char *plain_name(struct export_planner *planner, const char *name)
{
    buffer_truncate(&planner->plain, 0);
    name_append_plain(&planner->plain, name);
    return buffer_text(&planner->plain);
}

/* A glob may match the name with or without escapes, a branch above it, or the file that it came from. */
static bool matches(struct export_planner *planner, const char *glob, const char *name)
{
    const struct model_file *file = imported_file_of(&planner->imported, name);
    const char *plain = plain_name(planner, name);
    return fnmatch(glob, plain, FNM_LEADING_DIR) == 0 || fnmatch(glob, name, FNM_LEADING_DIR) == 0 ||
           strcmp(glob, plain) == 0 || (text_ends(glob, "/") && name_after(plain, glob)) ||
           (file && fnmatch(glob, buffer_text(&file->path), 0) == 0);
}

static bool is_excluded(struct export_planner *planner, const char *name)
{
    for (size_t i = 0; i < planner->options->exclude_count; i++)
        if (matches(planner, planner->options->exclude[i], name))
            return true;
    return false;
}

static bool is_named(struct export_planner *planner, const char *name)
{
    bool named = planner->options->select_count == 0;
    for (size_t i = 0; i < planner->options->select_count; i++)
        if (matches(planner, planner->options->select[i], name))
            named = planner->glob_used[i] = true;
    return named;
}

/* Makes the decisions that depend on the selection as a whole. */
static s3ckpt_status scan_selection(struct export_planner *planner)
{
    const s3ckpt_export_options *options = planner->options;
    bool tensor_named = false, file_named = false, import_whole = true, has_model = false;
    bool prefix_used = !options->strip_prefix;
    const s3ckpt_entry *entry;
    for (size_t i = 0; (entry = entry_at(planner, i)); i++) {
        if (name_after(entry->name, S3CKPT_BOOKKEEPING))
            continue;
        bool taken = is_named(planner, entry->name) && !is_excluded(planner, entry->name);
        bool tensor = taken && entry->kind == S3CKPT_KIND_TENSOR;
        tensor_named |= tensor;
        file_named |= taken && entry->kind == S3CKPT_KIND_FILE;
        import_whole &= taken || !imported_file_of(&planner->imported, entry->name);
        has_model |= tensor && name_after(entry->name, MODEL_PREFIX);
        prefix_used =
            prefix_used || (taken && name_after(plain_name(planner, entry->name), options->strip_prefix));
    }
    for (size_t i = 0; i < options->select_count; i++) {
        for (size_t j = 0; j < planner->imported.files.count; j++)
            file_named |=
                fnmatch(options->select[i], buffer_text(&planner->imported.files.items[j].path), 0) == 0 &&
                text_ends(options->select[i], SAFETENSORS_SUFFIX);
        if (!planner->glob_used[i])
            return fail(planner->error, S3CKPT_MISMATCH,
                        "no entry matches \"%s\"; `s3ckpt inspect` shows the names", options->select[i]);
    }
    if (!prefix_used)
        return fail(planner->error, S3CKPT_MISMATCH,
                    "no selected entry starts with \"%s\"; `s3ckpt inspect` shows the names",
                    options->strip_prefix);

    planner->files_follow = tensor_named && !file_named;
    planner->as_imported = import_whole && !options->dtype && !options->strip_prefix &&
                           options->world_size <= 1 && !options->max_shard_bytes;
    planner->split_model = has_model &&
                           (has_file(planner, MODEL_CONFIG) || has_file(planner, ADAPTER_CONFIG)) &&
                           planner->imported.files.count == 0 && !options->strip_prefix;
    return S3CKPT_OK;
}

static void slice_and_convert(struct region *region, const s3ckpt_export_options *options)
{
    int dim = options->dim < 0 ? options->dim + region->ndim : options->dim;
    if (options->world_size > 1 && !region->per_rank && dim >= 0 && dim < region->ndim) {
        int64_t size = region->shape[dim],
                share = size / options->world_size + (size % options->world_size != 0);
        region->offset[dim] = MIN(size, share * options->rank);
        region->extent[dim] = MIN(share, size - region->offset[dim]);
    }
    if (options->dtype && numbers_convertible(region->dtype))
        region->file_dtype = options->dtype;
    region->bytes = s3ckpt_dtype_size(region->file_dtype);
    for (int i = 0; i < region->ndim; i++)
        if (!checked_mul(region->bytes, region->extent[i], &region->bytes))
            region->bytes = UINT64_MAX;
}

static s3ckpt_status add_item(struct export_planner *planner, struct region_list *group, const char *name,
                              const struct region *region)
{
    if (!group->entry_of_name)
        group->entry_of_name = json_object();
    const char *other = json_string_value(json_object_get(group->entry_of_name, name));
    if (other)
        return fail(planner->error, S3CKPT_MISMATCH, "%s and %s would both be called %s; exclude one of them",
                    other, region->entry, name);
    char *copy = array_reserve(&group->list, 1) ? strdup(name) : NULL;
    if (!copy)
        return fail_memory(planner->error);
    group->list.items[group->list.count++] = (struct named_region){copy, *region};
    if (json_object_set_new_nocheck(group->entry_of_name, name, json_string_nocheck(region->entry)) != 0)
        return fail_memory(planner->error);
    return S3CKPT_OK;
}

/* `label_rank` puts the rank into the name, for when the copies of several ranks are exported. */
static s3ckpt_status add_region(struct export_planner *planner, struct region region, bool label_rank)
{
    bool in_model =
        planner->split_model && region.kind == S3CKPT_KIND_TENSOR && name_after(region.entry, MODEL_PREFIX);
    const char *plain = plain_name(planner, region.entry);
    const char *prefix = in_model ? MODEL_PREFIX : planner->options->strip_prefix;
    const char *rest = prefix ? name_after(plain, prefix) : NULL;
    if (rest && *rest)
        plain = rest + ((*rest == '/' || *rest == '.') && rest[1] && !text_ends(prefix, "/"));

    buffer_truncate(&planner->name, 0);
    if (label_rank)
        buffer_print(&planner->name, "ranks/%d/", region.rank);
    buffer_print(&planner->name, "%s", plain);
    const char *name = buffer_text(&planner->name);
    if (region.kind == S3CKPT_KIND_VALUE)
        return add_item(planner, &planner->values, name, &region);
    if (region.kind == S3CKPT_KIND_TENSOR) {
        slice_and_convert(&region, planner->options);
        if (safetensors_needs_pairs(region.dtype))
            log_print(planner->plan->log, S3CKPT_LOG_WARNING,
                      "safetensors has no %s, so %s is written as pairs of real numbers",
                      s3ckpt_dtype_name(region.dtype), name);
        return add_item(planner, planner->split_model && !in_model ? &planner->rest : &planner->model, name,
                        &region);
    }
    struct output *output;
    TRY(plan_add_output(planner->plan, &output, planner->error,
                        region.kind == S3CKPT_KIND_FILE ? "%s" : "blobs/%s.bin", name));
    const struct model_file *origin = imported_file_of(&planner->imported, region.entry);
    imported_permissions(planner->plan, origin ? origin->name : region.entry, output);
    TRY(output_add_region(output, &region, planner->error));
    if (planner->options->dtype && strcmp(output->path, MODEL_CONFIG) == 0)
        return output_convert_config(output, planner->plan, planner->error);
    return S3CKPT_OK;
}

/* Adds a per-rank entry. A slice for the saved world size takes that rank's copy; other exports take all. */
static s3ckpt_status add_copies(struct export_planner *planner, const s3ckpt_entry *entry)
{
    int saved_by = s3ckpt_checkpoint_info(planner->plan->checkpoint)->world_size;
    bool one = saved_by == MAX(planner->options->world_size, 1);
    int first = one ? planner->options->rank : 0, end = one ? first + 1 : saved_by;
    for (int rank = first; rank < end; rank++) {
        const s3ckpt_entry *copy;
        TRY(s3ckpt_checkpoint_find_rank(planner->plan->checkpoint, entry->name, rank, &copy, planner->error));
        if (!copy)
            continue;
        struct region region = region_of_entry(copy, rank);
        region.entry = entry->name;
        TRY(add_region(planner, region, !one));
    }
    return S3CKPT_OK;
}

/* Adds any other entry. If copies differed, a slice for the saved world size takes that rank's copy. */
static s3ckpt_status add_shared(struct export_planner *planner, const s3ckpt_entry *entry)
{
    s3ckpt_checkpoint *checkpoint = planner->plan->checkpoint;
    int rank = planner->options->rank;
    const s3ckpt_entry *copy = NULL;
    if (entry->differs && s3ckpt_checkpoint_info(checkpoint)->world_size == planner->options->world_size)
        TRY(s3ckpt_checkpoint_find_rank(checkpoint, entry->name, rank, &copy, planner->error));
    return add_region(planner, copy ? region_of_entry(copy, rank) : region_of_entry(entry, -1), false);
}

static bool is_wanted(struct export_planner *planner, const char *name, bool file)
{
    return ((file && planner->files_follow) || is_named(planner, name)) && !is_excluded(planner, name);
}

static s3ckpt_status add_entry(struct export_planner *planner, const s3ckpt_entry *entry)
{
    const char *folder = name_after(entry->name, S3CKPT_ATTR_FOLDER);
    if (folder && is_wanted(planner, folder, true)) {
        struct output *output;
        TRY(plan_add_output(planner->plan, &output, planner->error, "%s", plain_name(planner, folder)));
        output->folder = true;
        imported_permissions(planner->plan, folder, output);
    }
    bool is_index = planner->imported.index && strcmp(entry->name, planner->imported.index) == 0;
    if (is_index || name_after(entry->name, S3CKPT_BOOKKEEPING) ||
        (planner->as_imported && imported_file_of(&planner->imported, entry->name)) ||
        !is_wanted(planner, entry->name, entry->kind == S3CKPT_KIND_FILE))
        return S3CKPT_OK;
    return entry->per_rank ? add_copies(planner, entry) : add_shared(planner, entry);
}

/* An imported model keeps the stem of its name, such as "adapter_model", and its metadata. */
static s3ckpt_status add_model(struct export_planner *planner)
{
    const struct model_file *first = planner->imported.files.count ? planner->imported.files.items : NULL;
    const char *suffix = planner->imported.index ? INDEX_SUFFIX : SAFETENSORS_SUFFIX;
    const char *stem = planner->imported.index              ? planner->imported.index
                       : planner->imported.files.count == 1 ? first->name
                                                            : "";
    bool keeps_stem = text_ends(stem, suffix);
    bool is_adapter = has_file(planner, ADAPTER_CONFIG) && !has_file(planner, MODEL_CONFIG);
    stem = plain_name(planner, keeps_stem ? stem : is_adapter ? "adapter_model" : "model");
    if (keeps_stem && !planner->plain.failed)
        buffer_truncate(&planner->plain, strlen(stem) - strlen(suffix));
    return plan_add_model(planner->plan, stem, planner->model.list.items, planner->model.list.count,
                          first ? json_object_get(first->parsed.json, "__metadata__") : NULL, planner->error);
}

/* Files made from an imported model's tensors are as private as the most private of its files. */
static void restrict_outputs(struct export_planner *planner, size_t first)
{
    mode_t denied = 0;
    for (size_t i = 0; i < planner->imported.files.count; i++)
        denied |= imported_denied(planner->plan, planner->imported.files.items[i].name);
    for (size_t i = first; i < planner->plan->outputs.count; i++)
        planner->plan->outputs.items[i].denied |= denied;
}

/* The index of an imported model comes last, and only beside the shards that it describes. */
static s3ckpt_status add_index(struct export_planner *planner)
{
    const s3ckpt_entry *index =
        planner->imported.index ? s3ckpt_checkpoint_find(planner->plan->checkpoint, planner->imported.index)
                                : NULL;
    if (!index || planner->model.list.count > 0 || !is_wanted(planner, index->name, true))
        return S3CKPT_OK;
    return add_region(planner, region_of_entry(index, -1), false);
}

static s3ckpt_status make(struct export_planner *planner)
{
    planner->glob_used = calloc(planner->options->select_count + 1, sizeof *planner->glob_used);
    if (!planner->glob_used)
        return fail_memory(planner->error);
    TRY(imported_load(&planner->imported, planner->plan, planner->error));
    TRY(scan_selection(planner));

    const s3ckpt_entry *entry;
    for (size_t i = 0; (entry = entry_at(planner, i)); i++)
        TRY(add_entry(planner, entry));
    TRY(plan_add_values(planner->plan, planner->values.list.items, planner->values.list.count,
                        planner->error));
    TRY(plan_add_model(planner->plan, "state", planner->rest.list.items, planner->rest.list.count, NULL,
                       planner->error));
    for (size_t i = 0; planner->as_imported && i < planner->imported.files.count; i++)
        TRY(imported_rebuild(&planner->imported.files.items[i], planner->plan, planner->error));
    size_t first_made = planner->plan->outputs.count;
    TRY(add_model(planner));
    restrict_outputs(planner, first_made);
    TRY(add_index(planner));
    if (planner->name.failed || planner->plain.failed)
        return fail_memory(planner->error);
    return plan_check(planner->plan, planner->error);
}

static void free_list(struct region_list *group)
{
    for (size_t i = 0; i < group->list.count; i++)
        free(group->list.items[i].name);
    free(group->list.items);
    json_decref(group->entry_of_name);
}

s3ckpt_status export_plan_make(struct export_plan *plan, s3ckpt_error *error)
{
    struct export_planner planner = {.plan = plan, .options = plan->options, .error = error};
    s3ckpt_status status = make(&planner);
    imported_free(&planner.imported);
    free_list(&planner.model);
    free_list(&planner.rest);
    free_list(&planner.values);
    free(planner.glob_used);
    buffer_free(&planner.name);
    buffer_free(&planner.plain);
    return status;
}
