#include <stdlib.h>
#include <string.h>

#include "output.h"
#include "progress.h"
#include "quantity.h"
#include "session.h"

struct restore_command {
    struct session session;
    s3ckpt_export_options options;
    /* These belong to the checkpoint that was tried last. */
    json_t *result, *files;
    bool begun;
    uint64_t bytes, resumed_bytes;
};

static void note_progress(void *user, uint64_t done, uint64_t total)
{
    struct restore_command *restore = user;
    if (!restore->begun)
        restore->resumed_bytes = done;
    restore->begun = true;
    restore->bytes = total;
    progress_update(NULL, done, total);
}

static void note_file(void *user, const char *path, uint64_t bytes)
{
    const struct restore_command *restore = user;
    push(restore->files, json_pack("{sosI}", "path", text_json(path), "bytes", (json_int_t)bytes));
}

/* This `prepare` callback exports and leaves the state empty, so that damage makes the library fall back. */
static s3ckpt_status write_out(void *user, s3ckpt_checkpoint *checkpoint, s3ckpt_state *state,
                               s3ckpt_error *error)
{
    struct restore_command *restore = user;
    (void)state;
    json_decref(restore->result);
    restore->result = info_json(s3ckpt_checkpoint_info(checkpoint));
    restore->files = json_array();
    put(restore->result, "files", restore->files);
    restore->begun = false;
    session_progress(&restore->session, "restoring");
    return s3ckpt_export(checkpoint, restore->session.settings->operands[1], &restore->options, error);
}

static void print_result(const struct restore_command *restore, double seconds)
{
    const struct command_line *settings = restore->session.settings;
    size_t count = json_array_size(restore->files);
    if (settings->json) {
        put_count(restore->result, "written_bytes", restore->bytes - restore->resumed_bytes);
        put_count(restore->result, "resumed_bytes", restore->resumed_bytes);
        put(restore->result, "seconds", real_json(seconds));
        print_json(json_incref(restore->result));
    } else if (!settings->quiet) {
        say("restored %s to %s: %zu file%s, %s, in %s",
            json_string_value(json_object_get(restore->result, "name")), settings->operands[1], count,
            count == 1 ? "" : "s", format_size((double)restore->bytes).text, format_duration(seconds).text);
        if (restore->resumed_bytes)
            say("%s were left by an earlier try", format_size((double)restore->resumed_bytes).text);
    }
}

static int run(const struct command_line *settings)
{
    if ((settings->rank != UNSET) != (settings->world_size > 0) ||
        (settings->dim != UNSET && !settings->world_size))
        return wrong_usage(settings, "a slice needs both --rank and --world-size");
    if (settings->world_size && (settings->rank < 0 || settings->rank >= settings->world_size))
        return wrong_usage(settings, "--rank must be from 0 to %jd", (intmax_t)settings->world_size - 1);

    struct restore_command restore = {0};
    struct session *session = &restore.session;
    restore.options = export_options(settings);
    restore.options.overwrite = settings->overwrite;
    restore.options.rank = settings->rank == UNSET ? 0 : (int)settings->rank;
    restore.options.world_size = (int)settings->world_size;
    restore.options.dim = settings->dim == UNSET ? 0 : (int)settings->dim;
    restore.options.user = &restore;
    restore.options.progress = note_progress;
    restore.options.written = note_file;
    session_init(session, settings);
    session->options.progress = NULL;

    double started = seconds_now();
    s3ckpt_status status = session_locate(session, settings->operands[0]);
    if (status == S3CKPT_OK)
        status =
            s3ckpt_restore(session->root, session->step == UNSET ? S3CKPT_LATEST : session->step, NULL, NULL,
                           &S3CKPT_RESTORE_OPTIONS(.name = session->name, .fallback = settings->fallback,
                                                   .prepare = write_out, .user = &restore),
                           NULL, &session->error);
    if (status == S3CKPT_OK)
        print_result(&restore, seconds_now() - started);
    session_name_option(session, "overwrite it", "--overwrite");
    session_name_option(session, "ask to fall back", "--fallback");
    json_decref(restore.result);
    return session_end(session, status);
}

static const struct option options[] = {
    {"fallback", NULL, OPTION_FLAG, SETTING(fallback), "if it is damaged, take the next older one", 0},
    {"overwrite", NULL, OPTION_FLAG, SETTING(overwrite), "replace files that exist in DIR", 0},
    {"rank", "R", OPTION_INT, SETTING(rank), "only this rank's slice of each tensor", 0},
    {"world-size", "N", OPTION_COUNT, SETTING(world_size), "the number of slices", 0},
    {"dim", "D", OPTION_INT, SETTING(dim), "the dimension to slice (default 0)", 0},
    {0},
};

const struct command restore_command = {
    .name = "restore",
    .operands = {"ROOT", "DIR"},
    .summary = "write a checkpoint out as files",
    .description = "Writes a checkpoint, the latest by default, into DIR, which may also be an s3://\n"
                   "prefix. ROOT may be one checkpoint's own URL. A saved folder comes back as it\n"
                   "was. A trainer's tensors become safetensors, and its values values.json.\n"
                   "Run an interrupted restore again, and it goes on where it stopped.\n",
    .examples = "  s3ckpt restore s3://bucket/run ./latest\n"
                "  s3ckpt restore s3://bucket/run/1000steps ./old --max-shard-size 5GB\n"
                "  s3ckpt restore s3://bucket/run ./hf --select 'model/*' --strip-prefix model/\n"
                "  s3ckpt restore s3://bucket/run ./rank3 --rank 3 --world-size 8 --dtype bf16\n",
    .options = {which_options, export_option_list, options},
    .run = run,
};
