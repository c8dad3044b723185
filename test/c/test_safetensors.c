#include <stdlib.h>
#include <string.h>

#include "../support/testing.h"
#include "base/random.h"
#include "base/size.h"
#include "files/names.h"
#include "files/safetensors.h"

#define TENSOR(name, dtype, shape, begin, end)                                                               \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":[" shape "],\"data_offsets\":[" #begin "," #end "]}"
#define SAMPLE                                                                                               \
    "{\"__metadata__\":{\"format\":\"pt\"}," TENSOR("b", "F4", "2,4", 24, 28) "," TENSOR(                    \
        "a", "F32", "2,3", 0, 24) "," TENSOR("none", "I8", "0", 24, 24) "}  "

/* The header gets an allocation of its exact size, so that a sanitizer sees any read past it. */
static s3ckpt_status parse(struct safetensors *file, const char *json, size_t length, s3ckpt_error *error)
{
    unsigned char *header = malloc(SAFETENSORS_PREFIX + length);
    assert_non_null(header);
    for (size_t i = 0; i < SAFETENSORS_PREFIX; i++)
        header[i] = (unsigned char)((uint64_t)length >> 8 * i);
    memcpy(header + SAFETENSORS_PREFIX, json, length);
    s3ckpt_status status = safetensors_parse(file, header, SAFETENSORS_PREFIX + length, error);
    free(header);
    return status;
}

static void tensors_come_in_file_order(void **unused)
{
    struct safetensors file;
    (void)unused;
    assert_int_equal(parse(&file, SAMPLE, strlen(SAMPLE), NULL), S3CKPT_OK);
    assert_int_equal(file.count, 3);
    assert_int_equal(file.file_bytes, SAFETENSORS_PREFIX + strlen(SAMPLE) + 28);
    assert_string_equal(file.tensors[0].name, "a");
    assert_string_equal(file.tensors[1].name, "none");
    assert_int_equal(file.tensors[2].offset, file.header_bytes + 24);
    assert_int_equal(file.tensors[2].dtype, S3CKPT_F4_E2M1_X2);
    assert_int_equal(file.tensors[2].shape[1], 2);
    safetensors_free(&file);
}

static void malformed_headers_are_refused_with_their_cause(void **unused)
{
    static const char *const cases[][2] = {
        {"", "JSON"},
        {"[]", "JSON"},
        {"{\"a\":1}", "lacks"},
        {"{" TENSOR("a", "U8", "1", 0, 1) "," TENSOR("a", "U8", "1", 1, 2) "}", "duplicate"},
        {"{" TENSOR("a", "U8", "2", 0, 2) "," TENSOR("b", "U8", "2", 1, 3) "}", "overlaps"},
        {"{" TENSOR("a", "U8", "1", 1, 2) "}", "gap"},
        {"{" TENSOR("a", "U8", "1", 1, 0) "}", "bad data_offsets"},
        {"{" TENSOR("a", "U8", "1", -1, 0) "}", "bad data_offsets"},
        {"{" TENSOR("a", "U8", "-1", 0, 1) "}", "bad shape"},
        {"{" TENSOR("a", "U8", "1.0", 0, 1) "}", "bad shape"},
        {"{" TENSOR("a", "U8", "4294967296,4294967296", 0, 0) "}", "bad shape"},
        {"{" TENSOR("a", "F32", "1", 0, 2) "}", "do not fit"},
        {"{" TENSOR("a", "F4", "3", 0, 1) "}", "do not fit"},
    };
    (void)unused;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct safetensors file;
        s3ckpt_error error;
        assert_int_equal(parse(&file, cases[i][0], strlen(cases[i][0]), &error), S3CKPT_DAMAGED);
        assert_non_null(strstr(error.message, cases[i][1]));
        safetensors_free(&file);
    }
}

