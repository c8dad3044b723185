/* Types and constants of CUDA and NCCL that only a trainer uses. A test compares them with the real headers.
 */
#ifndef SIM_TRAINER_TYPES_H
#define SIM_TRAINER_TYPES_H

#include "group/nccl_types.h"

typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphExec_st *CUgraphExec;

enum { CU_MEM_ATTACH_GLOBAL = 1, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900 };

typedef struct {
    char internal[128];
} ncclUniqueId;

typedef enum { ncclSum = 0 } ncclRedOp_t;

#endif
