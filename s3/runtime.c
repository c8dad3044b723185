#include "s3/runtime.h"

#include <curl/curl.h>
#include <libxml/parser.h>
#include <openssl/crypto.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/fork.h"

static const double EXIT_WAIT_SECONDS = 1;

static atomic_bool exiting;
static atomic_int inside;
static _Thread_local int depth;
static _Thread_local bool has_entered;
static CURLcode started;

/* A destructor runs after the program's atexit handlers, and before the destructors of our dependencies. */
__attribute__((destructor)) static void wait_for_threads(void)
{
    if (atomic_exchange(&exiting, true))
        return;
    double deadline = clock_now() + EXIT_WAIT_SECONDS;
    while (atomic_load(&inside) > depth && clock_now() < deadline)
        clock_sleep(0.002);
}

static void forget_threads(void)
{
    atomic_store(&inside, depth);
}

static void start(void)
{
    /*
     * The flag works only if OpenSSL is still unused. Otherwise OpenSSL cleans up at exit, and calls us
     * first.
     */
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL);
    OPENSSL_atexit(wait_for_threads);
    pthread_atfork(NULL, NULL, forget_threads);
    xmlInitParser();
    started = curl_global_init(CURL_GLOBAL_DEFAULT);
}

s3ckpt_status runtime_start(s3ckpt_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    fork_block();
    pthread_once(&once, start);
    fork_unblock();
    if (started != CURLE_OK)
        return fail(error, S3CKPT_IO_ERROR, "cannot start libcurl: %s", curl_easy_strerror(started));
    return S3CKPT_OK;
}

s3ckpt_status runtime_check(s3ckpt_error *error)
{
    return atomic_load(&exiting) ? fail(error, S3CKPT_CANCELLED, "the process is exiting") : S3CKPT_OK;
}

s3ckpt_status runtime_enter(s3ckpt_error *error)
{
    descriptors_reserve_standard();
    has_entered = true;
    depth++;
    atomic_fetch_add(&inside, 1);
    s3ckpt_status status = runtime_check(error);
    if (status != S3CKPT_OK)
        runtime_leave();
    return status;
}

void runtime_leave(void)
{
    atomic_fetch_sub(&inside, 1);
    depth--;
}

void runtime_end_thread(void)
{
    if (!has_entered || runtime_enter(NULL) != S3CKPT_OK)
        return;
    fork_block();
    OPENSSL_thread_stop();
    fork_unblock();
    runtime_leave();
}

static sigset_t only_pipe(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGPIPE);
    return set;
}

static bool pipe_pending(void)
{
    sigset_t pending;
    return sigpending(&pending) == 0 && sigismember(&pending, SIGPIPE) == 1;
}

void pipe_guard_begin(struct pipe_guard *guard)
{
    sigset_t set = only_pipe();
    pthread_sigmask(SIG_BLOCK, &set, &guard->mask);
    guard->was_pending = pipe_pending();
}

void pipe_guard_end(const struct pipe_guard *guard)
{
    sigset_t set = only_pipe();
    if (!guard->was_pending && pipe_pending())
        sigtimedwait(&set, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &guard->mask, NULL);
}
