/* An export to a folder checks the destination, fills the partial folder, and only then names the files. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/disk.h"
#include "files/fetch.h"
#include "files/names.h"
#include "files/partial.h"

/* Removes the folders that disk_make_folders made, if they are empty. */
static void unmake_destination(const char *destination, size_t made)
{
    char path[PATH_MAX];
    text_print(path, sizeof path, "%s", destination);
    for (char *end = path + strlen(path); made && end && end >= path + made; end = strrchr(path, '/')) {
        *end = '\0';
        rmdir(path);
    }
}

/* Opens the folder in the destination that holds the file. Returns 0 or an errno value. */
static int open_parent(const struct partial_file *file, enum disk_walk walk, int *parent, const char **leaf)
{
    const char *path = file->output->path, *slash = strrchr(path, '/');
    *leaf = slash ? slash + 1 : path;
    *parent = openat(file->partial->parent, ".", FOLDER_FLAGS);
    return *parent < 0 ? errno : disk_descend(parent, path, walk);
}

static s3ckpt_status cannot_place(const struct partial_file *file, int number)
{
    const struct exporter *exporter = file->partial->exporter;
    if (number == ENOTDIR || number == ELOOP || number == EISDIR)
        return fail(exporter->call.error, S3CKPT_EXISTS,
                    "cannot write %s in %s: %s. Move it away, or choose another destination.",
                    file->output->path, exporter->destination,
                    number == EISDIR ? "a folder has that name"
                                     : "a file or link stands where a folder belongs");
    return fail_system(exporter->call.error, number, "cannot write %s in %s", file->output->path,
                       exporter->destination);
}

static bool recover_from(struct partial_file *file, int folder, const char *name)
{
    int fd = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    bool whole = fd >= 0 && partial_recover(file, fd);
    disk_close(&fd);
    return whole;
}

/* Finds what an earlier export left of this file, and refuses what else is in its way. */
static s3ckpt_status examine(struct partial_file *file)
{
    const struct partial_folder *partial = file->partial;
    const char *leaf;
    struct stat seen;
    int parent, number = open_parent(file, WALK_NO_LINKS, &parent, &leaf);
    if (!number && fstatat(parent, leaf, &seen, AT_SYMLINK_NOFOLLOW) != 0)
        number = errno;
    bool exists = number == 0;
    if (partial->resumed && !file->output->folder) {
        file->published = exists && recover_from(file, parent, leaf);
        if (!file->published) {
            partial_forget(file);
            recover_from(file, partial->folder, file->name);
        }
    }
    disk_close(&parent);

    TRY(cancel_check(partial->exporter->call.cancel, partial->exporter->call.error));
    if (!exists)
        return number == ENOENT ? S3CKPT_OK : cannot_place(file, number);
    if (S_ISDIR(seen.st_mode) != file->output->folder)
        return cannot_place(file, file->output->folder ? ENOTDIR : EISDIR);
    if (file->output->folder || file->published || partial->exporter->plan.options->overwrite)
        return S3CKPT_OK;
    return export_exists(partial->exporter, file->output, partial->exporter->call.error);
}

static bool is_to_write(const struct partial_file *file)
{
    return !file->output->folder && !file->published;
}

static s3ckpt_status check_space(const struct partial_folder *partial)
{
    const struct exporter *exporter = partial->exporter;
    struct statvfs disk;
    if (fstatvfs(partial->folder, &disk) != 0 || disk.f_blocks == 0)
        return S3CKPT_OK;
    uint64_t needed = 0, available = (uint64_t)disk.f_bavail * disk.f_frsize;
    for (size_t i = 0; i < exporter->plan.outputs.count; i++) {
        const struct partial_file *file = &partial->files[i];
        struct stat seen;
        bool begun =
            partial->resumed && fstatat(partial->folder, file->name, &seen, AT_SYMLINK_NOFOLLOW) == 0;
        if (is_to_write(file))
            needed +=
                file->output->bytes - MIN(file->output->bytes, begun ? (uint64_t)seen.st_blocks * 512 : 0);
    }
    if (needed <= available)
        return S3CKPT_OK;
    return fail(
        exporter->call.error, S3CKPT_IO_ERROR,
        "%s has %ju MiB free, and the restore needs %ju MiB. Make room, choose another destination, or "
        "select less.",
        exporter->destination, (uintmax_t)(available / MIB), (uintmax_t)(needed / MIB + 1));
}

