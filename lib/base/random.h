/* These functions give random numbers and hashes without touching the trainer's own generators. */
#ifndef BASE_RANDOM_H
#define BASE_RANDOM_H

#include "base/error.h"

/* Writes `digits` (at most 64) hex digits from the kernel's generator, and a NUL. */
s3ckpt_status random_hex(char *to, size_t digits, s3ckpt_error *error);
s3ckpt_status random_nonce(uint32_t *nonce, s3ckpt_error *error);
/* This is good enough for jitter and seeds, but not for identifiers. */
uint64_t random_u64(void);
/* Returns a number from 0 up to, but not including, 1. */
double random_unit(void);

/* The stored format relies on these: SplitMix64's finaliser, and 64-bit FNV-1a continued from `hash`. */
uint64_t hash_mix(uint64_t value);
uint64_t hash_bytes(uint64_t hash, const void *data, size_t size);
#define HASH_START UINT64_C(0xcbf29ce484222325)

#endif
