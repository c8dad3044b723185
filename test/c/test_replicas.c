/* Copies that differ between ranks: what a save does with them, and whose copy each reader gets. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/size.h"
#include "codec/crc64.h"
#include "test/support/scene.h"

enum { RANKS = 3, SMALL = 16 * 1024, LARGE = SMALL + 1 }; /* in floats */
#define KEPT "every rank's copy is kept"
#define DROPPED "only the lowest rank's copy"
#define BORROWED "gets the lowest rank's"

/* What each rank holds, what it saved, and the floats in each. */
static float *held[RANKS], *saved[RANKS];
static size_t floats;

static int forget(void **state)
{
    for (int rank = 0; rank < RANKS; rank++) {
        free(held[rank]);
        free(saved[rank]);
        held[rank] = saved[rank] = NULL;
    }
    return state ? scene_close(state) : 0;
}
#define replica_test(function) cmocka_unit_test_setup_teardown(function, scene_open, forget)

static void start_alike(size_t count)
{
    forget(NULL);
    floats = count;
    for (int rank = 0; rank < RANKS; rank++) {
        assert_non_null(held[rank] = malloc(count * sizeof(float)));
        assert_non_null(saved[rank] = malloc(count * sizeof(float)));
        if (rank)
            memcpy(held[rank], held[0], count * sizeof(float));
        else
            fill_noise(held[0], count * sizeof(float), 1);
    }
}

static void drift(int rank, size_t element)
{
    *(unsigned char *)&held[rank][element] ^= 1;
}

/* Adds the tensor on every rank as that rank's replica. */
static void replicate(struct scene *scene, s3ckpt_tensor tensor)
{
    for (int rank = 0; rank < scene->world_size; rank++) {
        tensor.data = held[rank];
        tensor.dtype = S3CKPT_F32;
        tensor.replica = rank;
        tensor.replicas = scene->world_size;
        OK(s3ckpt_add_tensor(scene->states[rank], "w", &tensor));
    }
}

static void launch_vector(struct scene *scene, int world_size, s3ckpt_options options, unsigned flags)
{
    scene_launch(scene, world_size, options);
    replicate(scene, S3CKPT_TENSOR(.ndim = 1, .shape = {(int64_t)floats}, .flags = flags));
}

/* Saves the next step, and then wipes the ranks' memory. */
static s3ckpt_status save(struct scene *scene)
{
    static int64_t step;
    s3ckpt_status status = scene_save(scene, ++step, NULL);
    for (int rank = 0; !status && floats && rank < RANKS && held[rank]; rank++) {
        memcpy(saved[rank], held[rank], floats * sizeof(float));
        memset(held[rank], 0, floats * sizeof(float));
    }
    return status;
}

static const char *save_warnings(struct scene *scene)
{
    return s3ckpt_job_report(scene->jobs[scene->world_size - 1])->warnings;
}

static char logged[8192];

static void keep_warnings(void *user, s3ckpt_log_level level, const char *message)
{
    (void)user;
    if (level == S3CKPT_LOG_WARNING)
        text_print(logged + strlen(logged), sizeof logged - strlen(logged), "%s\n", message);
}
#define LOGGING(...) S3CKPT_OPTIONS(.log = keep_warnings, __VA_ARGS__)

/* A NULL warning means that there must be none. */
static void read_warns(struct scene *scene, int rank, const char *warning)
{
    logged[0] = '\0';
    OK(scene_read(scene, rank));
    if (warning)
        assert_says(logged, warning);
    else
        assert_string_equal(logged, "");
}

static void gets(struct scene *scene, int rank, int copy, const char *warning)
{
    read_warns(scene, rank, warning);
    assert_memory_equal(held[rank], saved[copy], floats * sizeof(float));
}

static s3ckpt_entry entry_of(struct scene *scene, int rank, const char *name)
{
    s3ckpt_checkpoint *checkpoint;
    OK(s3ckpt_checkpoint_open(&checkpoint, scene->roots[rank], S3CKPT_LATEST, NULL, &scene->error));
    OK(s3ckpt_checkpoint_verify(checkpoint, false, NULL, NULL, &scene->error));
    s3ckpt_entry entry = *s3ckpt_checkpoint_find(checkpoint, name);
    s3ckpt_checkpoint_close(checkpoint);
    return entry;
}

