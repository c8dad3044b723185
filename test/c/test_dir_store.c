/* What only a directory can get wrong. mk/test.mk has the linker send three system calls through here. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/size.h"
#include "codec/crc32c.h"
#include "store/dir.h"
#include "store/upload.h"
#include "test/support/store_probe.h"

static struct {
    int countdown, number; /* the call that takes the countdown to 0 fails with this errno */
    bool short_writes, skip_syncs;
    struct buffer *trace;
} faults;

int __real_fsync(int file), __wrap_fsync(int file);
int __real_renameat(int from, const char *old, int to, const char *name),
    __wrap_renameat(int from, const char *old, int to, const char *name);
ssize_t __real_pwritev(int file, const struct iovec *spans, int count, off_t offset),
    __wrap_pwritev(int file, const struct iovec *spans, int count, off_t offset);

static bool strikes(void)
{
    if (!faults.countdown || --faults.countdown)
        return false;
    errno = faults.number;
    return true;
}

int __wrap_fsync(int file)
{
    if (faults.trace) {
        char link[32], path[PATH_MAX] = "";
        text_print(link, sizeof link, "/proc/self/fd/%d", file);
        assert_true(readlink(link, path, sizeof path - 1) > 0);
        const char *name = strrchr(path, '/') + 1;
        buffer_print(faults.trace, "%s ", *name == '.' ? "draft" : name);
    }
    return strikes() ? -1 : faults.skip_syncs ? 0 : __real_fsync(file);
}

int __wrap_renameat(int from, const char *old, int to, const char *name)
{
    if (faults.trace)
        buffer_print(faults.trace, "RENAME ");
    return strikes() ? -1 : __real_renameat(from, old, to, name);
}

ssize_t __wrap_pwritev(int file, const struct iovec *spans, int count, off_t offset)
{
    if (strikes())
        return -1;
    return faults.short_writes ? pwrite(file, spans->iov_base, MIN(spans->iov_len, 3), offset)
                               : __real_pwritev(file, spans, count, offset);
}

/* Tests run in the probe's folder, so the root is "root". */
static int set_up(void **state)
{
    memset(&faults, 0, sizeof faults);
    return probe_open_directory(state) || chdir(((struct probe *)*state)->folder);
}

static void write_file(const char *path)
{
    int file = creat(path, 0666);
    assert_true(file >= 0);
    close(file);
}

static void every_spelling_has_one_url(void **state)
{
    struct probe *probe = *state;
    assert_int_equal(symlink(".", "here"), 0);
    const char *const paths[] = {"root", "./root/", "here/root//", "root/x/..", "no/../here/here/root/."};
    for (int exists = 0; exists < 2; exists++) {
        for (size_t i = 0; i < COUNT_OF(paths); i++) {
            struct store *store;
            OK(dir_store_open(&store, paths[i], &probe->error));
            assert_string_equal(store->url, probe->store->url);
            store->ops->close(store);
        }
        assert_int_equal(access("root", F_OK) == 0, exists);
        OK(probe_put(probe, "key", ""));
    }
}

static void an_unusable_root_is_an_error_not_an_empty_one(void **state)
{
    struct probe *probe = *state;
    struct store *store;
    write_file("root");
    EXPECT(S3CKPT_IO_ERROR, STORE(list, "", true, NULL, NULL));
    EXPECT(S3CKPT_IO_ERROR, probe_load(probe, "key"));
    EXPECT(S3CKPT_IO_ERROR, probe_put(probe, "key", ""));
    assert_non_null(strstr(probe->error.message, "A file stands where a folder must be"));
    assert_int_equal(symlink("unmounted", "link"), 0);
    EXPECT(S3CKPT_IO_ERROR, dir_store_open(&store, "link/run", &probe->error));
    EXPECT(S3CKPT_INVALID, dir_store_open(&store, "", &probe->error));
}

