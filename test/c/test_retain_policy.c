/* Which checkpoints a prune keeps. */
#include <math.h>

#include "test/support/retention_test.h"

TEST(steps_are_ordered_as_numbers)
{
    SAVE(.step = 9900);
    SAVE(.step = 10000);
    PRUNE(.keep = 1);
    assert_folders("10000steps");
    assert_true(item("9900steps")->deleted);
    assert_string_equal(item("10000steps")->reason, "the highest");
}

TEST(a_save_in_flight_is_neither_counted_nor_swept)
{
    save_steps(1, 2);
    struct forged flying = SAVE(.step = 3, .unfinished = true);
    PRUNE(.keep = 1);
    assert_folders("2steps 3steps");
    assert_true(stored(flying.data) && stored(flying.catalog));
    assert_int_equal(item("3steps")->condition, S3CKPT_IS_INCOMPLETE);
}

TEST(after_a_rewind_the_abandoned_steps_age_out)
{
    SAVE(.step = 500), SAVE(.step = 1000), SAVE(.step = 1100);
    SAVE(.step = 600, .timeline = 2);
    PRUNE(.keep = 2);
    assert_folders("1100steps 600steps");
    SAVE(.step = 700, .timeline = 2);
    PRUNE(.keep = 2);
    assert_folders("600steps 700steps");
}

TEST(without_a_rewind_the_most_recent_commit_stays)
{
    SAVE(.step = 500), SAVE(.step = 1000), SAVE(.step = 1100), SAVE(.step = 600);
    PRUNE(.keep = 2);
    assert_folders("1000steps 1100steps 600steps");
    assert_string_equal(item("600steps")->reason, "the most recent commit");
    SAVE(.step = 700);
    PRUNE(.keep = 2);
    assert_folders("1000steps 1100steps 700steps");
}

TEST(a_commit_dated_in_the_future_does_not_pass_for_the_most_recent)
{
    SAVE(.step = 1000, .committed_ms = shelf.now_ms + 365 * DAY_MS);
    SAVE(.step = 1100), SAVE(.step = 600);
    PRUNE(.keep = 1);
    assert_folders("1100steps 600steps");
}

TEST(rules_are_joined)
{
    for (int step = 1; step <= 9; step++) {
        shelf.now_ms += HOUR_MS;
        SAVE(.step = step, .metadata = step == 1 ? "{\"loss\": \"low\"}"
                                                 : key_format("{\"loss\": %d}", abs(step - 3)).text);
    }
    assert_ok(s3ckpt_pin(&client.root, 2, NULL, &error));
    PRUNE(.keep = 1, .keep_every = 5, .keep_within = 5400, .keep_best = 1, .metric = "loss");
    assert_folders("2steps 3steps 5steps 8steps 9steps");
    assert_string_equal(item("2steps")->reason, "pinned");
    assert_string_equal(item("3steps")->reason, "among the best by loss (0)");
    assert_string_equal(item("5steps")->reason, "a multiple of 5");
    assert_string_equal(item("8steps")->reason, "committed recently");
}

TEST(a_misspelt_metric_deletes_nothing)
{
    SAVE(.step = 1, .metadata = "{\"loss\": 0.1}"), SAVE(.step = 2, .metadata = "{\"loss\": 0.5}");
    PRUNE(.keep = 1, .keep_best = 1, .metric = "los");
    assert_folders("1steps 2steps");
    assert_says(s3ckpt_listing_warnings(listing), "\"los\"");
}

TEST(a_bad_policy_makes_no_request)
{
    const s3ckpt_policy bad[] = {S3CKPT_POLICY(.keep = 0),
                                 S3CKPT_POLICY(.keep = -1, .keep_every = 5),
                                 S3CKPT_POLICY(.keep = 1, .keep_every = -1),
                                 S3CKPT_POLICY(.keep = 1, .keep_within = NAN),
                                 S3CKPT_POLICY(.keep = 1, .keep_best = 1),
                                 S3CKPT_POLICY(.keep = 1, .grace_seconds = NAN),
                                 {.keep = 1}};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_int_equal(try_prune(&bad[i], false), S3CKPT_INVALID);
    assert_int_equal(try_prune(NULL, false), S3CKPT_INVALID);
    assert_null(listing);
    assert_int_equal(client_requests(&client), 0);
}

TEST(endless_durations_keep_everything)
{
    SAVE(.step = 1, .unfinished = true);
    save_steps(2, 3);
    shelf.now_ms += 1000 * DAY_MS;
    PRUNE(.keep = 1, .keep_within = INFINITY, .grace_seconds = INFINITY);
    assert_folders("1steps 2steps 3steps");
}

