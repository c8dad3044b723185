/*
 * An inventory tells what a root holds. It is taken from listings, and then the folders that matter are
 * examined through their manifests and catalogs.
 */
#ifndef RETAIN_INVENTORY_H
#define RETAIN_INVENTORY_H

#include "retain/summary.h"
#include "series/series.h"

struct scope {
    bool series;                 /* Include the names that the template gives. */
    bool others;                 /* Include every other name. */
    bool uploads;                /* Include open uploads. */
    const char *name;            /* Always include this name, unless it is NULL. */
    const struct folder *listed; /* If this is not NULL, that folder is not listed again. */
};

/* It is empty when zeroed. */
struct inventory {
    summary_list folders;
    /*
     * These are half-written pins, marks and notes, and empty folders. `save` is set only for a folder of a
     * save that was written here.
     */
    upload_list orphans;
    /* This is false if uploads were not asked for, or the credentials may not list them. */
    bool uploads_known;
};

/* Replaces what the inventory held. Free it whatever happens. */
s3ckpt_status inventory_take(struct series *series, const struct scope *scope, struct inventory *inventory,
                             struct buffer *warnings, const struct call *call);
void inventory_free(struct inventory *inventory);
/* True if the root holds no checkpoint, and no remains of one. */
bool inventory_is_empty(const struct inventory *inventory);

/* Lists the folder again, and fills its summary from that. Free the folder whatever happens. */
s3ckpt_status summary_refresh(struct store *store, struct folder_summary *summary, struct folder *folder,
                              const struct call *call);

struct examination {
    bool quick;                        /* Read only the manifests, and take the objects on trust. */
    const char *metric;                /* This names the score in the metadata, or is NULL. */
    const struct published *published; /* If this is not NULL, that checkpoint's records are not fetched. */
    bool (*wanted)(const struct folder_summary *summary); /* This selects the folders. NULL selects all. */
};

/*
 * Examines the wanted folders that have not been examined yet, and sets *count, unless that is NULL, to their
 * number. Damage is recorded in a folder's summary, but a failure of the store is returned.
 */
s3ckpt_status inventory_examine(struct series *series, struct inventory *inventory,
                                const struct examination *examination, size_t *count,
                                const struct call *call);

/* Scores the checkpoints whose manifests have been read by this metric, in place of any other. */
s3ckpt_status inventory_score(struct inventory *inventory, const char *metric, s3ckpt_error *error);

/* Takes another inventory of the whole root, and reads the manifests that `earlier` has not examined. */
s3ckpt_status inventory_take_later(struct series *series, const summary_list *earlier,
                                   struct inventory *later, const struct call *call);

/* True if the key is one of a launch's notes, which start with NOTES_FOLDER and the run id. */
bool key_is_note(const char *key);

#endif
