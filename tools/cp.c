#include <stdlib.h>
#include <string.h>

#include "output.h"
#include "progress.h"
#include "quantity.h"
#include "session.h"

struct copier {
    struct session to; /* It comes first, since the destination's callbacks get it as their `user`. */
    struct session from;
    char *destination;
    const s3ckpt_info *info; /* This checkpoint is being copied. */
    const char *name;        /* This is its folder's, which may have been renamed by hand. */
    const char *activity;
    double began;
    json_t *rows;
};

static void show(struct copier *copier, const char *activity, uint64_t done, uint64_t total)
{
    if (copier->activity != activity)
        session_progress(&copier->to, activity);
    copier->activity = activity;
    progress_update(NULL, done, total);
}

static void show_copying(void *user, uint64_t done, uint64_t total)
{
    show(user, "copying", done, total);
}

static void show_verifying(void *user, uint64_t done, uint64_t total)
{
    show(user, "verifying", done, total);
}

static void note_copied(void *user, const s3ckpt_copied *copied)
{
    struct copier *copier = user;
    const struct command_line *settings = copier->to.settings;
    const s3ckpt_info *info = copier->info;
    double seconds = seconds_now() - copier->began;
    json_t *row = json_object();
    put(row, "name", text_json(copier->name));
    put(row, "step", info->step < 0 ? json_null() : json_integer(info->step));
    put(row, "skipped", json_boolean(copied->skipped));
    put(row, "made_to_stand_alone", json_boolean(copied->made_to_stand_alone));
    put_count(row, "streamed_bytes", copied->streamed_bytes);
    put_count(row, "server_bytes", copied->server_bytes);
    put_count(row, "resumed_bytes", copied->resumed_bytes);
    put(row, "seconds", real_json(seconds));
    push(copier->rows, row);
    if (settings->json || settings->quiet)
        return;
    if (copied->skipped)
        say("skipped %s, which is already in %s", copier->name, copier->destination);
    else
        say("copied %s to %s: %s in %s%s%s%s", copier->name, copier->destination,
            format_size((double)(copied->streamed_bytes + copied->server_bytes + copied->resumed_bytes)).text,
            format_duration(seconds).text, copied->server_bytes ? ", on the server" : "",
            copied->resumed_bytes ? ", resumed" : "",
            copied->made_to_stand_alone ? ", now standing alone" : "");
}

static s3ckpt_status copy_one(struct copier *copier, s3ckpt_checkpoint *checkpoint, const char *name)
{
    const struct command_line *settings = copier->to.settings;
    copier->info = s3ckpt_checkpoint_info(checkpoint);
    copier->name = name;
    copier->began = seconds_now();
    copier->activity = NULL;
    return s3ckpt_copy(checkpoint, copier->to.root,
                       &S3CKPT_COPY_OPTIONS(.quick = settings->quick, .keep_needs = settings->all,
                                            .user = copier, .progress = show_copying, .copied = note_copied),
                       &copier->from.error);
}

/* True if this command brought the checkpoint, rather than found it there. */
static bool was_brought(const struct copier *copier, const char *name)
{
    size_t i;
    json_t *row;
    json_array_foreach(copier->rows, i,
                       row) if (strcmp(json_string_value(json_object_get(row, "name")), name) ==
                                0) return json_is_false(json_object_get(row, "skipped"));
    return false;
}

/* The listing is that of a dry prune at the destination, and `latest` is the latest of the series there. */
static void warn_of_losses(const struct copier *copier, const s3ckpt_listing *listing,
                           const s3ckpt_info *latest)
{
    const char *outranked = NULL, *dropped = NULL;
    size_t drops = 0;
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++) {
        const s3ckpt_item *item = s3ckpt_listing_item(listing, i);
        const s3ckpt_info *info = item->info;
        if (item->condition != S3CKPT_IS_COMMITTED || strcmp(info->name_template, latest->name_template) != 0)
            continue;
        if (info->step > latest->step && !was_brought(copier, info->name))
            outranked = info->name;
        dropped = item->deleted ? info->name : dropped;
        drops += item->deleted;
    }
    if (outranked && was_brought(copier, latest->name))
        complain("warning: %s comes from a rewind, so it is now the latest checkpoint in %s, ahead of %s",
                 latest->name, copier->destination, outranked);
    if (drops)
        complain("warning: by the recorded policy, a prune would delete %zu checkpoint%s in %s, %s %s; pin "
                 "what must stay",
                 drops, drops == 1 ? "" : "s", copier->destination, drops == 1 ? "namely" : "such as",
                 dropped);
}

