/* This file parses the command line. Options cannot be abbreviated, so a new one cannot break a script. */
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "command.h"
#include "output.h"
#include "quantity.h"

enum { MAX_OPTIONS = 64, MAX_WORD = 32 };

struct argument_parser {
    struct command_line *settings;
    char **next;
    const struct option *options[MAX_OPTIONS];
    bool given[MAX_OPTIONS];
    size_t option_count, operand_count;
};

void report_usage(const struct command_line *settings, const char *format, ...)
{
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    const struct command *command = settings->command;
    complain("%s. See `s3ckpt %s%s--help`.", text, command ? command->name : "", command ? " " : "");
}

static size_t edit_distance(const char *typed, size_t typed_length, const char *word)
{
    size_t row[MAX_WORD + 1], length = strnlen(word, MAX_WORD);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (size_t i = 0; i < typed_length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t best = diagonal + (typed[i] != word[j - 1]),
                   gap = row[j] < row[j - 1] ? row[j] : row[j - 1];
            diagonal = row[j];
            row[j] = gap + 1 < best ? gap + 1 : best;
        }
    }
    return row[length];
}

struct guess {
    const char *word;
    size_t distance;
};

static void consider(struct guess *guess, const char *typed, size_t length, const char *word)
{
    size_t distance =
        length > 2 && strncmp(typed, word, length) == 0 ? 1 : edit_distance(typed, length, word);
    if (distance <= 2 && distance < length && (!guess->word || distance < guess->distance))
        *guess = (struct guess){word, distance};
}

static int find_choice(const char *choices, const char *value)
{
    for (int place = 0; *choices; place++) {
        size_t length = strcspn(choices, "|");
        if (length == strlen(value) && strncasecmp(choices, value, length) == 0)
            return place;
        choices += length + (choices[length] != '\0');
    }
    return -1;
}

static int find_dtype(const char *value)
{
    if (strncmp(value, "torch.", strlen("torch.")) == 0)
        value += strlen("torch.");
    if (find_choice("fp32|f32|float32|float", value) >= 0)
        return S3CKPT_F32;
    if (find_choice("fp16|f16|float16|half", value) >= 0)
        return S3CKPT_F16;
    return find_choice("bf16|bfloat16", value) >= 0 ? S3CKPT_BF16 : 0;
}

/* Stores the value in the field. Returns NULL, or a description of what the option expects instead. */
static const char *store_value(const struct option *option, void *field, const char *value)
{
    int64_t *number = field;
    struct texts *texts = field;
    switch (option->type) {
    case OPTION_FLAG:
        *(bool *)field = true;
        return NULL;
    case OPTION_TEXT:
        *(const char **)field = value;
        return *value ? NULL : "a value";
    case OPTION_TEXTS:
        texts->items =
            (const char **)need(reallocarray((void *)texts->items, texts->count + 1, sizeof value));
        texts->items[texts->count++] = value;
        return *value ? NULL : "a value";
    case OPTION_CHOICE:
        *(int *)field = find_choice(option->placeholder, value);
        return *(int *)field >= 0 ? NULL : option->placeholder;
    case OPTION_DTYPE:
        *(int *)field = find_dtype(value);
        return *(int *)field ? NULL : option->placeholder;
    case OPTION_STEP:
        *number = S3CKPT_LATEST;
        if (strcasecmp(value, "latest") == 0 || (parse_integer(value, number) && *number >= 0))
            return NULL;
        return "a whole number from 0, such as 1000 or 1_000";
    case OPTION_COUNT:
        return parse_integer(value, number) && *number >= 1 && *number <= INT_MAX
                   ? NULL
                   : "a whole number of at least 1";
    case OPTION_INT:
        return parse_integer(value, number) && llabs(*number) <= INT_MAX ? NULL : "a whole number";
    case OPTION_SIZE:
        return parse_size(value, field) && *(uint64_t *)field > 0 ? NULL : "a size such as 512MiB or 5GB";
    default:
        return parse_duration(value, field) ? NULL : "a duration such as 90s, 30m, 24h, 7d or 2w";
    }
}

static void allow(struct argument_parser *parser, const struct option *options)
{
    for (; options && options->name && parser->option_count < MAX_OPTIONS; options++)
        parser->options[parser->option_count++] = options;
}

