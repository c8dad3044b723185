#include "engine/machine.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/descriptor.h"
#include "base/size.h"

#define CGROUPS "/sys/fs/cgroup"

static uint64_t ranks_on_node(void)
{
    static const char *const names[] = {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                                        "SLURM_NTASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *text = getenv(names[i]);
        long count = text ? strtol(text, NULL, 10) : 0;
        if (count > 0)
            return (uint64_t)count;
    }
    return 1;
}

/*
 * Returns a file's first number, divided by its second if it has one. "max", -1 and a missing file give
 * UINT64_MAX.
 */
static uint64_t read_limit(const char *folder, const char *name)
{
    char path[PATH_MAX], line[64], *rest;
    FILE *file = text_print(path, sizeof path, "%s/%s", folder, name) ? fopen(path, "re") : NULL;
    if (!file)
        return UINT64_MAX;
    bool read = fgets(line, sizeof line, file) != NULL;
    fclose(file);
    long long limit = read ? strtoll(line, &rest, 10) : 0;
    if (limit <= 0)
        return UINT64_MAX;
    long long period = strtoll(rest, NULL, 10);
    return (uint64_t)(period > 0 ? (limit - 1) / period + 1 : limit);
}

uint64_t machine_limit(const char *groups, const char *membership, const char *controller, const char *name)
{
    char line[PATH_MAX], folder[PATH_MAX], marker[32];
    text_print(folder, sizeof folder, "%s/%s", groups, controller);
    size_t top = strlen(folder);
    text_print(marker, sizeof marker, ":%s:", controller);
    FILE *file = fopen(membership, "re");
    while (file && fgets(line, sizeof line, file)) {
        const char *found = strstr(line, marker);
        if (found) {
            found += strlen(marker);
            text_print(folder + top, sizeof folder - top, "%.*s", (int)strcspn(found, "\n"), found);
        }
    }
    if (file)
        fclose(file);
    uint64_t lowest = UINT64_MAX;
    for (;;) {
        uint64_t limit = read_limit(folder, name);
        lowest = MIN(lowest, limit);
        char *slash = strrchr(folder + top, '/');
        if (!slash)
            return lowest;
        *slash = '\0';
    }
}

static uint64_t lowest_limit(const char *controller, const char *name)
{
    return machine_limit(CGROUPS, "/proc/self/cgroup", controller, name);
}

uint64_t machine_memory(void)
{
    uint64_t physical = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t v2 = lowest_limit("", "memory.max"), v1 = lowest_limit("memory", "memory.limit_in_bytes");
    return MIN(physical, MIN(v2, v1)) / ranks_on_node();
}

int machine_cpus(void)
{
    uint64_t node = (uint64_t)sysconf(_SC_NPROCESSORS_ONLN), v2 = lowest_limit("", "cpu.max");
    uint64_t quota = read_limit(CGROUPS "/cpu", "cpu.cfs_quota_us");
    uint64_t v1 =
        quota == UINT64_MAX ? quota : (quota - 1) / read_limit(CGROUPS "/cpu", "cpu.cfs_period_us") + 1;
    uint64_t share = MIN(node, MIN(v2, v1)) / ranks_on_node();
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        share = MIN(share, (uint64_t)CPU_COUNT(&allowed));
    return (int)MAX(share, 1);
}

/*
 * A cloud store carries some 85 MB/s on a connection, so 400 Gbit/s takes 600 of them. Over TLS one processor
 * can feed about 16, and more only crowd its caches. Each also has buffers of its own.
 */
int machine_most_connections(uint64_t budget, int cpus)
{
    enum { FEWEST = 16, MOST = 1024, FOR_EACH_CPU = 16 };
    uint64_t affordable = MIN(budget / (16 * MIB), (uint64_t)MAX(cpus, 2) * FOR_EACH_CPU);
    return (int)MAX(MIN(affordable, MOST), FEWEST);
}

/* Many ranks fill their links with few connections each. */
int machine_distant_connections(int world_size, int most)
{
    enum { FEWEST = 16, MOST = 64, FOR_ALL_RANKS = 128 };
    return MIN(MAX(MIN(FOR_ALL_RANKS / world_size, MOST), FEWEST), most);
}

/*
 * More connections than the processors can feed are slower than fewer, since their buffers crowd the caches.
 */
int machine_nearby_connections(int cpus, int most)
{
    enum { FEWEST = 8, FOR_EACH_CPU = 4 };
    return MIN(MAX(MIN(cpus, most) * FOR_EACH_CPU, FEWEST), most);
}

/*
 * A connection takes a socket and libcurl's pair for waking it, and three more while it looks up a name. Its
 * thread may also have a file open. The calling, commit and heartbeat threads have a connection each.
 */
int machine_connection_limit(size_t descriptors)
{
    enum { FOR_EACH_CONNECTION = 7, OTHER_CONNECTIONS = 3 };
    size_t connections = MIN(descriptors / FOR_EACH_CONNECTION, INT_MAX);
    return MAX((int)connections - OTHER_CONNECTIONS, 1);
}
