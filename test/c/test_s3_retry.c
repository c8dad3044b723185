/* When the S3 client tries again, on a clock of the test's own, and how many requests it lets fly. */
#include <unistd.h>

#include "s3/retry.h"
#include "s3/runtime.h"
#include "s3/settings.h"
#include "test/support/testing.h"

/* When the last attempt starts, if each takes `attempt_seconds` to fail. */
static double last_attempt(enum fault fault, double attempt_seconds, double jitter, unsigned *attempts)
{
    struct retries retries = {0};
    struct retry_inputs terms = {.window = DEFAULT_RETRY_SECONDS, .jitter = jitter};
    *attempts = 1;
    for (double delay; (delay = retry_delay(&retries, fault, &terms)) >= 0; ++*attempts) {
        assert_true(delay <= 5);
        terms.now += attempt_seconds + delay;
    }
    return terms.now;
}

static void the_default_rides_out_five_minutes(void **state)
{
    (void)state;
    const double attempt_seconds[] = {0, 20, 320};
    unsigned attempts;
    for (size_t i = 0; i < COUNT_OF(attempt_seconds); i++)
        for (int jitter = 0; jitter < 2; jitter++) {
            double last = last_attempt(jitter ? FAULT_TRANSIENT : FAULT_SLOW_DOWN, attempt_seconds[i],
                                       jitter * 0.99, &attempts);
            assert_in_range((unsigned)last, 360, 720);
            assert_in_range(attempts, 2, 400);
        }
}

static void other_faults_end_within_seconds(void **state)
{
    (void)state;
    const enum fault faults[] = {FAULT_FINAL, FAULT_CREDENTIALS, FAULT_MALFORMED, FAULT_CHECKSUM,
                                 FAULT_CORRECTED};
    const unsigned wanted[] = {1, 1, 8, 8, 7};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        unsigned attempts;
        assert_true(last_attempt(faults[i], 0, 0.99, &attempts) < 2);
        assert_int_equal(attempts, wanted[i]);
    }
}

static void faults_are_told_apart(void **state)
{
    (void)state;
    assert_int_equal(fault_of(HTTP_COMPLETE, 501, "NotImplemented"), FAULT_FINAL);
    assert_int_equal(fault_of(HTTP_COMPLETE, 200, "SlowDown"), FAULT_SLOW_DOWN);
    assert_int_equal(fault_of(HTTP_COMPLETE, 200, "InvalidPart"), FAULT_FINAL);
    assert_int_equal(fault_of(HTTP_COMPLETE, 503, "XMinioServerNotInitialized"), FAULT_TRANSIENT);
    assert_int_equal(fault_of(HTTP_BROKEN, 403, "AccessDenied"), FAULT_FINAL);
    assert_int_equal(fault_of(HTTP_BROKEN, 400, ""), FAULT_TRANSIENT);
    assert_int_equal(fault_of(HTTP_UNTRUSTED, 0, ""), FAULT_FINAL);
}

static void one_burst_of_refusals_makes_one_cut(void **state)
{
    (void)state;
    struct throttle throttle = {0};
    struct cancel cancel = {0};
    struct call call = {.cancel = &cancel};
    unsigned rounds[20];
    for (size_t i = 0; i < COUNT_OF(rounds); i++)
        assert_int_equal(throttle_enter(&throttle, &rounds[i], &call), S3CKPT_OK);
    for (size_t i = 0; i < COUNT_OF(rounds); i++)
        throttle_leave(&throttle, rounds[i], PRESSURE_REFUSED);

    /* A cancelled call gets in only where it need not wait. */
    cancel_request(&cancel);
    size_t admitted = 0;
    while (admitted < COUNT_OF(rounds) && throttle_enter(&throttle, &rounds[admitted], &call) == S3CKPT_OK)
        admitted++;
    assert_int_equal(admitted, 14);
}

static void a_broken_pipe_raises_no_signal(void **state)
{
    (void)state;
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    close(ends[0]);
    signal(SIGPIPE, SIG_DFL);
    struct pipe_guard guard;
    pipe_guard_begin(&guard);
    assert_int_equal(write(ends[1], "x", 1), -1);
    pipe_guard_end(&guard);
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    assert_int_equal(sigismember(&mask, SIGPIPE), sigismember(&guard.mask, SIGPIPE));
    close(ends[1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_default_rides_out_five_minutes),
        cmocka_unit_test(other_faults_end_within_seconds),
        cmocka_unit_test(faults_are_told_apart),
        cmocka_unit_test(one_burst_of_refusals_makes_one_cut),
        cmocka_unit_test(a_broken_pipe_raises_no_signal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
