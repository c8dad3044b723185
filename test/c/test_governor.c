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
};

/* Sending comes first, and compression has what time is left. Returns the share that was compressed. */
static double run(struct model *m, struct setting s, double seconds)
{
    double made = 0, packed = 0;
    for (int tick = 0; tick < seconds / TICK; tick++) {
        double time = MIN(s.cpus, s.machine - s.others) * TICK, allowed = time;
        double sent = MIN(MIN(m->queued_stored, s.link * TICK), time / s.send_cost);
        double sent_raw = sent > 0 ? m->queued_raw * sent / m->queued_stored : 0;
        m->queued_stored -= sent;
        m->queued_raw -= sent_raw;
        m->ended_raw += sent_raw;
        time -= sent * s.send_cost;

        struct queue queue = {(uint64_t)ceil(m->queued_stored / PART), (uint64_t)(m->ended_raw / PART), 16};
        m->reading.sent_bytes = queue.ended * (uint64_t)PART;
        if (governor_due(&m->governor, queue, m->reading.now))
            governor_update(&m->governor, queue, &m->reading, s.cpus, s.threads);
        bool compress = governor_compresses(&m->governor);
        double raw = MAX(18 * PART - m->queued_stored, 0);
        if (compress) {
            raw = MIN(raw, MIN(time, s.threads * TICK) / COST);
            time -= raw * COST;
            m->reading.compressing += raw * COST;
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_slow_link_gets_everything_compressed),
        cmocka_unit_test(it_stops_where_processors_are_short),
        cmocka_unit_test(it_follows_a_link_that_changes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
