#include "device/device.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/size.h"
#include "device/lane.h"

/* NULL, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD name a stream of whichever context is current. */
#define IS_DEFAULT_STREAM(stream) ((uintptr_t)(stream) <= 2)

struct devices {
    pthread_mutex_t lock;
    struct gpu_lane {
        bool open, has_stream;
        struct lane lane;
        CUstream stream; /* This is the trainer's stream, from device_use_stream. */
    } gpus[DEVICE_LIMIT];
};

struct device_mark {
    const struct lane *lane;
    CUevent event;
};

struct devices *devices_new(void)
{
    struct devices *devices = calloc(1, sizeof *devices);
    if (devices)
        pthread_mutex_init(&devices->lock, NULL);
    return devices;
}

void devices_free(struct devices *devices)
{
    if (!devices)
        return;
    for (int i = 0; i < DEVICE_LIMIT; i++)
        if (devices->gpus[i].open)
            lane_close(&devices->gpus[i].lane);
    pthread_mutex_destroy(&devices->lock);
    free(devices);
}

static s3ckpt_status check_ordinal(int device, s3ckpt_error *error)
{
    if (device < 0 || device >= DEVICE_LIMIT)
        return fail(error, S3CKPT_INVALID, "there is no GPU %d: give an ordinal from 0 to %d", device,
                    DEVICE_LIMIT - 1);
    return S3CKPT_OK;
}

static s3ckpt_status get_lane(struct devices *devices, int device, const struct lane **lane,
                              s3ckpt_error *error)
{
    TRY(check_ordinal(device, error));
    struct gpu_lane *gpu = &devices->gpus[device];
    pthread_mutex_lock(&devices->lock);
    s3ckpt_status status = gpu->open ? S3CKPT_OK : lane_open(&gpu->lane, device, error);
    gpu->open = status == S3CKPT_OK;
    pthread_mutex_unlock(&devices->lock);
    *lane = &gpu->lane;
    return status;
}

/* Returns NULL if nothing has used the device. */
static const struct lane *lane_if_open(struct devices *devices, int device)
{
    if (check_ordinal(device, NULL) != S3CKPT_OK)
        return NULL;
    LOCKED(&devices->lock);
    return devices->gpus[device].open ? &devices->gpus[device].lane : NULL;
}

struct allocation {
    int device;
    uint64_t room; /* So many bytes lie between the address and the end of its allocation. */
};

static s3ckpt_status find_allocation(const struct driver *driver, uint64_t address, struct allocation *found,
                                     s3ckpt_error *error)
{
    /* The driver leaves these variables unchanged for memory that it does not know. */
    unsigned type = 0, managed = 0;
    int ordinal = 0;
    CUdeviceptr start = 0;
    size_t size = 0;
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                   CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *answers[] = {&type, &managed, &ordinal, &start, &size};
    CUresult result = driver->cuPointerGetAttributes(COUNT_OF(asked), asked, answers, address);
    *found = (struct allocation){.device = DEVICE_HOST, .room = UINT64_MAX};
    /* cuda.h promises both success and an error for a pointer that no context knows. */
    if (driver_is_unused(result) || result == CUDA_ERROR_INVALID_CONTEXT ||
        result == CUDA_ERROR_INVALID_VALUE)
        return S3CKPT_OK;
    TRY(driver_check(driver, result, "cuPointerGetAttributes", -1, error));
    if (type != CU_MEMORYTYPE_DEVICE && !managed)
        return S3CKPT_OK;
    /* Kernels write managed memory in stream order wherever it lies, so it always goes through a lane. */
    *found =
        (struct allocation){.device = managed ? MAX(ordinal, 0) : ordinal, .room = start + size - address};
    return check_ordinal(found->device, error);
}

bool device_may_be_in_use(void)
{
    const struct driver *driver;
    return driver_find(&driver, NULL) == S3CKPT_OK && driver;
}