static void refused(struct scene *scene, bool names_setting)
{
    EXPECT(S3CKPT_MISMATCH, save(scene));
    assert_says(scene->error.message, "are declared as replicas of \"w\" but hold different data");
    assert_int_equal(strstr(scene->error.message, "differing_replicas") != NULL, names_setting);
    assert_null(scene_file(scene, "*/manifest-*"));
}

static void checksums_of_stretches_join(void **state)
{
    (void)state;
    static char bytes[70000];
    fill_noise(bytes, sizeof bytes, 3);
    assert_true(crc64(0, "123456789", 9) == UINT64_C(0x995dc9bbdf1939fa));
    for (size_t cut = 0; cut <= sizeof bytes; cut += 1750)
        assert_true(crc64_join(crc64(0, bytes, cut), crc64(0, bytes + cut, sizeof bytes - cut),
                               sizeof bytes - cut) == crc64(0, bytes, sizeof bytes));
}

static void replicas_that_are_alike_are_one_entry_and_warn_of_nothing(void **state)
{
    struct scene *scene = *state;
    const unsigned flags[] = {0, S3CKPT_MUST_MATCH, S3CKPT_MAY_DIFFER};
    const size_t sizes[] = {1, SMALL, LARGE, 1500001};
    for (size_t i = 0; i < COUNT_OF(flags) * COUNT_OF(sizes); i++) {
        start_alike(sizes[i / COUNT_OF(flags)]);
        launch_vector(scene, RANKS, LOGGING(.compression = S3CKPT_COMPRESS_OFF), flags[i % COUNT_OF(flags)]);
        OK(save(scene));
        assert_string_equal(save_warnings(scene), "");
        s3ckpt_entry entry = entry_of(scene, 1, "w");
        assert_true(!entry.differs && !entry.one_of_differing && entry.stored_bytes == entry.bytes);
        gets(scene, 2, 0, NULL);
    }
}

static void an_embedding_after_an_unsynchronised_step_is_refused_or_whole(void **state)
{
    struct scene *scene = *state;
    enum { ROWS = 50000, COLUMNS = 256, TOKENS = 512 };
    s3ckpt_tensor embedding = S3CKPT_TENSOR(.ndim = 2, .shape = {ROWS, COLUMNS});
    start_alike((size_t)ROWS * COLUMNS);
    for (int rank = 0; rank < 2; rank++) {
        uint32_t tokens[TOKENS];
        fill_noise(tokens, sizeof tokens, 10 + (uint64_t)rank);
        for (size_t i = 0; i < (size_t)TOKENS * COLUMNS; i++)
            held[rank][(size_t)(tokens[i / COLUMNS] % ROWS) * COLUMNS + i % COLUMNS] = (float)rank;
    }
    scene_launch(scene, 2, S3CKPT_OPTIONS(.compression = S3CKPT_COMPRESS_OFF));
    replicate(scene, embedding);
    refused(scene, true);
    scene_launch(scene, 2,
                 LOGGING(.compression = S3CKPT_COMPRESS_OFF, .differing_replicas = S3CKPT_REPLICAS_FIRST));
    replicate(scene, embedding);
    OK(save(scene));
    assert_says(save_warnings(scene), "\"w\" differs between ranks 0 and 1; " DROPPED);
    gets(scene, 1, 0, "\"w\" differed");
}

static void stacked_experts_of_which_each_rank_trained_one_are_refused(void **state)
{
    struct scene *scene = *state;
    enum { EXPERT = 64 * 256 };
    for (size_t first = 0; first < 8; first++) {
        start_alike((size_t)8 * EXPERT);
        for (int rank = 0; rank < 2; rank++)
            fill_noise(held[rank] + (first + 2 * (size_t)rank) % 8 * EXPERT, EXPERT * sizeof(float), 7);
        scene_launch(scene, 2, S3CKPT_OPTIONS());
        replicate(scene, S3CKPT_TENSOR(.ndim = 3, .shape = {8, 64, 256}));
        refused(scene, true);
    }
}

