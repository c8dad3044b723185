/* These functions translate between the names of entries and the names of files and tensors. */
#ifndef FILES_NAMES_H
#define FILES_NAMES_H

#include "format/keys.h"
#include "s3/text.h"

/*
 * An import stores a file's attributes as blobs. Each is named by one of these prefixes and the file's entry
 * name. All but the header are empty, and count only by being there.
 */
#define ATTR_ANY BOOKKEEPING
#define ATTR_HEADER ATTR_ANY "header/"         /* The file's tensors are entries, and this is its header. */
#define ATTR_INDEX ATTR_ANY "index/"           /* The file is the index of the model's shards. */
#define ATTR_FOLDER ATTR_ANY "folder/"         /* The path is a folder that is empty or private. */
#define ATTR_EXECUTABLE ATTR_ANY "executable/" /* The file may be run. */
#define ATTR_PRIVATE ATTR_ANY "private/"       /* Only the owner may read the file or folder. */
#define ATTR_GROUP_ONLY ATTR_ANY "group-only/" /* Only the owner and the group may read it. */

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