TEST(copies_are_neither_counted_nor_deleted)
{
    SAVE(.step = 1000), SAVE(.step = 2000);
    shelf_copy(&shelf, "1000steps/", "1000steps.backup/");
    shelf_copy(&shelf, "1000steps/", "9000steps/");
    shelf_copy(&shelf, "1000steps/", "5steps/");
    shelf.now_ms += 2 * DAY_MS;
    PRUNE(.keep = 1);
    assert_folders("1000steps.backup 2000steps 5steps 9000steps");
    assert_string_equal(item("1000steps.backup")->reason, "a copy of 1000steps");
}

static void collect(void *user, const char *text)
{
    struct key *all = user;
    *all = key_format("%s<%s>", all->text, text);
}

TEST(other_series_and_named_checkpoints_stay)
{
    SAVE(.step = 1), SAVE(.step = 2);
    SAVE(.step = 1, .name_template = "ema-{step}"), SAVE(.step = 2, .name_template = "ema-{step}");
    SAVE(.step = 0, .name = "0steps"), SAVE(.step = 2, .name = "final2");
    shelf_copy(&shelf, "1steps/", "1steps.backup/");
    struct key series = {""};
    assert_ok(s3ckpt_find_series(&client.root, collect, &series, &error));
    assert_string_equal(series.text, "<ema-{step}><{step}steps>");

    SAVE(.step = 7, .name_template = "{step}0steps");
    PRUNE(.keep = 1);
    assert_folders("0steps 1steps.backup 2steps 70steps ema-1 ema-2 final2");
    strcpy(client.root.series.name_template, "ema-{step}");
    PRUNE(.keep = 1);
    assert_folders("0steps 1steps.backup 2steps 70steps ema-2 final2");
}

TEST(roots_are_found_at_any_depth)
{
    SAVE(.step = 1), SAVE(.step = 2, .unfinished = true);
    shelf_copy(&shelf, "1steps/", "team/run2/1steps/");
    shelf_copy(&shelf, "2steps/", "team/run/2steps/");
    shelf_copy(&shelf, "1steps/", "team/../1steps/");
    shelf_put(&shelf, "data/set/pin", "", 0);
    shelf_begin_upload(&shelf, key_format("young/%s", SAVE(.step = 3).data.text).text, shelf.now_ms);
    struct key roots = {""};
    assert_ok(s3ckpt_find_roots(&client.root, collect, &roots, &error));
    assert_string_equal(roots.text, "<" SHELF_URL "><" SHELF_URL "/team/run><" SHELF_URL
                                    "/team/run2><" SHELF_URL "/young>");
    PRUNE(.keep = 1, .grace_seconds = -1);
    assert_folders("3steps data team");
    assert_int_equal(shelf.uploads.count, 1);
}

TEST(a_checkpoint_being_copied_in_is_left_in_any_order_of_arrival)
{
    SAVE(.step = 5);
    struct forged data_first = SAVE(.step = 1, .origin = "s3://elsewhere", .unfinished = true);
    struct forged manifest_first = SAVE(.step = 9, .origin = "s3://elsewhere");
    shelf_delete(&shelf, manifest_first.data.text);
    mark(&data_first, "s3://elsewhere");
    shelf_begin_upload(&shelf, manifest_first.data.text, shelf.now_ms);
    shelf.now_ms += 30 * DAY_MS;
    uint64_t before = shelf_digest(&shelf);
    PRUNE(.keep = 1, .grace_seconds = -1);
    assert_int_equal(shelf_digest(&shelf), before);
}

TEST(a_root_that_was_copied_whole_is_pruned)
{
    SAVE(.step = 1, .origin = "s3://elsewhere"), SAVE(.step = 2, .origin = "s3://elsewhere");
    PRUNE(.keep = 1);
    assert_folders("2steps");
}

TEST(damaged_checkpoints_are_reported_and_left)
{
    struct forged oldest = SAVE(.step = 1);
    save_steps(2, 3);
    struct forged garbled = SAVE(.step = 4), newer = SAVE(.step = 5), cut = SAVE(.step = 6),
                  newest = SAVE(.step = 7);
    shelf_delete(&shelf, oldest.catalog.text);
    shelf_find(&shelf, garbled.manifest.text)->content.data[20] ^= 1;
    make_too_new(&newer);
    shelf_put(&shelf, cut.index.text, "x", 1);
    shelf_delete(&shelf, newest.data.text);
    PRUNE(.keep = 1, .grace_seconds = -1);
    assert_folders("1steps 3steps 4steps 5steps 6steps 7steps");
    assert_int_equal(item("7steps")->condition, S3CKPT_IS_DAMAGED);
    assert_says(item("7steps")->reason, newest.data.text);
    assert_says(item("5steps")->reason, "upgrade");
    assert_says(s3ckpt_listing_warnings(listing), "4steps is left");
    list(true);
    assert_int_equal(item("7steps")->condition, S3CKPT_IS_COMMITTED);
    assert_int_equal(item("4steps")->condition, S3CKPT_IS_DAMAGED);
}

