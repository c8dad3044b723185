/*
 * The library makes these driver calls. Each has its exported name, since a name without its _v2 is an older
 * ABI, and each returns a CUresult. A test compares the list with cuda.h.
 */
#ifndef DEVICE_CUDA_CALLS_H
#define DEVICE_CUDA_CALLS_H

#define CUDA_CALLS(X)                                                                                        \
    X(cuInit, unsigned)                                                                                      \
    X(cuDriverGetVersion, int *)                                                                             \
    X(cuGetErrorName, CUresult, const char **)                                                               \
    X(cuGetErrorString, CUresult, const char **)                                                             \
    X(cuDeviceGetCount, int *)                                                                               \
    X(cuDeviceGet, CUdevice *, int)                                                                          \
    X(cuDeviceGetName, char *, int, CUdevice)                                                                \
    X(cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice)                                             \
    X(cuDeviceGetPCIBusId, char *, int, CUdevice)                                                            \
    X(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                                       \
    X(cuDevicePrimaryCtxRelease_v2, CUdevice)                                                                \
    X(cuCtxGetCurrent, CUcontext *)                                                                          \
    X(cuCtxGetDevice, CUdevice *)                                                                            \
    X(cuCtxSynchronize, void)                                                                                \
    X(cuCtxPushCurrent_v2, CUcontext)                                                                        \
    X(cuCtxPopCurrent_v2, CUcontext *)                                                                       \
    X(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *)                                              \
    X(cuPointerGetAttributes, unsigned, CUpointer_attribute *, void **, CUdeviceptr)                         \
    X(cuMemAlloc_v2, CUdeviceptr *, size_t)                                                                  \
    X(cuMemFree_v2, CUdeviceptr)                                                                             \
    X(cuMemHostRegister_v2, void *, size_t, unsigned)                                                        \
    X(cuMemHostUnregister, void *)                                                                           \
    X(cuStreamCreate, CUstream *, unsigned)                                                                  \
    X(cuStreamDestroy_v2, CUstream)                                                                          \
    X(cuStreamGetCtx, CUstream, CUcontext *)                                                                 \
    X(cuStreamIsCapturing, CUstream, CUstreamCaptureStatus *)                                                \
    X(cuStreamQuery, CUstream)                                                                               \
    X(cuStreamWaitEvent, CUstream, CUevent, unsigned)                                                        \
    X(cuEventCreate, CUevent *, unsigned)                                                                    \
    X(cuEventDestroy_v2, CUevent)                                                                            \
    X(cuEventRecord, CUevent, CUstream)                                                                      \
    X(cuEventQuery, CUevent)                                                                                 \
    X(cuMemcpyDtoHAsync_v2, void *, CUdeviceptr, size_t, CUstream)                                           \
    X(cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *, size_t, CUstream)                                     \
    X(cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, size_t, CUstream)                                      \
    X(cuMemcpy2DAsync_v2, const CUDA_MEMCPY2D *, CUstream)                                                   \
    X(cuMemcpy3DAsync_v2, const CUDA_MEMCPY3D *, CUstream)

/* A driver for CUDA 12.4 or earlier lacks these, which are then NULL. */
#define NEWER_CUDA_CALLS(X) X(cuCtxRecordEvent, CUcontext, CUevent)

#endif
