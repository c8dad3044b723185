#include "base/name_list.h"

#include <string.h>

#include "base/buffer.h"

enum { LONGEST_NAME = 300, LONGEST_ENDING = 32 };

void name_list_add(struct name_list *list, const char *name)
{
    char *end = list->text + list->names_end;
    size_t room = sizeof list->text - list->names_end;
    if (list->count++ == list->named &&
        text_print(end, room - LONGEST_ENDING, "%s\"%.*s\"", list->named ? ", " : "", LONGEST_NAME, name)) {
        list->named++;
        list->names_end += strlen(end);
    } else {
        text_print(end, room, " and %zu more", list->count - list->named);
    }
}
