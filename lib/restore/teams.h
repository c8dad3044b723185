/*
 * Teams decide who fetches and broadcasts which packet, and when. Every rank works them out alike, from all
 * ranks' offers.
 */
#ifndef RESTORE_TEAMS_H
#define RESTORE_TEAMS_H

#include "base/size.h"

/*
 * A broadcast reaches every rank, whether it is wanted there or not. So ranks form a team only if they make
 * up at least 1 / TEAM_LIMIT of the world. A smaller team would cost the others more than it saves.
 */
#define TEAM_LIMIT 4

/* An offer describes the packets that a rank wants. It is zero if the rank shares nothing. */
struct offer {
    uint64_t fingerprint, packets, packet_size;
    uint64_t window; /* The rank can fetch this many packets at once. */
};

/*
 * A team is a set of ranks that want the same packets. In each round, each member in turn fetches the next
 * `window` of them.
 */
struct team {
    const int *members;
    size_t size;
    size_t packets, packet_size, window, rounds;
};

struct teams {
    struct team items[TEAM_LIMIT];
    size_t count;
    size_t rounds, packet_size; /* These are the largest of any team. */
    const struct team *own;     /* This is NULL if the rank is in no team. */
    size_t own_place;
};

/* The teams borrow `order`, which has room for a number for each rank. */
void teams_form(struct teams *teams, const struct offer *offers, int *order, int world_size, int rank);

/* Returns how many packets a member fetches in a round, and sets *first to the first of them. */
size_t team_turn(const struct team *team, size_t round, size_t place, size_t *first);

#endif
