/* The library's share of the machine: its threads' priority, and its memory. */
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/machine.h"
#include "engine/pool.h"
#include "format/keys.h"
#include "root.h"
#include "save/stream.h"
#include "store/store.h"
#include "test/support/scene.h"

enum { LINKS = 3 };

static struct workers *workers;
static sem_t chain_ended, released;
static struct link {
    struct task task;
    int niceness;
} links[LINKS];

/* Each link keeps its thread, so the next needs a new one, which this one starts. */
static void extend_chain(struct task *task)
{
    struct link *link = CONTAINER_OF(task, struct link, task);
    link->niceness = getpriority(PRIO_PROCESS, (id_t)gettid());
    if (link + 1 == links + LINKS) {
        sem_post(&chain_ended);
    } else {
        link[1].task.run = extend_chain;
        workers_submit(workers, &link[1].task);
    }
    sem_wait(&released);
}

static void workers_that_start_one_another_yield_alike(void **state)
{
    (void)state;
    sem_init(&chain_ended, 0, 0);
    sem_init(&released, 0, 0);
    workers = workers_new("chain", LINKS, true);
    assert_non_null(workers);
    links[0].task.run = extend_chain;
    workers_submit(workers, &links[0].task);
    sem_wait(&chain_ended);
    for (int i = 0; i < LINKS; i++)
        sem_post(&released);
    workers_free(workers);
    int own = getpriority(PRIO_PROCESS, (id_t)gettid());
    for (int i = 0; i < LINKS; i++)
        assert_int_equal(links[i].niceness, MIN(own + 5, 19));
}

static void the_default_budget_is_a_quarter_of_this_ranks_memory(void **state)
{
    struct scene *scene = *state;
    setenv("LOCAL_WORLD_SIZE", "1", 1);
    uint64_t node = machine_memory();
    assert_in_range(node, 64 * MIB, (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE));
    setenv("LOCAL_WORLD_SIZE", "8", 1);
    scene_launch(scene, 1, S3CKPT_OPTIONS());
    unsetenv("LOCAL_WORLD_SIZE");
    assert_int_equal(scene->roots[0]->options.memory_budget, node / 8 / 4);
}

static void connections_grow_with_processors_and_shrink_with_ranks(void **state)
{
    (void)state;
    /* Each case has processors and ranks, the first connections to a distant and a nearby store, and the
     * most. */
    const int cases[][5] = {{1, 1, 32, 8, 32},           {4, 1, 64, 16, 64},     {192, 1, 64, 64, 1024},
                            {192, 2, 64, 64, 1024},      {192, 4, 32, 32, 1024}, {24, 8, 16, 16, 384},
                            {192, 1 << 20, 16, 16, 1024}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int most = machine_most_connections(64 * GIB, cases[i][0]);
        int distant = machine_distant_connections(cases[i][1], most);
        assert_int_equal(distant, cases[i][2]);
        assert_int_equal(machine_nearby_connections(cases[i][0], distant), cases[i][3]);
        assert_int_equal(most, cases[i][4]);
    }
    assert_int_equal(machine_distant_connections(1, machine_most_connections(64 * MIB, 192)), 16);
    assert_int_equal(machine_most_connections(8 * GIB, 192), 512);
}

static void all_ranks_together_stay_under_the_rate_of_a_prefix(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 1 << 20; ranks *= 2)
        assert_in_range(store_write_share(ranks, true) + (ranks - 1) * store_write_share(ranks, false), 3000,
                        3500);
}

/* The first width lasts for one index, and each later one for this many. */
enum { STAGE_LENGTH = 24 };
static const size_t WIDTHS[] = {1, 6, 2};
static atomic_size_t loop_ended, loop_running;
static pthread_barrier_t all_six;

static size_t staged_width(void *user)
{
    (void)user;
    return WIDTHS[!loop_ended ? 0 : loop_ended <= STAGE_LENGTH ? 1 : 2];
}

static s3ckpt_status note_company(void *user, size_t index, const struct call *call)
{
    ((size_t *)user)[index] = ++loop_running;
    if (index && index <= STAGE_LENGTH)
        pthread_barrier_wait(&all_six);
    cancel_sleep(call->cancel, 0.001, NULL);
    loop_running--;
    /* No thread goes on before it can see the next width. */
    loop_ended++;
    if (index && index <= STAGE_LENGTH)
        pthread_barrier_wait(&all_six);
    return S3CKPT_OK;
}

