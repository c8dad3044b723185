#include <stdlib.h>
#include <string.h>

#include "output.h"
#include "progress.h"
#include "quantity.h"
#include "session.h"

struct differ {
    struct session sides[2];
    s3ckpt_checkpoint *checkpoints[2];
    json_t *rows;
    struct text_table table;
};

/* A file's mode and an empty folder are bookkeeping, but unlike the rest of it do not depend on the sharding.
 */
static bool is_compared(const struct command_line *settings, const char *name)
{
    static const char *const attributes[] = {S3CKPT_ATTR_EXECUTABLE, S3CKPT_ATTR_PRIVATE,
                                             S3CKPT_ATTR_GROUP_ONLY, S3CKPT_ATTR_FOLDER};
    for (size_t i = 0; i < sizeof attributes / sizeof *attributes; i++)
        if (strncmp(name, attributes[i], strlen(attributes[i])) == 0)
            return is_selected(settings, name) || is_selected(settings, name + strlen(attributes[i]));
    return is_selected(settings, name);
}

/* Merges the two sorted lists of entries. The caller frees the result, whose names are borrowed. */
static const char **chosen_names(const struct differ *differ, size_t *count)
{
    const s3ckpt_checkpoint *a = differ->checkpoints[0], *b = differ->checkpoints[1];
    size_t in_a = s3ckpt_checkpoint_count(a), in_b = s3ckpt_checkpoint_count(b);
    const char **names = (const char **)need(calloc(in_a + in_b + 1, sizeof *names));
    *count = 0;
    for (size_t i = 0, j = 0; i < in_a || j < in_b;) {
        const s3ckpt_entry *left = s3ckpt_checkpoint_entry(a, i), *right = s3ckpt_checkpoint_entry(b, j);
        int order = i == in_a ? 1 : j == in_b ? -1 : strcmp(left->name, right->name);
        const char *name = order <= 0 ? left->name : right->name;
        if (is_compared(differ->sides[0].settings, name))
            names[(*count)++] = name;
        i += order <= 0;
        j += order >= 0;
    }
    return names;
}

/* The caller frees the result, which is empty if there is no entry. */
static char *form_text(const s3ckpt_entry *entry)
{
    if (!entry)
        return text_format("%s", "");
    const char *copies = entry->per_rank ? ", per rank" : entry->differs ? ", differs by rank" : "";
    if (entry->kind != S3CKPT_KIND_TENSOR)
        return text_format("%s of %ju bytes%s", kind_name(entry->kind), (uintmax_t)entry->bytes, copies);
    json_auto_t *dims = dims_json(entry->shape, entry->ndim);
    char *shape = flat_text(dims),
         *text = text_format("%s %s%s", s3ckpt_dtype_name(entry->dtype), shape, copies);
    free(shape);
    return text;
}

static void add_cells(struct differ *differ, const s3ckpt_change *change, const char *verb, uint64_t elements)
{
    struct text_table *table = &differ->table;
    if (table->count == 0)
        table_titles(table, differ->sides[0].settings->norms
                                ? "CHANGE NAME FORM DIFFERING LARGEST NORM RELATIVE"
                                : "CHANGE NAME FORM");
    table_cell(table, "%s", verb);
    if (change->rank < 0)
        table_cell(table, "%s", change->name);
    else
        table_cell(table, "%s (rank %d)", change->name, change->rank);
    char *from = form_text(change->before), *to = form_text(change->after);
    if (*from && *to && strcmp(from, to) != 0)
        table_cell(table, "%s -> %s", from, to);
    else
        table_cell(table, "%s", *from ? from : to);
    free(from);
    free(to);
    if (change->measured) {
        table_cell(table, "%ju of %ju", (uintmax_t)change->differing, (uintmax_t)elements);
        table_cell(table, "%.4g", change->largest);
        table_cell(table, "%.4g", change->norm);
    }
    if (change->measured && change->norm_before > 0)
        table_cell(table, "%.4g", change->norm / change->norm_before);
    table_end_row(table);
}

static void note_change(void *user, const s3ckpt_change *change)
{
    struct differ *differ = user;
    const s3ckpt_entry *before = change->before;
    const char *verb = !before ? "added" : !change->after ? "removed" : "changed";
    uint64_t elements = before ? before->bytes / s3ckpt_dtype_size(before->dtype) : 0;
    json_t *row = json_object();
    put(row, "name", text_json(change->name));
    put(row, "change", json_string(verb));
    put(row, "rank", change->rank < 0 ? json_null() : json_integer(change->rank));
    put(row, "before", before ? form_json(before) : json_null());
    put(row, "after", change->after ? form_json(change->after) : json_null());
    if (change->measured) {
        put_count(row, "elements", elements);
        put_count(row, "differing", change->differing);
        put(row, "largest", real_json(change->largest));
        put(row, "norm", real_json(change->norm));
        put(row, "relative_norm", real_json(change->norm / change->norm_before));
    }
    push(differ->rows, row);
    if (!differ->sides[0].settings->json && !differ->sides[0].settings->quiet)
        add_cells(differ, change, verb, elements);
}

