/* What the libFuzzer targets share. Each defines fuzz_seeds and fuzz_one. */
#ifndef FUZZ_FUZZ_H
#define FUZZ_FUZZ_H

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "format/wire.h"

/* Calls fuzz_seed with good inputs, made by the library's own writers where it has them. */
void fuzz_seeds(void);
/* `data` is a copy of exactly `size` bytes, and `text` the same up to its first NUL. */
void fuzz_one(const char *data, size_t size, const char *text);

void fuzz_seed(const void *data, size_t size);
void fuzz_seed_text(const char *text);

/* Aborts, which makes libFuzzer keep the input. */
#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_violated(#condition, __FILE__, __LINE__))
_Noreturn void fuzz_violated(const char *condition, const char *file, int line);

/* Compresses and checksums `content` as the library does, so that a parser gets to see it. */
struct frame fuzz_pack(const void *content, size_t size, struct buffer *stored);
/* Seeds what a frame holds. */
void fuzz_seed_frame(const void *stored, struct frame frame);

#endif