s3ckpt_status device_locate(struct devices *devices, const void *data, uint64_t size, int *device,
                            s3ckpt_error *error)
{
    (void)devices;
    *device = DEVICE_HOST;
    const struct driver *driver;
    TRY(driver_find(&driver, error));
    if (!driver || !data || size == 0)
        return S3CKPT_OK;
    struct allocation first, last;
    TRY(find_allocation(driver, (uintptr_t)data, &first, error));
    if (size > first.room) {
        /* Virtual memory may be mapped across neighbouring reservations. */
        TRY(find_allocation(driver, (uintptr_t)data + size - 1, &last, error));
        if (last.device != first.device)
            return fail(error, S3CKPT_INVALID,
                        "%" PRIu64
                        " bytes at %p run past their allocation on GPU %d, which ends after %" PRIu64
                        ". Check the shape, dtype and strides.",
                        size, data, first.device, first.room);
    }
    *device = first.device;
    return S3CKPT_OK;
}

s3ckpt_status device_pin(struct devices *devices, int device, void *data, size_t size, s3ckpt_error *error)
{
    const struct lane *lane;
    TRY(get_lane(devices, device, &lane, error));
    return IN_LANE(lane, error, lane_pin(lane, data, size, error));
}

void device_unpin(struct devices *devices, int device, void *data)
{
    const struct lane *lane = lane_if_open(devices, device);
    if (lane)
        lane_unpin(lane, data);
}

s3ckpt_status device_use_stream(struct devices *devices, int device, void *stream, s3ckpt_error *error)
{
    TRY(check_ordinal(device, error));
    LOCKED(&devices->lock);
    devices->gpus[device].stream = stream;
    devices->gpus[device].has_stream = true;
    return S3CKPT_OK;
}

/* Describes the trainer's stream as a lane. Its context need not be the GPU's primary one. */
static s3ckpt_status trainer_lane(struct devices *devices, const struct lane *lane, CUstream stream,
                                  struct lane *trainer, s3ckpt_error *error)
{
    *trainer = *lane;
    pthread_mutex_lock(&devices->lock);
    const struct gpu_lane *gpu = &devices->gpus[lane->ordinal];
    trainer->stream = gpu->has_stream ? gpu->stream : stream;
    pthread_mutex_unlock(&devices->lock);

    bool is_default = IS_DEFAULT_STREAM(trainer->stream);
    CUcontext context = NULL;
    TRY(is_default ? LANE_CALL(lane, error, cuCtxGetCurrent, &context)
                   : LANE_CALL(lane, error, cuStreamGetCtx, trainer->stream, &context));
    if (!context || context == lane->context)
        return S3CKPT_OK;

    CUdevice owner = 0;
    trainer->context = context;
    TRY(IN_LANE(trainer, error, LANE_CALL(lane, error, cuCtxGetDevice, &owner)));
    if (owner == lane->device)
        return S3CKPT_OK;
    if (!is_default)
        return fail(
            error, S3CKPT_INVALID,
            "the state has memory on GPU %d, but the stream belongs to GPU %d. Name each GPU's stream "
            "with s3ckpt_use_stream.",
            lane->ordinal, owner);
    trainer->context = lane->context;
    return S3CKPT_OK;
}

static s3ckpt_status refuse_capture(const struct lane *trainer, s3ckpt_error *error)
{
    CUstreamCaptureMode saved;
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    TRY(lane_enter(trainer, &saved, error));
    CUresult result = trainer->driver->cuStreamIsCapturing(trainer->stream, &capture);
    lane_leave(trainer, saved, S3CKPT_OK);
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ||
        (result == CUDA_SUCCESS && capture != CU_STREAM_CAPTURE_STATUS_NONE))
        return fail(
            error, S3CKPT_INVALID,
            "the stream on GPU %d is capturing a CUDA graph. Save, fence and restore outside the capture.",
            trainer->ordinal);
    return driver_check(trainer->driver, result, "cuStreamIsCapturing", trainer->ordinal, error);
}

/* Makes later work on `second` wait for what is queued on `first` now. */
static s3ckpt_status chain(const struct lane *first, const struct lane *second, s3ckpt_error *error)
{
    CUevent event;
    TRY(lane_record(first, &event, error));
    s3ckpt_status status =
        IN_LANE(second, error, LANE_CALL(second, error, cuStreamWaitEvent, second->stream, event, 0));
    first->driver->cuEventDestroy_v2(event);
    return status;
}

