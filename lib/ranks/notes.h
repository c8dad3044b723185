/*
 * Notes are small objects under .s3ckpt/RUN/, through which the ranks of one launch talk to each other. They
 * are not part of any checkpoint, and their form may change between releases.
 */
#ifndef RANKS_NOTES_H
#define RANKS_NOTES_H

#include "ranks/ranks.h"

#define note_key(ranks, format, ...) key_format(NOTES_FOLDER "%s/" format, (ranks)->run_id, ##__VA_ARGS__)

/* Posts a note, which holds a verdict and any further bytes. The verdict is an error, or NULL for success. */
s3ckpt_status note_post(struct ranks *ranks, const char *key, const s3ckpt_error *verdict, const void *data,
                        size_t size, const struct call *call);
/* Posts a failure with a short deadline of its own, since the call that failed may have been cancelled. */
void note_post_failure(struct ranks *ranks, const char *key, const s3ckpt_error *failure);

struct note {
    bool found;
    s3ckpt_error verdict;
    struct buffer data;
};

static inline void note_free(struct note *note)
{
    buffer_free(&note->data);
}

/* A note that arrives garbled counts as not found yet. */
s3ckpt_status note_read(struct ranks *ranks, const char *key, struct note *note, const struct call *call);

/*
 * Polls until the note that `rank` is to post is there. Fails with S3CKPT_TIMEOUT if that rank falls silent.
 */
s3ckpt_status note_await(struct ranks *ranks, const char *key, int rank, struct note *note,
                         const struct call *call);

/*
 * Deletes the notes of one kind from rounds before `round`, and those in the folder of that round. Their
 * names start with `kind` and the round in eight hex digits. What cannot be deleted is left to the sweep.
 */
void notes_clear(struct ranks *ranks, const char *kind, uint32_t round, const struct call *call);

/*
 * Returns the longest pause between polls. It grows with the ranks, so that together they stay within a
 * store's rate.
 */
double notes_slowest_poll(const struct ranks *ranks);
/* Sleeps a little longer each time, with jitter. *pause starts at 0. */
s3ckpt_status notes_pause(const struct ranks *ranks, double *pause, const struct call *call);

/* Makes an error that came from another process safe to use. */
void error_sanitise(s3ckpt_error *error);

#endif
