/* The simulated driver: copies to, from and within a device, and what they cost. */
#include <stdlib.h>
#include <string.h>

#include "device/transfer.h"
#include "test/sim/internal.h"

struct side {
    char *at;
    bool on_host;
    size_t pitch, height;
};

struct copy {
    struct work work;
    struct side to, from;
    size_t width, height, depth;
    char staged[]; /* the source of a copy from pageable memory */
};

static size_t span(const struct copy *copy, struct side side)
{
    return ((copy->depth - 1) * side.height + copy->height - 1) * side.pitch + copy->width;
}

static void move(const struct copy *copy, struct side to, struct side from)
{
    for (size_t z = 0; z < copy->depth; z++)
        for (size_t y = 0; y < copy->height; y++)
            memcpy(to.at + (z * to.height + y) * to.pitch, from.at + (z * from.height + y) * from.pitch,
                   copy->width);
}

static bool run(struct work *work)
{
    const struct copy *copy = (const struct copy *)work;
    move(copy, copy->to, copy->from);
    return true;
}

static void charge(struct copy *copy, bool pageable, bool aligned)
{
    size_t rows = copy->height * copy->depth, bytes = copy->width * rows;
    bool within = !copy->to.on_host && !copy->from.on_host;
    double rate = within     ? SIM_DEVICE_BYTES_PER_SECOND
                  : pageable ? SIM_PAGEABLE_BYTES_PER_SECOND
                             : SIM_PINNED_BYTES_PER_SECOND;
    copy->work.seconds = SIM_SECONDS_PER_COPY + (double)rows * SIM_SECONDS_PER_ROW + (double)bytes / rate;
    if (call_is_trainers())
        return;
    struct sim_counts *counts = &sim.counts;
    copy->work.bytes = within ? 0 : bytes;
    *(within             ? &counts->bytes_within_device
      : copy->to.on_host ? &counts->bytes_to_host
                         : &counts->bytes_to_device) += bytes;
    counts->copies++;
    counts->rows += rows;
    counts->pageable_copies += pageable;
    counts->misaligned_bytes += aligned ? 0 : bytes;
}

/* Points a device's side at its bytes, or notes a host's side that is pageable. False after a violation. */
static bool resolve(const struct copy *copy, struct side *side, bool *pageable)
{
    if (!side->on_host)
        return (side->at = sim_device_bytes(side->at, span(copy, *side))) != NULL;
    bool pinned;
    CUresult result = memory_pinned(side->at, span(copy, *side), &pinned);
    *pageable = !pinned;
    return result == CUDA_SUCCESS;
}

/* With pageable memory, a copy to the host blocks until it is done, and one to the device takes its source
 * now. */
static CUresult submit(struct copy *asked, CUstream handle, bool blocking)
{
    if (asked->width == 0 || asked->height == 0 || asked->depth == 0)
        return CUDA_SUCCESS;
    bool pageable = false, aligned = ((uintptr_t)asked->to.at | (uintptr_t)asked->from.at) % 256 == 0;
    asked->work = (struct work){.step = run, .touches = {asked->to.at, asked->from.at}};
    CUstream stream = stream_resolve(handle);
    if (!stream || !resolve(asked, &asked->to, &pageable) || !resolve(asked, &asked->from, &pageable))
        return CUDA_ERROR_INVALID_VALUE;

    bool staging = pageable && asked->from.on_host && !blocking;
    struct copy *copy = allocate(sizeof *copy + (staging ? asked->width * asked->height * asked->depth : 0));
    *copy = *asked;
    if (staging) {
        copy->from = (struct side){copy->staged, true, copy->width, copy->height};
        move(copy, copy->from, asked->from);
    }
    charge(copy, pageable, aligned);
    CUresult result = stream_add(stream, &copy->work);
    if (blocking || (result == CUDA_SUCCESS && pageable && !staging))
        stream_finish(stream);
    return result == CUDA_SUCCESS && sim.dead && !call_is_trainers() ? sim.sticky_result : result;
}

static struct side host(const void *at)
{
    return (struct side){.at = (char *)at, .on_host = true};
}

static struct side device(CUdeviceptr at)
{
    return (struct side){.at = host_pointer(at)};
}

static CUresult submit_run(struct side to, struct side from, size_t size, CUstream stream, bool blocking)
{
    struct copy copy = {.to = to, .from = from, .width = size, .height = 1, .depth = 1};
    ENTRY(IN_CONTEXT, submit(&copy, stream, blocking));
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
    return submit_run(host(to), device(from), size, stream, false);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
    return submit_run(device(to), host(from), size, stream, false);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    return submit_run(device(to), device(from), size, stream, false);
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size)
{
    return submit_run(host(to), device(from), size, NULL, true);
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size)
{
    return submit_run(device(to), host(from), size, NULL, true);
}

static CUresult submit_box(const CUDA_MEMCPY3D *box, CUstream stream)
{
    bool to_host = box->dstMemoryType == CU_MEMORYTYPE_HOST,
         from_host = box->srcMemoryType == CU_MEMORYTYPE_HOST;
    if ((to_host && from_host) || (!to_host && box->dstMemoryType != CU_MEMORYTYPE_DEVICE) ||
        (!from_host && box->srcMemoryType != CU_MEMORYTYPE_DEVICE) ||
        (box->srcXInBytes | box->srcY | box->srcZ | box->srcLOD | box->dstXInBytes | box->dstY | box->dstZ |
         box->dstLOD) ||
        box->reserved0 || box->reserved1)
        return violate(CUDA_ERROR_INVALID_VALUE, "this form of copy is not simulated");
    if (box->srcPitch < box->WidthInBytes || box->dstPitch < box->WidthInBytes ||
        box->srcPitch > SIM_MAX_PITCH || box->dstPitch > SIM_MAX_PITCH || box->srcHeight < box->Height ||
        box->dstHeight < box->Height)
        return violate(CUDA_ERROR_INVALID_VALUE, "a copy's pitch or height is out of range");
    struct copy copy = {
        .to = {to_host ? box->dstHost : host_pointer(box->dstDevice), to_host, box->dstPitch, box->dstHeight},
        .from = {from_host ? (char *)box->srcHost : host_pointer(box->srcDevice), from_host, box->srcPitch,
                 box->srcHeight},
        .width = box->WidthInBytes,
        .height = box->Height,
        .depth = box->Depth};
    return submit(&copy, stream, false);
}

CUresult cuMemcpy3DAsync_v2(const CUDA_MEMCPY3D *box, CUstream stream)
{
    ENTRY(IN_CONTEXT, submit_box(box, stream));
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *plane, CUstream stream)
{
#define SAME(member) .member = plane->member
    CUDA_MEMCPY3D box = {SAME(srcXInBytes),
                         SAME(srcY),
                         SAME(srcMemoryType),
                         SAME(srcHost),
                         SAME(srcDevice),
                         SAME(srcPitch),
                         SAME(dstXInBytes),
                         SAME(dstY),
                         SAME(dstMemoryType),
                         SAME(dstHost),
                         SAME(dstDevice),
                         SAME(dstPitch),
                         SAME(WidthInBytes),
                         SAME(Height),
                         .srcHeight = plane->Height,
                         .dstHeight = plane->Height,
                         .Depth = 1};
    return cuMemcpy3DAsync_v2(&box, stream);
}
