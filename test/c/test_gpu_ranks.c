/*
 * Several ranks with a GPU each, through the public API: replicated tensors are fetched once and passed over
 * NCCL or callbacks. With S3CKPT_TEST_GPU=real it runs on hardware, as far as there are GPUs and a
 * libnccl.so.2.
 */
#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

#include "test/support/gpu_model.h"
#include "test/support/gpu_ranks.h"
#include "test/support/gpu_test.h"

enum { ROWS = 1300, COLUMNS = 2048, SIZE = 4 * ROWS * COLUMNS, SHARD = 1 << 18, BIAS = 4000, STALE = 99 };

static const char *url;
static int gpus;

/* How the ranks of one test differ from plain data parallelism. */
static struct cast {
    int ranks;
    enum transport transport;
    uint64_t budget;
    int groups;       /* of replicas, each holding other rows of the weights */
    int odd_rank;     /* if not 0, it asks for no bias */
    bool drift;       /* each rank's bias is its own */
    int planes;       /* if not 0, rank 0 saves this many planes, and each group restores a slice of each */
    double downloads; /* of the weights, over all ranks */
} cast;

struct trainer {
    struct rank *rank;
    s3ckpt_root *root;
    CUstream stream;
    uint32_t *weights, *shard, bias[BIAS / 4];
    int64_t step, first_row, rows;
    uint64_t progress;
    struct sim_counts before;
};

static void on_progress(void *user, uint64_t done, uint64_t total)
{
    struct trainer *t = user;
    assert_in_range(done, t->progress, total);
    t->progress = done == total ? 0 : done;
}

static void begin(struct trainer *t, struct rank *rank, double timeout)
{
    int groups = MAX(cast.groups, 1);
    *t = (struct trainer){.rank = rank, .before = gpu_counts(), .rows = ROWS / MAX(cast.planes, 1) / groups};
    t->first_row = rank->rank % groups * t->rows;
    t->stream = gpu_stream_new();
    t->weights = gpu_alloc(SIZE);
    t->shard = gpu_alloc(SHARD);
    s3ckpt_options options = rank->options;
    options.memory_budget = cast.budget;
    options.compression = S3CKPT_COMPRESS_OFF;
    options.timeout_seconds = timeout;
    options.user = t;
    options.progress = rank->options.progress;
    ok(s3ckpt_open(&t->root, url, &options, &error));
}

static void end(struct trainer *t)
{
    ok(s3ckpt_close(t->root, &error));
    gpu_free(t->weights);
    gpu_free(t->shard);
    GPU(cuStreamDestroy_v2, t->stream);
    assert_driver_clean(t->before);
}

static uint32_t bias_version(const struct trainer *t, uint32_t version)
{
    return version + (cast.drift ? 100 * (uint32_t)t->rank->rank : 0);
}

static void set(struct trainer *t, uint32_t version)
{
    gpu_fill(t->weights, SIZE, version, t->stream);
    gpu_fill(t->shard, SHARD, version + 100 * (uint32_t)t->rank->rank, t->stream);
    host_fill(t->bias, BIAS, bias_version(t, version));
    t->step = version;
}

static void add_weights(s3ckpt_state *state, const struct trainer *t, bool saving)
{
    int rank = t->rank->rank, groups = MAX(cast.groups, 1), planes = MAX(cast.planes, 1);
    s3ckpt_tensor tensor = S3CKPT_TENSOR(.data = t->weights, .dtype = S3CKPT_U32, .ndim = 3,
                                         .shape = {planes, ROWS / planes, COLUMNS},
                                         .strides = S3CKPT_DIMS(ROWS / planes * COLUMNS, COLUMNS, 1));
    s3ckpt_tensor slice = tensor;
    slice.data = t->weights + t->first_row * COLUMNS;
    slice.offset = S3CKPT_DIMS(0, t->first_row, 0);
    slice.extent = S3CKPT_DIMS(planes, t->rows, COLUMNS);
    slice.replica = rank / groups;
    slice.replicas = t->rank->count / groups;
    bool whole = saving && cast.planes;
    if (!whole || rank == 0)
        s3ckpt_add_tensor(state, "weights", whole ? &tensor : &slice);
}

/* Odd ranks add the entries in another order. */
static s3ckpt_state *describe(struct trainer *t, bool saving, bool with_bias)
{
    int rank = t->rank->rank, count = t->rank->count;
    s3ckpt_state *state;
    ok(s3ckpt_state_new(&state));
    for (int i = 0; i < 2; i++) {
        if (i == rank % 2)
            add_weights(state, t, saving);
        else if (with_bias)
            s3ckpt_add_tensor(state, "bias",
                              &S3CKPT_TENSOR(.data = t->bias, .dtype = S3CKPT_U8, .ndim = 1, .shape = {BIAS},
                                             .replica = rank, .replicas = count));
    }
    s3ckpt_add_bytes(state, "shard", t->shard, SHARD, S3CKPT_PER_RANK);
    s3ckpt_add_int(state, "step", &t->step);
    return state;
}

