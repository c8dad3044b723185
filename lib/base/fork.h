/*
 * This file keeps fork harmless. A child inherits every lock as it was, but none of the threads that would
 * release them. Our own locks lie in objects that the child refuses to use. OpenSSL, libxml2 and parts of
 * libc have global locks that the child may need, so a fork waits until our threads have left those
 * libraries.
 */
#ifndef BASE_FORK_H
#define BASE_FORK_H

#include <stdint.h>

/* Identifies this process. Unlike a pid, it differs from that of every ancestor, even one that has ended. */
uint64_t process_identity(void);

/*
 * A fork on another thread waits while this thread is between these two calls, which nest. Do not wait for
 * anything or run the program's callbacks in between, since the thread that forks may hold what they need.
 */
void fork_block(void);
void fork_unblock(void);

#endif
