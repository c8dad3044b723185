/* This group runs collectives on a borrowed NCCL communicator, which it never aborts or destroys. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/size.h"
#include "device/lane.h"
#include "engine/workers.h"
#include "group/group.h"
#include "group/nccl_calls.h"
#include "group/nccl_types.h"

/* The buffers are allocated at open, so that all ranks cut a message alike and none runs out of memory. */
#define BUFFER_SIZE (8 * MIB)
/* Abandoning a collective breaks the group, so a cancelled call still waits this long for its peers. */
#define CANCEL_GRACE_SECONDS 1.0

struct nccl_group {
    struct group group;
#define X(result, name, ...) result (*name)(__VA_ARGS__);
    NCCL_CALLS(X)
#undef X
    ncclComm_t comm;
    double timeout;
    struct lane lane;
    CUdeviceptr on_device;
    char *on_host; /* This is pinned, because a copy to pageable memory would block on a dead peer. */
    bool pinned, broken;
};

static s3ckpt_status check(const struct nccl_group *self, ncclResult_t result, const char *call,
                           s3ckpt_error *error)
{
    if (result == ncclSuccess)
        return S3CKPT_OK;
    return fail(error, S3CKPT_DEVICE, "%s failed: %s (%d). Run with NCCL_DEBUG=WARN for the cause.", call,
                self->ncclGetErrorString(result), (int)result);
}

/* Waits until NCCL has queued the collective or, with `finished`, until the lane is idle. */
static s3ckpt_status await(struct nccl_group *self, const char *name, bool finished, const struct call *call)
{
    double start = clock_now();
    do {
        ncclResult_t state = ncclSuccess;
        TRY(check(self, self->ncclCommGetAsyncError(self->comm, &state), "ncclCommGetAsyncError",
                  call->error));
        if (state != ncclInProgress) {
            TRY(check(self, state, name, call->error));
            CUresult result = finished ? self->lane.driver->cuStreamQuery(self->lane.stream) : CUDA_SUCCESS;
            if (result != CUDA_ERROR_NOT_READY)
                return driver_check(self->lane.driver, result, name, self->lane.ordinal, call->error);
        }
        if (clock_now() - start > CANCEL_GRACE_SECONDS)
            TRY(cancel_check(call->cancel, call->error));
    } while (lane_pause(start, self->timeout));
    return fail(call->error, S3CKPT_TIMEOUT,
                "%s did not finish within %g s on rank %d: another rank has died or has not made this call. "
                "Abort the communicator and restart the job.",
                name, self->timeout, self->group.rank);
}

/*
 * The collectives of one GPU need the same order on every rank, whichever communicators and streams they use,
 * or they can deadlock. So ours wait for all that the trainer has queued. An older driver can only block the
 * host for that.
 */
