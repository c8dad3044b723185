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
    const int cases[][4] = {/* processors, ranks, and connections to a distant and a nearby store */
                            {1, 1, 64, 8},    {4, 1, 64, 16},   {192, 1, 64, 64},      {192, 2, 64, 64},
                            {192, 4, 32, 32}, {192, 8, 16, 16}, {192, 1 << 20, 16, 16}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int most = machine_connections(8 * GIB, cases[i][1]);
        assert_int_equal(most, cases[i][2]);
        assert_int_equal(machine_nearby_connections(cases[i][0], most), cases[i][3]);
    }
    assert_int_equal(machine_connections(64 * MIB, 1), 16);
}

static void parts_grow_with_ranks_and_fit_the_budget(void **state)
{
    (void)state;
    const uint64_t cases[][4] = {/* ranks, and then in MiB the shard, the budget and a part */
                                 {1, 100, 4096, 8},     {127, 1000, 4096, 16}, {128, 1000, 4096, 32},
                                 {1024, 100, 4096, 64}, {1024, 1000, 100, 25}, {1, 1000, 4, 5}};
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
    pool_free(pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(workers_that_start_one_another_yield_alike),
        scene_test(the_default_budget_is_a_quarter_of_this_ranks_memory),
        cmocka_unit_test(connections_grow_with_processors_and_shrink_with_ranks),
        cmocka_unit_test(parts_grow_with_ranks_and_fit_the_budget),
        scene_test(the_tightest_control_group_sets_the_limit),
        cmocka_unit_test(the_pool_grows_to_what_is_wanted_within_its_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
