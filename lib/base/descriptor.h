/*
 * These functions open descriptors in a process that may have few to spare, or may have closed 0, 1 or 2. The
 * kernel hands out the lowest free number, so one of our files or sockets could take a closed standard number
 * and receive whatever the program printed next.
 */
#ifndef BASE_DESCRIPTOR_H
#define BASE_DESCRIPTOR_H

#include <stddef.h>
#include <sys/types.h>

/*
 * Fills each of 0, 1 and 2 that is closed with a placeholder, which cannot be read or written and is closed
 * by exec. Call it before anything that opens descriptors out of our sight, as libcurl does.
 */
void descriptors_reserve_standard(void);

/* These are openat and socket. The result is close-on-exec, and is never 0, 1 or 2. */
int descriptor_open(int folder, const char *path, int flags, mode_t mode);
int descriptor_socket(int family, int type, int protocol);

/* Counts how many more descriptors the process may open now. */
size_t descriptors_available(void);
/* Given a descriptor that was just opened, returns an upper bound on how many more can be opened. */
size_t descriptor_headroom(int fd);

#endif
