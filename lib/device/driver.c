#include "device/driver.h"

#include <dlfcn.h>
#include <link.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/fork.h"

#define LIBRARY "libcuda.so.1"

/* The driver's table is published without a lock, because a fork could leave a lock held. */
static _Atomic(const struct driver *) found;
static atomic_ullong loads_when_absent;

static s3ckpt_status resolve(void *library, const struct driver **driver, s3ckpt_error *error)
{
    struct driver *table = malloc(sizeof *table);
    if (!table)
        return fail_memory(error);
    const char *missing = NULL;
#define X(name, ...) missing = (table->name = dlsym(library, #name)) ? missing : #name;
    CUDA_CALLS(X)
#undef X
#define X(name, ...) table->name = dlsym(library, #name);
    NEWER_CUDA_CALLS(X)
#undef X
    if (missing) {
        free(table);
        return fail(error, S3CKPT_DEVICE, LIBRARY " lacks %s. Install a driver for CUDA 11 or later.",
                    missing);
    }
    *driver = NULL;
    if (atomic_compare_exchange_strong(&found, driver, table))
        *driver = table;
    else
        free(table);
    return S3CKPT_OK;
}

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads)
{
    (void)size;
    *(unsigned long long *)loads = info->dlpi_adds;
    return 1;
}

s3ckpt_status driver_find(const struct driver **driver, s3ckpt_error *error)
{
    *driver = atomic_load(&found);
    if (*driver)
        return S3CKPT_OK;
    /* Even with RTLD_NOLOAD, dlopen searches the disk, so ask again only after a library was loaded. */
    unsigned long long loads = 0;
    fork_block();
    dl_iterate_phdr(count_loads, &loads);
    fork_unblock();
    if (loads == atomic_load(&loads_when_absent))
        return S3CKPT_OK;
    void *library = dlopen(LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    if (library)
        return resolve(library, driver, error);
    atomic_store(&loads_when_absent, loads);
    return S3CKPT_OK;
}

s3ckpt_status driver_load(const struct driver **driver, s3ckpt_error *error)
{
    *driver = atomic_load(&found);
    if (!*driver) {
        void *library = dlopen(LIBRARY, RTLD_LAZY);
        if (!library)
            return fail(error, S3CKPT_NOT_FOUND, "no CUDA driver: " LIBRARY " cannot be loaded");
        TRY(resolve(library, driver, error));
    }
    CUresult result = (*driver)->cuInit(0);
    if (result == CUDA_ERROR_STUB_LIBRARY)
        return fail(error, S3CKPT_NOT_FOUND, "no CUDA driver: " LIBRARY " is the toolkit's stub");
    if (result == CUDA_ERROR_NO_DEVICE)
        return fail(error, S3CKPT_NOT_FOUND, "the CUDA driver finds no GPU");
    return driver_check(*driver, result, "cuInit", -1, error);
}

bool driver_is_unused(CUresult result)
{
    return result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_STUB_LIBRARY ||
           result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_SYSTEM_DRIVER_MISMATCH ||
           result == CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE;
}

bool driver_is_dead(CUresult result)
{
    return result == CUDA_ERROR_DEINITIALIZED || result == CUDA_ERROR_ECC_UNCORRECTABLE ||
           result == CUDA_ERROR_NVLINK_UNCORRECTABLE || result == CUDA_ERROR_ILLEGAL_ADDRESS ||
           result == CUDA_ERROR_LAUNCH_TIMEOUT || result == CUDA_ERROR_CONTEXT_IS_DESTROYED ||
           result == CUDA_ERROR_ASSERT || result == CUDA_ERROR_CONTAINED ||
           result == CUDA_ERROR_TENSOR_MEMORY_LEAK || result == CUDA_ERROR_MPS_CLIENT_TERMINATED ||
           result == CUDA_ERROR_EXTERNAL_DEVICE ||
           (result >= CUDA_ERROR_HARDWARE_STACK_ERROR && result <= CUDA_ERROR_LAUNCH_FAILED);
}

void driver_explain(const struct driver *driver, CUresult result, const char *call, int device,
                    s3ckpt_error *error)
{
    if (!error)
        return;
    const char *name = NULL, *text = NULL;
    driver->cuGetErrorName(result, &name);
    driver->cuGetErrorString(result, &text);
    error_set(error, S3CKPT_DEVICE, "%s failed", call);
    if (device >= 0)
        error_append(error, " on GPU %d", device);
    error_append(error, ": %s (%d, %s).", text ? text : "unknown error", (int)result,
                 name ? name : "unnamed");
    if (driver_is_dead(result))
        error_append(error, " The GPU's context is lost, perhaps to an earlier kernel: restart the process.");
    text_print(error->operation, sizeof error->operation, "%s", call);
}
