/*
 * This file makes and parses the names of checkpoints and the keys of their objects, relative to the root:
 *
 *     NAME/manifest-GENERATION-TIMELINE-SAVE.json
 *     NAME/SAVE/catalog-NONCE
 *     NAME/SAVE/index/RANK-NONCE
 *     NAME/SAVE/data/RANK-NONCE-NUMBER
 *     NAME/pin
 *     NAME/deleting-SAVE-NONCE     (a "mark": a deleter is about to remove this save)
 *     NAME/damaged-SAVE            (a "flag": a reader found damage in this save)
 *     NAME/hold-SAVE-HOLDER        (a "hold": the save HOLDER is in flight, and will need this one)
 *     .s3ckpt/RUN/...
 *
 * A nonce is drawn by each writer, so that two processes that claim one rank still never share a key.
 */
#ifndef FORMAT_KEYS_H
#define FORMAT_KEYS_H

#include "base/error.h"

#define NAME_SIZE 201
#define SAVE_ID_SIZE 51
#define DEFAULT_TEMPLATE "{step}steps"
#define NOTES_FOLDER ".s3ckpt/"
#define UPLOAD_BOOKMARK ".s3ckpt-partial" /* This follows the key of an upload that can be resumed. */

/* This holds any key. It is returned by value: assign it to keep it beyond the expression. */
struct key {
    char text[400];
};

/* A checkpoint's name must be one path segment of UTF-8, with no control character or leading dot. */
s3ckpt_status name_check(const char *name, s3ckpt_error *error);
s3ckpt_status template_check(const char *name_template, s3ckpt_error *error);
void name_of_step(const char *name_template, int64_t step, char name[NAME_SIZE]);
/* Parses a name that name_of_step could have given, so it returns false for "007steps". */
bool name_to_step(const char *name_template, const char *name, int64_t *step);

bool run_id_valid(const char *run_id);
void save_id_make(const char *run_id, uint32_t count, const char *root_url, const char *name,
                  char save[SAVE_ID_SIZE]);
/* True if the text starts with a save id. */
bool save_id_starts(const char *text);
bool save_id_valid(const char *text);
/* True if the save was written under this root and name, and false if it was copied there. */
bool save_id_is_native(const char *save, const char *root_url, const char *name);

/* A manifest's key holds these fields, so that even a damaged checkpoint has its place in the series. */
struct commit_id {
    int64_t generation;
    int64_t timeline; /* The timeline is 0 for a named checkpoint. */
    char save[SAVE_ID_SIZE];
};

/* Compares by generation, and then by save. The highest manifest in a folder is its checkpoint. */
int commit_id_compare(const struct commit_id *a, const struct commit_id *b);

struct writer_id {
    uint32_t rank, nonce;
};

struct key key_manifest(const char *name, const struct commit_id *id);
struct key key_catalog(const char *name, const char *save, uint32_t nonce);
struct key key_index(const char *name, const char *save, struct writer_id writer);
struct key key_data(const char *name, const char *save, struct writer_id writer, uint32_t number);
/* Returns the number that key_data was given, or -1 for a key of another kind. */
int64_t key_data_number(const char *key);
struct key key_pin(const char *name);
struct key key_mark(const char *name, const char *save, uint32_t nonce);
struct key key_flag(const char *name, const char *save);
struct key key_hold(const char *name, const char *save, const char *holder);
/* Returns the holder's save id, which ends a hold's key. */
const char *key_holder(const char *key);
struct key key_format(const char *format, ...) PRINTF_LIKE(1);

enum key_kind { KEY_FOREIGN, KEY_MANIFEST, KEY_OBJECT, KEY_PIN, KEY_MARK, KEY_FLAG, KEY_HOLD };

/* Parses what follows "NAME/" in a key. A manifest sets all of *id; any other but a pin sets its save. */
enum key_kind key_classify(const char *rest, struct commit_id *id);

#endif
