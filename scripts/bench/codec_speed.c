/* The codec alone on one thread, from memory to memory. */
#include "codec/coder.h"
#include "scripts/bench/workload.h"

struct chunk {
    struct piece raw, stored;
    enum codec codec;
};

int main(int argc, char **argv)
{
    if (argc != 2 && argc != 3)
        errx(2, "usage: codec_speed FILE [portable]");
    static struct workload load;
    static ARRAY(struct chunk) chunks;
    load = workload_read(argv[1]);
    struct coder *coder = coder_new();
    if (!coder)
        errx(1, "out of memory");
    if (argc == 3)
        coder->path = SHUFFLE_PORTABLE;
    char *packed = touched(load.size);
    size_t packed_size = 0;

    struct stopwatch watch = stopwatch_start();
    for (struct piece *piece = load.pieces.items; piece < load.pieces.items + load.pieces.count; piece++) {
        for (size_t at = 0; at < piece->size; at += CHUNK_MAX) {
            struct chunk chunk = {.raw = {piece->offset + at, MIN(CHUNK_MAX, piece->size - at)},
                                  .stored = {packed_size, 0}};
            const void *stored;
            chunk.codec = codec_encode(coder, load.dtype, load.data + chunk.raw.offset, chunk.raw.size,
                                       &stored, &chunk.stored.size);
            memcpy(packed + packed_size, stored, chunk.stored.size);
            packed_size += chunk.stored.size;
            if (!array_push(&chunks, chunk))
                errx(1, "out of memory");
        }
    }
    stopwatch_report(watch, "save", load.size);
    report("stored", 100 * (double)packed_size / (double)load.size);

    watch = stopwatch_start();
    for (size_t i = 0; i < chunks.count; i++) {
        struct chunk chunk = chunks.items[i];
        if (codec_decode(coder, chunk.codec, packed + chunk.stored.offset, chunk.stored.size,
                         load.back + chunk.raw.offset, chunk.raw.size) != S3CKPT_OK)
            errx(1, "chunk %zu does not decode", i);
    }
    stopwatch_report(watch, "restore", load.size);
    workload_compare(&load);
    coder_free(coder);
    free(packed);
    return 0;
}