static int read_memory(void *user, uint64_t offset, void *data, size_t bytes)
{
    memcpy(data, (const char *)user + offset, bytes);
    return 0;
}

/* Rank 0 has dense memory, rank 1 the transpose, and rank 2 a callback. */
static void one_bit_is_found_however_the_replicas_lie(void **state)
{
    struct scene *scene = *state;
    enum { ROWS = 1100, COLUMNS = 1000, COUNT = ROWS * COLUMNS };
    start_alike(COUNT);
    for (size_t i = 0; i < COUNT; i++)
        memcpy(&held[1][i % COLUMNS * ROWS + i / COLUMNS], &held[0][i], sizeof(float));
    scene_launch(scene, RANKS, S3CKPT_OPTIONS(.compression = S3CKPT_COMPRESS_OFF));
    s3ckpt_io io = S3CKPT_IO_CALLBACKS(.user = held[2], .read = read_memory);
    for (int rank = 0; rank < RANKS; rank++)
        OK(s3ckpt_add_tensor(scene->states[rank], "w",
                             &S3CKPT_TENSOR(.data = rank < 2 ? held[rank] : NULL, .io = rank < 2 ? NULL : &io,
                                            .dtype = S3CKPT_F32, .ndim = 2, .shape = {ROWS, COLUMNS},
                                            .strides = rank == 1 ? S3CKPT_DIMS(1, ROWS) : NULL,
                                            .replica = rank, .replicas = RANKS)));
    const size_t places[] = {0, 567891, COUNT - 1};
    for (size_t i = 0; i < RANKS * COUNT_OF(places); i++) {
        drift((int)(i % RANKS), places[i / RANKS]);
        refused(scene, true);
        drift((int)(i % RANKS), places[i / RANKS]);
    }
    OK(save(scene));
    read_warns(scene, 0, NULL);
    assert_memory_equal(held[0], saved[0], COUNT * sizeof(float));
}

/* Rank 1 stores nothing, so nothing but its comparison holds it back. */
static void a_replica_is_compared_before_its_save_returns(void **state)
{
    struct scene *scene = *state;
    start_alike(3000000);
    scene_launch(scene, 2, S3CKPT_OPTIONS(.compression = S3CKPT_COMPRESS_OFF));
    replicate(scene, S3CKPT_TENSOR(.ndim = 1, .shape = {(int64_t)floats}, .flags = S3CKPT_MAY_DIFFER));
    OK(s3ckpt_save(scene->roots[1], 1, scene->states[1], NULL, NULL, &scene->jobs[1], &scene->error));
    assert_true(s3ckpt_job_captured(scene->jobs[1]));
    free(held[1]);
    held[1] = NULL;
    OK(s3ckpt_save(scene->roots[0], 1, scene->states[0], NULL, &S3CKPT_SAVE_OPTIONS(.blocking = true), NULL,
                   &scene->error));
    OK(s3ckpt_job_wait(scene->jobs[1], -1, &scene->error));
    assert_string_equal(save_warnings(scene), "");
    assert_int_equal(s3ckpt_job_report(scene->jobs[1])->bytes, 0);
}

static void must_match_fails_at_any_size_whatever_the_setting(void **state)
{
    struct scene *scene = *state;
    for (int i = 0; i < 4; i++) {
        start_alike(i % 2 ? LARGE : 8);
        drift(2, 5);
        launch_vector(
            scene, RANKS,
            S3CKPT_OPTIONS(.differing_replicas = i / 2 ? S3CKPT_REPLICAS_FIRST : S3CKPT_REPLICAS_FAIL),
            S3CKPT_MUST_MATCH);
        refused(scene, false);
        assert_says(scene->error.message, "ranks 0 and 2");
    }
}

