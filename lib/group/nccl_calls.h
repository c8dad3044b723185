/* The library makes these NCCL calls, each listed after its result type. A test checks them with nccl.h. */
#ifndef GROUP_NCCL_CALLS_H
#define GROUP_NCCL_CALLS_H

#define NCCL_CALLS(X)                                                                                        \
    X(const char *, ncclGetErrorString, ncclResult_t)                                                        \
    X(ncclResult_t, ncclCommCount, ncclComm_t, int *)                                                        \
    X(ncclResult_t, ncclCommUserRank, ncclComm_t, int *)                                                     \
    X(ncclResult_t, ncclCommCuDevice, ncclComm_t, int *)                                                     \
    X(ncclResult_t, ncclCommGetAsyncError, ncclComm_t, ncclResult_t *)                                       \
    X(ncclResult_t, ncclBroadcast, const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream)  \
    X(ncclResult_t, ncclAllGather, const void *, void *, size_t, ncclDataType_t, ncclComm_t, CUstream)

#endif
