#include <errno.h>
#include <locale.h>
#include <string.h>

#include "output.h"
#include "progress.h"
#include "session.h"

const struct command *const commands[] = {
    &save_command,   &restore_command, &follow_command, &ls_command,    &inspect_command,
    &verify_command, &diff_command,    &cp_command,     &prune_command, &pin_command,
    &unpin_command,  &rm_command,      &doctor_command, &bench_command, NULL,
};

static int run(char **arguments)
{
    if (*arguments && (strcmp(*arguments, "--version") == 0 || strcmp(*arguments, "version") == 0)) {
        say("s3ckpt %s", s3ckpt_version());
        return EXIT_DONE;
    }
    struct command_line settings;
    int status = parse_arguments(&settings, arguments);
    if (status == EXIT_DONE && settings.help)
        print_help(stdout, settings.command);
    else if (status == EXIT_DONE)
        status = settings.command->run(&settings);
    settings_free(&settings);
    return status;
}

int main(int count, char **arguments)
{
    /* Stored names are UTF-8, even under cron's empty environment. Numbers keep the C locale. */
    if (!setlocale(LC_CTYPE, "C.UTF-8"))
        setlocale(LC_CTYPE, "");
    catch_signals();
    int status = run(arguments + (count > 0));
    progress_clear();
    if (fflush(stdout) != 0 || ferror(stdout)) {
        if (errno != EPIPE)
            complain("cannot write the result: %s", strerror(errno));
        status = status == EXIT_DONE ? EXIT_FAILED : status;
    }
    if (status != EXIT_DONE)
        end_by_signal();
    return status;
}
