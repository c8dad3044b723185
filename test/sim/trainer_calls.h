/* Calls that only a trainer makes, in the form of the library's lists. A test compares them with the real
 * headers. */
#ifndef SIM_TRAINER_CALLS_H
#define SIM_TRAINER_CALLS_H

#define TRAINER_CUDA_CALLS(X)                                                                                \
    X(cuCtxSetCurrent, CUcontext)                                                                            \
    X(cuMemAllocManaged, CUdeviceptr *, size_t, unsigned)                                                    \
    X(cuMemcpyHtoD_v2, CUdeviceptr, const void *, size_t)                                                    \
    X(cuMemcpyDtoH_v2, void *, CUdeviceptr, size_t)                                                          \
    X(cuStreamSynchronize, CUstream)                                                                         \
    X(cuStreamBeginCapture_v2, CUstream, CUstreamCaptureMode)                                                \
    X(cuStreamEndCapture, CUstream, CUgraph *)                                                               \
    X(cuGraphInstantiateWithFlags, CUgraphExec *, CUgraph, unsigned long long)                               \
    X(cuGraphLaunch, CUgraphExec, CUstream)                                                                  \
    X(cuModuleLoadData, CUmodule *, const void *)                                                            \
    X(cuModuleGetFunction, CUfunction *, CUmodule, const char *)                                             \
    X(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
      CUstream, void **, void **)

#define TRAINER_NCCL_CALLS(X)                                                                                \
    X(ncclResult_t, ncclGetUniqueId, ncclUniqueId *)                                                         \
    X(ncclResult_t, ncclCommInitRank, ncclComm_t *, int, ncclUniqueId, int)                                  \
    X(ncclResult_t, ncclCommDestroy, ncclComm_t)                                                             \
    X(ncclResult_t, ncclAllReduce, const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t,    \
      CUstream)

#endif
