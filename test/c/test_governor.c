/* What `auto` compresses, on a model of a machine and a link. */
#include <math.h>

#include "base/size.h"
#include "save/governor.h"
#include "test/support/testing.h"

#define PART 8e6
#define TICK 0.001
#define COST 1.5e-9 /* seconds of a processor to compress a byte */
#define RATIO 0.7

struct setting {
    double link;      /* bytes a second */
    double send_cost; /* seconds of a processor for a byte sent */
    double others;    /* processors that other processes keep busy */
    int machine, cpus, threads;
};

struct model {
    struct governor governor;
    struct reading reading;
    double queued_raw, queued_stored, ended_raw;
    double extra_cost;
    uint64_t connections; /* 0 for 16 */
};

/* Sending comes first, and compression has what time is left. Returns the share that was compressed. */
static double run(struct model *m, struct setting s, double seconds)
{
    double made = 0, packed = 0, cost = COST + m->extra_cost;
    uint64_t connections = m->connections ? m->connections : 16;
    for (int tick = 0; tick < seconds / TICK; tick++) {
        double time = MIN(s.cpus, s.machine - s.others) * TICK, allowed = time;
        double sent = MIN(MIN(m->queued_stored, s.link * TICK), time / s.send_cost);
        double sent_raw = sent > 0 ? m->queued_raw * sent / m->queued_stored : 0;
        m->queued_stored -= sent;
        m->queued_raw -= sent_raw;
        m->ended_raw += sent_raw;
        m->reading.moved_bytes += (uint64_t)sent;
        time -= sent * s.send_cost;

        struct upload_queue queue = {(uint64_t)ceil(m->queued_stored / PART), (uint64_t)(m->ended_raw / PART),
                                     connections};
        m->reading.sent_bytes = queue.ended * (uint64_t)PART;
        if (governor_due(&m->governor, queue, m->reading.now))
            governor_update(&m->governor, queue, &m->reading, s.cpus, s.threads);
        bool compress = !m->governor.raw;
        double raw = MAX((double)(connections + 2) * PART - m->queued_stored, 0);
        raw = governor_holds_back(&m->governor, queue) ? 0 : MIN(raw, PART);
        if (compress) {
            raw = MIN(raw, MIN(time, s.threads * TICK) / cost);
            time -= raw * cost;
            m->reading.compressing += raw * cost;
            m->reading.compressed_bytes += (uint64_t)raw;
            packed += raw;
        }
        made += raw;
        m->queued_raw += raw;
        m->queued_stored += compress ? raw * RATIO : raw;
        m->reading.now += TICK;
        m->reading.process_busy += allowed - time;
        m->reading.machine_idle += (s.machine - s.others) * TICK - (allowed - time);
    }
    return packed / made;
}

static const struct setting slow_link = {125e6, 1e-9, 0, 2, 2, 2};

static void a_slow_link_gets_everything_compressed(void **state)
{
    (void)state;
    assert_true(run(&(struct model){0}, slow_link, 10) > 0.99);
    assert_true(run(&(struct model){0}, (struct setting){250e6, 1e-9, 0, 2, 2, 1}, 2) > 0.99);
    assert_true(run(&(struct model){0}, (struct setting){5e9, 1e-9, 8, 64, 32, 16}, 10) > 0.99);
}

static void it_stops_where_processors_are_short(void **state)
{
    (void)state;
    const struct setting settings[] = {
        {1e11, 0.5e-9, 0, 2, 2, 2},  /* sending takes them all */
        {5e9, 1e-9, 0, 64, 64, 2},   /* too few threads */
        {1e9, 1e-9, 0, 64, 2, 16},   /* a small allowance on an idle machine */
        {1e9, 1e-9, 62, 64, 64, 16}, /* a busy machine */
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        assert_true(run(&(struct model){0}, settings[i], 10) < 0.05);
}

static void it_follows_a_link_that_changes(void **state)
{
    (void)state;
    struct model model = {0};
    struct setting fast_link = slow_link;
    fast_link.link = 1e11;
    for (int i = 0; i < 4; i++) {
        run(&model, i % 2 ? fast_link : slow_link, 8);
        double share = run(&model, i % 2 ? fast_link : slow_link, 4);
        assert_true(i % 2 ? share < 0.01 : share > 0.99);
    }
}

static void only_a_large_save_starts_raw(void **state)
{
    (void)state;
    assert_false(governor_begin(0, 1).raw);
    assert_false(governor_begin(30, 8).raw);
    assert_true(governor_begin(60, 8).raw);
    assert_false(governor_begin(60, 64).raw);
    assert_true(governor_begin(600, 64).raw);
}

static void a_raw_start_costs_a_slow_link_little(void **state)
{
    (void)state;
    for (uint64_t parts = 60; parts < 1000; parts *= 2) {
        struct model model = {.governor = governor_begin(parts, 8), .connections = 8};
        double seconds = (double)parts * PART * RATIO / slow_link.link;
        assert_true(run(&model, slow_link, seconds) > 0.92);
    }
}

static void a_raw_start_stays_raw_on_a_busy_machine(void **state)
{
    (void)state;
    struct model model = {.governor = governor_begin(60, 8), .connections = 8};
    assert_true(run(&model, (struct setting){5e8, 0.5e-9, 1.6, 2, 2, 2}, 2) == 0);
}

/* Many connections, each slow: their parts are long in ending, while sending takes most of the processors. */
static void crowded_compression_stops_before_any_part_ends(void **state)
{
    (void)state;
    for (int i = 0; i < 4; i++) {
        bool crowded = i & 1, fast = i & 2;
        struct governor governor = governor_begin(90, 64);
        governor_update(&governor, (struct upload_queue){8, 0, 64}, &(struct reading){0}, 2, 2);
        struct upload_queue queue = {12, 0, 64};
        struct reading reading = {.now = 0.06,
                                  .process_busy = 0.12,
                                  .compressing = crowded ? 0.04 : 0.1,
                                  .moved_bytes = fast ? 40000000 : 8000000};
        assert_true(governor_due(&governor, queue, reading.now));
        governor_update(&governor, queue, &reading, 2, 2);
        assert_int_equal(governor.raw, crowded && fast);
    }
}

static void one_slow_moment_does_not_stop_it_for_good(void **state)
{
    (void)state;
    struct model model = {.extra_cost = 40e-9};
    run(&model, slow_link, 4);
    model.extra_cost = 0;
    run(&model, slow_link, 4);
    assert_true(run(&model, slow_link, 4) > 0.99);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_slow_link_gets_everything_compressed),
        cmocka_unit_test(it_stops_where_processors_are_short),
        cmocka_unit_test(it_follows_a_link_that_changes),
        cmocka_unit_test(only_a_large_save_starts_raw),
        cmocka_unit_test(a_raw_start_costs_a_slow_link_little),
        cmocka_unit_test(a_raw_start_stays_raw_on_a_busy_machine),
        cmocka_unit_test(crowded_compression_stops_before_any_part_ends),
        cmocka_unit_test(one_slow_moment_does_not_stop_it_for_good),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
