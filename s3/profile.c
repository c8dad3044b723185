#include "s3/profile.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "s3/text.h"

enum { FILE_LIMIT = 4 << 20 };

static const char NO_BREAK_SPACE[] = "\xc2\xa0";

struct ini_parser {
    struct ini *ini;
    s3ckpt_error *error;
    unsigned line;
    const char *section;
    size_t section_start; /* This is the index of the section's first entry. */
    size_t open;          /* Indented lines belong to entry `open - 1`, or to none if it is 0. */
    size_t open_indent;
};

static s3ckpt_status refuse_line(const struct ini_parser *parser, const char *problem)
{
    return fail(parser->error, S3CKPT_INVALID, "%s, line %u: %s", parser->ini->path, parser->line, problem);
}

static size_t space_at(const char *text)
{
    return text_starts(text, NO_BREAK_SPACE) ? 2 : *text && strchr(" \t\v\f", *text);
}

static char *trim(char *text)
{
    while (space_at(text))
        text += space_at(text);
    char *end = text;
    for (char *c = text; *c;)
        if (space_at(c))
            c += space_at(c);
        else
            end = ++c;
    *end = '\0';
    return text;
}

static s3ckpt_status add_entry(struct ini_parser *parser, const char *block, const char *key,
                               const char *value)
{
    struct ini_entry entry = {
        .section = parser->section, .block = block, .key = key, .value = value, .line = parser->line};
    return array_push(&parser->ini->entries, entry) ? S3CKPT_OK : fail_memory(parser->error);
}

static s3ckpt_status parse_heading(struct ini_parser *parser, char *text)
{
    char *close = strrchr(text, ']');
    if (!close || close == text + 1)
        return refuse_line(parser, "a section heading needs a name and a closing \"]\"");
    *close = '\0';
    parser->section = text + 1;
    parser->section_start = parser->ini->entries.count;
    parser->open = 0;
    FOR_EACH (const struct ini_entry, entry, parser->ini->entries)
        if (!entry->key && strcmp(entry->section, parser->section) == 0)
            return refuse_line(parser, "this section appears twice; merge the two");
    return add_entry(parser, NULL, NULL, NULL);
}

static s3ckpt_status parse_indented(struct ini_parser *parser, char *text)
{
    struct ini_entry *parent = &parser->ini->entries.items[parser->open - 1];
    if (*parent->value) {
        parent->continued = parent->continued ? parent->continued : parser->line;
        return S3CKPT_OK;
    }
    char *equals = strchr(text, '=');
    if (!equals)
        return refuse_line(parser, "an indented line must be \"name = value\"");
    *equals = '\0';
    return add_entry(parser, parent->key, trim(text), trim(equals + 1));
}

static s3ckpt_status parse_pair(struct ini_parser *parser, char *text, size_t indent)
{
    char *split = strpbrk(text, "=:");
    if (!parser->section)
        return refuse_line(parser, "a section heading such as [default] must come first");
    if (!split || split == text)
        return refuse_line(parser, "expected \"name = value\", a [section] or a comment");
    *split = '\0';
    char *key = trim(text);
    for (char *c = key; *c; c++)
        *c = (char)(*c >= 'A' && *c <= 'Z' ? *c | 32 : *c);
    for (size_t i = parser->section_start; i < parser->ini->entries.count; i++) {
        const struct ini_entry *entry = &parser->ini->entries.items[i];
        if (entry->key && !entry->block && strcmp(entry->key, key) == 0)
            return refuse_line(parser, "this setting appears twice in its section; remove one");
    }
    parser->open = parser->ini->entries.count + 1;
    parser->open_indent = indent;
    return add_entry(parser, NULL, key, trim(split + 1));
}

static s3ckpt_status parse_line(struct ini_parser *parser, char *line)
{
    size_t indent = 0;
    for (; space_at(line); indent++)
        line += space_at(line);
    char *text = trim(line);
    if (!*text || *text == '#' || *text == ';')
        return S3CKPT_OK;
    if (parser->open && indent > parser->open_indent)
        return parse_indented(parser, text);
    return *text == '[' ? parse_heading(parser, text) : parse_pair(parser, text, indent);
}

s3ckpt_status ini_parse(struct ini *ini, const char *path, const char *data, size_t size, s3ckpt_error *error)
{
    *ini = (struct ini){.path = path};
    buffer_append(&ini->text, data, size);
    if (ini->text.failed)
        return fail_memory(error);
    struct ini_parser parser = {.ini = ini, .error = error};
    char *line = ini->text.data, *end = line + size;
    if (text_starts(line, "\xef\xbb\xbf"))
        line += 3;
    while (line < end) {
        char *stop = line + strcspn(line, "\r\n"), *next = stop + (text_starts(stop, "\r\n") ? 2 : 1);
        parser.line++;
        if (stop < end && !*stop)
            return refuse_line(&parser, "this is not UTF-8 text; save the file as UTF-8, not UTF-16");
        *stop = '\0';
        TRY(parse_line(&parser, line));
        line = next;
    }
    return S3CKPT_OK;
}

static void ini_free(struct ini *ini)
{
    if (ini->text.data)
        explicit_bzero(ini->text.data, ini->text.size);
    buffer_free(&ini->text);
    free(ini->entries.items);
    *ini = (struct ini){0};
}

int read_small_file(const char *path, struct buffer *content)
{
    int fd = descriptor_open(AT_FDCWD, path, O_RDONLY | O_NONBLOCK, 0);
    if (fd < 0)
        return errno;
    int number = 0;
    char piece[4096];
    for (ssize_t got; !number && (got = read(fd, piece, sizeof piece)) != 0;) {
        if (got > 0)
            buffer_append(content, piece, (size_t)got);
        else if (errno != EINTR)
            number = errno;
        if (content->failed || content->size > FILE_LIMIT)
            number = content->failed ? ENOMEM : EFBIG;
    }
    close(fd);
    return number;
}

