/* The library uses these types and constants of NCCL. A test compares them with nccl.h. */
#ifndef GROUP_NCCL_TYPES_H
#define GROUP_NCCL_TYPES_H

#include "device/cuda_types.h"

typedef struct ncclComm *ncclComm_t;

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclSystemError = 2,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5,
    ncclRemoteError = 6,
    ncclInProgress = 7
} ncclResult_t;

typedef enum { ncclUint8 = 1, ncclFloat32 = 7 } ncclDataType_t;

#endif
