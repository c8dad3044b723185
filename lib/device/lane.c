#include "device/lane.h"

#include "base/clock.h"
#include "base/size.h"

s3ckpt_status lane_open(struct lane *lane, int ordinal, s3ckpt_error *error)
{
    *lane = (struct lane){.ordinal = ordinal};
    /* Callers take S3CKPT_NOT_FOUND to mean that there is no checkpoint. */
    if (driver_load(&lane->driver, error) != S3CKPT_OK)
        return fail(error, S3CKPT_DEVICE, "cannot use GPU %d: %s", ordinal, error ? error->message : "");
    TRY(LANE_CALL(lane, error, cuDeviceGet, &lane->device, ordinal));
    TRY(LANE_CALL(lane, error, cuDeviceGetAttribute, &lane->max_pitch, CU_DEVICE_ATTRIBUTE_MAX_PITCH,
                  lane->device));
    TRY(LANE_CALL(lane, error, cuDevicePrimaryCtxRetain, &lane->context, lane->device));
    s3ckpt_status status =
        IN_LANE(lane, error, LANE_CALL(lane, error, cuStreamCreate, &lane->stream, CU_STREAM_NON_BLOCKING));
    if (status != S3CKPT_OK)
        lane->driver->cuDevicePrimaryCtxRelease_v2(lane->device);
    return status;
}

void lane_close(struct lane *lane)
{
    lane->driver->cuStreamDestroy_v2(lane->stream);
    lane->driver->cuDevicePrimaryCtxRelease_v2(lane->device);
}

s3ckpt_status lane_enter(const struct lane *lane, CUstreamCaptureMode *saved, s3ckpt_error *error)
{
    *saved = CU_STREAM_CAPTURE_MODE_RELAXED;
    TRY(LANE_CALL(lane, error, cuCtxPushCurrent_v2, lane->context));
    s3ckpt_status status = LANE_CALL(lane, error, cuThreadExchangeStreamCaptureMode, saved);
    if (status != S3CKPT_OK)
        lane_leave(lane, CU_STREAM_CAPTURE_MODE_RELAXED, status);
    return status;
}

s3ckpt_status lane_leave(const struct lane *lane, CUstreamCaptureMode saved, s3ckpt_status status)
{
    if (saved != CU_STREAM_CAPTURE_MODE_RELAXED)
        lane->driver->cuThreadExchangeStreamCaptureMode(&saved);
    CUcontext popped;
    lane->driver->cuCtxPopCurrent_v2(&popped);
    return status;
}

s3ckpt_status lane_record(const struct lane *lane, CUevent *event, s3ckpt_error *error)
{
    CUstreamCaptureMode saved;
    TRY(lane_enter(lane, &saved, error));
    s3ckpt_status status = LANE_CALL(lane, error, cuEventCreate, event, CU_EVENT_DISABLE_TIMING);
    if (status == S3CKPT_OK) {
        status = LANE_CALL(lane, error, cuEventRecord, *event, lane->stream);
        if (status != S3CKPT_OK)
            lane->driver->cuEventDestroy_v2(*event);
    }
    return lane_leave(lane, saved, status);
}

bool lane_settle(const struct lane *lane, double seconds)
{
    double start = clock_now();
    do {
        CUstreamCaptureMode saved;
        bool entered = lane_enter(lane, &saved, NULL) == S3CKPT_OK;
        CUresult result = lane->driver->cuStreamQuery(lane->stream);
        if (entered)
            lane_leave(lane, saved, S3CKPT_OK);
        /* Any other error says nothing about the copies, so ask again. */
        if (result == CUDA_SUCCESS || driver_is_dead(result))
            return true;
    } while (lane_pause(start, seconds));
    return false;
}

bool lane_pause(double start, double seconds)
{
    double waited = clock_now() - start;
    if (waited >= seconds)
        return false;
    /* Oversleeping costs at most a sixteenth of the wait. */
    clock_sleep(MIN(MAX(waited / 16, 20e-6), 2e-3));
    return true;
}
