#include <stdlib.h>
#include <string.h>

#include "output.h"
#include "quantity.h"
#include "session.h"

struct inspection {
    const struct command_line *settings;
    s3ckpt_checkpoint *checkpoint;
    const s3ckpt_entry **entries;
    size_t count;
    s3ckpt_norms *norms; /* The entries that have norms each have one element, in order. */
};

/* This tells how an entry was sharded. */
struct cuts {
    const s3ckpt_entry *entry;
    bool along[S3CKPT_MAX_DIMS];
    json_t *boxes; /* This is NULL unless the boxes were asked for. */
};

static bool has_norm(const struct inspection *inspection, const s3ckpt_entry *entry)
{
    return inspection->settings->norms && entry->kind == S3CKPT_KIND_TENSOR && !entry->per_rank;
}

static s3ckpt_status gather(struct inspection *inspection, s3ckpt_error *error)
{
    size_t total = s3ckpt_checkpoint_count(inspection->checkpoint), tensor_count = 0;
    const s3ckpt_entry **tensors = (const s3ckpt_entry **)need(calloc(total + 1, sizeof(s3ckpt_entry *)));
    inspection->entries = (const s3ckpt_entry **)need(calloc(total + 1, sizeof(s3ckpt_entry *)));
    inspection->norms = need(calloc(total + 1, sizeof *inspection->norms));
    for (size_t i = 0; i < total; i++) {
        const s3ckpt_entry *entry = s3ckpt_checkpoint_entry(inspection->checkpoint, i);
        if (!is_selected(inspection->settings, entry->name))
            continue;
        inspection->entries[inspection->count++] = entry;
        if (has_norm(inspection, entry))
            tensors[tensor_count++] = entry;
    }
    s3ckpt_status status = S3CKPT_OK;
    if (tensor_count > 0)
        status =
            s3ckpt_checkpoint_norms(inspection->checkpoint, tensors, tensor_count, inspection->norms, error);
    free((void *)tensors);
    return status;
}

static void note_box(void *user, int rank, const int64_t *offset, const int64_t *extent)
{
    struct cuts *cuts = user;
    int ndim = cuts->entry->ndim;
    for (int i = 0; extent && i < ndim; i++)
        cuts->along[i] |= extent[i] != cuts->entry->shape[i];
    if (cuts->boxes)
        push(cuts->boxes,
             json_pack("{siso*so*}", "rank", rank, "offset", offset ? dims_json(offset, ndim) : NULL,
                       "extent", extent ? dims_json(extent, ndim) : NULL));
}

static json_t *entry_json(const struct inspection *inspection, const s3ckpt_entry *entry,
                          const s3ckpt_norms *norms)
{
    struct cuts cuts = {.entry = entry, .boxes = inspection->settings->boxes ? need(json_array()) : NULL};
    json_t *json = json_object(), *dims = json_array();
    s3ckpt_checkpoint_boxes(inspection->checkpoint, entry, note_box, &cuts);
    for (int i = 0; i < entry->ndim; i++)
        if (cuts.along[i])
            push(dims, json_integer(i));

    put(json, "name", text_json(entry->name));
    need(json_object_update_new(json, form_json(entry)) == 0 ? json : NULL);
    put_count(json, "stored_bytes", entry->stored_bytes);
    put(json, "per_rank", json_boolean(entry->per_rank));
    put(json, "differs", json_boolean(entry->differs));
    put(json, "one_of_differing", json_boolean(entry->one_of_differing));
    put_count(json, "box_count", entry->boxes);
    put(json, "sharded_dims", dims);
    if (cuts.boxes)
        put(json, "boxes", cuts.boxes);
    if (norms) {
        put(json, "norm", real_json(norms->norm));
        put(json, "sum", real_json(norms->sum));
        put_count(json, "nans", norms->nans);
        put_count(json, "infinities", norms->infinities);
    }
    return json;
}

