/* The names of entries for one line of a message: as many as fit, and then a count of the rest. */
#ifndef BASE_NAME_LIST_H
#define BASE_NAME_LIST_H

#include <stddef.h>

/* Empty when zeroed. */
struct name_list {
    char text[2000]; /* such as: "a", "b" and 7 more */
    size_t count, named, names_end;
};

void name_list_add(struct name_list *list, const char *name);

#endif
