/* A digest tells whether a chunk's raw bytes have changed. docs/format.md specifies it. */
#ifndef CODEC_DIGEST_H
#define CODEC_DIGEST_H

#include "s3ckpt.h"

struct digest {
    uint8_t bytes[16];
};

/* Digests up to CHUNK_MAX bytes. Returns false if OpenSSL fails, as it does when memory runs out. */
bool chunk_digest(const void *raw, size_t size, struct digest *digest);
int digest_compare(const struct digest *a, const struct digest *b);

#endif
