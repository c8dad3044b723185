#include "session.h"

#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "output.h"
#include "progress.h"

#define STEP_FIELD "{step}"
#define DEFAULT_TEMPLATE STEP_FIELD "steps"

static atomic_int caught_signal;

static void note_signal(int number)
{
    caught_signal = number;
}

void catch_signals(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        struct sigaction action = {.sa_handler = note_signal, .sa_flags = (int)SA_RESETHAND}, before;
        /* Under nohup, SIGHUP stays ignored. */
        if (sigaction(numbers[i], NULL, &before) == 0 &&
            (before.sa_handler != SIG_IGN || numbers[i] != SIGHUP))
            sigaction(numbers[i], &action, NULL);
    }
    /* A closed pipe or a file size limit then gives an error, and does not kill a change half way. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

bool was_interrupted(void)
{
    return caught_signal != 0;
}

void end_by_signal(void)
{
    if (caught_signal)
        raise(caught_signal);
}

static bool ask_interrupted(void *user)
{
    (void)user;
    return was_interrupted();
}

static void print_log(void *user, s3ckpt_log_level level, const char *message)
{
    const struct session *session = user;
    if (level == S3CKPT_LOG_WARNING)
        complain("warning: %s", message);
    else if (session->settings->verbose)
        complain("%s", message);
}

int report(s3ckpt_status status, const s3ckpt_error *error)
{
    if (status == S3CKPT_OK)
        return EXIT_DONE;
    complain("%s", error->message);
    if (status == S3CKPT_INVALID)
        return EXIT_USAGE;
    return status == S3CKPT_NOT_FOUND ? EXIT_ABSENT : EXIT_FAILED;
}

void session_set_error(struct session *session, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(session->error.message, sizeof session->error.message, format, arguments);
    va_end(arguments);
}

void session_init(struct session *session, const struct command_line *settings)
{
    *session = (struct session){
        .settings = settings, .s3 = settings->s3, .step = settings->step, .name = settings->name};
    session->s3.addressing = (s3ckpt_addressing)settings->addressing;
    session->s3.requester_pays = settings->request_payer >= 0;
    session->options =
        S3CKPT_OPTIONS(.name_template = settings->name_template, .s3 = &session->s3,
                       .memory_budget = settings->memory, .part_size = settings->part_size,
                       .connections = (int)settings->connections, .threads = (int)settings->threads,
                       .compression = settings->compress < 0 ? S3CKPT_COMPRESS_AUTO
                                                             : (s3ckpt_compression)settings->compress,
                       .incremental = settings->incremental, .user = session, .log = print_log,
                       .progress = progress_update, .interrupted = ask_interrupted);
}

void session_init_second(struct session *session, const struct command_line *settings)
{
    const s3ckpt_s3_options *second = &settings->second_s3;
    s3ckpt_s3_options *s3 = &session->s3;
    session_init(session, settings);
    s3->endpoint = second->endpoint ? second->endpoint : s3->endpoint;
    s3->region = second->region ? second->region : s3->region;
    s3->profile = second->profile ? second->profile : s3->profile;
    s3->ca_bundle = second->ca_bundle ? second->ca_bundle : s3->ca_bundle;
    s3->anonymous &= !second->profile;
    if (settings->second_addressing >= 0)
        s3->addressing = (s3ckpt_addressing)settings->second_addressing;
}

int session_take_policy(struct session *session)
{
    const struct command_line *settings = session->settings;
    s3ckpt_policy *policy = &session->policy;
    *policy = settings->policy;
    if (settings->grace >= 0)
        policy->grace_seconds = settings->grace > 0 ? settings->grace : -1;
    if (policy->keep_best && !policy->metric)
        return wrong_usage(settings, "--keep-best needs --metric NAME to compare by");
    if (!policy->keep_best && (policy->metric || policy->maximize))
        return wrong_usage(settings, "--metric and --maximize go with --keep-best");
    bool grace_alone = settings->grace >= 0 && settings->command != &prune_command;
    if (!policy->keep && (policy->keep_every || policy->keep_within > 0 || policy->keep_best || grace_alone))
        return wrong_usage(settings,
                           "say how many of the highest checkpoints to keep as well, with --keep K");
    return EXIT_DONE;
}

s3ckpt_status session_open(struct session *session, const char *url)
{
    if (session->root)
        s3ckpt_close(session->root, NULL);
    session->root = NULL;
    return s3ckpt_open(&session->root, url, &session->options, &session->error);
}

struct series {
    size_t count;
    char *first, *choices;
};

static void note_series(void *user, const char *name_template)
{
    struct series *series = user;
    char *before = series->choices;
    series->choices = text_format("%s\n  --template '%s'", before ? before : "", name_template);
    free(before);
    if (series->count++ == 0)
        series->first = need(strdup(name_template));
}

/* Sets *empty if the root was listed and holds no series. */
static s3ckpt_status open_on_series(struct session *session, const char *url, bool *empty)
{
    struct series series = {0};
    session->options.name_template = session->settings->name_template;
    s3ckpt_status status = session_open(session, url);
    *empty = false;
    if (status != S3CKPT_OK || session->settings->name_template || session->name)
        return status;

    status = s3ckpt_find_series(session->root, note_series, &series, &session->error);
    *empty = series.count == 0;
    free(session->name_template);
    session->options.name_template = session->name_template = series.first;
    if (status == S3CKPT_OK && series.count > 1)
        status = session_fail(session, S3CKPT_INVALID, "%s holds %zu series of checkpoints. Say which one:%s",
                              url, series.count, series.choices);
    else if (status == S3CKPT_OK && series.count == 1 && strcmp(series.first, DEFAULT_TEMPLATE) != 0)
        status = session_open(session, url);
    free(series.choices);
    return status;
}

