/*
 * Small objects by which the ranks of one launch tell each other things, under .s3ckpt/RUN/. They are no part
 * of any checkpoint, and their form may change between releases.
 */
#ifndef NOTES_NOTES_H
#define NOTES_NOTES_H

#include "root.h"

/* How long a rank that has failed keeps trying to say so. */
#define LAST_WORDS_SECONDS 10.0

struct key note_key(const s3ckpt_root *root, const char *format, ...) PRINTF_LIKE(2);

/* A note is a verdict, which NULL makes a good one, and any further bytes. */
s3ckpt_status note_post(s3ckpt_root *root, const char *key, const s3ckpt_error *verdict, const void *data,
                        size_t size, const struct call *call);
/* Posts a failure, though the call that failed may have been cancelled. */
void note_post_failure(s3ckpt_root *root, const char *key, const s3ckpt_error *failure);

struct note {
    bool found;
    s3ckpt_error verdict;
    struct buffer data; /* free it */
};

/* A note that arrives garbled counts as not found yet. */
s3ckpt_status note_read(s3ckpt_root *root, const char *key, struct note *note, const struct call *call);

/* Polls until the note that `rank` is to post is there. S3CKPT_TIMEOUT if that rank falls silent. */
s3ckpt_status note_await(s3ckpt_root *root, const char *key, int rank, struct note *note,
                         const struct call *call);

/*
 * Deletes the notes whose names start with `kind` and eight hex digits, for rounds before `round`, and those
 * in the folder of that round. What fails is left to the sweep.
 */
void notes_clear(s3ckpt_root *root, const char *kind, uint32_t round, const struct call *call);

/* The longest pause between polls, which grows with the ranks so that together they stay within a store's
 * rate. */
double notes_slowest_poll(const s3ckpt_root *root);
/* Sleeps a little longer each time, with jitter. *pause starts at 0. */
s3ckpt_status notes_pause(const s3ckpt_root *root, double *pause, const struct call *call);

/* Makes an error that came from another process safe to use. */
void error_sanitise(s3ckpt_error *error);

#endif