TEST(foreign_objects_stay_and_a_saves_extra_objects_go)
{
    struct forged old = SAVE(.step = 1);
    SAVE(.step = 2);
    shelf_put(&shelf, "1steps/eval.json", "{}", 2);
    shelf_put(&shelf, key_format("%s.md5", old.data.text).text, "", 0);
    shelf_put(&shelf, key_data(old.name, old.id.save, (struct writer_id){0, 9}, 0).text, "x", 1);
    PRUNE(.keep = 1);
    assert_int_equal(shelf.objects.count, 4 + 2);
    assert_true(stored(key_format("1steps/eval.json")) && stored(key_format("%s.md5", old.data.text)));
    assert_says(s3ckpt_listing_warnings(listing), "2 objects that s3ckpt did not write");
}

TEST(a_listing_is_oldest_first_with_each_series_in_its_order)
{
    SAVE(.step = 10), SAVE(.step = 10, .name = "warm"), SAVE(.step = 30), SAVE(.step = 20);
    SAVE(.step = 15, .timeline = 2), SAVE(.step = 16, .unfinished = true);
    list(false);
    struct key names = {""};
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++)
        collect(&names, s3ckpt_listing_item(listing, i)->info->name);
    assert_string_equal(names.text, "<10steps><warm><20steps><30steps><15steps><16steps>");
    assert_null(s3ckpt_listing_item(listing, 6));
}

/* The seeded test: random roots and policies, against the rules worked out by counting. */

enum { MOST = 14 };
enum flaw { SOUND, UNFINISHED, LOST_OBJECT, GARBLED, TOO_NEW, MARKED, FLAWS };

struct planted {
    struct forged forged;
    enum flaw flaw;
    int64_t step, at_ms, score; /* a score of 0 is none */
    bool pinned;
};

static void plant(struct planted *planted, int64_t step, uint64_t *seed)
{
    enum flaw flaw = draw(seed, 3) ? SOUND : (enum flaw)draw(seed, FLAWS);
    int64_t score = draw(seed, 5), timeline = 1 + draw(seed, 2);
    shelf.now_ms += draw(seed, 10) * HOUR_MS;
    struct forged forged = SAVE(.step = step, .timeline = timeline, .unfinished = flaw == UNFINISHED,
                                .metadata = score ? key_format("{\"m\": %d}", (int)score).text : NULL);
    *planted = (struct planted){forged, flaw, step, shelf.now_ms, score, draw(seed, 10) == 0};
    if (flaw == LOST_OBJECT)
        shelf_delete(&shelf, (struct key[]){forged.data, forged.index, forged.catalog}[draw(seed, 3)].text);
    if (flaw == GARBLED)
        shelf_put(&shelf, forged.manifest.text, "{}", 2);
    if (flaw == TOO_NEW)
        make_too_new(&forged);
    if (planted->pinned)
        shelf_put(&shelf, key_pin(forged.name).text, "", 0);
}

static bool should_stay(const struct planted *one, const struct planted *all, size_t count,
                        const s3ckpt_policy *policy)
{
    int64_t higher = 0, later = 0, better = 0, age_ms = shelf.now_ms - one->at_ms;
    bool scores = false;
    if (one->flaw == UNFINISHED)
        return one->pinned || age_ms < DAY_MS;
    for (const struct planted *other = all; other < all + count; other++) {
        scores |= other->score && (other->flaw == SOUND || other->flaw == MARKED);
        if (other->flaw != SOUND)
            continue;
        int64_t lead =
            (other->forged.id.timeline - one->forged.id.timeline) * 100000 + other->step - one->step;
        int64_t edge = (other->score - one->score) * (policy->maximize ? 1 : -1);
        higher += lead > 0;
        later += other->at_ms > one->at_ms;
        better += other->score && (edge > 0 || (edge == 0 && lead > 0));
    }
    return (one->flaw != SOUND && one->flaw != MARKED) || one->pinned || higher < policy->keep || !later ||
           (policy->keep_every && one->step % policy->keep_every == 0) ||
           (policy->keep_within > 0 && (double)age_ms <= policy->keep_within * 1000) ||
           (policy->keep_best && (!scores || (one->score && better < policy->keep_best)));
}

