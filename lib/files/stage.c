#include "files/stage.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "codec/crc32c.h"
#include "files/disk.h"
#include "files/names.h"

#define JOURNAL "journal"
#define OPEN_FLAGS (O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK)
#define SLOT_FILLED (UINT64_C(1) << 32)

static uint64_t slot_offset(const struct staged *file, size_t unit)
{
    return sizeof(uint64_t) * (1 + (size_t)(file->units - file->stage->units) + unit);
}

static uint32_t unit_size(const struct staged *file, size_t unit)
{
    return (uint32_t)MIN(UNIT_BYTES, file->output->bytes - unit * UNIT_BYTES);
}

void staged_forget(struct staged *file)
{
    for (size_t i = 0; i < file->unit_count; i++)
        file->units[i].missing = unit_size(file, i);
}

static s3ckpt_status lay_out(struct stage *stage)
{
    const struct export_plan *plan = &stage->exporter->plan;
    stage->files = calloc(plan->outputs.count + 1, sizeof *stage->files);
    stage->units = calloc(plan->bytes / UNIT_BYTES + plan->outputs.count + 1, sizeof *stage->units);
    if (!stage->files || !stage->units) {
        free(stage->files);
        stage->files = NULL;
        return fail_memory(stage->exporter->call.error);
    }
    struct unit *units = stage->units;
    for (size_t i = 0; i < plan->outputs.count; i++) {
        struct staged *file = &stage->files[i];
        *file = (struct staged){.stage = stage,
                                .output = &plan->outputs.items[i],
                                .units = units,
                                .writing = PTHREAD_MUTEX_INITIALIZER,
                                .fd = -1};
        text_print(file->name, sizeof file->name, "%zu", i);
        file->unit_count = (file->output->bytes + UNIT_BYTES - 1) / UNIT_BYTES;
        units += file->unit_count;
        staged_forget(file);
    }
    return S3CKPT_OK;
}

/* A saved folder may itself hold the stage of some other export. */
static void choose_name(struct stage *stage)
{
    const struct export_plan *plan = &stage->exporter->plan;
    text_print(stage->name, sizeof stage->name, ".s3ckpt-partial");
    for (size_t i = 0; i < plan->outputs.count; i++) {
        if (name_after(plan->outputs.items[i].path, stage->name)) {
            text_print(stage->name, sizeof stage->name, ".s3ckpt-partial-%016jx",
                       (uintmax_t)plan_fingerprint(plan));
            break;
        }
    }
}

static void remove_files(const struct stage *stage)
{
    int fd = openat(stage->folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing) {
        disk_close(&fd);
        return;
    }
    for (const struct dirent *item; (item = readdir(listing));)
        if (!item->d_name[strspn(item->d_name, "0123456789")])
            unlinkat(stage->folder, item->d_name, 0);
    closedir(listing);
}

