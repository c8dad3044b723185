#include <string.h>

#include "command.h"

static void print_options(FILE *to, const struct option *options)
{
    for (const struct option *option = options; option && option->name; option++) {
        char spelling[64], letter[8] = "";
        if (option->letter)
            snprintf(letter, sizeof letter, "-%c,", option->letter);
        snprintf(spelling, sizeof spelling, "--%s %s", option->name,
                 option->placeholder ? option->placeholder : "");
        fprintf(to, "  %3s %-26s", letter, spelling);
        if (strlen(spelling) > 25)
            fprintf(to, "\n%32s", "");
        fprintf(to, "%s\n", option->help);
    }
}

static void print_overview(FILE *to)
{
    fputs("s3ckpt saves, restores and prunes training checkpoints.\n\n"
          "Usage: s3ckpt COMMAND ARGUMENTS [OPTIONS]\n\nCommands:\n",
          to);
    for (const struct command *const *command = commands; *command; command++)
        fprintf(to, "  %-9s%s\n", (*command)->name, (*command)->summary);
    fputs("\nROOT is s3://bucket/prefix or a directory. The endpoint, region and credentials\n"
          "come from the standard AWS_* variables and files.\n\n"
          "Examples:\n"
          "  s3ckpt save ./gpt2 s3://bucket/run --step 1000 --keep 3\n"
          "  s3ckpt ls s3://bucket/run\n"
          "  s3ckpt restore s3://bucket/run ./latest\n\n"
          "Options of every command:\n",
          to);
    print_options(to, general_options);
    print_options(to, store_options);
    fputs("\nExit status: 0 done, 1 failed, 2 wrong usage, 3 no such checkpoint.\n"
          "`s3ckpt COMMAND --help` tells more, and `s3ckpt --version` the version.\n",
          to);
}

void print_help(FILE *to, const struct command *command)
{
    if (!command) {
        print_overview(to);
        return;
    }
    fprintf(to, "Usage: s3ckpt %s", command->name);
    for (size_t i = 0; i < MAX_OPERANDS && command->operands[i]; i++)
        fprintf(to, " %s", command->operands[i]);
    if (command->required)
        fprintf(to, " %s", command->required);
    fprintf(to, " [OPTIONS]\n\n%s\nExamples:\n%s\nOptions:\n", command->description, command->examples);
    for (size_t i = 0; i < sizeof command->options / sizeof *command->options; i++)
        print_options(to, command->options[i]);
    print_options(to, general_options);
    fputs("\n`s3ckpt --help` lists the options for the store, such as --endpoint-url.\n", to);
}
