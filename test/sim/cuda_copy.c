/* The simulated driver: copies between host and device. */
#include <stdlib.h>
#include <string.h>

#include "device/transfer.h"
#include "test/sim/internal.h"

struct side {
    char *at;
    size_t pitch, height;
};

struct copy {
    struct work work;
    bool to_host;
    struct side host, device;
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
    move(copy, copy->to_host ? copy->host : copy->device, copy->to_host ? copy->device : copy->host);
    return true;
}

static void count(struct copy *copy, bool pinned)
{
    copy->work.bytes = copy->width * copy->height * copy->depth;
    *(copy->to_host ? &sim.counts.bytes_to_host : &sim.counts.bytes_to_device) += copy->work.bytes;
    sim.counts.copies++;
    sim.counts.pageable_copies += !pinned;
}

/* With pageable memory, a copy to the host blocks until it is done, and one to the device takes its source
 * now. */
static CUresult submit(const struct copy *asked, CUstream handle, bool blocking)
{
    if (asked->width == 0 || asked->height == 0 || asked->depth == 0)
        return CUDA_SUCCESS;
    bool pinned;
    CUstream stream = stream_resolve(handle);
    char *device_bytes = sim_device_bytes(asked->device.at, span(asked, asked->device));
    if (!stream || !device_bytes || memory_pinned(asked->host.at, span(asked, asked->host), &pinned))
        return CUDA_ERROR_INVALID_VALUE;

    bool staging = !pinned && !asked->to_host && !blocking;
    struct copy *copy = allocate(sizeof *copy + (staging ? asked->width * asked->height * asked->depth : 0));
    *copy = *asked;
    copy->work = (struct work){.step = run, .touches = {asked->host.at, asked->device.at}};
    copy->device.at = device_bytes;
    if (staging) {
        copy->host = (struct side){copy->staged, copy->width, copy->height};
        move(copy, copy->host, asked->host);
    }
    if (!call_is_trainers())
        count(copy, pinned);
    CUresult result = stream_add(stream, &copy->work);
    if (result == CUDA_SUCCESS && !pinned && !staging)
        blocking = true;
    if (blocking)
        stream_finish(stream);
    return result == CUDA_SUCCESS && sim.dead && !call_is_trainers() ? CUDA_ERROR_ILLEGAL_ADDRESS : result;
}

static CUresult submit_run(bool to_host, const void *host, CUdeviceptr device, size_t size, CUstream stream,
                           bool blocking)
{
    struct copy copy = {.to_host = to_host,
                        .host.at = (char *)host,
                        .device.at = host_pointer(device),
                        .width = size,
                        .height = 1,
                        .depth = 1};
    ENTRY(IN_CONTEXT, submit(&copy, stream, blocking));
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
    return submit_run(true, to, from, size, stream, false);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
    return submit_run(false, from, to, size, stream, false);
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size)
{
    return submit_run(true, to, from, size, NULL, true);
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size)
{
    return submit_run(false, from, to, size, NULL, true);
}

static CUresult submit_box(const CUDA_MEMCPY3D *box, CUstream stream)
{
    bool to_host = box->dstMemoryType == CU_MEMORYTYPE_HOST;
    if (box->srcMemoryType != (to_host ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST) ||
        (box->srcXInBytes | box->srcY | box->srcZ | box->srcLOD | box->dstXInBytes | box->dstY | box->dstZ |
         box->dstLOD) ||
        box->reserved0 || box->reserved1)
        return violate(CUDA_ERROR_INVALID_VALUE, "this form of copy is not simulated");
    if (box->srcPitch < box->WidthInBytes || box->dstPitch < box->WidthInBytes ||
        box->srcPitch > SIM_MAX_PITCH || box->dstPitch > SIM_MAX_PITCH || box->srcHeight < box->Height ||
        box->dstHeight < box->Height)
        return violate(CUDA_ERROR_INVALID_VALUE, "a copy's pitch or height is out of range");
    struct side from = {to_host ? host_pointer(box->srcDevice) : (char *)box->srcHost, box->srcPitch,
                        box->srcHeight};
    struct side to = {to_host ? box->dstHost : host_pointer(box->dstDevice), box->dstPitch, box->dstHeight};
    struct copy copy = {.to_host = to_host,
                        .host = to_host ? to : from,
                        .device = to_host ? from : to,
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
