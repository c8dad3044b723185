/*
 * A program that treats the library as roughly as real ones do. It uses only the public header.
 *
 *     rough_host fork ROOT COUNT     forks children during its first save, and prints how many hung or failed
 *     rough_host closed ROOT DIGITS  closes these descriptors before each call, and prints to them during it
 */
#include <errno.h>
#include <fcntl.h>
#include <openssl/ssl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "s3ckpt.h"

enum { BYTES = 24 << 20, HUNG_AFTER_SECONDS = 20, MOST_CHILDREN = 64 };

static s3ckpt_error error;
static const char *closed = "";
static int messages = STDERR_FILENO;

static void require(bool holds, const char *what)
{
    if (holds)
        return;
    dprintf(messages, "%s: %s\n", what, error.message);
    _exit(1);
}

static unsigned char byte_at(uint64_t offset)
{
    return (unsigned char)(offset % 251 + 1);
}

static void print_to_closed(void)
{
    for (const char *digit = closed; *digit; digit++)
        require(write(*digit - '0', "noise", 5) < 0 && errno == EBADF, "a closed descriptor took text");
}

static int make_bytes(void *user, uint64_t offset, void *data, size_t size)
{
    (void)user;
    for (size_t i = 0; i < size; i++)
        ((unsigned char *)data)[i] = byte_at(offset + i);
    print_to_closed();
    return 0;
}

static int check_bytes(void *user, uint64_t offset, const void *data, size_t size)
{
    (void)user;
    for (size_t i = 0; i < size; i++)
        if (((const unsigned char *)data)[i] != byte_at(offset + i))
            return EILSEQ;
    print_to_closed();
    return 0;
}

static void on_progress(void *user, uint64_t done, uint64_t total)
{
    (void)user, (void)done, (void)total;
    print_to_closed();
}

static s3ckpt_root *open_root(const char *url)
{
    s3ckpt_root *root;
    s3ckpt_options options =
        S3CKPT_OPTIONS(.part_size = 5 << 20, .compression = S3CKPT_COMPRESS_OFF, .progress = on_progress);
    require(!s3ckpt_open(&root, url, &options, &error), "open");
    return root;
}

/* Half of the children use the library, and half use OpenSSL by themselves. */
static void be_child(const char *url, int number)
{
    alarm(HUNG_AFTER_SECONDS);
    if (number % 2) {
        SSL_CTX *context = SSL_CTX_new(TLS_client_method());
        require(context && SSL_CTX_load_verify_file(context, getenv("AWS_CA_BUNDLE")), "OpenSSL");
    } else {
        s3ckpt_listing *listing;
        require(!s3ckpt_list(open_root(url), true, &listing, &error), "list");
    }
    _exit(0);
}

/* The children run one by one after the save, so that they slow neither it nor each other. */
static void fork_during_save(const char *url, s3ckpt_root *root, const s3ckpt_state *state, int count)
{
    int gate[2], hung = 0, failed = 0;
    s3ckpt_job *job;
    require(count <= MOST_CHILDREN && pipe(gate) == 0, "pipe");
    require(!s3ckpt_save(root, 1, state, NULL, NULL, &job, &error), "save");
    for (int i = 0; i < count; i++) {
        usleep((useconds_t)(i + 1) * 500);
        pid_t child = fork();
        require(child >= 0, "fork");
        if (child == 0) {
            close(gate[1]);
            require(read(gate[0], &(char){0}, 1) == 1, "read");
            be_child(url, i);
        }
    }
    require(!s3ckpt_job_wait(job, -1, &error), "wait");
    s3ckpt_job_free(job);
    for (int i = 0, status; i < count; i++) {
        require(write(gate[1], "", 1) == 1 && wait(&status) > 0, "wait");
        hung += WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM;
        failed += status != 0;
    }
    printf("%d hung, %d failed\n", hung, failed - hung);
}

static void close_standard(void)
{
    for (const char *digit = closed; *digit; digit++)
        close(*digit - '0');
}

int main(int count, char **arguments)
{
    require(count == 4, "usage");
    const char *url = arguments[2];
    bool forks = strcmp(arguments[1], "fork") == 0;
    if (!forks) {
        closed = arguments[3];
        messages = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3);
    }
    close_standard();
    s3ckpt_root *root = open_root(url);
    s3ckpt_state *state;
    s3ckpt_io io = S3CKPT_IO_CALLBACKS(.read = make_bytes, .write = check_bytes);
    require(!s3ckpt_state_new(&state) &&
                !s3ckpt_add_blob(state, "bytes", &S3CKPT_BLOB(.io = &io, .length = BYTES)),
            "state");
    close_standard();
    if (forks)
        fork_during_save(url, root, state, (int)strtol(arguments[3], NULL, 10));
    else
        require(!s3ckpt_save(root, 1, state, NULL, &S3CKPT_SAVE_OPTIONS(.blocking = true), NULL, &error),
                "save");
    close_standard();
    require(!s3ckpt_restore(root, 1, state, NULL, NULL, NULL, &error), "restore");
    s3ckpt_state_free(state);
    require(!s3ckpt_close(root, &error), "close");
    return 0;
}
