/* An export to a folder: check, fill the stage, and only then give every file its name. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "files/disk.h"
#include "files/fetch.h"
#include "files/names.h"
#include "files/stage.h"

#define FOLDER_FLAGS (O_RDONLY | O_DIRECTORY | O_CLOEXEC)

/* Makes the folder and those above it. *made is the length of the first path that it made, or 0. */
static s3ckpt_status open_destination(char *path, int *fd, size_t *made, s3ckpt_error *error)
{
    int number = 0;
    for (size_t end = 1, length = strlen(path); end <= length; end++) {
        char next = path[end];
        if (next && next != '/')
            continue;
        path[end] = '\0';
        if (mkdir(path, 0777) == 0)
            *made = *made ? *made : end;
        else if (errno != EEXIST && !number)
            number = errno;
        path[end] = next;
    }
    *fd = open(path, FOLDER_FLAGS);
    if (*fd < 0)
        return fail_system(error, errno == ENOENT && number ? number : errno, "cannot use %s as a folder",
                           path);
    return S3CKPT_OK;
}

static void unmake_destination(char *path, size_t made)
{
    for (char *end = path + strlen(path); made && end && end >= path + made; end = strrchr(path, '/')) {
        *end = '\0';
        rmdir(path);
    }
}

/*
 * Opens the folder that holds `path`, or returns -1 with errno set. It follows no link, so one that lies in
 * the destination cannot lead out of it.
 */
static int open_parent(int top, const char *path, bool create, const char **leaf)
{
    int fd = openat(top, ".", FOLDER_FLAGS);
    for (const char *slash; fd >= 0 && (slash = strchr(path, '/')); path = slash + 1) {
        char name[NAME_MAX + 2];
        text_print(name, sizeof name, "%.*s", (int)(slash - path), path);
        bool usable = !create || mkdirat(fd, name, 0777) == 0 || errno == EEXIST;
        int next = usable ? openat(fd, name, FOLDER_FLAGS | O_NOFOLLOW) : -1, number = errno;
        close(fd);
        fd = next;
        errno = number;
    }
    *leaf = path;
    return fd;
}

static s3ckpt_status cannot_place(const struct staged *file, int number)
{
    const struct exporter *exporter = file->stage->exporter;
    if (number == ENOTDIR || number == ELOOP || number == EISDIR)
        return fail(exporter->call.error, S3CKPT_EXISTS,
                    "cannot write %s in %s: %s. Move it away, or choose another destination.",
                    file->output->path, exporter->destination,
                    number == EISDIR ? "a folder has that name"
                                     : "a file or link stands where a folder belongs");
    return fail_system(exporter->call.error, number, "cannot write %s in %s", file->output->path,
                       exporter->destination);
}

static bool recover_from(struct staged *file, int folder, const char *name)
{
    int fd = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    bool whole = fd >= 0 && staged_recover(file, fd);
    disk_close(&fd);
    return whole;
}

/* Finds what an earlier export left of this file, and refuses what else is in its way. */
static s3ckpt_status examine(struct staged *file)
{
    const struct stage *stage = file->stage;
    const char *leaf;
    struct stat seen;
    int parent = open_parent(stage->parent, file->output->path, false, &leaf);
    int number = parent < 0 || fstatat(parent, leaf, &seen, AT_SYMLINK_NOFOLLOW) != 0 ? errno : 0;
    bool exists = parent >= 0 && number == 0;
    if (stage->resumed && !file->output->folder) {
        file->published = exists && recover_from(file, parent, leaf);
        if (!file->published) {
            staged_forget(file);
            recover_from(file, stage->folder, file->name);
        }
    }
    disk_close(&parent);

    TRY(cancel_check(stage->exporter->call.cancel, stage->exporter->call.error));
    if (!exists)
        return number == ENOENT ? S3CKPT_OK : cannot_place(file, number);
    if (S_ISDIR(seen.st_mode) != file->output->folder)
        return cannot_place(file, file->output->folder ? ENOTDIR : EISDIR);
    if (file->output->folder || file->published || stage->exporter->plan.options->overwrite)
        return S3CKPT_OK;
    return export_exists(stage->exporter, file->output, stage->exporter->call.error);
}

