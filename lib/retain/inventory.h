/* Finding out what a root holds: first from listings, then from the records of the slots that matter. */
#ifndef RETAIN_INVENTORY_H
#define RETAIN_INVENTORY_H

#include "retain/slot.h"
#include "root.h"

struct scope {
    bool series;      /* the names that the root's template gives */
    bool others;      /* every other name */
    bool uploads;     /* open uploads too */
    const char *name; /* this name in any case; or NULL */
};

/* Empty when zeroed. */
struct inventory {
    slot_list slots;
    /* Half-written pins, marks and notes, and empty folders. Only a native save's folder has its `save` set.
     */
    upload_list strays;
    bool uploads_known; /* false if they were not asked for, or the credentials may not list them */
};

/* Replaces what the inventory held. Free it whatever happens. */
s3ckpt_status inventory_take(s3ckpt_root *root, const struct scope *scope, struct inventory *inventory,
                             struct buffer *warnings, const struct call *call);
void inventory_free(struct inventory *inventory);

/* Lists the slot's folder, and fills the slot from that. Free the folder whatever happens. */
s3ckpt_status slot_list_folder(struct store *store, struct slot *slot, struct folder *folder,
                               const struct call *call);

struct examination {
    bool quick;                              /* reads manifests only, and takes the objects on trust */
    const char *metric;                      /* gives the score; or NULL */
    bool (*wanted)(const struct slot *slot); /* NULL for every slot */
};

/*
 * Examines the wanted slots that have not been yet, and sets *count, unless that is NULL, to their number.
 * Damage goes into the slot; a store that fails is an error.
 */
s3ckpt_status inventory_examine(s3ckpt_root *root, struct inventory *inventory,
                                const struct examination *examination, size_t *count,
                                const struct call *call);

/* Whether the key is one of a run's notes, which starts with NOTES_FOLDER and the run id. */
bool key_is_note(const char *key);

#endif
