/*
 * This is a root's access to GPU memory. Each GPU has a lane: the library's own CUDA stream, which runs
 * copies in the order they were submitted. Nothing is loaded until a pointer turns out to lie on a GPU.
 *
 * Any number of threads may call these functions at once. They leave the thread's CUDA context as it was.
 */
#ifndef DEVICE_DEVICE_H
#define DEVICE_DEVICE_H

#include "base/call.h"
#include "device/transfer.h"

#define DEVICE_HOST (-1)
#define DEVICE_LIMIT 64 /* Every GPU's ordinal is below this. */
/*
 * Unpinning and freeing wait for the GPU. Behind a kernel that hangs, a trainer that is failing would never
 * get to say why, so closing waits only this long for each such call.
 */
#define DEVICE_RELEASE_SECONDS 2.0

struct devices;
struct device_mark;

enum device_direction { DEVICE_TO_HOST, HOST_TO_DEVICE, WITHIN_DEVICE };

struct devices *devices_new(void);
void devices_free(struct devices *devices);

/* False if the process has not loaded the driver, and so has no GPU memory. */
bool device_may_be_in_use(void);
/* Finds the ordinal of the GPU that holds these bytes, or DEVICE_HOST. It is cheap if no driver is loaded. */
s3ckpt_status device_locate(struct devices *devices, const void *data, uint64_t size, int *device,
                            s3ckpt_error *error);

/* Gives mapped memory its pages without changing it, so other threads may be using it. */
void host_fault_in(char *data, size_t size);
/* Faults in and pins mapped memory near `device`, for use with every device. A failure only costs speed. */
s3ckpt_status device_pin(struct devices *devices, int device, void *data, size_t size, s3ckpt_error *error);
void device_unpin(struct devices *devices, int device, void *data);

/* From now on, device_follow and device_lead use this stream for the device, whichever they are given. */
s3ckpt_status device_use_stream(struct devices *devices, int device, void *stream, s3ckpt_error *error);

/* Makes later copies wait for what is now queued on the trainer's stream. Call it on the trainer's thread. */
s3ckpt_status device_follow(struct devices *devices, int device, void *stream, s3ckpt_error *error);
/* Makes the trainer's stream wait for the copies so far. Both refuse a stream that is capturing a graph. */
s3ckpt_status device_lead(struct devices *devices, int device, void *stream, s3ckpt_error *error);

/* Submits a copy. Even after a failure, part of it may be under way. */
s3ckpt_status device_copy(struct devices *devices, int device, enum device_direction direction,
                          const struct transfer *transfer, s3ckpt_error *error);

/* Records an event behind the copies submitted so far. Wait for each mark exactly once, which frees it. */
s3ckpt_status device_mark(struct devices *devices, int device, struct device_mark **mark,
                          s3ckpt_error *error);
/* Waits for at most `seconds`. Success means that every copy before the mark is done and correct. */
s3ckpt_status device_wait(struct devices *devices, struct device_mark *mark, double seconds,
                          s3ckpt_error *error);
/* Waits for all the copies submitted so far. */
s3ckpt_status device_finish(struct devices *devices, int device, double seconds, s3ckpt_error *error);
/* Call this after a failure. True once no copy can touch memory any more; false after `seconds`. */
bool device_settle(struct devices *devices, int device, double seconds);

/* Loads the driver, and describes it and its GPUs in a line. Without either it is S3CKPT_NOT_FOUND. */
s3ckpt_status device_describe(char *text, size_t size, s3ckpt_error *error);

#endif
