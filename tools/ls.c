#include <stdlib.h>
#include <string.h>

#include "output.h"
#include "quantity.h"
#include "runs.h"

/* The runs share one table, so that its columns line up. */
struct lister {
    struct runs runs;
    struct text_table table;
};

/* The caller frees the result. */
static char *progress_note(const s3ckpt_progress *progress)
{
    char slowest[64] = "", silent[96] = "";
    if (progress->world_size > 1)
        snprintf(slowest, sizeof slowest, "; rank %d is the slowest, at %d%%", progress->slowest_rank,
                 (int)(100 * progress->slowest_fraction));
    if (progress->silent_rank >= 0)
        snprintf(silent, sizeof silent, "; no word from rank %d (%d of %d heard)", progress->silent_rank,
                 progress->ranks_counted, progress->world_size);
    return text_format("%d%% of %s sent, %s ago%s%s", (int)(100 * progress_fraction(progress)),
                       format_size((double)progress->bytes_total).text,
                       format_duration(progress->age_seconds).text, slowest, silent);
}

static void add_row(struct text_table *table, const char *folder, const s3ckpt_item *item)
{
    const s3ckpt_info *info = item->info;
    char *progress = item->progress ? progress_note(item->progress) : NULL;
    const char *note = progress ? progress : item->reason;
    if (table->count == 0)
        table_titles(table, "NAME STEP STATE SIZE STORED COMMITTED NOTE");
    table_cell(table, "%s%s%s", folder, *folder && folder[strlen(folder) - 1] != '/' ? "/" : "", info->name);
    if (info->step < 0)
        table_cell(table, "-");
    else
        table_cell(table, "%jd", (intmax_t)info->step);
    table_cell(table, "%s", condition_name(item->condition));
    table_cell(table, "%s", info->committed_ms > 0 ? format_size((double)info->bytes).text : "-");
    /* S3 lists nothing of an upload until it is complete. */
    table_cell(table, "%s",
               progress && !info->stored_bytes ? "-" : format_size((double)info->stored_bytes).text);
    table_cell(table, "%s", format_time(info->committed_ms).text);
    table_cell(table, "%s%s%s", item->pinned ? "pinned" : "", item->pinned && *note ? "; " : "", note);
    free(progress);
}

/* Returns how many items it showed. */
static size_t show_listing(struct lister *lister, const char *url, const s3ckpt_listing *listing)
{
    struct runs *runs = &lister->runs;
    const struct command_line *settings = runs->session.settings;
    const char *only = runs->session.name;
    size_t shown = 0;
    metrics_add_run(&runs->metrics, url, false);
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++) {
        const s3ckpt_item *item = s3ckpt_listing_item(listing, i);
        if ((settings->name_template && strcmp(settings->name_template, item->info->name_template) != 0) ||
            (only && strcmp(only, item->info->name) != 0))
            continue;
        json_t *row = item_json(item);
        if (settings->recursive)
            put(row, "root", text_json(url));
        push(runs->rows, row);
        metrics_add_item(&runs->metrics, url, item, false);
        if (runs->prints_tables)
            add_row(&lister->table, settings->recursive ? url : "", item);
        shown++;
    }
    return shown;
}

static s3ckpt_status list_run(struct runs *runs, const char *url)
{
    struct session *session = &runs->session;
    const struct command_line *settings = session->settings;
    s3ckpt_listing *listing = NULL;
    s3ckpt_status status = session_open(session, url);
    if (status == S3CKPT_OK)
        status = s3ckpt_list(session->root, settings->quick, &listing, &session->error);
    bool empty = status == S3CKPT_OK && s3ckpt_listing_count(listing) == 0;
    /* A URL that holds no checkpoints may be that of a checkpoint itself. */
    if (empty && !settings->recursive && session_locate(session, url) == S3CKPT_OK && session->name) {
        s3ckpt_listing_free(listing);
        listing = NULL;
        status = s3ckpt_list(session->root, settings->quick, &listing, &session->error);
    }
    if (status == S3CKPT_OK && show_listing((struct lister *)runs, url, listing) == 0 &&
        !settings->recursive && !settings->quiet && !settings->json)
        complain("there are no checkpoints in %s%s", url,
                 empty ? " itself; add -r to list the runs below it" : "");
    s3ckpt_listing_free(listing);
    return status;
}

static int run(const struct command_line *settings)
{
    struct lister lister = {.table.alignment = "lrlrrll"};
    int usage = runs_init(&lister.runs, settings);
    if (usage != EXIT_DONE)
        return usage;
    s3ckpt_status status = runs_visit(&lister.runs, list_run, "listed");
    table_print(&lister.table);
    return runs_end(&lister.runs, status);
}

static const struct option options[] = {
    {"quick", NULL, OPTION_FLAG, SETTING(quick), "do not check that every object is present", 0},
    {"recursive", NULL, OPTION_FLAG, SETTING(recursive), "list every run under ROOT", 'r'},
    {0},
};

const struct command ls_command = {
    .name = "ls",
    .operands = {"ROOT"},
    .summary = "list the checkpoints",
    .description = "Lists the checkpoints of every series in ROOT, oldest first. Each is committed,\n"
                   "incomplete (being saved, or left by a save that died) or damaged. A save that\n"
                   "has run for some seconds shows its progress and its slowest rank.\n",
    .examples = "  s3ckpt ls s3://bucket/run\n"
                "  s3ckpt ls -r s3://bucket --prometheus /var/lib/node_exporter/s3ckpt.prom\n"
                "  s3ckpt ls s3://bucket/run --json | jq 'map(select(.state == \"committed\"))'\n",
    .options = {options, metrics_options},
    .run = run,
};
