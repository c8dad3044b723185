/* Processes on one machine, with the collectives that a real trainer has from MPI or NCCL. */
#ifndef TRAINER_TEAM_H
#define TRAINER_TEAM_H

#include <stddef.h>

enum { TEAM_MAX_RANKS = 64, TEAM_MAX_BYTES = 4 << 20 };

struct team {
    int rank, size;
    struct team_board *board;
};

/*
 * Returns in each of `size` new processes. The caller stays behind as their launcher: it passes SIGTERM on,
 * ends them all if one fails, and exits with the first failure's status.
 */
struct team team_launch(int size);

/* `team` is a struct team. They return 0, or -1 if more than TEAM_MAX_BYTES would be exchanged. */
int team_broadcast(void *team, void *data, size_t bytes, int from_rank);
int team_all_gather(void *team, const void *mine, void *all, size_t bytes);

#endif
