/* A lane is the library's own CUDA stream on one GPU, in its primary context. It never changes once open. */
#ifndef DEVICE_LANE_H
#define DEVICE_LANE_H

#include "device/device.h"
#include "device/driver.h"

struct lane {
    const struct driver *driver;
    int ordinal;
    CUdevice device;
    CUcontext context;
    CUstream stream;
    int max_pitch;
};

/* Makes a driver call and evaluates to its status. */
#define LANE_CALL(lane, error, call, ...)                                                                    \
    driver_check((lane)->driver, (lane)->driver->call(__VA_ARGS__), #call, (lane)->ordinal, error)

s3ckpt_status lane_open(struct lane *lane, int ordinal, s3ckpt_error *error);
void lane_close(struct lane *lane);

/*
 * Driver calls go between these two. They make the lane's context current, and relax the thread's capture
 * mode so that nothing here disturbs a graph that the trainer is capturing. Leaving returns `status`.
 */
s3ckpt_status lane_enter(const struct lane *lane, CUstreamCaptureMode *saved, s3ckpt_error *error);
s3ckpt_status lane_leave(const struct lane *lane, CUstreamCaptureMode saved, s3ckpt_status status);

/* Evaluates `expression`, which gives a status, between lane_enter and lane_leave. */
#define IN_LANE(lane, error, expression)                                                                     \
    ({                                                                                                       \
        CUstreamCaptureMode mode;                                                                            \
        s3ckpt_status entered = lane_enter(lane, &mode, error);                                              \
        entered != S3CKPT_OK ? entered : lane_leave(lane, mode, expression);                                 \
    })

/* Call these two only between lane_enter and lane_leave. */
s3ckpt_status lane_copy(const struct lane *lane, enum device_direction direction,
                        const struct transfer *transfer, s3ckpt_error *error);
s3ckpt_status lane_pin(const struct lane *lane, void *data, size_t size, s3ckpt_error *error);

void lane_unpin(const struct lane *lane, void *data);
/* Creates an event, and records it on the lane's stream. */
s3ckpt_status lane_record(const struct lane *lane, CUevent *event, s3ckpt_error *error);
/* This does the work of device_settle. */
bool lane_settle(const struct lane *lane, double seconds);

/*
 * Sleeps between two polls of a wait that began at `start`, or returns false once `seconds` are over. Waits
 * poll because the driver's blocking calls have no deadline.
 */
bool lane_pause(double start, double seconds);

#endif
