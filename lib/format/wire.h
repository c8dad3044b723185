/* Catalogs and indexes are made of varints, strings, forms and zstd frames. This file codes them. */
#ifndef FORMAT_WIRE_H
#define FORMAT_WIRE_H

#include "base/buffer.h"
#include "format/box.h"

void wire_put(struct buffer *out, uint64_t number);
void wire_put_signed(struct buffer *out, int64_t number);
void wire_put_string(struct buffer *out, const char *text);
void wire_put_bytes(struct buffer *out, const void *data, size_t size);
void wire_put_form(struct buffer *out, const struct form *form);

/* A wire reads untrusted bytes. After a fault `bad` stays set, and every read gives zero or nothing. */
struct wire {
    const unsigned char *at, *end;
    bool bad;
    const char *unknown; /* If a newer format could explain the fault, this describes what was read. */
};

struct wire wire_over(const void *data, size_t size);
void wire_refuse(struct wire *in);
bool wire_more(const struct wire *in);
uint64_t wire_get(struct wire *in, uint64_t most);
/* Reads a code that this build knows only up to `most`. `what` is static text, like "an unknown codec". */
uint64_t wire_get_known(struct wire *in, uint64_t most, const char *what);
/* Reads a count of items that take at least a byte each, and refuses more than the input could hold. */
size_t wire_get_count(struct wire *in, uint64_t most);
int64_t wire_get_signed(struct wire *in);
/* The results of these two point into the input. */
const char *wire_get_string(struct wire *in);
struct wire wire_get_bytes(struct wire *in);
/* The form is valid even after a fault. */
void wire_get_form(struct wire *in, struct form *form);
/* Turns a fault in bytes that passed their checksum into S3CKPT_TOO_NEW or S3CKPT_DAMAGED. */
s3ckpt_status wire_verdict(const struct wire *in, s3ckpt_error *error);

/* A reference to a zstd frame holds the size and checksum of its stored bytes. */
struct frame {
    uint64_t size;
    uint32_t crc32c;
};

void wire_put_frame(struct buffer *out, struct frame frame);
struct frame wire_get_frame(struct wire *in);

/* Appends `content`, compressed, to `out`. */
s3ckpt_status frame_pack(const struct buffer *content, struct buffer *out, struct frame *frame,
                         s3ckpt_error *error);
/* Checks the frame at `stored`, and decompresses it into `content`, replacing what was there. */
s3ckpt_status frame_unpack(const void *stored, struct frame frame, struct buffer *content,
                           s3ckpt_error *error);

#define fail_malformed(error) fail(error, S3CKPT_DAMAGED, "it is malformed, or past a limit of the format")

#endif
