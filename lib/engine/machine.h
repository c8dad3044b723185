/*
 * These functions find this rank's share of the machine: what its control group allows, divided among the
 * ranks on the node.
 */
#ifndef ENGINE_MACHINE_H
#define ENGINE_MACHINE_H

#include <stddef.h>
#include <stdint.h>

/*
 * Returns the lowest limit under `groups`, from the group that the file `membership` names up to the top, or
 * UINT64_MAX if there is none. `controller` is "" for cgroup v2.
 */
uint64_t machine_limit(const char *groups, const char *membership, const char *controller, const char *name);
uint64_t machine_memory(void);
/* The result is at least 1. */
int machine_cpus(void);
/* Returns how far the connections may grow by default, if the measured rate calls for it. */
int machine_most_connections(uint64_t budget, int cpus);
/* These return how many connections a transfer starts with, for a distant store and for a nearby one. */
int machine_distant_connections(int world_size, int most);
int machine_nearby_connections(int cpus, int most);
/* Returns the most connections that a root may use with this many file descriptors, and at least 1. */
int machine_connection_limit(size_t descriptors);

#endif
