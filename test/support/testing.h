/* cmocka with the headers that it needs first, and what most C tests want besides. */
#ifndef SUPPORT_TESTING_H
#define SUPPORT_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

#pragma push_macro("fail")
#undef fail
#include <cmocka.h>
#undef fail
#pragma pop_macro("fail")

/* Fails the test, showing the error's message, unless the status is the one wanted. */
#define assert_status(status, wanted, error) check_status(status, wanted, error, __FILE__, __LINE__)
void check_status(s3ckpt_status status, s3ckpt_status wanted, const s3ckpt_error *error, const char *file,
                  int line);

/* Whether this is `make test-full`. */
bool testing_in_full(void);
/* The same bytes for the same seed. */
void fill_noise(void *data, size_t size, uint64_t seed);
/* A new empty folder, by its real path. */
char *temp_folder_new(void);
/* Deletes it with all that it holds, and frees the path. */
void temp_folder_free(char *path);

#endif
