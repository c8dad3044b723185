/*
 * A receipt says that one writer has stored its data and index. Its text is short enough to be part of a key.
 */
#ifndef COMMIT_RECEIPT_H
#define COMMIT_RECEIPT_H

#include "format/keys.h"
#include "format/wire.h"

struct receipt {
    char save[SAVE_ID_SIZE];
    struct writer_id writer;
    uint64_t index_size;
    struct frame head;
};

struct key receipt_text(const struct receipt *receipt);
bool receipt_parse(const char *text, struct receipt *receipt);

#endif
