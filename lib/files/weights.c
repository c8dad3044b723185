#include "files/weights.h"

#include <stdlib.h>
#include <string.h>

#include "files/names.h"
#include "files/shards.h"

/* torch.save writes a zip archive, which ends with a record of 22 bytes and then a comment of under 64 KiB.
 */
#define ZIP_START "PK\3\4"
#define ZIP_END "PK\5\6"
enum { ZIP_MAGIC = 4, ZIP_END_RECORD = 22, ZIP_TAIL = ZIP_END_RECORD + 65535 };

static bool is_named_like_torch(const char *name)
{
    return text_ends(name, ".bin") || text_ends(name, ".pt") || text_ends(name, ".pth") ||
           text_ends(name, ".ckpt");
}

bool source_is_weights(const struct source_file *source)
{
    const char *slash = strrchr(source->relative, '/'), *name = slash ? slash + 1 : source->relative;
    if (!S_ISREG(source->seen.st_mode) || source_is_lookalike(source))
        return false;
    /* Other kinds of file have the remaining extensions too. */
    return text_ends(name, SAFETENSORS_SUFFIX) || text_ends(name, ".gguf") ||
           (strstr(name, "model") &&
            (is_named_like_torch(name) || text_ends(name, ".h5") || text_ends(name, ".msgpack")));
}

static s3ckpt_status truncated(const struct source_file *source, const char *sign, s3ckpt_error *error)
{
    return fail(error, S3CKPT_DAMAGED, "%s is truncated: %s. Write, copy or download it again.", source->path,
                sign);
}

static s3ckpt_status check_zip_end(const struct source_file *source, s3ckpt_error *error)
{
    uint64_t size = (uint64_t)source->seen.st_size;
    size_t length = (size_t)MIN(size, ZIP_TAIL);
    char *tail = malloc(length);
    if (!tail)
        return fail_memory(error);
    int number = source_read(source, size - length, tail, length);
    bool ends = !number && length >= ZIP_END_RECORD &&
                memmem(tail, length - ZIP_END_RECORD + ZIP_MAGIC, ZIP_END, ZIP_MAGIC);
    free(tail);
    if (number)
        return source_failed(source, number, error);
    return ends ? S3CKPT_OK : truncated(source, "it is an archive that lacks its end", error);
}

s3ckpt_status weights_check(const struct source_file *source, s3ckpt_error *error)
{
    if (!source->seen.st_size && source_is_weights(source))
        return truncated(source, "it is empty", error);
    if (source->seen.st_size < ZIP_MAGIC || !is_named_like_torch(source->relative))
        return S3CKPT_OK;
    char start[ZIP_MAGIC];
    int number = source_read(source, 0, start, sizeof start);
    if (number)
        return source_failed(source, number, error);
    return memcmp(start, ZIP_START, ZIP_MAGIC) == 0 ? check_zip_end(source, error) : S3CKPT_OK;
}
