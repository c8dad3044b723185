/* What retention knows about one name in a root, and about each save under it. No I/O. */
#ifndef RETAIN_SLOT_H
#define RETAIN_SLOT_H

#include "survey/folder.h"

/* An older mark is that of a dead deleter. A live one gives up long before, at DELETER_LEASE_MS. */
#define MARK_LIFETIME_MS INT64_C(3600000)
#define DELETER_LEASE_MS (MARK_LIFETIME_MS / 4)

enum soundness {
    SAVE_UNFINISHED, /* it has no manifest */
    SAVE_WHOLE,      /* as far as the slot has been examined */
    SAVE_DAMAGED,
    SAVE_TOO_NEW
};

enum verdict {
    UNJUDGED,
    KEEP_HIGHEST,
    KEEP_LATEST_COMMIT,
    KEEP_PINNED,
    KEEP_EVERY,
    KEEP_WITHIN,
    KEEP_BEST,
    KEEP_UNRANKED, /* no checkpoint has the metric */
    KEEP_MARKED,   /* a rule would keep it, but another deleter may take it */
    KEEP_NAMED,
    KEEP_OTHER_SERIES,
    KEEP_COPY,
    KEEP_UNSOUND,
    KEEP_FALLBACK, /* replaced by a save that cannot be relied on */
    KEEP_COVER,    /* deleting it would uncover a save that is too new to delete */
    KEEP_ACTIVE,
    KEEP_COPIED_IN,
    KEEP_CONTESTED, /* things changed between the plan and its execution */
    KEEP_NO_ROOM,   /* it may only be swept under a mark, and the store is too full to take one */
    VANISHED,       /* another deleter was faster */
    DROP_OLD,
    DROP_REPLACED,
    DROP_DEAD,
    DROP_HALF_DELETED,
    DROP_ABANDONED, /* its coordinator has given it up */
    DROP_ASKED
};

struct save {
    /* From listings. */
    struct commit_id id; /* only the save, while it is unfinished; empty in a slot that holds only a pin */
    enum soundness soundness;
    bool native;
    size_t objects, uploads; /* neither counts manifests, marks and flags */
    uint64_t bytes;
    uint64_t fingerprint; /* the sum of object_fingerprint over its objects */
    int64_t changed_ms;   /* of its newest object or upload; 0 if unknown */
    int64_t manifest_ms;
    bool marked, stale_marks;
    bool flagged; /* as damaged, by a reader */

    /* From examining. */
    struct manifest *manifest; /* NULL if unread or unreadable */
    char *problem;
    bool half_deleted; /* unfinished, with a mark that was made here */
    bool has_score;
    double score;

    /* From the plan and its execution. */
    enum verdict verdict;
    bool relied_on;     /* old checkpoints may go only while this one stays */
    bool stray_uploads; /* to abort, although the save stays */
    bool erased;
};

struct open_upload {
    char *key, *id;
    char save[SAVE_ID_SIZE];
    uint64_t size;
    int64_t modified_ms;
};
typedef ARRAY(struct open_upload) upload_list;

/* Empty when zeroed. */
struct slot {
    char name[NAME_SIZE];
    int64_t step; /* by the root's template, or S3CKPT_NO_STEP */
    bool pinned, examined;
    bool forbidden;           /* outside the series, and not ours to list, such as lost+found */
    size_t foreign;           /* objects that s3ckpt did not write */
    ARRAY(struct save) saves; /* those with a manifest first, from the highest down */
    upload_list uploads;
};
typedef ARRAY(struct slot) slot_list;

/* Replaces the slot's saves by those in the folder's listing and the slot's own uploads. */
s3ckpt_status slot_fill(struct slot *slot, const struct folder *folder, const char *root_url, int64_t now_ms,
                        s3ckpt_error *error);
void slot_free(struct slot *slot);
void uploads_free(upload_list *uploads);

/* The checkpoint: the save with the highest manifest, or NULL. */
struct save *slot_head(const struct slot *slot);
/* Whether the manifest was read, and was written under another name. */
bool save_is_copy(const struct slot *slot, const struct save *save);
bool save_is_dropped(const struct save *save);
/* While the manifest is unread, an estimate or 0. */
int64_t save_committed_ms(const struct save *save);
/* Whether both save ids, or run ids, are of one launch. */
bool same_run(const char *a, const char *b);

uint64_t object_fingerprint(const char *key, uint64_t size);
bool mark_is_stale(const struct folder_object *mark, int64_t now_ms);

#endif
