/*
 * One rank, driven by test/ranks/launch.py. Each line of input is a JSON object whose "do" names a command
 * below, and is answered by a line with its "status". Lines with an "operation" come from the saboteur.
 */
#include <jansson.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "base/clock.h"
#include "root.h"
#include "save/saver.h"
#include "test/support/saboteur.h"
#include "test/support/shard.h"

static s3ckpt_root *root;
static s3ckpt_error error;
static bool sabotaging;
static json_t *request, *reply;

static double real(const char *name)
{
    return json_number_value(json_object_get(request, name));
}

static int whole(const char *name)
{
    return (int)real(name);
}

static bool flag(const char *name)
{
    return json_is_true(json_object_get(request, name));
}

static const char *text(const char *name)
{
    return json_string_value(json_object_get(request, name));
}

static void answer(const char *name, json_t *value)
{
    json_object_set_new(reply, name, value);
}

static void send_line(json_t *line)
{
    flockfile(stdout);
    json_dumpf(line, stdout, JSON_COMPACT);
    putchar('\n');
    fflush(stdout);
    funlockfile(stdout);
    json_decref(line);
}

/* ---- Collectives, through files in a folder that is no part of the root ---- */

static struct {
    char folder[1024];
    int round;
} meeting;

static void meeting_path(char path[1100], int rank)
{
    text_print(path, 1100, "%s/%d-%d", meeting.folder, meeting.round, rank);
}

static bool post(const void *data, size_t bytes, int rank)
{
    char path[1100];
    meeting_path(path, rank);
    FILE *file = fopen(path, "wb");
    if (!file)
        return false;
    bool written = fwrite(data, 1, bytes, file) == bytes;
    return fclose(file) == 0 && written;
}

static bool collect(void *data, size_t bytes, int rank)
{
    char path[1100];
    meeting_path(path, rank);
    for (double end = clock_now() + 60; clock_now() < end; clock_sleep(0.005)) {
        FILE *file = fopen(path, "rb");
        size_t got = file ? fread(data, 1, bytes, file) : 0;
        if (file)
            fclose(file);
        if (got == bytes)
            return true;
    }
    return false;
}

static int own_rank, world_size;

static int broadcast(void *user, void *data, size_t bytes, int from_rank)
{
    (void)user;
    meeting.round++;
    return (own_rank == from_rank ? post(data, bytes, from_rank) : collect(data, bytes, from_rank)) ? 0 : -1;
}

static int all_gather(void *user, const void *mine, void *all, size_t bytes)
{
    (void)user;
    meeting.round++;
    bool ok = post(mine, bytes, own_rank);
    for (int rank = 0; ok && rank < world_size; rank++)
        ok = collect((char *)all + (size_t)rank * bytes, bytes, rank);
    return ok ? 0 : -1;
}

/* ---- Commands ---- */

static s3ckpt_status do_open(void)
{
    own_rank = whole("rank");
    world_size = whole("world_size");
    text_print(meeting.folder, sizeof meeting.folder, "%s", text("meeting") ? text("meeting") : "");
    s3ckpt_collective collective =
        S3CKPT_COLLECTIVE(.broadcast = broadcast, .all_gather = flag("all_gather") ? all_gather : NULL);
    s3ckpt_s3_options s3 = S3CKPT_S3_OPTIONS(.endpoint = text("endpoint"),
                                             .max_bytes_per_second = (uint64_t)whole("bytes_per_second"));
    return s3ckpt_open(&root, text("url"),
                       &S3CKPT_OPTIONS(.keep = whole("keep"), .s3 = &s3, .rank = own_rank,
                                       .world_size = world_size, .coordinator = whole("coordinator"),
                                       .collective = text("meeting") ? &collective : NULL,
                                       .run_id = text("run_id"), .timeout_seconds = real("timeout"),
                                       .part_size = STORE_MIN_PART,
                                       .connections = MAX(whole("connections"), 2), .threads = 1,
                                       .compression = S3CKPT_COMPRESS_OFF),
                       &error);
}

static void make_shard(struct shard *shard)
{
    shard_make(shard, (struct shard_layout){own_rank,
                                            world_size,
                                            {whole("rows"), whole("columns")},
                                            {whole("down"), whole("across")},
                                            (size_t)whole("ballast")});
    if (text("fail"))
        s3ckpt_state_fail(shard->state, text("fail"));
}

static void answer_report(const s3ckpt_report *report)
{
    answer("bytes", json_integer((json_int_t)report->bytes));
    answer("skipped", json_boolean(report->skipped));
    answer("slowest_rank", json_integer(report->ranks.slowest_rank));
    answer("transfer_seconds", json_real(report->transfer_seconds));
    answer("warnings", json_string(report->warnings));
}

