/*
 * How metadata grows with ranks and tensors, through the public API and a directory store in TMPDIR.
 * Ranks upload one after another, and a process of its own commits their receipts. Tensors are narrow, so
 * that a rank holds little data but as many boxes as in a real model.
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/size.h"
#include "root_access.h"
#include "test/support/testing.h"

enum { TENSORS = 1000, COLUMNS = 17, HSDP_SHARDS = 64, ROUNDS = 5, NOISE = 4 << 20 };
#define REQUEST_SECONDS 0.03
enum { PAGE_KEYS = 1000 };
enum layout { FSDP, HSDP, DDP, ZERO, LAYOUTS };

static const char *const layout_names[] = {"FSDP", "HSDP", "DDP", "ZeRO"};
static const int64_t heights[] = {4096, 12288, 4096, 11008, 11008, 8192, 14336, 32000};
static char *noise, *scratch;
static s3ckpt_error error;

static void must(s3ckpt_status status)
{
    if (status)
        errx(1, "%s", error.message);
}

static double median(double *values, size_t count)
{
    for (size_t i = 1; i < count; i++)
        for (size_t j = i; j && values[j - 1] > values[j]; j--) {
            double moved = values[j];
            values[j] = values[j - 1];
            values[j - 1] = moved;
        }
    return values[count / 2];
}

/* To restore, every tensor lies at the start of `memory`. */
static s3ckpt_state *describe(enum layout layout, int rank, int ranks, int tensors, char *memory)
{
    s3ckpt_state *state;
    must(s3ckpt_state_new(&state));
    int shards = layout == DDP ? 1 : layout == HSDP ? MIN(HSDP_SHARDS, ranks) : ranks, shard = rank % shards;
    for (int i = 0; i < tensors; i++) {
        int64_t rows = heights[(size_t)i % COUNT_OF(heights)], whole = layout == ZERO ? rows * COLUMNS : rows;
        int64_t size = (whole + shards - 1) / shards, start = MIN(shard * size, whole);
        s3ckpt_range range = {start, size};
        int64_t offset[] = {start, 0}, extent[] = {MIN(size, whole - start), COLUMNS};
        s3ckpt_tensor tensor = S3CKPT_TENSOR(.dtype = S3CKPT_BF16, .ndim = 2, .shape = {rows, COLUMNS},
                                             .offset = offset, .extent = extent);
        tensor.data = memory + (memory == noise ? 2 * (i * 509 + shard * 131) % (NOISE / 2) : 0);
        if (layout == ZERO) {
            tensor.offset = tensor.extent = NULL;
            tensor.flat = &range;
        } else if (memory == noise) {
            /* A real model's shards are large. Without this, every replica would store these narrow ones. */
            tensor.flags = S3CKPT_MUST_MATCH;
            tensor.replica = rank / shards;
            tensor.replicas = (ranks - shard + shards - 1) / shards;
        }
        char name[64];
        text_print(name, sizeof name, "optimizer/state/layers.%d.mlp.proj%d.weight/exp_avg", i / 8, i % 8);
        s3ckpt_add_tensor(state, name, &tensor);
    }
    return state;
}

struct commit {
    double seconds, megabytes;
};

static char *upload(const char *folder, const char *run_id, enum layout layout, int rank, int ranks)
{
    s3ckpt_root *root;
    s3ckpt_job *job;
    s3ckpt_state *state = describe(layout, rank, ranks, TENSORS, noise);
    must(s3ckpt_open(&root, folder,
                     &S3CKPT_OPTIONS(.rank = rank, .world_size = ranks, .run_id = run_id,
                                     .compression = S3CKPT_COMPRESS_OFF),
                     &error));
    must(s3ckpt_save(root, 1, state, NULL, &S3CKPT_SAVE_OPTIONS(.upload_only = true, .blocking = true), &job,
                     &error));
    char *receipt = strdup(s3ckpt_job_report(job)->receipt);
    if (!receipt)
        err(1, "a receipt");
    s3ckpt_job_free(job);
    s3ckpt_state_free(state);
    must(s3ckpt_close(root, &error));
    return receipt;
}

