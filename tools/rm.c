#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "output.h"
#include "quantity.h"
#include "session.h"

static bool is_after(const struct session *session, const s3ckpt_item *item)
{
    if (item->condition == S3CKPT_IS_INCOMPLETE || item->info->step <= session->settings->after)
        return false;
    /* A named checkpoint, a copy or another series may have a step too. */
    char *name = session_step_name(session, item->info->step);
    bool in_series = strcmp(name, item->info->name) == 0;
    free(name);
    return in_series;
}

static int highest_first(const void *left, const void *right)
{
    int64_t a = (*(const s3ckpt_item *const *)left)->info->step,
            b = (*(const s3ckpt_item *const *)right)->info->step;
    return (a < b) - (a > b);
}

/*
 * Adds the checkpoint `only`, or if that is NULL all after the step. The highest go first, so that an
 * interruption leaves a series with no hole, and a base outlives what needs it.
 */
static s3ckpt_status choose_listed(struct session *session, const char *only, json_t *names)
{
    s3ckpt_listing *listing;
    s3ckpt_status status = s3ckpt_list(session->root, true, &listing, &session->error);
    if (status != S3CKPT_OK)
        return status;
    size_t count = s3ckpt_listing_count(listing);
    const s3ckpt_item **items = need(calloc(count + 1, sizeof(const s3ckpt_item *)));
    for (size_t i = 0; i < count; i++)
        items[i] = s3ckpt_listing_item(listing, i);
    qsort(items, count, sizeof(const s3ckpt_item *), highest_first);
    for (size_t i = 0; status == S3CKPT_OK && i < count; i++) {
        const s3ckpt_item *item = items[i];
        if (only ? strcmp(only, item->info->name) != 0 : !is_after(session, item))
            continue;
        if (!only || json_array_size(names) == 0)
            push(names, text_json(item->info->name));
        if (item->pinned)
            status = session_fail(session, S3CKPT_DENIED,
                                  "%s is pinned, so nothing was deleted; unpin it first", item->info->name);
    }
    free(items);
    s3ckpt_listing_free(listing);
    return status;
}

static s3ckpt_status choose_after(struct session *session, const char *url, json_t *names)
{
    s3ckpt_status status = session_open_series(session, url);
    return status == S3CKPT_OK ? choose_listed(session, NULL, names) : status;
}

/* Fails early for a checkpoint that is absent or pinned, so that the user is not asked about it. */
static s3ckpt_status choose_one(struct session *session, const char *url, json_t *names)
{
    s3ckpt_status status = session_target(session, url);
    if (status != S3CKPT_OK)
        return status;
    char *name = session_target_name(session);
    if (session->settings->yes)
        push(names, text_json(name));
    else
        status = choose_listed(session, name, names);
    if (status == S3CKPT_OK && json_array_size(names) == 0)
        status = session_fail(session, S3CKPT_NOT_FOUND,
                              "%s has no %s to delete; `s3ckpt ls` shows what it has", url, name);
    free(name);
    return status;
}

static s3ckpt_status confirm(struct session *session, const json_t *names)
{
    if (!isatty(STDIN_FILENO))
        return session_fail(session, S3CKPT_INVALID,
                            "rm asks before it deletes, and there is no terminal; add --yes");
    size_t count = json_array_size(names);
    for (size_t i = 0; i < count; i++)
        complain("will delete %s", json_string_value(json_array_get(names, i)));
    fprintf(stderr, "Delete %zu checkpoint%s for good? [y/N] ", count, count == 1 ? "" : "s");
    char answer[16];
    if (!was_interrupted() && fgets(answer, sizeof answer, stdin) &&
        (strcasecmp(answer, "y\n") == 0 || strcasecmp(answer, "yes\n") == 0))
        return S3CKPT_OK;
    return session_fail(session, S3CKPT_CANCELLED, "nothing was deleted");
}

static s3ckpt_status remove_all(struct session *session, const json_t *names)
{
    const struct command_line *settings = session->settings;
    json_t *deleted = json_array();
    s3ckpt_status status = S3CKPT_OK;
    for (size_t i = 0; status == S3CKPT_OK && i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        status = s3ckpt_remove(session->root, S3CKPT_NO_STEP, name, &session->error);
        /* A pruner may have deleted it meanwhile. */
        if (status == S3CKPT_NOT_FOUND && settings->after != UNSET)
            status = S3CKPT_OK;
        if (status == S3CKPT_OK)
            push(deleted, json_pack("{sssb}", "name", name, "deleted", true));
        if (status == S3CKPT_OK && !settings->json && !settings->quiet)
            say("deleted %s", name);
    }
    if (settings->json && (status == S3CKPT_OK || json_array_size(deleted) > 0))
        print_json(json_incref(deleted));
    json_decref(deleted);
    return status;
}

static int run(const struct command_line *settings)
{
    bool after = settings->after != UNSET;
    if (after && (settings->step != UNSET || settings->name))
        return wrong_usage(settings, "give only one of --step, --name and --after");
    if (after && settings->after < 0)
        return wrong_usage(settings, "--after needs the number of a step");

    struct session session;
    json_t *names = need(json_array());
    session_init(&session, settings);
    s3ckpt_status status = (after ? choose_after : choose_one)(&session, settings->operands[0], names);
    if (status == S3CKPT_OK && json_array_size(names) == 0 && !settings->quiet)
        complain("there is no checkpoint after step %jd in %s", (intmax_t)settings->after,
                 settings->operands[0]);
    if (status == S3CKPT_OK && json_array_size(names) > 0 && !settings->yes)
        status = confirm(&session, names);
    if (status == S3CKPT_OK)
        status = remove_all(&session, names);
    json_decref(names);
    return session_end(&session, status);
}

static const struct option options[] = {
    {"after", "N", OPTION_STEP, SETTING(after), "every checkpoint of the series above step N", 0},
    {"yes", NULL, OPTION_FLAG, SETTING(yes), "do not ask", 'y'},
    {0},
};

const struct command rm_command = {
    .name = "rm",
    .operands = {"ROOT"},
    .required = "(--step N | --name NAME | --after N)",
    .summary = "delete one checkpoint, or all after a step",
    .description = "Deletes one checkpoint, or all after a step, once you have said yes. Pinned ones\n"
                   "are refused. Objects that s3ckpt did not write are left.\n",
    .examples = "  s3ckpt rm s3://bucket/run --step 1100\n"
                "  s3ckpt rm s3://bucket/run --after 500 --yes\n",
    .options = {which_options, options},
    .run = run,
};
