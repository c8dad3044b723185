#include "s3/credentials/parse.h"

#include <jansson.h>
#include <string.h>

#include "s3/text.h"
#include "s3/xml.h"

const char *keys_set(struct keys *keys, const char *id, const char *secret, const char *token,
                     const char *expiry)
{
    if (!id || !*id || !secret || !*secret)
        return "the access key id or the secret access key is missing";
    if (!text_is_token(id) || text_has_control(secret) || (token && *token && !text_is_token(token)))
        return "a key or token holds a space, a line end or a character outside ASCII";
    if (!text_print(keys->id, sizeof keys->id, "%s", id) ||
        !text_print(keys->secret, sizeof keys->secret, "%s", secret) ||
        !text_print(keys->token, sizeof keys->token, "%s", token ? token : ""))
        return "a key or token is too long";
    keys->expires_ms = 0;
    if (expiry && (!text_time(expiry, &keys->expires_ms) || keys->expires_ms <= 0))
        return "Expiration is not an ISO 8601 time";
    return NULL;
}

static const char *member(const json_t *object, const char *name)
{
    return json_string_value(json_object_get(object, name));
}

const char *parse_json_keys(struct keys *keys, bool from_process, const char *data, size_t size)
{
    json_auto_t *root = json_loadb(data, size, 0, NULL);
    if (!json_is_object(root))
        return "it is not a JSON object";
    if (from_process && json_integer_value(json_object_get(root, "Version")) != 1)
        return "its \"Version\" is not 1";
    return keys_set(keys, member(root, "AccessKeyId"), member(root, "SecretAccessKey"),
                    member(root, from_process ? "SessionToken" : "Token"), member(root, "Expiration"));
}

const char *parse_sts_keys(struct keys *keys, const char *action, const char *data, size_t size)
{
    char response[64], result[64];
    text_print(response, sizeof response, "%sResponse", action);
    text_print(result, sizeof result, "%sResult", action);
    xmlNode *root = xml_parse(data, size, response);
    const xmlNode *node = xml_child(xml_child(root, result), "Credentials");
    const char *flaw = node ? keys_set(keys, xml_text(node, "AccessKeyId"), xml_text(node, "SecretAccessKey"),
                                       xml_text(node, "SessionToken"), xml_text(node, "Expiration"))
                            : "it is not the XML that STS sends";
    xml_free(root);
    return flaw;
}

const char *parse_command(struct buffer *words, const char *command)
{
    if (strchr(command, '\n'))
        return "it must be one line";
    for (const char *c = command; *(c += strspn(c, " \t"));) {
        char quote = '\0';
        for (; *c && (quote || !strchr(" \t", *c)); c++) {
            if (*c == '\\' && c[1] && (!quote || (quote == '"' && strchr("\"\\", c[1]))))
                buffer_append(words, ++c, 1);
            else if (quote ? *c == quote : *c == '"' || *c == '\'')
                quote = (char)(quote ? '\0' : *c);
            else
                buffer_append(words, c, 1);
        }
        if (quote)
            return "a quote is not closed";
        buffer_append(words, "", 1);
    }
    return words->size || words->failed ? NULL : "it is empty";
}
