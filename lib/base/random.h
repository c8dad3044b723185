/* Randomness and hashing that leave the trainer's own generators alone. */
#ifndef BASE_RANDOM_H
#define BASE_RANDOM_H

#include "base/error.h"

/* Writes `digits` (at most 64) hex digits from the kernel's generator, and a NUL. */
s3ckpt_status random_hex(char *to, size_t digits, s3ckpt_error *error);
s3ckpt_status random_nonce(uint32_t *nonce, s3ckpt_error *error);
/* For jitter and seeds, not for identity. */
uint64_t random_u64(void);
/* In [0, 1). */
double random_unit(void);

/* Both are part of the stored format: the SplitMix64 finaliser, and 64-bit FNV-1a continued from `hash`. */
uint64_t hash_mix(uint64_t value);
uint64_t hash_bytes(uint64_t hash, const void *data, size_t size);
#define HASH_START UINT64_C(0xcbf29ce484222325)

#endif
