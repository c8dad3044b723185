#include "files/shards.h"

#include <ctype.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "files/names.h"
#include "files/safetensors.h"
#include "files/weights.h"

#define COUNT_MARK "-of-"

static int folder_length(const struct source_file *source)
{
    return (int)(basename(source->relative) - source->relative);
}

static bool is_like(const struct source_file *source, const char *glob)
{
    return S_ISREG(source->seen.st_mode) && fnmatch(glob, basename(source->relative), 0) == 0 &&
           !source_is_lookalike(source);
}

bool source_is_lookalike(const struct source_file *source)
{
    return name_after(basename(source->relative), "._") ||
           (!source->seen.st_size && strstr(source->path, ".no_exist/"));
}

/* A variant has its name before the extension, as in model.safetensors.index.fp16.json. */
static bool is_index(const struct source_file *source)
{
    return is_like(source, "*" SAFETENSORS_SUFFIX ".index*.json") ||
           is_like(source, "*model*.bin.index*.json");
}

static const struct source_file *find_file(const struct tree *tree, const char *relative)
{
    const struct source_file *found = tree_find(tree, relative);
    return found && S_ISREG(found->seen.st_mode) ? found : NULL;
}

/* ---- By index ---- */

static s3ckpt_status load_index(const struct source_file *index, json_t **json, s3ckpt_error *error)
{
    size_t size = (size_t)MIN(index->seen.st_size, SAFETENSORS_MAX_HEADER);
    SCOPED(array_free) char *text = allocate(size + 1, 1);
    if (!text)
        return fail_memory(error);
    int number = source_read(index, 0, text, size);
    size_t mark = name_after(text, "\xef\xbb\xbf") ? 3 : 0;
    json_error_t problem;
    *json = json_loadb(text + mark, size - mark, JSON_DECODE_INT_AS_REAL, &problem);
    if (number)
        return source_failed(index, number, error);
    if (!*json)
        return fail(error, S3CKPT_DAMAGED,
                    "%s is not an index of shards in UTF-8 JSON: line %d: %s. Copy or download it again.",
                    index->path, problem.line, problem.text);
    if (!json_is_object(json_object_get(*json, "weight_map")))
        return fail(error, S3CKPT_DAMAGED, "%s has no weight_map. Copy or download it again.", index->path);
    return S3CKPT_OK;
}

s3ckpt_status shards_of_index(const struct tree *tree, const struct source_file *index, struct table *paths,
                              bool *all_absent, s3ckpt_error *error)
{
    json_auto_t *json = NULL;
    json_t *value;
    const char *tensor, *missing = NULL;
    bool any = false;
    *all_absent = false;
    TRY(load_index(index, &json, error));
    json_object_foreach(json_object_get(json, "weight_map"), tensor, value)
    {
        char path[PATH_MAX];
        const char *name = json_is_string(value) ? json_string_value(value) : "";
        if (!text_print(path, sizeof path, "%.*s%s", folder_length(index), index->relative,
                        name_after(name, "./") ? name + 2 : name) ||
            !find_file(tree, path))
            missing = missing ? missing : name;
        else if (table_add(paths, path, error) == S3CKPT_OK)
            any = true;
        else
            return S3CKPT_NO_MEMORY;
    }
    *all_absent = missing && !any;
    if (missing)
        return fail(error, S3CKPT_DAMAGED,
                    "%s names the shard \"%s\", which is missing. Copy or download the model again, or "
                    "remove the index if it is stale.",
                    index->path, missing);
    return S3CKPT_OK;
}

static const char *stem_of(const struct source_file *source)
{
    const char *name = basename(source->relative), *rest = name_after(name, "pytorch_");
    return rest ? rest : name;
}

/*
 * True if the index's model lies beside it in another format. A download of one format often takes the
 * indexes of all, and saving a model as one file leaves its old index behind.
 */
static bool has_other_form(const struct tree *tree, const struct source_file *index)
{
    const char *stem = stem_of(index);
    FOR_EACH (const struct source_file, other, tree->sources)
        if (folder_length(other) == folder_length(index) &&
            strncmp(other->relative, index->relative, (size_t)folder_length(index)) == 0 &&
            strncmp(stem_of(other), stem, strcspn(stem, ".")) == 0 && source_is_weights(other))
            return true;
    return false;
}

