/* The CUDA driver is found at run time. Once found, it stays loaded. */
#ifndef DEVICE_DRIVER_H
#define DEVICE_DRIVER_H

#include "base/error.h"
#include "device/cuda_calls.h"
#include "device/cuda_types.h"

struct driver {
#define X(name, ...) CUresult (*name)(__VA_ARGS__);
    CUDA_CALLS(X)
    NEWER_CUDA_CALLS(X)
#undef X
};

/* Gives the driver if the process has loaded it, or else NULL. It loads and initialises nothing. */
s3ckpt_status driver_find(const struct driver **driver, s3ckpt_error *error);
/* Loads and initialises the driver. Fails with S3CKPT_NOT_FOUND if there is no driver or no GPU. */
s3ckpt_status driver_load(const struct driver **driver, s3ckpt_error *error);

/* True if the result means that this process has no GPU in use, and so no GPU memory. */
bool driver_is_unused(CUresult result);
/* True if the result means that the context is dead and runs nothing any more. */
bool driver_is_dead(CUresult result);

/* Fills in the error for a failed call. `device` may be negative. */
void driver_explain(const struct driver *driver, CUresult result, const char *call, int device,
                    s3ckpt_error *error);

static inline s3ckpt_status driver_check(const struct driver *driver, CUresult result, const char *call,
                                         int device, s3ckpt_error *error)
{
    if (result == CUDA_SUCCESS)
        return S3CKPT_OK;
    driver_explain(driver, result, call, device, error);
    return S3CKPT_DEVICE;
}

#endif