static s3ckpt_status follow_trainer(const struct lane *lane, s3ckpt_error *error)
{
    if (!lane->driver->cuCtxRecordEvent)
        return driver_check(lane->driver, lane->driver->cuCtxSynchronize(), "cuCtxSynchronize", lane->ordinal,
                            error);
    CUevent event;
    TRY(LANE_CALL(lane, error, cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
    s3ckpt_status status = LANE_CALL(lane, error, cuCtxRecordEvent, lane->context, event);
    if (status == S3CKPT_OK)
        status = LANE_CALL(lane, error, cuStreamWaitEvent, lane->stream, event, 0);
    lane->driver->cuEventDestroy_v2(event);
    return status;
}

static s3ckpt_status copy(struct nccl_group *self, enum device_direction direction, size_t at, size_t size,
                          s3ckpt_error *error)
{
    uint64_t host = (uintptr_t)self->on_host + at, device = self->on_device + at;
    bool down = direction == DEVICE_TO_HOST;
    struct transfer transfer = {.to = down ? host : device, .from = down ? device : host, .run = size};
    return lane_copy(&self->lane, direction, &transfer, error);
}

/* Waits for a collective to end, and copies the first `size` bytes of its result to the host buffer. */
static s3ckpt_status finish(struct nccl_group *self, ncclResult_t result, const char *name, size_t size,
                            const struct call *call)
{
    TRY(result == ncclInProgress ? await(self, name, false, call) : check(self, result, name, call->error));
    TRY(copy(self, DEVICE_TO_HOST, 0, size, call->error));
    return await(self, name, true, call);
}

static s3ckpt_status broadcast_pieces(struct nccl_group *self, char *data, size_t size, int from_rank,
                                      const struct call *call)
{
    bool sending = from_rank == self->group.rank;
    void *buffer = host_pointer(self->on_device);
    TRY(follow_trainer(&self->lane, call->error));
    for (size_t at = 0; at < size; at += BUFFER_SIZE) {
        size_t piece = MIN(BUFFER_SIZE, size - at);
        if (sending) {
            memcpy(self->on_host, data + at, piece);
            TRY(copy(self, HOST_TO_DEVICE, 0, piece, call->error));
        }
        ncclResult_t result =
            self->ncclBroadcast(buffer, buffer, piece, ncclUint8, from_rank, self->comm, self->lane.stream);
        TRY(finish(self, result, "ncclBroadcast", sending ? 0 : piece, call));
        if (!sending)
            memcpy(data + at, self->on_host, piece);
    }
    return S3CKPT_OK;
}

static s3ckpt_status gather_pieces(struct nccl_group *self, const char *mine, char *all, size_t size,
                                   const struct call *call)
{
    size_t ranks = (size_t)self->group.world_size, most = BUFFER_SIZE / ranks;
    TRY(follow_trainer(&self->lane, call->error));
    for (size_t at = 0; at < size; at += most) {
        size_t piece = MIN(most, size - at), own = (size_t)self->group.rank * piece;
        memcpy(self->on_host + own, mine + at, piece);
        TRY(copy(self, HOST_TO_DEVICE, own, piece, call->error));
        ncclResult_t result =
            self->ncclAllGather(host_pointer(self->on_device + own), host_pointer(self->on_device), piece,
                                ncclUint8, self->comm, self->lane.stream);
        TRY(finish(self, result, "ncclAllGather", piece * ranks, call));
        for (size_t rank = 0; rank < ranks; rank++)
            memcpy(all + rank * size + at, self->on_host + rank * piece, piece);
    }
    return S3CKPT_OK;
}

static s3ckpt_status broadcast(struct group *group, void *data, size_t size, int from_rank,
                               const struct call *call)
{
    struct nccl_group *self = CONTAINER_OF(group, struct nccl_group, group);
    if (self->broken)
        return group_fail_broken(call->error);
    s3ckpt_status status =
        IN_LANE(&self->lane, call->error, broadcast_pieces(self, data, size, from_rank, call));
    self->broken = status != S3CKPT_OK;
    return status;
}

static s3ckpt_status all_gather(struct group *group, const void *mine, void *all, size_t size,
                                const struct call *call)
{
    struct nccl_group *self = CONTAINER_OF(group, struct nccl_group, group);
    if (self->broken)
        return group_fail_broken(call->error);
    s3ckpt_status status = IN_LANE(&self->lane, call->error, gather_pieces(self, mine, all, size, call));
    self->broken = status != S3CKPT_OK;
    return status;
}

static void free_buffers(struct nccl_group *self)
{
    CUstreamCaptureMode saved;
    bool entered = lane_enter(&self->lane, &saved, NULL) == S3CKPT_OK;
    if (self->on_device)
        self->lane.driver->cuMemFree_v2(self->on_device);
    if (entered)
        lane_leave(&self->lane, saved, S3CKPT_OK);
    if (self->pinned)
        lane_unpin(&self->lane, self->on_host);
    if (self->on_host)
        munmap(self->on_host, BUFFER_SIZE);
}

static void release(void *user, atomic_uint *progress)
{
    struct nccl_group *self = user;
    (void)progress;
    /* A stuck collective may still write to the buffers, and freeing would wait for it, so they leak. */
    if (!self->broken || lane_settle(&self->lane, 0.1))
        free_buffers(self);
    lane_close(&self->lane);
    free(self);
}

static void close_group(struct group *group)
{
    workers_run_unless_stuck(release, CONTAINER_OF(group, struct nccl_group, group), DEVICE_RELEASE_SECONDS);
}

/* Only the copy of NCCL that made the communicator understands it, so none is ever loaded here. */
static s3ckpt_status find_calls(struct nccl_group *self, s3ckpt_error *error)
{
    void *library = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);
    const char *missing = NULL;
#define X(result, name, ...)                                                                                 \
    missing = (self->name = dlsym(library ? library : RTLD_DEFAULT, #name)) ? missing : #name;
    NCCL_CALLS(X)
#undef X
    if (library)
        dlclose(library);
    if (missing)
        return fail(error, S3CKPT_INVALID,
                    "nccl_comm is set, but this process exports no %s. If NCCL is linked statically, pass "
                    "s3ckpt_collective callbacks instead.",
                    missing);
    return S3CKPT_OK;
}

static s3ckpt_status join(struct nccl_group *self, s3ckpt_error *error)
{
    int device = 0;
    TRY(find_calls(self, error));
    TRY(check(self, self->ncclCommCount(self->comm, &self->group.world_size), "ncclCommCount", error));
    TRY(check(self, self->ncclCommUserRank(self->comm, &self->group.rank), "ncclCommUserRank", error));
    TRY(check(self, self->ncclCommCuDevice(self->comm, &device), "ncclCommCuDevice", error));
    return lane_open(&self->lane, device, error);
}

static s3ckpt_status allocate_buffers(struct nccl_group *self, s3ckpt_error *error)
{
    void *mapped = mmap(NULL, BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return fail_memory(error);
    self->on_host = mapped;
    CUstreamCaptureMode saved;
    TRY(lane_enter(&self->lane, &saved, error));
    s3ckpt_status status = lane_pin(&self->lane, mapped, BUFFER_SIZE, error);
    self->pinned = status == S3CKPT_OK;
    if (self->pinned)
        status = LANE_CALL(&self->lane, error, cuMemAlloc_v2, &self->on_device, BUFFER_SIZE);
    if (status != S3CKPT_OK)
        error_append(error, " nccl_comm needs 8 MiB each of GPU and pinned memory; run_id needs neither.");
    return lane_leave(&self->lane, saved, status);
}

s3ckpt_status group_open_nccl(struct group **group, void *comm, double timeout_seconds, s3ckpt_error *error)
{
    static const struct group_ops ops = {broadcast, all_gather, close_group};
    *group = NULL;
    struct nccl_group *self = malloc(sizeof *self);
    if (!self)
        return fail_memory(error);
    *self = (struct nccl_group){.group.ops = &ops, .comm = comm, .timeout = timeout_seconds};
    s3ckpt_status status = join(self, error);
    if (status != S3CKPT_OK) {
        free(self);
        return status;
    }
    status = allocate_buffers(self, error);
    if (status == S3CKPT_OK)
        *group = &self->group;
    else
        close_group(&self->group);
    return status;
}
