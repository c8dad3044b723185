#include <stdlib.h>
#include <string.h>

#include "output.h"
#include "quantity.h"
#include "runs.h"

/* Where several series are pruned in turn, each pass shows its own rows, and the last also those of none. */
struct pass {
    const char *only_series; /* This is NULL if there is one pass. */
    bool last;
};

static bool is_shown(const struct pass *pass, const s3ckpt_item *item)
{
    const char *series = item->info->name_template;
    return !pass->only_series || item->deleted || (*series ? !strcmp(series, pass->only_series) : pass->last);
}

static void print_table(const s3ckpt_listing *listing, const struct pass *pass)
{
    struct text_table table = {.alignment = "lllrl"};
    size_t count = 0, deleted = 0;
    uint64_t freed = 0;
    table_titles(&table, "NAME STATE ACTION FREED WHY");
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++) {
        const s3ckpt_item *item = s3ckpt_listing_item(listing, i);
        if (!is_shown(pass, item))
            continue;
        table_cell(&table, "%s", item->info->name);
        table_cell(&table, "%s", condition_name(item->condition));
        table_cell(&table, "%s", item->deleted ? "delete" : "keep");
        table_cell(&table, "%s",
                   item->deleted || item->freed_bytes ? format_size((double)item->freed_bytes).text : "");
        table_cell(&table, "%s", item->reason);
        count++;
        deleted += item->deleted;
        freed += item->freed_bytes;
    }
    table_print(&table);
    say("keep %zu, delete %zu, free %s", count - deleted, deleted, format_size((double)freed).text);
}

static void add_rows(struct runs *runs, const char *url, const s3ckpt_listing *listing,
                     const struct pass *pass)
{
    bool dry_run = runs->session.settings->dry_run;
    if (listing)
        metrics_add_run(&runs->metrics, url, !dry_run);
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++) {
        const s3ckpt_item *item = s3ckpt_listing_item(listing, i);
        if (!is_shown(pass, item))
            continue;
        json_t *row = item_json(item);
        put(row, "root", text_json(url));
        put(row, "deleted", json_boolean(item->deleted));
        put_count(row, "freed_bytes", item->freed_bytes);
        push(runs->rows, row);
        metrics_add_item(&runs->metrics, url, item, item->deleted && !dry_run);
    }
}

static s3ckpt_status prune_series(struct runs *runs, const char *url, const struct pass *pass)
{
    struct session *session = &runs->session;
    const struct command_line *settings = session->settings;
    const s3ckpt_policy *policy = &session->policy;
    s3ckpt_listing *listing = NULL;
    s3ckpt_status status =
        policy->keep ? s3ckpt_prune(session->root, policy, settings->dry_run, &listing, &session->error)
                     : s3ckpt_prune_as_recorded(session->root, policy->grace_seconds, settings->dry_run,
                                                &listing, &session->error);
    add_rows(runs, url, listing, pass);
    if (runs->prints_tables && s3ckpt_listing_count(listing) > 0 && (!settings->quiet || settings->dry_run)) {
        if (settings->recursive)
            say("%s:", url);
        print_table(listing, pass);
    }
    s3ckpt_listing_free(listing);
    return status;
}

/* Each series has its own policy, so the user need not choose one. */
static s3ckpt_status prune_each_series(struct runs *runs, const char *url)
{
    struct session *session = &runs->session;
    json_auto_t *templates = need(json_array());
    s3ckpt_status status = session_open(session, url);
    if (status == S3CKPT_OK)
        status = s3ckpt_find_series(session->root, note_text, templates, &session->error);
    size_t count = json_array_size(templates);
    if (status == S3CKPT_OK && count == 0)
        return prune_series(runs, url, &(struct pass){0});
    for (size_t i = 0; status == S3CKPT_OK && i < count; i++) {
        const char *series = session->options.name_template = json_string_value(json_array_get(templates, i));
        status = session_open(session, url);
        if (status == S3CKPT_OK)
            status = prune_series(runs, url, &(struct pass){count > 1 ? series : NULL, i + 1 == count});
    }
    session->options.name_template = NULL;
    return status;
}

static s3ckpt_status prune_run(struct runs *runs, const char *url)
{
    struct session *session = &runs->session;
    if (!session->policy.keep && !session->settings->name_template)
        return prune_each_series(runs, url);
    s3ckpt_status status = session_open_series(session, url);
    return status == S3CKPT_OK ? prune_series(runs, url, &(struct pass){0}) : status;
}

static int run(const struct command_line *settings)
{
    struct runs runs;
    int usage = runs_init(&runs, settings);
    if (usage != EXIT_DONE)
        return usage;
    s3ckpt_status status = runs_visit(&runs, prune_run, "pruned");
    if (status == S3CKPT_OK && settings->dry_run && !settings->quiet)
        complain("this was a dry run; nothing was deleted");
    return runs_end(&runs, status);
}

static const struct option options[] = {
    {"dry-run", NULL, OPTION_FLAG, SETTING(dry_run), "print the same table, and delete nothing", 'n'},
    {"recursive", NULL, OPTION_FLAG, SETTING(recursive), "prune every run under ROOT", 'r'},
    {0},
};

const struct command prune_command = {
    .name = "prune",
    .operands = {"ROOT"},
    .summary = "delete the checkpoints that no rule keeps",
    .description = "Deletes the checkpoints that no rule keeps, and the remains of dead saves.\n"
                   "With no rule, it applies the policy that the run's own saves recorded.\n"
                   "Pinned, named and damaged ones stay, and so does the most recent commit. It is\n"
                   "safe beside running trainers and other pruners, and when killed.\n",
    .examples = "  s3ckpt prune s3://bucket --recursive --dry-run\n"
                "  s3ckpt prune s3://bucket/run --keep 3 --keep-best 2 --metric loss\n"
                "  s3ckpt prune s3://bucket/run --keep 2 --keep-within 7d\n",
    .options = {policy_options, options, metrics_options},
    .run = run,
};
