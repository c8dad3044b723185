#include "test/support/testing.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/random.h"
#include "base/size.h"

void check_status(s3ckpt_status status, s3ckpt_status wanted, const s3ckpt_error *error, const char *file,
                  int line)
{
    if (status == wanted)
        return;
    print_error("wanted \"%s\", got \"%s\": %s\n", s3ckpt_status_name(wanted), s3ckpt_status_name(status),
                status != S3CKPT_OK && error ? error->message : "");
    _fail(file, line);
}

bool testing_in_full(void)
{
    const char *full = getenv("S3CKPT_TEST_FULL");
    return full && !strcmp(full, "1");
}

void fill_noise(void *data, size_t size, uint64_t seed)
{
    uint64_t start = hash_mix(seed + 1);
    for (size_t at = 0; at < size; at += sizeof start) {
        uint64_t word = hash_mix(start + at);
        memcpy((char *)data + at, &word, MIN(sizeof word, size - at));
    }
}

char *temp_folder_new(void)
{
    char pattern[PATH_MAX];
    const char *base = getenv("TMPDIR");
    assert_true(text_print(pattern, sizeof pattern, "%s/s3ckpt-test-XXXXXX", base && *base ? base : "/tmp"));
    assert_non_null(mkdtemp(pattern));
    char *path = realpath(pattern, NULL);
    assert_non_null(path);
    return path;
}

static int delete_entry(const char *path, const struct stat *about, int kind, struct FTW *place)
{
    (void)about, (void)kind, (void)place;
    return remove(path);
}

void temp_folder_free(char *path)
{
    assert_int_equal(nftw(path, delete_entry, 16, FTW_DEPTH | FTW_PHYS), 0);
    free(path);
}
