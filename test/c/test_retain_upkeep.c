/* Replaced generations, remains, marks, pins, removal, and what all that costs in requests. */
#include "retain/inventory.h"
#include "test/support/retention_test.h"

#define OTHER_RUN "11111111111111111111111111111111"

static const char *after_commit(const char *name)
{
    static struct key said;
    struct buffer warnings = {0};
    bool sweep;
    struct call call = {.error = &error};
    assert_ok(retain_after_commit(&client.root.series, name, NULL, &sweep, &warnings, &call));
    if (sweep)
        assert_ok(retain_sweep(&client.root.series, &call));
    said = key_format("%s", buffer_text(&warnings));
    buffer_free(&warnings);
    return said.text;
}

TEST(a_replaced_generation_goes_once_the_highest_is_whole)
{
    struct forged first = SAVE(.step = 1), second = SAVE(.step = 1, .generation = 2);
    shelf_delete(&shelf, second.data.text);
    assert_says(after_commit("1steps"), "is missing");
    assert_true(whole(&first));
    struct forged third = SAVE(.step = 1, .generation = 3);
    assert_string_equal(after_commit("1steps"), "");
    assert_true(whole(&third));
    assert_int_equal(shelf.objects.count, 4);
}

TEST(a_damaged_step_of_an_abandoned_timeline_goes_only_when_replaced)
{
    struct forged bad = SAVE(.step = 11), worse = SAVE(.step = 12);
    shelf_put(&shelf, bad.manifest.text, "?", 1);
    shelf_put(&shelf, worse.manifest.text, "?", 1);
    SAVE(.step = 11, .timeline = 2, .generation = 2), SAVE(.step = 13, .timeline = 2);
    PRUNE(.keep = 1);
    assert_folders("12steps 13steps");
}

TEST(a_newer_format_is_neither_deleted_nor_uncovered)
{
    struct forged newer = SAVE(.step = 1), cover = SAVE(.step = 1, .generation = 2);
    make_too_new(&newer);
    SAVE(.step = 2);
    PRUNE(.keep = 1);
    assert_int_equal(s3ckpt_remove(&client.root, 1, NULL, &error), S3CKPT_TOO_NEW);
    assert_true(whole(&newer) && whole(&cover));
}

TEST(nothing_goes_under_a_pin)
{
    SAVE(.step = 1), SAVE(.step = 1, .unfinished = true);
    assert_ok(s3ckpt_pin(&client.root, 1, NULL, &error));
    SAVE(.step = 1, .timeline = 2, .generation = 2), SAVE(.step = 2, .timeline = 2);
    uint64_t before = shelf_digest(&shelf);
    assert_says(after_commit("1steps"), "until it is unpinned");
    PRUNE(.keep = 1, .grace_seconds = -1);
    assert_int_equal(s3ckpt_remove(&client.root, 1, NULL, &error), S3CKPT_DENIED);
    assert_int_equal(shelf_digest(&shelf), before);
    assert_ok(s3ckpt_unpin(&client.root, 1, NULL, &error));
    assert_ok(s3ckpt_unpin(&client.root, 1, NULL, &error));
    PRUNE(.keep = 1, .grace_seconds = -1);
    assert_folders("2steps");
}

TEST(an_absent_step_is_not_found)
{
    SAVE(.step = 10);
    assert_int_equal(s3ckpt_pin(&client.root, 1, NULL, &error), S3CKPT_NOT_FOUND);
    assert_int_equal(s3ckpt_unpin(&client.root, 1, NULL, &error), S3CKPT_NOT_FOUND);
    assert_int_equal(s3ckpt_remove(&client.root, 1, NULL, &error), S3CKPT_NOT_FOUND);
    assert_int_equal(s3ckpt_remove(&client.root, 10, "../x", &error), S3CKPT_INVALID);
    assert_int_equal(s3ckpt_remove(&client.root, S3CKPT_LATEST, NULL, &error), S3CKPT_INVALID);
    assert_int_equal(client.requests[REQUEST_PUT] + client.requests[REQUEST_DELETE], 0);
}

