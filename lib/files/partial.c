#include "files/partial.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/disk.h"
#include "codec/crc32c.h"
#include "files/names.h"

#define JOURNAL "journal"
#define OPEN_FLAGS (O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK)
#define DIRECT_MEMORY_BYTES (256 * MIB)
#define UNIT_WRITTEN (UINT64_C(1) << 32)

static uint64_t record_offset(const struct partial_file *file, size_t unit)
{
    return sizeof(uint64_t) * (1 + (size_t)(file->units - file->partial->units) + unit);
}

static uint32_t unit_size(const struct partial_file *file, size_t unit)
{
    return (uint32_t)MIN(UNIT_BYTES, file->output->bytes - unit * UNIT_BYTES);
}

void partial_forget(struct partial_file *file)
{
    for (size_t i = 0; i < file->unit_count; i++)
        file->units[i].missing = unit_size(file, i);
}

static s3ckpt_status lay_out(struct partial_folder *partial)
{
    const struct export_plan *plan = &partial->exporter->plan;
    partial->files = calloc(plan->outputs.count + 1, sizeof *partial->files);
    partial->units = calloc(plan->bytes / UNIT_BYTES + plan->outputs.count + 1, sizeof *partial->units);
    if (!partial->files || !partial->units) {
        free(partial->files);
        partial->files = NULL;
        return fail_memory(partial->exporter->call.error);
    }
    struct unit *units = partial->units;
    for (size_t i = 0; i < plan->outputs.count; i++) {
        struct partial_file *file = &partial->files[i];
        *file = (struct partial_file){.partial = partial,
                                      .output = &plan->outputs.items[i],
                                      .units = units,
                                      .writing = PTHREAD_MUTEX_INITIALIZER,
                                      .fd = -1};
        text_print(file->name, sizeof file->name, "%zu", i);
        file->unit_count = (file->output->bytes + UNIT_BYTES - 1) / UNIT_BYTES;
        units += file->unit_count;
        partial_forget(file);
    }
    return S3CKPT_OK;
}

/* A saved folder may itself hold a partial folder, whose name is then avoided. */
static void choose_name(struct partial_folder *partial)
{
    const struct export_plan *plan = &partial->exporter->plan;
    text_print(partial->name, sizeof partial->name, ".s3ckpt-partial");
    for (size_t i = 0; i < plan->outputs.count; i++) {
        if (name_after(plan->outputs.items[i].path, partial->name)) {
            text_print(partial->name, sizeof partial->name, ".s3ckpt-partial-%016jx",
                       (uintmax_t)plan_fingerprint(plan));
            break;
        }
    }
}

static void remove_files(const struct partial_folder *partial)
{
    int fd = openat(partial->folder, ".", FOLDER_FLAGS);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing) {
        disk_close(&fd);
        return;
    }
    for (const struct dirent *item; (item = readdir(listing));)
        if (!item->d_name[strspn(item->d_name, "0123456789")])
            unlinkat(partial->folder, item->d_name, 0);
    closedir(listing);
}

