#include "copy/cargo.h"

#include <string.h>

#include "series/records.h"

static s3ckpt_status add_object(void *user, const char *key, uint64_t size, s3ckpt_error *error)
{
    parcel_list *parcels = user;
    struct parcel parcel = {.key = key_format("%s", key), .size = size, .bulk = key_data_number(key) >= 0};
    parcel.source = parcel.key;
    if (array_push(&parcel.extents, (struct extent){0, size}) && array_push(parcels, parcel))
        return S3CKPT_OK;
    free(parcel.extents.items);
    return fail_memory(error);
}

/* The text is kept as it is, with any fields that this release does not know. */
static s3ckpt_status keep_manifest(void *user, const struct buffer *stored, s3ckpt_error *error)
{
    struct cargo *cargo = user;
    SCOPED(manifest_free) struct manifest parsed = {0};
    TRY(manifest_parse(buffer_text(stored), stored->size, &parsed, error));
    buffer_append(&cargo->manifest, stored->data, stored->size);
    return cargo->manifest.failed ? fail_memory(error) : S3CKPT_OK;
}

s3ckpt_status cargo_plan_exact(struct cargo *cargo, s3ckpt_checkpoint *checkpoint, const struct call *call)
{
    const struct manifest *manifest = &checkpoint->manifest;
    cargo->id = manifest->id;
    cargo->needs = manifest->needs;
    TRY(catalog_objects(&checkpoint->catalog, manifest, checkpoint->name, add_object, &cargo->parcels,
                        call->error));
    return record_fetch(checkpoint->series->store, key_manifest(checkpoint->name, &manifest->id).text, 0, 0,
                        keep_manifest, cargo, call);
}

void parcels_free(parcel_list *parcels)
{
    FOR_EACH (struct parcel, parcel, *parcels) {
        free(parcel->extents.items);
        buffer_free(&parcel->content);
    }
    free(parcels->items);
    *parcels = (parcel_list){0};
}

void cargo_free(struct cargo *cargo)
{
    parcels_free(&cargo->parcels);
    buffer_free(&cargo->manifest);
}
