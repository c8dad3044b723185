/* Bytes or text that grow. A failed allocation sticks, so check `failed` once, after the last append. */
#ifndef BASE_BUFFER_H
#define BASE_BUFFER_H

#include "base/error.h"

/* Empty when zeroed. A NUL always follows the data. */
struct buffer {
    char *data;
    size_t size, capacity;
    bool failed;
};

/* Adds `size` bytes for the caller to fill, or returns NULL. */
void *buffer_extend(struct buffer *buffer, size_t size);
void buffer_append(struct buffer *buffer, const void *data, size_t size);
void buffer_print(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2);
/* Shortens it, keeping the storage. */
void buffer_truncate(struct buffer *buffer, size_t size);
/* Never NULL. */
const char *buffer_text(const struct buffer *buffer);
void buffer_free(struct buffer *buffer);

/* Formats into a fixed array. False if the text had to be cut. */
bool text_print(char *to, size_t size, const char *format, ...) PRINTF_LIKE(3);
/* As strict as JSON is. Asking Jansson instead would mistake a failed allocation for bad text. */
bool text_is_utf8(const char *text);

#endif
