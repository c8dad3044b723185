/* The JSON of a safetensors header, whose length is added here; also a whole header, and a file's name. */
#include <endian.h>

#include "files/names.h"
#include "files/safetensors.h"
#include "fuzz.h"

void fuzz_seeds(void)
{
    const struct safetensor tensors[] = {{"a.weight", S3CKPT_BF16, 2, {2, 3}, .bytes = 12},
                                         {"#b/%", S3CKPT_F4_E2M1_X2, 1, {4}, .bytes = 4},
                                         {"empty", S3CKPT_F32, 8, {1, 0, 1, 1, 1, 1, 1, 1}, .bytes = 0},
                                         {"scalar", S3CKPT_C128, 0, .bytes = 16}};
    for (size_t count = 0; count <= COUNT_OF(tensors); count++) {
        struct buffer header = {0};
        REQUIRE(safetensors_write(&header, tensors, count, NULL, NULL) == S3CKPT_OK);
        fuzz_seed(header.data, header.size);
        fuzz_seed(header.data + SAFETENSORS_PREFIX, header.size - SAFETENSORS_PREFIX);
        buffer_free(&header);
    }
    fuzz_seed_text("{\"x\":{\"dtype\":\"F6_E2M3\",\"shape\":[4],\"data_offsets\":[0,3]},"
                   "\"y\":{\"dtype\":\"U8\",\"shape\":[0,4611686018427387904],\"data_offsets\":[3,3]},"
                   "\"z\":{\"dtype\":\"NEW\",\"shape\":[],\"data_offsets\":[3,9223372036854775807]}}");
    fuzz_seed_text(".s3ckpt/../#1//a%2Fb");
}

static void check_tensors(const struct safetensors *file)
{
    uint64_t end = file->header_bytes;
    for (size_t i = 0; i < file->count; i++) {
        const struct safetensor *tensor = &file->tensors[i];
        REQUIRE(tensor->offset == end && checked_add(end, tensor->bytes, &end));
        uint64_t bytes = s3ckpt_dtype_size(tensor->dtype);
        for (int d = 0; d < tensor->ndim; d++)
            REQUIRE(tensor->shape[d] >= 0 && checked_mul(bytes, tensor->shape[d], &bytes));
        REQUIRE(!tensor->dtype || bytes == tensor->bytes);
    }
    REQUIRE(end == file->file_bytes);
}

static void parse(const char *header, size_t size)
{
    s3ckpt_error error;
    struct safetensors file;
    s3ckpt_status status = safetensors_parse(&file, header, size, &error);
    REQUIRE(status == S3CKPT_OK || status == S3CKPT_DAMAGED);
    if (status == S3CKPT_OK)
        check_tensors(&file);
    safetensors_free(&file);
}

static void check_name(const char *outside)
{
    struct buffer entry = {0}, plain = {0};
    name_append_plain(&plain, name_of_entry(&entry, "", outside));
    REQUIRE(!strcmp(buffer_text(&plain), outside) && !name_after(buffer_text(&entry), S3CKPT_BOOKKEEPING));
    if (name_is_safe_path(outside))
        REQUIRE(*outside != '/' && !name_after(outside, "../") && !strstr(outside, "/../") &&
                !text_ends(outside, "/.."));
    name_append_plain(&plain, outside);
    buffer_free(&entry);
    buffer_free(&plain);
}

void fuzz_one(const char *data, size_t size, const char *text)
{
    struct buffer header = {0};
    buffer_append(&header, &(uint64_t){htole64(size)}, SAFETENSORS_PREFIX);
    buffer_append(&header, data, size);
    parse(header.data, header.size);
    buffer_free(&header);
    parse(data, size);
    check_name(text);
}
