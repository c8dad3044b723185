/* Who fetches and broadcasts which parcel, and when. Every rank works this out alike, from all ranks' offers.
 */
#ifndef RESTORE_TEAMS_H
#define RESTORE_TEAMS_H

#include "base/size.h"

/*
 * A broadcast reaches every rank, wanted or not. So only ranks that make up at least this fraction of the
 * world form a team; a smaller one would cost the others more than the store does.
 */
#define TEAM_LIMIT 4

/* Zero from a rank that shares nothing. */
struct offer {
    uint64_t fingerprint, parcels, parcel_size;
    uint64_t window; /* how many parcels it can fetch at once */
};

/* Ranks whose parcels are the same. In each round, each member in turn has the next `window` of them. */
struct team {
    const int *members;
    size_t size;
    size_t parcels, parcel_size, window, rounds;
};

struct teams {
    struct team items[TEAM_LIMIT];
    size_t count;
    size_t rounds, parcel_size; /* the most of any team */
    const struct team *own;     /* or NULL */
    size_t own_place;
};

/* The teams borrow `order`, which has room for a number for each rank. */
void teams_form(struct teams *teams, const struct offer *offers, int *order, int world_size, int rank);

/* The number of parcels that a member has in a round, from *first. */
size_t team_turn(const struct team *team, size_t round, size_t place, size_t *first);

#endif
