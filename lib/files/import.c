#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "files/names.h"
#include "files/safetensors.h"
#include "files/shards.h"
#include "files/weights.h"
#include "root_access.h"

/* A range tells where the bytes of one entry lie. */
struct range {
    struct range *next;
    struct importer *importer;
    const struct source_file *source;
    uint64_t offset;
};

struct importer {
    struct log *log;
    struct cancel cancel;
    s3ckpt_error *error;
    struct tree tree;
    s3ckpt_state *state;
    struct range *ranges;
    struct table model_files; /* This is a set of relative paths. */
    struct table tensor_names;
    struct buffer name;
    /* These record the first read that failed. */
    _Atomic(const struct source_file *) failed_source;
    atomic_int failed_number;
};

static int read_range(void *user, uint64_t offset, void *data, size_t bytes)
{
    const struct range *range = user;
    const struct source_file *none = NULL;
    int number = source_read(range->source, range->offset + offset, data, bytes);
    if (number && atomic_compare_exchange_strong(&range->importer->failed_source, &none, range->source))
        range->importer->failed_number = number;
    return number;
}

/* Adds part of a file: as a tensor if the part has a dtype, else as an entry of this kind. */
static s3ckpt_status add_range(struct importer *importer, const struct source_file *source,
                               const char *attribute, const struct safetensor *part, s3ckpt_kind kind)
{
    const char *name = name_of_entry(&importer->name, attribute, part->name);
    struct range *range = importer->name.failed ? NULL : malloc(sizeof *range);
    if (!range)
        return fail_memory(importer->error);
    *range = (struct range){importer->ranges, importer, source, part->offset};
    importer->ranges = range;

    /* If adding fails, the state remembers why, and the save reports it. */
    s3ckpt_io io = S3CKPT_IO_CALLBACKS(.user = range, .read = read_range);
    if (part->dtype) {
        s3ckpt_tensor tensor = S3CKPT_TENSOR(.io = &io, .dtype = part->dtype, .ndim = part->ndim);
        memcpy(tensor.shape, part->shape, sizeof tensor.shape);
        s3ckpt_add_tensor(importer->state, name, &tensor);
    } else {
        s3ckpt_add_blob(importer->state, name, &S3CKPT_BLOB(.io = &io, .length = part->bytes, .kind = kind));
    }
    return S3CKPT_OK;
}

/* Adds the file's first bytes under its own name, or as an attribute. */
static s3ckpt_status add_start(struct importer *importer, const struct source_file *source,
                               const char *attribute, uint64_t bytes)
{
    return add_range(importer, source, attribute,
                     &(struct safetensor){.name = source->relative, .bytes = bytes},
                     *attribute ? S3CKPT_KIND_BLOB : S3CKPT_KIND_FILE);
}

static s3ckpt_status read_header(const struct source_file *source, struct safetensors *file,
                                 s3ckpt_error *error)
{
    uint64_t size = (uint64_t)source->seen.st_size, header_bytes;
    char prefix[SAFETENSORS_PREFIX];
    int number = source_read(source, 0, prefix, MIN(size, sizeof prefix));
    if (number)
        return source_failed(source, number, error);
    TRY(safetensors_measure(prefix, size, &header_bytes, error));

    SCOPED(array_free) char *header = allocate(header_bytes, 1);
    if (!header)
        return fail_memory(error);
    number = source_read(source, 0, header, header_bytes);
    TRY(number ? source_failed(source, number, error) : safetensors_parse(file, header, header_bytes, error));
    if (file->file_bytes != size)
        return fail(error, S3CKPT_DAMAGED, "it is %s: it has %ju bytes, and its header describes %ju",
                    size < file->file_bytes ? "truncated" : "too long", (uintmax_t)size,
                    (uintmax_t)file->file_bytes);
    return S3CKPT_OK;
}

/* Returns the first tensor name that is empty or already taken, or NULL. */
static const char *find_clash(const struct importer *importer, const struct safetensors *file)
{
    for (size_t i = 0; i < file->count; i++) {
        const char *name = file->tensors[i].name;
        if (!*name || table_has(&importer->tensor_names, name) || tree_find(&importer->tree, name))
            return name;
    }
    return NULL;
}

