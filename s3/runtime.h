/* The client runs in another program's process, so it must take care over set-up, exit and SIGPIPE. */
#ifndef S3_RUNTIME_H
#define S3_RUNTIME_H

#include <signal.h>

#include "base/error.h"

s3ckpt_status runtime_start(s3ckpt_error *error);

/*
 * Every use of libcurl, OpenSSL and libxml2 lies between these two, which nest. Exit waits a moment for
 * threads to leave before those libraries free their globals, and entering fails from then on.
 */
s3ckpt_status runtime_enter(s3ckpt_error *error);
void runtime_leave(void);
/* Fails with S3CKPT_CANCELLED once the process is exiting. */
s3ckpt_status runtime_check(s3ckpt_error *error);

/* A thread calls this last. OpenSSL would otherwise take a lock at thread exit, unguarded against a fork. */
void runtime_end_thread(void);

struct pipe_guard {
    sigset_t mask;
    bool was_pending;
};

/* A SIGPIPE that this thread raises between the two is discarded. */
void pipe_guard_begin(struct pipe_guard *guard);
void pipe_guard_end(const struct pipe_guard *guard);

#endif