static void small_copies_that_differ_are_all_kept(void **state)
{
    struct scene *scene = *state;
    for (unsigned flags = 0; flags <= S3CKPT_MAY_DIFFER; flags += S3CKPT_MAY_DIFFER) {
        start_alike(SMALL);
        drift(1, 7000);
        drift(2, SMALL - 1);
        launch_vector(scene, RANKS, LOGGING(.compression = S3CKPT_COMPRESS_OFF), flags);
        OK(save(scene));
        assert_says(save_warnings(scene), "\"w\" differs between ranks 0 and 1; " KEPT);
        s3ckpt_entry entry = entry_of(scene, 0, "w");
        assert_true(entry.differs && !entry.one_of_differing && !entry.per_rank);
        assert_int_equal(entry.stored_bytes, RANKS * entry.bytes);
        for (int rank = 0; rank < RANKS; rank++)
            gets(scene, rank, rank, NULL);

        launch_vector(scene, 2, LOGGING(), 0);
        gets(scene, 1, 0, BORROWED);
        assert_says(logged, "\"w\"");
        scene_launch(scene, 1, LOGGING());
        replicate(scene,
                  S3CKPT_TENSOR(.ndim = 1, .shape = {SMALL}, .flags = S3CKPT_FROM_RANK, .from_rank = 2));
        gets(scene, 0, 2, NULL);
        launch_vector(scene, 1, LOGGING(), 0);
        OK(s3ckpt_resume(scene->roots[0], scene->states[0], NULL, &(int64_t){0}, &scene->error));
        assert_says(s3ckpt_restore_report(scene->roots[0])->warnings, BORROWED);
    }
}

static void a_large_copy_that_may_differ_comes_whole_from_the_first(void **state)
{
    struct scene *scene = *state;
    start_alike(LARGE);
    drift(2, 9001);
    launch_vector(scene, RANKS, LOGGING(), S3CKPT_MAY_DIFFER);
    OK(save(scene));
    assert_says(save_warnings(scene), "\"w\" differs between ranks 0 and 2; " DROPPED);
    s3ckpt_entry entry = entry_of(scene, 0, "w");
    assert_true(entry.one_of_differing && !entry.differs);
    gets(scene, 2, 0, DROPPED);
}

/* The tensor is large, and its two flat ranges are small. Rank 2 holds only the second. */
static void small_shards_keep_each_copy_box_by_box(void **state)
{
    struct scene *scene = *state;
    enum { CUT = 10007, COUNT = 150 * 150 };
    start_alike(COUNT);
    drift(1, 3);
    drift(2, COUNT - 2);
    scene_launch(scene, RANKS, LOGGING());
    for (int rank = 0; rank < RANKS; rank++) {
        s3ckpt_tensor tensor =
            S3CKPT_TENSOR(.data = held[rank] + CUT, .dtype = S3CKPT_F32, .ndim = 2, .shape = {150, 150},
                          .flat = S3CKPT_RANGE(CUT, COUNT), .replica = rank, .replicas = RANKS);
        OK(s3ckpt_add_tensor(scene->states[rank], "w", &tensor));
        tensor.data = held[rank];
        tensor.flat = S3CKPT_RANGE(0, CUT);
        tensor.replicas = 2;
        if (rank < 2)
            OK(s3ckpt_add_tensor(scene->states[rank], "w", &tensor));
    }
    OK(save(scene));
    gets(scene, 1, 1, NULL);
    read_warns(scene, 2, NULL);
    assert_memory_equal(held[2] + CUT, saved[2] + CUT, (COUNT - CUT) * sizeof(float));

    scene_launch(scene, RANKS, LOGGING());
    replicate(scene, S3CKPT_TENSOR(.ndim = 2, .shape = {150, 150}));
    gets(scene, 1, 1, NULL);
    gets(scene, 2, 2, BORROWED); /* its first range was the same as rank 0's */
}

static void add_stretch(struct scene *scene, int rank, int64_t start, int64_t count, unsigned flags)
{
    OK(s3ckpt_add_tensor(scene->states[rank], "w",
                         &S3CKPT_TENSOR(.data = held[rank] + start, .dtype = S3CKPT_F32, .ndim = 1,
                                        .shape = {(int64_t)floats}, .offset = &start, .extent = &count,
                                        .replica = rank, .replicas = 2, .flags = flags)));
}