static void save(struct trainer *t, uint32_t step)
{
    s3ckpt_state *state = describe(t, true, true);
    set(t, step);
    ok(s3ckpt_save(t->root, step, state, t->stream, NULL, NULL, &error));
    ok(s3ckpt_fence(t->root, t->stream, &error));
    set(t, STALE);
    ok(s3ckpt_flush(t->root, &error));
    s3ckpt_state_free(state);
}

/* A success must have restored `expected` in full. */
static s3ckpt_status restore(struct trainer *t, bool fallback, uint32_t expected)
{
    bool with_bias = !cast.odd_rank || t->rank->rank != cast.odd_rank;
    s3ckpt_state *state = describe(t, false, with_bias);
    set(t, STALE);
    t->progress = 0;
    s3ckpt_restore_options options = S3CKPT_RESTORE_OPTIONS(.fallback = fallback);
    s3ckpt_status status = s3ckpt_restore(t->root, S3CKPT_LATEST, state, t->stream, &options, NULL, &error);
    s3ckpt_state_free(state);
    if (status != S3CKPT_OK)
        return status;
    assert_int_equal(t->step, expected);
    assert_int_equal(t->progress, 0);
    for (int64_t row = t->first_row; row < ROWS; row += ROWS / MAX(cast.planes, 1))
        assert_true(gpu_is_filled(t->weights + row * COLUMNS, (size_t)t->rows * COLUMNS * 4,
                                  FILL_WORD(expected, row * COLUMNS), t->stream));
    assert_true(gpu_is_filled(t->shard, SHARD, expected + 100 * (uint32_t)t->rank->rank, t->stream));
    assert_true(host_is_filled(t->bias, BIAS, bias_version(t, with_bias ? expected : STALE)));
    return status;
}

static void play(struct cast wanted, void (*body)(struct rank *))
{
    if (gpus == 0)
        skip_because("there is no GPU, or libnccl.so.2 cannot be loaded; give its path in S3CKPT_TEST_NCCL");
    /* NCCL refuses two ranks on one GPU. */
    if (gpu_is_real() && wanted.transport == OVER_NCCL && wanted.ranks > gpus)
        skip_because("it needs %d GPUs", wanted.ranks);
    cast = wanted;
    url = scratch_root();
    bool passed = run_ranks(cast.ranks, cast.transport, body);
    scratch_root_remove();
    assert_true(passed);
}

static void round_trip(struct rank *rank)
{
    struct trainer t;
    rank->options.progress = on_progress;
    begin(&t, rank, 0);
    uint64_t allocations = gpu_counts().device_allocations;
    save(&t, 1);
    assert_int_equal(gpu_counts().device_allocations, allocations);
    ok(restore(&t, false, 1));
    *rank->tally += s3ckpt_restore_report(t.root)->stored_bytes;
    ranks_meet();
    /* Beside the weights, each rank reads its shard and a few small things. */
    uint64_t least = (uint64_t)(cast.downloads * SIZE) + (uint64_t)rank->count * SHARD;
    assert_in_range(*rank->tally, least, least + (uint64_t)rank->count * (BIAS + 100));
    end(&t);
}

TEST(one_rank_saves_and_restores_over_nccl)
{
    play((struct cast){1, OVER_NCCL, .downloads = 1}, round_trip);
}

TEST(replicated_bytes_are_fetched_once_over_nccl)
{
    play((struct cast){2, OVER_NCCL, .downloads = 1}, round_trip);
}

TEST(replicated_bytes_are_fetched_once_over_callbacks)
{
    play((struct cast){3, OVER_CALLBACKS, .downloads = 1}, round_trip);
    play((struct cast){2, OVER_BROADCAST_ONLY, .downloads = 1}, round_trip);
}

TEST(the_smallest_pool_shares_in_many_rounds)
{
    play((struct cast){3, OVER_NCCL, .budget = 4 * MIB, .downloads = 1}, round_trip);
}

TEST(each_group_of_replicas_fetches_its_rows_once)
{
    play((struct cast){4, OVER_NCCL, .groups = 2, .downloads = 1}, round_trip);
}

/* The bias goes to a team of replicas, after the rounds of the slices. */
TEST(slices_of_planes_are_fetched_once_with_or_without_replicas)
{
    play((struct cast){4, OVER_NCCL, .groups = 2, .planes = 13, .downloads = 1}, round_trip);
    play((struct cast){5, OVER_CALLBACKS, .budget = 4 * MIB, .groups = 5, .planes = 2, .downloads = 1},
         round_trip);
}

