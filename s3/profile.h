/* The AWS config and credentials files are read as botocore reads them. */
#ifndef S3_PROFILE_H
#define S3_PROFILE_H

#include "base/buffer.h"
#include "base/size.h"

/* A setting remembers where it was made. Its value is NULL if it is unset. */
struct setting {
    const char *value;
    const char *name; /* This names the key, variable or option. */
    const char *file; /* It is NULL for a variable or option. */
    unsigned line;
};

struct ini_entry {
    const char *section;
    const char *block; /* If not NULL, the entry is indented under this key. */
    const char *key;   /* It is NULL for a section's heading. */
    const char *value;
    unsigned line;
    unsigned continued; /* If not 0, the value runs on to this line. */
};

struct ini {
    const char *path; /* It is borrowed. */
    struct buffer text;
    ARRAY(struct ini_entry) entries;
};

/*
 * `ini` is one of a struct profiles, which must be freed even on failure. The message names the line but does
 * not quote it, since it may hold a secret.
 */
s3ckpt_status ini_parse(struct ini *ini, const char *path, const char *data, size_t size,
                        s3ckpt_error *error);

struct profiles {
    struct ini config, credentials;
};

enum profile_files { IN_CONFIG = 1, IN_CREDENTIALS = 2, IN_EITHER = 3 };

/*
 * Fills zeroed `profiles`, which must be freed either way. A NULL path or an unreadable file counts as empty.
 */
s3ckpt_status profiles_load(struct profiles *profiles, const char *config, const char *credentials,
                            s3ckpt_error *error);
void profiles_free(struct profiles *profiles);

bool profile_exists(const struct profiles *profiles, const char *profile);
/* `block` may be NULL. The credentials file wins. An empty value counts as none. */
struct setting profile_get(const struct profiles *profiles, enum profile_files files, const char *profile,
                           const char *block, const char *key);
/* These read the config file's [services NAME] section. */
bool services_exist(const struct profiles *profiles, const char *name);
struct setting services_get(const struct profiles *profiles, const char *name, const char *block,
                            const char *key);

/* Fails with S3CKPT_INVALID, and a message that says where the setting was made. */
s3ckpt_status setting_refuse(const struct setting *setting, const char *problem, s3ckpt_error *error);
/* Refuses a value that is more than one bare word, as when a comment follows it or quotes surround it. */
s3ckpt_status setting_check_word(const struct setting *setting, s3ckpt_error *error);

/* Appends a small file. Returns 0 or an errno value. */
int read_small_file(const char *path, struct buffer *content);

#endif
