#include "versions.h"

#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "output.h"

static int remove_one(const char *path, const struct stat *seen, int kind, struct FTW *place)
{
    (void)seen, (void)kind, (void)place;
    remove(path);
    return 0;
}

static void remove_tree(const char *path)
{
    nftw(path, remove_one, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

/* Only the names of versions start with a digit. */
static void remove_versions_but(const struct versions *versions, const char *one, const char *other)
{
    DIR *listing = opendir(versions->folder);
    for (const struct dirent *item; listing && (item = readdir(listing));) {
        char *path = text_format("%s/%s", versions->folder, item->d_name);
        if (strspn(item->d_name, "0123456789") && strcmp(path, one) != 0 &&
            (!other || strcmp(path, other) != 0))
            remove_tree(path);
        free(path);
    }
    if (listing)
        closedir(listing);
}

static void make_folders(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0777);
    }
    mkdir(path, 0777);
}

static s3ckpt_status cannot(struct session *session, const char *verb, const char *path)
{
    return session_fail(session, S3CKPT_IO_ERROR, "cannot %s %s: %s", verb, path, strerror(errno));
}

static s3ckpt_status find_paths(struct versions *versions, const char *path, struct session *session)
{
    char *copy = need(strdup(path)), *above = dirname(copy);
    make_folders(above);
    char *parent = realpath(above, NULL);
    s3ckpt_status status = parent ? S3CKPT_OK : cannot(session, "use", above);
    free(copy);
    const char *name = basename(copy = need(strdup(path)));
    if (parent && (!name[strspn(name, ".")] || *name == '/'))
        status = session_fail(session, S3CKPT_INVALID,
                              "DIR becomes a link, so it needs a name of its own, as in ./model");
    if (status == S3CKPT_OK) {
        const char *start = strcmp(parent, "/") == 0 ? "" : parent;
        versions->link = text_format("%s/%s", start, name);
        versions->folder = text_format("%s/.%s.s3ckpt", start, name);
    }
    free(copy);
    free(parent);
    return status;
}

/* The link is relative, so that it holds wherever the folder above it is mounted. */
static const char *as_linked(const struct versions *versions, const char *path)
{
    return path + (strrchr(versions->link, '/') + 1 - versions->link);
}

static s3ckpt_status take_link(struct versions *versions, struct session *session)
{
    char target[PATH_MAX] = "";
    const char *own = as_linked(versions, versions->folder);
    if (readlink(versions->link, target, sizeof target - 1) > 0 && strncmp(target, own, strlen(own)) == 0 &&
        target[strlen(own)] == '/')
        versions->current = text_format("%s%s", versions->folder, target + strlen(own));
    else if (rmdir(versions->link) != 0 && errno != ENOENT)
        return session_fail(session, S3CKPT_EXISTS,
                            "%s is in the way of the link that will have its name (%s); name a new path, "
                            "such as one inside it",
                            versions->link, strerror(errno));
    return S3CKPT_OK;
}

s3ckpt_status versions_open(struct versions *versions, const char *path, struct session *session)
{
    s3ckpt_status status = find_paths(versions, path, session);
    if (status != S3CKPT_OK || (status = take_link(versions, session)) != S3CKPT_OK)
        return status;
    char *lock = text_format("%s/lock", versions->folder);
    /* Some network file systems have no locks, and are used without. */
    if ((mkdir(versions->folder, 0777) != 0 && errno != EEXIST) || !(versions->lock = fopen(lock, "ae")))
        status = cannot(session, "write in", versions->folder);
    else if (flock(fileno(versions->lock), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        status = session_fail(session, S3CKPT_EXISTS, "another follower is keeping %s up to date", path);
    free(lock);
    return status;
}

static void discard_draft(struct versions *versions)
{
    if (versions->draft)
        remove_tree(versions->draft);
    free(versions->draft);
    versions->draft = NULL;
}

const char *versions_draft(struct versions *versions, int64_t step)
{
    discard_draft(versions);
    for (unsigned again = 0; !versions->draft || access(versions->draft, F_OK) == 0; again++) {
        free(versions->draft);
        versions->draft =
            text_format(again ? "%s/%jd.%u" : "%s/%jd", versions->folder, (intmax_t)step, again);
    }
    return versions->draft;
}

s3ckpt_status versions_switch(struct versions *versions, struct session *session)
{
    char *next = text_format("%s/next", versions->folder);
    unlink(next);
    s3ckpt_status status =
        symlink(as_linked(versions, versions->draft), next) != 0 || rename(next, versions->link) != 0
            ? cannot(session, "make the link", versions->link)
            : S3CKPT_OK;
    free(next);
    if (status != S3CKPT_OK)
        return status;
    remove_versions_but(versions, versions->draft, versions->current);
    free(versions->current);
    versions->current = versions->draft;
    versions->draft = NULL;
    versions->switched = true;
    return S3CKPT_OK;
}

void versions_close(struct versions *versions)
{
    discard_draft(versions);
    if (versions->lock)
        fclose(versions->lock);
    free(versions->link);
    free(versions->folder);
    free(versions->current);
}