/* A copy brings its timeline and its policy, which bear on what a run there resumes from and keeps. */
static void warn_of_effects(const struct copier *copier, const s3ckpt_info *info)
{
    s3ckpt_options options = copier->to.options;
    options.name_template = info->name_template;
    options.log = NULL;
    s3ckpt_root *root;
    s3ckpt_checkpoint *checkpoint;
    s3ckpt_listing *listing;
    if (!*info->name_template || s3ckpt_open(&root, copier->destination, &options, NULL) != S3CKPT_OK)
        return;
    if (s3ckpt_checkpoint_open(&checkpoint, root, S3CKPT_LATEST, NULL, NULL) == S3CKPT_OK) {
        const s3ckpt_info *latest = s3ckpt_checkpoint_info(checkpoint);
        if (strcmp(latest->name, info->name) != 0)
            complain(
                "warning: %s stays the latest checkpoint in %s; to go on from %s, restore that step with "
                "rewind",
                latest->name, copier->destination, info->name);
        s3ckpt_prune_as_recorded(root, 0, true, &listing, NULL);
        warn_of_losses(copier, listing, latest);
        s3ckpt_listing_free(listing);
        s3ckpt_checkpoint_close(checkpoint);
    }
    s3ckpt_close(root, NULL);
}

/* Returns where `name` starts in the URL if it is the last folder there, or else NULL. A bucket is no folder.
 */
static char *find_last_folder(char *url, const char *name)
{
    size_t length = strlen(url), tail = strlen(name);
    while (length > 0 && url[length - 1] == '/')
        length--;
    if (length < tail)
        return NULL;
    char *start = url + length - tail;
    bool is_bucket = start - url >= 3 && strncmp(start - 3, "://", 3) == 0;
    return (start == url || start[-1] == '/') && !is_bucket && strncmp(start, name, tail) == 0 ? start : NULL;
}

static s3ckpt_status open_destination(struct copier *copier)
{
    s3ckpt_close(copier->to.root, NULL);
    copier->to.root = NULL;
    return s3ckpt_open(&copier->to.root, copier->destination, &copier->to.options, &copier->from.error);
}

/* As with cp(1), the destination may be the copy's own URL. A root that merely has the same name stays one.
 */
static s3ckpt_status open_destination_of(struct copier *copier, const char *name)
{
    char *folder = find_last_folder(copier->destination, name);
    s3ckpt_listing *listing;
    s3ckpt_status status = open_destination(copier);
    if (status == S3CKPT_OK && folder)
        status = s3ckpt_list(copier->to.root, true, &listing, &copier->from.error);
    if (status != S3CKPT_OK || !folder)
        return status;
    bool is_root = s3ckpt_listing_count(listing) > 0;
    s3ckpt_listing_free(listing);
    if (is_root)
        return S3CKPT_OK;
    snprintf(folder, strlen(folder) + 1, "%s", folder == copier->destination ? "." : "");
    return open_destination(copier);
}

static s3ckpt_status copy_chosen(struct copier *copier)
{
    s3ckpt_checkpoint *checkpoint;
    s3ckpt_status status = session_checkpoint(&copier->from, copier->from.settings->operands[0], &checkpoint);
    if (status != S3CKPT_OK)
        return status;
    const s3ckpt_info *info = s3ckpt_checkpoint_info(checkpoint);
    const char *name = copier->from.name ? copier->from.name : info->name;
    status = open_destination_of(copier, name);
    if (status == S3CKPT_OK)
        status = copy_one(copier, checkpoint, name);
    if (status == S3CKPT_OK && strcmp(copier->name, info->name) == 0)
        warn_of_effects(copier, info);
    s3ckpt_checkpoint_close(checkpoint);
    return status;
}

static s3ckpt_status copy_item(struct copier *copier, const s3ckpt_item *item, bool last)
{
    struct session *from = &copier->from;
    if (item->condition == S3CKPT_IS_DAMAGED)
        return session_fail(from, S3CKPT_DAMAGED, "%s is damaged: %s", item->info->name, item->reason);
    s3ckpt_checkpoint *checkpoint;
    s3ckpt_status status =
        s3ckpt_checkpoint_open(&checkpoint, from->root, S3CKPT_LATEST, item->info->name, &from->error);
    if (status == S3CKPT_OK)
        status = copy_one(copier, checkpoint, item->info->name);
    if (status == S3CKPT_OK && last)
        warn_of_effects(copier, item->info);
    s3ckpt_checkpoint_close(checkpoint);
    return status;
}