/* ---- A store at a cloud's distance: each request takes 30 ms, and a listing takes one for 1,000 keys ----
 */

static const struct store_ops *near;

static s3ckpt_status far_put(struct store *store, const char *key, const struct store_body *body,
                             const struct call *call)
{
    clock_sleep(REQUEST_SECONDS);
    return near->put(store, key, body, call);
}

static s3ckpt_status far_get(struct store *store, const char *key, uint64_t offset, uint64_t size,
                             store_sink *sink, void *user, const struct call *call)
{
    clock_sleep(REQUEST_SECONDS);
    return near->get(store, key, offset, size, sink, user, call);
}

struct pager {
    store_visitor *visit;
    void *user;
    size_t count;
};

static s3ckpt_status page(void *user, const struct store_item *item, s3ckpt_error *failure)
{
    struct pager *pager = user;
    if (++pager->count % PAGE_KEYS == 0)
        clock_sleep(REQUEST_SECONDS);
    return pager->visit(pager->user, item, failure);
}

static s3ckpt_status far_list(struct store *store, const char *prefix, bool shallow, store_visitor *visit,
                              void *user, const struct call *call)
{
    clock_sleep(REQUEST_SECONDS);
    return near->list(store, prefix, shallow, page, &(struct pager){visit, user, 0}, call);
}

static void move_far_away(struct store *store)
{
    static struct store_ops far;
    far = *(near = store->ops);
    far.put = far_put;
    far.get = far_get;
    far.list = far_list;
    store->ops = &far;
}

/* ---- The measurements ---- */

static struct commit save(const char *folder, enum layout layout, int ranks, bool distant)
{
    char run_id[S3CKPT_RUN_ID_SIZE], **receipts = calloc((size_t)ranks, sizeof *receipts);
    if (!receipts)
        err(1, "receipts");
    must(s3ckpt_new_run_id(run_id, &error));
    for (int rank = 0; rank < ranks; rank++)
        receipts[rank] = upload(folder, run_id, layout, rank, ranks);

    fflush(stdout);
    double began = clock_now();
    pid_t child = fork();
    if (!child) {
        s3ckpt_root *root;
        s3ckpt_state *nothing;
        must(s3ckpt_state_new(&nothing));
        must(s3ckpt_open(
            &root, folder,
            &S3CKPT_OPTIONS(.world_size = ranks, .run_id = run_id, .connections = distant ? 160 : 0),
            &error));
        if (distant)
            move_far_away(root_store(root));
        must(s3ckpt_save(root, 1, nothing, NULL,
                         &S3CKPT_SAVE_OPTIONS(.receipts = (const char *const *)receipts,
                                              .receipt_count = (size_t)ranks, .blocking = true),
                         NULL, &error));
        _exit(0);
    }
    int status;
    struct rusage usage;
    if (child < 0 || wait4(child, &status, 0, &usage) != child || status)
        errx(1, "the commit failed");
    struct commit commit = {clock_now() - began, (double)usage.ru_maxrss * 1024 / 1e6};
    for (int rank = 0; rank < ranks; rank++)
        free(receipts[rank]);
    free(receipts);
    return commit;
}

/* The most that any of a few ranks fetches. */
static double restored_megabytes(const char *folder, enum layout layout, int ranks)
{
    uint64_t most = 0;
    for (int i = 0; i < ROUNDS; i++) {
        s3ckpt_root *root;
        s3ckpt_state *state = describe(layout, i * (ranks - 1) / (ROUNDS - 1), ranks, TENSORS, scratch);
        must(s3ckpt_open(&root, folder, NULL, &error));
        must(s3ckpt_restore(root, 1, state, NULL, NULL, NULL, &error));
        most = MAX(most, s3ckpt_restore_report(root)->metadata_bytes);
        s3ckpt_state_free(state);
        must(s3ckpt_close(root, &error));
    }
    return (double)most / 1e6;
}

