/*
 * Uploads one object from its parts. An object of one part is a plain put. A larger one is a multipart
 * upload, which begins when its first part is sent.
 */
#ifndef STORE_UPLOAD_H
#define STORE_UPLOAD_H

#include "store/store.h"

struct upload;

/* Copies the key and makes no request. Returns NULL if memory runs out. */
struct upload *upload_new(struct store *store, const char *key, uint64_t part_size);

/*
 * Sends one part, from any thread and in any order. Parts count from 1, and all but the `last` have
 * `part_size` bytes. If the multipart upload cannot begin, every part fails with that same error, and none
 * tries again.
 */
s3ckpt_status upload_send(struct upload *upload, uint32_t number, bool last, const struct store_body *body,
                          const struct call *call);

/* Call this once every part has been sent. When it succeeds, the object is stored. */
s3ckpt_status upload_complete(struct upload *upload, const struct call *call);

/* Frees the upload, which may be NULL, and aborts it if it was not completed. No part may be under way. */
void upload_end(struct upload *upload);

#endif
