#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "output.h"
#include "quantity.h"
#include "session.h"

/* A value that parses as JSON is stored as JSON, and any other as text. */
static int add_field(const struct command_line *settings, json_t *metadata, const char *field)
{
    const char *equals = strchr(field, '=');
    if (!equals || equals == field)
        return wrong_usage(settings, "--set needs NAME=VALUE, such as loss=2.31, not \"%s\"", field);
    char *end;
    double number = strtod(equals + 1, &end);
    json_t *value = json_loads(equals + 1, JSON_DECODE_ANY, NULL);
    if (!value)
        value = end > equals + 1 && !*end && isfinite(number) && !strpbrk(equals, "xX")
                    ? json_real(number)
                    : json_string(equals + 1);
    if (json_object_setn_new(metadata, field, (size_t)(equals - field), value) != 0)
        return wrong_usage(settings, "--set %s is not UTF-8", field);
    return EXIT_DONE;
}

static int make_metadata(const struct command_line *settings, char **text)
{
    json_error_t problem;
    json_t *metadata = json_loads(settings->metadata ? settings->metadata : "{}", 0, &problem);
    int status = EXIT_DONE;
    if (!json_is_object(metadata))
        status = wrong_usage(settings, "--metadata needs a JSON object, such as '{\"loss\": 2.31}': %s",
                             metadata ? "this is an array" : problem.text);
    for (size_t i = 0; status == EXIT_DONE && i < settings->metrics.count; i++)
        status = add_field(settings, metadata, settings->metrics.items[i]);
    *text = status == EXIT_DONE ? need(json_dumps(metadata, JSON_COMPACT)) : NULL;
    json_decref(metadata);
    return status;
}

/* A quicker save is not worth tuning. */
#define ADVICE_SECONDS 5.0

static json_t *limits_json(const s3ckpt_limits *limits)
{
    return json_pack("{sf sf sf sf sf sf sf}", "copy", limits->copy, "processors", limits->processors,
                     "network", limits->network, "throttling", limits->throttling, "cap", limits->cap,
                     "earlier_saves", limits->earlier_saves, "commit", limits->commit);
}

static void print_result(const struct command_line *settings, const s3ckpt_report *saved)
{
    if (settings->json) {
        json_t *json = json_object();
        put(json, "name", text_json(saved->name));
        put(json, "step", saved->step < 0 ? json_null() : json_integer(saved->step));
        put(json, "skipped", json_boolean(saved->skipped));
        put_count(json, "bytes", saved->bytes);
        put_count(json, "stored_bytes", saved->stored_bytes);
        put(json, "seconds", real_json(saved->seconds));
        put_count(json, "requests", saved->requests);
        put_count(json, "retries", saved->retries);
        put(json, "limited_by", *saved->limited_by ? json_string(saved->limited_by) : json_null());
        put(json, "advice", *saved->advice ? json_string(saved->advice) : json_null());
        put(json, "limits", limits_json(&saved->limits));
        print_json(json);
    } else if (!settings->quiet && saved->skipped) {
        say("skipped %s, which is already in %s", saved->name, settings->operands[1]);
    } else if (!settings->quiet) {
        say("saved %s to %s: %s, stored as %s, in %s", saved->name, settings->operands[1],
            format_size((double)saved->bytes).text, format_size((double)saved->stored_bytes).text,
            format_duration(saved->seconds).text);
        if (saved->seconds >= ADVICE_SECONDS || settings->verbose)
            say("limited by %s: %s", saved->limited_by, saved->advice);
    }
}

