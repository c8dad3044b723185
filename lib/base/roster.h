/* The names of entries for one line of a message: as many as fit, and then a count of the rest. */
#ifndef BASE_ROSTER_H
#define BASE_ROSTER_H

#include <stddef.h>

/* Empty when zeroed. */
struct roster {
    char text[2000]; /* such as: "a", "b" and 7 more */
    size_t count, named, names_end;
};

void roster_add(struct roster *roster, const char *name);

#endif
