/* These functions convert C numbers to and from the JSON that docs/values.md describes. */
#ifndef STATE_SCALAR_H
#define STATE_SCALAR_H

#include "state/state.h"

/* No number that fits a C variable needs more text than this. */
#define SCALAR_TEXT_SIZE 48

/* Points a scalar's form and view at its text, which has `length` bytes. */
void scalar_redirect(struct form *form, struct view *view, char *text, size_t length);

/* Writes the item's variable as text. Returns the length, or 0 if memory ran out. */
size_t scalar_write(const struct item *item, char text[SCALAR_TEXT_SIZE]);
/* Parses the text into the 8 bytes at `variable`. Returns false if it is no number of that type. */
bool scalar_read(enum scalar type, const char *text, size_t length, void *variable);

#endif
