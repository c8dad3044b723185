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

static bool lies_in(const char *key, const char *name, const char *save_id)
{
    size_t length = strlen(name);
    return strncmp(key, name, length) == 0 && key[length] == '/' &&
           strncmp(key + length + 1, save_id, strlen(save_id)) == 0;
}

/* A checkpoint reads all of its own objects, but only the data of the saves that it needs. */
static bool relies_on(const s3ckpt_info *info, const char *key)
{
    bool relies = lies_in(key, info->name, info->save_id);
    for (size_t i = 0; strstr(key, "/data/") && i < info->need_count; i++)
        relies |= lies_in(key, info->needs[i].name, info->needs[i].save_id);
    return relies;
}

static void add_affected(struct session *session, const s3ckpt_info *verified, json_t *findings)
{
    s3ckpt_listing *listing;
    s3ckpt_error error;
    const char *key;
    json_t *finding;
    if (s3ckpt_list(session->root, true, &listing, &error) != S3CKPT_OK)
        complain("the root could not be listed, so other checkpoints may be affected too: %s", error.message);
    json_object_foreach(findings, key, finding)
    {
        json_t *names = json_array();
        push(names, text_json(verified->name));
        for (size_t i = 0; i < s3ckpt_listing_count(listing); i++) {
            const s3ckpt_item *item = s3ckpt_listing_item(listing, i);
            if (item->condition != S3CKPT_IS_INCOMPLETE && strcmp(item->info->name, verified->name) != 0 &&
                relies_on(item->info, key))
                push(names, text_json(item->info->name));
        }
        put(finding, "checkpoints", names);
    }
    s3ckpt_listing_free(listing);
}

static void print_finding(const json_t *finding)
{
    const json_t *entries = json_object_get(finding, "entries");
    say("damaged: %s: %s", json_string_value(json_object_get(finding, "key")),
        json_string_value(json_object_get(finding, "problem")));
    for (size_t i = 0; i < json_array_size(entries); i++)
        say("  %s", json_string_value(json_array_get(entries, i)));
    const json_t *names = json_object_get(finding, "checkpoints");
    for (size_t i = 1; i < json_array_size(names); i++)
        say("  %s relies on this object's save too", json_string_value(json_array_get(names, i)));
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
    if (status == S3CKPT_DAMAGED && checkpoint)
        add_affected(&session, s3ckpt_checkpoint_info(checkpoint), findings);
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
                   "checksum. It names each damaged object, the entries in it and the other\n"
                   "checkpoints that rely on it, and then fails.\n",
    .examples = "  s3ckpt verify s3://bucket/run\n"
                "  s3ckpt verify s3://bucket/run --step 1000 --quick\n",
    .options = {which_options, options},
    .run = run,
};
