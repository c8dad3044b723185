/* What the benchmark's C contestants share: the tensors to move, and a stopwatch that reports to the harness.
 */
#ifndef BENCH_WORKLOAD_H
#define BENCH_WORKLOAD_H

#include <err.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/clock.h"
#include "base/size.h"

struct piece {
    size_t offset, size;
};

/* The tensors of a safetensors file of one dtype, end to end in `data`. `back` is as large, for a restore. */
struct workload {
    s3ckpt_dtype dtype;
    size_t size;
    char *data, *back;
    ARRAY(struct piece) pieces;
};

/* Touched, as a trainer's memory is, so that no contestant pays for the first page faults. */
static inline char *touched(size_t size)
{
    char *memory = malloc(size);
    if (!memory)
        err(1, "%zu bytes", size);
    return memset(memory, 1, size);
}

static inline struct workload workload_read(const char *path)
{
    struct workload load = {0};
    uint64_t header_size;
    FILE *file = fopen(path, "rb");
    if (!file || fread(&header_size, sizeof header_size, 1, file) != 1)
        err(1, "%s", path);
    const char *name, *dtype = "";
    json_t *tensor, *header = json_loadf(file, JSON_DISABLE_EOF_CHECK, NULL);
    json_object_foreach(header, name, tensor)
    {
        json_int_t start, end;
        if (json_unpack(tensor, "{s:s, s:[II]}", "dtype", &dtype, "data_offsets", &start, &end) ||
            !array_push(&load.pieces, (struct piece){(size_t)start, (size_t)(end - start)}))
            errx(1, "%s: cannot take the tensor %s", path, name);
        load.size = MAX(load.size, (size_t)end);
    }
    if (!load.size)
        errx(1, "%s holds no tensors", path);
    load.dtype = strcmp(dtype, "BF16") ? S3CKPT_F32 : S3CKPT_BF16;
    load.data = touched(load.size);
    load.back = touched(load.size);
    if (fseek(file, (long)(sizeof header_size + header_size), SEEK_SET) ||
        fread(load.data, load.size, 1, file) != 1)
        errx(1, "%s is cut short", path);
    json_decref(header);
    fclose(file);
    return load;
}

static inline void workload_compare(const struct workload *load)
{
    if (memcmp(load->data, load->back, load->size))
        errx(1, "what came back differs from what was saved");
}

/* Prints one "NAME VALUE" line. */
static inline void report(const char *name, double value)
{
    printf("%s %.9g\n", name, value);
}

struct stopwatch {
    double wall, cpu;
};

static inline struct stopwatch stopwatch_start(void)
{
    return (struct stopwatch){clock_now(), (double)clock() / CLOCKS_PER_SEC};
}

static inline void stopwatch_report(struct stopwatch start, const char *phase, size_t bytes)
{
    struct stopwatch end = stopwatch_start();
    double gigabytes = (double)bytes / 1e9;
    printf("%s %.9g\n%s_cpu %.9g\n", phase, gigabytes / (end.wall - start.wall), phase,
           (end.cpu - start.cpu) / gigabytes);
}

#endif
