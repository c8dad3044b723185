/* A buffer grows as needed. A failed allocation is remembered, so check `failed` after the last append. */
#ifndef BASE_BUFFER_H
#define BASE_BUFFER_H

#include "base/error.h"

/* A zeroed buffer is empty. A NUL always follows the data. */
struct buffer {
    char *data;
    size_t size, capacity;
    bool failed;
};

/* Adds `size` bytes for the caller to fill, or returns NULL. */
void *buffer_extend(struct buffer *buffer, size_t size);
void buffer_append(struct buffer *buffer, const void *data, size_t size);
void buffer_print(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2);
/* Shortens the content, and keeps the storage. */
void buffer_truncate(struct buffer *buffer, size_t size);
/* Returns the content as a string, which is "" for an empty buffer. */
const char *buffer_text(const struct buffer *buffer);
void buffer_free(struct buffer *buffer);

/* Formats into a fixed array. Returns false if the text had to be cut. */
bool text_print(char *to, size_t size, const char *format, ...) PRINTF_LIKE(3);
/* This check is as strict as JSON's. Jansson's own would mistake a failed allocation for bad text. */
bool text_is_utf8(const char *text);

#endif
