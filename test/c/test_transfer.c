/* Strided copies, on the host and through the simulated driver, against an element-by-element model. */
#include "base/random.h"
#include "device/device.h"
#include "test/support/gpu_test.h"

enum { ROOM = 1 << 20 };

static unsigned char source[ROOM], expected[ROOM], actual[ROOM];
static uint64_t counter;

static int64_t below(int64_t limit)
{
    return (int64_t)(hash_mix(++counter) % (uint64_t)limit);
}

/* Lays the loops out in a random order, with gaps here and there. Returns the bytes spanned. */
static size_t lay_out(const struct transfer *transfer, int64_t *strides, bool may_repeat)
{
    int order[S3CKPT_MAX_DIMS] = {0};
    bool shuffle = below(2);
    for (int i = 0; i < transfer->ndim; i++) {
        int j = shuffle ? (int)below(i + 1) : i;
        order[i] = order[j];
        order[j] = i;
    }
    int64_t span = (int64_t)transfer->run;
    for (int i = transfer->ndim - 1; i >= 0; i--) {
        span += below(4) == 0 ? below(3) * (int64_t)transfer->run : 0;
        strides[order[i]] = may_repeat && below(12) == 0 ? 0 : span;
        span *= MAX(transfer->count[order[i]], 1);
    }
    return (size_t)span;
}

/* Its addresses are offsets. *size covers both sides. */
static struct transfer random_transfer(size_t *size)
{
    static const size_t runs[] = {1, 2, 4, 8, 16, 3, 4100, 40000};
    struct transfer transfer;
    do {
        transfer = (struct transfer){.to = (uint64_t)below(70),
                                     .from = (uint64_t)below(70),
                                     .run = runs[below(COUNT_OF(runs))],
                                     .ndim = (int)below(S3CKPT_MAX_DIMS + 1)};
        for (int d = 0; d < transfer.ndim; d++)
            transfer.count[d] = below(60) == 0 ? 0 : 1 + below(transfer.ndim <= 2 ? 80 : 4);
        size_t to = lay_out(&transfer, transfer.to_stride, false);
        size_t from = lay_out(&transfer, transfer.from_stride, true);
        *size = MAX(to, from) + 140;
    } while (*size > ROOM / 4);
    return transfer;
}

static void model(const struct transfer *transfer, size_t size)
{
    memset(expected, 0, size);
    memset(actual, 0, size);
    int64_t total = 1;
    for (int d = 0; d < transfer->ndim; d++)
        total *= transfer->count[d];
    for (int64_t i = 0; i < total; i++) {
        uint64_t to = transfer->to, from = transfer->from;
        int64_t rest = i;
        for (int d = 0; d < transfer->ndim; rest /= transfer->count[d++]) {
            to += (uint64_t)(rest % transfer->count[d] * transfer->to_stride[d]);
            from += (uint64_t)(rest % transfer->count[d] * transfer->from_stride[d]);
        }
        memcpy(expected + to, source + from, transfer->run);
    }
}

static struct transfer placed(struct transfer transfer, void *to, const void *from)
{
    transfer.to += (uintptr_t)to;
    transfer.from += (uintptr_t)from;
    return transfer;
}

TEST(host_copies_match_the_model)
{
    for (int i = 0; i < 4000; i++) {
        size_t size;
        struct transfer transfer = random_transfer(&size);
        model(&transfer, size);
        transfer = placed(transfer, actual, source);
        if (i & 1)
            transfer_simplify(&transfer);
        (i & 2 ? transfer_on_host : transfer_on_host_uncached)(&transfer);
        assert_true(memcmp(actual, expected, size) == 0);
    }
}

TEST(contiguous_loops_become_one_run)
{
    struct transfer transfer = {.run = 4,
                                .ndim = 4,
                                .count = {2, 3, 1, 5},
                                .to_stride = {60, 20, 999, 4},
                                .from_stride = {60, 20, 7, 4}};
    transfer_simplify(&transfer);
    assert_int_equal(transfer.ndim, 0);
    assert_int_equal(transfer.run, 120);
}

static void copy_and_settle(struct devices *devices, enum device_direction direction,
                            struct transfer transfer)
{
    ok(device_copy(devices, 0, direction, &transfer, &error));
    assert_true(device_settle(devices, 0, 10));
}

TEST(device_copies_match_the_model)
{
    struct devices *devices = devices_new();
    void *memory = gpu_alloc(ROOM);
    for (int i = 0; i < 1000; i++) {
        size_t size;
        struct transfer transfer = random_transfer(&size);
        model(&transfer, size);
        gpu_write(memory, i & 1 ? source : actual, size, NULL);
        if (i & 1) {
            copy_and_settle(devices, DEVICE_TO_HOST, placed(transfer, actual, memory));
        } else {
            copy_and_settle(devices, HOST_TO_DEVICE, placed(transfer, memory, source));
            gpu_read(actual, memory, size, NULL);
        }
        assert_true(memcmp(actual, expected, size) == 0);
    }
    assert_int_equal(gpu_counts().violations, 0);
    gpu_free(memory);
    devices_free(devices);
}

TEST(strided_copies_take_few_driver_calls)
{
    static const struct {
        struct transfer transfer;
        uint64_t calls;
    } cases[] = {
        /* Columns of a matrix, a box of a cube, a transposed matrix, and rows beyond the pitch limit. */
        {{.run = 64, .ndim = 1, .count = {500}, .to_stride = {64}, .from_stride = {256}}, 1},
        {{.run = 16, .ndim = 2, .count = {40, 30}, .to_stride = {480, 16}, .from_stride = {6400, 64}}, 1},
        {{.run = 4, .ndim = 2, .count = {7, 900}, .to_stride = {3600, 4}, .from_stride = {4, 28}}, 7},
        {{.run = 8, .ndim = 1, .count = {2}, .to_stride = {8}, .from_stride = {3 << 20}}, 2},
    };
    if (gpu_is_real())
        skip();
    struct devices *devices = devices_new();
    void *memory = gpu_alloc(4 * MIB);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        gpu.sim_reset(i);
        copy_and_settle(devices, DEVICE_TO_HOST, placed(cases[i].transfer, actual, memory));
        assert_int_equal(gpu_counts().copies, cases[i].calls);
    }
    gpu_free(memory);
    devices_free(devices);
}

int main(void)
{
    for (size_t i = 0; i < ROOM; i++)
        source[i] = (unsigned char)(1 + below(255));
    if (gpu_start() == 0)
        return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(host_copies_match_the_model),
        cmocka_unit_test(contiguous_loops_become_one_run),
        cmocka_unit_test(device_copies_match_the_model),
        cmocka_unit_test(strided_copies_take_few_driver_calls),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