static void a_small_box_is_never_spliced_with_another_ranks_large_one(void **state)
{
    struct scene *scene = *state;
    start_alike(10 + LARGE);
    drift(1, 0);
    drift(1, 100);
    scene_launch(scene, 2, LOGGING());
    for (int rank = 0; rank < 2; rank++) {
        add_stretch(scene, rank, 0, 10, S3CKPT_MAY_DIFFER);
        add_stretch(scene, rank, 10, LARGE, S3CKPT_MAY_DIFFER);
    }
    OK(save(scene));
    gets(scene, 1, 0, DROPPED);
}

/* Rank 0's share is the top half, and rank 1's shares are the bottoms of its two boxes, so they tile. */
static void replicas_that_are_cut_differently_are_never_spliced(void **state)
{
    struct scene *scene = *state;
    start_alike((size_t)256 * 256);
    drift(1, 0);
    scene_launch(scene, 2, LOGGING());
    for (int64_t i = 0; i < 3; i++) {
        int rank = i > 0;
        int64_t column = i == 2 ? 128 : 0;
        OK(s3ckpt_add_tensor(scene->states[rank], "w",
                             &S3CKPT_TENSOR(.data = held[rank] + column, .dtype = S3CKPT_F32, .ndim = 2,
                                            .shape = {256, 256}, .offset = S3CKPT_DIMS(0, column),
                                            .extent = S3CKPT_DIMS(256, rank ? 128 : 256),
                                            .strides = S3CKPT_DIMS(256, 1), .replica = rank, .replicas = 2)));
    }
    EXPECT(S3CKPT_MISMATCH, save(scene));
    assert_says(scene->error.message, "every replica must add the same boxes");

    start_alike(20);
    drift(1, 0);
    scene_launch(scene, 2, LOGGING());
    add_stretch(scene, 0, 0, 20, 0);
    add_stretch(scene, 1, 0, 10, 0);
    add_stretch(scene, 1, 10, 10, 0);
    OK(save(scene));
    gets(scene, 1, 0, DROPPED);
}

static void values_that_differ_go_back_to_their_ranks(void **state)
{
    struct scene *scene = *state;
    int64_t tokens[] = {0, 5, 123456789}, same[] = {4, 4, 4};
    scene_launch(scene, RANKS, LOGGING());
    for (int rank = 1; rank < RANKS; rank++) {
        OK(s3ckpt_add_int(scene->states[rank], "tokens", &tokens[rank]));
        OK(s3ckpt_add_int(scene->states[rank], "same", &same[rank]));
    }
    OK(scene_save(scene, 1, NULL));
    assert_says(save_warnings(scene), "\"tokens\" differs between ranks 1 and 2; " KEPT);
    assert_null(strstr(save_warnings(scene), "same"));
    tokens[1] = tokens[2] = 0;
    OK(s3ckpt_add_int(scene->states[0], "tokens", &tokens[0]));
    read_warns(scene, 0, BORROWED);
    read_warns(scene, 1, NULL);
    read_warns(scene, 2, NULL);
    assert_memory_equal(tokens, ((int64_t[]){5, 5, 123456789}), sizeof tokens);
}

static void a_blob_that_is_sized_by_its_entry_is_this_ranks_own(void **state)
{
    struct scene *scene = *state;
    for (int replicas = 0; replicas <= RANKS; replicas += RANKS) {
        const size_t lengths[] = {100, replicas ? 60000 : 4 * MIB, 0};
        start_alike(MIB);
        drift(1, 0);
        scene_launch(scene, RANKS, LOGGING());
        for (int rank = 0; rank < RANKS; rank++)
            OK(s3ckpt_add_blob(scene->states[rank], "b",
                               &S3CKPT_BLOB(.data = held[rank], .length = lengths[rank],
                                            .replica = replicas ? rank : 0, .replicas = replicas)));
        OK(save(scene));
        for (int rank = 0; rank < RANKS; rank++) {
            assert_int_equal(entry_of(scene, rank, "b").bytes, lengths[rank]);
            read_warns(scene, rank, NULL);
            assert_memory_equal(held[rank], saved[rank], lengths[rank]);
        }

        scene_launch(scene, 1, LOGGING());
        assert_int_equal(entry_of(scene, 0, "b").bytes, lengths[0]);
        OK(s3ckpt_add_blob(
            scene->states[0], "b",
            &S3CKPT_BLOB(.data = held[2], .length = lengths[1], .flags = S3CKPT_FROM_RANK, .from_rank = 1)));
        read_warns(scene, 0, NULL);
        assert_memory_equal(held[2], saved[1], lengths[1]);
    }
}

