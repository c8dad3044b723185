#include "files/safetensors.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"

#define METADATA_KEY "__metadata__"

static const struct type {
    const char *name;
    s3ckpt_dtype dtype;
    unsigned bits;
} types[] = {
    {"BOOL", S3CKPT_BOOL, 8},
    {"U8", S3CKPT_U8, 8},
    {"I8", S3CKPT_I8, 8},
    {"U16", S3CKPT_U16, 16},
    {"I16", S3CKPT_I16, 16},
    {"U32", S3CKPT_U32, 32},
    {"I32", S3CKPT_I32, 32},
    {"U64", S3CKPT_U64, 64},
    {"I64", S3CKPT_I64, 64},
    {"F16", S3CKPT_F16, 16},
    {"BF16", S3CKPT_BF16, 16},
    {"F32", S3CKPT_F32, 32},
    {"F64", S3CKPT_F64, 64},
    {"C64", S3CKPT_C64, 64},
    {"F8_E4M3", S3CKPT_F8_E4M3, 8},
    {"F8_E4M3FNUZ", S3CKPT_F8_E4M3_FNUZ, 8},
    {"F8_E5M2", S3CKPT_F8_E5M2, 8},
    {"F8_E5M2FNUZ", S3CKPT_F8_E5M2_FNUZ, 8},
    {"F8_E8M0", S3CKPT_F8_E8M0, 8},
    {"F4", S3CKPT_F4_E2M1_X2, 4},
    {"F6_E2M3", 0, 6},
    {"F6_E3M2", 0, 6},
};

static const struct type *find_type(const char *name, s3ckpt_dtype dtype)
{
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (name ? strcmp(types[i].name, name) == 0 : types[i].dtype == dtype)
            return &types[i];
    return NULL;
}

s3ckpt_status safetensors_measure(const void *prefix, uint64_t file_bytes, uint64_t *header_bytes,
                                  s3ckpt_error *error)
{
    uint64_t length;
    if (file_bytes < SAFETENSORS_PREFIX)
        return fail(error, S3CKPT_DAMAGED, "it is truncated: it has only %" PRIu64 " bytes", file_bytes);
    if (memcmp(prefix, "version ", SAFETENSORS_PREFIX) == 0)
        return fail(error, S3CKPT_DAMAGED, "it is a Git LFS pointer, which `git lfs pull` replaces");
    memcpy(&length, prefix, sizeof length);
    length = le64toh(length);
    if (length > SAFETENSORS_MAX_HEADER)
        return fail(error, S3CKPT_DAMAGED, "it does not start with the length of a header");
    if (length > file_bytes - SAFETENSORS_PREFIX)
        return fail(error, S3CKPT_DAMAGED,
                    "it is truncated: it has %" PRIu64 " bytes, and its header alone needs %" PRIu64,
                    file_bytes, length + SAFETENSORS_PREFIX);
    *header_bytes = length + SAFETENSORS_PREFIX;
    return S3CKPT_OK;
}

static bool read_count(const json_t *json, int64_t *count)
{
    *count = json_integer_value(json);
    return json_is_integer(json) && *count >= 0;
}

/* Returns what is wrong with the tensor, or NULL. */
static const char *parse_tensor(struct safetensor *tensor, const json_t *json)
{
    const char *type_name = json_string_value(json_object_get(json, "dtype"));
    const json_t *shape = json_object_get(json, "shape"), *range = json_object_get(json, "data_offsets");
    int64_t begin, end;
    if (!type_name || !json_is_array(shape))
        return "lacks a dtype or a shape";
    if (json_array_size(range) != 2 || !read_count(json_array_get(range, 0), &begin) ||
        !read_count(json_array_get(range, 1), &end) || end < begin)
        return "has bad data_offsets";
    tensor->offset = (uint64_t)begin;
    tensor->bytes = (uint64_t)(end - begin);

    const struct type *type = find_type(type_name, 0);
    size_t ndim = json_array_size(shape);
    uint64_t bits = type ? type->bits : 0;
    for (size_t i = 0; i < ndim; i++) {
        int64_t extent;
        if (!read_count(json_array_get(shape, i), &extent) || !checked_mul(bits, extent, &bits))
            return "has a bad shape";
        if (i < S3CKPT_MAX_DIMS)
            tensor->shape[i] = extent;
    }
    if (type && (bits % 8 != 0 || bits / 8 != tensor->bytes))
        return "has data_offsets that do not fit its shape and dtype";
    if (!type || ndim > S3CKPT_MAX_DIMS)
        return NULL;
    /* The file counts 4-bit values, where an entry counts the bytes that pack them. */
    if (type->dtype == S3CKPT_F4_E2M1_X2) {
        if (ndim == 0 || tensor->shape[ndim - 1] % 2 != 0)
            return NULL;
        tensor->shape[ndim - 1] /= 2;
    }
    tensor->dtype = type->dtype;
    tensor->ndim = (int)ndim;
    return NULL;
}

static int compare_places(const void *left, const void *right)
{
    const struct safetensor *a = left, *b = right;
    return a->offset != b->offset ? COMPARE(a->offset, b->offset) : COMPARE(a->bytes, b->bytes);
}