TEST(a_pin_without_a_checkpoint_is_listed_and_can_be_lifted)
{
    shelf_put(&shelf, "1steps/pin", "", 0);
    PRUNE(.keep = 1, .grace_seconds = -1);
    assert_true(item("1steps")->pinned);
    assert_ok(s3ckpt_unpin(&client.root, 1, NULL, &error));
    assert_folders("");
}

TEST(removal_takes_what_a_prune_would_leave)
{
    struct forged damaged = SAVE(.step = 1);
    shelf_put(&shelf, damaged.manifest.text, "?", 1);
    SAVE(.step = 2, .name = "final"), SAVE(.step = 2, .name = "final", .generation = 2);
    shelf_begin_upload(&shelf, SAVE(.step = 3, .unfinished = true, .origin = "/elsewhere").data.text, 0);
    assert_ok(s3ckpt_remove(&client.root, 1, NULL, &error));
    assert_ok(s3ckpt_remove(&client.root, S3CKPT_NO_STEP, "final", &error));
    assert_ok(s3ckpt_remove(&client.root, 3, NULL, &error));
    assert_int_equal(shelf.objects.count + shelf.uploads.count, 0);
}

TEST(removal_takes_earlier_attempts_and_spares_a_save_in_flight)
{
    SAVE(.step = 1, .unfinished = true), SAVE(.step = 1, .generation = 2);
    struct forged flying = SAVE(.step = 1, .unfinished = true);
    assert_ok(s3ckpt_remove(&client.root, 1, NULL, &error));
    assert_true(stored(flying.data));
    assert_int_equal(shelf.objects.count, 3);
}

TEST(remains_go_once_nothing_has_changed_for_the_grace_period)
{
    struct forged committed = SAVE(.step = 1), dead = SAVE(.step = 2, .unfinished = true);
    struct forged slow = SAVE(.step = 3, .unfinished = true);
    SAVE(.step = 1, .unfinished = true), SAVE(.name = "final", .unfinished = true);
    shelf_begin_upload(&shelf, committed.data.text, shelf.now_ms);
    shelf_begin_upload(&shelf, dead.data.text, 0);
    shelf_begin_upload(&shelf, "2steps/video.mp4", shelf.now_ms);
    shelf.now_ms += 23 * HOUR_MS;
    shelf_begin_upload(&shelf, slow.data.text, shelf.now_ms);
    uint64_t before = shelf_digest(&shelf);
    PRUNE(.keep = 1);
    assert_int_equal(shelf_digest(&shelf), before);

    shelf.now_ms += 2 * HOUR_MS;
    PRUNE(.keep = 1);
    assert_folders("1steps 3steps");
    assert_int_equal(shelf.objects.count, 4 + 3);
    assert_int_equal(shelf.uploads.count, 2);
    assert_string_equal(shelf.uploads.items[0].key, "2steps/video.mp4");
}

TEST(an_upload_of_unknown_age_goes_only_with_no_grace)
{
    char save[SAVE_ID_SIZE];
    save_id_make(OTHER_RUN, 0, SHELF_URL, "1steps", save);
    shelf_begin_upload(&shelf, key_data("1steps", save, (struct writer_id){0}, 0).text, 0);
    PRUNE(.keep = 1, .grace_seconds = 1);
    assert_int_equal(item("1steps")->condition, S3CKPT_IS_INCOMPLETE);
    assert_int_equal(shelf.uploads.count, 1);
    PRUNE(.keep = 1, .grace_seconds = -1);
    assert_true(item("1steps")->deleted);
    assert_int_equal(shelf.uploads.count + shelf.objects.count, 0);
}