static s3ckpt_status ask_for_missing(struct partial_file *file, struct file_fetch *fetch)
{
    for (size_t first = 0; first < file->unit_count; first++) {
        size_t end = first;
        while (end < file->unit_count && file->units[end].missing)
            end++;
        if (end > first)
            TRY(fetch_add(fetch, file->output, first * UNIT_BYTES, MIN(end * UNIT_BYTES, file->output->bytes),
                          partial_write, file, file->partial->exporter->call.error));
        first = end;
    }
    return S3CKPT_OK;
}

static void count_recovered(const struct partial_folder *partial)
{
    struct exporter *exporter = partial->exporter;
    uint64_t recovered = exporter->plan.bytes;
    for (size_t i = 0; i < exporter->plan.outputs.count; i++)
        for (size_t j = 0; j < partial->files[i].unit_count; j++)
            recovered -= partial->files[i].units[j].missing;
    export_advance(exporter, recovered);
}

static s3ckpt_status create_files(const struct partial_folder *partial)
{
    const struct exporter *exporter = partial->exporter;
    size_t open_files = 0;
    for (size_t i = 0; i < exporter->plan.outputs.count; i++) {
        struct partial_file *file = &partial->files[i];
        TRY(cancel_check(exporter->call.cancel, exporter->call.error));
        if (is_to_write(file))
            TRY(partial_create(file, file->output->bytes >= DISK_LARGE_FILE && open_files++ < DISK_MAX_OPEN));
    }
    return S3CKPT_OK;
}

static s3ckpt_status fill(struct partial_folder *partial)
{
    struct exporter *exporter = partial->exporter;
    struct file_fetch fetch = {0};
    s3ckpt_status status = S3CKPT_OK;
    TRY(create_files(partial));
    count_recovered(partial);
    for (size_t i = 0; status == S3CKPT_OK && i < exporter->plan.outputs.count; i++)
        status = ask_for_missing(&partial->files[i], &fetch);
    status = fetch_finish(&fetch, &exporter->plan, status, exporter->call.error);
    if (partial->failure)
        return fail_system(exporter->call.error, partial->failure, "cannot write in %s",
                           exporter->destination);
    return status;
}

static s3ckpt_status finish_one(void *user, size_t index, const struct call *call)
{
    const struct partial_folder *partial = user;
    struct partial_file *file = &partial->files[index];
    return is_to_write(file) ? partial_finish(file, !partial->exporter->plan.options->no_sync, call->error)
                             : S3CKPT_OK;
}

static int move(const struct partial_file *file, int parent, const char *leaf)
{
    const struct partial_folder *partial = file->partial;
    if (!partial->exporter->plan.options->overwrite) {
        if (renameat2(partial->folder, file->name, parent, leaf, RENAME_NOREPLACE) == 0)
            return 0;
        /* This file system lacks the flag, so checking first is the best that can be done. */
        if (errno != EINVAL && errno != ENOSYS)
            return errno;
        struct stat seen;
        if (fstatat(parent, leaf, &seen, AT_SYMLINK_NOFOLLOW) == 0)
            return EEXIST;
    }
    return renameat(partial->folder, file->name, parent, leaf) == 0 ? 0 : errno;
}

/* Makes a folder, or restricts the mode of an existing one where the file system and its owner allow. */
static int make_folder(int parent, const char *leaf, mode_t denied)
{
    if (mkdirat(parent, leaf, 0777 & ~denied) == 0)
        return 0;
    if (errno != EEXIST)
        return errno;
    struct stat seen;
    int fd = denied ? openat(parent, leaf, FOLDER_FLAGS | O_NOFOLLOW) : -1;
    if (fd >= 0 && fstat(fd, &seen) == 0)
        fchmod(fd, seen.st_mode & ALLPERMS & ~denied);
    disk_close(&fd);
    return 0;
}