static struct buffer table(void)
{
    struct buffer text = {0};
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++) {
        const s3ckpt_item *row = s3ckpt_listing_item(listing, i);
        buffer_print(&text, "%s %d %d %s %d\n", row->info->name, row->condition, row->deleted, row->reason,
                     (int)row->freed_bytes);
    }
    buffer_print(&text, "%s", s3ckpt_listing_warnings(listing));
    return text;
}

static uint64_t stored_bytes(void)
{
    uint64_t total = 0;
    for (size_t i = 0; i < shelf.objects.count; i++)
        total += strstr(shelf.objects.items[i].key, "/deleting-") ? 0 : shelf.objects.items[i].content.size;
    return total;
}

static void prune_as_the_dry_run_says(const s3ckpt_policy *policy)
{
    uint64_t digest = shelf_digest(&shelf), bytes = stored_bytes();
    assert_ok(try_prune(policy, true));
    assert_int_equal(shelf_digest(&shelf), digest);
    struct buffer planned = table();
    assert_ok(try_prune(policy, false));
    struct buffer done = table();
    assert_string_equal(buffer_text(&planned), buffer_text(&done));
    buffer_free(&planned);
    buffer_free(&done);
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++)
        bytes -= s3ckpt_listing_item(listing, i)->freed_bytes;
    assert_int_equal(stored_bytes(), bytes);
}

static void check_random_root(uint64_t number)
{
    uint64_t seed = number << 32;
    struct planted all[MOST];
    size_t count = 1 + (size_t)draw(&seed, MOST);
    for (size_t i = 0; i < count; i++)
        plant(&all[i], draw(&seed, 800) * MOST + (int64_t)i, &seed);
    for (size_t i = 0; i < count; i++)
        if (all[i].flaw == MARKED)
            mark(&all[i].forged, SHELF_URL);
    s3ckpt_policy policy = S3CKPT_POLICY(.metric = "m");
    policy.keep = 1 + draw(&seed, 4);
    policy.keep_every = draw(&seed, 3) ? 0 : 2 + draw(&seed, 5);
    policy.keep_within = draw(&seed, 3) ? 0 : (double)draw(&seed, 100000);
    policy.keep_best = draw(&seed, 2) * draw(&seed, 3);
    policy.maximize = draw(&seed, 2);

    /* A trainer's prune looks at less than the job's, and must come to the same end. */
    if (number % 2 && all[count - 1].flaw == SOUND) {
        struct buffer warnings = {0};
        bool sweep;
        client.root.series.policy = &policy;
        assert_ok(retain_after_commit(&client.root.series, all[count - 1].forged.name, NULL, &sweep,
                                      &warnings, &(struct call){.error = &error}));
        if (sweep)
            assert_ok(retain_sweep(&client.root.series, &(struct call){.error = &error}));
        buffer_free(&warnings);
    } else {
        prune_as_the_dry_run_says(&policy);
    }

    int64_t before = 0, after = 0;
    for (const struct planted *one = all; one < all + count; one++) {
        bool stays = should_stay(one, all, count, &policy);
        bool stayed = stored(key_format("%s/", one->forged.name));
        if (stayed != stays)
            print_error("seed %d: %s should %s\n", (int)number, one->forged.name, stays ? "stay" : "go");
        assert_int_equal(stayed, stays);
        assert_true(!stays || one->flaw != SOUND || whole(&one->forged));
        before += one->flaw == SOUND;
        after += one->flaw == SOUND && whole(&one->forged);
    }
    assert_true(after >= MIN(before, policy.keep));
}

TEST(random_roots_keep_what_the_rules_say)
{
    for (uint64_t number = 0; number < seeds(300); number++) {
        check_random_root(number);
        tear_down(NULL);
        set_up(NULL);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(steps_are_ordered_as_numbers),
        CASE(a_save_in_flight_is_neither_counted_nor_swept),
        CASE(after_a_rewind_the_abandoned_steps_age_out),
        CASE(without_a_rewind_the_most_recent_commit_stays),
        CASE(a_commit_dated_in_the_future_does_not_pass_for_the_most_recent),
        CASE(rules_are_joined),
        CASE(a_misspelt_metric_deletes_nothing),
        CASE(a_bad_policy_makes_no_request),
        CASE(endless_durations_keep_everything),
        CASE(copies_are_neither_counted_nor_deleted),
        CASE(other_series_and_named_checkpoints_stay),
        CASE(roots_are_found_at_any_depth),
        CASE(a_checkpoint_being_copied_in_is_left_in_any_order_of_arrival),
        CASE(a_root_that_was_copied_whole_is_pruned),
        CASE(damaged_checkpoints_are_reported_and_left),
        CASE(foreign_objects_stay_and_a_saves_extra_objects_go),
        CASE(a_listing_is_oldest_first_with_each_series_in_its_order),
        CASE(random_roots_keep_what_the_rules_say),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