TEST(a_root_never_sweeps_its_own_saves_in_flight)
{
    SAVE(.step = 1, .run_id = client.root.series.run_id, .unfinished = true);
    SAVE(.step = 2, .run_id = client.root.series.run_id);
    SAVE(.step = 3, .run_id = client.root.series.run_id, .unfinished = true);
    PRUNE(.keep = 1, .grace_seconds = -1);
    assert_folders("2steps 3steps");
}

TEST(a_runs_notes_go_together)
{
    struct key own = key_format(NOTES_FOLDER "%s/outcome", client.root.series.run_id);
    shelf_put(&shelf, own.text, "", 0);
    shelf_put(&shelf, NOTES_FOLDER "README", "", 0);
    shelf_put(&shelf, NOTES_FOLDER OTHER_RUN "/a/early", "", 0);
    shelf.now_ms += 20 * HOUR_MS;
    shelf_put(&shelf, NOTES_FOLDER OTHER_RUN "/late", "", 0);
    shelf.now_ms += 20 * HOUR_MS;
    PRUNE(.keep = 1);
    assert_int_equal(shelf.objects.count, 4);
    shelf.now_ms += 20 * HOUR_MS;
    PRUNE(.keep = 1);
    assert_int_equal(shelf.objects.count, 2);
    assert_true(stored(own) && stored(key_format(NOTES_FOLDER "README")));
}

static s3ckpt_status deny_some(struct client *self, enum request request, const char *key)
{
    (void)self;
    return request == REQUEST_UPLOADS || !strcmp(key, "private/") ? S3CKPT_DENIED : S3CKPT_OK;
}

TEST(missing_permissions_outside_the_series_only_warn)
{
    SAVE(.step = 1, .unfinished = true);
    save_steps(2, 3);
    shelf_put(&shelf, "private/x", "", 0);
    shelf.now_ms += 2 * DAY_MS;
    client.before = deny_some;
    PRUNE(.keep = 1);
    assert_folders("1steps 3steps private");
    assert_says(s3ckpt_listing_warnings(listing), "are not swept");
    assert_says(s3ckpt_listing_warnings(listing), "private is left out");
}

static s3ckpt_status deny_all(struct client *self, enum request request, const char *key)
{
    (void)self, (void)request, (void)key;
    return S3CKPT_DENIED;
}

TEST(wrong_keys_give_one_message)
{
    struct buffer warnings = {0};
    struct inventory inventory = {0};
    client.before = deny_all;
    assert_int_equal(inventory_take(&client.root.series, &(struct scope){.series = true, .uploads = true},
                                    &inventory, &warnings, &(struct call){0}),
                     S3CKPT_DENIED);
    assert_int_equal(warnings.size, 0);
    inventory_free(&inventory);
}

TEST(a_versioned_bucket_frees_nothing)
{
    save_steps(1, 2);
    shelf.keeps_versions = true;
    PRUNE(.keep = 1);
    assert_true(item("1steps")->deleted);
    assert_int_equal(item("1steps")->freed_bytes, 0);
    assert_says(s3ckpt_listing_warnings(listing), "NoncurrentVersionExpiration");
}

TEST(a_marked_checkpoint_does_not_count_until_the_mark_expires)
{
    save_steps(1, 2);
    struct forged marked = SAVE(.step = 3);
    struct key key = mark(&marked, SHELF_URL);
    PRUNE(.keep = 1, .grace_seconds = -1);
    assert_folders("2steps 3steps");
    assert_true(stored(key));
    shelf.now_ms += 2 * HOUR_MS;
    PRUNE(.keep = 1);
    assert_true(whole(&marked));
    assert_int_equal(shelf.objects.count, 4);
}

TEST(a_pin_behind_a_mark_is_uncertain_but_stays)
{
    struct forged marked = SAVE(.step = 1);
    SAVE(.step = 2);
    mark(&marked, SHELF_URL);
    assert_int_equal(s3ckpt_pin(&client.root, 1, NULL, &error), S3CKPT_IN_DOUBT);
    PRUNE(.keep = 1);
    assert_true(whole(&marked));
    shelf.now_ms += 2 * HOUR_MS;
    assert_ok(s3ckpt_pin(&client.root, 1, NULL, &error));
}

