/* The pieces that catalogs and indexes are made of: varints, strings, forms and zstd frames. */
#ifndef FORMAT_WIRE_H
#define FORMAT_WIRE_H

#include "base/buffer.h"
#include "format/box.h"

void wire_put(struct buffer *out, uint64_t number);
void wire_put_signed(struct buffer *out, int64_t number);
void wire_put_string(struct buffer *out, const char *text);
void wire_put_bytes(struct buffer *out, const void *data, size_t size);
void wire_put_form(struct buffer *out, const struct form *form);

/* Reads untrusted bytes. After the first fault `bad` stays set, and every read gives zero or nothing. */
struct wire {
    const unsigned char *at, *end;
    bool bad;
    const char *unknown; /* describes that fault, if a newer format may define what was read */
};

struct wire wire_over(const void *data, size_t size);
void wire_refuse(struct wire *in);
bool wire_more(const struct wire *in);
uint64_t wire_get(struct wire *in, uint64_t most);
/* A number whose meanings this build knows only up to `most`. `what` is static, as "an unknown codec". */
uint64_t wire_get_known(struct wire *in, uint64_t most, const char *what);
/* A number of items that each take a byte or more of what is left. */
size_t wire_get_count(struct wire *in, uint64_t most);
int64_t wire_get_signed(struct wire *in);
/* Both point into the input. */
const char *wire_get_string(struct wire *in);
struct wire wire_get_bytes(struct wire *in);
/* A valid form, even after a fault. */
void wire_get_form(struct wire *in, struct form *form);
/* For bytes that passed their checksum: S3CKPT_OK, or the fault as S3CKPT_TOO_NEW or S3CKPT_DAMAGED. */
s3ckpt_status wire_verdict(const struct wire *in, s3ckpt_error *error);

/* Whatever refers to a frame records this about its stored bytes. */
struct frame {
    uint64_t size;
    uint32_t crc32c;
};

void wire_put_frame(struct buffer *out, struct frame frame);
struct frame wire_get_frame(struct wire *in);

/* Appends `content`, compressed, to `out`. */
s3ckpt_status frame_pack(const struct buffer *content, struct buffer *out, struct frame *frame,
                         s3ckpt_error *error);
/* Checks frame.size bytes at `stored` and replaces `content` by what they hold. */
s3ckpt_status frame_unpack(const void *stored, struct frame frame, struct buffer *content,
                           s3ckpt_error *error);

#define fail_malformed(error) fail(error, S3CKPT_DAMAGED, "it is malformed, or past a limit of the format")

#endif
