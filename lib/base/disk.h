/* These functions work on local files and folders. Those that return an int give 0 or an errno value. */
#ifndef BASE_DISK_H
#define BASE_DISK_H

#include "base/size.h"

#define FOLDER_FLAGS (O_RDONLY | O_DIRECTORY | O_CLOEXEC)

/*
 * A folder may hold more files than a process may open. So at most DISK_MAX_OPEN large files stay open, and
 * only while they leave DISK_HEADROOM descriptors for connections. The others are opened for each access.
 */
#define DISK_MAX_OPEN 32
#define DISK_HEADROOM 96
#define DISK_LARGE_FILE (8 * MIB)

/* A read fails with ENODATA if the file ends first. */
int disk_read(int fd, uint64_t offset, void *data, size_t size);
int disk_write(int fd, uint64_t offset, const void *data, size_t size);
/* Allocates the file's space now, where that is quick. It fails only with ENOSPC or EDQUOT. */
int disk_reserve(int fd, uint64_t size);
/* True if the file lies on a RAM disk. */
bool disk_is_memory(int fd);
/* True if the file system lets one thread at a time write to a file, while the others spin in the kernel. */
bool disk_writes_in_turn(int fd);
/* Closes the descriptor unless it is -1, and sets it to -1. */
void disk_close(int *fd);

/* Makes a folder and those above it, like mkdir -p. Sets *made to the length of the first path it made. */
int disk_make_folders(const char *path, size_t *made);

enum disk_walk {
    WALK_FOLLOW,   /* The walk follows symbolic links. */
    WALK_NO_LINKS, /* The walk refuses links, with ELOOP, so that none can lead it outside. */
    WALK_CREATE    /* The walk refuses links, and creates the folders that are missing. */
};

/* Closes *folder, and replaces it by the folder below it that holds `path`, or by -1 on failure. */
int disk_descend(int *folder, const char *path, enum disk_walk walk);

#endif
