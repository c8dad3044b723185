/* The codec with its checksums, or a plain copy, on one thread and from cold memory to cold memory. */
#include "codec/coder.h"
#include "scripts/bench/workload.h"

struct chunk {
    size_t raw_offset, raw_size, stored_offset;
    struct encoded_chunk encoded;
};

static struct workload load;
static ARRAY(struct chunk) chunks;

/* Few virtual machines count cycles, so this times a chain of operations that take one cycle each. */
static double cycles_per_second(void)
{
    enum { TURNS = 1 << 20, STEPS = 16, TRIES = 5 };
    double shortest = 1e9;
    for (int try = 0; try < TRIES; try++) {
        double began = clock_now();
        for (uint64_t turn = 0, sum = 0; turn < TURNS; turn++) {
#pragma GCC unroll 16
            for (int step = 0; step < STEPS; step++) {
                sum ^= turn;
                __asm__ volatile("" : "+r"(sum));
            }
        }
        double seconds = clock_now() - began;
        shortest = MIN(shortest, seconds);
    }
    return (double)TURNS * STEPS / shortest;
}

static void report_phase(struct stopwatch start, const char *phase)
{
    double seconds = stopwatch_start().cpu - start.cpu;
    stopwatch_report(start, phase, load.size);
    printf("%s_cycles %.9g\n", phase, seconds * cycles_per_second() / (double)load.size);
}

static void copy(char *to, const char *from, bool at_once, const char *phase)
{
    struct stopwatch watch = stopwatch_start();
    if (at_once)
        memcpy(to, from, load.size);
    for (struct piece *piece = load.pieces.items; !at_once && piece < load.pieces.items + load.pieces.count;
         piece++)
        memcpy(to + piece->offset, from + piece->offset, piece->size);
    report_phase(watch, phase);
}

static void encode(struct coder *coder, unsigned codecs, char *packed)
{
    size_t packed_size = 0;
    struct stopwatch watch = stopwatch_start();
    for (struct piece *piece = load.pieces.items; piece < load.pieces.items + load.pieces.count; piece++) {
        for (size_t at = 0; at < piece->size; at += CHUNK_MAX) {
            const char *raw = load.data + piece->offset + at;
            size_t size = MIN(CHUNK_MAX, piece->size - at);
            struct encoded_chunk encoded =
                codec_encode(coder, codecs, load.dtype, raw, size, packed + packed_size);
            if (encoded.codec == CODEC_RAW)
                memcpy(packed + packed_size, raw, size);
            if (!array_push(&chunks, (struct chunk){piece->offset + at, size, packed_size, encoded}))
                errx(1, "out of memory");
            packed_size += encoded.stored_size;
        }
    }
    report_phase(watch, "save");
    report("stored", 100 * (double)packed_size / (double)load.size);
}

static void decode(struct coder *coder, const char *packed)
{
    struct stopwatch watch = stopwatch_start();
    for (const struct chunk *chunk = chunks.items; chunk < chunks.items + chunks.count; chunk++) {
        uint32_t crc;
        if (codec_decode(coder, chunk->encoded.codec, packed + chunk->stored_offset,
                         chunk->encoded.stored_size, load.back + chunk->raw_offset, chunk->raw_size,
                         BYPASS_CACHE, &crc) != S3CKPT_OK ||
            crc != chunk->encoded.raw_crc32c)
            errx(1, "the chunk at byte %zu does not decode", chunk->raw_offset);
    }
    report_phase(watch, "restore");
}

static void run_codec(const char *name, char *packed)
{
    bool compatible = !strcmp(name, "compatible");
    struct coder *coder = coder_new();
    if (!coder)
        errx(1, "out of memory");
    for (size_t next = 1; !compatible && strcmp(coder->path->name, name) != 0; next++)
        if (!(coder->path = exponent_path(next)))
            errx(2, "this processor has no path \"%s\"", name);
    encode(coder, SLOW_CODECS | (compatible ? CODEC_BIT(CODEC_ZEROS) : FAST_CODECS), packed);
    decode(coder, packed);
    coder_free(coder);
}

int main(int argc, char **argv)
{
    if (argc == 1) {
        for (size_t i = 0; exponent_path(i); i++)
            puts(exponent_path(i)->name);
        return 0;
    }
    if (argc != 3)
        errx(2, "usage: codec_speed [FILE (PATH | compatible | 'memcpy of each tensor' | 'memcpy of all at "
                "once')]");
    load = workload_read(argv[1]);
    char *packed = touched(load.size);
    bool at_once = !strcmp(argv[2], "memcpy of all at once");
    if (at_once || !strcmp(argv[2], "memcpy of each tensor")) {
        copy(packed, load.data, at_once, "save");
        copy(load.back, packed, at_once, "restore");
    } else {
        run_codec(argv[2], packed);
    }
    workload_compare(&load);
    free(packed);
    return 0;
}
