#include "base/roster.h"

#include <string.h>

#include "base/buffer.h"

enum { LONGEST_NAME = 300, LONGEST_ENDING = 32 };

void roster_add(struct roster *roster, const char *name)
{
    char *end = roster->text + roster->names_end;
    size_t room = sizeof roster->text - roster->names_end;
    if (roster->count++ == roster->named &&
        text_print(end, room - LONGEST_ENDING, "%s\"%.*s\"", roster->named ? ", " : "", LONGEST_NAME, name)) {
        roster->named++;
        roster->names_end += strlen(end);
    } else {
        text_print(end, room, " and %zu more", roster->count - roster->named);
    }
}
