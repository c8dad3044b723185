#include "copy/plan.h"

#include <string.h>

#include "series/records.h"

static s3ckpt_status add_object(void *user, const char *key, uint64_t size, s3ckpt_error *error)
{
    outgoing_list *objects = user;
    struct outgoing_object object = {
        .key = key_format("%s", key), .size = size, .bulk = key_data_number(key) >= 0};
    object.source = object.key;
    if (array_push(&object.extents, (struct extent){0, size}) && array_push(objects, object))
        return S3CKPT_OK;
    free(object.extents.items);
    return fail_memory(error);
}

/* The text is kept as it is, with any fields that this release does not know. */
static s3ckpt_status keep_manifest(void *user, const struct buffer *stored, s3ckpt_error *error)
{
    struct copy_plan *plan = user;
    SCOPED(manifest_free) struct manifest parsed = {0};
    TRY(manifest_parse(buffer_text(stored), stored->size, &parsed, error));
    buffer_append(&plan->manifest, stored->data, stored->size);
    return plan->manifest.failed ? fail_memory(error) : S3CKPT_OK;
}

s3ckpt_status copy_plan_exact(struct copy_plan *plan, s3ckpt_checkpoint *checkpoint, const struct call *call)
{
    const struct manifest *manifest = &checkpoint->manifest;
    plan->id = manifest->id;
    plan->needs = manifest->needs;
    TRY(catalog_objects(&checkpoint->catalog, manifest, checkpoint->name, add_object, &plan->objects,
                        call->error));
    return record_fetch(checkpoint->series->store, key_manifest(checkpoint->name, &manifest->id).text, 0, 0,
                        keep_manifest, plan, call);
}

void outgoing_free(outgoing_list *objects)
{
    FOR_EACH (struct outgoing_object, object, *objects) {
        free(object->extents.items);
        buffer_free(&object->content);
    }
    free(objects->items);
    *objects = (outgoing_list){0};
}

void copy_plan_free(struct copy_plan *plan)
{
    outgoing_free(&plan->objects);
    buffer_free(&plan->manifest);
}
