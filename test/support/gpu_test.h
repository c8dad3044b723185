/* What the GPU tests share. Include it last: cmocka has a `fail` of its own. */
#ifndef SUPPORT_GPU_TEST_H
#define SUPPORT_GPU_TEST_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/size.h"
#include "test/support/gpu.h"

#undef fail
#include <cmocka.h>

/* Every call under test reports here. */
static s3ckpt_error error;

#define expect(status, call)                                                                                 \
    do {                                                                                                     \
        s3ckpt_status got = (call);                                                                          \
        if (got != (status))                                                                                 \
            fail_msg("%s gave \"%s\": %s", #call, s3ckpt_status_name(got), got ? error.message : "");        \
    } while (0)
#define ok(call) expect(S3CKPT_OK, call)
#define expect_message(status, text, call)                                                                   \
    do {                                                                                                     \
        expect(status, call);                                                                                \
        if (!strstr(error.message, text))                                                                    \
            fail_msg("\"%s\" is not in: %s", text, error.message);                                           \
    } while (0)

#define TEST(name) static void name(void **fixture __attribute__((unused)))

/* The driver holds as much as it did before, and none of its rules was broken. */
static inline void assert_driver_clean(struct sim_counts before)
{
    struct sim_counts after = gpu_counts();
    assert_int_equal(after.violations, 0);
    assert_int_equal(after.contexts, before.contexts);
    assert_int_equal(after.streams, before.streams);
    assert_int_equal(after.events, before.events);
    assert_int_equal(after.registrations, before.registrations);
    assert_int_equal(after.allocations, before.allocations);
}

#endif