static void thousands_of_differing_entries_make_one_line_and_few_requests(void **state)
{
    struct scene *scene = *state;
    enum { COUNT = 3000 };
    int64_t values[] = {1, 22};
    char name[32];
    scene_launch(scene, RANKS, LOGGING());
    for (int i = 0; i < 2 * COUNT; i++) {
        text_print(name, sizeof name, "value/%d", i / 2);
        OK(s3ckpt_add_int(scene->states[i % 2], name, &values[i % 2]));
    }
    OK(scene_save(scene, 1, NULL));
    const char *warnings = save_warnings(scene);
    assert_says(warnings, " more; " KEPT);
    assert_true(strlen(warnings) < 2500 && strchr(warnings, '\n') == strrchr(warnings, '\n'));

    s3ckpt_checkpoint *checkpoint;
    const s3ckpt_entry *entry;
    OK(s3ckpt_checkpoint_open(&checkpoint, scene->roots[0], 1, NULL, &scene->error));
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0; i < COUNT; i++) {
            text_print(name, sizeof name, "value/%d", i);
            OK(s3ckpt_checkpoint_find_rank(checkpoint, name, 1, &entry, &scene->error));
            assert_true(entry->differs && entry->bytes == 2);
        }
        if (!pass) /* what has been fetched once is kept */
            assert_int_equal(remove(scene_file(scene, "*/*/index/00001-*")), 0);
    }
    for (int rank = 2; rank < 4; rank++) {
        OK(s3ckpt_checkpoint_find_rank(checkpoint, name, rank, &entry, &scene->error));
        assert_null(entry);
    }
    s3ckpt_checkpoint_close(checkpoint);
}

static void damage_to_any_copy_is_found(void **state)
{
    struct scene *scene = *state;
    start_alike(100);
    drift(1, 0);
    launch_vector(scene, RANKS, S3CKPT_OPTIONS(), 0);
    OK(save(scene));
    FILE *file = fopen(scene_file(scene, "*/*/data/00002-*"), "r+e");
    assert_true(file && fputs("damage", file) >= 0 && fclose(file) == 0);
    s3ckpt_checkpoint *checkpoint;
    OK(s3ckpt_checkpoint_open(&checkpoint, scene->roots[0], S3CKPT_LATEST, NULL, &scene->error));
    EXPECT(S3CKPT_DAMAGED, s3ckpt_checkpoint_verify(checkpoint, false, NULL, NULL, &scene->error));
    s3ckpt_checkpoint_close(checkpoint);
    EXPECT(S3CKPT_DAMAGED, scene_read(scene, 2));
    gets(scene, 1, 1, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(checksums_of_stretches_join),
        replica_test(replicas_that_are_alike_are_one_entry_and_warn_of_nothing),
        replica_test(an_embedding_after_an_unsynchronised_step_is_refused_or_whole),
        replica_test(stacked_experts_of_which_each_rank_trained_one_are_refused),
        replica_test(one_bit_is_found_however_the_replicas_lie),
        replica_test(a_replica_is_compared_before_its_save_returns),
        replica_test(must_match_fails_at_any_size_whatever_the_setting),
        replica_test(small_copies_that_differ_are_all_kept),
        replica_test(a_large_copy_that_may_differ_comes_whole_from_the_first),
        replica_test(small_shards_keep_each_copy_box_by_box),
        replica_test(a_small_box_is_never_spliced_with_another_ranks_large_one),
        replica_test(replicas_that_are_cut_differently_are_never_spliced),
        replica_test(values_that_differ_go_back_to_their_ranks),
        replica_test(a_blob_that_is_sized_by_its_entry_is_this_ranks_own),
        replica_test(thousands_of_differing_entries_make_one_line_and_few_requests),
        replica_test(damage_to_any_copy_is_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
