#include "test/support/gpu_ranks.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/size.h"

enum { RANK_LIMIT = 16, PATIENCE_SECONDS = 120, WINDOW = 1 << 20 };

static struct board {
    pthread_barrier_t barrier;
    ncclUniqueId id;
    _Atomic uint64_t tally[8];
    size_t sizes[RANK_LIMIT];
    char window[WINDOW];
} * board;

static struct rank self;
static pthread_t trainer;

void ranks_meet(void)
{
    pthread_barrier_wait(&board->barrier);
}

static int broadcast(void *user, void *data, size_t size, int from_rank)
{
    (void)user;
    board->sizes[self.rank] = size * RANK_LIMIT + (size_t)from_rank;
    for (size_t at = 0; at < size; at += WINDOW) {
        if (self.rank == from_rank)
            memcpy(board->window, (char *)data + at, MIN(WINDOW, size - at));
        ranks_meet();
        if (!pthread_equal(trainer, pthread_self()) || board->sizes[self.rank] != board->sizes[0]) {
            fputs("a collective runs on a second thread, or differs between ranks\n", stderr);
            abort();
        }
        memcpy((char *)data + at, board->window, MIN(WINDOW, size - at));
        ranks_meet();
    }
    return 0;
}

static int all_gather(void *user, const void *mine, void *all, size_t size)
{
    memmove((char *)all + (size_t)self.rank * size, mine, size);
    for (int rank = 0; rank < self.count; rank++)
        broadcast(user, (char *)all + (size_t)rank * size, size, rank);
    return 0;
}

static void be_rank(enum transport transport, void (*body)(struct rank *))
{
    char seed[16];
    snprintf(seed, sizeof seed, "%d", self.rank);
    setenv("CUDA_SIM_SEED", seed, 0);
    /* A failed assertion must end this process rather than go on to the next test in it. */
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    alarm(PATIENCE_SECONDS);
    trainer = pthread_self();
    int gpus = gpu_start();
    if (gpus == 0 || !gpu_load_nccl())
        exit(1);
    gpu_select(self.rank % gpus);

    s3ckpt_collective collective =
        S3CKPT_COLLECTIVE(.broadcast = broadcast,
                          .all_gather = transport == OVER_CALLBACKS ? all_gather : NULL);
    ncclComm_t comm = NULL;
    if (transport == OVER_NCCL) {
        if (self.rank == 0)
            GPU(ncclGetUniqueId, &board->id);
        ranks_meet();
        GPU(ncclCommInitRank, &comm, self.count, board->id, self.rank);
        self.options = S3CKPT_OPTIONS(.nccl_comm = comm);
    } else {
        self.options = S3CKPT_OPTIONS(.rank = self.rank, .world_size = self.count, .collective = &collective);
    }
    body(&self);
    if (comm)
        GPU(ncclCommDestroy, comm);
    exit(gpu_counts().violations > 0);
}

static pid_t start_process(void)
{
    fflush(NULL);
    pid_t child = fork();
    if (child < 0)
        abort();
    /* cmocka's handlers would carry on with the next test. */
    static const int caught[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS};
    for (size_t i = 0; child == 0 && i < COUNT_OF(caught); i++)
        signal(caught[i], SIG_DFL);
    return child;
}

bool run_ranks(int count, enum transport transport, void (*body)(struct rank *rank))
{
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (board == MAP_FAILED || count > RANK_LIMIT)
        return false;
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->barrier, &shared, (unsigned)count);

    pid_t children[RANK_LIMIT];
    for (int rank = 0; rank < count; rank++) {
        self = (struct rank){.rank = rank, .count = count, .tally = board->tally};
        if ((children[rank] = start_process()) == 0)
            be_rank(transport, body);
    }
    bool passed = true;
    for (int left = count; left > 0; left--) {
        int status = 1;
        pid_t ended = wait(&status);
        passed = passed && status == 0;
        for (int rank = 0; rank < count; rank++) {
            if (children[rank] == ended)
                children[rank] = 0;
            if (!passed && children[rank])
                kill(children[rank], SIGKILL);
        }
    }
    munmap(board, sizeof *board);
    return passed;
}

int ranks_count_gpus(void)
{
    pid_t child = start_process();
    if (child == 0)
        _exit(gpu_load_nccl() ? gpu_start() : 0);
    int status = 0;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 0;
}
