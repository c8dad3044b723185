/* Declares what the simulated libraries export, from the same lists that their users load. */
#ifndef SIM_EXPORTS_H
#define SIM_EXPORTS_H

#include "test/sim/sim.h"

#pragma GCC visibility push(default)
#define X(name, ...) CUresult name(__VA_ARGS__);
CUDA_CALLS(X)
NEWER_CUDA_CALLS(X)
TRAINER_CUDA_CALLS(X)
#undef X
#define X(result, name, ...) result name(__VA_ARGS__);
NCCL_CALLS(X)
TRAINER_NCCL_CALLS(X)
SIM_CALLS(X)
SIM_NCCL_CALLS(X)
#undef X
#pragma GCC visibility pop

#endif