static s3ckpt_status order(struct devices *devices, int device, void *stream, bool trainer_first,
                           s3ckpt_error *error)
{
    const struct lane *lane;
    struct lane trainer;
    TRY(get_lane(devices, device, &lane, error));
    TRY(trainer_lane(devices, lane, stream, &trainer, error));
    TRY(refuse_capture(&trainer, error));
    return trainer_first ? chain(&trainer, lane, error) : chain(lane, &trainer, error);
}

s3ckpt_status device_follow(struct devices *devices, int device, void *stream, s3ckpt_error *error)
{
    return order(devices, device, stream, true, error);
}

s3ckpt_status device_lead(struct devices *devices, int device, void *stream, s3ckpt_error *error)
{
    return order(devices, device, stream, false, error);
}

s3ckpt_status device_copy(struct devices *devices, int device, enum device_direction direction,
                          const struct transfer *transfer, s3ckpt_error *error)
{
    const struct lane *lane;
    TRY(get_lane(devices, device, &lane, error));
    return IN_LANE(lane, error, lane_copy(lane, direction, transfer, error));
}

s3ckpt_status device_mark(struct devices *devices, int device, struct device_mark **mark, s3ckpt_error *error)
{
    struct device_mark made;
    *mark = NULL;
    TRY(get_lane(devices, device, &made.lane, error));
    TRY(lane_record(made.lane, &made.event, error));
    *mark = malloc(sizeof **mark);
    if (!*mark) {
        made.lane->driver->cuEventDestroy_v2(made.event);
        return fail_memory(error);
    }
    **mark = made;
    return S3CKPT_OK;
}

static s3ckpt_status poll_event(const struct lane *lane, CUevent event, double seconds, s3ckpt_error *error)
{
    double start = clock_now();
    do {
        CUresult result = lane->driver->cuEventQuery(event);
        if (result != CUDA_ERROR_NOT_READY)
            return driver_check(lane->driver, result, "cuEventQuery", lane->ordinal, error);
    } while (lane_pause(start, seconds));
    return fail(error, S3CKPT_TIMEOUT,
                "GPU %d did not finish a copy within %g s. Look for a hung kernel or collective on the "
                "trainer's stream, or raise timeout_seconds.",
                lane->ordinal, seconds);
}

s3ckpt_status device_wait(struct devices *devices, struct device_mark *mark, double seconds,
                          s3ckpt_error *error)
{
    (void)devices;
    const struct lane *lane = mark->lane;
    s3ckpt_status status = IN_LANE(lane, error, poll_event(lane, mark->event, seconds, error));
    lane->driver->cuEventDestroy_v2(mark->event);
    free(mark);
    return status;
}

s3ckpt_status device_finish(struct devices *devices, int device, double seconds, s3ckpt_error *error)
{
    struct device_mark *mark;
    TRY(device_mark(devices, device, &mark, error));
    return device_wait(devices, mark, seconds, error);
}

bool device_settle(struct devices *devices, int device, double seconds)
{
    const struct lane *lane = lane_if_open(devices, device);
    return !lane || lane_settle(lane, seconds);
}

s3ckpt_status device_describe(char *text, size_t size, s3ckpt_error *error)
{
    struct lane first = {0};
    int version = 0, count = 0;
    char name[128] = "";
    TRY(driver_load(&first.driver, error));
    TRY(LANE_CALL(&first, error, cuDriverGetVersion, &version));
    TRY(LANE_CALL(&first, error, cuDeviceGetCount, &count));
    if (count == 0)
        return fail(error, S3CKPT_NOT_FOUND, "the CUDA driver finds no GPU");
    TRY(LANE_CALL(&first, error, cuDeviceGet, &first.device, 0));
    TRY(LANE_CALL(&first, error, cuDeviceGetName, name, sizeof name - 1, first.device));
    text_print(text, size, "CUDA %d.%d driver, %d GPU%s, the first a %s", version / 1000, version % 1000 / 10,
               count, count == 1 ? "" : "s", name);
    return S3CKPT_OK;
}
