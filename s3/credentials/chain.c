#include "s3/credentials/source.h"

s3ckpt_status search_chain(struct search *search, enum source only)
{
    (void)only;
    const struct settings *settings = search->settings;
    const s3ckpt_s3_options *options = &settings->options;
    bool given = options->access_key_id;
    const char *id = given ? options->access_key_id : settings_variable(settings, "AWS_ACCESS_KEY_ID").value;
    const char *secret =
        given ? options->secret_access_key : settings_variable(settings, "AWS_SECRET_ACCESS_KEY").value;
    const char *token =
        given ? options->session_token : settings_variable(settings, "AWS_SESSION_TOKEN").value;
    if (!id || !secret)
        return fail(search->call->error, S3CKPT_DENIED,
                    "no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    struct found *found = &search->found;
    text_print(found->keys.id, sizeof found->keys.id, "%s", id);
    text_print(found->keys.secret, sizeof found->keys.secret, "%s", secret);
    text_print(found->keys.token, sizeof found->keys.token, "%s", token ? token : "");
    text_print(found->origin, sizeof found->origin, given ? "the options" : "the environment");
    found->source = given ? SOURCE_OPTIONS : SOURCE_ENVIRONMENT;
    return S3CKPT_OK;
}
