/* This rank's share of the machine: what its control group allows, divided among the ranks on the node. */
#ifndef PIPELINE_MACHINE_H
#define PIPELINE_MACHINE_H

#include <stddef.h>
#include <stdint.h>

/*
 * The lowest limit under `groups`, from the group that the file `membership` names up to the top, or
 * UINT64_MAX. `controller` is "" for cgroup v2.
 */
uint64_t machine_limit(const char *groups, const char *membership, const char *controller, const char *name);
uint64_t machine_memory(void);
/* At least 1. */
int machine_cpus(void);
/* The default for a distant store, and how many of those to use for a nearby one. */
int machine_connections(uint64_t budget, int world_size);
int machine_nearby_connections(int cpus, int most);
/* The most connections that a root may use when it has this many file descriptors. At least 1. */
int machine_connection_limit(size_t descriptors);
/* How long all the machine's processors together have been idle. Negative if unknown. */
double machine_idle_seconds(void);

#endif
