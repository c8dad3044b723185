/* A root is an engine, its ranks and a series. Only public calls see it whole, and they pass on its parts. */
#ifndef ROOT_H
#define ROOT_H

#include "base/table.h"
#include "engine/engine.h"
#include "ranks/ranks.h"
#include "root_access.h"
#include "series/series.h"

struct s3ckpt_root {
    struct engine engine;
    struct ranks ranks;
    struct series series;

    /* The caller's settings, with defaults filled in. Their pointers lead to the root's own copies. */
    s3ckpt_options options;
    s3ckpt_policy policy;
    s3ckpt_s3_options s3;
    struct table texts;

    /* These belong to the trainer's thread. */
    struct saver *saver; /* This is NULL until the first save. */
    s3ckpt_report restored;
    struct buffer restored_warnings;
};

/* Waits until every save has ended. An interrupt cancels them. */
s3ckpt_status root_await_saves(s3ckpt_root *root, struct cancel *cancel, s3ckpt_error *error);
/* If the state has GPU memory, this starts to pin buffers for saving it. A failure is left to the save. */
void root_expect_saves(s3ckpt_root *root, const s3ckpt_state *state);

#endif