static bool is_wanted(const struct command_line *settings, const s3ckpt_item *item)
{
    return item->condition != S3CKPT_IS_INCOMPLETE &&
           (!settings->name_template || strcmp(settings->name_template, item->info->name_template) == 0);
}

static bool ends_its_series(const struct command_line *settings, const s3ckpt_listing *listing, size_t index)
{
    const char *series = s3ckpt_listing_item(listing, index)->info->name_template;
    for (size_t i = index + 1; i < s3ckpt_listing_count(listing); i++) {
        const s3ckpt_item *item = s3ckpt_listing_item(listing, i);
        if (is_wanted(settings, item) && item->condition == S3CKPT_IS_COMMITTED &&
            strcmp(series, item->info->name_template) == 0)
            return false;
    }
    return true;
}

/*
 * The oldest goes first, so each finds the saves that it needs. A fault of one checkpoint does not hold up
 * the others, but one of a store ends the copy.
 */
static s3ckpt_status copy_listed(struct copier *copier, const s3ckpt_listing *listing)
{
    struct session *from = &copier->from;
    size_t count = 0, failures = 0;
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++)
        count += is_wanted(from->settings, s3ckpt_listing_item(listing, i));
    if (count == 0)
        return session_fail(from, S3CKPT_NOT_FOUND,
                            "there are no checkpoints in %s; --all takes a run's root",
                            from->settings->operands[0]);
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++) {
        const s3ckpt_item *item = s3ckpt_listing_item(listing, i);
        s3ckpt_status status = is_wanted(from->settings, item)
                                   ? copy_item(copier, item, ends_its_series(from->settings, listing, i))
                                   : S3CKPT_OK;
        bool pruned = status == S3CKPT_PRUNED || status == S3CKPT_NOT_FOUND;
        if (!pruned && status != S3CKPT_DAMAGED && status != S3CKPT_TOO_NEW && status != S3CKPT_EXISTS &&
            status != S3CKPT_OK)
            return status;
        failures += report(status, &from->error) != EXIT_DONE;
    }
    return failures ? session_fail(from, S3CKPT_IO_ERROR, "%zu of %zu checkpoints were not copied", failures,
                                   count)
                    : S3CKPT_OK;
}

static s3ckpt_status copy_all(struct copier *copier)
{
    struct session *from = &copier->from;
    s3ckpt_listing *listing = NULL;
    s3ckpt_status status = session_open(from, from->settings->operands[0]);
    if (status == S3CKPT_OK)
        status = open_destination(copier);
    if (status == S3CKPT_OK)
        status = s3ckpt_list(from->root, false, &listing, &from->error);
    if (status == S3CKPT_OK)
        status = copy_listed(copier, listing);
    s3ckpt_listing_free(listing);
    return status;
}

static int run(const struct command_line *settings)
{
    if (settings->all && (settings->step != UNSET || settings->name))
        return wrong_usage(settings, "give either --all or one checkpoint, not both");
    struct copier copier = {.destination = need(strdup(settings->operands[1])), .rows = need(json_array())};
    session_init(&copier.from, settings);
    session_init_second(&copier.to, settings);
    copier.to.s3.anonymous = false;
    copier.to.options.progress = show_verifying;
    s3ckpt_status status = settings->all ? copy_all(&copier) : copy_chosen(&copier);
    if (settings->json && (status == S3CKPT_OK || json_array_size(copier.rows) > 0))
        print_json(json_incref(copier.rows));
    session_end(&copier.to, S3CKPT_OK);
    json_decref(copier.rows);
    free(copier.destination);
    return session_end(&copier.from, status);
}

static const struct option options[] = {
    {"all", NULL, OPTION_FLAG, SETTING(all), "every checkpoint in SOURCE", 0},
    {"quick", NULL, OPTION_FLAG, SETTING(quick), "check sizes only, and do not read it back", 0},
    {0},
};

const struct command cp_command = {
    .name = "cp",
    .operands = {"SOURCE", "DESTINATION"},
    .summary = "copy checkpoints to another bucket, store or directory",
    .description = "Copies a checkpoint, the latest by default, into the root DESTINATION. It copies\n"
                   "on the server where it can, reads the copy back, and commits it last. The same\n"
                   "command resumes. A single incremental checkpoint is made to stand alone.\n",
    .examples = "  s3ckpt cp s3://bucket/run /mnt/fsx/run\n"
                "  s3ckpt cp s3://old/run s3://new/run --all --profile aws --to-profile lab\n",
    .options = {which_options, options, second_store_options},
    .run = run,
};
