/* Whole reads and writes at an offset. They return 0 or an errno value. */
#ifndef FILES_DISK_H
#define FILES_DISK_H

#include "base/size.h"

/*
 * A folder may hold more files than a process may open. Only so many, and only large ones, stay open; the
 * others are opened for each access.
 */
#define DISK_MAX_OPEN 32
#define DISK_HEADROOM 96 /* A file stays open only if it leaves so many descriptors for connections. */
#define DISK_LARGE_FILE (8 * MIB)

/* ENODATA if the file ends first. */
int disk_read(int fd, uint64_t offset, void *data, size_t size);
int disk_write(int fd, uint64_t offset, const void *data, size_t size);
/* Takes the file's space now, where that is possible and quick. 0, ENOSPC or EDQUOT. */
int disk_reserve(int fd, uint64_t size);
/* Whether its file system lets one thread write to a file at a time. The others then spin in the kernel. */
bool disk_writes_in_turn(int fd);
/* Takes -1 too, and leaves it. */
void disk_close(int *fd);

#endif