static void measure_ranks(enum layout layout, int ranks)
{
    double small[3];
    for (size_t i = 0; i < COUNT_OF(small); i++) {
        char *folder = temp_folder_new();
        small[i] = save(folder, layout, (ranks + 5) / 10, false).seconds;
        temp_folder_free(folder);
    }
    char *folder = temp_folder_new();
    struct commit large = save(folder, layout, ranks, false);
    double base = median(small, COUNT_OF(small));
    printf("| %s | %.2f s | %.2f s | %.1f× | %.0f MB | %.2f MB |\n", layout_names[layout], base,
           large.seconds, large.seconds / base, large.megabytes,
           restored_megabytes(folder, layout, ranks * 3 / 4));
    temp_folder_free(folder);
}

static void measure_distant_commit(int ranks)
{
    char *folder = temp_folder_new();
    struct commit commit = save(folder, FSDP, ranks, true);
    printf("\nAt 30 ms a request and on 160 connections, the commit of %d FSDP ranks takes %.1f s from their "
           "receipts "
           "(target < 10 s), and %.0f MB.\n",
           ranks, commit.seconds, commit.megabytes);
    temp_folder_free(folder);
}

/* Describing, saving and restoring tensors of one row. */
static double many_tensors(int tensors)
{
    char *folder = temp_folder_new();
    double began = clock_now();
    s3ckpt_root *root;
    s3ckpt_state *state;
    must(s3ckpt_state_new(&state));
    for (int i = 0; i < tensors; i++) {
        char name[64];
        text_print(name, sizeof name, "model/experts.%d.weight", i);
        s3ckpt_add_tensor(state, name,
                          &S3CKPT_TENSOR(.data = noise + (size_t)i * 32 % NOISE, .dtype = S3CKPT_BF16,
                                         .ndim = 1, .shape = {16}));
    }
    must(s3ckpt_open(&root, folder, NULL, &error));
    must(s3ckpt_save(root, 1, state, NULL, NULL, NULL, &error));
    must(s3ckpt_flush(root, &error));
    must(s3ckpt_restore(root, 1, state, NULL, NULL, NULL, &error));
    must(s3ckpt_close(root, &error));
    s3ckpt_state_free(state);
    double seconds = clock_now() - began;
    temp_folder_free(folder);
    return seconds;
}

int main(void)
{
    const char *given = getenv("SCALE");
    double scale = given ? strtod(given, NULL) : 1;
    int ranks = (int)MAX(4096 * scale, 20), tensors = (int)MAX(10000 * scale, 10);
    noise = malloc(NOISE);
    scratch = malloc(NOISE);
    if (!noise || !scratch)
        err(1, "memory");
    fill_noise(noise, NOISE, 1);

    printf("### Many ranks, with %d tensors each\n\n"
           "| layout | commit of %d ranks | of %d | ratio (target ≤ 15×) | its peak memory (< 1 GB) | "
           "metadata that one of %d fetches (< 10 MB) |\n|---|---|---|---|---|---|\n",
           TENSORS, (ranks + 5) / 10, ranks, ranks * 3 / 4);
    for (enum layout layout = 0; layout < LAYOUTS; layout++)
        measure_ranks(layout, ranks);

    measure_distant_commit(4 * ranks);

    double few[ROUNDS], many[ROUNDS];
    for (int i = 0; i < ROUNDS; i++) {
        few[i] = many_tensors(tensors);
        many[i] = many_tensors(10 * tensors);
    }
    printf(
        "\nOne rank saves and restores %d tiny tensors in %.3f s, and %d in %.3f s: %.1f× (target ≤ 15×).\n",
        tensors, median(few, ROUNDS), 10 * tensors, median(many, ROUNDS),
        median(many, ROUNDS) / median(few, ROUNDS));
    return 0;
}
