#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "output.h"
#include "quantity.h"
#include "session.h"
#include "versions.h"

struct follow_command {
    struct session session;
    struct versions versions;
    s3ckpt_export_options options;
};

/* What this `prepare` callback reads comes through the follower's mirror, like a state. */
static s3ckpt_status write_out(void *user, s3ckpt_checkpoint *checkpoint, s3ckpt_state *state,
                               s3ckpt_error *error)
{
    struct follow_command *follow = user;
    (void)state;
    return s3ckpt_export(checkpoint,
                         versions_draft(&follow->versions, s3ckpt_checkpoint_info(checkpoint)->step),
                         &follow->options, error);
}

/* The command learns what happened from its environment, so no stored name is ever read as shell text. */
static void run_hook(const struct follow_command *follow, const s3ckpt_info *info)
{
    const struct command_line *settings = follow->session.settings;
    char *step = text_format("S3CKPT_STEP=%jd", (intmax_t)info->step),
         *name = text_format("S3CKPT_NAME=%s", info->name);
    char *folder = text_format("S3CKPT_DIR=%s", follow->versions.current);
    char *arguments[] = {"env", step, name, folder, "/bin/sh", "-c", (char *)settings->exec, NULL};
    sigset_t ignored_here;
    posix_spawnattr_t attributes;
    sigemptyset(&ignored_here);
    sigaddset(&ignored_here, SIGPIPE);
    sigaddset(&ignored_here, SIGXFSZ);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigdefault(&attributes, &ignored_here);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
    pid_t child;
    int status = 0, number = posix_spawn(&child, "/usr/bin/env", NULL, &attributes, arguments, environ);
    while (!number && waitpid(child, &status, 0) < 0 && errno == EINTR)
        if (was_interrupted())
            kill(child, SIGTERM);
    if (number)
        complain("warning: the command for %s did not start: %s", info->name, strerror(number));
    else if (status && !was_interrupted())
        complain("warning: the command for %s %s %d", info->name,
                 WIFEXITED(status) ? "exited with status" : "died of signal",
                 WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status));
    posix_spawnattr_destroy(&attributes);
    free(step);
    free(name);
    free(folder);
}

static void print_result(const struct follow_command *follow, const s3ckpt_info *info,
                         const s3ckpt_report *report)
{
    const struct command_line *settings = follow->session.settings;
    if (settings->json) {
        json_t *result = info_json(info);
        put(result, "path", text_json(follow->versions.current));
        put_count(result, "fetched_bytes", report->stored_bytes + report->metadata_bytes);
        put(result, "seconds", real_json(report->seconds));
        json_dumpf(result, stdout, JSON_COMPACT | JSON_ENSURE_ASCII);
        json_decref(result);
        putchar('\n');
    } else if (!settings->quiet) {
        say("%s is now %s: fetched %s for %s, in %s", settings->operands[1], info->name,
            format_size((double)(report->stored_bytes + report->metadata_bytes)).text,
            format_size((double)report->bytes).text, format_duration(report->seconds).text);
    }
    fflush(stdout);
}

static s3ckpt_status keep_up(struct follow_command *follow, s3ckpt_follower *follower)
{
    struct session *session = &follow->session;
    const struct command_line *settings = session->settings;
    for (bool done = false; !done;) {
        s3ckpt_checkpoint *checkpoint;
        s3ckpt_status status = s3ckpt_follower_fetch(follower, settings->idle > 0 ? settings->idle : -1,
                                                     &checkpoint, &session->error);
        if (status != S3CKPT_OK)
            return status;
        if (!checkpoint && !follow->versions.switched)
            return session_fail(session, S3CKPT_NOT_FOUND, "no checkpoint came to %s in %s",
                                settings->operands[0], format_duration(settings->idle).text);
        if (!checkpoint)
            break;
        const s3ckpt_info *info = s3ckpt_checkpoint_info(checkpoint);
        if ((status = versions_switch(&follow->versions, session)) != S3CKPT_OK)
            return status;
        print_result(follow, info, s3ckpt_follower_report(follower));
        if (settings->exec)
            run_hook(follow, info);
        done = settings->until == S3CKPT_LATEST ||
               (settings->until != UNSET && info->step >= settings->until) || ferror(stdout);
    }
    return S3CKPT_OK;
}

static int run(const struct command_line *settings)
{
    if (strstr(settings->operands[1], "://"))
        return wrong_usage(settings, "DIR must be a local path, since only that can change atomically");
    struct follow_command follow = {.options = export_options(settings)};
    struct session *session = &follow.session;
    s3ckpt_follower *follower = NULL;
    session_init(session, settings);
    s3ckpt_status status = session_open_series(session, settings->operands[0]);
    if (status == S3CKPT_OK)
        status = versions_open(&follow.versions, settings->operands[1], session);
    if (status == S3CKPT_OK)
        status = s3ckpt_follower_open(&follower, session->root, NULL,
                                      &S3CKPT_FOLLOW_OPTIONS(.poll_seconds = settings->poll,
                                                             .mirror_folder = follow.versions.folder,
                                                             .prepare = write_out, .user = &follow),
                                      &session->error);
    if (status == S3CKPT_OK)
        status = keep_up(&follow, follower);
    s3ckpt_follower_close(follower);
    versions_close(&follow.versions);
    return session_end(session, status);
}

static const struct option options[] = {
    {"exec", "COMMAND", OPTION_TEXT, SETTING(exec), "run this in a shell after each change", 0},
    {"poll", "DURATION", OPTION_DURATION, SETTING(poll), "look this often (default 1s)", 0},
    {"until", "N|latest", OPTION_STEP, SETTING(until), "stop at this step or a higher one", 0},
    {"idle", "DURATION", OPTION_DURATION, SETTING(idle), "stop once nothing has come for so long", 0},
    {0},
};

const struct command follow_command = {
    .name = "follow",
    .operands = {"ROOT", "DIR"},
    .summary = "keep a folder at the latest checkpoint",
    .description = "Waits for each new latest checkpoint, fetches what differs from the last, and\n"
                   "writes it out as restore does. DIR is a link, which changes atomically.\n"
                   "COMMAND finds S3CKPT_STEP, S3CKPT_NAME and S3CKPT_DIR in its environment.\n",
    .examples = "  s3ckpt follow s3://bucket/run ./model --select 'model/*'\n"
                "  s3ckpt follow s3://bucket/run ./model --exec 'python eval.py \"$S3CKPT_DIR\"'\n",
    .options = {options, export_option_list},
    .run = run,
};
