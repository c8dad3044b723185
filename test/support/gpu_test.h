/* What the GPU tests share. */
#ifndef SUPPORT_GPU_TEST_H
#define SUPPORT_GPU_TEST_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/size.h"
#include "test/support/gpu.h"
#include "test/support/scene.h"

/* Every call under test reports here. */
static s3ckpt_error error;

#define expect(status, call) assert_status(call, status, &error)
#define ok(call) expect(S3CKPT_OK, call)
#define expect_message(status, text, call) (expect(status, call), assert_says(error.message, text))

/* A sweep's size or stride. TSan, which is slow, takes the next smaller one. */
static inline uint32_t sweep_size(uint32_t least, uint32_t usual, uint32_t full)
{
    const uint32_t sizes[] = {least, usual, full};
#ifdef __SANITIZE_THREAD__
    return sizes[testing_in_full()];
#else
    return sizes[testing_in_full() + 1];
#endif
}

#define TEST(name) static void name(void **fixture __attribute__((unused)))

/* The kit reports every skip that has a reason. Use a plain skip() for what only the simulator can do. */
#define skip_because(...) (print_message("skipping: " __VA_ARGS__), print_message("\n"), skip())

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
