#include "trainer_team.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

struct team_board {
    pthread_barrier_t barrier;
    char bytes[TEAM_MAX_BYTES];
};

static volatile pid_t first_rank;

static void pass_on(int signal_number)
{
    kill(first_rank, signal_number);
}

static _Noreturn void give_up(const char *call)
{
    perror(call);
    exit(1);
}

static _Noreturn void supervise(void)
{
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = pass_on, .sa_flags = SA_RESTART}, NULL);
    for (int status; wait(&status) > 0;)
        if (status)
            exit(WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status));
    exit(0);
}

struct team team_launch(int size)
{
    struct team_board *board =
        mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (board == MAP_FAILED)
        give_up("mmap");
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->barrier, &shared, (unsigned)size);

    pid_t launcher = getpid();
    for (int rank = 0; rank < size; rank++) {
        pid_t pid = fork();
        if (pid < 0)
            give_up("fork");
        if (!pid) {
            prctl(PR_SET_PDEATHSIG, SIGKILL); /* no rank outlives the launcher */
            if (getppid() != launcher)
                exit(1);
            return (struct team){rank, size, board};
        }
        if (!rank)
            first_rank = pid;
        if (size > 1)
            printf("rank %d is process %d\n", rank, (int)pid);
    }
    supervise();
}

/* Once every rank has written its part of the board, copies the whole, and lets none write again too soon. */
static int read_board(struct team_board *board, void *to, size_t bytes)
{
    pthread_barrier_wait(&board->barrier);
    memcpy(to, board->bytes, bytes);
    pthread_barrier_wait(&board->barrier);
    return 0;
}

int team_broadcast(void *team, void *data, size_t bytes, int from_rank)
{
    const struct team *self = team;
    if (bytes > TEAM_MAX_BYTES)
        return -1;
    if (self->rank == from_rank)
        memcpy(self->board->bytes, data, bytes);
    return read_board(self->board, data, bytes);
}

int team_all_gather(void *team, const void *mine, void *all, size_t bytes)
{
    const struct team *self = team;
    if (bytes > TEAM_MAX_BYTES / (size_t)self->size)
        return -1;
    memcpy(self->board->bytes + (size_t)self->rank * bytes, mine, bytes);
    return read_board(self->board, all, (size_t)self->size * bytes);
}
