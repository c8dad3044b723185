/* The contract of store/store.h, held against the directory store and against S3 alike. */
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "codec/crc32c.h"
#include "test/support/store_probe.h"

#define PART ((size_t)STORE_MIN_PART)
#define THREE_PARTS (2 * PART + 12345)

static uint8_t noise[THREE_PARTS];

static struct probe *probe_of(void **state)
{
    struct probe *probe = *state;
    if (!probe->store)
        skip();
    return probe;
}

static bool server_is(const struct probe *probe, const char *kind)
{
    const char *actual = getenv("S3CKPT_TEST_S3_KIND");
    return !probe->folder && actual && !strcmp(actual, kind);
}

static s3ckpt_status keep_bytes(void *user, const void *data, size_t size, s3ckpt_error *error)
{
    (void)error;
    buffer_append(user, data, size);
    return S3CKPT_OK;
}

static s3ckpt_status get(struct probe *probe, const char *key, uint64_t offset, uint64_t size)
{
    buffer_truncate(&probe->text, 0);
    return STORE(get, key, offset, size, keep_bytes, &probe->text);
}

static void assert_holds(const struct probe *probe, const void *data, size_t size)
{
    assert_int_equal(probe->text.size, size);
    assert_int_equal(memcmp(buffer_text(&probe->text), data, size), 0);
}

static void a_put_replaces_and_a_load_returns_it(void **state)
{
    struct probe *probe = probe_of(state);
    const char *const contents[] = {"the first", "2nd", ""};
    for (size_t i = 0; i < COUNT_OF(contents); i++) {
        OK(probe_put(probe, "a/b/c", contents[i]));
        OK(probe_load(probe, "a/b/c"));
        assert_holds(probe, contents[i], strlen(contents[i]));
    }
}

static void spans_are_stored_end_to_end(void **state)
{
    struct probe *probe = probe_of(state);
    static struct iovec spans[3000];
    struct store_body body = {spans, COUNT_OF(spans), .bulk = true};
    for (size_t i = 0; i < COUNT_OF(spans); i++) {
        spans[i] = (struct iovec){noise + body.size, i == 1500 ? 2 * MIB + 1 : i % 7};
        body.size += spans[i].iov_len;
    }
    body.crc32c = crc32c(0, noise, body.size);
    OK(STORE(put, "spans", &body));
    OK(probe_load(probe, "spans"));
    assert_holds(probe, noise, body.size);
}

static void a_wrong_checksum_stores_nothing(void **state)
{
    struct probe *probe = probe_of(state);
    if (server_is(probe, "moto") || server_is(probe, "seaweedfs") || server_is(probe, "ceph"))
        skip(); /* they do not check */
    struct store_body body = {&(struct iovec){noise, 100}, 1, 100, crc32c(0, noise, 100) ^ 1, true};
    assert_int_not_equal(STORE(put, "wrong", &body), S3CKPT_OK);
    EXPECT(S3CKPT_NOT_FOUND, probe_load(probe, "wrong"));
}

static void ranges_are_exact(void **state)
{
    struct probe *probe = probe_of(state);
    const size_t size = MIB + 3, ranges[][2] = {{0, 1}, {size - 1, 1}, {0, size}, {777, 600000}};
    OK(store_put_bytes(probe->store, "data", noise, size, &probe->call));
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        OK(get(probe, "data", ranges[i][0], ranges[i][1]));
        assert_holds(probe, noise + ranges[i][0], ranges[i][1]);
    }
}

static void a_wrong_size_is_damage(void **state)
{
    struct probe *probe = probe_of(state);
    OK(probe_put(probe, "ten", "0123456789"));
    OK(probe_put(probe, "empty", ""));
    EXPECT(S3CKPT_DAMAGED, get(probe, "ten", 0, 11));
    EXPECT(S3CKPT_DAMAGED, get(probe, "ten", 9, 2));
    EXPECT(S3CKPT_DAMAGED, get(probe, "ten", 10, 1));
    EXPECT(S3CKPT_DAMAGED, get(probe, "ten", 1000 * GIB, 1));
    EXPECT(S3CKPT_DAMAGED, get(probe, "empty", 0, 1));
    EXPECT(S3CKPT_DAMAGED, STORE(load, "ten", 9, &probe->text));
    OK(STORE(load, "ten", 10, &probe->text));
}

