/* Requests with a body share these functions. */
#ifndef S3_PUT_H
#define S3_PUT_H

#include "s3/request.h"

/* An object's label, in its metadata, tells it from any other that was stored under its key. */
#define LABEL_HEADER "x-amz-meta-s3ckpt-upload"

/* Adds the headers that a new object takes: encryption and, for bulk data, the storage class. */
void put_describe_object(struct request *request, bool bulk);

/*
 * Runs a request with a body, under a checksum that this store checks: CRC32C if `*with_crc` and the store
 * takes it, else MD5. `*with_crc` then tells whether the CRC32C was sent. A successful reply has an ETag.
 */
s3ckpt_status put_checked(struct request *request, bool *with_crc);
s3ckpt_status body_md5(const struct s3_body *body, struct md5 *md5, s3ckpt_error *error);

#endif
