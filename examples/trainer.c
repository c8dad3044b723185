/*
 * A data-parallel trainer whose Adam state is sharded as in ZeRO-1. It resumes from the latest checkpoint,
 * saves as it goes, and on SIGTERM to any rank saves at once and stops. However often it is interrupted, and
 * on however many ranks it comes back, it ends with the same weights.
 *
 *     build/examples/trainer s3://bucket/run --ranks 4 --steps 1000 --every 100 --keep 3
 *
 * --die-at STEP kills a rank there, and --table MIB adds a frozen table of that size. With GPU memory, see
 * cuda_nccl.c for the stream and the fence.
 */
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <s3ckpt.h>

#include "trainer_model.h"
#include "trainer_team.h"

enum { BATCH = 32, PADDED_WEIGHTS = WEIGHTS + TEAM_MAX_RANKS };

static struct {
    int64_t steps, every, keep, ranks, die_at, table;
} flags = {.steps = 1000, .every = 100, .keep = 3, .ranks = 1};

static struct team team;
static volatile sig_atomic_t signalled;
static s3ckpt_error error;
static s3ckpt_job *job; /* This is the latest save. */

/* The state. Every rank has all the weights, and Adam's moments for the `shard` of them from `first` on. */
static float weights[PADDED_WEIGHTS], *m, *v;
static int first, shard;
static int64_t step, samples_seen;
/* The frozen table is divided among the ranks by rows. */
static uint16_t *table;
static int64_t first_row, rows;

static void check(s3ckpt_status status)
{
    if (status == S3CKPT_OK)
        return;
    fprintf(stderr, "trainer: %s\n", error.message);
    exit(1);
}

/* Each shard is told as a range of a whole tensor, so that any number of ranks can restore it. */
static void describe(s3ckpt_state *state, const struct parameter *p)
{
    char name[64];
    s3ckpt_tensor whole =
        S3CKPT_TENSOR(.dtype = S3CKPT_F32, .ndim = p->ndim, .shape = {p->shape[0], p->shape[1]});

    s3ckpt_tensor copy = whole;
    copy.data = weights + p->start;
    copy.replica = team.rank;
    copy.replicas = team.size;
    snprintf(name, sizeof name, "model/%s", p->name);
    s3ckpt_add_tensor(state, name, &copy);

    int from = first > p->start ? first : p->start;
    int to = first + shard < p->start + p->count ? first + shard : p->start + p->count;
    for (int moment = 0; moment < 2 && from < to; moment++) {
        s3ckpt_tensor range = whole;
        range.data = (moment ? v : m) + (from - first);
        range.flat = S3CKPT_RANGE(from - p->start, to - from);
        snprintf(name, sizeof name, "adam/%s/%s", moment ? "v" : "m", p->name);
        s3ckpt_add_tensor(state, name, &range);
    }
}

static void describe_table(s3ckpt_state *state)
{
    int64_t all_rows = flags.table * TABLE_ROWS_PER_MIB;
    first_row = all_rows * team.rank / team.size;
    rows = all_rows * (team.rank + 1) / team.size - first_row;
    table = calloc((size_t)rows, TABLE_COLUMNS * sizeof *table);
    if (!table)
        abort();
    s3ckpt_add_tensor(state, "model/table",
                      &S3CKPT_TENSOR(.data = table, .dtype = S3CKPT_BF16, .ndim = 2,
                                     .shape = {all_rows, TABLE_COLUMNS}, .offset = S3CKPT_DIMS(first_row, 0),
                                     .extent = S3CKPT_DIMS(rows, TABLE_COLUMNS)));
}

static void print_report(const char *verb, const s3ckpt_report *report)
{
    double mib = (double)report->bytes / (1 << 20);
    if (team.rank == 0 && flags.table)
        printf("  rank 0 %s its %.0f MiB of %s in %.2f s, at %.0f MiB/s\n", verb, mib, report->name,
               report->seconds, mib / report->seconds);
}

/* Waits for the save in flight, if there is one. */
static void finish_save(void)
{
    if (!job)
        return;
    check(s3ckpt_job_wait(job, -1, &error));
    print_report("saved", s3ckpt_job_report(job));
}

static void train_step(void)
{
    /* Gradients are summed in the order of the samples, which no number of ranks changes. */
    static float gradients[BATCH + TEAM_MAX_RANKS][WEIGHTS];
    int share = (BATCH + team.size - 1) / team.size, own = team.rank * share;
    for (int i = own; i < own + share && i < BATCH; i++)
        model_gradient(weights, samples_seen + i, gradients[i]);
    team_all_gather(&team, gradients[own], gradients, (size_t)share * sizeof *gradients);
    samples_seen += BATCH;
    step++;

    float rate = 0.003F * sqrtf(1 - powf(0.999F, (float)step)) / (1 - powf(0.9F, (float)step));
    for (int i = 0; i < shard && first + i < WEIGHTS; i++) {
        float gradient = 0;
        for (int sample = 0; sample < BATCH; sample++)
            gradient += gradients[sample][first + i] / BATCH;
        m[i] = 0.9F * m[i] + 0.1F * gradient;
        v[i] = 0.999F * v[i] + 0.001F * gradient * gradient;
        weights[first + i] -= rate * m[i] / (sqrtf(v[i]) + 1e-8F);
    }
    team_all_gather(&team, weights + first, weights, (size_t)shard * sizeof *weights);
}

