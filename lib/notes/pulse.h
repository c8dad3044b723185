/*
 * Telling a slow rank from a dead one. A rank that is at work renews a note five times per timeout, and
 * whoever waits for it keeps a vigil over that note.
 *
 * The note is not renewed while the root's watchdog finds the rank stalled, and all other work has deadlines
 * of its own, so a pulse never outlasts progress for long. Only the coordinator keeps its pulse while it
 * waits, so ranks that wait for each other in different calls still time out.
 */
#ifndef NOTES_PULSE_H
#define NOTES_PULSE_H

#include "root.h"

struct pulse *pulse_new(s3ckpt_root *root);
/* These take NULL, which is what a root of one rank has. Starts and stops nest. */
void pulse_free(struct pulse *pulse);
void pulse_start(struct pulse *pulse);
void pulse_stop(struct pulse *pulse);

struct vigil_rank {
    bool arrived; /* set by the caller: no longer waited for */
    uint64_t fingerprint;
    double last_sign;
};

struct vigil {
    s3ckpt_root *root;
    int first, count;
    struct vigil_rank *ranks;
    double next_look;
};

/* Over `count` ranks from `first`. End it whatever happens. */
s3ckpt_status vigil_begin(struct vigil *vigil, s3ckpt_root *root, int first, int count, s3ckpt_error *error);
void vigil_end(struct vigil *vigil);
/* S3CKPT_TIMEOUT, naming them, once ranks that have not arrived have been silent for too long. */
s3ckpt_status vigil_check(struct vigil *vigil, const struct call *call);

#endif
