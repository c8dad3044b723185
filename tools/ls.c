#include <string.h>

#include "output.h"
#include "quantity.h"
#include "session.h"

static void add_row(struct text_table *table, const s3ckpt_item *item)
{
    const s3ckpt_info *info = item->info;
    table_cell(table, "%s", info->name);
    if (info->step < 0)
        table_cell(table, "-");
    else
        table_cell(table, "%jd", (intmax_t)info->step);
    table_cell(table, "%s", condition_name(item->condition));
    table_cell(table, "%s", info->committed_ms > 0 ? format_size((double)info->bytes).text : "-");
    table_cell(table, "%s", format_size((double)info->stored_bytes).text);
    table_cell(table, "%s", format_time(info->committed_ms).text);
    table_cell(table, "%s%s%s", item->pinned ? "pinned" : "", item->pinned && *item->reason ? "; " : "",
               item->reason);
}

static void print_listing(const struct session *session, const s3ckpt_listing *listing)
{
    const struct command_line *settings = session->settings;
    struct text_table table = {.alignment = "lrlrrll"};
    json_t *json = json_array();
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++) {
        const s3ckpt_item *item = s3ckpt_listing_item(listing, i);
        if ((settings->name_template && strcmp(settings->name_template, item->info->name_template) != 0) ||
            (session->name && strcmp(session->name, item->info->name) != 0))
            continue;
        if (settings->json) {
            push(json, item_json(item));
            continue;
        }
        if (table.count == 0)
            table_titles(&table, "NAME STEP STATE SIZE STORED COMMITTED NOTE");
        add_row(&table, item);
    }
    if (settings->json)
        print_json(json_incref(json));
    else if (table.count == 0 && !settings->quiet)
        complain("there are no checkpoints in %s", settings->operands[0]);
    table_print(&table);
    json_decref(json);
}

static int run(const struct command_line *settings)
{
    struct session session;
    s3ckpt_listing *listing = NULL;
    session_init(&session, settings);
    s3ckpt_status status = session_open(&session, settings->operands[0]);
    if (status == S3CKPT_OK)
        status = s3ckpt_list(session.root, settings->quick, &listing, &session.error);
    /* A URL that holds no checkpoints may be that of a checkpoint itself. */
    if (status == S3CKPT_OK && s3ckpt_listing_count(listing) == 0 &&
        session_locate(&session, settings->operands[0]) == S3CKPT_OK && session.name) {
        s3ckpt_listing_free(listing);
        listing = NULL;
        status = s3ckpt_list(session.root, settings->quick, &listing, &session.error);
    }
    if (status == S3CKPT_OK)
        print_listing(&session, listing);
    s3ckpt_listing_free(listing);
    return session_end(&session, status);
}

static const struct option options[] = {
    {"quick", NULL, OPTION_FLAG, SETTING(quick), "do not check that every object is present", 0},
    {0},
};

const struct command ls_command = {
    .name = "ls",
    .operands = {"ROOT"},
    .summary = "list the checkpoints",
    .description = "Lists the checkpoints of every series in ROOT, oldest first. Each is committed,\n"
                   "incomplete (being saved, or left by a save that died) or damaged.\n",
    .examples = "  s3ckpt ls s3://bucket/run\n"
                "  s3ckpt ls s3://bucket/run --json | jq 'map(select(.state == \"committed\"))'\n",
    .options = {options},
    .run = run,
};
