/* On standard error: a bar on a terminal, and otherwise a plain line now and then. */
#ifndef TOOLS_PROGRESS_H
#define TOOLS_PROGRESS_H

#include <stdint.h>

/* Nothing shows before this, or after it is given NULL. `activity` is borrowed, such as "saving". */
void progress_show(const char *activity);
/* For the library's progress callbacks. The rate counts from the first call. */
void progress_update(void *user, uint64_t done, uint64_t total);
/* Takes the bar off the screen until the next update. */
void progress_clear(void);

#endif
