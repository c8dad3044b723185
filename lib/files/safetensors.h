/* A safetensors file starts with its header: a length in 8 bytes, then JSON. Nothing here does I/O. */
#ifndef FILES_SAFETENSORS_H
#define FILES_SAFETENSORS_H

#include <jansson.h>

#include "base/buffer.h"

#define SAFETENSORS_PREFIX 8
#define SAFETENSORS_MAX_HEADER 100000000 /* This is the limit of safetensors itself. */

struct safetensor {
    const char *name;
    s3ckpt_dtype dtype; /* This is 0 for an unknown type or too many dimensions. */
    int ndim;
    int64_t shape[S3CKPT_MAX_DIMS];
    uint64_t offset, bytes; /* These give the tensor's place in the file. */
};

/* This is a parsed header. A zeroed one is empty. */
struct safetensors {
    json_t *json; /* The tensors' names point into this JSON. */
    struct safetensor *tensors;
    size_t count;
    uint64_t header_bytes; /* This includes the prefix. */
    uint64_t file_bytes;
};

/* Finds the header's length, prefix included, from the first bytes of a file of `file_bytes`. */
s3ckpt_status safetensors_measure(const void *prefix, uint64_t file_bytes, uint64_t *header_bytes,
                                  s3ckpt_error *error);

/*
 * Parses an untrusted header, with its prefix. The tensors come in file order, and fill the rest of the file
 * without gap or overlap. Anything else is S3CKPT_DAMAGED. Free the result even then.
 */
s3ckpt_status safetensors_parse(struct safetensors *file, const void *header, size_t size,
                                s3ckpt_error *error);
void safetensors_free(struct safetensors *file);

/* True if safetensors lacks this complex type, so that it is written as pairs along a further dimension. */
bool safetensors_needs_pairs(s3ckpt_dtype dtype);

/* Appends the header for tensors that lie back to back. `metadata`, an object of strings, may be NULL. */
s3ckpt_status safetensors_write(struct buffer *header, const struct safetensor *tensors, size_t count,
                                json_t *metadata, s3ckpt_error *error);

#endif