static void only_objects_are_found(void **state)
{
    struct probe *probe = probe_of(state);
    EXPECT(S3CKPT_NOT_FOUND, probe_load(probe, "before/the/root/exists"));
    assert_string_equal(probe_list(probe, "", PROBE_DEEP), "");
    assert_string_equal(probe_list(probe, "", PROBE_UPLOADS), "");
    OK(probe_put(probe, "folder/file", "x"));
    const char *const absent[] = {"other", "folder", "folder/fil", "folder/file/below"};
    for (size_t i = 0; i < COUNT_OF(absent); i++) {
        EXPECT(S3CKPT_NOT_FOUND, probe_load(probe, absent[i]));
        EXPECT(S3CKPT_NOT_FOUND, get(probe, absent[i], 0, 1));
        assert_non_null(strstr(probe->error.message, absent[i]));
    }
}

static void listings_match_by_prefix(void **state)
{
    struct probe *probe = probe_of(state);
    const char *const keys[] = {"1steps/m", "1steps/s/data/0", "1steps-old/m", "10steps/m",
                                "top",      ".notes/n"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        OK(probe_put(probe, keys[i], "x"));
    const char *const cases[][3] = {
        {"", ".notes/n|10steps/m|1steps-old/m|1steps/m|1steps/s/data/0|top|",
         ".notes/|10steps/|1steps-old/|1steps/|top|"},
        {"1steps", "1steps-old/m|1steps/m|1steps/s/data/0|", "1steps-old/|1steps/|"},
        {"1steps/", "1steps/m|1steps/s/data/0|", "1steps/m|1steps/s/|"},
        {"1steps/s/d", "1steps/s/data/0|", "1steps/s/data/|"},
        {"top", "top|", "top|"},
        {"top/", "", ""},
        {"2steps/", "", ""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_string_equal(probe_list(probe, cases[i][0], PROBE_DEEP), cases[i][1]);
        assert_string_equal(probe_list(probe, cases[i][0], PROBE_SHALLOW), cases[i][2]);
    }
}

static void odd_keys_survive(void **state)
{
    struct probe *probe = probe_of(state);
    const char *const keys[] = {"a b/c d",       "p+q/%20%", "<&>/\"'", "größe/日本語",
                                "q?x=1#f/;,:@=", "..a/b..",  "%s/~*"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        char listed[64];
        text_print(listed, sizeof listed, "%s|", keys[i]);
        OK(probe_put(probe, keys[i], keys[i]));
        OK(probe_load(probe, keys[i]));
        assert_string_equal(probe->text.data, keys[i]);
        assert_string_equal(probe_list(probe, keys[i], PROBE_DEEP), listed);
    }
    OK(STORE(remove, keys, COUNT_OF(keys)));
    assert_string_equal(probe_list(probe, "", PROBE_DEEP), "");
}

struct seen {
    size_t count;
    struct store_item item;
    char id[1024];
};

static s3ckpt_status remember(void *user, const struct store_item *item, s3ckpt_error *error)
{
    (void)error;
    struct seen *seen = user;
    seen->count++;
    seen->item = *item;
    text_print(seen->id, sizeof seen->id, "%s", item->upload_id ? item->upload_id : "");
    return S3CKPT_OK;
}

static void items_have_size_and_time(void **state)
{
    struct probe *probe = probe_of(state);
    struct seen seen = {0};
    int64_t before = probe->store->ops->now_ms(probe->store);
    OK(probe_put(probe, "five", "12345"));
    OK(STORE(list, "", false, remember, &seen));
    assert_int_equal(seen.count, 1);
    assert_int_equal(seen.item.size, 5);
    assert_in_range(seen.item.modified_ms, before - 3000, probe->store->ops->now_ms(probe->store) + 3000);
    assert_false(probe->store->ops->keeps_versions(probe->store, &probe->call));
}

static s3ckpt_status refuse_bytes(void *user, const void *data, size_t size, s3ckpt_error *error)
{
    (void)data, (void)size;
    ++*(int *)user;
    return fail(error, S3CKPT_DEVICE, "refused");
}

static s3ckpt_status refuse_item(void *user, const struct store_item *item, s3ckpt_error *error)
{
    return refuse_bytes(user, item, 0, error);
}

static void a_failing_callback_ends_the_call(void **state)
{
    struct probe *probe = probe_of(state);
    int calls = 0;
    OK(store_put_bytes(probe->store, "a/large", noise, 2 * MIB, &probe->call));
    OK(probe_put(probe, "b/small", "x"));
    EXPECT(S3CKPT_DEVICE, STORE(get, "a/large", 0, 2 * MIB, refuse_bytes, &calls));
    assert_non_null(strstr(probe->error.message, "refused"));
    EXPECT(S3CKPT_DEVICE, STORE(list, "", false, refuse_item, &calls));
    assert_int_equal(calls, 2);
}

static void a_cancelled_call_changes_nothing(void **state)
{
    struct probe *probe = probe_of(state);
    struct store_upload *upload;
    OK(probe_put(probe, "kept", "old"));
    cancel_request(&probe->cancel);
    EXPECT(S3CKPT_CANCELLED, probe_put(probe, "kept", "new"));
    EXPECT(S3CKPT_CANCELLED, probe_remove(probe, "kept"));
    EXPECT(S3CKPT_CANCELLED, probe_load(probe, "kept"));
    EXPECT(S3CKPT_CANCELLED, get(probe, "kept", 0, 1));
    EXPECT(S3CKPT_CANCELLED, STORE(list, "none/", false, remember, NULL));
    EXPECT(S3CKPT_CANCELLED, STORE(upload_begin, "upload", PART, &upload));
    probe->call = (struct call){0};
    OK(probe_load(probe, "kept"));
    assert_string_equal(probe->text.data, "old");
}

static void removal_takes_any_number_of_keys(void **state)
{
    struct probe *probe = probe_of(state);
    enum { KEYS = 1203 };
    static char names[KEYS][16];
    const char *keys[KEYS];
    size_t stride = testing_in_full() ? 1 : 200;
    struct seen seen = {0};
    for (size_t i = 0; i < KEYS; i++) {
        text_print(names[i], sizeof names[i], "many/%zu/%zu", i / 500, i);
        keys[i] = names[i];
        if (i % stride == 0)
            OK(probe_put(probe, keys[i], ""));
    }
    OK(STORE(list, "many/", false, remember, &seen));
    assert_int_equal(seen.count, (KEYS + stride - 1) / stride);
    OK(probe_put(probe, "many/0/kept", ""));
    OK(STORE(remove, keys, 0));
    OK(STORE(remove, keys, KEYS));
    assert_string_equal(probe_list(probe, "", PROBE_DEEP), "many/0/kept|");
}

struct sender {
    pthread_t thread;
    struct probe *probe;
    struct store_upload *upload;
    uint32_t number;
    s3ckpt_status status;
};

static void *send_part(void *argument)
{
    struct sender *sender = argument;
    size_t offset = (sender->number - 1) * PART;
    sender->status = probe_part(sender->probe, sender->upload, sender->number, noise + offset,
                                MIN(PART, THREE_PARTS - offset));
    return NULL;
}

static void an_upload_appears_whole_at_its_end(void **state)
{
    struct probe *probe = probe_of(state);
    struct store_upload *upload;
    struct sender senders[3];
    OK(STORE(upload_begin, "s/data/0", PART, &upload));
    for (uint32_t i = 0; i < 3; i++) {
        senders[i] = (struct sender){.probe = probe, .upload = upload, .number = 3 - i};
        assert_int_equal(pthread_create(&senders[i].thread, NULL, send_part, &senders[i]), 0);
    }
    for (size_t i = 0; i < 3; i++) {
        pthread_join(senders[i].thread, NULL);
        OK(senders[i].status);
    }
    EXPECT(S3CKPT_NOT_FOUND, probe_load(probe, "s/data/0"));
    assert_string_equal(probe_list(probe, "", PROBE_DEEP), "");
    OK(probe->store->ops->upload_complete(upload, &probe->call));
    probe->store->ops->upload_end(upload);
    OK(probe_load(probe, "s/data/0"));
    assert_holds(probe, noise, THREE_PARTS);
    assert_string_equal(probe_list(probe, "", PROBE_UPLOADS), "");
}

static void an_upload_with_a_gap_never_appears(void **state)
{
    struct probe *probe = probe_of(state);
    struct store_upload *upload;
    OK(STORE(upload_begin, "gap", PART, &upload));
    OK(probe_part(probe, upload, 2, noise, 10));
    assert_int_not_equal(probe->store->ops->upload_complete(upload, &probe->call), S3CKPT_OK);
    probe->store->ops->upload_end(upload);
    assert_string_equal(probe_list(probe, "", PROBE_DEEP), "");
    assert_string_equal(probe_list(probe, "", PROBE_UPLOADS), "");
}

static void open_uploads_can_be_found_and_aborted(void **state)
{
    struct probe *probe = probe_of(state);
    struct store_upload *first, *second;
    struct seen seen = {0};
    OK(STORE(upload_begin, "1steps/s/0", PART, &first));
    OK(STORE(upload_begin, "10steps/s/0", PART, &second));
    OK(probe_part(probe, first, 1, noise, 10));
    assert_string_equal(probe_list(probe, "", PROBE_UPLOADS), "10steps/s/0|1steps/s/0|");
    assert_string_equal(probe_list(probe, "10steps/s/0", PROBE_UPLOADS), "10steps/s/0|");
    OK(STORE(list_uploads, "1steps/", remember, &seen));
    assert_int_equal(seen.count, 1);

    OK(STORE(abort_upload, "1steps/s/0", seen.id));
    OK(STORE(abort_upload, "1steps/s/0", seen.id));
    assert_string_equal(probe_list(probe, "", PROBE_UPLOADS), "10steps/s/0|");
    s3ckpt_status status = probe->store->ops->upload_complete(first, &probe->call);
    assert_true(status != S3CKPT_OK && status != S3CKPT_NOT_FOUND);
    probe->store->ops->upload_end(first);
    probe->store->ops->upload_end(second);
    assert_string_equal(probe_list(probe, "", PROBE_UPLOADS), "");
    assert_string_equal(probe_list(probe, "", PROBE_DEEP), "");
}

#define ON_BOTH(test)                                                                                        \
    {"directory: " #test, test, probe_open_directory, probe_close, NULL},                                    \
    {                                                                                                        \
        "S3: " #test, test, probe_open_s3, probe_close, NULL                                                 \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_BOTH(a_put_replaces_and_a_load_returns_it),
        ON_BOTH(spans_are_stored_end_to_end),
        ON_BOTH(a_wrong_checksum_stores_nothing),
        ON_BOTH(ranges_are_exact),
        ON_BOTH(a_wrong_size_is_damage),
        ON_BOTH(only_objects_are_found),
        ON_BOTH(listings_match_by_prefix),
        ON_BOTH(odd_keys_survive),
        ON_BOTH(items_have_size_and_time),
        ON_BOTH(a_failing_callback_ends_the_call),
        ON_BOTH(a_cancelled_call_changes_nothing),
        ON_BOTH(removal_takes_any_number_of_keys),
        ON_BOTH(an_upload_appears_whole_at_its_end),
        ON_BOTH(an_upload_with_a_gap_never_appears),
        ON_BOTH(open_uploads_can_be_found_and_aborted),
    };
    fill_noise(noise, sizeof noise, 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
