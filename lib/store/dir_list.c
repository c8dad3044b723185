/* This file lists a directory's objects and drafts, while other processes add and delete them. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "store/dir.h"

struct dir_listing {
    struct dir_store *dir;
    bool shallow, drafts;
    store_visitor *visit;
    void *user;
    const struct call *call;
    struct buffer key; /* This is the key of the folder or entry that the walk is at. */
};

/* A trail holds the folders that the walk is inside, so that a link back to one is not followed. */
struct trail {
    const struct trail *above;
    struct stat folder;
};

static s3ckpt_status list_folder(struct dir_listing *listing, int folder, const char *start,
                                 const struct trail *above);

static s3ckpt_status unless_absent(struct dir_listing *listing, int number)
{
    if (dir_missing(listing->dir, number))
        return S3CKPT_OK;
    return dir_fail(listing->dir, "list", buffer_text(&listing->key), number, listing->call->error);
}

/* Returns the name that a draft will take, or NULL for any other file. */
static const char *draft_target(const char *name, char id[DRAFT_ID_DIGITS + 1])
{
    if (strncmp(name, DRAFT_PREFIX, strlen(DRAFT_PREFIX)))
        return NULL;
    name += strlen(DRAFT_PREFIX);
    if (strspn(name, "0123456789abcdef") != DRAFT_ID_DIGITS || name[DRAFT_ID_DIGITS] != '-')
        return NULL;
    text_print(id, DRAFT_ID_DIGITS + 1, "%s", name);
    return name + DRAFT_ID_DIGITS + 1;
}

static s3ckpt_status list_entry(struct dir_listing *listing, int folder, const struct dirent *entry,
                                const char *start, const struct trail *trail)
{
    char id[DRAFT_ID_DIGITS + 1];
    const char *target = draft_target(entry->d_name, id), *name = target ? target : entry->d_name;
    if (!strcmp(name, ".") || !strcmp(name, "..") || strncmp(name, start, strlen(start)))
        return S3CKPT_OK;
    if (entry->d_type == DT_REG && !target == listing->drafts)
        return S3CKPT_OK;

    struct stat file = {.st_mode = S_IFDIR};
    buffer_print(&listing->key, "%s", name);
    if (entry->d_type != DT_DIR &&
        fstatat(folder, entry->d_name, &file, listing->drafts ? AT_SYMLINK_NOFOLLOW : 0))
        return errno == ELOOP || errno == ENOTDIR ? S3CKPT_OK : unless_absent(listing, errno);
    bool is_folder = S_ISDIR(file.st_mode);
    if (is_folder)
        buffer_print(&listing->key, "/");
    if (listing->key.failed)
        return fail_memory(listing->call->error);

    if (is_folder && !listing->shallow) {
        int below = openat(folder, entry->d_name, FOLDER_FLAGS);
        if (below >= 0)
            return list_folder(listing, below, "", trail);
        /* The top of a volume has a lost+found, which only its administrator may read. */
        return errno == EACCES && !strcmp(name, "lost+found") ? S3CKPT_OK : unless_absent(listing, errno);
    }
    struct store_item item = {.key = listing->key.data, .folder = is_folder};
    if (!is_folder) {
        if (!S_ISREG(file.st_mode) || !target == listing->drafts)
            return S3CKPT_OK;
        item.size = (uint64_t)file.st_size;
        item.modified_ms = dir_modified_ms(&file);
        item.upload_id = target ? id : NULL;
    }
    return listing->visit(listing->user, &item, listing->call->error);
}

static bool on_trail(const struct trail *trail, const struct stat *folder)
{
    for (; trail; trail = trail->above)
        if (trail->folder.st_dev == folder->st_dev && trail->folder.st_ino == folder->st_ino)
            return true;
    return false;
}

/* Lists the entries whose names begin with `start`, and closes the folder. */
static s3ckpt_status list_folder(struct dir_listing *listing, int folder, const char *start,
                                 const struct trail *above)
{
    struct trail trail = {.above = above};
    size_t length = listing->key.size;
    DIR *entries = length >= PATH_MAX || fstat(folder, &trail.folder) ? NULL : fdopendir(folder);
    if (!entries) {
        int number = length >= PATH_MAX ? ENAMETOOLONG : errno;
        close(folder);
        return unless_absent(listing, number);
    }
    s3ckpt_status status = S3CKPT_OK;
    bool more = !on_trail(above, &trail.folder);
    bool empty = more;
    while (more && status == S3CKPT_OK) {
        buffer_truncate(&listing->key, length);
        errno = 0;
        const struct dirent *entry = readdir(entries);
        if (!(more = entry != NULL))
            status = errno ? unless_absent(listing, errno) : S3CKPT_OK;
        else if ((status = cancel_check(listing->call->cancel, listing->call->error)) == S3CKPT_OK)
            status = list_entry(listing, folder, entry, start, &trail);
        empty &= !entry || !strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..");
    }
    closedir(entries);
    if (status || !listing->drafts || !empty || !length || *start)
        return status;
    if (listing->key.failed)
        return fail_memory(listing->call->error);
    struct store_item item = {.key = listing->key.data,
                              .folder = true,
                              .modified_ms = dir_modified_ms(&trail.folder),
                              .upload_id = ""};
    return listing->visit(listing->user, &item, listing->call->error);
}

static s3ckpt_status list(struct dir_listing *listing, const char *prefix)
{
    const char *start = basename(prefix);
    size_t length = (size_t)(start - prefix);
    s3ckpt_error *error = listing->call->error;
    TRY(cancel_check(listing->call->cancel, error));
    if (length)
        TRY(dir_key_check(listing->dir, prefix, length - 1, error));
    int folder, number = dir_open_folder(listing->dir, prefix, WALK_FOLLOW, &folder);
    buffer_append(&listing->key, prefix, length);
    s3ckpt_status status =
        number ? unless_absent(listing, number) : list_folder(listing, folder, start, NULL);
    buffer_free(&listing->key);
    return status;
}

s3ckpt_status dir_list(struct store *store, const char *prefix, bool shallow, store_visitor *visit,
                       void *user, const struct call *call)
{
    struct dir_listing listing = {
        .dir = dir_of(store), .shallow = shallow, .visit = visit, .user = user, .call = call};
    return list(&listing, prefix);
}

s3ckpt_status dir_list_uploads(struct store *store, const char *prefix, store_visitor *visit, void *user,
                               const struct call *call)
{
    struct dir_listing listing = {
        .dir = dir_of(store), .drafts = true, .visit = visit, .user = user, .call = call};
    return list(&listing, prefix);
}