TEST(groups_too_small_for_a_broadcast_read_for_themselves)
{
    play((struct cast){10, OVER_CALLBACKS, .groups = 5, .downloads = 2}, round_trip);
}

TEST(a_rank_whose_state_differs_reads_for_itself)
{
    play((struct cast){3, OVER_NCCL, .odd_rank = 1, .downloads = 2}, round_trip);
}

TEST(each_rank_gets_its_own_small_copy_and_the_rest_is_still_shared)
{
    play((struct cast){3, OVER_CALLBACKS, .drift = true, .downloads = 1}, round_trip);
}

/* In the first data object that is large enough to hold the weights. */
static void flip_a_stored_byte(void)
{
    char pattern[4096];
    glob_t found;
    text_print(pattern, sizeof pattern, "%s/2steps/*/data/*", url);
    assert_int_equal(glob(pattern, 0, NULL, &found), 0);
    char **path = found.gl_pathv;
    for (struct stat about; *path && stat(*path, &about) == 0 && about.st_size < SIZE / 4;)
        path++;
    assert_non_null(*path);
    FILE *file = fopen(*path, "r+b");
    assert_int_equal(fseek(file, -(long)MIB, SEEK_END), 0);
    int byte = fgetc(file);
    assert_int_equal(fseek(file, -1, SEEK_CUR), 0);
    fputc(~byte, file);
    assert_int_equal(fclose(file), 0);
    globfree(&found);
}

static void meet_damage(struct rank *rank)
{
    struct trainer t;
    begin(&t, rank, 0);
    save(&t, 1);
    save(&t, 2);
    if (rank->rank == 0)
        flip_a_stored_byte();
    ranks_meet();
    expect_message(S3CKPT_DAMAGED, "\"weights\"", restore(&t, false, 2));
    ok(restore(&t, true, 1));
    end(&t);
}

TEST(damage_that_one_rank_meets_fails_all_and_all_fall_back)
{
    if (gpu_is_real())
        skip();
    play((struct cast){3, OVER_NCCL, .budget = 4 * MIB}, meet_damage);
    play((struct cast){2, OVER_NCCL, .budget = 4 * MIB, .groups = 2, .planes = 13}, meet_damage);
}

static void fail_driver_calls_of_one_rank(struct rank *rank)
{
    struct trainer t;
    begin(&t, rank, 0);
    save(&t, 1);
    uint64_t nth = 0, failures = 0;
    for (bool fired = true; fired; ranks_meet()) {
        gpu.sim_reset(nth += sweep_size(23, 11, 1));
        gpu.sim_fail(rank->rank == 1 ? nth : 0, SIM_FAIL_ONCE);
        s3ckpt_status status = restore(&t, false, 1);
        assert_true(status == S3CKPT_OK || (status == S3CKPT_DEVICE && error.rank == 1));
        assert_int_equal(gpu_counts().violations, 0);
        failures += status != S3CKPT_OK;
        rank->tally[rank->rank] = (uint64_t)status << 1 | gpu_counts().failed;
        ranks_meet();
        assert_int_equal(rank->tally[0] >> 1, rank->tally[1] >> 1);
        fired = rank->tally[1] & 1;
    }
    assert_true(failures >= 3);
    gpu.sim_reset(0);
    end(&t);
}

TEST(a_driver_failure_on_one_rank_fails_all_and_leaves_them_in_step)
{
    if (gpu_is_real())
        skip();
    play((struct cast){2, OVER_CALLBACKS, .budget = 4 * MIB}, fail_driver_calls_of_one_rank);
    play((struct cast){2, OVER_CALLBACKS, .budget = 4 * MIB, .groups = 2, .planes = 13},
         fail_driver_calls_of_one_rank);
}

static s3ckpt_collective honest;

static int garble(void *user, void *data, size_t size, int from_rank)
{
    int result = honest.broadcast(user, data, size, from_rank);
    if (size > MIB && from_rank == 0)
        ((char *)data)[1000] ^= 1;
    return result;
}

static void receive_garbled(struct rank *rank)
{
    struct trainer t;
    honest = *rank->options.collective;
    s3ckpt_collective faulty = S3CKPT_COLLECTIVE(.broadcast = garble, .all_gather = honest.all_gather);
    if (rank->rank == 1)
        rank->options.collective = &faulty;
    begin(&t, rank, 0);
    save(&t, 1);
    expect_message(S3CKPT_DEVICE, "changed on its way", restore(&t, true, 1));
    end(&t);
}

TEST(bytes_that_change_between_ranks_are_caught)
{
    play((struct cast){.ranks = 2, .transport = OVER_CALLBACKS}, receive_garbled);
}

