/* The meter finds stragglers and sizes the connections, here on simulated links and a simulated clock. */
#include <math.h>

#include "base/random.h"
#include "base/size.h"
#include "s3/meter.h"
#include "test/support/testing.h"

static const double STEP = 0.01, PER_CONNECTION = 85e6, GBIT = 125e6;
static const uint64_t PART = 16 * MIB;

/* Plays a transfer that is silent at first and then has a steady rate. Returns when it was dropped, or 0. */
static double dropped_at(struct meter *meter, double silence, double rate)
{
    struct metered attempt = {.meter = meter, .least_patience = 0.5, .first_patience = 2};
    double now = 0;
    meter_begin(&attempt, now);
    for (uint64_t moved = 0; moved < PART;) {
        now += STEP;
        uint64_t bytes = now > silence ? (uint64_t)(rate * STEP) : 0;
        moved += bytes;
        if (meter_observe(&attempt, STEP, bytes)) {
            meter_end(&attempt, now, 0, 0);
            return now;
        }
    }
    meter_end(&attempt, now, PART, silence);
    return 0;
}

static void succeed(struct meter *meter, int count, double silence, double rate)
{
    for (int i = 0; i < count; i++)
        assert_true(dropped_at(meter, silence, rate) == 0);
}

#define assert_between(value, least, most) assert_in_range(lround(100 * (value)), 100 * (least), 100 * (most))

static void a_straggler_is_judged_by_its_peers(void **state)
{
    (void)state;
    struct meter quick = {0}, slow = {0};
    assert_between(dropped_at(&quick, 5, PER_CONNECTION), 2, 2.25);
    succeed(&quick, 8, 0.03, PER_CONNECTION);
    assert_between(dropped_at(&quick, 5, PER_CONNECTION), 0.5, 0.75);
    assert_between(dropped_at(&quick, 0, PER_CONNECTION / 20), 0.5, 0.75);
    succeed(&quick, 1, 0.4, PER_CONNECTION / 3);

    succeed(&slow, 8, 1.5, PER_CONNECTION / 20);
    succeed(&slow, 1, 5, PER_CONNECTION / 40);
    assert_between(dropped_at(&slow, 20, PER_CONNECTION), 6, 6.25);
}

static void the_extra_load_is_capped(void **state)
{
    (void)state;
    struct meter meter = {0};
    succeed(&meter, 8, 0.03, PER_CONNECTION);
    int dropped = 0;
    for (int i = 0; i < 1000; i++)
        dropped += dropped_at(&meter, i % 5 ? 0.03 : 5, PER_CONNECTION) > 0;
    assert_in_range(dropped, 45, 8 + 1000 / 20);
}

static void latency_is_that_of_the_latest_successes(void **state)
{
    (void)state;
    struct meter meter = {0};
    succeed(&meter, 1, 0.001, PER_CONNECTION);
    succeed(&meter, METER_PEERS - 1, 0.03, PER_CONNECTION);
    assert_true(meter_latency(&meter) == 0.001);
    succeed(&meter, 1, 0.03, PER_CONNECTION);
    assert_true(meter_latency(&meter) == 0.03);
}

enum { FEWEST = 16, MOST = 1024 };

struct simulation {
    struct meter meter;
    double now;
    size_t running;
    struct simulated_transfer {
        struct metered attempt;
        double left, speed;
    } transfers[MOST];
};

/* Sends parts, whose own speeds differ by a factor of 3, for so long. Returns the used fraction of the link.
 */
static double play(struct simulation *link, double seconds, double capacity, double per_connection)
{
    double carried = 0;
    for (long step = lround(seconds / STEP); step > 0; step--) {
        size_t wanted = MIN(MAX(link->meter.connections, FEWEST), MOST);
        for (; link->running < wanted; link->running++) {
            struct simulated_transfer *transfer = &link->transfers[link->running];
            double speed = 0.5 + (double)(hash_mix((uint64_t)step * MOST + link->running) % 1000) / 1000;
            *transfer = (struct simulated_transfer){{.meter = &link->meter}, (double)PART, speed};
            meter_begin(&transfer->attempt, link->now);
        }
        link->now += STEP;
        double demand = 0;
        for (size_t i = 0; i < link->running; i++)
            demand += link->transfers[i].speed * per_connection;
        carried += MIN(demand, capacity) * STEP;
        for (size_t i = link->running; i-- > 0;) {
            struct simulated_transfer *transfer = &link->transfers[i];
            transfer->left -= transfer->speed * per_connection * MIN(capacity / demand, 1) * STEP;
            if (transfer->left > 0)
                continue;
            meter_end(&transfer->attempt, link->now, PART, 0);
            *transfer = link->transfers[--link->running];
        }
    }
    return carried / seconds / capacity;
}

static void connections_fill_any_link_and_then_stop_growing(void **state)
{
    (void)state;
    const double gigabits[] = {1, 10, 25, 100, 400};
    for (size_t i = 0; i < COUNT_OF(gigabits); i++) {
        struct simulation link = {0};
        double capacity = gigabits[i] * GBIT;
        play(&link, 2.5, capacity, PER_CONNECTION);
        for (int period = 0; period < 12; period++) {
            assert_between(play(&link, 5, capacity, PER_CONNECTION), 0.9, 1);
            assert_in_range(link.running, 1, 3 * MAX(capacity / PER_CONNECTION, FEWEST));
        }
    }
}

static void connections_follow_a_link_that_changes(void **state)
{
    (void)state;
    struct simulation link = {0};
    play(&link, 5, 100 * GBIT, PER_CONNECTION);
    play(&link, 15, 100 * GBIT, PER_CONNECTION / 4);
    assert_between(play(&link, 5, 100 * GBIT, PER_CONNECTION / 4), 0.9, 1);
    play(&link, 45, 10 * GBIT, PER_CONNECTION);
    assert_in_range(link.running, 1, MOST / 10);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_straggler_is_judged_by_its_peers),
        cmocka_unit_test(the_extra_load_is_capped),
        cmocka_unit_test(latency_is_that_of_the_latest_successes),
        cmocka_unit_test(connections_fill_any_link_and_then_stop_growing),
        cmocka_unit_test(connections_follow_a_link_that_changes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
