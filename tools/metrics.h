/* These functions sum listings up as gauges, and write them in Prometheus's text format. */
#ifndef TOOLS_METRICS_H
#define TOOLS_METRICS_H

#include <jansson.h>

#include "s3ckpt.h"

enum gauge {
    GAUGE_LATEST_TIME,
    GAUGE_LATEST_STEP,
    GAUGE_LATEST_BYTES,
    GAUGE_CHECKPOINTS,
    GAUGE_STORED_BYTES,
    GAUGE_PROGRESS,
    GAUGE_DELETED,
    GAUGE_FREED_BYTES,
    GAUGE_SUCCESS,
    GAUGE_CHECK_TIME,
    GAUGES
};

/* It is empty when zeroed. */
struct metrics {
    json_t *samples[GAUGES]; /* Each maps the text of a sample's labels to its value. */
};

/* Items must come in the order of their listing. One that is `gone` was deleted by this command. */
void metrics_add_item(struct metrics *metrics, const char *root, const s3ckpt_item *item, bool gone);
/* Makes the counts of a run that was listed appear, even if they stay 0. */
void metrics_add_run(struct metrics *metrics, const char *root, bool pruned);
void metrics_add_outcome(struct metrics *metrics, const char *root, bool succeeded);
/* Replaces the file in one step, or prints to standard output for "-". If it fails, errno says why. */
bool metrics_write(const struct metrics *metrics, const char *path);
void metrics_free(struct metrics *metrics);

#endif
