/* This file lays out the bytes of a plan's files. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "files/fetch.h"
#include "files/names.h"

#define MAX_VALUE_BYTES GIB

struct region region_of_entry(const s3ckpt_entry *entry, int rank)
{
    struct region region = {.entry = entry->name,
                            .rank = rank,
                            .per_rank = entry->per_rank,
                            .kind = entry->kind,
                            .dtype = entry->dtype,
                            .file_dtype = entry->dtype,
                            .ndim = entry->ndim,
                            .bytes = entry->bytes};
    memcpy(region.shape, entry->shape, sizeof region.shape);
    memcpy(region.extent, entry->shape, sizeof region.extent);
    return region;
}

s3ckpt_status plan_add_output(struct export_plan *plan, struct output **output, s3ckpt_error *error,
                              const char *path_format, ...)
{
    char *path;
    va_list arguments;
    va_start(arguments, path_format);
    bool made = array_reserve(&plan->outputs, 1) && vasprintf(&path, path_format, arguments) >= 0;
    va_end(arguments);
    if (!made)
        return fail_memory(error);
    *output = &plan->outputs.items[plan->outputs.count++];
    **output = (struct output){.path = path};
    return S3CKPT_OK;
}

s3ckpt_status output_end_head(struct output *output, s3ckpt_error *error)
{
    output->bytes = output->head.size;
    return output->head.failed ? fail_memory(error) : S3CKPT_OK;
}

s3ckpt_status output_add_region(struct output *output, const struct region *region, s3ckpt_error *error)
{
    if (region->bytes > INT64_MAX - output->bytes)
        return fail(error, S3CKPT_DAMAGED, "%s would be larger than any file", output->path);
    if (!array_push(&output->regions, *region))
        return fail_memory(error);
    output->regions.items[output->regions.count - 1].at = output->bytes;
    output->bytes += region->bytes;
    return S3CKPT_OK;
}

/* The widest elements go first, which aligns every tensor for readers that map the file. */
static int compare_for_alignment(const void *left, const void *right)
{
    const struct named_region *a = left, *b = right;
    size_t a_size = s3ckpt_dtype_size(a->region.file_dtype), b_size = s3ckpt_dtype_size(b->region.file_dtype);
    return a_size != b_size ? COMPARE(b_size, a_size) : strcmp(a->name, b->name);
}

static s3ckpt_status fill_shard(struct output *output, const struct named_region *items, size_t count,
                                json_t *metadata, s3ckpt_error *error)
{
    SCOPED(array_free) struct named_region *sorted = allocate(count, sizeof *sorted);
    SCOPED(array_free) struct safetensor *tensors = allocate(count, sizeof *tensors);
    if (!sorted || !tensors)
        return fail_memory(error);
    memcpy(sorted, items, count * sizeof *sorted);
    sort_items(sorted, count, sizeof *sorted, compare_for_alignment);
    for (size_t i = 0; i < count; i++) {
        const struct region *region = &sorted[i].region;
        tensors[i] = (struct safetensor){.name = sorted[i].name,
                                         .dtype = region->file_dtype,
                                         .ndim = region->ndim,
                                         .bytes = region->bytes};
        memcpy(tensors[i].shape, region->extent, sizeof region->extent);
    }
    TRY(safetensors_write(&output->head, tensors, count, metadata, error));
    TRY(output_end_head(output, error));
    for (size_t i = 0; i < count; i++)
        TRY(output_add_region(output, &sorted[i].region, error));
    return S3CKPT_OK;
}

/* A tensor above the limit has a shard to itself. */
static size_t shard_end(const struct named_region *tensors, size_t count, size_t first, uint64_t limit)
{
    uint64_t bytes = tensors[first].region.bytes;
    size_t end = first + 1;
    while (end < count && checked_add(bytes, tensors[end].region.bytes, &bytes) && bytes <= limit)
        end++;
    return end;
}

static void append_quoted(struct buffer *to, const char *text)
{
    buffer_append(to, "\"", 1);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        buffer_print(to, *at < ' ' || *at == '"' || *at == '\\' ? "\\u%04x" : "%c", *at);
    buffer_append(to, "\"", 1);
}

/* Starts a line of a JSON object. */
static void append_key(struct buffer *to, bool first, int indent, const char *key)
{
    buffer_print(to, "%s\n%*s", first ? "" : ",", indent, "");
    append_quoted(to, key);
    buffer_append(to, ": ", 2);
}

static s3ckpt_status add_index(struct export_plan *plan, const char *stem, const struct named_region *tensors,
                               size_t count, size_t shard_count, s3ckpt_error *error)
{
    struct output *index;
    TRY(plan_add_output(plan, &index, error, "%s" INDEX_SUFFIX, stem));
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += tensors[i].region.bytes;
    buffer_print(&index->head, "{\n  \"metadata\": {\"total_size\": %ju},\n  \"weight_map\": {",
                 (uintmax_t)total);
    size_t next = 0;
    for (const struct output *shard = index - shard_count; shard < index; shard++) {
        for (size_t i = 0; i < shard->regions.count; i++, next++) {
            append_key(&index->head, next == 0, 4, tensors[next].name);
            append_quoted(&index->head, shard->path);
        }
    }
    buffer_print(&index->head, "\n  }\n}\n");
    return output_end_head(index, error);
}