/* Adds a row for each branch that the previous name lacks, and begins the leaf's row. Returns its depth. */
static int begin_row(struct text_table *table, const char *name, const char *before)
{
    int depth = 0;
    const char *key = name;
    for (const char *slash; (slash = strchr(key, '/')); key = slash + 1, depth++) {
        if (strncmp(name, before, (size_t)(slash + 1 - name)) != 0) {
            table_cell(table, "%*s%.*s/", 2 * depth, "", (int)(slash - key), key);
            table_end_row(table);
        }
    }
    table_cell(table, "%*s%s", 2 * depth, "", key);
    return depth;
}

static void add_cells(struct text_table *table, const s3ckpt_entry *entry, const json_t *json,
                      const s3ckpt_norms *norms)
{
    bool tensor = entry->kind == S3CKPT_KIND_TENSOR;
    char *shape = tensor ? flat_text(json_object_get(json, "shape")) : NULL;
    char *dims = flat_text(json_object_get(json, "sharded_dims"));
    double raw = (double)entry->bytes * (entry->per_rank ? (double)entry->boxes : 1);
    table_cell(table, "%s", json_string_value(json_object_get(json, tensor ? "dtype" : "kind")));
    table_cell(table, "%s", shape ? shape : "");
    table_cell(table, "%s", format_size((double)entry->bytes).text);
    table_cell(table, "%.0f%%", raw > 0 ? 100 * (double)entry->stored_bytes / raw : 100);
    const char *copies = entry->differs            ? ", differs by rank"
                         : entry->one_of_differing ? ", one of differing copies"
                                                   : "";
    if (entry->per_rank)
        table_cell(table, "per rank, on %ju", (uintmax_t)entry->boxes);
    else if (entry->boxes > 1)
        table_cell(table, "%ju boxes along %s%s", (uintmax_t)entry->boxes, dims, copies);
    else
        table_cell(table, "whole%s", copies);
    if (norms) {
        table_cell(table, "%.7g", norms->norm);
        table_cell(table, "%.7g", norms->sum);
        table_cell(table, "%ju", (uintmax_t)norms->nans);
        table_cell(table, "%ju", (uintmax_t)norms->infinities);
    }
    table_end_row(table);
    free(shape);
    free(dims);
}

static void add_boxes(struct text_table *table, const json_t *boxes, int depth)
{
    for (size_t i = 0; i < json_array_size(boxes); i++) {
        const json_t *box = json_array_get(boxes, i), *extent = json_object_get(box, "extent");
        table_cell(table, "%*srank %d", 2 * depth, "", (int)json_integer_value(json_object_get(box, "rank")));
        if (extent) {
            char *size = flat_text(extent), *place = flat_text(json_object_get(box, "offset"));
            table_cell(table, "box");
            table_cell(table, "%s at %s", size, place);
            free(size);
            free(place);
        }
        table_end_row(table);
    }
}

static void print_summary(const s3ckpt_info *info)
{
    const s3ckpt_spread *upload = &info->upload_seconds;
    if (*info->name_template)
        say("checkpoint  %s (step %jd of %s, timeline %jd)", info->name, (intmax_t)info->step,
            info->name_template, (intmax_t)info->timeline);
    else
        say("checkpoint  %s", info->name);
    say("committed   %s, by %d rank%s", format_time(info->committed_ms).text, info->world_size,
        info->world_size == 1 ? "" : "s");
    say("size        %s, stored as %s", format_size((double)info->bytes).text,
        format_size((double)info->stored_bytes).text);
    if (info->world_size == 1)
        say("upload      %s", format_duration(upload->max).text);
    else
        say("upload      fastest %s, median %s, mean %s, deviation %s, slowest %s (rank %jd)",
            format_duration(upload->min).text, format_duration(upload->median).text,
            format_duration(upload->mean).text, format_duration(upload->deviation).text,
            format_duration(upload->max).text, (intmax_t)upload->slowest_rank);
    json_t *metadata = json_loads(info->metadata, JSON_ALLOW_NUL, NULL);
    char *text = metadata ? flat_text(metadata) : NULL;
    say("metadata    %s", text ? text : info->metadata);
    free(text);
    json_decref(metadata);
    if (info->policy) {
        json_auto_t *policy = policy_json(info->policy);
        text = flat_text(policy);
        say("policy      %s", text);
        free(text);
    }
    say("%s", "");
}

