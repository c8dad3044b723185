/* The schedule by which replicas share a restore. */
#include "base/random.h"
#include "restore/teams.h"
#include "test/support/testing.h"

enum { MOST_RANKS = 4096 };

static struct offer offers[MOST_RANKS];
static int order[MOST_RANKS];

static void assert_each_packet_has_one_turn(const struct team *team, size_t rounds)
{
    size_t next = 0;
    for (size_t round = 0; round < rounds; round++)
        for (size_t place = 0; place < team->size; place++) {
            const struct offer *offer = &offers[team->members[place]];
            size_t first, count = team_turn(team, round, place, &first);
            assert_int_equal(offer->fingerprint, offers[team->members[0]].fingerprint);
            assert_int_equal(first, next);
            assert_true(count <= offer->window && (count == 0 || round < team->rounds));
            next += count;
        }
    assert_int_equal(next, offers[team->members[0]].packets);
}

static void teams_are_the_large_groups_and_pass_each_packet_once(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 500; seed++) {
        int world = seed % 50 ? 2 + (int)(seed % 23) : MOST_RANKS, alike = 0;
        for (int rank = 0; rank < world; rank++) {
            uint64_t random = hash_mix(seed << 20 | (uint64_t)rank), kind = random % (1 + seed % 7);
            offers[rank] = (struct offer){kind, hash_mix(seed + kind) % 900, 1 + kind, 1 + (random >> 59)};
            alike += kind == offers[0].fingerprint;
        }
        struct teams teams;
        teams_form(&teams, offers, order, world, 0);
        assert_int_equal(teams.own != NULL, offers[0].packets && alike > 1 && alike * TEAM_LIMIT >= world);
        assert_true(!teams.own ||
                    (teams.own->size == (size_t)alike && teams.own->members[teams.own_place] == 0));
        for (size_t i = 0; i < teams.count; i++)
            assert_each_packet_has_one_turn(&teams.items[i], teams.rounds);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(teams_are_the_large_groups_and_pass_each_packet_once)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
