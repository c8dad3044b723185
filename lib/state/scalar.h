/* C numbers as tagged JSON values. */
#ifndef STATE_SCALAR_H
#define STATE_SCALAR_H

#include "state/state.h"

/* Longer text is no number that a C variable could take. */
#define SCALAR_TEXT_SIZE 48

/* Makes the form and view those of a value of `length` bytes at `text`. */
void scalar_redirect(struct form *form, struct view *view, char *text, size_t length);

/* Writes the item's variable. Returns the length, or 0 if memory ran out. */
size_t scalar_write(const struct item *item, char text[SCALAR_TEXT_SIZE]);
/* Sets the 8 bytes at `variable`. False if the text is no number of that type. */
bool scalar_read(enum scalar type, const char *text, size_t length, void *variable);

#endif
