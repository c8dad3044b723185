/* This rank's share of the machine: what its control group allows, divided among the ranks on the node. */
#ifndef PIPELINE_MACHINE_H
#define PIPELINE_MACHINE_H

#include <stdint.h>

uint64_t machine_memory(void);
/* At least 1. */
int machine_cpus(void);
int machine_connections(int cpus, uint64_t budget, int world_size);
/* How long all the machine's processors together have been idle. Negative if unknown. */
double machine_idle_seconds(void);

#endif
