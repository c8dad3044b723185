/* The small encodings that S3 speaks. All pure. */
#ifndef S3_TEXT_H
#define S3_TEXT_H

#include "base/buffer.h"

bool text_starts(const char *text, const char *prefix);
bool text_ends(const char *text, const char *suffix);
/* Whether `word` is one of the space-separated `words`. */
bool text_among(const char *word, const char *words);
/* Whether it is non-empty printable ASCII without spaces, and so safe in a header. */
bool text_is_token(const char *text);
bool text_has_control(const char *text);
/* Copies a stranger's text for a message: cut to fit, with control characters as spaces. */
void text_copy_clean(char *to, size_t size, const char *from);
/* Overwrites each occurrence of `secret`, and a start of it that ends the text, with stars. */
void text_redact(char *text, const char *secret);

/* Reads decimal digits and returns what follows them, or NULL if there are none or too many. */
const char *text_number(const char *text, uint64_t *value);
/* An ISO 8601 time, as milliseconds since 1970. */
bool text_time(const char *text, int64_t *ms);

/* Percent-encodes all but unreserved characters, and in a path "/". */
void url_encode(struct buffer *to, const char *text, bool path);
/* In place, with "+" as a space. False, leaving it unchanged, on a bad escape or an encoded NUL. */
bool url_decode(char *text);

#endif
