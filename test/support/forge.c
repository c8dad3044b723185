#include "forge.h"

#include "format/catalog.h"

#define FORGED_RUN "00000000000000000000000000000000"

static struct manifest draft(struct store *store, const struct forgery *forgery)
{
    static atomic_uint count;
    struct manifest manifest = {.id = {.generation = MAX(forgery->generation, 1),
                                       .timeline = forgery->name ? 0 : MAX(forgery->timeline, 1)},
                                .step = forgery->step,
                                .committed_ms =
                                    forgery->committed_ms ? forgery->committed_ms : store->ops->now_ms(store),
                                .world_size = 1,
                                .metadata = (char *)forgery->metadata};
    if (forgery->name) {
        text_print(manifest.name, NAME_SIZE, "%s", forgery->name);
    } else {
        text_print(manifest.name_template, NAME_SIZE, "%s",
                   forgery->name_template ? forgery->name_template : DEFAULT_TEMPLATE);
        name_of_step(manifest.name_template, forgery->step, manifest.name);
    }
    save_id_make(forgery->run_id ? forgery->run_id : FORGED_RUN, count++,
                 forgery->origin ? forgery->origin : store->url, manifest.name, manifest.id.save);
    return manifest;
}

s3ckpt_status forge(struct store *store, const struct forgery *forgery, struct forged *forged,
                    const struct call *call)
{
    static const char filler[64];
    struct manifest manifest = draft(store, forgery);
    struct catalog_writer writer = {.index_size = sizeof filler, .head = {.size = 1}, .object_count = 1};
    struct catalog catalog = {.writers = {&writer, 1, 1}, .object_sizes = {&(uint64_t){sizeof filler}, 1, 1}};
    *forged = (struct forged){.id = manifest.id,
                              .data = key_data(manifest.name, manifest.id.save, writer.id, 0),
                              .index = key_index(manifest.name, manifest.id.save, writer.id),
                              .catalog = key_catalog(manifest.name, manifest.id.save, 0),
                              .manifest = key_manifest(manifest.name, &manifest.id)};
    text_print(forged->name, NAME_SIZE, "%s", manifest.name);
    TRY(store_put_bytes(store, forged->data.text, filler, sizeof filler, call));
    TRY(store_put_bytes(store, forged->index.text, filler, sizeof filler, call));

    struct buffer record = {0};
    s3ckpt_status status = catalog_write(&catalog, &record, &manifest.catalog, call->error);
    if (!status)
        status = store_put_bytes(store, forged->catalog.text, record.data, record.size, call);
    if (!status)
        status = manifest_write(&manifest, &record, call->error);
    if (!status && !forgery->unfinished)
        status = store_put_bytes(store, forged->manifest.text, record.data, record.size, call);
    buffer_free(&record);
    return status;
}
