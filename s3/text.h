/* These pure functions handle the text and encodings that S3 uses. */
#ifndef S3_TEXT_H
#define S3_TEXT_H

#include "base/buffer.h"

bool text_starts(const char *text, const char *prefix);
bool text_ends(const char *text, const char *suffix);
/* Returns true if `word` is one of the space-separated `words`. */
bool text_among(const char *word, const char *words);
/* Returns true for non-empty printable ASCII without spaces, which is safe in a header. */
bool text_is_token(const char *text);
bool text_has_control(const char *text);
/* Copies untrusted text for a message. It is cut to fit, and control characters become spaces. */
void text_copy_clean(char *to, size_t size, const char *from);
/* Replaces each occurrence of `secret` with stars, even one that the end of the text cuts short. */
void text_redact(char *text, const char *secret);

/* Reads decimal digits and returns what follows them, or NULL if there are none or too many. */
const char *text_number(const char *text, uint64_t *value);
/* Parses an ISO 8601 time into milliseconds since 1970. */
bool text_time(const char *text, int64_t *ms);

/* Percent-encodes all but the unreserved characters. In a path, "/" is kept too. */
void url_encode(struct buffer *to, const char *text, bool path);
/* Decodes in place, with "+" as a space. A bad escape or "%00" returns false and changes nothing. */
bool url_decode(char *text);

#endif
