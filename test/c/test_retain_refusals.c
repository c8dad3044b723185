/* Pruning in a store that is full, or that refuses deletes. */
#include "test/support/retention_test.h"

static size_t count_marks(void)
{
    size_t count = 0;
    for (size_t i = 0; i < shelf.objects.count; i++)
        count += strstr(shelf.objects.items[i].key, "/deleting-") != NULL;
    return count;
}

TEST(a_store_that_takes_no_write_is_pruned_and_removed_from)
{
    SAVE(.step = 1), SAVE(.step = 1, .generation = 2), SAVE(.step = 2, .origin = "/elsewhere");
    struct forged pinned = SAVE(.step = 3);
    SAVE(.step = 4), SAVE(.step = 5), SAVE(.step = 5, .generation = 2), SAVE(.step = 6, .unfinished = true);
    assert_ok(s3ckpt_pin(&client.root, 3, NULL, &error));
    shelf.capacity = 1;
    PRUNE(.keep = 1);
    assert_folders("3steps 5steps 6steps");
    assert_int_equal(shelf.objects.count, 5 + 4 + 3);
    assert_true(item("1steps")->deleted && item("2steps")->deleted && item("4steps")->deleted);
    assert_int_equal(s3ckpt_remove(&client.root, 3, NULL, &error), S3CKPT_DENIED);
    assert_int_equal(s3ckpt_remove(&client.root, 5, NULL, NULL), S3CKPT_OK);
    assert_ok(s3ckpt_remove(&client.root, 6, NULL, &error));
    assert_folders("3steps");
    assert_true(whole(&pinned));
}

static s3ckpt_status count_unmarked_deletions(struct client *self, enum request request, const char *key)
{
    if (request == REQUEST_DELETE && strstr(key, "/manifest-"))
        *(size_t *)self->user += !count_marks();
    return S3CKPT_OK;
}

TEST(marks_are_used_again_as_soon_as_there_is_room)
{
    size_t unmarked = 0;
    save_steps(1, 5);
    shelf.capacity = shelf.objects.count;
    client.before = count_unmarked_deletions;
    client.user = &unmarked;
    PRUNE(.keep = 1);
    assert_folders("5steps");
    assert_int_equal(unmarked, 1);
}

TEST(aborted_uploads_make_room_for_marks)
{
    size_t unmarked = 0;
    save_steps(1, 2);
    shelf_begin_upload(&shelf, SAVE(.step = 3, .unfinished = true).data.text, shelf.now_ms);
    shelf.capacity = shelf.objects.count + 1;
    client.before = count_unmarked_deletions;
    client.user = &unmarked;
    PRUNE(.keep = 1, .grace_seconds = -1);
    assert_folders("2steps");
    assert_int_equal(unmarked, 0);
}

TEST(a_save_that_may_yet_commit_is_not_swept_without_a_mark)
{
    SAVE(.step = 1, .unfinished = true);
    shelf.now_ms += 2 * HOUR_MS;
    SAVE(.step = 2, .unfinished = true);
    shelf.capacity = 1;
    PRUNE(.keep = 1, .grace_seconds = -1);
    assert_folders("2steps");
    assert_false(item("2steps")->deleted);
    assert_says(item("2steps")->reason, "s3ckpt rm");
}

struct race {
    size_t at;
    s3ckpt_status pin;
};

static s3ckpt_status make_room_and_pin(struct client *self, enum request request, const char *key)
{
    struct race *race = self->user;
    (void)request, (void)key;
    if (client_requests(self) == race->at) {
        shelf.capacity = 0;
        race->pin = s3ckpt_pin(&helper.root, 1, NULL, NULL);
    }
    return S3CKPT_OK;
}

TEST(a_pin_that_finds_room_during_the_deletion_holds_or_fails)
{
    size_t outcomes[S3CKPT_IN_PROGRESS + 1] = {0};
    for (size_t at = 1; !outcomes[S3CKPT_IN_PROGRESS]; at++) {
        struct race race = {at, S3CKPT_IN_PROGRESS};
        struct forged old = SAVE(.step = 1);
        SAVE(.step = 2);
        shelf.capacity = 1;
        client.before = make_room_and_pin;
        client.user = &race;
        PRUNE(.keep = 1);
        assert_int_equal(whole(&old), race.pin == S3CKPT_OK);
        assert_int_equal(item("1steps")->deleted, race.pin != S3CKPT_OK);
        list(false);
        assert_int_equal(s3ckpt_listing_item(listing, 0)->condition, S3CKPT_IS_COMMITTED);
        outcomes[race.pin]++;
        tear_down(NULL);
        set_up(NULL);
    }
    assert_true(outcomes[S3CKPT_OK] && outcomes[S3CKPT_NOT_FOUND]);
}

