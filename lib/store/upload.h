/*
 * Uploads one object from its parts. An object of one part is a plain put. A larger one is a multipart
 * upload, which begins when its first part is sent.
 */
#ifndef STORE_UPLOAD_H
#define STORE_UPLOAD_H

#include "format/keys.h"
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

/*
 * Frees the upload, which may be NULL. No part may be under way. One that was not completed is aborted,
 * unless it is resumable.
 */
void upload_end(struct upload *upload);

/*
 * ---- Uploads that a later process can resume, in a store that is reached over a network ----
 *
 * While such an upload is open, a bookmark holds its label and its id. The bookmark is a small object whose
 * key is the upload's key followed by UPLOAD_BOOKMARK.
 */

/*
 * Call this first. The object gets the label, which is borrowed, and must stand for its bytes and part size.
 * An earlier upload of the key is resumed if it has the same label, and is aborted if not.
 */
void upload_set_label(struct upload *upload, const char *label);
/* Call this first too, if the store is to copy every part from an object on its own server, by upload_copy.
 */
void upload_set_copied(struct upload *upload);
s3ckpt_status upload_copy(struct upload *upload, uint32_t number, const struct store_range *range,
                          const struct call *call);
/* Begins or resumes the multipart upload now. After that, upload_has_part tells what need not be sent. */
s3ckpt_status upload_begin(struct upload *upload, const struct call *call);
bool upload_has_part(struct upload *upload, uint32_t number, uint64_t size);
/* True if the upload is open and has its bookmark. */
bool upload_is_resumable(const struct upload *upload);
/* Spends at most a few seconds on aborting the upload that the key's bookmark names, and deleting that. */
void upload_discard(struct upload *upload);

#endif