static void a_loop_follows_a_width_that_changes(void **state)
{
    (void)state;
    size_t company[1 + 2 * STAGE_LENGTH] = {0}, most[COUNT_OF(WIDTHS)] = {0};
    pthread_barrier_init(&all_six, NULL, 6);
    workers = workers_new("loop", 16, false);
    assert_int_equal(workers_each_within(workers, staged_width, COUNT_OF(company), note_company, company,
                                         &(struct call){0}),
                     S3CKPT_OK);
    workers_free(workers);
    for (size_t i = 0; i < COUNT_OF(company); i++) {
        size_t stage = (i + STAGE_LENGTH - 1) / STAGE_LENGTH;
        most[stage] = MAX(most[stage], company[i]);
        assert_in_range(company[i], 1, WIDTHS[stage]);
    }
    assert_int_equal(most[1], 6);
}

static void parts_grow_with_ranks_and_fit_the_budget(void **state)
{
    (void)state;
    const uint64_t cases[][4] = {/* ranks, and then in MiB the shard, the budget and a part */
                                 {1, 100, 4096, 8},      {8, 1000, 4096, 16},     {128, 1000, 4096, 32},
                                 {1024, 1000, 4096, 64}, {16384, 100, 4096, 128}, {4096, 50000, 60000, 1024},
                                 {1024, 1000, 100, 25},  {1, 1000, 4, 5}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct engine engine = {
            .options = &S3CKPT_OPTIONS(.world_size = (int)cases[i][0], .memory_budget = cases[i][2] * MIB)};
        assert_int_equal(stream_part_size(&engine, cases[i][1] * MIB), cases[i][3] * MIB);
    }
    struct engine wide = {.options = &S3CKPT_OPTIONS(.world_size = 1, .memory_budget = 8 * GIB),
                          .nearby_connections = 128};
    assert_int_equal(stream_part_size(&wide, GIB), 8 * MIB);
}

static void write_text(const struct scene *scene, const char *name, const char *text)
{
    FILE *file = fopen(key_format("%s/%s", scene->folder, name).text, "w");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void the_tightest_control_group_sets_the_limit(void **state)
{
    const struct scene *scene = *state;
    const char *folders[] = {"job", "job/task", "memory", "memory/old"};
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        assert_int_equal(mkdir(key_format("%s/%s", scene->folder, folders[i]).text, 0777), 0);
    struct key member = key_format("%s/member", scene->folder);
    write_text(scene, "member", "4:memory:/old\n0::/job/task\n");
    write_text(scene, "job/task/memory.max", "max\n");
    assert_int_equal(machine_limit(scene->folder, member.text, "", "memory.max"), UINT64_MAX);
    write_text(scene, "job/task/memory.max", "9000\n");
    write_text(scene, "job/memory.max", "7000\n");
    assert_int_equal(machine_limit(scene->folder, member.text, "", "memory.max"), 7000);
    write_text(scene, "job/task/cpu.max", "250000 100000\n");
    assert_int_equal(machine_limit(scene->folder, member.text, "", "cpu.max"), 3);
    write_text(scene, "memory/old/memory.limit_in_bytes", "5000\n");
    assert_int_equal(machine_limit(scene->folder, member.text, "memory", "memory.limit_in_bytes"), 5000);
}

static void the_pool_grows_to_what_is_wanted_within_its_budget(void **state)
{
    (void)state;
    struct buffer warnings = {0};
    struct pool *pool = pool_new(8 * MIB + 1, NULL, NULL);
    assert_non_null(pool);
    size_t blocks, taken = 0;
    assert_int_equal(pool_reserve(pool, 3, DEVICE_HOST, &blocks, &warnings, NULL), S3CKPT_OK);
    assert_int_equal(blocks, 3);
    assert_int_equal(pool_reserve(pool, 1000, DEVICE_HOST, &blocks, &warnings, NULL), S3CKPT_OK);
    while (pool_try(pool))
        taken++;
    assert_true(taken == blocks && taken * pool_block_size(pool) == 8 * MIB);
    pool_free(pool, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(workers_that_start_one_another_yield_alike),
        scene_test(the_default_budget_is_a_quarter_of_this_ranks_memory),
        cmocka_unit_test(connections_grow_with_processors_and_shrink_with_ranks),
        cmocka_unit_test(all_ranks_together_stay_under_the_rate_of_a_prefix),
        cmocka_unit_test(a_loop_follows_a_width_that_changes),
        cmocka_unit_test(parts_grow_with_ranks_and_fit_the_budget),
        scene_test(the_tightest_control_group_sets_the_limit),
        cmocka_unit_test(the_pool_grows_to_what_is_wanted_within_its_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