static s3ckpt_status die_at(struct client *self, enum request request, const char *key)
{
    (void)request, (void)key;
    return client_requests(self) >= *(size_t *)self->user ? S3CKPT_IO_ERROR : S3CKPT_OK;
}

TEST(a_deleter_without_marks_may_be_killed_at_any_request)
{
    s3ckpt_status status = S3CKPT_IO_ERROR;
    for (size_t at = 1; status; at++) {
        struct forged low = SAVE(.step = 1), high = SAVE(.step = 1, .generation = 2), kept = SAVE(.step = 2);
        shelf.capacity = 1;
        shelf.page = 2;
        client.before = die_at;
        client.user = &at;
        status = try_prune(&S3CKPT_POLICY(.keep = 1), false);
        assert_true(whole(&high) || (!stored(high.manifest) && !stored(low.manifest)));
        client.before = NULL;
        shelf.now_ms += 2 * DAY_MS;
        PRUNE(.keep = 1);
        assert_true(whole(&kept));
        assert_int_equal(shelf.objects.count, 4);
        tear_down(NULL);
        set_up(NULL);
    }
}

TEST(a_failed_save_prunes_but_keeps_what_the_run_restored)
{
    s3ckpt_error failure = {.message = "The store is full."};
    save_steps(1, 4);
    struct forged failed = SAVE(.step = 5, .run_id = client.root.series.run_id, .unfinished = true);
    SAVE(.step = 6, .run_id = client.root.series.run_id, .unfinished = true);
    shelf.capacity = 1;
    client.root.series.policy = &S3CKPT_POLICY(.keep = 1);
    client.root.series.highest_step = S3CKPT_NO_STEP;
    text_print(client.root.series.restored_name, NAME_SIZE, "2steps");
    retain_after_full(&client.root.series, failed.name, failed.id.save, &failure, NULL);
    assert_folders("2steps 4steps 6steps");
    assert_says(failure.message, "full. Pruning has since freed");
    retain_after_full(&client.root.series, failed.name, NULL, &failure, NULL);
    assert_folders("2steps 4steps 6steps");
    assert_says(failure.message, "one checkpoint more than the policy keeps");
}

static s3ckpt_status deny_deletes(struct client *self, enum request request, const char *key)
{
    return request == REQUEST_DELETE && strstr(key, self->user) ? S3CKPT_DENIED : S3CKPT_OK;
}

TEST(refused_deletes_leave_at_most_one_mark_on_a_save)
{
    enum { SAVES = 22 };
    const struct {
        char *denied;
        size_t marks;
    } cases[] = {{"", 1}, {"/deleting-", 1}, {"/manifest-", SAVES - 1}, {"/data/", SAVES - 1}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        shelf.page = 1;
        client.before = deny_deletes;
        client.user = cases[i].denied;
        SAVE(.step = 1);
        for (int64_t step = 2; step <= SAVES; step++) {
            SAVE(.step = step);
            shelf.now_ms += 20 * MINUTE_MS;
            assert_int_equal(try_prune(&S3CKPT_POLICY(.keep = 1), false), S3CKPT_DENIED);
        }
        assert_int_equal(count_marks(), cases[i].marks);
        client.before = NULL;
        PRUNE(.keep = 1);
        assert_int_equal(shelf.objects.count, 4);
        tear_down(NULL);
        set_up(NULL);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_store_that_takes_no_write_is_pruned_and_removed_from),
        CASE(marks_are_used_again_as_soon_as_there_is_room),
        CASE(aborted_uploads_make_room_for_marks),
        CASE(a_save_that_may_yet_commit_is_not_swept_without_a_mark),
        CASE(a_pin_that_finds_room_during_the_deletion_holds_or_fails),
        CASE(a_deleter_without_marks_may_be_killed_at_any_request),
        CASE(a_failed_save_prunes_but_keeps_what_the_run_restored),
        CASE(refused_deletes_leave_at_most_one_mark_on_a_save),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
