/* Between the names of entries and those of files and tensors outside. */
#ifndef FILES_NAMES_H
#define FILES_NAMES_H

#include "base/buffer.h"
#include "format/keys.h"

/* An import's notes are blobs, each named by one of these and the entry name of a path. */
#define NOTE_ANY BOOKKEEPING
#define NOTE_HEADER NOTE_ANY "header/"         /* the header of a file whose tensors are entries */
#define NOTE_INDEX NOTE_ANY "index/"           /* empty: this file is the index of those */
#define NOTE_FOLDER NOTE_ANY "folder/"         /* empty: a folder that is empty or closed */
#define NOTE_EXECUTABLE NOTE_ANY "executable/" /* empty: this file may be run */
#define NOTE_PRIVATE NOTE_ANY "private/"       /* empty: this file or folder is closed to all but its owner */
#define NOTE_GROUP_ONLY NOTE_ANY "group-only/" /* empty: its group may read it too, but nobody else */

#define SAFETENSORS_SUFFIX ".safetensors"
#define INDEX_SUFFIX ".safetensors.index.json"

/* What follows `prefix` in `text`, or NULL. */
const char *name_after(const char *text, const char *prefix);
bool name_ends_with(const char *text, const char *suffix);

/* Replaces the buffer's content by `note` and the entry name of a relative path or a tensor's name. */
const char *name_of_entry(struct buffer *name, const char *note, const char *outside);

/* Appends an entry's name as it reads outside: without escapes, and integer keys as their digits. */
void name_append_plain(struct buffer *to, const char *name);

/* Whether a path stays below the folder it is relative to, and has one spelling. */
bool name_is_safe_path(const char *path);

#endif