s3ckpt_status plan_add_model(struct export_plan *plan, const char *stem, const struct named_region *tensors,
                             size_t count, json_t *metadata, s3ckpt_error *error)
{
    uint64_t limit = plan->options->max_shard_bytes ? plan->options->max_shard_bytes : UINT64_MAX;
    size_t shard_count = 0;
    for (size_t first = 0; first < count; first = shard_end(tensors, count, first, limit))
        shard_count++;
    for (size_t shard = 1, first = 0; first < count; shard++) {
        size_t end = shard_end(tensors, count, first, limit);
        struct output *output;
        if (shard_count == 1)
            TRY(plan_add_output(plan, &output, error, "%s" SAFETENSORS_SUFFIX, stem));
        else
            TRY(plan_add_output(plan, &output, error, "%s-%05zu-of-%05zu" SAFETENSORS_SUFFIX, stem, shard,
                                shard_count));
        TRY(fill_shard(output, tensors + first, end - first, metadata, error));
        first = end;
    }
    return shard_count > 1 ? add_index(plan, stem, tensors, count, shard_count, error) : S3CKPT_OK;
}

/* Values are stored as JSON, so their text is copied into the file exactly as it is. */
s3ckpt_status plan_add_values(struct export_plan *plan, const struct named_region *values, size_t count,
                              s3ckpt_error *error)
{
    if (count == 0)
        return S3CKPT_OK;
    struct output *output;
    SCOPED(output_free) struct output text = {0};
    TRY(plan_add_output(plan, &output, error, "values.json"));
    for (size_t i = 0; i < count; i++)
        TRY(output_add_region(&text, &values[i].region, error));
    SCOPED(buffer_free) struct buffer all = {0};
    if (text.bytes > MAX_VALUE_BYTES)
        return fail(error, S3CKPT_INVALID, "the values hold more than 1 GiB of JSON; select fewer");
    TRY(fetch_whole(plan, &text, &all, error));

    buffer_append(&output->head, "{", 1);
    for (size_t i = 0; i < count; i++) {
        const struct region *region = &text.regions.items[i];
        append_key(&output->head, i == 0, 2, values[i].name);
        buffer_append(&output->head, all.data + region->at, region->bytes);
    }
    buffer_print(&output->head, "\n}\n");
    return output_end_head(output, error);
}

/* `seen` maps a path to true for a file, and to false for a folder. */
static s3ckpt_status claim_path(json_t *seen, const struct output *output, s3ckpt_error *error)
{
    const char *path = output->path;
    if (!name_is_safe_path(path))
        return fail(error, S3CKPT_MISMATCH,
                    "the checkpoint holds a file named \"%s\", which is not a path inside the destination; "
                    "exclude it to restore the rest",
                    path);
    for (size_t length = strcspn(path, "/");; length += 1 + strcspn(path + length + 1, "/")) {
        bool file = !path[length] && !output->folder;
        const json_t *before = json_object_getn(seen, path, length);
        if (before && (file || json_is_true(before)))
            return fail(error, S3CKPT_MISMATCH,
                        "two parts of the checkpoint would both be written to %.*s; exclude one of them",
                        (int)length, path);
        if (json_object_setn_new_nocheck(seen, path, length, json_boolean(file)) != 0)
            return fail_memory(error);
        if (!path[length])
            return S3CKPT_OK;
    }
}

s3ckpt_status plan_check(struct export_plan *plan, s3ckpt_error *error)
{
    json_t *seen = json_object();
    s3ckpt_status status = seen ? S3CKPT_OK : fail_memory(error);
    for (size_t i = 0; status == S3CKPT_OK && i < plan->outputs.count; i++) {
        status = claim_path(seen, &plan->outputs.items[i], error);
        if (!checked_add(plan->bytes, plan->outputs.items[i].bytes, &plan->bytes))
            status = fail(error, S3CKPT_DAMAGED, "the checkpoint claims more bytes than any disk holds");
    }
    json_decref(seen);
    return status;
}

static uint64_t hash_text(uint64_t hash, const char *text)
{
    return hash_bytes(hash, text, strlen(text) + 1);
}

uint64_t plan_fingerprint(const struct export_plan *plan)
{
    uint64_t hash = hash_text(HASH_START, s3ckpt_checkpoint_info(plan->checkpoint)->save_id);
    FOR_EACH (const struct output, output, plan->outputs) {
        hash = hash_bytes(hash_text(hash, output->path), buffer_text(&output->head), output->head.size);
        hash += output->denied;
        FOR_EACH (const struct region, region, output->regions) {
            const int64_t facts[] = {region->rank, region->file_dtype, (int64_t)region->bytes};
            hash = hash_bytes(hash_text(hash, region->entry), facts, sizeof facts);
            hash = hash_bytes(hash, region->offset, sizeof region->offset);
        }
    }
    return hash;
}

void output_free(struct output *output)
{
    free(output->path);
    buffer_free(&output->head);
    free(output->regions.items);
}

void export_plan_free(struct export_plan *plan)
{
    for (size_t i = 0; i < plan->outputs.count; i++)
        output_free(&plan->outputs.items[i]);
    free(plan->outputs.items);
}
