/* These functions translate between the names of entries and the names of files and tensors. */
#ifndef FILES_NAMES_H
#define FILES_NAMES_H

#include "format/keys.h"
#include "s3/text.h"

/* These attributes are stored like those that s3ckpt.h names, but depend on how a model was sharded. */
#define ATTR_HEADER S3CKPT_BOOKKEEPING "header/" /* It is the header of a file whose tensors are entries. */
#define ATTR_INDEX S3CKPT_BOOKKEEPING "index/"   /* The file is the index of the model's shards. */

#define SAFETENSORS_SUFFIX ".safetensors"
#define INDEX_SUFFIX ".safetensors.index.json"

/* Returns what follows `prefix` in `text`, or NULL if the text does not start with it. */
const char *name_after(const char *text, const char *prefix);

/* True if the name ends with the suffix, in upper or lower case. */
bool name_has_suffix(const char *name, const char *suffix);

/* Sets the buffer to `attribute` followed by the entry name for a relative path or a tensor's name. */
const char *name_of_entry(struct buffer *name, const char *attribute, const char *outside);

/* Appends an entry's name as a file or tensor is called: without escapes, and integer keys as digits. */
void name_append_plain(struct buffer *to, const char *name);

/* True if the path stays below the folder that it is relative to, and has no other spelling. */
bool name_is_safe_path(const char *path);

#endif