static s3ckpt_status load_ini(struct ini *ini, const char *path, s3ckpt_error *error)
{
    SCOPED(buffer_free) struct buffer content = {0};
    int number = path ? read_small_file(path, &content) : ENOENT;
    if (!number)
        return ini_parse(ini, path, buffer_text(&content), content.size, error);
    if (number == EFBIG)
        return fail(error, S3CKPT_INVALID, "%s takes over 4 MiB, so it is no AWS config file", path);
    if (number != ENOENT && number != ENOTDIR && number != EISDIR && number != EACCES)
        return fail_system(error, number, "cannot read %s", path);
    return S3CKPT_OK;
}

s3ckpt_status profiles_load(struct profiles *profiles, const char *config, const char *credentials,
                            s3ckpt_error *error)
{
    TRY(load_ini(&profiles->config, config, error));
    return load_ini(&profiles->credentials, credentials, error);
}

void profiles_free(struct profiles *profiles)
{
    ini_free(&profiles->config);
    ini_free(&profiles->credentials);
}

/* Returns true if a heading is `kind`, a space, and `name`, which may be quoted. */
static bool heading_is(const char *heading, const char *kind, const char *name)
{
    if (!text_starts(heading, kind))
        return false;
    const char *gap = heading + strlen(kind), *rest = gap + strspn(gap, " \t");
    bool quoted = *rest == '"' || *rest == '\'';
    if (rest == gap || !text_starts(rest + quoted, name) || (!quoted && strpbrk(name, " \t")))
        return false;
    const char *after = rest + quoted + strlen(name);
    if (quoted && *after++ != *rest)
        return false;
    return !after[strspn(after, " \t")];
}

/* Finds the last section that matches. With no `kind`, the heading is the bare name. */
static const char *find_section(const struct ini *ini, const char *kind, const char *name)
{
    bool bare = !kind || (strcmp(kind, "profile") == 0 && strcmp(name, "default") == 0);
    for (size_t i = ini->entries.count; i-- > 0;) {
        const struct ini_entry *entry = &ini->entries.items[i];
        if (!entry->key &&
            ((bare && strcmp(entry->section, name) == 0) || (kind && heading_is(entry->section, kind, name))))
            return entry->section;
    }
    return NULL;
}

static const struct ini_entry *find_entry(const struct ini *ini, const char *section, const char *block,
                                          const char *key)
{
    for (size_t i = ini->entries.count; i-- > 0;) {
        const struct ini_entry *entry = &ini->entries.items[i];
        if (entry->key && strcmp(entry->key, key) == 0 && strcmp(entry->section, section) == 0 &&
            (block ? entry->block && strcmp(entry->block, block) == 0 : !entry->block))
            return entry;
    }
    return NULL;
}

static struct setting ini_get(const struct ini *ini, const char *section, const char *block, const char *key)
{
    const struct ini_entry *entry = section ? find_entry(ini, section, block, key) : NULL;
    if (section && !entry)
        entry = find_entry(ini, "DEFAULT", block, key); /* Every section inherits these. */
    if (!entry || !*entry->value)
        return (struct setting){.name = key};
    /* No setting takes several lines, so return a value that every check refuses. */
    if (entry->continued)
        return (struct setting){"\n", key, ini->path, entry->continued};
    return (struct setting){entry->value, key, ini->path, entry->line};
}

bool profile_exists(const struct profiles *profiles, const char *profile)
{
    return find_section(&profiles->credentials, NULL, profile) ||
           find_section(&profiles->config, "profile", profile);
}

struct setting profile_get(const struct profiles *profiles, enum profile_files files, const char *profile,
                           const char *block, const char *key)
{
    struct setting setting = {.name = key};
    if (files & IN_CREDENTIALS)
        setting =
            ini_get(&profiles->credentials, find_section(&profiles->credentials, NULL, profile), block, key);
    if (!setting.value && (files & IN_CONFIG))
        setting = ini_get(&profiles->config, find_section(&profiles->config, "profile", profile), block, key);
    return setting;
}

bool services_exist(const struct profiles *profiles, const char *name)
{
    return find_section(&profiles->config, "services", name) != NULL;
}

struct setting services_get(const struct profiles *profiles, const char *name, const char *block,
                            const char *key)
{
    return ini_get(&profiles->config, find_section(&profiles->config, "services", name), block, key);
}

s3ckpt_status setting_refuse(const struct setting *setting, const char *problem, s3ckpt_error *error)
{
    if (!setting->file)
        return fail(error, S3CKPT_INVALID, "%s is not usable: %s", setting->name, problem);
    if (setting->value && *setting->value == '\n')
        problem = "this line is indented, which makes it part of that value; remove the indent";
    return fail(error, S3CKPT_INVALID, "%s, line %u: %s is not usable: %s", setting->file, setting->line,
                setting->name, problem);
}

s3ckpt_status setting_check_word(const struct setting *setting, s3ckpt_error *error)
{
    const char *value = setting->value;
    if (!value)
        return S3CKPT_OK;
    if (*value == '"' || *value == '\'')
        return setting_refuse(setting, "remove the quotes around it", error);
    if (text_is_token(value))
        return S3CKPT_OK;
    return setting_refuse(setting,
                          setting->file && strpbrk(value, "#;")
                              ? "a comment must have a line of its own"
                              : "it holds a space, a line end or a character outside ASCII",
                          error);
}