static s3ckpt_status publish(const struct partial_file *file)
{
    const struct exporter *exporter = file->partial->exporter;
    const char *leaf;
    int parent, number = open_parent(file, WALK_CREATE, &parent, &leaf);
    if (number)
        return cannot_place(file, number);
    if (file->output->folder)
        number = make_folder(parent, leaf, file->output->denied);
    else if (!file->published)
        number = move(file, parent, leaf);
    close(parent);
    if (number == EEXIST)
        return export_exists(exporter, file->output, exporter->call.error);
    return number ? cannot_place(file, number) : S3CKPT_OK;
}

/* Loaders prefer model.safetensors to an index, so an old one would hide the new shards. */
static void warn_of_stale_model(const struct partial_folder *partial)
{
    const struct export_plan *plan = &partial->exporter->plan;
    bool sharded = false, whole = false;
    for (size_t i = 0; i < plan->outputs.count; i++) {
        sharded |= strcmp(plan->outputs.items[i].path, "model" INDEX_SUFFIX) == 0;
        whole |= strcmp(plan->outputs.items[i].path, "model" SAFETENSORS_SUFFIX) == 0;
    }
    if (sharded && !whole && faccessat(partial->parent, "model" SAFETENSORS_SUFFIX, F_OK, 0) == 0)
        log_print(
            plan->log, S3CKPT_LOG_WARNING,
            "%s still holds an older model.safetensors, which loaders prefer to the new shards; remove it",
            partial->exporter->destination);
}

/* Sets *keep if the partial folder holds something that the next try could use. */
static s3ckpt_status carry_out(struct partial_folder *partial, bool *keep)
{
    struct exporter *exporter = partial->exporter;
    size_t count = exporter->plan.outputs.count;
    *keep = partial->resumed;
    for (size_t i = 0; i < count; i++)
        TRY(examine(&partial->files[i]));
    TRY(check_space(partial));

    s3ckpt_status status = fill(partial);
    *keep = export_may_resume(status);
    TRY(status);
    TRY(cancel_check(exporter->call.cancel, exporter->call.error));
    TRY(root_run_each(exporter->root, count, finish_one, partial, &exporter->call));
    /* Folders come first, so that a private one has its mode before any file lies in it. */
    for (int folders = 1; folders >= 0; folders--)
        for (size_t i = 0; i < count; i++)
            if (partial->files[i].output->folder == folders)
                TRY(publish(&partial->files[i]));
    if (!exporter->plan.options->no_sync && fsync(partial->parent) != 0 && errno != EINVAL)
        return fail_system(exporter->call.error, errno, "cannot write in %s", exporter->destination);
    warn_of_stale_model(partial);
    *keep = false;
    return S3CKPT_OK;
}

s3ckpt_status export_to_folder(struct exporter *exporter)
{
    const char *path = exporter->destination;
    size_t made = 0;
    int top = -1, number = disk_make_folders(path, &made);
    if (!number && (top = open(path, FOLDER_FLAGS)) < 0)
        number = errno;
    s3ckpt_status status =
        number ? fail_system(exporter->call.error, number, "cannot use %s as a folder", path) : S3CKPT_OK;
    if (status == S3CKPT_OK) {
        struct partial_folder partial;
        bool keep = false;
        status = partial_open(&partial, exporter, top);
        if (status == S3CKPT_OK)
            status = carry_out(&partial, &keep);
        if (keep && status == S3CKPT_CANCELLED)
            error_append(exporter->call.error, ". The same restore goes on from here.");
        partial_close(&partial, keep);
    }
    disk_close(&top);
    if (status != S3CKPT_OK)
        unmake_destination(path, made);
    return status;
}
