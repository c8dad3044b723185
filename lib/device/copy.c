/* This file submits a strided transfer to the driver as a few 1-D, 2-D or 3-D copies. */
#include "device/lane.h"

/* An axis is one of a transfer's loops, which the GPU's copy engine can run by itself. */
struct axis {
    size_t count, to, from;
};

struct driver_plan {
    const struct lane *lane;
    bool to_host, from_host;
    size_t width;
    struct axis rows, slices;
    s3ckpt_error *error;
};

static bool can_be_rows(const struct driver_plan *plan, struct axis axis)
{
    size_t most = (size_t)plan->lane->max_pitch;
    return axis.to >= plan->width && axis.from >= plan->width && axis.to <= most && axis.from <= most;
}

/* The driver takes the distance between slices as a number of rows. */
static bool can_be_slices(const struct driver_plan *plan, struct axis axis)
{
    struct axis rows = plan->rows;
    return axis.to % rows.to == 0 && axis.from % rows.from == 0 && axis.to / rows.to >= rows.count &&
           axis.from / rows.from >= rows.count && axis.to <= (size_t)plan->lane->max_pitch &&
           axis.from <= (size_t)plan->lane->max_pitch;
}

static struct axis axis_of(const struct transfer *transfer, int d)
{
    if (d < 0)
        return (struct axis){.count = 1};
    return (struct axis){(size_t)transfer->count[d], (size_t)transfer->to_stride[d],
                         (size_t)transfer->from_stride[d]};
}

/* Moves the one or two loops that save the most calls from the transfer into the plan. */
static void take_axes(struct driver_plan *plan, struct transfer *transfer)
{
    int rows = -1, slices = -1;
    size_t most = 1;
    for (int r = 0; r < transfer->ndim; r++) {
        plan->rows = axis_of(transfer, r);
        for (int s = -1; s < transfer->ndim && can_be_rows(plan, plan->rows); s++) {
            struct axis axis = axis_of(transfer, s);
            if (plan->rows.count * axis.count > most && (s < 0 || can_be_slices(plan, axis))) {
                most = plan->rows.count * axis.count;
                rows = r;
                slices = s;
            }
        }
    }
    plan->rows = axis_of(transfer, rows);
    plan->slices = axis_of(transfer, slices);
    if (rows >= 0)
        transfer->count[rows] = 1;
    if (slices >= 0)
        transfer->count[slices] = 1;
}

/* The driver's 2-D and 3-D copy descriptions share these members. */
#define PLANE(plan, target, source)                                                                          \
    .srcMemoryType = (plan)->from_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE,                          \
    .srcHost = (plan)->from_host ? host_pointer(source) : NULL,                                              \
    .srcDevice = (plan)->from_host ? 0 : (source),                                                           \
    .dstMemoryType = (plan)->to_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE,                            \
    .dstHost = (plan)->to_host ? host_pointer(target) : NULL, .dstDevice = (plan)->to_host ? 0 : (target),   \
    .srcPitch = (plan)->rows.from, .dstPitch = (plan)->rows.to, .WidthInBytes = (plan)->width,               \
    .Height = (plan)->rows.count

static int submit(void *user, uint64_t to, uint64_t from)
{
    const struct driver_plan *plan = user;
    const struct lane *lane = plan->lane;
    if (plan->slices.count > 1) {
        CUDA_MEMCPY3D copy = {PLANE(plan, to, from), .srcHeight = plan->slices.from / plan->rows.from,
                              .dstHeight = plan->slices.to / plan->rows.to, .Depth = plan->slices.count};
        return (int)LANE_CALL(lane, plan->error, cuMemcpy3DAsync_v2, &copy, lane->stream);
    }
    if (plan->rows.count > 1) {
        CUDA_MEMCPY2D copy = {PLANE(plan, to, from)};
        return (int)LANE_CALL(lane, plan->error, cuMemcpy2DAsync_v2, &copy, lane->stream);
    }
    if (plan->to_host)
        return (int)LANE_CALL(lane, plan->error, cuMemcpyDtoHAsync_v2, host_pointer(to), from, plan->width,
                              lane->stream);
    if (!plan->from_host)
        return (int)LANE_CALL(lane, plan->error, cuMemcpyDtoDAsync_v2, to, from, plan->width, lane->stream);
    return (int)LANE_CALL(lane, plan->error, cuMemcpyHtoDAsync_v2, to, host_pointer(from), plan->width,
                          lane->stream);
}

s3ckpt_status lane_copy(const struct lane *lane, enum device_direction direction,
                        const struct transfer *transfer, s3ckpt_error *error)
{
    struct transfer rest = *transfer;
    transfer_simplify(&rest);
    if (rest.run == 0)
        return S3CKPT_OK;
    struct driver_plan plan = {.lane = lane,
                               .to_host = direction == DEVICE_TO_HOST,
                               .from_host = direction == HOST_TO_DEVICE,
                               .width = rest.run,
                               .error = error};
    take_axes(&plan, &rest);
    return (s3ckpt_status)transfer_walk(&rest, rest.ndim, submit, &plan);
}