static void print_result(struct differ *differ, size_t count)
{
    const struct command_line *settings = differ->sides[0].settings;
    const char *a = s3ckpt_checkpoint_info(differ->checkpoints[0])->name;
    const char *b = s3ckpt_checkpoint_info(differ->checkpoints[1])->name;
    size_t changes = json_array_size(differ->rows);
    table_print(&differ->table);
    if (settings->json)
        print_json(json_incref(differ->rows));
    else if (!settings->quiet && changes)
        say("%s and %s have %zu difference%s, in %zu entries compared", a, b, changes,
            changes == 1 ? "" : "s", count);
    else if (!settings->quiet)
        say("%s and %s are equal, in all %zu entries compared", a, b, count);
}

/* A mistyped glob among others would leave out entries that the user then takes for equal. */
static s3ckpt_status check_choice(struct session *session, const char **names, size_t count)
{
    const struct texts *globs = &session->settings->select;
    for (size_t glob = 0; glob < globs->count; glob++) {
        size_t i = 0;
        while (i < count && !glob_matches(globs->items[glob], names[i]))
            i++;
        if (i == count)
            return session_fail(session, S3CKPT_INVALID,
                                "no entry is chosen by --select '%s'; `s3ckpt inspect` shows the names",
                                globs->items[glob]);
    }
    return count == 0 && session->settings->exclude.count > 0
               ? session_fail(session, S3CKPT_INVALID, "no entry is chosen; `s3ckpt inspect` shows the names")
               : S3CKPT_OK;
}

static s3ckpt_status compare(struct differ *differ)
{
    struct session *session = &differ->sides[0];
    size_t count;
    const char **names = chosen_names(differ, &count);
    s3ckpt_compare_options options =
        S3CKPT_COMPARE_OPTIONS(.measure = session->settings->norms, .user = differ,
                               .progress = progress_update, .changed = note_change);
    session_progress(session, "comparing");
    s3ckpt_status status = check_choice(session, names, count);
    if (status == S3CKPT_OK)
        status = s3ckpt_compare(differ->checkpoints[0], differ->checkpoints[1], names, count, &options,
                                &session->error);
    if (status == S3CKPT_OK)
        print_result(differ, count);
    free((void *)names);
    return status;
}

static int run(const struct command_line *settings)
{
    struct differ differ = {.rows = need(json_array()),
                            .table.alignment = settings->norms ? "lllrrrr" : "lll"};
    s3ckpt_status opened[2] = {S3CKPT_OK, S3CKPT_OK};
    session_init(&differ.sides[0], settings);
    session_init_second(&differ.sides[1], settings);
    for (int i = 0; i < 2 && opened[0] == S3CKPT_OK; i++) {
        differ.sides[i].options.progress = NULL;
        opened[i] = session_checkpoint(&differ.sides[i], settings->operands[i], &differ.checkpoints[i]);
    }
    s3ckpt_status status = opened[0] == S3CKPT_OK && opened[1] == S3CKPT_OK ? compare(&differ) : opened[0];
    size_t changes = json_array_size(differ.rows);
    json_decref(differ.rows);
    s3ckpt_checkpoint_close(differ.checkpoints[0]);
    s3ckpt_checkpoint_close(differ.checkpoints[1]);
    int second = session_end(&differ.sides[1], opened[1]), first = session_end(&differ.sides[0], status);
    int trouble = first != EXIT_DONE ? first : second;
    /* As with diff(1), 1 means only that they differ. */
    if (trouble != EXIT_DONE)
        return trouble == EXIT_FAILED ? EXIT_USAGE : trouble;
    return changes ? EXIT_FAILED : EXIT_DONE;
}

static const struct option options[] = {
    {"norms", NULL, OPTION_FLAG, SETTING(norms), "also tell by how much the tensors changed", 0},
    {"select", "GLOB", OPTION_TEXTS, SETTING(select), "only these entries; may be repeated", 0},
    {"exclude", "GLOB", OPTION_TEXTS, SETTING(exclude), "not these entries; may be repeated", 0},
    {0},
};

const struct command diff_command = {
    .name = "diff",
    .operands = {"A", "B"},
    .summary = "name the entries in which two checkpoints differ",
    .description = "Compares two checkpoints bit for bit, however they were sharded. A and B are\n"
                   "each a checkpoint's URL, or a root for its latest. The exit status is 0 if they\n"
                   "are equal, 1 if they differ, 2 on any failure, and 3 if one does not exist.\n",
    .examples = "  s3ckpt diff s3://bucket/run/1000steps s3://bucket/run/1100steps --norms\n"
                "  s3ckpt diff s3://bucket/run /mnt/run --step 1000 --select 'model/*'\n",
    .options = {which_options, options, second_store_options},
    .run = run,
};
