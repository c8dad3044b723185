/* This file declares the subcommands, their options, and the result of parsing a command line. */
#ifndef TOOLS_COMMAND_H
#define TOOLS_COMMAND_H

#include <stdio.h>

#include "s3ckpt.h"

enum exit_status { EXIT_DONE, EXIT_FAILED, EXIT_USAGE, EXIT_ABSENT };

#define UNSET INT64_MIN
#define MAX_OPERANDS 2

struct texts {
    const char **items;
    size_t count;
};

/* An option that was not given is zero, or UNSET where zero is a valid value. */
struct command_line {
    const struct command *command;
    const char *operands[MAX_OPERANDS];

    bool help, json, quiet, verbose;
    const char *name_template;
    s3ckpt_s3_options s3;
    int addressing, request_payer;
    /* Those of these that are given replace the ones above, for a command's second location. */
    s3ckpt_s3_options second_s3;
    int second_addressing;
    int64_t connections, threads;
    uint64_t memory, part_size;

    int64_t step, after; /* These may be UNSET, and the step may be S3CKPT_LATEST. */
    const char *name;
    s3ckpt_policy policy;
    double grace; /* This is negative if it was not given. */

    int compress; /* This is negative if it was not given. */
    bool overwrite, skip_existing, rewind, incremental;
    const char *metadata;
    struct texts metrics;

    struct texts select, exclude;
    const char *strip_prefix;
    int dtype;
    int64_t rank, world_size, dim; /* The rank and the dimension may be UNSET. */
    uint64_t max_shard_size;
    bool fallback, no_sync;

    const char *exec;
    double poll, idle;
    int64_t until; /* This may be UNSET or S3CKPT_LATEST. */

    const char *prometheus;
    bool all, quick, dry_run, recursive, yes, norms, boxes;
    uint64_t size;
    int64_t runs;
};

/* An option's type tells how its value is parsed, and the C type of its field. */
enum option_type {
    OPTION_FLAG,     /* bool */
    OPTION_TEXT,     /* const char * */
    OPTION_TEXTS,    /* struct texts */
    OPTION_CHOICE,   /* int: its place among the words of the placeholder */
    OPTION_STEP,     /* int64_t from 0, or "latest" */
    OPTION_COUNT,    /* int64_t from 1 */
    OPTION_INT,      /* int64_t that fits an int */
    OPTION_SIZE,     /* uint64_t from 1 */
    OPTION_DURATION, /* double */
    OPTION_DTYPE     /* int: an s3ckpt_dtype */
};

/* A list of options ends with one that has no name. */
struct option {
    const char *name;
    const char *placeholder;
    enum option_type type;
    size_t offset;
    const char *help;
    char letter;
};
#define SETTING(field) offsetof(struct command_line, field)

struct command {
    const char *name;
    const char *operands[MAX_OPERANDS];
    const char *required; /* The usage line shows these options, unless this is NULL. */
    const char *summary, *description, *examples;
    const struct option *options[3];
    int (*run)(const struct command_line *settings); /* It returns the exit status. */
};

extern const struct command save_command, restore_command, ls_command, verify_command, prune_command,
    inspect_command, diff_command, cp_command, pin_command, unpin_command, rm_command, doctor_command,
    bench_command;
extern const struct command follow_command;
/* Both lists end with NULL. */
extern const struct command *const commands[];
extern const struct option *const common_options[];

extern const struct option general_options[], store_options[], which_options[], policy_options[],
    second_store_options[];

bool glob_matches(const char *glob, const char *name);

/* True if --select and --exclude choose the entry. Without --select, all but the bookkeeping is. */
bool is_selected(const struct command_line *settings, const char *name);

/* These options say what is written out, and the function gathers them. */
extern const struct option export_option_list[];
s3ckpt_export_options export_options(const struct command_line *settings);

/* Fills the settings, or prints an error, and returns the exit status. Only `help` needs no command. */
int parse_arguments(struct command_line *settings, char **arguments);
void settings_free(struct command_line *settings);

/* Reports wrong usage and evaluates to EXIT_USAGE. */
#define wrong_usage(settings, ...) (report_usage(settings, __VA_ARGS__), EXIT_USAGE)
void report_usage(const struct command_line *settings, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Prints a command's help, or the overview if the command is NULL. */
void print_help(FILE *to, const struct command *command);

#endif