static s3ckpt_status add_tensors(struct importer *importer, const struct source_file *source,
                                 const struct safetensors *file)
{
    const char *clash = find_clash(importer, file);
    if (clash) {
        log_print(importer->log, S3CKPT_LOG_WARNING,
                  "%s is saved as a plain file, because the name of its tensor \"%s\" is not free",
                  source->path, clash);
        return add_start(importer, source, "", file->file_bytes);
    }
    for (size_t i = 0; i < file->count; i++) {
        TRY(table_add(&importer->tensor_names, file->tensors[i].name, importer->error));
        TRY(add_range(importer, source, "", &file->tensors[i], S3CKPT_KIND_BLOB));
    }
    return add_start(importer, source, ATTR_HEADER, file->header_bytes);
}

static s3ckpt_status add_file(struct importer *importer, const struct source_file *source)
{
    bool named = name_has_suffix(source->relative, SAFETENSORS_SUFFIX) && !source_is_lookalike(source);
    bool in_model = table_has(&importer->model_files, source->relative);
    if (!named)
        TRY(weights_check(&importer->tree, source, importer->log, importer->error));
    SCOPED(safetensors_free) struct safetensors file = {0};
    s3ckpt_error problem;
    s3ckpt_status status = named || in_model ? read_header(source, &file, &problem) : S3CKPT_OK;

    if (status == S3CKPT_DAMAGED && named)
        return fail(importer->error, S3CKPT_DAMAGED,
                    "%s is not a valid safetensors file: %s. Copy or download it again.", source->path,
                    problem.message);
    if (status != S3CKPT_OK && status != S3CKPT_DAMAGED)
        return error_copy(importer->error, &problem);
    if (status == S3CKPT_OK && in_model)
        return add_tensors(importer, source, &file);
    return add_start(importer, source, "", (uint64_t)source->seen.st_size);
}

static s3ckpt_status follow_index(struct importer *importer, const struct source_file *index)
{
    TRY(shards_of_index(&importer->tree, index, &importer->model_files, &(bool){0}, importer->error));
    return add_start(importer, index, ATTR_INDEX, 0);
}

static bool is_top_level(const struct source_file *source, const char *suffix)
{
    return S_ISREG(source->seen.st_mode) && !strchr(source->relative, '/') &&
           text_ends(source->relative, suffix) && !source_is_lookalike(source);
}

/* Finds the model where Hugging Face would, or else by any index, or else takes every top-level file. */
static s3ckpt_status choose_model(struct importer *importer)
{
    const struct tree *tree = &importer->tree;
    if (tree->single)
        return table_add(&importer->model_files, tree->sources.items->relative, importer->error);
    const struct source_file *whole = tree_find(tree, "model" SAFETENSORS_SUFFIX);
    if (whole && S_ISREG(whole->seen.st_mode))
        return table_add(&importer->model_files, whole->relative, importer->error);
    const struct source_file *index = tree_find(tree, "model" INDEX_SUFFIX);
    for (size_t i = 0; !index && i < tree->sources.count; i++)
        if (is_top_level(&tree->sources.items[i], INDEX_SUFFIX))
            index = &tree->sources.items[i];
    if (index && S_ISREG(index->seen.st_mode))
        return follow_index(importer, index);
    FOR_EACH (const struct source_file, source, tree->sources)
        if (is_top_level(source, SAFETENSORS_SUFFIX))
            TRY(table_add(&importer->model_files, source->relative, importer->error));
    return S3CKPT_OK;
}

static s3ckpt_status add_source(struct importer *importer, const struct source_file *source)
{
    mode_t mode = source->seen.st_mode;
    TRY(S_ISDIR(mode) ? add_start(importer, source, S3CKPT_ATTR_FOLDER, 0) : add_file(importer, source));
    if (!S_ISDIR(mode) && (mode & S_IXUSR))
        TRY(add_start(importer, source, S3CKPT_ATTR_EXECUTABLE, 0));
    if (source_is_private(source))
        TRY(add_start(importer, source, mode & S_IRGRP ? S3CKPT_ATTR_GROUP_ONLY : S3CKPT_ATTR_PRIVATE, 0));
    return S3CKPT_OK;
}