static s3ckpt_status stall_at_second_look(struct client *self, enum request request, const char *key)
{
    if (request == REQUEST_LIST && self->requests[REQUEST_PUT] && !strcmp(key, "2steps/"))
        shelf.now_ms += 2 * HOUR_MS;
    return S3CKPT_OK;
}

TEST(a_deleter_that_outlives_its_marks_deletes_nothing)
{
    save_steps(1, 2);
    uint64_t before = shelf_digest(&shelf);
    client.before = stall_at_second_look;
    assert_int_equal(try_prune(&S3CKPT_POLICY(.keep = 1), false), S3CKPT_TIMEOUT);
    assert_int_equal(shelf_digest(&shelf), before);
    assert_false(item("1steps")->deleted);
}

static s3ckpt_status lose_object_at_first_mark(struct client *self, enum request request, const char *key)
{
    (void)key;
    if (request == REQUEST_PUT)
        shelf_delete(&shelf, self->user);
    return S3CKPT_OK;
}

TEST(a_keeper_that_changes_after_the_plan_spares_the_rest)
{
    struct forged old = SAVE(.step = 1), keeper = SAVE(.step = 2);
    client.before = lose_object_at_first_mark;
    client.user = keeper.data.text;
    PRUNE(.keep = 1);
    assert_true(whole(&old));
    assert_int_equal(shelf.objects.count, 4 + 3);
    assert_says(item("1steps")->reason, "next prune");
}

static s3ckpt_status rival_marks_at_first_mark(struct client *self, enum request request, const char *key)
{
    (void)key;
    if (request == REQUEST_PUT)
        mark(self->user, SHELF_URL);
    return S3CKPT_OK;
}

TEST(a_keeper_that_is_marked_after_the_plan_spares_the_rest)
{
    struct forged old = SAVE(.step = 1), keeper = SAVE(.step = 2);
    client.before = rival_marks_at_first_mark;
    client.user = &keeper;
    PRUNE(.keep = 1);
    assert_true(whole(&old));
}

struct latecomer {
    enum request at;
    struct key key;
};

static s3ckpt_status land_manifest(struct client *self, enum request request, const char *key)
{
    const struct latecomer *late = self->user;
    (void)key;
    if (request == late->at && self->requests[request] == 1) {
        shelf_copy(&shelf, "held", late->key.text);
        shelf_delete(&shelf, "held");
    }
    return S3CKPT_OK;
}

static void sweep_while_manifest_lands(const struct forged *forged, enum request at)
{
    shelf_copy(&shelf, forged->manifest.text, "held");
    shelf_delete(&shelf, forged->manifest.text);
    client.before = land_manifest;
    client.user = &(struct latecomer){at, forged->manifest};
    PRUNE(.keep = 1, .grace_seconds = -1);
}

TEST(a_manifest_that_lands_before_the_second_look_stops_the_sweep)
{
    struct forged late = SAVE(.step = 1);
    sweep_while_manifest_lands(&late, REQUEST_PUT);
    assert_true(whole(&late));
    assert_int_equal(shelf.objects.count, 4);
}

TEST(a_manifest_that_lands_during_the_sweep_goes_with_it)
{
    struct forged late = SAVE(.step = 1);
    sweep_while_manifest_lands(&late, REQUEST_DELETE);
    assert_folders("");
}

struct outage {
    size_t at;
    bool lasting, struck;
    enum request request;
};

static s3ckpt_status strike(struct client *self, enum request request, const char *key)
{
    struct outage *outage = self->user;
    (void)key;
    if (client_requests(self) == outage->at)
        *outage = (struct outage){outage->at, outage->lasting, true, request};
    return client_requests(self) == outage->at || (outage->struck && outage->lasting) ? S3CKPT_IO_ERROR
                                                                                      : S3CKPT_OK;
}