static s3ckpt_status save(struct session *session, const char *metadata)
{
    const struct command_line *settings = session->settings;
    s3ckpt_save_options options = S3CKPT_SAVE_OPTIONS(.name = settings->name, .metadata = metadata,
                                                      .blocking = true, .rewind = settings->rewind);
    if (settings->overwrite || settings->skip_existing)
        options.if_exists = settings->overwrite ? S3CKPT_REPLACE : S3CKPT_SKIP;
    /* Even the save of a named checkpoint prunes the series, so the right series must be open. */
    if (session->options.policy)
        session->name = NULL;
    s3ckpt_status status = session_open_series(session, settings->operands[1]);
    if (status != S3CKPT_OK)
        return status;

    s3ckpt_job *job;
    session_progress(session, "saving");
    status = s3ckpt_import(session->root, settings->name ? S3CKPT_NO_STEP : settings->step,
                           settings->operands[0], &options, &job, &session->error);
    /* A save may commit in spite of an interruption, and only its job can tell. */
    if (job && status == S3CKPT_CANCELLED) {
        s3ckpt_job_cancel(job);
        while (!s3ckpt_job_done(job))
            usleep(10000);
        status = s3ckpt_job_wait(job, 0, &session->error);
    }
    if (status == S3CKPT_OK)
        print_result(settings, s3ckpt_job_report(job));
    session_name_option(session, "overwrite it", "--overwrite");
    s3ckpt_job_free(job);
    return status;
}

static int run(const struct command_line *settings)
{
    if (settings->step < 0 && !settings->name)
        return wrong_usage(settings, "say what to call the checkpoint, with --step N or --name NAME");
    if (settings->overwrite && settings->skip_existing)
        return wrong_usage(settings, "give either --overwrite or --skip-existing, not both");
    if (settings->incremental && settings->name)
        return wrong_usage(settings,
                           "a named checkpoint always stands alone; give --incremental with --step");
    if (strstr(settings->operands[0], "://"))
        return wrong_usage(settings, "PATH must be a local file or folder, and comes before ROOT");

    struct session session;
    char *metadata = NULL;
    session_init(&session, settings);
    int status = session_take_policy(&session);
    if (status == EXIT_DONE)
        status = make_metadata(settings, &metadata);
    if (status != EXIT_DONE)
        return status;
    session.options.policy = session.policy.keep ? &session.policy : NULL;
    status = session_end(&session, save(&session, metadata));
    free(metadata);
    return status;
}

static const struct option options[] = {
    {"step", "N", OPTION_STEP, SETTING(step), "save it as this step of the series", 0},
    {"name", "NAME", OPTION_TEXT, SETTING(name), "or under this name, never to be pruned", 0},
    {"compress", "auto|on|off|compatible", OPTION_CHOICE, SETTING(compress),
     "compatible: for readers of 0.1.0", 0},
    {"incremental", NULL, OPTION_FLAG, SETTING(incremental), "store only what changed since the last step",
     0},
    {"overwrite", NULL, OPTION_FLAG, SETTING(overwrite), "replace the checkpoint if it exists", 0},
    {"skip-existing", NULL, OPTION_FLAG, SETTING(skip_existing), "succeed without saving if it exists", 0},
    {"rewind", NULL, OPTION_FLAG, SETTING(rewind), "make this the latest, abandoning higher steps", 0},
    {"set", "NAME=VALUE", OPTION_TEXTS, SETTING(metrics), "record a metric or tag; may be repeated", 0},
    {"metadata", "JSON", OPTION_TEXT, SETTING(metadata), "record a whole object of them", 0},
    {0},
};

const struct command save_command = {
    .name = "save",
    .operands = {"PATH", "ROOT"},
    .required = "(--step N | --name NAME)",
    .summary = "save a safetensors file or a folder as a checkpoint",
    .description = "Saves a safetensors file or any folder, which comes back byte for byte. The\n"
                   "checkpoint appears only once all of it is stored. With --keep, the series is\n"
                   "then pruned.\n",
    .examples = "  s3ckpt save ./gpt2 s3://bucket/run --step 1000 --keep 3 --set loss=2.31\n"
                "  s3ckpt save model.safetensors /mnt/fsx/run --name final\n",
    .options = {options, policy_options},
    .run = run,
};
