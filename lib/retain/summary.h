/*
 * A folder's summary is what retention knows about one name in a root, and about each save under it. These
 * functions do no I/O.
 */
#ifndef RETAIN_SUMMARY_H
#define RETAIN_SUMMARY_H

#include "series/folder.h"
#include "series/uploads.h"

/* A mark older than this was left by a dead deleter. A live one gives up long before, at DELETER_LEASE_MS. */
#define MARK_LIFETIME_MS INT64_C(3600000)
#define DELETER_LEASE_MS (MARK_LIFETIME_MS / 4)

enum soundness {
    SAVE_UNFINISHED, /* It has no manifest. */
    SAVE_WHOLE,      /* No fault has been found in it so far. */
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
    KEEP_UNRANKED, /* No checkpoint has the metric. */
    KEEP_MARKED,   /* A rule would keep it, but another deleter may take it. */
    KEEP_NAMED,
    KEEP_OTHER_SERIES,
    KEEP_COPY,
    KEEP_UNSOUND,
    KEEP_FALLBACK, /* The save that replaced it cannot be relied on. */
    KEEP_COVER,    /* Deleting it would uncover a save that is too new to delete. */
    KEEP_NEEDED,   /* A checkpoint that stays needs it, or a save that it replaced. */
    KEEP_HELD,     /* A save in flight will need it. */
    KEEP_ACTIVE,
    KEEP_COPIED_IN,
    KEEP_CONTESTED, /* Its folder changed between the plan and the deletion. */
    KEEP_NO_ROOM,   /* It may only be swept under a mark, and the store is too full for one. */
    VANISHED,       /* Another deleter was faster. */
    DROP_OLD,
    DROP_REPLACED,
    DROP_DEAD,
    DROP_HALF_DELETED,
    DROP_ABANDONED, /* Its coordinator has given it up. */
    DROP_ASKED
};

struct save {
    /* These come from listings. */
    /* An unfinished save has only id.save. That too is empty if the folder holds only a pin. */
    struct commit_id id;
    enum soundness soundness;
    bool native;             /* It was written under this root and name, rather than copied in. */
    size_t objects, uploads; /* These counts leave out manifests, marks and flags. */
    uint64_t bytes, data_bytes;
    uint64_t fingerprint; /* This is the sum of object_fingerprint over its objects. */
    int64_t changed_ms;   /* This is the time of its newest object or upload, or 0 if unknown. */
    int64_t manifest_ms;
    bool marked, stale_marks;
    bool flagged; /* A reader has flagged it as damaged. */

    /* These come from examining it. */
    struct manifest *manifest; /* This is NULL if the manifest was not read, or could not be. */
    char *problem;
    bool half_deleted; /* It has no manifest, and has a mark that was made here. */
    bool base_marked;  /* A deleter has marked a save that it needs. */
    bool has_score;
    double score;
    s3ckpt_progress progress; /* Only s3ckpt_list reads this, for unfinished saves. */

    /* These come from the plan and the eraser. */
    enum verdict verdict;
    bool relied_on;      /* Old checkpoints may go only while this one stays. */
    bool orphan_uploads; /* Its uploads are to be aborted, although the save stays. */
    bool erased;
    char needed_by[NAME_SIZE]; /* The checkpoint of this name needs it. The name may be empty. */
};

struct hold {
    char save[SAVE_ID_SIZE], holder[SAVE_ID_SIZE];
    int64_t modified_ms;
    bool expired; /* The plan has found that its holder is no longer in flight. */
};

/* It is empty when zeroed. */
struct folder_summary {
    char name[NAME_SIZE];
    int64_t step; /* The name template gives this, or it is S3CKPT_NO_STEP. */
    bool pinned, examined;
    bool forbidden;           /* It is outside the series, and may not be listed, as with lost+found. */
    size_t foreign;           /* This many of its objects were not written by s3ckpt. */
    ARRAY(struct save) saves; /* Those with a manifest come first, from the highest down. */
    upload_list uploads;
    ARRAY(struct hold) holds;
    bool waiting; /* The eraser has yet to come to it. */
};
typedef ARRAY(struct folder_summary) summary_list;

/* Replaces the summary's saves by those in the folder's listing and the summary's own uploads. */
s3ckpt_status summary_fill(struct folder_summary *summary, const struct folder *folder, const char *root_url,
                           int64_t now_ms, s3ckpt_error *error);
/* Returns false if memory runs out. */
bool summary_add_hold(struct folder_summary *summary, const struct folder_object *object);
void summary_free(struct folder_summary *summary);

/* Returns the save that is the folder's checkpoint, or NULL. */
struct save *summary_head(const struct folder_summary *summary);
/* True if the manifest has been read, and was written under another name. */
bool save_is_copy(const struct folder_summary *summary, const struct save *save);
/* True if a deleter has marked the save, or one that it needs. */
bool save_is_threatened(const struct save *save);
bool save_is_dropped(const struct save *save);
/* Returns when the save was committed. Until its manifest has been read, that is an estimate or 0. */
int64_t save_committed_ms(const struct save *save);
/* True if both save ids, or run ids, are of one launch. */
bool same_run(const char *a, const char *b);

bool mark_is_stale(const struct folder_object *mark, int64_t now_ms);

#endif