static void save(s3ckpt_root *root, const s3ckpt_state *state, bool urgent)
{
    char metadata[64];
    double loss = model_test_loss(weights);
    snprintf(metadata, sizeof metadata, "{\"loss\": %g}", loss);
    /* With one save in flight at a time, a crash costs at most two intervals. */
    if (!urgent)
        finish_save();
    s3ckpt_job_free(job);
    check(s3ckpt_save(root, step, state, NULL, &S3CKPT_SAVE_OPTIONS(.metadata = metadata, .urgent = urgent),
                      &job, &error));
    if (team.rank == 0)
        printf("step %" PRId64 ": loss %.4f, saving\n", step, loss);
}

static void train(const char *url)
{
    s3ckpt_root *root;
    s3ckpt_collective collective =
        S3CKPT_COLLECTIVE(.user = &team, .broadcast = team_broadcast, .all_gather = team_all_gather);
    check(s3ckpt_open(&root, url,
                      &S3CKPT_OPTIONS(.keep = flags.keep, .rank = team.rank, .world_size = team.size,
                                      .collective = &collective),
                      &error));

    s3ckpt_state *state;
    if (s3ckpt_state_new(&state) != S3CKPT_OK)
        abort();
    for (int i = 0; i < PARAMETERS; i++)
        describe(state, &parameters[i]);
    s3ckpt_add_int(state, "samples_seen", &samples_seen);
    if (flags.table)
        describe_table(state);

    check(s3ckpt_resume(root, state, NULL, &step, &error));
    if (step)
        print_report("restored", s3ckpt_restore_report(root));
    else
        table_init(table, first_row, rows);
    if (team.rank == 0)
        printf("%s step %" PRId64 ": loss %.4f\n", step ? "resumed at" : "starting at", step,
               model_test_loss(weights));

    bool preempted = false;
    while (step < flags.steps && !preempted) {
        train_step();
        check(s3ckpt_any_rank(root, signalled, &preempted, &error));
        if (preempted || step % flags.every == 0 || step == flags.steps)
            save(root, state, preempted);
        if (step == flags.die_at && team.rank == team.size - 1)
            raise(SIGKILL);
    }
    finish_save();
    s3ckpt_job_free(job);
    check(s3ckpt_close(root, &error));
    s3ckpt_state_free(state);

    if (team.rank == 0 && step < flags.steps)
        printf("pre-empted at step %" PRId64 "\n", step);
    else if (team.rank == 0)
        printf("final weights %016" PRIx64 "\n", model_checksum(weights));
}

static bool parse_flag(const char *name, const char *text)
{
    int64_t *value = strcmp(name, "--steps") == 0    ? &flags.steps
                     : strcmp(name, "--every") == 0  ? &flags.every
                     : strcmp(name, "--keep") == 0   ? &flags.keep
                     : strcmp(name, "--ranks") == 0  ? &flags.ranks
                     : strcmp(name, "--die-at") == 0 ? &flags.die_at
                     : strcmp(name, "--table") == 0  ? &flags.table
                                                     : NULL;
    char *end;
    return value && (*value = strtoll(text, &end, 10)) > 0 && !*end;
}

static void note_signal(int signal_number)
{
    (void)signal_number;
    signalled = 1;
}

int main(int argc, char **argv)
{
    bool valid = argc % 2 == 0 && argv[1][0] != '-';
    for (int i = 2; valid && i < argc; i += 2)
        valid = parse_flag(argv[i], argv[i + 1]);
    if (!valid || flags.ranks > TEAM_MAX_RANKS || flags.table > INT32_MAX) {
        fprintf(stderr,
                "usage: trainer ROOT [--steps N] [--every N] [--keep N] [--ranks 1..%d] [--die-at STEP] "
                "[--table MIB]\n",
                TEAM_MAX_RANKS);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = note_signal, .sa_flags = SA_RESTART}, NULL);
    team = team_launch((int)flags.ranks);

    shard = (WEIGHTS + team.size - 1) / team.size;
    first = team.rank * shard;
    m = calloc((size_t)shard, sizeof *m);
    v = calloc((size_t)shard, sizeof *v);
    if (!m || !v)
        abort();
    model_init(weights);
    train(argv[1]);
    free(table);
    free(m);
    free(v);
    return 0;
}