/* False once the prune is over before the outage begins. */
static bool prune_through(struct outage outage)
{
    shelf.page = 2;
    SAVE(.step = 0, .unfinished = true);
    shelf.now_ms += 2 * DAY_MS;
    struct forged low = SAVE(.step = 1), high = SAVE(.step = 1, .generation = 2);
    struct forged copied = SAVE(.step = 2, .origin = "/elsewhere");
    SAVE(.step = 3);
    struct forged keeper = SAVE(.step = 3, .generation = 2);
    uint64_t before = shelf_digest(&shelf);
    client.before = strike;
    client.user = &outage;
    s3ckpt_status status = try_prune(&S3CKPT_POLICY(.keep = 1), false);
    client.before = NULL;
    assert_int_equal(status, outage.struck ? S3CKPT_IO_ERROR : S3CKPT_OK);
    if (!client.requests[REQUEST_PUT]) {
        assert_null(listing);
        assert_int_equal(shelf_digest(&shelf), before);
    } else if (item("2steps")->deleted) {
        assert_false(stored(copied.data));
    }
    assert_true(whole(&keeper));
    assert_true(whole(&high) || (!stored(high.manifest) && !stored(low.manifest)));
    assert_true(whole(&copied) || !stored(copied.manifest));

    PRUNE(.keep = 1);
    assert_true(whole(&keeper));
    assert_int_equal(shelf.objects.count, 4);
    return outage.struck;
}

TEST(whichever_request_fails_the_next_prune_catches_up)
{
    size_t at = 1;
    for (bool struck = true; struck; at++) {
        for (int lasting = 0; lasting < 2; lasting++) {
            struck = prune_through((struct outage){.at = at, .lasting = lasting});
            tear_down(NULL);
            set_up(NULL);
        }
    }
    assert_true(at > 40);
}

TEST(a_failed_listing_is_never_an_empty_one)
{
    save_steps(1, 3);
    struct outage outage = {0};
    client.before = strike;
    client.user = &outage;
    for (size_t nth = 1;; nth++) {
        outage = (struct outage){.at = client_requests(&client) + nth};
        s3ckpt_status status = s3ckpt_list(&client.root, false, &listing, &error);
        if (!outage.struck)
            break;
        assert_int_equal(status, S3CKPT_IO_ERROR);
        assert_null(listing);
    }
    assert_int_equal(s3ckpt_listing_count(listing), 3);
}

TEST(deletes_are_batched_and_requests_grow_linearly)
{
    enum { COUNT = 1503 };
    client_close(&client);
    client_open(&client, &shelf, 4);
    save_steps(10001, 10000 + COUNT);
    PRUNE(.keep = 3);
    assert_int_equal(shelf.objects.count, 3 * 4);
    /* Rounds of 1,000 and 500: each deletes manifests, three objects a checkpoint, and marks. */
    assert_int_equal(client.requests[REQUEST_DELETE], (1 + 3 + 1) + (1 + 2 + 1));
    assert_true(client_requests(&client) <= 5 * COUNT + 20);
}

TEST(a_commit_costs_few_requests)
{
    SAVE(.step = 100);
    assert_string_equal(after_commit("100steps"), "");
    assert_int_equal(client_requests(&client), 1);

    client.root.series.policy = &S3CKPT_POLICY(.keep = 2, .keep_every = 100);
    for (int64_t step = 200; step <= 2000; step += 100)
        SAVE(.step = step);
    for (int64_t step = 2001; step <= 2003; step++)
        SAVE(.step = step, .run_id = client.root.series.run_id);
    after_commit("2003steps");
    assert_false(stored(key_format("2001steps/")));
    assert_int_equal(client.requests[REQUEST_GET], 2 * 3);
    assert_int_equal(client.requests[REQUEST_UPLOADS], 0);
    assert_int_equal(client_requests(&client), 1 + (1 + 23) + 6 + (1 + 3 + 3));
}