static void a_mutated_header_is_refused_or_consistent(void **unused)
{
    static const char letters[] = "0123456789-,:[]{}\"\\ Ue.";
    size_t accepted = 0;
    (void)unused;
    for (uint64_t seed = 0; seed < 20000; seed++) {
        char json[] = SAMPLE;
        for (uint64_t i = 0, bits = seed; i <= seed % 2; i++) {
            bits = hash_mix(bits + 1);
            json[bits % (sizeof json - 1)] = letters[(bits >> 32) % sizeof letters];
        }
        struct safetensors file;
        s3ckpt_status status = parse(&file, json, sizeof json - 1, NULL);
        assert_true(status == S3CKPT_OK || status == S3CKPT_DAMAGED);
        uint64_t end = file.header_bytes;
        for (size_t i = 0; status == S3CKPT_OK && i < file.count; i++) {
            const struct safetensor *tensor = &file.tensors[i];
            uint64_t bytes = s3ckpt_dtype_size(tensor->dtype);
            for (int j = 0; j < tensor->ndim; j++)
                bytes *= (uint64_t)tensor->shape[j];
            assert_true(!tensor->dtype || bytes == tensor->bytes);
            assert_int_equal(tensor->offset, end);
            end += tensor->bytes;
        }
        accepted += status == S3CKPT_OK;
        safetensors_free(&file);
    }
    assert_true(accepted > 100);
}

static void a_written_header_is_aligned_and_reads_back(void **unused)
{
    const struct safetensor tensors[] = {
        {.name = "a\"b", .dtype = S3CKPT_BF16, .ndim = 1, .shape = {3}, .bytes = 6},
        {.name = "c", .dtype = S3CKPT_F4_E2M1_X2, .ndim = 1, .shape = {5}, .bytes = 5}};
    struct buffer header = {0};
    struct safetensors file;
    (void)unused;
    assert_int_equal(safetensors_write(&header, tensors, COUNT_OF(tensors), NULL, NULL), S3CKPT_OK);
    assert_int_equal(header.size % 8, 0);
    assert_int_equal(safetensors_parse(&file, header.data, header.size, NULL), S3CKPT_OK);
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        assert_string_equal(file.tensors[i].name, tensors[i].name);
        assert_int_equal(file.tensors[i].dtype, tensors[i].dtype);
        assert_int_equal(file.tensors[i].shape[0], tensors[i].shape[0]);
    }
    safetensors_free(&file);
    buffer_free(&header);
}

static void any_name_survives_being_an_entry(void **unused)
{
    static const char *const parts[] = {"", "/", "%", "#", ".", "%2F", "2E", ".s3ckpt", "a"};
    size_t count = COUNT_OF(parts);
    struct buffer name = {0}, plain = {0};
    (void)unused;
    for (size_t i = 0; i < count * count * count * count; i++) {
        char outside[64];
        text_print(outside, sizeof outside, "%s%s%s%s", parts[i % count], parts[i / count % count],
                   parts[i / count / count % count], parts[i / count / count / count]);
        const char *entry = name_of_entry(&name, "", outside);
        assert_null(name_after(entry, S3CKPT_BOOKKEEPING));
        assert_null(strstr(entry, "//"));
        buffer_truncate(&plain, 0);
        name_append_plain(&plain, entry);
        assert_string_equal(buffer_text(&plain), outside);
    }
    buffer_free(&name);
    buffer_free(&plain);
}

static void only_paths_below_a_folder_are_safe(void **unused)
{
    static const char *const safe[] = {"a", "a/b", "...", "..a/.b", "a\\..\\b"};
    static const char *const unsafe[] = {"", ".", "..", "/a", "a/", "a//b", "a/./b", "a/..", "../a"};
    (void)unused;
    for (size_t i = 0; i < COUNT_OF(safe); i++)
        assert_true(name_is_safe_path(safe[i]));
    for (size_t i = 0; i < COUNT_OF(unsafe); i++)
        assert_false(name_is_safe_path(unsafe[i]));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tensors_come_in_file_order),
        cmocka_unit_test(malformed_headers_are_refused_with_their_cause),
        cmocka_unit_test(a_mutated_header_is_refused_or_consistent),
        cmocka_unit_test(a_written_header_is_aligned_and_reads_back),
        cmocka_unit_test(any_name_survives_being_an_entry),
        cmocka_unit_test(only_paths_below_a_folder_are_safe),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