static void keys_stay_inside_the_root(void **state)
{
    struct probe *probe = *state;
    char long_name[NAME_MAX + 2] = "";
    memset(long_name, 'x', NAME_MAX + 1);
    write_file("outside");
    OK(probe_put(probe, "a/b", ""));
    const char *const keys[] = {"../outside", "a/../../outside",
                                "/a/b",       "a//b",
                                "./a/b",      "a/",
                                "a/..",       "",
                                long_name,    "a/.s3ckpt-draft-0123456789abcdef-b"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        EXPECT(S3CKPT_INVALID, probe_put(probe, keys[i], "x"));
        EXPECT(S3CKPT_INVALID, probe_load(probe, keys[i]));
        EXPECT(S3CKPT_INVALID, probe_remove(probe, keys[i]));
        EXPECT(S3CKPT_INVALID, STORE(abort_upload, keys[i], "0123456789abcdef"));
    }
    EXPECT(S3CKPT_INVALID, STORE(list, "../", false, NULL, NULL));
    assert_string_equal(probe_list(probe, "..", PROBE_DEEP), "");
    assert_string_equal(probe_list(probe, "", PROBE_DEEP), "a/b|");
    assert_int_equal(access("outside", F_OK), 0);
}

static void links_are_read_but_never_written_through(void **state)
{
    struct probe *probe = *state;
    OK(probe_put(probe, "a/b", ""));
    assert_int_equal(mkdir("elsewhere", 0777), 0);
    write_file("elsewhere/file");
    assert_false(symlink("../elsewhere", "root/link") || symlink("..", "root/a/loop") ||
                 symlink("nowhere", "root/dangling") || mkfifo("root/pipe", 0666));
    assert_string_equal(probe_list(probe, "", PROBE_DEEP), "a/b|link/file|");
    OK(probe_load(probe, "link/file"));
    EXPECT(S3CKPT_NOT_FOUND, probe_load(probe, "pipe"));
    EXPECT(S3CKPT_IO_ERROR, probe_put(probe, "link/new", ""));
    EXPECT(S3CKPT_IO_ERROR, probe_remove(probe, "link/file"));
    assert_non_null(strstr(probe->error.message, "symbolic link"));
    assert_string_equal(probe_list(probe, "link/", PROBE_DEEP), "link/file|");
}

static void syncs_come_in_the_order_that_survives_a_power_cut(void **state)
{
    struct probe *probe = *state;
    struct buffer trace = {0};
    faults.trace = &trace;
    OK(probe_put(probe, "a/b/first", "x"));
    assert_ptr_equal(strstr(trace.data, "draft RENAME b a root s3ckpt-test-"), trace.data);
    buffer_truncate(&trace, 0);
    OK(probe_put(probe, "a/second", "x"));
    assert_string_equal(trace.data, "draft RENAME a root ");
    buffer_truncate(&trace, 0);
    OK(probe_remove(probe, "a/b/first"));
    OK(probe_remove(probe, "a/second"));
    assert_string_equal(trace.data, "a root ");
    assert_int_equal(rmdir("root"), 0);
    buffer_free(&trace);
}

static void a_full_disk_at_any_call_leaves_old_or_new(void **state)
{
    struct probe *probe = *state;
    int failures = 0;
    faults.short_writes = true;
    faults.number = ENOSPC;
    for (;; failures++) {
        OK(probe_put(probe, "a/key", "old"));
        faults.countdown = failures + 1;
        s3ckpt_status status = probe_put(probe, "a/key", "new text");
        if (faults.countdown) {
            OK(status);
            break;
        }
        EXPECT(S3CKPT_IO_ERROR, status);
        assert_int_equal(probe->error.system_error, ENOSPC);
        assert_non_null(
            strstr(probe->error.message, "root/a/key: No space left on device. The store is full"));
        assert_string_equal(probe_list(probe, "", PROBE_UPLOADS), "");
        OK(probe_load(probe, "a/key"));
        /* Three writes, the file's sync and the rename; then the syncs of two folders. */
        assert_string_equal(probe->text.data, failures < 5 ? "old" : "new text");
    }
    assert_int_equal(failures, 7);
}

static void a_failed_sync_is_not_forgotten(void **state)
{
    struct probe *probe = *state;
    struct store_upload *upload;
    OK(STORE(upload_begin, "a/b/key", 4, &upload));
    OK(probe_part(probe, upload, 1, "data", 4));
    faults.countdown = 1;
    faults.number = EIO;
    EXPECT(S3CKPT_IO_ERROR, probe->store->ops->upload_complete(upload, &probe->call));
    EXPECT(S3CKPT_IO_ERROR, probe->store->ops->upload_complete(upload, &probe->call));
    probe->store->ops->upload_end(upload);
    assert_int_equal(rmdir("root"), 0);
}

