#include <stdlib.h>
#include <string.h>

#include "output.h"
#include "quantity.h"
#include "session.h"

static void print_table(const s3ckpt_listing *listing)
{
    struct text_table table = {.alignment = "lllrl"};
    size_t count = s3ckpt_listing_count(listing), deleted = 0;
    uint64_t freed = 0;
    table_titles(&table, "NAME STATE ACTION FREED WHY");
    for (size_t i = 0; i < count; i++) {
        const s3ckpt_item *item = s3ckpt_listing_item(listing, i);
        table_cell(&table, "%s", item->info->name);
        table_cell(&table, "%s", condition_name(item->condition));
        table_cell(&table, "%s", item->deleted ? "delete" : "keep");
        table_cell(&table, "%s",
                   item->deleted || item->freed_bytes ? format_size((double)item->freed_bytes).text : "");
        table_cell(&table, "%s", item->reason);
        deleted += item->deleted;
        freed += item->freed_bytes;
    }
    table_print(&table);
    say("keep %zu, delete %zu, free %s", count - deleted, deleted, format_size((double)freed).text);
}

static void add_rows(json_t *rows, const char *url, const s3ckpt_listing *listing)
{
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++) {
        const s3ckpt_item *item = s3ckpt_listing_item(listing, i);
        json_t *row = item_json(item);
        put(row, "root", text_json(url));
        put(row, "deleted", json_boolean(item->deleted));
        put_count(row, "freed_bytes", item->freed_bytes);
        push(rows, row);
    }
}

static s3ckpt_status prune_root(struct session *session, const char *url, json_t *rows)
{
    const struct command_line *settings = session->settings;
    s3ckpt_listing *listing = NULL;
    s3ckpt_status status = session_open_series(session, url);
    if (status == S3CKPT_OK)
        status = s3ckpt_prune(session->root, &session->policy, settings->dry_run, &listing, &session->error);
    if (!listing)
        return status;
    if (settings->json) {
        add_rows(rows, url, listing);
    } else if (!settings->quiet || settings->dry_run) {
        if (settings->recursive)
            say("%s:", url);
        if (s3ckpt_listing_count(listing) > 0)
            print_table(listing);
        else
            complain("there are no checkpoints in %s", url);
    }
    s3ckpt_listing_free(listing);
    return status;
}

static void note_root(void *user, const char *url)
{
    push(user, json_string_nocheck(url));
}

/* One run that cannot be pruned does not hold up the others. */
static s3ckpt_status prune_all(struct session *session, json_t *rows)
{
    const char *top = session->settings->operands[0];
    json_t *roots = need(json_array());
    size_t failures = 0;
    s3ckpt_status status = session_open(session, top);
    if (status == S3CKPT_OK)
        status = s3ckpt_find_roots(session->root, note_root, roots, &session->error);
    size_t count = json_array_size(roots);
    for (size_t i = 0; status == S3CKPT_OK && i < count; i++) {
        s3ckpt_status pruned = prune_root(session, json_string_value(json_array_get(roots, i)), rows);
        if (pruned == S3CKPT_CANCELLED)
            status = pruned;
        else
            failures += report(pruned, &session->error) != EXIT_DONE;
    }
    json_decref(roots);
    if (status == S3CKPT_OK && count == 0 && !session->settings->quiet)
        complain("there are no checkpoints under %s", top);
    if (status == S3CKPT_OK && failures)
        return session_fail(session, S3CKPT_IO_ERROR, "%zu of %zu runs under %s were not pruned", failures,
                            count, top);
    return status;
}

static int run(const struct command_line *settings)
{
    struct session session;
    session_init(&session, settings);
    int usage = session_take_policy(&session);
    if (usage != EXIT_DONE)
        return usage;
    if (!session.policy.keep)
        return wrong_usage(settings, "say how many checkpoints to keep, with --keep K");

    json_t *rows = need(json_array());
    s3ckpt_status status =
        settings->recursive ? prune_all(&session, rows) : prune_root(&session, settings->operands[0], rows);
    if (settings->json && (status == S3CKPT_OK || json_array_size(rows) > 0))
        print_json(json_incref(rows));
    if (status == S3CKPT_OK && settings->dry_run && !settings->quiet)
        complain("this was a dry run; nothing was deleted");
    json_decref(rows);
    return session_end(&session, status);
}

static const struct option options[] = {
    {"dry-run", NULL, OPTION_FLAG, SETTING(dry_run), "print the same table, and delete nothing", 'n'},
    {"recursive", NULL, OPTION_FLAG, SETTING(recursive), "prune every run under ROOT", 'r'},
    {0},
};

const struct command prune_command = {
    .name = "prune",
    .operands = {"ROOT"},
    .required = "--keep K",
    .summary = "delete the checkpoints that no rule keeps",
    .description = "Deletes the checkpoints that no rule keeps, and the remains of dead saves.\n"
                   "Pinned, named and damaged ones stay, and so does the most recent commit. It is\n"
                   "safe beside running trainers and other pruners, and when killed.\n",
    .examples = "  s3ckpt prune s3://bucket/run --keep 3 --dry-run\n"
                "  s3ckpt prune s3://bucket/run --keep 3 --keep-best 2 --metric loss\n"
                "  s3ckpt prune s3://bucket --recursive --keep 2 --keep-within 7d\n",
    .options = {policy_options, options},
    .run = run,
};
