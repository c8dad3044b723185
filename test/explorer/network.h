/* How a request travels between a process and the bucket, and all that can go wrong on the way. */
#ifndef EXPLORER_NETWORK_H
#define EXPLORER_NETWORK_H

#include "base/call.h"
#include "test/explorer/bucket.h"

/* Takes effect in the bucket, perhaps twice. `partly` asks for only some of it, where there can be a part. */
typedef s3ckpt_status write_effect(void *request, const struct sender *sender, bool partly,
                                   s3ckpt_error *error);

/* Sends a write and waits for the reply. It may land after this returns, so `request` must last. */
s3ckpt_status network_write(const char *verb, const char *key, write_effect *effect, void *request,
                            const struct call *call);

/* A read calls the first, looks into the bucket, and calls the second. */
s3ckpt_status network_send_read(const char *verb, const char *key, const struct call *call);
s3ckpt_status network_await_reply(const char *key, const struct call *call);
/* Draws whether a bit of this reply is flipped on its way. */
bool network_garbles(const char *key);

#endif