static s3ckpt_status place_tensors(struct safetensors *file, s3ckpt_error *error)
{
    sort_items(file->tensors, file->count, sizeof *file->tensors, compare_places);
    file->file_bytes = file->header_bytes;
    for (size_t i = 0; i < file->count; i++) {
        struct safetensor *tensor = &file->tensors[i];
        tensor->offset += file->header_bytes;
        if (tensor->offset != file->file_bytes)
            return fail(error, S3CKPT_DAMAGED, "tensor %s %s", tensor->name,
                        tensor->offset < file->file_bytes ? "overlaps another" : "follows a gap");
        file->file_bytes += tensor->bytes;
    }
    return S3CKPT_OK;
}

s3ckpt_status safetensors_parse(struct safetensors *file, const void *header, size_t size,
                                s3ckpt_error *error)
{
    *file = (struct safetensors){0};
    TRY(safetensors_measure(header, size, &file->header_bytes, error));
    if (file->header_bytes != size)
        return fail(error, S3CKPT_DAMAGED, "its header is longer than it says");

    json_error_t problem;
    errno = 0; /* Jansson reports some failed allocations as bad syntax. */
    file->json = json_loadb((const char *)header + SAFETENSORS_PREFIX, size - SAFETENSORS_PREFIX,
                            JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &problem);
    if (!file->json && errno == ENOMEM)
        return fail_memory(error);
    if (!json_is_object(file->json))
        return fail(error, S3CKPT_DAMAGED, "its header is not a JSON object%s%s", file->json ? "" : ": ",
                    file->json ? "" : problem.text);
    file->tensors = allocate(json_object_size(file->json), sizeof *file->tensors);
    if (!file->tensors)
        return fail_memory(error);

    const char *name;
    json_t *json;
    json_object_foreach(file->json, name, json)
    {
        if (strcmp(name, METADATA_KEY) == 0)
            continue;
        struct safetensor *tensor = &file->tensors[file->count++];
        tensor->name = name;
        const char *wrong = parse_tensor(tensor, json);
        if (wrong)
            return fail(error, S3CKPT_DAMAGED, "tensor %s %s", name, wrong);
    }
    return place_tensors(file, error);
}

void safetensors_free(struct safetensors *file)
{
    json_decref(file->json);
    free(file->tensors);
    *file = (struct safetensors){0};
}

bool safetensors_needs_pairs(s3ckpt_dtype dtype)
{
    return dtype == S3CKPT_C32 || dtype == S3CKPT_C128;
}

static json_t *describe(const struct safetensor *tensor, uint64_t offset)
{
    bool pairs = safetensors_needs_pairs(tensor->dtype), packed = tensor->dtype == S3CKPT_F4_E2M1_X2;
    s3ckpt_dtype part = tensor->dtype == S3CKPT_C32 ? S3CKPT_F16 : S3CKPT_F64;
    const struct type *type = find_type(NULL, pairs ? part : tensor->dtype);
    json_t *shape = json_array();
    int failed = 0;
    for (int i = 0; i < tensor->ndim; i++) {
        uint64_t extent = (uint64_t)tensor->shape[i] << (packed && i == tensor->ndim - 1);
        failed |= json_array_append_new(shape, json_integer((json_int_t)extent));
    }
    if (pairs || (packed && tensor->ndim == 0))
        failed |= json_array_append_new(shape, json_integer(2));
    if (failed || !type) {
        json_decref(shape);
        return NULL;
    }
    return json_pack("{ss so s[II]}", "dtype", type->name, "shape", shape, "data_offsets", (json_int_t)offset,
                     (json_int_t)offset + (json_int_t)tensor->bytes);
}

static s3ckpt_status describe_all(json_t *json, const struct safetensor *tensors, size_t count,
                                  s3ckpt_error *error)
{
    uint64_t offset = 0;
    for (size_t i = 0; i < count; i++) {
        const char *name = tensors[i].name;
        if (strcmp(name, METADATA_KEY) == 0 ||
            json_object_set_new(json, name, describe(&tensors[i], offset)) != 0)
            return fail(error, S3CKPT_INVALID, "a safetensors file cannot hold a tensor named %s; exclude it",
                        name);
        offset += tensors[i].bytes;
    }
    return S3CKPT_OK;
}

static s3ckpt_status frame(struct buffer *header, const json_t *json, s3ckpt_error *error)
{
    size_t length = json_dumpb(json, NULL, 0, JSON_COMPACT);
    size_t padded = (length + 7) / 8 * 8;
    if (padded > SAFETENSORS_MAX_HEADER)
        return fail(error, S3CKPT_INVALID, "too many tensors for one safetensors file; set a shard size");
    uint64_t prefix = htole64(padded);
    buffer_append(header, &prefix, sizeof prefix);
    char *text = buffer_extend(header, padded);
    if (!text || length == 0 || json_dumpb(json, text, length, JSON_COMPACT) != length)
        return fail_memory(error);
    memset(text + length, ' ', padded - length);
    return S3CKPT_OK;
}

s3ckpt_status safetensors_write(struct buffer *header, const struct safetensor *tensors, size_t count,
                                json_t *metadata, s3ckpt_error *error)
{
    json_auto_t *json = json_is_object(metadata) ? json_pack("{sO}", METADATA_KEY, metadata)
                                                 : json_pack("{s{ss}}", METADATA_KEY, "format", "pt");
    TRY(json ? describe_all(json, tensors, count, error) : fail_memory(error));
    return frame(header, json, error);
}
