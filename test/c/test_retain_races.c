/*
 * Pruners, a pin, a removal and a writer on one root. Only one runs at a time, and a seeded scheduler passes
 * the turn, or kills the one that has it, between requests. The promises are checked at each such point.
 */
#include "series/folder.h"
#include "test/support/retention_test.h"

enum role { PRUNER, OTHER_PRUNER, PINNER, REMOVER, WRITER, ROLES };
enum { STEPS = 5, NOBODY = -1 };

struct actor {
    struct client client;
    pthread_t thread;
    pthread_cond_t turn;
    bool waiting, killed;
    int64_t step;
    s3ckpt_policy policy;
    s3ckpt_status status;
};

static struct race {
    pthread_mutex_t lock; /* held by whoever runs */
    uint64_t seed;
    int running;
    int64_t stickiness;
    struct actor actors[ROLES];
    struct forged steps[STEPS], replaced, written;
    int64_t fewest;
    const struct forged *pinned;
    const char *broken;
} race;

static void check_promises(void)
{
    int64_t count = whole(&race.written);
    for (int i = 0; i < STEPS; i++) {
        count += whole(&race.steps[i]);
        if (stored(race.steps[i].manifest) && !whole(&race.steps[i]))
            race.broken = "a manifest outlived its objects";
    }
    if (count < race.fewest)
        race.broken = "too few checkpoints are left";
    if (race.pinned && !whole(race.pinned))
        race.broken = "a pinned checkpoint was deleted";
    if (stored(race.replaced.manifest) && !stored(race.steps[1].manifest))
        race.broken = "a replaced generation came back";
}

static void pass_turn(void)
{
    int first = (int)draw(&race.seed, ROLES);
    race.running = NOBODY;
    for (int i = 0; i < ROLES && race.running == NOBODY; i++)
        if (race.actors[(first + i) % ROLES].waiting)
            race.running = (first + i) % ROLES;
    if (race.running != NOBODY)
        pthread_cond_signal(&race.actors[race.running].turn);
}

static void await_turn(struct actor *actor)
{
    while (race.running != actor - race.actors)
        pthread_cond_wait(&actor->turn, &race.lock);
}

static s3ckpt_status between_requests(struct client *self, enum request request, const char *key)
{
    struct actor *actor = self->user;
    (void)key;
    check_promises();
    /* The races are decided around writes, so the turn passes more often there. */
    bool writes = request == REQUEST_PUT || request == REQUEST_DELETE;
    if (!draw(&race.seed, writes ? 3 : race.stickiness)) {
        pass_turn();
        await_turn(actor);
    }
    actor->killed |= !draw(&race.seed, 400);
    return actor->killed ? S3CKPT_IO_ERROR : S3CKPT_OK;
}

/* The end of a commit, on the calling thread: a mark leaves it in doubt, and a loss takes the manifest back.
 */
static s3ckpt_status commit(struct store *store, int64_t step, const struct call *call)
{
    const struct forged *written = &race.written;
    struct folder folder = {0};
    TRY(forge(store, &(struct forgery){.step = step}, &race.written, call));
    s3ckpt_status status = folder_list(store, written->name, &folder, call);
    bool marked = folder_has(&folder, written->id.save, KEY_MARK);
    bool intact = folder_find(&folder, written->data.text) && folder_find(&folder, written->index.text) &&
                  folder_find(&folder, written->catalog.text) && folder_find(&folder, written->manifest.text);
    folder_free(&folder);
    if (status || intact)
        return !status && marked ? S3CKPT_IN_DOUBT : status;
    TRY(store->ops->remove(store, (const char *const[]){written->manifest.text}, 1, call));
    return S3CKPT_CANCELLED;
}

static void *act(void *user)
{
    struct actor *actor = user;
    s3ckpt_root *root = &actor->client.root;
    s3ckpt_error detail;
    pthread_mutex_lock(&race.lock);
    await_turn(actor);
    switch (actor - race.actors) {
    case PINNER:
        actor->status = s3ckpt_pin(root, actor->step, NULL, &detail);
        race.pinned = actor->status ? NULL : &race.steps[actor->step];
        break;
    case REMOVER:
        actor->status = s3ckpt_remove(root, actor->step, NULL, &detail);
        break;
    case WRITER:
        actor->status = commit(root->series.store, STEPS, &(struct call){.error = &detail});
        break;
    default:
        actor->status = s3ckpt_prune(root, &actor->policy, false, NULL, &detail);
        if (actor->status && !actor->killed)
            race.broken = "a prune failed because of the others";
    }
    check_promises();
    actor->waiting = false;
    pass_turn();
    pthread_mutex_unlock(&race.lock);
    return NULL;
}

