/*
 * Data-parallel training on several GPUs of one node, with replicated weights and momentum sharded as in
 * ZeRO. Run it again with more steps, on any number of ranks, and it resumes.
 *
 *     make cuda-example && build/examples/cuda_nccl s3://bucket/run RANKS STEPS
 */
#include <cuda.h>
#include <inttypes.h>
#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <s3ckpt.h>

enum { ROWS = 1000, COLUMNS = 501, WEIGHTS = ROWS * COLUMNS, SAVE_EVERY = 10 };

/* target = a * target + b * source. The driver compiles it, so this file needs only a C compiler. */
static const char blend_ptx[] =
    ".version 6.0\n.target sm_50\n.address_size 64\n"
    ".visible .entry blend(.param .u64 target, .param .u64 count, .param .f32 a,\n"
    "                      .param .u64 source, .param .f32 b) {\n"
    "  .reg .u32 %r<3>; .reg .u64 %d<4>; .reg .f32 %f<4>; .reg .pred outside;\n"
    "  mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x;\n"
    "  mad.lo.u32 %r0, %r0, %r1, %r2; cvt.u64.u32 %d0, %r0;\n"
    "  ld.param.u64 %d1, [count]; setp.ge.u64 outside, %d0, %d1; @outside ret;\n"
    "  ld.param.u64 %d2, [target]; mad.lo.u64 %d2, %d0, 4, %d2; ld.f32 %f0, [%d2];\n"
    "  ld.param.u64 %d3, [source]; mad.lo.u64 %d3, %d0, 4, %d3; ld.f32 %f1, [%d3];\n"
    "  ld.param.f32 %f2, [a]; ld.param.f32 %f3, [b];\n"
    "  mul.f32 %f0, %f0, %f2; fma.rn.f32 %f0, %f1, %f3, %f0; st.f32 [%d2], %f0;\n"
    "  ret;\n"
    "}\n";

struct trainer {
    int rank, ranks;
    CUstream stream;
    CUfunction blend;
    ncclComm_t comm;
    size_t shard, padded; /* elements of this rank's shard, and of all shards together */
    float *weights, *gradient, *momentum, *data;
};

static s3ckpt_error error;

static void check(int result, const char *call)
{
    if (result != 0) {
        fprintf(stderr, "%s failed with %d. %s\n", call, result, error.message);
        exit(1);
    }
}
#define CHECK(call) check((int)(call), #call)

/* An array on the GPU whose element i is scale * (i % 7). */
static float *array(size_t count, float scale)
{
    union {
        CUdeviceptr address;
        float *pointer;
    } device;
    float *host = malloc(count * sizeof *host);
    CHECK(host == NULL);
    for (size_t i = 0; i < count; i++)
        host[i] = scale * (float)(i % 7);
    CHECK(cuMemAlloc(&device.address, count * sizeof *host));
    CHECK(cuMemcpyHtoD(device.address, host, count * sizeof *host));
    CHECK(cuStreamSynchronize(NULL));
    free(host);
    return device.pointer;
}

static void set_up(struct trainer *t, ncclUniqueId id)
{
    int gpus;
    CUdevice device;
    CUcontext context;
    CUmodule module;
    CHECK(cuInit(0));
    CHECK(cuDeviceGetCount(&gpus));
    CHECK(cuDeviceGet(&device, t->rank % gpus));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuStreamCreate(&t->stream, CU_STREAM_NON_BLOCKING));
    CHECK(cuModuleLoadData(&module, blend_ptx));
    CHECK(cuModuleGetFunction(&t->blend, module, "blend"));
    CHECK(ncclCommInitRank(&t->comm, t->ranks, id, t->rank));

    t->shard = (WEIGHTS + (size_t)t->ranks - 1) / (size_t)t->ranks;
    t->padded = t->shard * (size_t)t->ranks;
    t->weights = array(t->padded, 0);
    t->gradient = array(t->padded, 0);
    t->momentum = array(t->shard, 0);
    t->data = array(t->padded, (float)(2 * t->rank + 1) / (float)t->ranks);
}

static void blend(struct trainer *t, float *target, uint64_t count, float a, float *source, float b)
{
    void *arguments[] = {&target, &count, &a, &source, &b};
    CHECK(cuLaunchKernel(t->blend, (unsigned)(count / 256 + 1), 1, 1, 256, 1, 1, 0, t->stream, arguments,
                         NULL));
}

