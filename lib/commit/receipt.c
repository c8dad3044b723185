#include "commit/receipt.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "format/limits.h"

struct key receipt_text(const struct receipt *receipt)
{
    return key_format("%s-%" PRIx32 "-%" PRIx32 "-%" PRIx64 "-%" PRIx64 "-%" PRIx32, receipt->save,
                      receipt->writer.rank, receipt->writer.nonce, receipt->index_size, receipt->head.size,
                      receipt->head.crc32c);
}

bool receipt_parse(const char *text, struct receipt *receipt)
{
    if (!save_id_starts(text))
        return false;
    *receipt = (struct receipt){0};
    memcpy(receipt->save, text, SAVE_ID_SIZE - 1);
    uint64_t numbers[5] = {0};
    char *at = (char *)text + SAVE_ID_SIZE - 1;
    for (size_t i = 0; i < COUNT_OF(numbers) && *at == '-'; i++)
        numbers[i] = strtoull(at + 1, &at, 16);
    receipt->writer = (struct writer_id){(uint32_t)numbers[0], (uint32_t)numbers[1]};
    receipt->index_size = numbers[2];
    receipt->head = (struct frame){numbers[3], (uint32_t)numbers[4]};
    return receipt->head.size > 0 && receipt->head.size <= receipt->index_size &&
           receipt->index_size <= LIMIT_FRAME && strcmp(text, receipt_text(receipt).text) == 0;
}