static s3ckpt_status do_save(void)
{
    struct shard shard;
    make_shard(&shard);
    shard_fill(&shard, (uint32_t)whole("seed"));
    s3ckpt_job *job;
    s3ckpt_if_exists if_exists = flag("replace") ? S3CKPT_REPLACE
                                 : flag("skip")  ? S3CKPT_SKIP
                                                 : S3CKPT_REFUSE;
    s3ckpt_status status = s3ckpt_save(root, whole("step"), shard.state, NULL,
                                       &S3CKPT_SAVE_OPTIONS(.if_exists = if_exists, .urgent = flag("urgent"),
                                                            .deadline_seconds = real("deadline")),
                                       &job, &error);
    if (!status && !flag("background"))
        status = s3ckpt_job_wait(job, -1, &error);
    if (!status && !flag("background"))
        answer_report(s3ckpt_job_report(job));
    /* The saboteur numbers the sweep's operations too. */
    while (sabotaging && root->saver && atomic_load(&root->saver->sweeping))
        clock_sleep(0.001);
    s3ckpt_job_free(job);
    shard_free(&shard);
    return status;
}

static s3ckpt_status do_restore(void)
{
    struct shard shard;
    make_shard(&shard);
    int64_t step;
    s3ckpt_status status =
        s3ckpt_restore(root, whole("step"), shard.state, NULL,
                       &S3CKPT_RESTORE_OPTIONS(.fallback = flag("fallback")), &step, &error);
    if (!status) {
        uint32_t seeds[SHARD_SEEDS];
        json_t *found = json_array();
        for (size_t i = 0, count = shard_seeds(&shard, seeds); i < count; i++)
            json_array_append_new(found, json_integer(seeds[i]));
        answer("seeds", found);
        answer("own", json_integer(shard.own));
        answer("step", json_integer(step));
        answer_report(s3ckpt_restore_report(root));
    }
    shard_free(&shard);
    return status;
}

static s3ckpt_status do_verify(void)
{
    s3ckpt_checkpoint *checkpoint;
    TRY(s3ckpt_checkpoint_open(&checkpoint, root, whole("step"), NULL, &error));
    s3ckpt_status status = s3ckpt_checkpoint_verify(checkpoint, false, NULL, NULL, &error);
    s3ckpt_checkpoint_close(checkpoint);
    return status;
}

static s3ckpt_status do_list(void)
{
    static const char *const conditions[] = {"committed", "incomplete", "damaged"};
    s3ckpt_listing *listing;
    TRY(s3ckpt_list(root, false, &listing, &error));
    json_t *items = json_array();
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++) {
        const s3ckpt_item *item = s3ckpt_listing_item(listing, i);
        json_array_append_new(items, json_pack("[ss]", item->info->name, conditions[item->condition]));
    }
    answer("items", items);
    s3ckpt_listing_free(listing);
    return S3CKPT_OK;
}

static s3ckpt_status do_prune(void)
{
    return s3ckpt_prune(root, &S3CKPT_POLICY(.keep = whole("keep"), .grace_seconds = -1), false, NULL,
                        &error);
}

static s3ckpt_status do_any(void)
{
    bool any;
    TRY(s3ckpt_any_rank(root, flag("signalled"), &any, &error));
    answer("any", json_boolean(any));
    return S3CKPT_OK;
}

static s3ckpt_status do_flush(void)
{
    return s3ckpt_flush(root, &error);
}

static s3ckpt_status do_close(void)
{
    s3ckpt_status status = s3ckpt_close(root, &error);
    root = NULL;
    return status;
}

static void tell_operation(const char *operation, const char *key, bool struck)
{
    send_line(json_pack("{sssssb}", "operation", operation, "key", key, "struck", struck));
}

static s3ckpt_status do_sabotage(void)
{
    sabotaging = true;
    saboteur_arm(root->series.store, (enum sabotage)whole("sabotage"), (size_t)whole("at"), tell_operation);
    return S3CKPT_OK;
}

static s3ckpt_status do_land(void)
{
    saboteur_land();
    return S3CKPT_OK;
}

static const struct {
    const char *name;
    s3ckpt_status (*run)(void);
} commands[] = {{"open", do_open},         {"save", do_save},   {"restore", do_restore},
                {"verify", do_verify},     {"list", do_list},   {"prune", do_prune},
                {"any", do_any},           {"flush", do_flush}, {"close", do_close},
                {"sabotage", do_sabotage}, {"land", do_land}};

static s3ckpt_status run(const char *name)
{
    for (size_t i = 0; name && i < COUNT_OF(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return commands[i].run();
    return fail(&error, S3CKPT_INVALID, "no such command");
}

int main(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (char line[4096]; fgets(line, sizeof line, stdin); json_decref(request)) {
        request = json_loads(line, 0, NULL);
        reply = json_object();
        double started = clock_now();
        s3ckpt_status status = run(text("do"));
        answer("status", json_string(s3ckpt_status_name(status)));
        answer("seconds", json_real(clock_now() - started));
        if (status) {
            answer("culprit", json_integer(error.rank));
            answer("message", json_string(error.message));
        }
        send_line(reply);
    }
    return 0;
}
