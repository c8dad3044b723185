/*
 * A stand-in for NCCL among processes, over shared memory and the simulated driver's streams. As in the real
 * one, a collective whose peer is gone never ends. A call from a second thread, collectives that differ
 * between ranks, and one that overtakes an earlier one on any stream or communicator, are violations.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "test/sim/exports.h"

enum { RANK_LIMIT = 16, SLOT_SIZE = 2 << 20, JOIN_MILLISECONDS = 60000 };
enum operation { BROADCAST, ALL_GATHER, ALL_REDUCE };

struct signature {
    uint64_t operation, size, root;
};

/* In each round every rank fills its slot, and then reads the others'. */
struct board {
    atomic_int joined, failure;
    struct slot {
        atomic_uint_least64_t written, read;
        struct signature signature;
        char bytes[SLOT_SIZE];
    } slots[RANK_LIMIT];
};

struct collective {
    ncclComm_t comm;
    struct signature signature;
    const char *send;
    char *receive;
    CUstream stream;
    size_t done;
    uint64_t number;
};

static atomic_uint_least64_t enqueued, ended;

struct ncclComm {
    struct board *board;
    int rank, count, device;
    pthread_t thread;
    uint64_t round;
    bool nonblocking;
    struct collective *unqueued;
    int polls;
};

static bool all_reached(ncclComm_t comm, bool written, uint64_t round)
{
    for (int i = 0; i < comm->count; i++)
        if (atomic_load(written ? &comm->board->slots[i].written : &comm->board->slots[i].read) < round)
            return false;
    return true;
}

static void combine(const struct collective *call, char *to, size_t size)
{
    const struct slot *slots = call->comm->board->slots;
    if (call->signature.operation == BROADCAST) {
        memcpy(to, slots[call->signature.root].bytes, size);
        return;
    }
    for (int rank = 0; rank < call->comm->count; rank++) {
        if (call->signature.operation == ALL_GATHER || rank == 0)
            memcpy(to + (size_t)rank * call->signature.size, slots[rank].bytes, size);
        else
            for (size_t i = 0; i < size / sizeof(float); i++)
                ((float *)to)[i] += ((const float *)slots[rank].bytes)[i];
    }
}

static bool run_round(struct collective *call)
{
    ncclComm_t comm = call->comm;
    struct slot *mine = &comm->board->slots[comm->rank];
    size_t total = call->signature.size,
           size = total - call->done < SLOT_SIZE ? total - call->done : SLOT_SIZE;
    if (atomic_load(&mine->written) == comm->round) {
        if (!all_reached(comm, false, comm->round))
            return false;
        mine->signature = call->signature;
        if (call->signature.operation != BROADCAST || call->signature.root == (uint64_t)comm->rank)
            memcpy(mine->bytes, sim_device_bytes(call->send + call->done, size), size);
        atomic_store(&mine->written, comm->round + 1);
    }
    if (!all_reached(comm, true, comm->round + 1) || atomic_load(&comm->board->failure))
        return false;
    for (int i = 0; i < comm->count; i++)
        if (memcmp(&comm->board->slots[i].signature, &call->signature, sizeof call->signature) != 0) {
            sim_violation("ranks make different collectives");
            atomic_store(&comm->board->failure, ncclInvalidUsage);
            return false;
        }
    size_t receives = call->signature.operation == ALL_GATHER ? (size_t)comm->count * total : total;
    combine(call, (char *)sim_device_bytes(call->receive, receives) + call->done, size);
    call->done += size;
    atomic_store(&mine->read, ++comm->round);
    return true;
}

static bool step(void *user)
{
    struct collective *call = user;
    if (call->number > ended) {
        sim_violation("a collective overtakes an earlier one");
        abort();
    }
    while (call->done < call->signature.size)
        if (!run_round(call))
            return false;
    ended++;
    free(call);
    return true;
}

