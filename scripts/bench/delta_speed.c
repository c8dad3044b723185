/* Differences between two snapshots with their checksums, beside a copy, on one thread and from cold memory.
 */
#include "codec/coder.h"
#include "codec/delta.h"
#include "codec/delta_path.h"
#include "scripts/bench/workload.h"

struct chunk {
    size_t offset, size, stored_size;
    uint32_t crc;
    struct encoded_chunk whole; /* This is used where no difference was made. */
};

static struct workload old, now;
static ARRAY(struct chunk) chunks;

static void encode(struct coder *coder, char *packed)
{
    size_t total = 0;
    struct stopwatch watch = stopwatch_start();
    FOR_EACH (struct chunk, chunk, chunks) {
        const char *raw = now.data + chunk->offset;
        chunk->stored_size = delta_encode(coder, now.dtype, old.data + chunk->offset, raw, chunk->size,
                                          packed + total, &chunk->crc);
        if (!chunk->stored_size)
            chunk->whole = codec_encode(coder, FAST_CODECS, now.dtype, raw, chunk->size,
                                        memcpy(packed + total, raw, chunk->size));
        total += chunk->stored_size + chunk->whole.stored_size;
    }
    stopwatch_report(watch, "save", now.size);
    report("stored", 100 * (double)total / (double)now.size);
}

static void apply(struct coder *coder, const char *packed)
{
    struct stopwatch watch = stopwatch_start();
    FOR_EACH (const struct chunk, chunk, chunks) {
        char *raw = now.back + chunk->offset;
        uint32_t crc;
        s3ckpt_status status = chunk->stored_size
                                   ? delta_apply(coder, packed, chunk->stored_size, raw, chunk->size, &crc)
                                   : codec_decode(coder, chunk->whole.codec, packed, chunk->whole.stored_size,
                                                  raw, chunk->size, BYPASS_CACHE, &crc);
        if (status || crc != (chunk->stored_size ? chunk->crc : chunk->whole.raw_crc32c))
            errx(1, "the chunk at byte %zu does not apply", chunk->offset);
        packed += chunk->stored_size + chunk->whole.stored_size;
    }
    stopwatch_report(watch, "restore", now.size);
}

int main(int argc, char **argv)
{
    if (argc < 3)
        errx(2, "usage: delta_speed OLD NEW [NUMBER OF THE PATH]");
    old = workload_read(argv[1]);
    now = workload_read(argv[2]);
    struct coder *coder = coder_new();
    if (!coder || old.size != now.size ||
        !(coder->delta_path = delta_path(argc > 3 ? strtoul(argv[3], NULL, 10) : 0)))
        errx(1, "the snapshots differ in size, or this processor has no such path");
    FOR_EACH (const struct piece, piece, now.pieces)
        for (size_t at = 0; at < piece->size; at += CHUNK_MAX)
            if (!array_push(&chunks, (struct chunk){.offset = piece->offset + at,
                                                    .size = MIN(CHUNK_MAX, piece->size - at)}))
                errx(1, "out of memory");
    struct stopwatch watch = stopwatch_start();
    memcpy(now.back, old.data, old.size);
    stopwatch_report(watch, "copy", now.size);
    encode(coder, old.back);
    apply(coder, old.back);
    workload_compare(&now);
    coder_free(coder);
    return 0;
}
