#include "files/direct.h"

#include <string.h>
#include <sys/mman.h>

#include "base/scope.h"
#include "device/transfer.h"

void direct_memory_init(struct direct_memory *memory, uint64_t bytes)
{
    *memory = (struct direct_memory){.lock = PTHREAD_MUTEX_INITIALIZER};
    size_t count = bytes / DIRECT_BLOCK_BYTES, size = count * DIRECT_BLOCK_BYTES;
    void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return;
    /* Huge pages are quicker for the kernel to hand to the disk. Pages under I/O must not be forked. */
    madvise(mapped, size, MADV_HUGEPAGE);
    madvise(mapped, size, MADV_DONTFORK);
    memory->mapped = mapped;
    memory->count = count;
}

void direct_memory_free(struct direct_memory *memory)
{
    if (memory->mapped)
        munmap(memory->mapped, memory->count * DIRECT_BLOCK_BYTES);
}

/* The buffer that was returned last goes first, so that few pages are ever touched. */
static char *lend(struct direct_memory *memory)
{
    char *buffer = memory->returned;
    if (buffer)
        memcpy((void *)&memory->returned, buffer, sizeof memory->returned);
    else if (memory->touched < memory->count)
        buffer = memory->mapped + memory->touched++ * DIRECT_BLOCK_BYTES;
    return buffer;
}

bool direct_gather(struct direct_memory *memory, struct direct_block *block, size_t offset, const void *data,
                   size_t size, char **whole)
{
    pthread_mutex_lock(&memory->lock);
    if (!block->memory && !block->cached)
        block->cached = !(block->memory = lend(memory));
    char *buffer = block->memory;
    pthread_mutex_unlock(&memory->lock);
    if (!buffer)
        return false;

    transfer_on_host_uncached(
        &(struct transfer){.to = (uintptr_t)buffer + offset, .from = (uintptr_t)data, .run = size});
    pthread_mutex_lock(&memory->lock);
    block->filled += (uint32_t)size;
    *whole = block->filled == DIRECT_BLOCK_BYTES ? buffer : NULL;
    pthread_mutex_unlock(&memory->lock);
    return true;
}

void direct_release(struct direct_memory *memory, char *whole)
{
    LOCKED(&memory->lock);
    memcpy(whole, (void *)&memory->returned, sizeof memory->returned);
    memory->returned = whole;
}