s3ckpt_status stage_open(struct stage *stage, struct exporter *exporter, int parent)
{
    s3ckpt_error *error = exporter->call.error;
    *stage = (struct stage){.exporter = exporter, .parent = parent, .folder = -1, .journal = -1};
    TRY(lay_out(stage));
    choose_name(stage);
    /* It is private, since it holds files that belong in private folders. */
    if (mkdirat(parent, stage->name, 0700) == 0 || errno == EEXIST)
        stage->folder = openat(parent, stage->name, O_RDONLY | O_DIRECTORY | OPEN_FLAGS);
    if (stage->folder >= 0)
        stage->journal = descriptor_open(stage->folder, JOURNAL, O_RDWR | O_CREAT | OPEN_FLAGS, 0666);
    if (stage->journal < 0)
        return fail_system(error, errno, "cannot write in %s", exporter->destination);
    /* Some network file systems have no locks, and are used without. */
    if (flock(stage->journal, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return fail(error, S3CKPT_EXISTS,
                    "another restore is writing to %s; wait for it, or use another folder",
                    exporter->destination);
    stage->locked = true;

    uint64_t fingerprint = plan_fingerprint(&exporter->plan), found;
    stage->resumed = disk_read(stage->journal, 0, &found, sizeof found) == 0 && found == fingerprint;
    if (stage->resumed)
        return S3CKPT_OK;
    remove_files(stage);
    int number = ftruncate(stage->journal, 0) != 0
                     ? errno
                     : disk_write(stage->journal, 0, &fingerprint, sizeof fingerprint);
    return number ? fail_system(error, number, "cannot write in %s", exporter->destination) : S3CKPT_OK;
}

void stage_close(struct stage *stage, bool keep)
{
    for (size_t i = 0; stage->files && i < stage->exporter->plan.outputs.count; i++)
        disk_close(&stage->files[i].fd);
    bool remove = stage->locked && !keep;
    if (remove) {
        remove_files(stage);
        unlinkat(stage->folder, JOURNAL, 0);
    }
    disk_close(&stage->journal);
    disk_close(&stage->folder);
    if (remove)
        unlinkat(stage->parent, stage->name, AT_REMOVEDIR);
    free(stage->files);
    free(stage->units);
}

static bool unit_matches(const struct staged *file, int fd, size_t unit, char *memory)
{
    uint64_t slot;
    uint32_t size = unit_size(file, unit);
    return disk_read(file->stage->journal, slot_offset(file, unit), &slot, sizeof slot) == 0 &&
           (slot & SLOT_FILLED) && disk_read(fd, unit * UNIT_BYTES, memory, size) == 0 &&
           slot == (SLOT_FILLED | crc32c(0, memory, size));
}

bool staged_recover(struct staged *file, int fd)
{
    struct stat seen;
    if (fstat(fd, &seen) != 0 || !S_ISREG(seen.st_mode) || (uint64_t)seen.st_size != file->output->bytes)
        return false;
    char *memory = malloc(MIN(UNIT_BYTES, file->output->bytes + 1));
    size_t matched = 0;
    for (size_t i = 0; memory && i < file->unit_count; i++) {
        if (cancel_check(file->stage->exporter->call.cancel, NULL) != S3CKPT_OK)
            break;
        if (unit_matches(file, fd, i, memory)) {
            file->units[i].missing = 0;
            matched++;
        }
    }
    free(memory);
    return matched == file->unit_count;
}

static s3ckpt_status write_failed(const struct staged *file, int number, s3ckpt_error *error)
{
    return fail_system(error, number, "cannot write %s in %s", file->output->path,
                       file->stage->exporter->destination);
}

s3ckpt_status staged_create(struct staged *file, bool keep_open)
{
    uint64_t size = file->output->bytes;
    mode_t mode = (file->output->executable ? 0777 : 0666) & ~file->output->withheld;
    file->fd = descriptor_open(file->stage->folder, file->name, O_WRONLY | O_CREAT | OPEN_FLAGS, mode);
    int number = file->fd < 0 || ftruncate(file->fd, (off_t)size) != 0 ? errno : 0;
    if (!number && keep_open)
        number = disk_reserve(file->fd, size);
    if (number)
        return write_failed(file, number, file->stage->exporter->call.error);
    file->in_turn = keep_open && disk_writes_in_turn(file->fd);
    if (!keep_open || descriptor_headroom(file->fd) < DISK_HEADROOM)
        disk_close(&file->fd);
    return S3CKPT_OK;
}

/* A unit's checksum is the exclusive or of its parts' checksums, each moved to its place, in any order. */
static int account(struct staged *file, int fd, uint64_t at, const char *data, uint32_t size)
{
    size_t index = at / UNIT_BYTES;
    struct unit *unit = &file->units[index];
    uint32_t whole = unit_size(file, index);
    unit->crc32c ^= crc32c_join(crc32c(0, data, size), 0, whole - at % UNIT_BYTES - size);
    if (atomic_fetch_sub(&unit->missing, size) != size)
        return 0;
    /* The disk then works while the network does, and little is left for the final sync. */
    if (!file->stage->exporter->plan.options->no_sync)
        sync_file_range(fd, (off_t)(index * UNIT_BYTES), whole, SYNC_FILE_RANGE_WRITE);
    uint64_t slot = SLOT_FILLED | unit->crc32c;
    return disk_write(file->stage->journal, slot_offset(file, index), &slot, sizeof slot);
}

static int write_bytes(struct staged *file, int fd, uint64_t at, const void *data, size_t size)
{
    if (!file->in_turn)
        return disk_write(fd, at, data, size);
    pthread_mutex_lock(&file->writing);
    int number = disk_write(fd, at, data, size);
    pthread_mutex_unlock(&file->writing);
    return number;
}

int staged_write(void *user, uint64_t at, const void *data, size_t size)
{
    struct staged *file = user;
    int fd =
        file->fd >= 0 ? file->fd : descriptor_open(file->stage->folder, file->name, O_WRONLY | OPEN_FLAGS, 0);
    int number = fd < 0 ? errno : write_bytes(file, fd, at, data, size), none = 0;
    for (size_t done = 0; !number && done < size;) {
        uint32_t part = (uint32_t)MIN(size - done, UNIT_BYTES - (at + done) % UNIT_BYTES);
        number = account(file, fd, at + done, (const char *)data + done, part);
        done += part;
    }
    if (fd != file->fd && close(fd) != 0 && !number)
        number = errno;
    if (number)
        atomic_compare_exchange_strong(&file->stage->failure, &none, number);
    else
        export_advance(file->stage->exporter, size);
    return number;
}

s3ckpt_status staged_finish(struct staged *file, bool sync, s3ckpt_error *error)
{
    for (size_t i = 0; i < file->unit_count; i++)
        if (file->units[i].missing)
            return fail(error, S3CKPT_DAMAGED, "the checkpoint did not fill all of %s", file->output->path);
    if (file->fd < 0 && !sync)
        return S3CKPT_OK;
    int fd =
        file->fd >= 0 ? file->fd : descriptor_open(file->stage->folder, file->name, O_WRONLY | OPEN_FLAGS, 0);
    int number = fd < 0 || (sync && fdatasync(fd) != 0 && errno != EINVAL) ? errno : 0;
    if (fd >= 0 && close(fd) != 0 && !number)
        number = errno;
    file->fd = -1;
    return number ? write_failed(file, number, error) : S3CKPT_OK;
}
