#include "retain/erase.h"
#include "retain/litter.h"

static s3ckpt_status refuse_pinned(const struct store *store, const struct slot *slot, s3ckpt_error *error)
{
    return fail(error, S3CKPT_DENIED, "%s/%s is pinned; `s3ckpt unpin` it first", store->url, slot->name);
}

static s3ckpt_status remove_slot(s3ckpt_root *root, const char *name, struct inventory *inventory,
                                 struct buffer *warnings, const struct call *call)
{
    struct store *store = root->store;
    store_check_clock(store);
    TRY(inventory_take(root, &(struct scope){.name = name, .uploads = true}, inventory, warnings, call));
    TRY(inventory_examine(root, inventory, &(struct examination){.quick = true}, NULL, call));
    struct slot *slot = inventory->slots.items;
    if (!inventory->slots.count || !slot->saves.count)
        return fail(call->error, S3CKPT_NOT_FOUND,
                    "there is no %s in %s to remove; `s3ckpt ls` shows what there is", name, store->url);
    if (slot->pinned)
        return refuse_pinned(store, slot, call->error);
    for (size_t i = 0; i < slot->saves.count; i++)
        if (slot->saves.items[i].soundness == SAVE_TOO_NEW)
            return fail(call->error, S3CKPT_TOO_NEW, "%s is not removed: %s", name,
                        slot->saves.items[i].problem);

    plan_removal(slot);
    TRY(erase_dropped(root, &inventory->slots, call));
    for (size_t i = 0; i < slot->saves.count; i++) {
        if (slot->saves.items[i].verdict == KEEP_PINNED)
            return refuse_pinned(store, slot, call->error);
        if (slot->saves.items[i].verdict == KEEP_CONTESTED)
            return fail(call->error, S3CKPT_CANCELLED,
                        "%s/%s changed while it was being removed, and is left; look at it with `s3ckpt ls`",
                        store->url, name);
    }
    return litter_sweep_strays(store, &inventory->strays,
                               &(struct rules){.now_ms = store->ops->now_ms(store)}, call);
}

s3ckpt_status s3ckpt_remove(s3ckpt_root *root, int64_t step, const char *name, s3ckpt_error *error)
{
    struct cancel cancel;
    char folder[NAME_SIZE];
    TRY(root_enter(root, &cancel, error));
    TRY(root_name(root, step, name, folder, error));
    struct inventory inventory = {0};
    struct buffer warnings = {0};
    s3ckpt_status status =
        remove_slot(root, folder, &inventory, &warnings, &(struct call){.cancel = &cancel, .error = error});
    inventory_free(&inventory);
    buffer_free(&warnings);
    return status;
}