s3ckpt_status session_open_series(struct session *session, const char *url)
{
    bool empty;
    return open_on_series(session, url, &empty);
}

/* Splits the URL into session->parent_url and the last segment, which it returns, or NULL if it has none. */
static const char *split_url(struct session *session, const char *url)
{
    const char *scheme = strstr(url, "://");
    char *path = session->parent_url = scheme ? need(strdup(url)) : realpath(url, NULL);
    if (!path)
        return NULL;
    char *start = scheme ? path + (scheme - url) + strlen("://") : path;
    for (size_t length = strlen(start); length > 0 && start[length - 1] == '/'; length--)
        start[length - 1] = '\0';
    char *slash = strrchr(start, '/');
    if (!slash)
        return NULL;
    *slash = '\0';
    return slash + 1;
}

/* A root without a series has no latest checkpoint, but it may have named ones to suggest. */
static s3ckpt_status offer_named(struct session *session, const char *url)
{
    s3ckpt_listing *listing;
    s3ckpt_status status = s3ckpt_list(session->root, true, &listing, &session->error);
    if (status != S3CKPT_OK)
        return status;
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++) {
        const s3ckpt_item *item = s3ckpt_listing_item(listing, i);
        if (item->condition == S3CKPT_IS_COMMITTED)
            status = session_fail(session, S3CKPT_NOT_FOUND,
                                  "%s holds only named checkpoints; choose one, as with --name '%s'", url,
                                  item->info->name);
    }
    s3ckpt_listing_free(listing);
    return status;
}

s3ckpt_status session_locate(struct session *session, const char *url)
{
    bool empty;
    s3ckpt_status status = open_on_series(session, url, &empty);
    const char *name = status == S3CKPT_OK && empty ? split_url(session, url) : NULL;
    if (!name)
        return status;

    s3ckpt_checkpoint *checkpoint = NULL;
    char *parent = text_format("%s/", session->parent_url); /* The slash protects a final space. */
    status = session_open(session, parent);
    free(parent);
    if (status == S3CKPT_OK)
        status = s3ckpt_checkpoint_open(&checkpoint, session->root, S3CKPT_LATEST, name, &session->error);
    if (status == S3CKPT_NOT_FOUND || status == S3CKPT_INVALID || status == S3CKPT_DENIED) {
        status = session_open(session, url);
        return status == S3CKPT_OK && session->step < 0 ? offer_named(session, url) : status;
    }
    session->name = name;
    if (status != S3CKPT_OK)
        return status == S3CKPT_DAMAGED && session->step < 0 ? S3CKPT_OK : status;
    if (session->step >= 0 && session->step != s3ckpt_checkpoint_info(checkpoint)->step)
        status = session_fail(session, S3CKPT_NOT_FOUND, "%s is one checkpoint, and not that of step %jd",
                              url, (intmax_t)session->step);
    s3ckpt_checkpoint_close(checkpoint);
    return status;
}

s3ckpt_status session_checkpoint(struct session *session, const char *url, s3ckpt_checkpoint **checkpoint)
{
    s3ckpt_status status = session_locate(session, url);
    *checkpoint = NULL;
    if (status != S3CKPT_OK)
        return status;
    return s3ckpt_checkpoint_open(checkpoint, session->root,
                                  session->step == UNSET ? S3CKPT_LATEST : session->step, session->name,
                                  &session->error);
}

s3ckpt_status session_target(struct session *session, const char *url)
{
    s3ckpt_status status = session_locate(session, url);
    if (status != S3CKPT_OK || session->name || session->step >= 0) {
        session->step = session->name ? S3CKPT_NO_STEP : session->step;
        return status;
    }
    if (session->step == UNSET)
        return session_fail(session, S3CKPT_INVALID,
                            "say which checkpoint, with --step N or --name NAME; `s3ckpt ls %s` shows them",
                            url);
    s3ckpt_checkpoint *latest;
    status = s3ckpt_checkpoint_open(&latest, session->root, S3CKPT_LATEST, NULL, &session->error);
    if (status == S3CKPT_OK) {
        session->step = s3ckpt_checkpoint_info(latest)->step;
        s3ckpt_checkpoint_close(latest);
    }
    return status;
}

char *session_step_name(const struct session *session, int64_t step)
{
    const char *name_template =
        session->options.name_template ? session->options.name_template : DEFAULT_TEMPLATE;
    const char *field = strstr(name_template, STEP_FIELD);
    if (!field)
        return need(strdup(name_template));
    return text_format("%.*s%jd%s", (int)(field - name_template), name_template, (intmax_t)step,
                       field + strlen(STEP_FIELD));
}

char *session_target_name(const struct session *session)
{
    return session->name ? need(strdup(session->name)) : session_step_name(session, session->step);
}

void session_progress(const struct session *session, const char *activity)
{
    progress_show(session->settings->quiet ? NULL : activity);
}

void session_name_option(struct session *session, const char *words, const char *option)
{
    char *message = session->error.message;
    size_t length = strlen(message), tail = strlen(words);
    if (length >= tail && strcmp(message + length - tail, words) == 0)
        snprintf(message + length, sizeof session->error.message - length, " (%s)", option);
}

int session_end(struct session *session, s3ckpt_status status)
{
    if (session->root) {
        s3ckpt_status closed = s3ckpt_close(session->root, status == S3CKPT_OK ? &session->error : NULL);
        status = status == S3CKPT_OK ? closed : status;
    }
    progress_show(NULL);
    free(session->name_template);
    free(session->parent_url);
    return report(status, &session->error);
}