s3ckpt_status partial_open(struct partial_folder *partial, struct exporter *exporter, int parent)
{
    s3ckpt_error *error = exporter->call.error;
    *partial = (struct partial_folder){.exporter = exporter, .parent = parent, .folder = -1, .journal = -1};
    direct_memory_init(&partial->memory, MIN(exporter->memory_bytes, DIRECT_MEMORY_BYTES));
    TRY(lay_out(partial));
    choose_name(partial);
    /* The folder is private, since it may hold files that belong in private folders. */
    if (mkdirat(parent, partial->name, 0700) == 0 || errno == EEXIST)
        partial->folder = openat(parent, partial->name, O_RDONLY | O_DIRECTORY | OPEN_FLAGS);
    if (partial->folder >= 0)
        partial->journal = descriptor_open(partial->folder, JOURNAL, O_RDWR | O_CREAT | OPEN_FLAGS, 0666);
    if (partial->journal < 0)
        return fail_system(error, errno, "cannot write in %s", exporter->destination);
    /* Some network file systems have no locks, and are used without. */
    if (flock(partial->journal, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return fail(error, S3CKPT_EXISTS,
                    "another restore is writing to %s; wait for it, or use another folder",
                    exporter->destination);
    partial->locked = true;

    uint64_t fingerprint = plan_fingerprint(&exporter->plan), found;
    partial->resumed = disk_read(partial->journal, 0, &found, sizeof found) == 0 && found == fingerprint;
    if (partial->resumed)
        return S3CKPT_OK;
    remove_files(partial);
    int number = ftruncate(partial->journal, 0) != 0
                     ? errno
                     : disk_write(partial->journal, 0, &fingerprint, sizeof fingerprint);
    return number ? fail_system(error, number, "cannot write in %s", exporter->destination) : S3CKPT_OK;
}

void partial_close(struct partial_folder *partial, bool keep)
{
    for (size_t i = 0; partial->files && i < partial->exporter->plan.outputs.count; i++)
        disk_close(&partial->files[i].fd);
    bool remove = partial->locked && !keep;
    if (remove) {
        remove_files(partial);
        unlinkat(partial->folder, JOURNAL, 0);
    }
    disk_close(&partial->journal);
    disk_close(&partial->folder);
    if (remove)
        unlinkat(partial->parent, partial->name, AT_REMOVEDIR);
    direct_memory_free(&partial->memory);
    free(partial->files);
    free(partial->units);
}

static bool unit_matches(const struct partial_file *file, int fd, size_t unit, char *memory)
{
    uint64_t record;
    uint32_t size = unit_size(file, unit);
    return disk_read(file->partial->journal, record_offset(file, unit), &record, sizeof record) == 0 &&
           (record & UNIT_WRITTEN) && disk_read(fd, unit * UNIT_BYTES, memory, size) == 0 &&
           record == (UNIT_WRITTEN | crc32c(0, memory, size));
}

bool partial_recover(struct partial_file *file, int fd)
{
    struct stat seen;
    if (fstat(fd, &seen) != 0 || !S_ISREG(seen.st_mode) || (uint64_t)seen.st_size != file->output->bytes)
        return false;
    char *memory = malloc(MIN(UNIT_BYTES, file->output->bytes + 1));
    size_t matched = 0;
    for (size_t i = 0; memory && i < file->unit_count; i++) {
        if (cancel_check(file->partial->exporter->call.cancel, NULL) != S3CKPT_OK)
            break;
        if (unit_matches(file, fd, i, memory)) {
            file->units[i].missing = 0;
            matched++;
        }
    }
    free(memory);
    return matched == file->unit_count;
}

static s3ckpt_status write_failed(const struct partial_file *file, int number, s3ckpt_error *error)
{
    return fail_system(error, number, "cannot write %s in %s", file->output->path,
                       file->partial->exporter->destination);
}

s3ckpt_status partial_create(struct partial_file *file, bool keep_open)
{
    uint64_t size = file->output->bytes;
    mode_t mode = (file->output->executable ? 0777 : 0666) & ~file->output->denied;
    file->fd = descriptor_open(file->partial->folder, file->name, O_WRONLY | O_CREAT | OPEN_FLAGS, mode);
    int number = file->fd < 0 || ftruncate(file->fd, (off_t)size) != 0 ? errno : 0;
    if (!number && size >= DISK_LARGE_FILE)
        number = disk_reserve(file->fd, size);
    if (number)
        return write_failed(file, number, file->partial->exporter->call.error);
    /* A direct write waits for the disk, which no_sync asks us not to do. */
    file->direct = size >= DISK_LARGE_FILE && !file->partial->exporter->plan.options->no_sync &&
                   !disk_is_memory(file->fd);
    file->in_turn = keep_open && disk_writes_in_turn(file->fd);
    if (!keep_open || descriptor_headroom(file->fd) < DISK_HEADROOM)
        disk_close(&file->fd);
    return S3CKPT_OK;
}

/* Counts written bytes, and journals the unit once it is whole. */
static int account(struct partial_file *file, int fd, uint64_t at, uint32_t size)
{
    size_t index = at / UNIT_BYTES;
    struct unit *unit = &file->units[index];
    if (atomic_fetch_sub(&unit->missing, size) != size)
        return 0;
    /* Start writing back now, so that the disk overlaps the network and the final sync is short. */
    if (!file->partial->exporter->plan.options->no_sync)
        sync_file_range(fd, (off_t)(index * UNIT_BYTES), unit_size(file, index), SYNC_FILE_RANGE_WRITE);
    uint64_t record = UNIT_WRITTEN | unit->crc32c;
    return disk_write(file->partial->journal, record_offset(file, index), &record, sizeof record);
}

/* Writes bytes that lie within one unit, through a descriptor that has these flags. */
static int write_bytes(struct partial_file *file, int flags, uint64_t at, const void *data, size_t size)
{
    bool kept = file->fd >= 0 && !flags, in_turn = kept && file->in_turn;
    int fd = kept ? file->fd
                  : descriptor_open(file->partial->folder, file->name, O_WRONLY | OPEN_FLAGS | flags, 0);
    if (fd < 0)
        return errno;
    if (in_turn)
        pthread_mutex_lock(&file->writing);
    int number = disk_write(fd, at, data, size);
    if (in_turn)
        pthread_mutex_unlock(&file->writing);
    if (!number)
        number = account(file, fd, at, (uint32_t)size);
    if (!kept && close(fd) != 0 && !number)
        number = errno;
    return number;
}

static int write_in_block(struct partial_file *file, uint64_t at, const void *data, size_t size)
{
    struct direct_memory *memory = &file->partial->memory;
    struct unit *unit = &file->units[at / UNIT_BYTES];
    /* A unit's checksum is the XOR of its pieces' checksums, each shifted to its place. */
    unit->crc32c ^=
        crc32c_join(crc32c(0, data, size), 0, unit_size(file, at / UNIT_BYTES) - at % UNIT_BYTES - size);
    struct direct_block *block = &unit->blocks[at % UNIT_BYTES / DIRECT_BLOCK_BYTES];
    uint64_t begin = at - at % DIRECT_BLOCK_BYTES;
    char *whole;
    if (!file->direct || file->output->bytes - begin < DIRECT_BLOCK_BYTES ||
        !direct_gather(memory, block, at - begin, data, size, &whole))
        return write_bytes(file, 0, at, data, size);
    if (!whole)
        return 0;
    int number = write_bytes(file, O_DIRECT, begin, whole, DIRECT_BLOCK_BYTES);
    /* The file system has no direct writes, or no further descriptor is to be had. */
    if (number == EINVAL || number == EMFILE)
        number = write_bytes(file, 0, begin, whole, DIRECT_BLOCK_BYTES);
    direct_release(memory, whole);
    return number;
}

int partial_write(void *user, uint64_t at, const void *data, size_t size)
{
    struct partial_file *file = user;
    int number = 0, none = 0;
    for (size_t done = 0, now; !number && done < size; done += now) {
        now = MIN(size - done, DIRECT_BLOCK_BYTES - (at + done) % DIRECT_BLOCK_BYTES);
        number = write_in_block(file, at + done, (const char *)data + done, now);
    }
    if (number)
        atomic_compare_exchange_strong(&file->partial->failure, &none, number);
    else
        export_advance(file->partial->exporter, size);
    return number;
}

s3ckpt_status partial_finish(struct partial_file *file, bool sync, s3ckpt_error *error)
{
    for (size_t i = 0; i < file->unit_count; i++)
        if (file->units[i].missing)
            return fail(error, S3CKPT_DAMAGED, "the checkpoint did not fill all of %s", file->output->path);
    if (file->fd < 0 && !sync)
        return S3CKPT_OK;
    int fd = file->fd >= 0 ? file->fd
                           : descriptor_open(file->partial->folder, file->name, O_WRONLY | OPEN_FLAGS, 0);
    int number = fd < 0 || (sync && fdatasync(fd) != 0 && errno != EINVAL) ? errno : 0;
    if (fd >= 0 && close(fd) != 0 && !number)
        number = errno;
    file->fd = -1;
    return number ? write_failed(file, number, error) : S3CKPT_OK;
}