static bool has_bytes(const struct tree *tree)
{
    FOR_EACH (const struct source_file, source, tree->sources)
        if (S_ISREG(source->seen.st_mode) && source->seen.st_size)
            return true;
    return false;
}

static s3ckpt_status describe(struct importer *importer, s3ckpt_root *root, const char *path)
{
    if (!path || !*path)
        return fail(importer->error, S3CKPT_INVALID, "the path to save is empty");
    TRY(tree_walk(&importer->tree, path, root_store(root)->url,
                  &(struct call){.cancel = &importer->cancel, .error = importer->error}));
    /* Among several ranks, each may hold only some of a model's shards, or nothing. */
    bool alone = root_options(root)->world_size == 1;
    TRY(shards_check(&importer->tree, alone, importer->log, importer->error));
    TRY(choose_model(importer));
    for (size_t i = 0; i < importer->tree.sources.count; i++)
        TRY(add_source(importer, &importer->tree.sources.items[i]));
    if (alone && !has_bytes(&importer->tree))
        return fail(importer->error, S3CKPT_IO_ERROR,
                    "%s is empty, so there is nothing to save; check the path", path);
    return S3CKPT_OK;
}

/* Makes a save that fails, so that the other ranks fail at once and their later saves still match ours. */
static void forfeit(s3ckpt_root *root, int64_t step, const s3ckpt_save_options *options, const char *reason)
{
    s3ckpt_state *failed = NULL;
    s3ckpt_state_new(&failed);
    s3ckpt_state_fail(failed, reason);
    s3ckpt_save(root, step, failed, NULL, options, NULL, NULL);
    s3ckpt_state_free(failed);
}

/* Waits until the files are read, even if interrupted, because the callbacks' memory is freed next. */
static s3ckpt_status save(struct importer *importer, s3ckpt_root *root, int64_t step,
                          const s3ckpt_save_options *options, s3ckpt_job **job)
{
    s3ckpt_status status = s3ckpt_save(root, step, importer->state, NULL, options, job, importer->error);
    while (*job && !s3ckpt_job_captured(*job)) {
        if (s3ckpt_job_done(*job) && !s3ckpt_job_captured(*job)) /* The save gave up on a hung read. */
            return s3ckpt_job_wait(*job, 0, importer->error);
        if (status != S3CKPT_CANCELLED && cancel_check(&importer->cancel, importer->error) != S3CKPT_OK) {
            status = S3CKPT_CANCELLED;
            s3ckpt_job_cancel(*job);
        }
        clock_sleep(0.002);
    }
    if (!importer->failed_source)
        return status;
    if (*job)
        s3ckpt_job_wait(*job, -1, NULL);
    return source_failed(importer->failed_source, importer->failed_number, importer->error);
}

s3ckpt_status s3ckpt_import(s3ckpt_root *root, int64_t step, const char *path,
                            const s3ckpt_save_options *options, s3ckpt_job **job, s3ckpt_error *error)
{
    if (job)
        *job = NULL;
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));

    s3ckpt_error own;
    struct importer *importer = malloc(sizeof *importer);
    if (!importer) {
        forfeit(root, step, options, "out of memory");
        return fail_memory(error);
    }
    *importer = (struct importer){.log = root_log(root), .cancel = cancel, .error = &own};
    s3ckpt_job *started = NULL;
    s3ckpt_status status =
        s3ckpt_state_new(&importer->state) ? fail_memory(&own) : describe(importer, root, path);
    if (status == S3CKPT_OK)
        status = save(importer, root, step, options, &started);
    else
        forfeit(root, step, options, own.message);
    if (status)
        error_copy(error, &own);
    if (job)
        *job = started;
    else
        s3ckpt_job_free(started);

    s3ckpt_state_free(importer->state);
    if (status && watchdog_is_inside(root_watchdog(root), WATCHED_READ_CALLBACK))
        return status; // NOLINT(clang-analyzer-unix.Malloc): a hung read may still use the rest
    while (importer->ranges) {
        struct range *next = importer->ranges->next;
        free(importer->ranges);
        importer->ranges = next;
    }
    table_free(&importer->model_files);
    table_free(&importer->tensor_names);
    buffer_free(&importer->name);
    tree_free(&importer->tree);
    free(importer);
    return status;
}