static ncclResult_t enqueue(struct collective *call)
{
    call->number = enqueued++;
    if (sim_enqueue(call->stream, step, call) == CUDA_SUCCESS)
        return ncclSuccess;
    enqueued--;
    free(call);
    return ncclUnhandledCudaError;
}

static ncclResult_t start(struct collective asked, ncclDataType_t type)
{
    ncclComm_t comm = asked.comm;
    if (!pthread_equal(comm->thread, pthread_self()) || comm->unqueued) {
        sim_violation("a collective starts on a second thread, or before the last one was queued");
        return ncclInvalidUsage;
    }
    struct collective *call = malloc(sizeof *call);
    if (!call)
        return ncclSystemError;
    *call = asked;
    call->signature.size *= type == ncclFloat32 ? sizeof(float) : 1;
    if (!comm->nonblocking)
        return enqueue(call);
    comm->unqueued = call;
    return ncclInProgress;
}

ncclResult_t ncclBroadcast(const void *send, void *receive, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, CUstream stream)
{
    if (root < 0 || root >= comm->count)
        return ncclInvalidArgument;
    return start((struct collective){comm, {BROADCAST, count, (uint64_t)root}, send, receive, stream, 0, 0},
                 type);
}

ncclResult_t ncclAllGather(const void *send, void *receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, CUstream stream)
{
    return start((struct collective){comm, {ALL_GATHER, count, 0}, send, receive, stream, 0, 0}, type);
}

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t sum, ncclComm_t comm, CUstream stream)
{
    if (type != ncclFloat32 || sum != ncclSum)
        return ncclInvalidArgument;
    return start((struct collective){comm, {ALL_REDUCE, count, 0}, send, receive, stream, 0, 0}, type);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    *state = (ncclResult_t)atomic_load(&comm->board->failure);
    if (*state != ncclSuccess || !comm->unqueued)
        return ncclSuccess;
    *state = ncclInProgress;
    if (++comm->polls % 3 == 0) {
        *state = enqueue(comm->unqueued);
        comm->unqueued = NULL;
    }
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    *id = (ncclUniqueId){0};
    snprintf(id->internal, sizeof id->internal, "/simulated-nccl-%d-%ld-%ld", getpid(), now.tv_sec,
             now.tv_nsec);
    return ncclSuccess;
}

static struct board *join(const char *name, int count)
{
    int file = shm_open(name, O_RDWR | O_CREAT, 0600);
    if (file < 0)
        return NULL;
    struct board *board = MAP_FAILED;
    if (ftruncate(file, sizeof *board) == 0)
        board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (board != MAP_FAILED) {
        atomic_fetch_add(&board->joined, 1);
        for (int waited = 0; atomic_load(&board->joined) < count && waited < JOIN_MILLISECONDS; waited++)
            usleep(1000);
    }
    shm_unlink(name);
    return board != MAP_FAILED && atomic_load(&board->joined) == count ? board : NULL;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int count, ncclUniqueId id, int rank)
{
    struct ncclComm made = {.rank = rank, .count = count, .thread = pthread_self()};
    if (rank < 0 || rank >= count || count > RANK_LIMIT)
        return ncclInvalidArgument;
    if (cuCtxGetDevice(&made.device) != CUDA_SUCCESS)
        return ncclUnhandledCudaError;
    if (!(made.board = join(id.internal, count)) || !(*comm = malloc(sizeof **comm)))
        return ncclSystemError;
    **comm = made;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    munmap(comm->board, sizeof *comm->board);
    free(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count)
{
    *count = comm->count;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    *rank = comm->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    *device = comm->device;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "simulated loss of a peer" : "simulated failure";
}

void sim_nccl_nonblocking(ncclComm_t comm)
{
    comm->nonblocking = true;
}

void sim_nccl_break(ncclComm_t comm, ncclResult_t result)
{
    atomic_store(&comm->board->failure, (int)result);
}
