#include "files/weights.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "files/names.h"
#include "files/shards.h"

/* torch.save writes a zip archive, which ends with a record of 22 bytes and a comment of under 64 KiB. */
#define ZIP_START "PK\3\4"
#define ZIP_END "PK\5\6"
enum { ZIP_MAGIC = 4, ZIP_END_RECORD = 22, ZIP_TAIL = ZIP_END_RECORD + 65535 };

/* Git LFS leaves a short text in place of a file that it has not fetched. */
#define POINTER_START "version https://"
#define POINTER_HASH "\noid sha256:"
enum { POINTER_LIMIT = 1024 };

static bool is_named_like_torch(const char *name)
{
    return name_has_suffix(name, ".bin") || name_has_suffix(name, ".pt") || name_has_suffix(name, ".pth") ||
           name_has_suffix(name, ".ckpt");
}

bool source_is_tensorflow_shard(const struct source_file *source)
{
    return S_ISREG(source->seen.st_mode) && !source_is_lookalike(source) &&
           fnmatch("*.data-[0-9]*-of-*[0-9]", source->relative, 0) == 0;
}

bool source_is_weights(const struct source_file *source)
{
    const char *name = basename(source->relative);
    if (!S_ISREG(source->seen.st_mode) || source_is_lookalike(source))
        return false;
    /* Other kinds of file have the remaining extensions too. */
    return name_has_suffix(name, SAFETENSORS_SUFFIX) || name_has_suffix(name, ".gguf") ||
           (strcasestr(name, "model") &&
            (is_named_like_torch(name) || name_has_suffix(name, ".h5") || name_has_suffix(name, ".msgpack")));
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
    SCOPED(array_free) char *tail = allocate(length, 1);
    if (!tail)
        return fail_memory(error);
    int number = source_read(source, size - length, tail, length);
    if (number)
        return source_failed(source, number, error);
    bool ends =
        length >= ZIP_END_RECORD && memmem(tail, length - ZIP_END_RECORD + ZIP_MAGIC, ZIP_END, ZIP_MAGIC);
    return ends ? S3CKPT_OK : truncated(source, "it is an archive that lacks its end", error);
}

/* A file that cannot be read counts as no pointer, since saving it will fail and say why. */
static bool is_pointer(const struct source_file *source)
{
    char text[POINTER_LIMIT] = "";
    return source->seen.st_size < POINTER_LIMIT &&
           !source_read(source, 0, text, (size_t)source->seen.st_size) && name_after(text, POINTER_START) &&
           strstr(text, POINTER_HASH);
}

/* True if weights of another format lie in the pointer's folder, or in one above it. */
static bool was_left_on_purpose(const struct tree *tree, const struct source_file *pointer)
{
    for (size_t i = 0; i < tree->sources.count; i++) {
        const struct source_file *other = &tree->sources.items[i];
        const char *slash = strrchr(other->relative, '/');
        if (strncmp(other->relative, pointer->relative, slash ? (size_t)(slash + 1 - other->relative) : 0) ==
                0 &&
            source_is_weights(other) && !name_has_suffix(pointer->relative, strrchr(other->relative, '.')) &&
            !is_pointer(other))
            return true;
    }
    return false;
}

/* People often fetch one format of a model, and leave the pointers to the others. */
static s3ckpt_status judge_pointer(const struct tree *tree, const struct source_file *source, struct log *log,
                                   s3ckpt_error *error)
{
    if (!was_left_on_purpose(tree, source))
        return fail(error, S3CKPT_DAMAGED,
                    "%s is a Git LFS pointer, not the weights. Run `git lfs pull`, or download it again.",
                    source->path);
    log_print(log, S3CKPT_LOG_WARNING, "%s is saved as it is, but it is only a Git LFS pointer",
              source->path);
    return S3CKPT_OK;
}

s3ckpt_status weights_check(const struct tree *tree, const struct source_file *source, struct log *log,
                            s3ckpt_error *error)
{
    bool may_be_weights = source_is_weights(source) || source_is_tensorflow_shard(source) ||
                          is_named_like_torch(source->relative) || name_has_suffix(source->relative, ".onnx");
    if (may_be_weights && is_pointer(source))
        return judge_pointer(tree, source, log, error);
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
