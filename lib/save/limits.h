/*
 * These functions find what limited a save. Between two changes of its pipeline a job waits for one thing
 * above all, and that time is charged to it. Hold the job's lock for both.
 */
#ifndef SAVE_LIMITS_H
#define SAVE_LIMITS_H

#include "s3ckpt.h"

struct limit_clock {
    double *charged; /* This is one of the report's limits, or NULL before the first change. */
    double since;
    /* These add up the time that parts took, and the processor time of their threads. */
    double sending_seconds, sending_cpu_seconds;
    char advice[160];
};

/* Call this after every change. */
void limits_observe(s3ckpt_job *job);
/* Fills in the report's limits, and if asked the largest and its remedy. */
void limits_report(s3ckpt_job *job, bool with_advice);

#endif
