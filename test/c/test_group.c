/* The collectives, across processes, over the stand-in NCCL and over callbacks. */
#include <unistd.h>

#include "group/group.h"
#include "test/support/gpu_ranks.h"
#include "test/support/gpu_test.h"

static const struct call call = {.error = &error};

static struct group *open_group(const struct rank *rank, double timeout)
{
    struct group *group;
    if (rank->options.nccl_comm)
        ok(group_open_nccl(&group, rank->options.nccl_comm, timeout, &error));
    else
        ok(group_open_callbacks(&group, rank->options.collective, rank->rank, rank->count, &error));
    assert_int_equal(group->rank, rank->rank);
    assert_int_equal(group->world_size, rank->count);
    return group;
}

static void exchange(struct rank *rank)
{
    /* The last is more than NCCL's buffer takes at once. */
    static const size_t sizes[] = {0, 4, 1000, 9 * MIB + 4};
    struct sim_counts before = gpu_counts();
    struct group *group = open_group(rank, 60);
    uint32_t *data = malloc(10 * MIB), *all = malloc(10 * MIB);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        int sender = (int)i % rank->count;
        host_fill(data, sizes[i], (uint32_t)rank->rank);
        ok(group->ops->broadcast(group, data, sizes[i], sender, &call));
        assert_true(host_is_filled(data, sizes[i], (uint32_t)sender));

        size_t words = sizes[i] / 4 / (size_t)rank->count;
        host_fill(data, 4 * words, (uint32_t)rank->rank);
        ok(group->ops->all_gather(group, data, all, 4 * words, &call));
        for (uint32_t other = 0; other < (uint32_t)rank->count; other++)
            assert_true(host_is_filled(all + other * words, 4 * words, other));
    }
    free(data);
    free(all);
    group->ops->close(group);
    assert_driver_clean(before);
}

static void exchange_without_blocking(struct rank *rank)
{
    gpu.sim_nccl_nonblocking(rank->options.nccl_comm);
    exchange(rank);
}

TEST(bytes_reach_every_rank)
{
    assert_true(run_ranks(1, OVER_NCCL, exchange));
    assert_true(run_ranks(3, OVER_NCCL, exchange));
    assert_true(run_ranks(2, OVER_NCCL, exchange_without_blocking));
    assert_true(run_ranks(3, OVER_CALLBACKS, exchange));
}

static enum { BY_DEADLINE, BY_NCCL, BY_CANCEL } ending;

static void outlive_a_peer(struct rank *rank)
{
    struct group *group = open_group(rank, ending == BY_DEADLINE ? 0.2 : 600);
    if (rank->rank == 1) {
        if (ending == BY_NCCL)
            gpu.sim_nccl_break(rank->options.nccl_comm, ncclRemoteError);
        _exit(0);
    }
    char byte = 0;
    struct cancel cancel = {.requested = ending == BY_CANCEL};
    expect(ending == BY_DEADLINE ? S3CKPT_TIMEOUT
           : ending == BY_NCCL   ? S3CKPT_DEVICE
                                 : S3CKPT_CANCELLED,
           group->ops->broadcast(group, &byte, 1, 1, &(struct call){.cancel = &cancel, .error = &error}));
    expect_message(S3CKPT_DEVICE, "out of step", group->ops->broadcast(group, &byte, 1, 0, &call));
    group->ops->close(group);
}

TEST(the_wait_for_a_dead_peer_ends)
{
    for (ending = BY_DEADLINE; ending <= BY_CANCEL; ending++)
        assert_true(run_ranks(2, OVER_NCCL, outlive_a_peer));
}

static void fail_each_driver_call(struct rank *rank)
{
    for (uint64_t nth = 1;; nth++) {
        gpu.sim_reset(nth);
        struct sim_counts before = gpu_counts();
        gpu.sim_fail(nth, SIM_FAIL_ONCE);
        struct group *group;
        uint64_t gathered = 0;
        s3ckpt_status status = group_open_nccl(&group, rank->options.nccl_comm, 60, &error);
        if (status == S3CKPT_OK) {
            status = group->ops->all_gather(group, &nth, &gathered, sizeof nth, &call);
            group->ops->close(group);
        }
        assert_true(status == S3CKPT_OK ? gathered == nth : status == S3CKPT_DEVICE);
        assert_driver_clean(before);
        if (!gpu_counts().failed) {
            assert_true(status == S3CKPT_OK && nth > 20);
            return;
        }
    }
}

TEST(any_driver_call_may_fail)
{
    assert_true(run_ranks(1, OVER_NCCL, fail_each_driver_call));
}

TEST(a_communicator_without_a_loaded_nccl_is_refused)
{
    struct group *group;
    expect_message(S3CKPT_INVALID, "s3ckpt_collective", group_open_nccl(&group, &group, 1, &error));
}

static int refuse(void *user, void *data, size_t size, int from_rank)
{
    (void)data, (void)size, (void)from_rank;
    return ++*(int *)user;
}

TEST(a_failed_callback_is_not_called_again)
{
    struct group *group;
    int calls = 0;
    expect(S3CKPT_INVALID, group_open_callbacks(&group, &S3CKPT_COLLECTIVE(.user = &calls), 0, 2, &error));
    ok(group_open_callbacks(&group, &S3CKPT_COLLECTIVE(.user = &calls, .broadcast = refuse), 0, 2, &error));
    assert_null(group->ops->all_gather);
    expect_message(S3CKPT_DEVICE, "returned 1", group->ops->broadcast(group, &calls, 1, 0, &call));
    expect_message(S3CKPT_DEVICE, "out of step", group->ops->broadcast(group, &calls, 1, 0, &call));
    assert_int_equal(calls, 1);
    group->ops->close(group);
}

int main(void)
{
    unsetenv("S3CKPT_TEST_GPU");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_reach_every_rank),
        cmocka_unit_test(the_wait_for_a_dead_peer_ends),
        cmocka_unit_test(any_driver_call_may_fail),
        cmocka_unit_test(a_communicator_without_a_loaded_nccl_is_refused),
        cmocka_unit_test(a_failed_callback_is_not_called_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
