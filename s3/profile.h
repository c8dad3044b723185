/* The AWS config and credentials files, read as botocore reads them. */
#ifndef S3_PROFILE_H
#define S3_PROFILE_H

#include "base/buffer.h"
#include "base/size.h"

/* A setting, and where it was made. The value is NULL if nowhere. */
struct setting {
    const char *value;
    const char *name; /* of the key, variable or option */
    const char *file; /* or NULL */
    unsigned line;
};

struct ini_entry {
    const char *section;
    const char *block; /* the key that this one is indented under, or NULL */
    const char *key;   /* NULL for the section's heading */
    const char *value;
    unsigned line;
    unsigned continued; /* the line that the value runs on to, or 0 */
};

/* Empty when zeroed. */
struct ini {
    const char *path; /* borrowed */
    struct buffer text;
    ARRAY(struct ini_entry) entries;
};

/* Pure. Free the result either way. A failure names the line, and never quotes it: it may hold a secret. */
s3ckpt_status ini_parse(struct ini *ini, const char *path, const char *data, size_t size,
                        s3ckpt_error *error);
void ini_free(struct ini *ini);

/* Empty when zeroed. */
struct profiles {
    struct ini config, credentials;
};

enum profile_files { IN_CONFIG = 1, IN_CREDENTIALS = 2, IN_EITHER = 3 };

/* A path that is NULL or leads to no readable file counts as an empty file. Free the result either way. */
s3ckpt_status profiles_load(struct profiles *profiles, const char *config, const char *credentials,
                            s3ckpt_error *error);
void profiles_free(struct profiles *profiles);

bool profile_exists(const struct profiles *profiles, const char *profile);
/* `block` may be NULL. The credentials file wins. An empty value counts as none. */
struct setting profile_get(const struct profiles *profiles, enum profile_files files, const char *profile,
                           const char *block, const char *key);
/* From the config file's [services NAME]. */
bool services_exist(const struct profiles *profiles, const char *name);
struct setting services_get(const struct profiles *profiles, const char *name, const char *block,
                            const char *key);

/* S3CKPT_INVALID, with a message that says where the setting was made. */
s3ckpt_status setting_refuse(const struct setting *setting, const char *problem, s3ckpt_error *error);
/* Refuses a value that is more than one bare word, as when a comment follows it or quotes surround it. */
s3ckpt_status setting_check_word(const struct setting *setting, s3ckpt_error *error);

/* Appends a small file. Returns 0 or an errno value. */
int read_small_file(const char *path, struct buffer *content);

#endif