static void cast(void)
{
    race.replaced = SAVE(.step = 1);
    for (int i = 0; i < STEPS; i++)
        race.steps[i] = SAVE(.step = i, .generation = 2, .metadata = key_format("{\"m\": %d}", i).text);
    race.written.manifest = key_format("unwritten");
    race.stickiness = 2 + draw(&race.seed, 40);
    for (int role = 0; role < ROLES; role++) {
        struct actor *actor = &race.actors[role];
        client_open(&actor->client, &shelf, 1);
        actor->client.before = between_requests;
        actor->client.user = actor;
        actor->turn = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
        actor->waiting = role != REMOVER || draw(&race.seed, 2);
        actor->status = S3CKPT_IN_PROGRESS;
        actor->step = draw(&race.seed, STEPS);
        actor->policy = S3CKPT_POLICY(.metric = "m", .grace_seconds = -1);
        actor->policy.keep = 1 + draw(&race.seed, 3);
        actor->policy.keep_best = draw(&race.seed, 2);
    }
    race.fewest = MIN(race.actors[PRUNER].policy.keep, race.actors[OTHER_PRUNER].policy.keep) -
                  race.actors[REMOVER].waiting;
}

static void run_race(uint64_t number)
{
    bool playing[ROLES];
    race = (struct race){.lock = PTHREAD_MUTEX_INITIALIZER, .seed = number << 32, .running = NOBODY};
    shelf.page = number % 2 ? 2 : 1000;
    cast();
    pthread_mutex_lock(&race.lock);
    for (int role = 0; role < ROLES; role++)
        if ((playing[role] = race.actors[role].waiting))
            assert_int_equal(pthread_create(&race.actors[role].thread, NULL, act, &race.actors[role]), 0);
    pass_turn();
    pthread_mutex_unlock(&race.lock);
    for (int role = 0; role < ROLES; role++) {
        if (playing[role])
            pthread_join(race.actors[role].thread, NULL);
        client_close(&race.actors[role].client);
    }
    if (!race.actors[WRITER].status && !whole(&race.written))
        race.broken = "a commit that succeeded was swept";
    if (!race.actors[REMOVER].status && stored(race.steps[race.actors[REMOVER].step].manifest))
        race.broken = "a removal that succeeded left the checkpoint";
    if (race.broken)
        print_error("seed %d: %s\n", (int)number, race.broken);
    assert_null(race.broken);
}

/* Whatever state the race ended in, a later prune leaves no mark and no remains but under a pin. */
static void check_recovery(void)
{
    shelf.now_ms += 2 * DAY_MS;
    PRUNE(.keep = 1);
    assert_true(!race.pinned || whole(race.pinned));
    list(false);
    size_t unpinned = 0;
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++) {
        const s3ckpt_item *left = s3ckpt_listing_item(listing, i);
        if (left->pinned || (left->info->step == STEPS && race.actors[WRITER].killed))
            continue;
        assert_int_equal(left->condition, S3CKPT_IS_COMMITTED);
        assert_false(stored(key_format("%s/deleting-", left->info->name)));
        unpinned++;
    }
    assert_true(unpinned <= 1);
}

TEST(no_interleaving_breaks_a_promise)
{
    size_t outcomes[ROLES][S3CKPT_IN_PROGRESS + 1] = {0};
    for (uint64_t number = 0; number < seeds(500); number++) {
        run_race(number);
        check_recovery();
        for (int role = 0; role < ROLES; role++)
            outcomes[role][race.actors[role].status]++;
        tear_down(NULL);
        set_up(NULL);
    }
    /* Each side of each race has won, and kills have happened. */
    assert_true(outcomes[PINNER][S3CKPT_OK] && outcomes[PINNER][S3CKPT_NOT_FOUND] &&
                outcomes[PINNER][S3CKPT_IN_DOUBT]);
    assert_true(outcomes[REMOVER][S3CKPT_OK] && outcomes[REMOVER][S3CKPT_DENIED]);
    assert_true(outcomes[WRITER][S3CKPT_OK] && outcomes[WRITER][S3CKPT_CANCELLED]);
    assert_true(outcomes[PRUNER][S3CKPT_OK] && outcomes[PRUNER][S3CKPT_IO_ERROR]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {CASE(no_interleaving_breaks_a_promise)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
