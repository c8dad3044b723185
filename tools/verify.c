#include <stdlib.h>
#include <string.h>

#include "output.h"
#include "quantity.h"
#include "session.h"

/* The findings are a JSON object that maps each damaged key to its problem and the entries in it. */
static void note_damage(void *user, const char *key, const char *entry, const char *problem)
{
    json_t *findings = user, *finding = json_object_get(findings, key);
    if (!finding) {
        finding = json_pack("{sosos[]}", "key", text_json(key), "problem", text_json(problem), "entries");
        need(json_object_set_new_nocheck(findings, key, finding) == 0 ? finding : NULL);
    }
    if (entry)
        push(json_object_get(finding, "entries"), text_json(entry));
}

static void print_finding(const json_t *finding)
{
    const json_t *entries = json_object_get(finding, "entries");
    say("damaged: %s: %s", json_string_value(json_object_get(finding, "key")),
        json_string_value(json_object_get(finding, "problem")));
    for (size_t i = 0; i < json_array_size(entries); i++)
        say("  %s", json_string_value(json_array_get(entries, i)));
}

static void print_result(const struct command_line *settings, const s3ckpt_info *info, json_t *findings,
                         bool whole)
{
    json_t *result = info ? info_json(info) : json_object(), *damaged = json_array(), *finding;
    const char *key;
    put(result, "ok", json_boolean(whole));
    put(result, "damaged", damaged);
    json_object_foreach(findings, key, finding)
    {
        push(damaged, json_incref(finding));
        if (!settings->json && info)
            print_finding(finding);
    }
    if (settings->json)
        print_json(json_incref(result));
    else if (whole && info && !settings->quiet)
        say("%s is whole: %s, %s", info->name, format_size((double)info->bytes).text,
            settings->quick ? "every object present with its size" : "every byte checked");
    json_decref(result);
}

static int run(const struct command_line *settings)
{
    struct session session;
    s3ckpt_checkpoint *checkpoint;
    json_t *findings = need(json_object());
    session_init(&session, settings);
    s3ckpt_status status = session_checkpoint(&session, settings->operands[0], &checkpoint);
    session_progress(&session, "verifying");
    if (status == S3CKPT_OK)
        status = s3ckpt_checkpoint_verify(checkpoint, settings->quick, note_damage, findings, &session.error);
    else if (status == S3CKPT_DAMAGED)
        note_damage(findings, session.error.key, NULL, session.error.message);
    if (status == S3CKPT_OK || status == S3CKPT_DAMAGED)
        print_result(settings, checkpoint ? s3ckpt_checkpoint_info(checkpoint) : NULL, findings,
                     status == S3CKPT_OK);
    s3ckpt_checkpoint_close(checkpoint);
    json_decref(findings);
    return session_end(&session, status);
}

static const struct option options[] = {
    {"quick", NULL, OPTION_FLAG, SETTING(quick), "only check that objects exist, with their sizes", 0},
    {0},
};

const struct command verify_command = {
    .name = "verify",
    .operands = {"ROOT"},
    .summary = "check every byte of a checkpoint",
    .description = "Reads a checkpoint, the latest by default, and checks every byte against its\n"
                   "checksum. It names each damaged object and the entries in it, and then fails.\n",
    .examples = "  s3ckpt verify s3://bucket/run\n"
                "  s3ckpt verify s3://bucket/run --step 1000 --quick\n",
    .options = {which_options, options},
    .run = run,
};
