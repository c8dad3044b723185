#include "restore/teams.h"

#include <stdlib.h>

static int compare_offers(const struct offer *a, const struct offer *b)
{
    return a->fingerprint != b->fingerprint ? COMPARE(a->fingerprint, b->fingerprint)
           : a->packets != b->packets       ? COMPARE(a->packets, b->packets)
                                            : COMPARE(a->packet_size, b->packet_size);
}

static int compare_ranks(const void *left, const void *right, void *user)
{
    const struct offer *offers = user;
    int a = *(const int *)left, b = *(const int *)right, order = compare_offers(&offers[a], &offers[b]);
    return order ? order : COMPARE(a, b);
}

static size_t divide_up(size_t a, size_t b)
{
    return a / b + (a % b != 0);
}

static void add_team(struct teams *teams, const struct offer *offers, const int *members, size_t size,
                     int rank)
{
    const struct offer *offer = &offers[members[0]];
    size_t window = offer->window;
    for (size_t i = 0; i < size; i++)
        window = MIN(window, offers[members[i]].window);
    if (!offer->packets || !window)
        return;
    struct team *team = &teams->items[teams->count++];
    size_t each = divide_up(offer->packets, size), rounds = divide_up(each, window);
    *team = (struct team){members, size, offer->packets, offer->packet_size, divide_up(each, rounds), rounds};
    teams->rounds = MAX(teams->rounds, rounds);
    teams->packet_size = MAX(teams->packet_size, team->packet_size);
    for (size_t i = 0; i < size; i++)
        if (members[i] == rank) {
            teams->own = team;
            teams->own_place = i;
        }
}

void teams_form(struct teams *teams, const struct offer *offers, int *order, int world_size, int rank)
{
    size_t world = (size_t)world_size;
    *teams = (struct teams){0};
    for (int i = 0; i < world_size; i++)
        order[i] = i;
    qsort_r(order, world, sizeof *order, compare_ranks, (void *)offers);
    for (size_t first = 0, size; first < world; first += size) {
        size = 1;
        while (first + size < world &&
               compare_offers(&offers[order[first]], &offers[order[first + size]]) == 0)
            size++;
        if (size > 1 && size * TEAM_LIMIT >= world)
            add_team(teams, offers, order + first, size, rank);
    }
}

size_t team_turn(const struct team *team, size_t round, size_t place, size_t *first)
{
    *first = MIN((round * team->size + place) * team->window, team->packets);
    return MIN(team->window, team->packets - *first);
}