static void print_json_result(const s3ckpt_info *info, json_t *entries)
{
    const s3ckpt_spread *upload = &info->upload_seconds;
    json_t *json = info_json(info);
    put(json, "upload_seconds",
        json_pack("{sososososo sI}", "min", real_json(upload->min), "median", real_json(upload->median),
                  "mean", real_json(upload->mean), "deviation", real_json(upload->deviation), "max",
                  real_json(upload->max), "slowest_rank", (json_int_t)upload->slowest_rank));
    put(json, "entries", json_incref(entries));
    print_json(json);
}

static void print_result(const struct inspection *inspection)
{
    const struct command_line *settings = inspection->settings;
    const s3ckpt_info *info = s3ckpt_checkpoint_info(inspection->checkpoint);
    const s3ckpt_norms *next_norms = inspection->norms;
    struct text_table table = {.alignment = settings->norms ? "lllrrlrrrr" : "lllrrl"};
    json_t *entries = json_array();
    if (!settings->json) {
        print_summary(info);
        table_titles(&table, "NAME TYPE SHAPE SIZE STORED SHARDING");
        table_titles(&table, settings->norms ? "NORM SUM NAN INF" : "");
    }
    for (size_t i = 0; i < inspection->count; i++) {
        const s3ckpt_entry *entry = inspection->entries[i];
        const s3ckpt_norms *norms = has_norm(inspection, entry) ? next_norms++ : NULL;
        json_t *json = entry_json(inspection, entry, norms);
        push(entries, json);
        if (!settings->json) {
            int depth = begin_row(&table, entry->name, i > 0 ? inspection->entries[i - 1]->name : "");
            add_cells(&table, entry, json, norms);
            add_boxes(&table, json_object_get(json, "boxes"), depth + 1);
        }
    }
    if (settings->json)
        print_json_result(info, entries);
    table_print(&table);
    json_decref(entries);
}

static int run(const struct command_line *settings)
{
    struct session session;
    struct inspection inspection = {.settings = settings};
    session_init(&session, settings);
    s3ckpt_status status = session_checkpoint(&session, settings->operands[0], &inspection.checkpoint);
    session_progress(&session, "reading");
    if (status == S3CKPT_OK)
        status = gather(&inspection, &session.error);
    if (status == S3CKPT_OK && inspection.count == 0 && settings->select.count > 0)
        status =
            session_fail(&session, S3CKPT_MISMATCH, "no entry matches; leave out --select to see the names");
    if (status == S3CKPT_OK)
        print_result(&inspection);
    s3ckpt_checkpoint_close(inspection.checkpoint);
    free((void *)inspection.entries);
    free(inspection.norms);
    return session_end(&session, status);
}

static const struct option options[] = {
    {"norms", NULL, OPTION_FLAG, SETTING(norms), "read the tensors for norm, sum, NaNs and Infs", 0},
    {"boxes", NULL, OPTION_FLAG, SETTING(boxes), "show which rank saved which box", 0},
    {"select", "GLOB", OPTION_TEXTS, SETTING(select), "only these entries; may be repeated", 0},
    {0},
};

const struct command inspect_command = {
    .name = "inspect",
    .operands = {"ROOT"},
    .summary = "show what a checkpoint holds",
    .description = "Shows a checkpoint, the latest by default: its metadata, how long the ranks took\n"
                   "to upload it, and its entries with their dtype, shape, compression and sharding.\n",
    .examples = "  s3ckpt inspect s3://bucket/run\n"
                "  s3ckpt inspect s3://bucket/run --step 1000 --norms --select 'model/*'\n",
    .options = {which_options, options},
    .run = run,
};
