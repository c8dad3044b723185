/* A name list is for one line of a message. It shows as many names as fit, and counts the rest. */
#ifndef BASE_NAME_LIST_H
#define BASE_NAME_LIST_H

#include <stddef.h>

/* A zeroed list is empty. */
struct name_list {
    char text[2000]; /* The text reads like this: "a", "b" and 7 more */
    size_t count, named, names_end;
};

void name_list_add(struct name_list *list, const char *name);

#endif
