#include "format/wire.h"

#include <string.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "codec/crc32c.h"
#include "format/limits.h"

void wire_put(struct buffer *out, uint64_t number)
{
    unsigned char bytes[10];
    size_t size = 0;
    for (; number >= 0x80; number >>= 7)
        bytes[size++] = (unsigned char)(number | 0x80);
    bytes[size++] = (unsigned char)number;
    buffer_append(out, bytes, size);
}

void wire_put_signed(struct buffer *out, int64_t number)
{
    wire_put(out, ((uint64_t)number << 1) ^ (number < 0 ? UINT64_MAX : 0));
}

void wire_put_string(struct buffer *out, const char *text)
{
    buffer_append(out, text, strlen(text) + 1);
}

void wire_put_bytes(struct buffer *out, const void *data, size_t size)
{
    wire_put(out, size);
    buffer_append(out, data, size);
}

void wire_put_form(struct buffer *out, const struct form *form)
{
    wire_put(out, form->kind);
    wire_put(out, form->dtype);
    wire_put(out, (uint64_t)form->ndim);
    for (int d = 0; d < form->ndim; d++)
        wire_put(out, (uint64_t)form->shape[d]);
}

void wire_put_frame(struct buffer *out, struct frame frame)
{
    wire_put(out, frame.size);
    wire_put(out, frame.crc32c);
}

struct wire wire_over(const void *data, size_t size)
{
    const unsigned char *bytes = data ? data : "";
    return (struct wire){.at = bytes, .end = bytes + size};
}

void wire_refuse(struct wire *in)
{
    in->at = in->end;
    in->bad = true;
}

bool wire_more(const struct wire *in)
{
    return in->at < in->end;
}

uint64_t wire_get(struct wire *in, uint64_t most)
{
    uint64_t number = 0;
    for (unsigned shift = 0; shift < 64 && in->at < in->end; shift += 7) {
        unsigned char byte = *in->at++;
        number |= (uint64_t)(byte & 0x7f) << shift;
        if (byte & 0x80)
            continue;
        if (number > most || (shift == 63 && byte > 1))
            break;
        return number;
    }
    wire_refuse(in);
    return 0;
}

static void refuse_unknown(struct wire *in, const char *what)
{
    if (!in->bad)
        in->unknown = what;
    wire_refuse(in);
}

uint64_t wire_get_known(struct wire *in, uint64_t most, const char *what)
{
    uint64_t number = wire_get(in, UINT64_MAX);
    if (number <= most)
        return number;
    refuse_unknown(in, what);
    return 0;
}

size_t wire_get_count(struct wire *in, uint64_t most)
{
    uint64_t count = wire_get(in, most);
    if (count <= (uint64_t)(in->end - in->at))
        return count;
    wire_refuse(in);
    return 0;
}

int64_t wire_get_signed(struct wire *in)
{
    uint64_t folded = wire_get(in, UINT64_MAX);
    return (int64_t)((folded >> 1) ^ (folded & 1 ? UINT64_MAX : 0));
}

const char *wire_get_string(struct wire *in)
{
    const unsigned char *text = in->at;
    const unsigned char *nul = memchr(text, 0, MIN((size_t)(in->end - text), LIMIT_ENTRY_NAME + 1));
    if (!nul) {
        wire_refuse(in);
        return "";
    }
    in->at = nul + 1;
    return (const char *)text;
}

struct wire wire_get_bytes(struct wire *in)
{
    size_t size = wire_get_count(in, UINT64_MAX);
    struct wire part = {.at = in->at, .end = in->at + size, .bad = in->bad};
    in->at += size;
    return part;
}

void wire_get_form(struct wire *in, struct form *form)
{
    *form = (struct form){0};
    form->kind = (s3ckpt_kind)wire_get_known(in, S3CKPT_KIND_TENSOR, "an unknown kind of entry");
    form->dtype = (s3ckpt_dtype)wire_get_known(in, UINT16_MAX, "an unknown dtype");
    if (!s3ckpt_dtype_name(form->dtype))
        refuse_unknown(in, "an unknown dtype");
    form->ndim = (int)wire_get_known(in, S3CKPT_MAX_DIMS, "dimensions past a limit of this build");
    for (int d = 0; d < form->ndim; d++)
        form->shape[d] = (int64_t)wire_get(in, INT64_MAX);
    if (!form_valid(form)) {
        wire_refuse(in);
        *form = (struct form){.dtype = S3CKPT_U8, .ndim = 1};
    }
}

s3ckpt_status wire_verdict(const struct wire *in, s3ckpt_error *error)
{
    if (in->unknown)
        return fail(error, S3CKPT_TOO_NEW, "it has %s; upgrade s3ckpt", in->unknown);
    return in->bad ? fail_malformed(error) : S3CKPT_OK;
}

struct frame wire_get_frame(struct wire *in)
{
    struct frame frame = {.size = wire_get(in, LIMIT_FRAME)};
    frame.crc32c = (uint32_t)wire_get(in, UINT32_MAX);
    if (!frame.size)
        wire_refuse(in);
    return frame;
}

s3ckpt_status frame_pack(const struct buffer *content, struct buffer *out, struct frame *frame,
                         s3ckpt_error *error)
{
    size_t start = out->size, room = ZSTD_compressBound(content->size);
    if (room > LIMIT_FRAME)
        return fail(error, S3CKPT_INVALID, "the metadata takes over 512 MiB; save fewer entries or boxes");
    void *stored = content->failed ? NULL : buffer_extend(out, room);
    if (!stored)
        return fail_memory(error);
    size_t size = ZSTD_compress(stored, room, buffer_text(content), content->size, 1);
    if (ZSTD_isError(size))
        return fail_memory(error);
    buffer_truncate(out, start + size);
    *frame = (struct frame){size, crc32c(0, stored, size)};
    return S3CKPT_OK;
}

s3ckpt_status frame_unpack(const void *stored, struct frame frame, struct buffer *content,
                           s3ckpt_error *error)
{
    if (crc32c(0, stored, frame.size) != frame.crc32c)
        return fail(error, S3CKPT_DAMAGED, "its checksum does not match");
    unsigned long long size = ZSTD_getFrameContentSize(stored, frame.size);
    if (size > LIMIT_FRAME)
        return fail_malformed(error);
    buffer_truncate(content, 0);
    void *room = buffer_extend(content, size);
    if (!room)
        return fail_memory(error);
    size_t result = ZSTD_decompress(room, size, stored, frame.size);
    if (ZSTD_getErrorCode(result) == ZSTD_error_memory_allocation)
        return fail_memory(error);
    return result == size ? S3CKPT_OK : fail_malformed(error);
}