TEST(a_trainer_sweeps_at_its_first_commit_and_then_hourly)
{
    client.root.series.policy = &S3CKPT_POLICY(.keep = 1);
    SAVE(.step = 1), SAVE(.step = 2, .unfinished = true);
    shelf.now_ms += 90 * MINUTE_MS;
    SAVE(.step = 3, .unfinished = true);
    shelf.now_ms += 23 * HOUR_MS;
    after_commit(SAVE(.step = 4, .run_id = client.root.series.run_id).name);
    assert_folders("3steps 4steps");
    after_commit(SAVE(.step = 5, .run_id = client.root.series.run_id).name);
    assert_int_equal(client.requests[REQUEST_UPLOADS], 1);
    shelf.now_ms += HOUR_MS;
    after_commit(SAVE(.step = 6, .run_id = client.root.series.run_id).name);
    assert_folders("6steps");
}

/* A store may date objects to the second, and then only the manifests tell these commits apart. */
TEST(a_commit_is_the_most_recent_even_of_several_in_one_second)
{
    const int64_t steps[] = {1100, 600, 700}, second = shelf.now_ms + 1000;
    client.root.series.policy = &S3CKPT_POLICY(.keep = 1);
    for (int i = 0; i < 3; i++) {
        shelf.now_ms = second - 1000;
        SAVE(.step = steps[i], .committed_ms = second + 100 + i);
    }
    after_commit("700steps");
    assert_folders("1100steps 700steps");
}

TEST(a_trainer_that_did_not_rewind_keeps_one_step_below_the_highest)
{
    client.root.series.policy = &S3CKPT_POLICY(.keep = 1);
    SAVE(.step = 1100);
    for (int64_t step = 600; step <= 800; step += 100)
        after_commit(SAVE(.step = step, .run_id = client.root.series.run_id).name);
    assert_folders("1100steps 800steps");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_replaced_generation_goes_once_the_highest_is_whole),
        CASE(a_damaged_step_of_an_abandoned_timeline_goes_only_when_replaced),
        CASE(a_newer_format_is_neither_deleted_nor_uncovered),
        CASE(nothing_goes_under_a_pin),
        CASE(an_absent_step_is_not_found),
        CASE(a_pin_without_a_checkpoint_is_listed_and_can_be_lifted),
        CASE(removal_takes_what_a_prune_would_leave),
        CASE(removal_takes_earlier_attempts_and_spares_a_save_in_flight),
        CASE(remains_go_once_nothing_has_changed_for_the_grace_period),
        CASE(an_upload_of_unknown_age_goes_only_with_no_grace),
        CASE(a_root_never_sweeps_its_own_saves_in_flight),
        CASE(a_runs_notes_go_together),
        CASE(missing_permissions_outside_the_series_only_warn),
        CASE(wrong_keys_give_one_message),
        CASE(a_versioned_bucket_frees_nothing),
        CASE(a_marked_checkpoint_does_not_count_until_the_mark_expires),
        CASE(a_pin_behind_a_mark_is_uncertain_but_stays),
        CASE(a_deleter_that_outlives_its_marks_deletes_nothing),
        CASE(a_keeper_that_changes_after_the_plan_spares_the_rest),
        CASE(a_keeper_that_is_marked_after_the_plan_spares_the_rest),
        CASE(a_manifest_that_lands_before_the_second_look_stops_the_sweep),
        CASE(a_manifest_that_lands_during_the_sweep_goes_with_it),
        CASE(whichever_request_fails_the_next_prune_catches_up),
        CASE(a_failed_listing_is_never_an_empty_one),
        CASE(deletes_are_batched_and_requests_grow_linearly),
        CASE(a_commit_costs_few_requests),
        CASE(a_trainer_sweeps_at_its_first_commit_and_then_hourly),
        CASE(a_commit_is_the_most_recent_even_of_several_in_one_second),
        CASE(a_trainer_that_did_not_rewind_keeps_one_step_below_the_highest),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
