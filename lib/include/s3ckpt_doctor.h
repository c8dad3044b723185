/* ---- Diagnosis ---- */

typedef enum s3ckpt_verdict { S3CKPT_CHECK_PASSED, S3CKPT_CHECK_WARNED, S3CKPT_CHECK_FAILED } s3ckpt_verdict;

typedef struct s3ckpt_check {
    const char *name;
    s3ckpt_verdict verdict;
    const char *detail;
    const char *remedy; /* or empty */
} s3ckpt_check;

/* Tries everything that a run will need, reports each check, and cleans up. It fails if any check does. */
S3CKPT_API s3ckpt_status s3ckpt_diagnose(s3ckpt_root *root,
                                         void (*visit)(void *user, const s3ckpt_check *check), void *user,
                                         s3ckpt_error *error);
