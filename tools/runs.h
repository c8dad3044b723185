/* `ls` and `prune` work on one run, or on each under a prefix, and can write metrics of what they found. */
#ifndef TOOLS_RUNS_H
#define TOOLS_RUNS_H

#include "metrics.h"
#include "session.h"

struct runs {
    struct session session;
    json_t *rows; /* These are printed with --json. */
    struct metrics metrics;
    bool prints_tables;
};

/* Returns an exit status. Unless that is a failure, call runs_end. */
int runs_init(struct runs *runs, const struct command_line *settings);
/* Visits ROOT, or with --recursive each run under it. `done` words a success, as "pruned" does. */
s3ckpt_status runs_visit(struct runs *runs, s3ckpt_status (*visit)(struct runs *runs, const char *url),
                         const char *done);
/* Prints the JSON, writes the metrics, ends the session, and returns the exit status. */
int runs_end(struct runs *runs, s3ckpt_status status);

/* This is a visitor for the library, whose `user` is a JSON array. */
void note_text(void *user, const char *text);

extern const struct option metrics_options[];

#endif
