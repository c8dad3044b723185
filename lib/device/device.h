/*
 * GPU memory, for one root. Each device has a lane: the library's own stream, which runs copies in the order
 * they were submitted. Nothing is loaded until a pointer turns out to lie on a GPU.
 *
 * Every function may be called from any thread, also at once, and leaves the thread's CUDA context as it was.
 */
#ifndef DEVICE_DEVICE_H
#define DEVICE_DEVICE_H

#include "base/call.h"
#include "base/log.h"
#include "device/transfer.h"

#define DEVICE_HOST (-1)
#define DEVICE_LIMIT 64 /* ordinals are below this */

struct devices;
struct device_mark;

enum device_direction { DEVICE_TO_HOST, HOST_TO_DEVICE };

struct devices *devices_new(struct log *log);
void devices_free(struct devices *devices);

/* The ordinal of the GPU that holds `size` bytes at `data`, or DEVICE_HOST. Cheap where no driver is loaded.
 */
s3ckpt_status device_locate(struct devices *devices, const void *data, uint64_t size, int *device,
                            s3ckpt_error *error);

/* Faults in and pins mapped memory near `device`, for use with every device. A failure only costs speed. */
s3ckpt_status device_pin(struct devices *devices, int device, void *data, size_t size, s3ckpt_error *error);
void device_unpin(struct devices *devices, int device, void *data);

/* From now on, device_follow and device_lead use this stream for the device, whichever they are given. */
s3ckpt_status device_use_stream(struct devices *devices, int device, void *stream, s3ckpt_error *error);

/* On the trainer's thread. Later copies wait for what is queued on its stream now; a capturing one is
 * refused. */
s3ckpt_status device_follow(struct devices *devices, int device, void *stream, s3ckpt_error *error);
/* On the trainer's thread. Later work on its stream waits for the copies submitted so far. */
s3ckpt_status device_lead(struct devices *devices, int device, void *stream, s3ckpt_error *error);

/* Submits a copy. Even after a failure, part of it may be under way. */
s3ckpt_status device_copy(struct devices *devices, int device, enum device_direction direction,
                          const struct transfer *transfer, s3ckpt_error *error);

/* Marks the point that the lane has been filled to. Each mark is waited for exactly once, which frees it. */
s3ckpt_status device_mark(struct devices *devices, int device, struct device_mark **mark,
                          s3ckpt_error *error);
/* Success means that the copies before the mark are done and right. Gives up after `seconds`. */
s3ckpt_status device_wait(struct devices *devices, struct device_mark *mark, double seconds,
                          s3ckpt_error *error);
/* Marks and waits. */
s3ckpt_status device_finish(struct devices *devices, int device, double seconds, s3ckpt_error *error);
/* After a failure: true once no submitted copy can touch memory any more, false if `seconds` did not suffice.
 */
bool device_settle(struct devices *devices, int device, double seconds);

/* Loads the driver and describes it and its GPUs in a line. S3CKPT_NOT_FOUND where there is neither. */
s3ckpt_status device_describe(char *text, size_t size, s3ckpt_error *error);

#endif
