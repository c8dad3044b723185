/* The commit thread takes a root's saves one at a time, and does the work that each state calls for. */
#ifndef SAVE_RUN_H
#define SAVE_RUN_H

#include "engine/workers.h"

/* This is a job's `commit_task`. It gives up one ownership of the job when it ends. */
void job_run(struct task *task);

#endif
