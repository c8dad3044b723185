/*
 * gpu_bench ROOT [MIB] | --describe
 * The rate of a save's snapshot beside one large pinned copy, and the time that a training loop loses per
 * save.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/size.h"
#include "device/device.h"
#include "test/support/gpu.h"

enum { TENSORS = 256, ROUNDS = 3, SYNCS_PER_STEP = 10 };
#define STEP_SECONDS 0.5

static s3ckpt_error error;
static s3ckpt_root *root;
static s3ckpt_state *state;
static CUstream stream;
static char *memory;
static size_t size;
static int64_t step;

static void check(s3ckpt_status status)
{
    if (status != S3CKPT_OK) {
        fprintf(stderr, "gpu_bench: %s\n", error.message);
        exit(1);
    }
}

static int by_value(const void *a, const void *b)
{
    return COMPARE(*(const double *)a, *(const double *)b);
}

/* Of the time until the stream has run dry. Uploads end between the rounds, untimed. */
static double median_seconds(void (*work)(void *), void *argument)
{
    double seconds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        double start = clock_now();
        work(argument);
        GPU(cuStreamSynchronize, stream);
        seconds[round] = clock_now() - start;
        check(s3ckpt_flush(root, &error));
    }
    sort_items(seconds, ROUNDS, sizeof *seconds, by_value);
    return seconds[ROUNDS / 2];
}

static void copy_all(void *pinned)
{
    GPU(cuMemcpyDtoHAsync_v2, pinned, (uintptr_t)memory, size, stream);
}

static double bare_copy_seconds(void)
{
    void *pinned = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct devices *devices = devices_new();
    check(pinned == MAP_FAILED || !devices ? fail_memory(&error)
                                           : device_pin(devices, 0, pinned, size, &error));
    double seconds = median_seconds(copy_all, pinned);
    device_unpin(devices, 0, pinned);
    devices_free(devices);
    munmap(pinned, size);
    return seconds;
}

struct loop {
    bool save, compute;
    s3ckpt_save_options options;
};

/* Reads a loss back several times a step, since such reads queue behind the snapshot's copies. */
static void one_step(void *argument)
{
    const struct loop *loop = argument;
    if (loop->save)
        check(s3ckpt_save(root, ++step, state, stream, &loop->options, NULL, &error));
    for (int i = 0; loop->compute && i < SYNCS_PER_STEP; i++) {
        float loss;
        gpu_spin(STEP_SECONDS / SYNCS_PER_STEP, stream);
        gpu_read(&loss, memory, sizeof loss, stream);
    }
    check(s3ckpt_fence(root, stream, &error));
}

static void describe_state(void)
{
    check(s3ckpt_state_new(&state));
    for (size_t i = 0; i < TENSORS; i++) {
        char name[16];
        text_print(name, sizeof name, "t%zu", i);
        s3ckpt_add_bytes(state, name, memory + i * (size / TENSORS), size / TENSORS, 0);
    }
}

int main(int argc, char **argv)
{
    char driver[256];
    size = (argc > 2 ? strtoul(argv[2], NULL, 10) : 4096) * MIB;
    if (argc < 2 || size == 0) {
        fputs("usage: gpu_bench ROOT [MIB] | --describe\n", stderr);
        return 2;
    }
    gpu_start();
    s3ckpt_status found = device_describe(driver, sizeof driver, &error);
    if (found == S3CKPT_NOT_FOUND) {
        printf("skipped: %s\n", error.message);
        return 0;
    }
    check(found);
    if (strcmp(argv[1], "--describe") == 0)
        return puts(driver) < 0;
    stream = gpu_stream_new();
    memory = gpu_alloc(size);
    gpu_fill(memory, size, 1, stream);
    describe_state();
    check(s3ckpt_open(&root, argv[1], &S3CKPT_OPTIONS(.keep = 1, .memory_budget = 2 * size + GIB), &error));

    double bare = bare_copy_seconds(), start = clock_now();
    check(s3ckpt_reserve(root, state, &error));
    double reserve = clock_now() - start;
    s3ckpt_save_options direct = S3CKPT_SAVE_OPTIONS(), spare = direct;
    check(s3ckpt_spare_size(root, state, 0, &spare.spare_size, &error));
    spare.spare = gpu_alloc(spare.spare_size);
    double snapshot = median_seconds(one_step, &(struct loop){true, false, direct});
    double brief = median_seconds(one_step, &(struct loop){true, false, spare});
    double plain = median_seconds(one_step, &(struct loop){.compute = true});
    double saving = median_seconds(one_step, &(struct loop){true, true, direct});
    double draining = median_seconds(one_step, &(struct loop){true, true, spare});
    check(s3ckpt_close(root, &error));
    s3ckpt_state_free(state);

    double gigabytes = (double)size / 1e9;
    printf("%s; %.2f GB in %d pieces; medians of %d\n", driver, gigabytes, TENSORS, ROUNDS);
    printf("one pinned copy            %8.2f GB/s\n", gigabytes / bare);
    printf("save, then fence           %8.2f GB/s, %.2f of that\n", gigabytes / snapshot, bare / snapshot);
    printf("lost from a %.2f s step    %8.1f ms\n", plain, 1e3 * (saving - plain));
    printf("save into spare memory     %8.1f ms\n", 1e3 * brief);
    printf("lost while that drains     %8.1f ms\n", 1e3 * (draining - plain));
    printf("pinning, once              %8.1f ms\n", 1e3 * reserve);
    return 0;
}
