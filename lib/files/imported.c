#include "files/imported.h"

#include <stdlib.h>

#include "files/fetch.h"
#include "files/names.h"
#include "format/limits.h"

static s3ckpt_status find_tensor(const struct export_plan *plan, const struct safetensor *tensor,
                                 const s3ckpt_entry **entry, s3ckpt_error *error)
{
    SCOPED(buffer_free) struct buffer name = {0};
    *entry = s3ckpt_checkpoint_find(plan->checkpoint, name_of_entry(&name, "", tensor->name));
    if (name.failed)
        return fail_memory(error);
    if (!*entry || (*entry)->per_rank || (*entry)->bytes != tensor->bytes)
        return fail(error, S3CKPT_DAMAGED, "the checkpoint lacks its tensor %s", tensor->name);
    return S3CKPT_OK;
}

static s3ckpt_status add_file(struct imported *imported, const struct export_plan *plan,
                              const struct region *header, s3ckpt_error *error)
{
    size_t place = imported->files.count;
    if (!array_push(&imported->files, (struct model_file){.name = name_after(header->entry, ATTR_HEADER),
                                                          .header = imported->headers.data + header->at}))
        return fail_memory(error);
    struct model_file *file = &imported->files.items[place];
    name_append_plain(&file->path, file->name);
    if (file->path.failed)
        return fail_memory(error);

    s3ckpt_status status = safetensors_parse(&file->parsed, file->header, header->bytes, error);
    for (size_t i = 0; status == S3CKPT_OK && i < file->parsed.count; i++) {
        const s3ckpt_entry *entry;
        status = find_tensor(plan, &file->parsed.tensors[i], &entry, error);
        if (status == S3CKPT_OK &&
            json_object_set_new(imported->file_of_tensor, entry->name, json_integer((json_int_t)place)) != 0)
            status = fail_memory(error);
    }
    if (status == S3CKPT_DAMAGED)
        error_prepend(error, "%s cannot be rebuilt: ", buffer_text(&file->path));
    return status;
}

s3ckpt_status imported_load(struct imported *imported, const struct export_plan *plan, s3ckpt_error *error)
{
    SCOPED(output_free) struct output headers = {0};
    const s3ckpt_entry *entry;
    imported->file_of_tensor = json_object();
    if (!imported->file_of_tensor)
        return fail_memory(error);
    for (size_t i = 0; (entry = s3ckpt_checkpoint_entry(plan->checkpoint, i)); i++) {
        if (name_after(entry->name, ATTR_INDEX))
            imported->index = name_after(entry->name, ATTR_INDEX);
        if (!name_after(entry->name, ATTR_HEADER))
            continue;
        if (entry->bytes > SAFETENSORS_PREFIX + SAFETENSORS_MAX_HEADER)
            return fail(error, S3CKPT_DAMAGED, "%s is too long for a header", entry->name);
        struct region region = region_of_entry(entry, -1);
        TRY(output_add_region(&headers, &region, error));
    }
    TRY(fetch_whole(plan, &headers, &imported->headers, error));
    for (size_t i = 0; i < headers.regions.count; i++)
        TRY(add_file(imported, plan, &headers.regions.items[i], error));
    return S3CKPT_OK;
}

void imported_free(struct imported *imported)
{
    for (size_t i = 0; i < imported->files.count; i++) {
        buffer_free(&imported->files.items[i].path);
        safetensors_free(&imported->files.items[i].parsed);
    }
    free(imported->files.items);
    buffer_free(&imported->headers);
    json_decref(imported->file_of_tensor);
}

const struct model_file *imported_file_of(const struct imported *imported, const char *entry)
{
    const json_t *place = json_object_get(imported->file_of_tensor, entry);
    return place ? &imported->files.items[json_integer_value(place)] : NULL;
}

static bool has_attribute(const struct export_plan *plan, const char *kind, const char *entry)
{
    char attribute[LIMIT_ENTRY_NAME + 1];
    return text_print(attribute, sizeof attribute, "%s%s", kind, entry) &&
           s3ckpt_checkpoint_find(plan->checkpoint, attribute);
}

mode_t imported_denied(const struct export_plan *plan, const char *entry)
{
    if (has_attribute(plan, S3CKPT_ATTR_PRIVATE, entry))
        return S_IRWXG | S_IRWXO;
    return has_attribute(plan, S3CKPT_ATTR_GROUP_ONLY, entry) ? S_IWGRP | S_IRWXO : 0;
}

void imported_permissions(const struct export_plan *plan, const char *entry, struct output *output)
{
    output->executable = has_attribute(plan, S3CKPT_ATTR_EXECUTABLE, entry);
    output->denied = imported_denied(plan, entry);
}

s3ckpt_status imported_rebuild(const struct model_file *file, struct export_plan *plan, s3ckpt_error *error)
{
    struct output *output;
    TRY(plan_add_output(plan, &output, error, "%s", buffer_text(&file->path)));
    imported_permissions(plan, file->name, output);
    buffer_append(&output->head, file->header, file->parsed.header_bytes);
    TRY(output_end_head(output, error));
    for (size_t i = 0; i < file->parsed.count; i++) {
        const s3ckpt_entry *entry;
        TRY(find_tensor(plan, &file->parsed.tensors[i], &entry, error));
        struct region region = region_of_entry(entry, -1);
        TRY(output_add_region(output, &region, error));
    }
    return S3CKPT_OK;
}