static bool is_to_write(const struct staged *file)
{
    return !file->output->folder && !file->published;
}

static s3ckpt_status check_space(const struct stage *stage)
{
    const struct exporter *exporter = stage->exporter;
    struct statvfs disk;
    if (fstatvfs(stage->folder, &disk) != 0 || disk.f_blocks == 0)
        return S3CKPT_OK;
    uint64_t needed = 0, available = (uint64_t)disk.f_bavail * disk.f_frsize;
    for (size_t i = 0; i < exporter->plan.outputs.count; i++) {
        const struct staged *file = &stage->files[i];
        struct stat seen;
        bool begun = stage->resumed && fstatat(stage->folder, file->name, &seen, AT_SYMLINK_NOFOLLOW) == 0;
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

static s3ckpt_status ask_for_missing(struct staged *file, struct file_fetch *fetch)
{
    for (size_t first = 0; first < file->unit_count; first++) {
        size_t end = first;
        while (end < file->unit_count && file->units[end].missing)
            end++;
        if (end > first)
            TRY(fetch_add(fetch, file->output, first * UNIT_BYTES, MIN(end * UNIT_BYTES, file->output->bytes),
                          staged_write, file, file->stage->exporter->call.error));
        first = end;
    }
    return S3CKPT_OK;
}

static void count_recovered(const struct stage *stage)
{
    struct exporter *exporter = stage->exporter;
    uint64_t recovered = exporter->plan.bytes;
    for (size_t i = 0; i < exporter->plan.outputs.count; i++)
        for (size_t j = 0; j < stage->files[i].unit_count; j++)
            recovered -= stage->files[i].units[j].missing;
    export_advance(exporter, recovered);
}

static s3ckpt_status create_files(const struct stage *stage)
{
    const struct exporter *exporter = stage->exporter;
    size_t open_files = 0;
    for (size_t i = 0; i < exporter->plan.outputs.count; i++) {
        struct staged *file = &stage->files[i];
        TRY(cancel_check(exporter->call.cancel, exporter->call.error));
        if (is_to_write(file))
            TRY(staged_create(file, file->output->bytes >= DISK_LARGE_FILE && open_files++ < DISK_MAX_OPEN));
    }
    return S3CKPT_OK;
}

static s3ckpt_status fill(struct stage *stage)
{
    struct exporter *exporter = stage->exporter;
    struct file_fetch fetch = {0};
    s3ckpt_status status = S3CKPT_OK;
    TRY(create_files(stage));
    count_recovered(stage);
    for (size_t i = 0; status == S3CKPT_OK && i < exporter->plan.outputs.count; i++)
        status = ask_for_missing(&stage->files[i], &fetch);
    status = fetch_finish(&fetch, &exporter->plan, status, exporter->call.error);
    if (stage->failure)
        return fail_system(exporter->call.error, stage->failure, "cannot write in %s", exporter->destination);
    return status;
}

static s3ckpt_status finish_one(void *user, size_t index, const struct call *call)
{
    const struct stage *stage = user;
    struct staged *file = &stage->files[index];
    return is_to_write(file) ? staged_finish(file, !stage->exporter->plan.options->no_sync, call->error)
                             : S3CKPT_OK;
}

static int move(const struct staged *file, int parent, const char *leaf)
{
    const struct stage *stage = file->stage;
    if (!stage->exporter->plan.options->overwrite) {
        if (renameat2(stage->folder, file->name, parent, leaf, RENAME_NOREPLACE) == 0)
            return 0;
        /* Where the file system lacks the flag, looking first is the best there is. */
        if (errno != EINVAL && errno != ENOSYS)
            return errno;
        struct stat seen;
        if (fstatat(parent, leaf, &seen, AT_SYMLINK_NOFOLLOW) == 0)
            return EEXIST;
    }
    return renameat(stage->folder, file->name, parent, leaf) == 0 ? 0 : errno;
}

/* The folder may be there already. A file system without modes, or another user's folder, is left as it is.
 */
static int make_folder(int parent, const char *leaf, mode_t withheld)
{
    if (mkdirat(parent, leaf, 0777 & ~withheld) == 0)
        return 0;
    if (errno != EEXIST)
        return errno;
    struct stat seen;
    int fd = withheld ? openat(parent, leaf, FOLDER_FLAGS | O_NOFOLLOW) : -1;
    if (fd >= 0 && fstat(fd, &seen) == 0)
        fchmod(fd, seen.st_mode & ALLPERMS & ~withheld);
    disk_close(&fd);
    return 0;
}

static s3ckpt_status publish(const struct staged *file)
{
    const struct exporter *exporter = file->stage->exporter;
    const char *leaf;
    int parent = open_parent(file->stage->parent, file->output->path, true, &leaf), number = 0;
    if (parent < 0)
        return cannot_place(file, errno);
    if (file->output->folder)
        number = make_folder(parent, leaf, file->output->withheld);
    else if (!file->published)
        number = move(file, parent, leaf);
    close(parent);
    if (number == EEXIST)
        return export_exists(exporter, file->output, exporter->call.error);
    return number ? cannot_place(file, number) : S3CKPT_OK;
}

/* Loaders take a whole model before an index, so an old one would hide the new shards. */
static void warn_of_stale_model(const struct stage *stage)
{
    const struct export_plan *plan = &stage->exporter->plan;
    bool sharded = false, whole = false;
    for (size_t i = 0; i < plan->outputs.count; i++) {
        sharded |= strcmp(plan->outputs.items[i].path, "model" INDEX_SUFFIX) == 0;
        whole |= strcmp(plan->outputs.items[i].path, "model" SAFETENSORS_SUFFIX) == 0;
    }
    if (sharded && !whole && faccessat(stage->parent, "model" SAFETENSORS_SUFFIX, F_OK, 0) == 0)
        log_print(
            plan->log, S3CKPT_LOG_WARNING,
            "%s still holds an older model.safetensors, which loaders prefer to the new shards; remove it",
            stage->exporter->destination);
}

/* Sets *keep while the stage holds something that the next try could use. */
static s3ckpt_status carry_out(struct stage *stage, bool *keep)
{
    struct exporter *exporter = stage->exporter;
    size_t count = exporter->plan.outputs.count;
    *keep = stage->resumed;
    for (size_t i = 0; i < count; i++)
        TRY(examine(&stage->files[i]));
    TRY(check_space(stage));

    s3ckpt_status status = fill(stage);
    *keep = status != S3CKPT_DAMAGED && status != S3CKPT_PRUNED && status != S3CKPT_TOO_NEW;
    TRY(status);
    TRY(cancel_check(exporter->call.cancel, exporter->call.error));
    TRY(root_run_each(exporter->root, count, finish_one, stage, &exporter->call));
    /* Folders come first, so that a private one is closed before anything lies in it. */
    for (int folders = 1; folders >= 0; folders--)
        for (size_t i = 0; i < count; i++)
            if (stage->files[i].output->folder == folders)
                TRY(publish(&stage->files[i]));
    if (!exporter->plan.options->no_sync && fsync(stage->parent) != 0 && errno != EINVAL)
        return fail_system(exporter->call.error, errno, "cannot write in %s", exporter->destination);
    warn_of_stale_model(stage);
    *keep = false;
    return S3CKPT_OK;
}

s3ckpt_status export_to_folder(struct exporter *exporter)
{
    char *path = strdup(exporter->destination);
    int top = -1;
    size_t made = 0;
    s3ckpt_status status =
        path ? open_destination(path, &top, &made, exporter->call.error) : fail_memory(exporter->call.error);
    if (status == S3CKPT_OK) {
        struct stage stage;
        bool keep = false;
        status = stage_open(&stage, exporter, top);
        if (status == S3CKPT_OK)
            status = carry_out(&stage, &keep);
        if (keep && status == S3CKPT_CANCELLED)
            error_append(exporter->call.error, ". The same restore goes on from here.");
        stage_close(&stage, keep);
    }
    disk_close(&top);
    if (path && status != S3CKPT_OK)
        unmake_destination(path, made);
    free(path);
    return status;
}
