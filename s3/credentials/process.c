/* A credential_process is spawned without a fork, and inherits no signal mask or open file. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "s3/credentials/parse.h"
#include "s3/credentials/source.h"

static const double TIMEOUT_SECONDS = 60;
enum { OUTPUT_LIMIT = 64 << 10 };

struct child_process {
    struct buffer words, output;
    ARRAY(char *) arguments;
    int pipe[2];
    pid_t pid; /* It is 0 once the child has been reaped. */
    int ending;
};

/* The child's standard error is dropped, since the library never prints and the text may hold a secret. */
static int arrange(posix_spawn_file_actions_t *actions, posix_spawnattr_t *attributes, int output)
{
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_setsigmask(attributes, &none);
    posix_spawnattr_setsigdefault(attributes, &all);
    posix_spawnattr_setflags(attributes,
                             POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETPGROUP);
    int number = posix_spawn_file_actions_adddup2(actions, output, STDOUT_FILENO);
    if (!number)
        number = posix_spawn_file_actions_addopen(actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!number)
        number = posix_spawn_file_actions_addopen(actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
#if __GLIBC__ > 2 || __GLIBC_MINOR__ >= 34
    if (!number)
        number = posix_spawn_file_actions_addclosefrom_np(actions, STDERR_FILENO + 1);
#endif
    return number;
}

/* Returns 0 or an errno value. */
static int start(struct child_process *child, char *const *environment)
{
    for (size_t at = 0; at < child->words.size; at += strlen(child->words.data + at) + 1)
        if (!array_push(&child->arguments, child->words.data + at))
            return ENOMEM;
    if (!array_push(&child->arguments, NULL))
        return ENOMEM;
    if (pipe2(child->pipe, O_CLOEXEC) != 0)
        return errno;
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    pid_t pid = 0;
    int number = arrange(&actions, &attributes, child->pipe[1]);
    if (!number)
        number =
            posix_spawnp(&pid, child->words.data, &actions, &attributes, child->arguments.items, environment);
    child->pid = number ? 0 : pid;
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return number;
}

/* Waits for the child to exit. The pipe may never close, since the trainer's forks can hold it. */
static s3ckpt_status collect(struct child_process *child, const struct call *call, const char **problem)
{
    double deadline = clock_now() + TIMEOUT_SECONDS;
    for (bool ended = false; !*problem;) {
        char piece[4096];
        ssize_t got = poll(&(struct pollfd){child->pipe[0], POLLIN, 0}, 1, ended ? 0 : 5) > 0
                          ? read(child->pipe[0], piece, sizeof piece)
                          : 0;
        if (got > 0)
            buffer_append(&child->output, piece, (size_t)got);
        else if (ended)
            break;
        /* A trainer that ignores SIGCHLD or reaps every child leaves no status, and the output decides. */
        if (!ended && waitpid(child->pid, &child->ending, WNOHANG) != 0) {
            ended = true;
            child->pid = 0;
        }
        if (child->output.failed)
            return fail_memory(call->error);
        if (child->output.size > OUTPUT_LIMIT)
            *problem = "printed too much";
        else if (clock_now() > deadline)
            *problem = "did not finish within a minute";
        TRY(cancel_check(call->cancel, call->error));
    }
    return S3CKPT_OK;
}

static s3ckpt_status run(struct key_search *search, const struct setting *command,
                         struct child_process *child)
{
    s3ckpt_error *error = search->call->error;
    const char *problem = parse_command(&child->words, command->value);
    if (problem)
        return setting_refuse(command, problem, error);
    if (child->words.failed)
        return fail_memory(error);
    /* The arguments may hold a secret, so messages name only the program. */
    char name[1024], text[128];
    text_print(name, sizeof name, "credential_process %s (%s, line %u)", child->words.data, command->file,
               command->line);
    search->transient = search->renewing;
    int number = start(child, search->settings->environment);
    if (number)
        return fail(error, S3CKPT_DENIED, "cannot start %s: %s", name, strerror_r(number, text, sizeof text));
    TRY(collect(child, search->call, &problem));
    if (!problem && child->ending) {
        bool exited = WIFEXITED(child->ending);
        text_print(text, sizeof text, "ended with %s %d", exited ? "status" : "signal",
                   exited ? WEXITSTATUS(child->ending) : WTERMSIG(child->ending));
        problem = text;
    }
    if (problem)
        return fail(error, S3CKPT_DENIED, "%s %s; run it by hand to see why, and sign in again if it asks",
                    name, problem);
    search->transient = false;
    return search_parsed(
        search, name,
        parse_json_keys(&search->found.keys, true, buffer_text(&child->output), child->output.size));
}

s3ckpt_status search_process(struct key_search *search, const struct setting *command)
{
    struct child_process child = {.pipe = {-1, -1}};
    s3ckpt_status status = run(search, command, &child);
    if (child.pid > 0) {
        kill(-child.pid, SIGKILL);
        while (waitpid(child.pid, NULL, 0) < 0 && errno == EINTR)
            continue;
    }
    for (size_t i = 0; i < COUNT_OF(child.pipe); i++)
        if (child.pipe[i] >= 0)
            close(child.pipe[i]);
    buffer_free(&child.words);
    buffer_free(&child.output);
    free((void *)child.arguments.items);
    return status;
}