static int take_value(struct argument_parser *parser, size_t place, const char *value)
{
    struct command_line *settings = parser->settings;
    const struct option *option = parser->options[place];
    if (option->type == OPTION_FLAG && value)
        return wrong_usage(settings, "--%s takes no value", option->name);
    if (option->type != OPTION_FLAG && !value) {
        value = *parser->next;
        if (!value || strncmp(value, "--", 2) == 0)
            return wrong_usage(settings, "--%s needs a value: --%s %s", option->name, option->name,
                               option->placeholder);
        parser->next++;
    }
    if (parser->given[place] && option->type != OPTION_FLAG && option->type != OPTION_TEXTS)
        return wrong_usage(settings, "--%s is given twice", option->name);
    parser->given[place] = true;
    const char *wanted = store_value(option, (char *)settings + option->offset, value ? value : "");
    return wanted ? wrong_usage(settings, "--%s needs %s, not \"%s\"", option->name, wanted, value)
                  : EXIT_DONE;
}

static int take_option(struct argument_parser *parser, const char *argument)
{
    bool is_long = argument[1] == '-';
    const char *name = argument + 1 + is_long, *equals = strchr(name, '=');
    size_t length = strcspn(name, "=");
    struct guess guess = {0};
    for (size_t i = 0; i < parser->option_count; i++) {
        const struct option *option = parser->options[i];
        bool named = is_long ? strlen(option->name) == length && strncmp(option->name, name, length) == 0
                             : length == 1 && *name == option->letter;
        if (named)
            return take_value(parser, i, equals ? equals + 1 : NULL);
        consider(&guess, name, length, option->name);
    }
    return wrong_usage(parser->settings, "unknown option %.*s%s%s", (int)length + 1 + is_long, argument,
                       guess.word ? "; the nearest is --" : "", guess.word ? guess.word : "");
}

static int take_command(struct argument_parser *parser, const char *word)
{
    struct guess guess = {0};
    for (const struct command *const *command = commands; *command; command++) {
        if (strcmp((*command)->name, word) == 0) {
            parser->settings->command = *command;
            for (size_t i = 0; i < sizeof(*command)->options / sizeof *(*command)->options; i++)
                allow(parser, (*command)->options[i]);
            return EXIT_DONE;
        }
        consider(&guess, word, strlen(word), (*command)->name);
    }
    return wrong_usage(parser->settings, "unknown command \"%s\"%s%s", word,
                       guess.word ? "; the nearest is " : "", guess.word ? guess.word : "");
}

static int take_word(struct argument_parser *parser, const char *word)
{
    struct command_line *settings = parser->settings;
    if (!settings->command && strcmp(word, "help") == 0) {
        settings->help = true;
        return EXIT_DONE;
    }
    if (!settings->command)
        return take_command(parser, word);
    size_t place = parser->operand_count++;
    if (place >= MAX_OPERANDS || !settings->command->operands[place])
        return wrong_usage(settings,
                           "\"%s\" is one argument too many; quote globs, and paths that have spaces", word);
    if (!*word)
        return wrong_usage(settings, "%s is empty", settings->command->operands[place]);
    /* A CronJob or a quoted argument leaves these unexpanded, and nobody means a folder named "~". */
    if (strncmp(word, "~/", 2) == 0 || strncmp(word, "$(", 2) == 0 || strncmp(word, "${", 2) == 0)
        return wrong_usage(settings, "\"%s\" was not expanded by a shell; write the path out", word);
    settings->operands[place] = word;
    return EXIT_DONE;
}

int parse_arguments(struct command_line *settings, char **arguments)
{
    *settings = (struct command_line){.s3 = S3CKPT_S3_OPTIONS(),
                                      .policy = S3CKPT_POLICY(),
                                      .step = UNSET,
                                      .after = UNSET,
                                      .until = UNSET,
                                      .rank = UNSET,
                                      .dim = UNSET,
                                      .request_payer = -1,
                                      .second_addressing = -1,
                                      .grace = -1,
                                      .compress = -1};
    struct argument_parser parser = {.settings = settings, .next = arguments};
    for (const struct option *const *options = common_options; *options; options++)
        allow(&parser, *options);

    int status = EXIT_DONE;
    for (bool options_ended = false; status == EXIT_DONE && *parser.next;) {
        const char *argument = *parser.next++;
        if (options_ended || argument[0] != '-' || !argument[1])
            status = take_word(&parser, argument);
        else if (strcmp(argument, "--") == 0)
            options_ended = true;
        else
            status = take_option(&parser, argument);
    }
    if (status != EXIT_DONE || settings->help)
        return status;
    if (!settings->command) {
        print_help(stderr, NULL);
        return EXIT_USAGE;
    }
    if (parser.operand_count < MAX_OPERANDS && settings->command->operands[parser.operand_count])
        return wrong_usage(settings, "%s is missing", settings->command->operands[parser.operand_count]);
    if (settings->step != UNSET && settings->name)
        return wrong_usage(settings, "give either --step or --name, not both");
    return EXIT_DONE;
}

void settings_free(struct command_line *settings)
{
    free((void *)settings->metrics.items);
    free((void *)settings->select.items);
    free((void *)settings->exclude.items);
}
