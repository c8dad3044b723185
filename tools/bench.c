#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "output.h"
#include "quantity.h"
#include "session.h"

#define DEFAULT_BYTES (UINT64_C(1) << 30)
#define DEFAULT_RUNS 3

static const char *const mode_names[] = {"auto", "on", "off"};

struct bench {
    struct session session;
    char name[sizeof "bench-" + S3CKPT_RUN_ID_SIZE];
    uint16_t *weights;
    size_t count, runs;
    s3ckpt_state *state;
    double *save_seconds, *restore_seconds; /* Each run has an element in both. */
    uint64_t stored_bytes;                  /* This is from the last run. */
    uint64_t retries;
    bool may_exist;
};

/* Returns roughly normal bf16 values, which compress about as well as trained weights do. */
static uint16_t weight_at(uint64_t index)
{
    uint64_t bits = (index + 1) * UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 31) * UINT64_C(0xbf58476d1ce4e5b9);
    bits ^= bits >> 29;
    int sum = (int)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
    float value = (float)(sum - 0x1fffe) * 5e-7F;
    uint32_t word;
    memcpy(&word, &value, sizeof word);
    return (uint16_t)(word >> 16);
}

static s3ckpt_status time_save(struct bench *bench, size_t run)
{
    struct session *session = &bench->session;
    s3ckpt_job *job = NULL;
    session_progress(session, "saving");
    double started = seconds_now();
    s3ckpt_status status =
        s3ckpt_save(session->root, S3CKPT_NO_STEP, bench->state, NULL,
                    &S3CKPT_SAVE_OPTIONS(.name = bench->name, .blocking = true), &job, &session->error);
    bench->save_seconds[run] = seconds_now() - started;
    bench->may_exist = status == S3CKPT_OK || status == S3CKPT_CANCELLED || status == S3CKPT_IN_DOUBT;
    if (status == S3CKPT_OK) {
        bench->stored_bytes = s3ckpt_job_report(job)->stored_bytes;
        bench->retries += s3ckpt_job_report(job)->retries;
    }
    s3ckpt_job_free(job);
    return status;
}

static s3ckpt_status time_restore(struct bench *bench, size_t run)
{
    struct session *session = &bench->session;
    memset(bench->weights, 0, bench->count * sizeof *bench->weights);
    session_progress(session, "restoring");
    double started = seconds_now();
    s3ckpt_status status =
        s3ckpt_restore(session->root, S3CKPT_NO_STEP, bench->state, NULL,
                       &S3CKPT_RESTORE_OPTIONS(.name = bench->name), NULL, &session->error);
    bench->restore_seconds[run] = seconds_now() - started;
    if (status != S3CKPT_OK)
        return status;
    bench->retries += s3ckpt_restore_report(session->root)->retries;
    for (size_t i = 0; i < bench->count; i++)
        if (bench->weights[i] != weight_at(i))
            return session_fail(session, S3CKPT_DAMAGED, "element %zu came back changed", i);
    return S3CKPT_OK;
}

/* The cleanup opens a root of its own, so that an interruption does not cancel it. */
static void clean_up(struct bench *bench)
{
    struct session cleaner;
    const char *url = bench->session.settings->operands[0];
    session_init(&cleaner, bench->session.settings);
    cleaner.options.interrupted = NULL;
    s3ckpt_status status = session_open(&cleaner, url);
    if (status == S3CKPT_OK)
        status = s3ckpt_remove(cleaner.root, S3CKPT_NO_STEP, bench->name, &cleaner.error);
    if (session_end(&cleaner, status == S3CKPT_NOT_FOUND ? S3CKPT_OK : status) != EXIT_DONE)
        complain("warning: %s is left; delete it with `s3ckpt rm %s --name %s`", bench->name, url,
                 bench->name);
}