static void die_half_way(void *user, uint64_t done, uint64_t total)
{
    (void)user;
    if (done > total / 2)
        _exit(0);
}

static void lose_a_peer(struct rank *rank)
{
    struct trainer t;
    begin(&t, rank, 0);
    save(&t, 1);
    ok(s3ckpt_close(t.root, &error));
    rank->options.timeout_seconds = 1.5;
    rank->options.progress = rank->rank == 1 ? die_half_way : NULL;
    ranks_meet();
    ok(s3ckpt_open(&t.root, url, &rank->options, &error));
    expect_message(S3CKPT_TIMEOUT, "another rank has died", restore(&t, false, 1));
    ok(s3ckpt_close(t.root, &error));
}

TEST(a_peer_that_dies_during_a_restore_ends_it_at_the_deadline)
{
    if (gpu_is_real())
        skip();
    play((struct cast){.ranks = 2, .transport = OVER_NCCL}, lose_a_peer);
}

static void close_behind_a_hung_kernel(struct rank *rank)
{
    struct trainer t;
    begin(&t, rank, 0);
    gpu.sim_hang(true);
    gpu_spin(1, t.stream);
    ok(s3ckpt_close(t.root, &error));
    t.root = NULL;
    assert_true(gpu_counts().registrations > t.before.registrations);
    gpu.sim_hang(false);
    while (gpu_counts().contexts > t.before.contexts)
        usleep(1000);
    end(&t);
}

TEST(closing_does_not_wait_to_free_nccls_buffers_behind_a_kernel_that_hangs)
{
    if (gpu_is_real())
        skip();
    play((struct cast){.ranks = 1, .transport = OVER_NCCL}, close_behind_a_hung_kernel);
}

static bool old_driver;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
void *__real_dlsym(void *library, const char *name), *__wrap_dlsym(void *library, const char *name);

void *__wrap_dlsym(void *library, const char *name)
{
    return old_driver && strcmp(name, "cuCtxRecordEvent") == 0 ? NULL : __real_dlsym(library, name);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

/* The library is never told of the stream, and one rank at a time is late with its gradients. */
static void ask_behind_an_all_reduce(struct rank *rank)
{
    struct trainer t;
    begin(&t, rank, 60);
    for (int turn = 0; turn < 12; turn++) {
        bool any;
        if (gpu.sim_reset)
            gpu.sim_reset(2 * (uint64_t)turn + (uint64_t)rank->rank);
        gpu_spin(turn % rank->count == rank->rank ? 0.02 : 0, t.stream);
        GPU(ncclAllReduce, t.shard, t.shard, SHARD / 4, ncclFloat32, ncclSum, rank->options.nccl_comm,
            t.stream);
        ok(s3ckpt_any_rank(t.root, rank->rank == 0 && turn % 2, &any, &error));
        assert_int_equal(any, turn % 2);
        if (gpu.sim_hold)
            gpu.sim_hold(true);
        GPU(cuStreamQuery, t.stream);
    }
    if (gpu.sim_hold)
        gpu.sim_hold(false);
    end(&t);
}

TEST(collectives_follow_the_trainers_own_with_a_new_driver_and_an_old_one)
{
    for (int old = 0; old <= 1; old++) {
        old_driver = old;
        play((struct cast){.ranks = 2, .transport = OVER_NCCL}, ask_behind_an_all_reduce);
    }
    old_driver = false;
}

int main(void)
{
    gpus = ranks_count_gpus();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_rank_saves_and_restores_over_nccl),
        cmocka_unit_test(replicated_bytes_are_fetched_once_over_nccl),
        cmocka_unit_test(replicated_bytes_are_fetched_once_over_callbacks),
        cmocka_unit_test(the_smallest_pool_shares_in_many_rounds),
        cmocka_unit_test(each_group_of_replicas_fetches_its_rows_once),
        cmocka_unit_test(slices_of_planes_are_fetched_once_with_or_without_replicas),
        cmocka_unit_test(groups_too_small_for_a_broadcast_read_for_themselves),
        cmocka_unit_test(a_rank_whose_state_differs_reads_for_itself),
        cmocka_unit_test(each_rank_gets_its_own_small_copy_and_the_rest_is_still_shared),
        cmocka_unit_test(damage_that_one_rank_meets_fails_all_and_all_fall_back),
        cmocka_unit_test(a_driver_failure_on_one_rank_fails_all_and_leaves_them_in_step),
        cmocka_unit_test(bytes_that_change_between_ranks_are_caught),
        cmocka_unit_test(collectives_follow_the_trainers_own_with_a_new_driver_and_an_old_one),
        cmocka_unit_test(closing_does_not_wait_to_free_nccls_buffers_behind_a_kernel_that_hangs),
        cmocka_unit_test(a_peer_that_dies_during_a_restore_ends_it_at_the_deadline),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