static void a_limit_on_file_size_is_an_error_not_a_signal(void **state)
{
    struct probe *probe = *state;
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){4, usual.rlim_max}), 0);
    s3ckpt_status fits = probe_put(probe, "four", "1234"), too_large = probe_put(probe, "five", "12345");
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);
    OK(fits);
    EXPECT(S3CKPT_IO_ERROR, too_large);
    assert_non_null(strstr(probe->error.message, "ulimit -f"));
}

static void a_dead_writer_leaves_only_an_open_upload(void **state)
{
    struct probe *probe = *state;
    pid_t child = fork();
    if (!child) {
        struct store_upload *upload;
        _exit(STORE(upload_begin, "a/key", 4, &upload) || probe_part(probe, upload, 1, "data", 4));
    }
    assert_int_equal(waitpid(child, NULL, 0), child);
    assert_string_equal(probe_list(probe, "", PROBE_DEEP), "");
    assert_string_equal(probe_list(probe, "", PROBE_UPLOADS), "a/key|");
}

static s3ckpt_status expect_whole(void *user, const struct store_item *item, s3ckpt_error *error)
{
    (void)user;
    return item->size == 5 ? S3CKPT_OK : fail(error, S3CKPT_DAMAGED, "%s is partly written", item->key);
}

static s3ckpt_status churn(struct probe *probe, const char *key)
{
    for (int i = 0; i < (testing_in_full() ? 5000 : 400); i++) {
        TRY(probe_put(probe, key, "whole"));
        TRY(STORE(list, "", false, expect_whole, NULL));
        TRY(probe_load(probe, key));
        TRY(probe_remove(probe, key));
    }
    return S3CKPT_OK;
}

static void writers_survive_others_removing_their_folders(void **state)
{
    struct probe *probe = *state;
    const char *const keys[] = {"a/b/c/0", "a/b/c/1", "a/b/d/2"};
    faults.skip_syncs = true; /* so that the races come thick and fast */
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (fork())
            continue;
        bool failed = churn(probe, keys[i]) != S3CKPT_OK;
        if (failed)
            fprintf(stderr, "%s\n", probe->error.message);
        _exit(failed);
    }
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        int status;
        assert_true(wait(&status) > 0);
        assert_int_equal(status, 0);
    }
    assert_int_equal(rmdir("root"), 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, probe_close)

static int begins;

static s3ckpt_status refuse_begin(struct store *store, const char *key, uint64_t part_size,
                                  struct store_upload **upload, const struct call *call)
{
    (void)store, (void)key, (void)part_size, (void)upload;
    begins++;
    return fail(call->error, S3CKPT_DENIED, "no multipart uploads");
}

static void an_upload_tries_to_begin_only_once(void **state)
{
    struct probe *probe = *state;
    const struct store_ops *real = probe->store->ops;
    struct store_ops refusing = *real;
    refusing.upload_begin = refuse_begin;
    probe->store->ops = &refusing;
    struct store_body body = {&(struct iovec){"x", 1}, 1, 1, crc32c(0, "x", 1), true};
    struct upload *two = upload_new(probe->store, "two", 1), *one = upload_new(probe->store, "one", 1);
    EXPECT(S3CKPT_DENIED, upload_send(two, 2, true, &body, &probe->call));
    probe->error = (s3ckpt_error){0};
    EXPECT(S3CKPT_DENIED, upload_send(two, 1, false, &body, &probe->call));
    assert_string_equal(probe->error.message, "no multipart uploads");
    OK(upload_send(one, 1, true, &body, &probe->call));
    OK(upload_complete(one, &probe->call));
    upload_end(one);
    upload_end(two);
    probe->store->ops = real;
    assert_int_equal(begins, 1);
    assert_string_equal(probe_list(probe, "", PROBE_DEEP), "one|");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(every_spelling_has_one_url),
        TEST(an_unusable_root_is_an_error_not_an_empty_one),
        TEST(keys_stay_inside_the_root),
        TEST(links_are_read_but_never_written_through),
        TEST(syncs_come_in_the_order_that_survives_a_power_cut),
        TEST(a_full_disk_at_any_call_leaves_old_or_new),
        TEST(a_failed_sync_is_not_forgotten),
        TEST(an_upload_tries_to_begin_only_once),
        TEST(a_limit_on_file_size_is_an_error_not_a_signal),
        TEST(a_dead_writer_leaves_only_an_open_upload),
        TEST(writers_survive_others_removing_their_folders),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
