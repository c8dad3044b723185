/* One store under test, with its operations in forms that are short to assert on. */
#ifndef SUPPORT_STORE_PROBE_H
#define SUPPORT_STORE_PROBE_H

#include "base/buffer.h"
#include "store/store.h"
#include "test/support/testing.h"

struct probe {
    struct store *store;
    char *folder; /* holds the root, which is "root" and does not exist yet; NULL for S3 */
    s3ckpt_error error;
    struct cancel cancel;
    struct call call;
    struct buffer text; /* what was last loaded or listed */
};

/* cmocka set-ups, whose state is a struct probe. That of S3 has no store unless S3CKPT_TEST_S3 is set. */
int probe_open_directory(void **state);
int probe_open_s3(void **state);
int probe_close(void **state);

s3ckpt_status probe_put(struct probe *probe, const char *key, const char *text);
/* May run on several threads while it succeeds. */
s3ckpt_status probe_part(struct probe *probe, struct store_upload *upload, uint32_t number, const void *data,
                         size_t size);
s3ckpt_status probe_load(struct probe *probe, const char *key);
s3ckpt_status probe_remove(struct probe *probe, const char *key);

/* For a function whose probe is called `probe`. */
#define EXPECT(wanted, status) assert_status(status, wanted, &probe->error)
#define OK(status) EXPECT(S3CKPT_OK, status)
#define STORE(operation, ...) probe->store->ops->operation(probe->store, __VA_ARGS__, &probe->call)

enum probe_listing { PROBE_DEEP, PROBE_SHALLOW, PROBE_UPLOADS };
/* The keys in order, each followed by "|". The listing must succeed. */
const char *probe_list(struct probe *probe, const char *prefix, enum probe_listing kind);

#endif