static int compare_seconds(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Summarises the runs' rates, in bytes a second. */
static json_t *rates_json(const struct bench *bench, double *seconds)
{
    double bytes = (double)(bench->count * sizeof *bench->weights);
    size_t last = bench->runs - 1;
    qsort(seconds, bench->runs, sizeof *seconds, compare_seconds);
    return json_pack("{sososo}", "median",
                     real_json(2 * bytes / (seconds[last / 2] + seconds[(last + 1) / 2])), "min",
                     real_json(bytes / seconds[last]), "max", real_json(bytes / seconds[0]));
}

static s3ckpt_status measure(struct bench *bench, int mode, json_t *results)
{
    struct session *session = &bench->session;
    session->options.compression = (s3ckpt_compression)mode;
    bench->retries = 0;
    s3ckpt_status status = session_open(session, session->settings->operands[0]);
    for (size_t run = 0; status == S3CKPT_OK && run < bench->runs; run++) {
        status = time_save(bench, run);
        if (status == S3CKPT_OK)
            status = time_restore(bench, run);
        if (status != S3CKPT_OK) {
            s3ckpt_close(session->root, NULL);
            session->root = NULL;
        }
        if (bench->may_exist)
            clean_up(bench);
    }
    if (status != S3CKPT_OK)
        return status;
    json_t *result = json_pack("{ss}", "compress", mode_names[mode]);
    put_count(result, "bytes", bench->count * sizeof *bench->weights);
    put_count(result, "stored_bytes", bench->stored_bytes);
    put_count(result, "retries", bench->retries);
    put(result, "save_bytes_per_second", rates_json(bench, bench->save_seconds));
    put(result, "restore_bytes_per_second", rates_json(bench, bench->restore_seconds));
    push(results, result);
    return S3CKPT_OK;
}

static double figure(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static void add_rates(struct text_table *table, const json_t *rates)
{
    table_cell(table, "%s/s", format_size(figure(rates, "median")).text);
    table_cell(table, "%.0f%%",
               100 * (figure(rates, "max") - figure(rates, "min")) / figure(rates, "median"));
}

static void print_table(const struct bench *bench, const json_t *results)
{
    struct text_table table = {.alignment = "lrrrrrr"};
    table_titles(&table, "COMPRESS SAVE SPREAD RESTORE SPREAD STORED RETRIES");
    for (size_t i = 0; i < json_array_size(results); i++) {
        const json_t *result = json_array_get(results, i);
        table_cell(&table, "%s", json_string_value(json_object_get(result, "compress")));
        add_rates(&table, json_object_get(result, "save_bytes_per_second"));
        add_rates(&table, json_object_get(result, "restore_bytes_per_second"));
        table_cell(&table, "%.0f%%", 100 * figure(result, "stored_bytes") / figure(result, "bytes"));
        table_cell(&table, "%.0f", figure(result, "retries"));
    }
    table_print(&table);
    say("medians of %zu run%s with %s of random bf16 weights in host memory", bench->runs,
        bench->runs == 1 ? "" : "s", format_size((double)(bench->count * sizeof *bench->weights)).text);
}

static s3ckpt_status prepare(struct bench *bench)
{
    struct session *session = &bench->session;
    uint64_t bytes = session->settings->size ? session->settings->size : DEFAULT_BYTES;
    bench->count = (bytes + 1) / sizeof *bench->weights;
    if (bytes / (uint64_t)sysconf(_SC_PAGESIZE) < (uint64_t)sysconf(_SC_PHYS_PAGES))
        bench->weights = calloc(bench->count, sizeof *bench->weights);
    if (!bench->weights || s3ckpt_state_new(&bench->state) != S3CKPT_OK)
        return session_fail(session, S3CKPT_NO_MEMORY, "%s does not fit in memory; lower --size",
                            format_size((double)bytes).text);
    for (size_t i = 0; i < bench->count; i++)
        bench->weights[i] = weight_at(i);
    s3ckpt_add_tensor(bench->state, "weights",
                      &S3CKPT_TENSOR(.data = bench->weights, .dtype = S3CKPT_BF16, .ndim = 1,
                                     .shape = {(int64_t)bench->count}));
    return s3ckpt_new_run_id(stpcpy(bench->name, "bench-"), &session->error);
}

static int run(const struct command_line *settings)
{
    struct bench bench = {.runs = settings->runs ? (size_t)settings->runs : DEFAULT_RUNS};
    json_t *results = need(json_array());
    bench.save_seconds = need(calloc(bench.runs, sizeof(double)));
    bench.restore_seconds = need(calloc(bench.runs, sizeof(double)));
    session_init(&bench.session, settings);
    s3ckpt_status status = prepare(&bench);
    for (int mode = S3CKPT_COMPRESS_OFF; status == S3CKPT_OK && mode >= S3CKPT_COMPRESS_AUTO; mode--)
        if (settings->compress < 0 || settings->compress == mode)
            status = measure(&bench, mode, results);
    if (status == S3CKPT_OK && settings->json)
        print_json(json_incref(results));
    else if (status == S3CKPT_OK)
        print_table(&bench, results);

    int exit_status = session_end(&bench.session, status);
    json_decref(results);
    s3ckpt_state_free(bench.state);
    free(bench.weights);
    free(bench.save_seconds);
    free(bench.restore_seconds);
    return exit_status;
}

static const struct option options[] = {
    {"size", "SIZE", OPTION_SIZE, SETTING(size), "of the checkpoint (default 1GiB)", 0},
    {"runs", "N", OPTION_COUNT, SETTING(runs), "of each setting (default 3)", 0},
    {"compress", "auto|on|off", OPTION_CHOICE, SETTING(compress), "only this setting (default: all three)",
     0},
    {0},
};

const struct command bench_command = {
    .name = "bench",
    .operands = {"ROOT"},
    .summary = "measure how fast a store saves and restores",
    .description = "Saves a checkpoint from memory to ROOT under a name of its own, restores and\n"
                   "compares it, and deletes it. Rates count bytes before compression.\n",
    .examples = "  s3ckpt bench s3://bucket/scratch\n"
                "  s3ckpt bench s3://bucket/scratch --size 8GiB --connections 64 --compress off\n",
    .options = {options},
    .run = run,
};
