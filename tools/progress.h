/* Progress goes to standard error, as a bar on a terminal, and otherwise as an occasional line. */
#ifndef TOOLS_PROGRESS_H
#define TOOLS_PROGRESS_H

#include <stdint.h>

/* Starts showing progress, or stops if given NULL. `activity` is a borrowed word, such as "saving". */
void progress_show(const char *activity);
/* Pass this as the library's progress callback. The rate counts from the first call. */
void progress_update(void *user, uint64_t done, uint64_t total);
/* Takes the bar off the screen until the next update. */
void progress_clear(void);

#endif
