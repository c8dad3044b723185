#include "base/descriptor.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/size.h"

void descriptors_reserve_standard(void)
{
    for (int fd = 0; fd <= STDERR_FILENO; fd++) {
        int placeholder = fcntl(fd, F_GETFD) < 0 ? open("/", O_PATH | O_CLOEXEC) : -1;
        if (placeholder > STDERR_FILENO) /* Another thread took the number first. */
            close(placeholder);
    }
}

/* Moves a descriptor above 2, since another thread may have closed a standard one after we checked. */
static int above_standard(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), number = errno;
    close(fd);
    errno = number;
    return moved;
}

int descriptor_open(int folder, const char *path, int flags, mode_t mode)
{
    descriptors_reserve_standard();
    return above_standard(openat(folder, path, flags | O_CLOEXEC, mode));
}

int descriptor_socket(int family, int type, int protocol)
{
    descriptors_reserve_standard();
    return above_standard(socket(family, type | SOCK_CLOEXEC, protocol));
}

static size_t limit(void)
{
    struct rlimit files;
    return getrlimit(RLIMIT_NOFILE, &files) == 0 ? files.rlim_cur : SIZE_MAX;
}

size_t descriptors_available(void)
{
    size_t used = 0, most = limit();
    DIR *listing = opendir("/proc/self/fd");
    while (listing && readdir(listing))
        used++;
    if (listing)
        closedir(listing);
    return most - MIN(used, most);
}

size_t descriptor_headroom(int fd)
{
    size_t most = limit();
    return most - MIN((size_t)MAX(fd, 0), most);
}
