#include "fuzz.h"

#include <limits.h>
#include <stdio.h>

int LLVMFuzzerInitialize(int *count, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const char *seed_folder;

void fuzz_violated(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
    abort();
}

void fuzz_seed(const void *data, size_t size)
{
    static int count;
    char path[PATH_MAX];
    REQUIRE(text_print(path, sizeof path, "%s/seed-%03d", seed_folder, count++));
    FILE *file = fopen(path, "we");
    REQUIRE(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
}

void fuzz_seed_text(const char *text)
{
    fuzz_seed(text, strlen(text));
}

struct frame fuzz_pack(const void *content, size_t size, struct buffer *stored)
{
    struct buffer copy = {0};
    struct frame frame;
    buffer_append(&copy, content, size);
    REQUIRE(frame_pack(&copy, stored, &frame, NULL) == S3CKPT_OK);
    buffer_free(&copy);
    return frame;
}

void fuzz_seed_frame(const void *stored, struct frame frame)
{
    struct buffer content = {0};
    REQUIRE(frame_unpack(stored, frame, &content, NULL) == S3CKPT_OK);
    fuzz_seed(content.data, content.size);
    buffer_free(&content);
}

int LLVMFuzzerInitialize(int *count, char ***arguments) // NOLINT(readability-non-const-parameter)
{
    (void)count, (void)arguments;
    seed_folder = getenv("S3CKPT_FUZZ_SEEDS");
    if (seed_folder)
        fuzz_seeds();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup((const char *)data, size);
    REQUIRE(text);
    fuzz_one((const char *)data, size, text);
    free(text);
    return 0;
}
