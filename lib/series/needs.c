#include "series/needs.h"

#include <string.h>

#include "series/damage.h"

struct need_lister {
    struct series *series;
    const struct need *needs;
    const char *start; /* Only the keys that begin with this are listed. */
    int64_t marks_since_ms;
    struct standing *standings;
};

static s3ckpt_status list_need(void *user, size_t index, const struct call *call)
{
    const struct need_lister *lister = user;
    const struct need *need = &lister->needs[index];
    struct standing *standing = &lister->standings[index];
    SCOPED(folder_free) struct folder folder = {0};
    TRY(folder_list_part(lister->series->store, need->name, lister->start, SIZE_MAX, &folder, call));
    *standing = (struct standing){.data_bytes = folder_data_bytes(&folder, need->save)};
    FOR_EACH (const struct folder_object, object, folder.objects) {
        if (strcmp(object->id.save, need->save) != 0)
            continue;
        standing->committed |= object->kind == KEY_MANIFEST;
        standing->flagged |= object->kind == KEY_FLAG;
        standing->marked |= object->kind == KEY_MARK &&
                            (object->modified_ms <= 0 || object->modified_ms >= lister->marks_since_ms);
    }
    return S3CKPT_OK;
}

s3ckpt_status needs_list(struct series *series, const struct need *needs, size_t count,
                         int64_t marks_since_ms, struct standing *standings, const struct call *call)
{
    return workers_each(series->network, count, list_need,
                        &(struct need_lister){series, needs, "", marks_since_ms, standings}, call);
}

s3ckpt_status need_check(struct series *series, const struct need *need, const struct standing *standing,
                         s3ckpt_error *error)
{
    if (standing->data_bytes < need->stored_bytes)
        return fail(error, S3CKPT_NOT_FOUND, "it needs data from %s/%s, which is %s", need->name, need->save,
                    standing->data_bytes ? "partly missing" : "missing");
    if (standing->flagged || damage_is_remembered(series, need->name, need->save))
        return fail(error, S3CKPT_DAMAGED, "it needs data from %s, in which a reader found damage",
                    need->name);
    return S3CKPT_OK;
}

/* A deleter takes the manifest before its mark, and a listing is no snapshot, so the marks come first. */
s3ckpt_status need_look_for_deleters(struct series *series, const struct need *need, int64_t marks_since_ms,
                                     struct standing *standing, const struct call *call)
{
    struct standing marks;
    TRY(list_need(&(struct need_lister){series, need, "deleting-", marks_since_ms, &marks}, 0, call));
    TRY(list_need(&(struct need_lister){series, need, "manifest-", 0, standing}, 0, call));
    standing->marked = marks.marked;
    return S3CKPT_OK;
}