/* The loss is the squared distance from each rank's data. This only reads the weights. */
static void forward_and_backward(struct trainer *t)
{
    blend(t, t->gradient, t->padded, 0, t->weights, 1);
    blend(t, t->gradient, t->padded, 1, t->data, -1);
    CHECK(ncclAllReduce(t->gradient, t->gradient, t->padded, ncclFloat32, ncclSum, t->comm, t->stream));
}

static void update(struct trainer *t)
{
    size_t mine = (size_t)t->rank * t->shard;
    blend(t, t->momentum, t->shard, 0.9F, t->gradient + mine, 1 / (float)t->ranks);
    blend(t, t->weights + mine, t->shard, 1, t->momentum, -0.01F);
    CHECK(ncclAllGather(t->weights + mine, t->weights, t->shard, ncclFloat32, t->comm, t->stream));
}

static void train(struct trainer *t, const char *url, int64_t last)
{
    s3ckpt_root *root;
    s3ckpt_state *state;
    int64_t step = 0;
    CHECK(s3ckpt_open(&root, url, &S3CKPT_OPTIONS(.keep = 3, .nccl_comm = t->comm), &error));
    CHECK(s3ckpt_state_new(&state));
    s3ckpt_add_tensor(state, "weights",
                      &S3CKPT_TENSOR(.data = t->weights, .dtype = S3CKPT_F32, .ndim = 2,
                                     .shape = {ROWS, COLUMNS}, .replica = t->rank, .replicas = t->ranks));
    s3ckpt_add_tensor(state, "momentum",
                      &S3CKPT_TENSOR(.data = t->momentum, .dtype = S3CKPT_F32, .ndim = 2,
                                     .shape = {ROWS, COLUMNS},
                                     .flat = S3CKPT_RANGE(t->rank * (int64_t)t->shard, (int64_t)t->shard)));
    CHECK(s3ckpt_resume(root, state, t->stream, &step, &error));
    CHECK(s3ckpt_reserve(root, state, &error));
    if (t->rank == 0)
        printf("starting at step %" PRId64 "\n", step);

    while (step < last) {
        forward_and_backward(t);
        CHECK(s3ckpt_fence(root, t->stream, &error));
        update(t);
        if (++step % SAVE_EVERY == 0)
            CHECK(s3ckpt_save(root, step, state, t->stream, NULL, NULL, &error));
    }
    CHECK(s3ckpt_close(root, &error));
    s3ckpt_state_free(state);

    float weight;
    CHECK(cuStreamSynchronize(t->stream));
    CHECK(cuMemcpyDtoH(&weight, (CUdeviceptr)(t->weights + WEIGHTS - 1), sizeof weight));
    if (t->rank == 0)
        printf("step %" PRId64 ": the last weight is %.9g\n", step, (double)weight);
    CHECK(ncclCommDestroy(t->comm));
}

/* Stands in for a launcher: forks the other ranks before CUDA starts, and passes them NCCL's id through a
 * pipe. */
static ncclUniqueId launch(struct trainer *t)
{
    int ends[2];
    CHECK(pipe(ends));
    for (int rank = 1; rank < t->ranks && t->rank == 0; rank++) {
        pid_t child = fork();
        CHECK(child < 0);
        t->rank = child == 0 ? rank : 0;
    }
    ncclUniqueId id;
    if (t->rank == 0) {
        CHECK(ncclGetUniqueId(&id));
        for (int rank = 1; rank < t->ranks; rank++)
            CHECK(write(ends[1], &id, sizeof id) != sizeof id);
    } else {
        CHECK(prctl(PR_SET_PDEATHSIG, SIGTERM));
        close(ends[1]);
        CHECK(read(ends[0], &id, sizeof id) != sizeof id);
    }
    return id;
}

int main(int argc, char **argv)
{
    struct trainer trainer = {.ranks = argc == 4 ? atoi(argv[2]) : 0};
    if (trainer.ranks < 1) {
        fprintf(stderr, "usage: %s ROOT RANKS STEPS\n", argv[0]);
        return 2;
    }
    set_up(&trainer, launch(&trainer));
    train(&trainer, argv[1], atoll(argv[3]));
    int status = 0;
    while (status == 0 && wait(&status) > 0)
        continue;
    return status != 0;
}
