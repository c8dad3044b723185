/* ---- Listing and pruning ---- */

typedef enum s3ckpt_condition {
    S3CKPT_IS_COMMITTED,
    S3CKPT_IS_INCOMPLETE, /* a save in flight, or the remains of one */
    S3CKPT_IS_DAMAGED     /* a bad or newer manifest, or missing objects */
} s3ckpt_condition;

typedef struct s3ckpt_item {
    const s3ckpt_info *info; /* without a readable manifest, only what the keys tell */
    s3ckpt_condition condition;
    bool pinned;
    bool deleted;       /* by this prune or removal; in a dry run, would be */
    const char *reason; /* why it is kept, deleted or damaged; or empty */
    uint64_t freed_bytes;
} s3ckpt_item;

/*
 * Items come oldest first, and a series in the order of timeline and step. An unfinished or replaced save is
 * an incomplete item of its own, so a name may come more than once.
 */
typedef struct s3ckpt_listing s3ckpt_listing;
S3CKPT_API size_t s3ckpt_listing_count(const s3ckpt_listing *listing);
S3CKPT_API const s3ckpt_item *s3ckpt_listing_item(const s3ckpt_listing *listing, size_t index);
/* One a line, or empty. */
S3CKPT_API const char *s3ckpt_listing_warnings(const s3ckpt_listing *listing);
S3CKPT_API void s3ckpt_listing_free(s3ckpt_listing *listing);

/* Every checkpoint in the root, of any series or named. With `quick`, objects are not checked for presence.
 */
S3CKPT_API s3ckpt_status s3ckpt_list(s3ckpt_root *root, bool quick, s3ckpt_listing **listing,
                                     s3ckpt_error *error);

/*
 * Applies the policy, or with NULL the root's own, to the root's series, and sweeps the remains of dead
 * saves. `listing` may be NULL. If the prune fails part way, *listing is still set, and tells what went.
 */
S3CKPT_API s3ckpt_status s3ckpt_prune(s3ckpt_root *root, const s3ckpt_policy *policy, bool dry_run,
                                      s3ckpt_listing **listing, s3ckpt_error *error);

/*
 * These take `name` if that is given, else `step`. Pinning is S3CKPT_UNKNOWN while a deleter that came first
 * has neither finished nor backed off. Removing a pinned checkpoint is S3CKPT_DENIED. Where the name has no
 * checkpoint, its unfinished saves are removed.
 */
S3CKPT_API s3ckpt_status s3ckpt_pin(s3ckpt_root *root, int64_t step, const char *name, s3ckpt_error *error);
S3CKPT_API s3ckpt_status s3ckpt_unpin(s3ckpt_root *root, int64_t step, const char *name, s3ckpt_error *error);
S3CKPT_API s3ckpt_status s3ckpt_remove(s3ckpt_root *root, int64_t step, const char *name,
                                       s3ckpt_error *error);

/* Visits, in order, the URL of every root at or under this one that holds a checkpoint or the remains of one.
 */
S3CKPT_API s3ckpt_status s3ckpt_find_roots(s3ckpt_root *root, void (*visit)(void *user, const char *url),
                                           void *user, s3ckpt_error *error);

/* Visits, in order, the template of every series in the root. It takes a few requests, however long they are.
 */
S3CKPT_API s3ckpt_status s3ckpt_find_series(s3ckpt_root *root,
                                            void (*visit)(void *user, const char *name_template), void *user,
                                            s3ckpt_error *error);