static s3ckpt_status check_index(const struct tree *tree, const struct source_file *index,
                                 struct table *indexed, struct log *log, s3ckpt_error *error)
{
    bool all_absent;
    s3ckpt_error problem;
    if (shards_of_index(tree, index, indexed, &all_absent, &problem) == S3CKPT_OK)
        return S3CKPT_OK;
    if (!all_absent || !has_other_form(tree, index))
        return error_copy(error, &problem);
    log_print(log, S3CKPT_LOG_WARNING, "%s is saved as it is, but none of the shards that it names is there",
              index->path);
    return S3CKPT_OK;
}

/* ---- By number ---- */

/* A shard is a file with NUMBER-of-COUNT in its name. */
struct shard {
    const struct source_file *source;
    const char *digits, *mark; /* NUMBER starts and ends here, in the relative path. */
    uint64_t number, count;
};

static bool parse_shard(const struct source_file *source, struct shard *shard)
{
    const char *name = basename(source->relative);
    *shard = (struct shard){.source = source};
    for (const char *at = name; (at = strstr(at, COUNT_MARK)); at++)
        if (at > name && isdigit((unsigned char)at[-1]) && isdigit((unsigned char)at[strlen(COUNT_MARK)]))
            shard->mark = at;
    if (!shard->mark)
        return false;
    for (shard->digits = shard->mark; shard->digits > name && isdigit((unsigned char)shard->digits[-1]);)
        shard->digits--;
    shard->number = strtoull(shard->digits, NULL, 10);
    shard->count = strtoull(shard->mark + strlen(COUNT_MARK), NULL, 10);
    return shard->number <= shard->count;
}

/* Looks for another shard of the same model, whose numbers may be padded with zeros or not. */
static bool has_sibling(const struct tree *tree, const struct shard *shard, uint64_t number)
{
    const char *relative = shard->source->relative;
    int widths[] = {(int)(shard->mark - shard->digits), 1};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        char path[PATH_MAX];
        if (text_print(path, sizeof path, "%.*s%0*" PRIu64 "%s", (int)(shard->digits - relative), relative,
                       widths[i], number, shard->mark) &&
            find_file(tree, path))
            return true;
    }
    return false;
}

/*
 * Shards count from 1, or from 0 if they are TensorFlow's or a shard 0 exists. They are complete if each has
 * its neighbours.
 */
static s3ckpt_status check_neighbours(const struct tree *tree, const struct source_file *source,
                                      s3ckpt_error *error)
{
    struct shard shard;
    /* PyTorch's distributed writer adds "shard-RANK-", and a rank may lack a part of some files. */
    if (!parse_shard(source, &shard) || is_like(source, "shard-[0-9]*-model-*") || !shard.count)
        return S3CKPT_OK;
    uint64_t first = source_is_tensorflow_shard(source) || has_sibling(tree, &shard, 0) ? 0 : 1;
    uint64_t last = first + (shard.count - 1), missing;
    if (shard.number > first && !has_sibling(tree, &shard, shard.number - 1))
        missing = shard.number - 1;
    else if (shard.number < last && !has_sibling(tree, &shard, shard.number + 1))
        missing = shard.number + 1;
    else
        return S3CKPT_OK;
    return fail(error, S3CKPT_DAMAGED,
                "%s is one of %" PRIu64 " shards, and shard %" PRIu64 " is missing. %s", source->path,
                shard.count, missing,
                tree->single ? "Save the folder that holds them all."
                             : "Copy or download the model again, or remove the shards if they are stale.");
}

s3ckpt_status shards_check(const struct tree *tree, bool by_number, struct log *log, s3ckpt_error *error)
{
    SCOPED(table_free) struct table indexed = {0};
    FOR_EACH (const struct source_file, source, tree->sources)
        if (is_index(source))
            TRY(check_index(tree, source, &indexed, log, error));
    FOR_EACH (const struct source_file, source, tree->sources)
        if (by_number && (source_is_weights(source) || source_is_tensorflow_shard(source)) &&
            !table_has(&indexed, source->relative))
            TRY(check_neighbours(tree, source, error));
    return S3CKPT_OK;
}
