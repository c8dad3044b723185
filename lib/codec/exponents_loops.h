/*
 * The blocks of CODEC_EXPONENTS, written once for all processors. Each path's file defines the following, and
 * then includes this one, which gives it encode_blocks and decode_blocks. A group is an array of vectors that
 * together hold 64 bytes, and a mask has a bit for each of those bytes.
 *
 *   vector                           a vector of bytes
 *   TARGET                           the attribute of functions that use the path's instructions
 *   rotate(v, width, bits)           rotates each element of 2 or 4 bytes to the right
 *   blend(mask, a, b)                takes the bytes of `a` where the vector `mask` has 0xff, and else of `b`
 *   codes_of(tables, symbols)        gives the code of each symbol, or 0xff
 *   symbols_of(table, codes)         gives the entry for each code in a table of 16 bytes
 *   get_plane(group, bit)            gives the mask of the bytes that have this bit set
 *   add_plane(group, bit, from)      sets this bit, which was clear, in the bytes of the mask at `from`
 *   compact(group, mask, to)         writes the masked bytes side by side, and may clobber 64 bytes
 *   expand(group, mask, hits, from)  reads them back into bytes that were 0, where `hits` has 0xff
 *   stream(to, v)                    stores an aligned vector past the cache
 *   end_streams()                    makes such stores visible to other threads
 *   checksum, checksum_begin(crc), checksum_add(sum, line), checksum_add_two(sum, lines), checksum_end(sum)
 *                                    compute a CRC32C, one or two lines of 64 bytes at a time
 *
 * Memory is slower than the arithmetic, so the loops keep it busy all the time. For every group they prefetch
 * some input, and write out a little of the output that they made just before.
 */
#include "base/size.h"
#include "codec/checksum_lines.h"

/*
 * These stop the compiler from loading the same bytes again. A path that checksums in vector registers
 * defines HOLD, which keeps a vector in one. Any other keeps a copy of its lines in memory.
 */
#ifdef HOLD
#define HOLD_LINE(line)
#else
#define HOLD(bytes)
#define HOLD_LINE(line) __asm__("" : "+m"(line))
#endif

/* A path may have a quicker way to the mask of the symbols that escape. */
#ifndef escapes_of
#define escapes_of(tables, symbols, codes) get_plane(codes, 7)
#endif

#define VECTORS (GROUP_ELEMENTS / sizeof(vector))
#define EACH_VECTOR(i) UNROLLED for (size_t i = 0; i < VECTORS; i++)
/* Each hot loop is a function of its own, so that its variables all fit in registers. */
#define LOOP __attribute__((noinline)) TARGET

/* Runs the statement with `name` as a constant, so that the compiler makes a loop for each value. */
#define WITH_CONSTANT(name, value, a, b, c, ...)                                                             \
    do {                                                                                                     \
        if ((value) == (a)) {                                                                                \
            const unsigned name = (a);                                                                       \
            __VA_ARGS__;                                                                                     \
        } else if ((value) == (b)) {                                                                         \
            const unsigned name = (b);                                                                       \
            __VA_ARGS__;                                                                                     \
        } else {                                                                                             \
            const unsigned name = (c);                                                                       \
            __VA_ARGS__;                                                                                     \
        }                                                                                                    \
    } while (0)
#define WITH_WIDTH(value, ...) WITH_CONSTANT(width, value, 2, 4, 1, __VA_ARGS__)
#define WITH_BITS(value, ...) WITH_CONSTANT(bits, value, 2, 3, 1, __VA_ARGS__)
_Static_assert(CODE_BITS_MAX == 3, "WITH_BITS must list every size of a code");

enum {
    PAGE = 4096,
    PLANE_BYTES = GROUP_ELEMENTS / 8,
    BLOCK_GROUPS = BLOCK_ELEMENTS / GROUP_ELEMENTS,
    /* Raw bytes are worked on in strips of this size, which stay in the first-level cache. */
    STRIP_BYTES = 4096,
    /* At worst every symbol escapes from every level. */
    CODES_MAX = LEVELS_MAX * sizeof(uint16_t) + BLOCK_ELEMENTS * (LEVELS_MAX * CODE_BITS_MAX + 8) / 8,
};

/* Output buffers come in pairs, so that one fills while the other drains. Each has a spare line in front. */
struct work {
    uint8_t strips[2][LINE + STRIP_BYTES];
    uint8_t escaped[2][BLOCK_ELEMENTS + LINE];
    uint8_t codes[2][LINE + CODES_MAX];
};
_Static_assert(sizeof(struct work) <= EXPONENTS_WORK_BYTES, "the caller's working memory is too small");

static INLINE vector load(const uint8_t *from)
{
    vector bytes;
    memcpy(&bytes, from, sizeof bytes);
    HOLD(bytes);
    return bytes;
}

static INLINE void store(uint8_t *to, vector bytes)
{
    memcpy(to, &bytes, sizeof bytes);
}

/* Each byte is read once, so the checksum fits the lines even if their source changes meanwhile. */
static INLINE checksum load_lines(vector lines[][VECTORS], const uint8_t *from, size_t count, checksum sum)
{
    UNROLLED for (size_t k = 0; k < count; k++)
    {
        EACH_VECTOR (i)
            lines[k][i] = load(from + k * LINE + i * sizeof(vector));
        HOLD_LINE(lines[k]);
    }
    return checksum_lines(sum, (const uint8_t *)lines, count);
}

static INLINE size_t groups_of(size_t count)
{
    return (count + GROUP_ELEMENTS - 1) / GROUP_ELEMENTS;
}

/* Returns how many bytes of a group are stored without coding. */
static INLINE size_t plain_bytes(const struct exponent_code *code)
{
    return (size_t)(8 * code->width - code->symbol_bits) * PLANE_BYTES;
}

/* ---- Traffic to and from memory ---- */

/* While one block is worked on, the next is prefetched, a share for each group. */
struct lookahead {
    uintptr_t block;
    size_t share; /* This is the block's size divided by its groups. */
    size_t turn;
    bool in_order;
};

/*
 * On AMD's processors the shares go in order, straight to the first-level cache. On others they take turns
 * among the block's quarters, since the hardware runs ahead within each page, and so more reads are in
 * flight. They then wait in the second-level cache until shortly before `input` reaches them.
 */
static INLINE void prefetch(struct lookahead *ahead, const uint8_t *input, size_t lines)
{
    if (ahead->in_order) {
        UNROLLED for (size_t i = 0; i < lines; i++)
            __builtin_prefetch((const void *)(ahead->block + i * LINE));
        ahead->block += ahead->share;
        return;
    }
    uintptr_t address = ahead->block + ahead->turn / 4 % BLOCK_GROUPS * ahead->share;
    UNROLLED for (size_t i = 0; i < lines; i++)
    {
        __builtin_prefetch((const void *)(address + i * LINE), 0, 2);
        __builtin_prefetch((const void *)((uintptr_t)input + (8 + i) * LINE));
    }
    ahead->turn += BLOCK_GROUPS + 1;
}

/* Output that is finished, but is still in working memory. */
struct queue {
    checksum written;
    const uint8_t *from, *end;
    uint8_t *to; /* This is aligned to a line whenever anything is queued. */
    bool bypass_cache;
};

/* Writes up to four lines, or none if fewer are queued. */
static INLINE void write_lines(struct queue *queue, size_t count)
{
    if (__builtin_expect(queue->end - queue->from < (ptrdiff_t)(count * LINE), 0))
        return;
    vector lines[4][VECTORS];
    queue->written = load_lines(lines, queue->from, count, queue->written);
    UNROLLED for (size_t k = 0; k < count; k++, queue->to += LINE)
    {
        if (__builtin_expect(queue->bypass_cache, 1)) {
            EACH_VECTOR (i)
                stream(queue->to + i * sizeof(vector), lines[k][i]);
        } else {
            __builtin_prefetch((const void *)((uintptr_t)queue->to + (size_t)2 * PAGE), 1);
            EACH_VECTOR (i)
                store(queue->to + i * sizeof(vector), lines[k][i]);
        }
    }
    queue->from += count * LINE;
}

static INLINE void write_whole_lines(struct queue *shared)
{
    struct queue queue = *shared;
    while (queue.end - queue.from >= LINE)
        write_lines(&queue, 1);
    *shared = queue;
}

static TARGET void write_bytes(struct queue *queue, size_t size)
{
    memcpy(queue->to, queue->from, size);
    queue->written = checksum_begin(crc32c(checksum_end(queue->written), queue->from, size));
    queue->from += size;
    queue->to += size;
}

/* Queues another buffer, which frees the last one. A last, partial line moves to the front of the new one. */
static LOOP void enqueue(struct queue *queue, uint8_t *bytes, size_t size)
{
    /* This has the processor look up the next pages of output, for which a store would otherwise wait. */
    for (size_t at = 0; at < size; at += PAGE)
        __builtin_prefetch((const void *)(((uintptr_t)queue->to + at) / PAGE * PAGE + (size_t)4 * PAGE), 0,
                           0);
    write_whole_lines(queue);
    size_t left = (size_t)(queue->end - queue->from), unaligned = -(uintptr_t)queue->to % LINE;
    if (left)
        memcpy(bytes - LINE, queue->end - LINE, LINE);
    queue->from = bytes - left;
    queue->end = bytes + size;
    if (unaligned)
        write_bytes(queue, MIN(unaligned, size));
}

static INLINE struct queue queue_begin(const struct exponent_pass *pass, uint32_t crc)
{
    const uint8_t *nothing = (const uint8_t *)pass->work + LINE;
    return (struct queue){checksum_begin(crc), nothing, nothing, pass->to, pass->bypass_cache};
}

/* Returns the checksum of all the output. */
static TARGET uint32_t queue_end(struct queue *queue, struct exponent_pass *pass)
{
    write_whole_lines(queue);
    write_bytes(queue, (size_t)(queue->end - queue->from));
    end_streams();
    pass->to = queue->to;
    return checksum_end(queue->written);
}

/*
 * This runs the statement with `width`, `bits` and `usual` as constants. In the usual case, prefetching is in
 * order, output bypasses the cache, and symbols have 8 bits. Knowing that frees enough registers to make a
 * loop a tenth faster.
 */
#define WITH_STRIP_CONSTANTS(code, queue, ...)                                                               \
    WITH_WIDTH((code)->width, WITH_BITS((code)->levels[0].bits,                                              \
                                        if (width > 1 && prefetch_to_first_level && (queue)->bypass_cache && \
                                            (code)->symbol_bits == 8) {                                      \
                                            const bool usual = true;                                         \
                                            __VA_ARGS__;                                                     \
                                        } else {                                                             \
                                            const bool usual = false;                                        \
                                            __VA_ARGS__;                                                     \
                                        }))

/* ---- One group ---- */

/* Rotates the elements of row k so that their symbols lie in byte k, or with `back` undoes that. */
static INLINE vector turn(vector v, size_t width, unsigned rotation, size_t k, bool back)
{
    typedef uint16_t halves __attribute__((vector_size(sizeof(vector))));
    unsigned bits = (back ? 8 * (unsigned)k - rotation : rotation - 8 * (unsigned)k) % (8 * (unsigned)width);
    if (width > 1)
        return rotate(v, width, bits);
    uint8_t low = (uint8_t)(0xff >> bits);
    return ((vector)((halves)v >> (int)bits) & low) |
           ((vector)((halves)v << (int)(8 - bits)) & (uint8_t)~low);
}

/* Exchanges byte k of each element between the first row and row k. */
static INLINE void exchange(vector *first, vector *row, size_t width, size_t k)
{
    typedef uint32_t words __attribute__((vector_size(sizeof(vector))));
    vector byte_k = (vector)((words){0} + ((width == 2 ? 0x00ff00ffU : 0xffU) << 8 * k));
    vector old_first = *first;
    *first = blend(byte_k, *row, old_first);
    *row = blend(byte_k, old_first, *row);
}

static INLINE void write_plane(const vector group[], unsigned bit, uint8_t **to)
{
    uint64_t plane = get_plane(group, bit);
    memcpy(*to, &plane, sizeof plane);
    *to += sizeof plane;
}

static INLINE uint64_t read_plane(vector group[], unsigned bit, const uint8_t **from)
{
    uint64_t plane;
    memcpy(&plane, *from, sizeof plane);
    add_plane(group, bit, *from);
    *from += sizeof plane;
    return plane;
}

/* Writes a group's codes and the symbols that escape, and advances both pointers. */
static INLINE void encode_group(const struct code_tables *tables, unsigned bits, const vector symbols[],
                                uint8_t **planes, uint8_t **escaped)
{
    vector codes[VECTORS];
    EACH_VECTOR (i)
        codes[i] = codes_of(tables, symbols[i]);
    uint64_t escapes = escapes_of(tables, symbols, codes);
    UNROLLED for (unsigned bit = 0; bit < bits; bit++) write_plane(codes, bit, planes);
    compact(symbols, escapes, *escaped);
    *escaped += __builtin_popcountll(escapes);
}

static INLINE void decode_group(const uint8_t *table, unsigned bits, const uint8_t **planes,
                                const uint8_t **escaped, vector symbols[])
{
    vector codes[VECTORS], hits[VECTORS];
    EACH_VECTOR (i)
        codes[i] = (vector){0};
    uint64_t escapes = read_plane(codes, 0, planes);
    UNROLLED for (unsigned bit = 1; bit < bits; bit++) escapes &= read_plane(codes, bit, planes);
    EACH_VECTOR (i)
        symbols[i] = symbols_of(table, codes[i]);
    EACH_VECTOR (i)
        hits[i] = (vector)(codes[i] == (uint8_t)((1 << bits) - 1));
    expand(symbols, escapes, hits, *escaped);
    *escaped += __builtin_popcountll(escapes);
}

/* ---- Encoding ---- */

struct encoder {
    struct queue queue;
    checksum raw;
    struct lookahead ahead;
    uint8_t *planes, *escaped; /* The current level writes here. */
    struct code_tables tables[LEVELS_MAX];
};

/* Writes the plain bytes of some groups, and codes their symbols in the first level. */
static INLINE void encode_strip_of(struct encoder *encoder, const struct exponent_code *code, size_t width,
                                   unsigned bits, bool usual, const uint8_t *raw, size_t groups,
                                   uint8_t *plain)
{
    struct queue queue = encoder->queue;
    struct lookahead ahead = {encoder->ahead.block, width * LINE, encoder->ahead.turn,
                              usual || prefetch_to_first_level};
    queue.bypass_cache |= usual;
    checksum sum = encoder->raw;
    uint8_t *planes = encoder->planes, *escaped = encoder->escaped;
    const unsigned rotation = code->rotation, symbol_bits = usual ? 8 : code->symbol_bits;
    for (const uint8_t *end = raw + groups * width * LINE; raw < end; raw += width * LINE) {
        prefetch(&ahead, raw, width);
        vector rows[4][VECTORS], symbols[VECTORS];
        sum = load_lines(rows, raw, width, sum);
        EACH_VECTOR (i)
            symbols[i] = turn(rows[0][i], width, rotation, 0, false);
        UNROLLED for (size_t k = 1; k < width; k++, plain += LINE)
        {
            EACH_VECTOR (i) {
                vector row = turn(rows[k][i], width, rotation, k, false);
                exchange(&symbols[i], &row, width, k);
                store(plain + i * sizeof(vector), row);
            }
        }
        if (__builtin_expect(symbol_bits < 8, width == 1)) {
            for (unsigned bit = symbol_bits; bit < 8; bit++)
                write_plane(symbols, bit, &plain);
            EACH_VECTOR (i)
                symbols[i] &= (uint8_t)((1 << symbol_bits) - 1);
        }
        encode_group(encoder->tables, bits, symbols, &planes, &escaped);
        write_lines(&queue, MAX(width - 1, 1));
    }
    encoder->queue = queue;
    encoder->raw = sum;
    encoder->ahead = ahead;
    encoder->planes = planes;
    encoder->escaped = escaped;
}

static LOOP void encode_strip(struct encoder *restrict encoder, const struct exponent_code *code,
                              const uint8_t *raw, size_t groups, uint8_t *plain)
{
    WITH_STRIP_CONSTANTS(code, &encoder->queue,
                         encode_strip_of(encoder, code, width, bits, usual, raw, groups, plain));
}

static INLINE void encode_level_of(struct encoder *encoder, size_t level, unsigned bits, const uint8_t *from,
                                   size_t count)
{
    struct queue queue = encoder->queue;
    uint8_t *planes = encoder->planes, *escaped = encoder->escaped;
    for (const uint8_t *end = from + count; from < end; from += GROUP_ELEMENTS) {
        vector symbols[VECTORS];
        EACH_VECTOR (i)
            symbols[i] = load(from + i * sizeof(vector));
        encode_group(&encoder->tables[level], bits, symbols, &planes, &escaped);
        write_lines(&queue, 1);
    }
    encoder->queue = queue;
    encoder->planes = planes;
    encoder->escaped = escaped;
}

static LOOP void encode_level(struct encoder *restrict encoder, const struct exponent_code *code,
                              size_t level, const uint8_t *from, size_t count)
{
    WITH_BITS(code->levels[level].bits, encode_level_of(encoder, level, bits, from, count));
}

/* Follows the first level with the later ones and the literals, and writes each level's count of escapes. */
static TARGET void finish_codes(struct encoder *encoder, const struct exponent_code *code, struct work *work,
                                uint8_t *counts)
{
    for (size_t level = 0; level < code->level_count; level++) {
        uint8_t *escaped = work->escaped[level % 2];
        uint16_t count = (uint16_t)(encoder->escaped - escaped);
        memcpy(counts + level * sizeof count, &count, sizeof count);
        if (level + 1 == code->level_count) {
            encoder->planes = mempcpy(encoder->planes, escaped, count);
        } else {
            /* The padding gets code 0. */
            memset(escaped + count, code->levels[level + 1].symbols[0], GROUP_ELEMENTS);
            encoder->escaped = work->escaped[(level + 1) % 2];
            encode_level(encoder, code, level + 1, escaped, count);
        }
    }
}

static INLINE bool enqueue_if_room(struct queue *queue, const uint8_t *limit, uint8_t *bytes, size_t size)
{
    bool fits = size <= (size_t)(limit - queue->to - (queue->end - queue->from));
    if (fits)
        enqueue(queue, bytes, size);
    return fits;
}

static TARGET bool encode_blocks(const struct exponent_code *code, struct exponent_pass *pass)
{
    struct work *work = pass->work;
    struct encoder encoder = {.queue = queue_begin(pass, pass->stored_crc32c), .raw = checksum_begin(0)};
    for (size_t level = 0; level < code->level_count; level++)
        code_tables_fill(&encoder.tables[level], &code->levels[level]);
    const size_t group_bytes = (size_t)code->width * GROUP_ELEMENTS, strip_groups = STRIP_BYTES / group_bytes;
    size_t groups_left = (size_t)(pass->from_end - pass->from) / group_bytes;
    bool fits = true;
    for (size_t blocks = 0, strips = 0; fits && groups_left; blocks++) {
        uint8_t *codes = work->codes[blocks % 2] + LINE;
        encoder.planes = codes + code->level_count * sizeof(uint16_t);
        encoder.escaped = work->escaped[0];
        encoder.ahead = (struct lookahead){.block = (uintptr_t)pass->from + BLOCK_GROUPS * group_bytes};
        for (size_t done = 0; fits && groups_left && done < BLOCK_GROUPS; done += strip_groups) {
            size_t groups = MIN(groups_left, strip_groups);
            uint8_t *strip = work->strips[strips++ % 2] + LINE;
            encode_strip(&encoder, code, pass->from, groups, strip);
            pass->from += groups * group_bytes;
            groups_left -= groups;
            fits = enqueue_if_room(&encoder.queue, pass->to_end, strip, groups * plain_bytes(code));
        }
        finish_codes(&encoder, code, work, codes);
        fits = fits && enqueue_if_room(&encoder.queue, pass->to_end, codes, (size_t)(encoder.planes - codes));
    }
    pass->raw_crc32c = checksum_end(encoder.raw);
    pass->stored_crc32c = queue_end(&encoder.queue, pass);
    return fits;
}

/* ---- Decoding ---- */

struct decoder {
    struct queue queue;
    const uint8_t *plain, *planes, *escaped; /* The current level reads here. */
    struct lookahead ahead;
};

/* Decodes the first level of a strip, and joins the symbols with their plain bytes. */
static INLINE void decode_strip_of(struct decoder *decoder, const struct exponent_code *code, size_t width,
                                   unsigned bits, bool usual, size_t size, uint8_t *raw)
{
    struct decoder d = *decoder;
    d.ahead.in_order = usual || prefetch_to_first_level;
    d.queue.bypass_cache |= usual;
    const unsigned rotation = code->rotation, symbol_bits = usual ? 8 : code->symbol_bits;
    for (const uint8_t *end = raw + size; raw < end; raw += width * LINE) {
        prefetch(&d.ahead, d.plain, width);
        vector symbols[VECTORS];
        decode_group(code->levels[0].symbols, bits, &d.planes, &d.escaped, symbols);
        const uint8_t *rows = d.plain;
        d.plain += (width - 1) * LINE;
        if (__builtin_expect(symbol_bits < 8, width == 1)) {
            EACH_VECTOR (i)
                symbols[i] &= (uint8_t)((1 << symbol_bits) - 1);
            for (unsigned bit = symbol_bits; bit < 8; bit++)
                read_plane(symbols, bit, &d.plain);
        }
        UNROLLED for (size_t k = 1; k < width; k++)
        {
            EACH_VECTOR (i) {
                vector row = load(rows + (k - 1) * LINE + i * sizeof(vector));
                exchange(&symbols[i], &row, width, k);
                store(raw + k * LINE + i * sizeof(vector), turn(row, width, rotation, k, true));
            }
        }
        EACH_VECTOR (i)
            store(raw + i * sizeof(vector), turn(symbols[i], width, rotation, 0, true));
        write_lines(&d.queue, width);
    }
    *decoder = d;
}

static LOOP void decode_strip(struct decoder *decoder, const struct exponent_code *restrict code, size_t size,
                              uint8_t *raw)
{
    WITH_STRIP_CONSTANTS(code, &decoder->queue,
                         decode_strip_of(decoder, code, width, bits, usual, size, raw));
}

static INLINE void decode_level_of(struct decoder *decoder, const uint8_t *table, unsigned bits, size_t count,
                                   uint8_t *to)
{
    struct decoder d = *decoder;
    for (const uint8_t *end = to + count; to < end; to += GROUP_ELEMENTS) {
        vector symbols[VECTORS];
        decode_group(table, bits, &d.planes, &d.escaped, symbols);
        EACH_VECTOR (i)
            store(to + i * sizeof(vector), symbols[i]);
        write_lines(&d.queue, 1);
    }
    *decoder = d;
}

static LOOP void decode_level(struct decoder *decoder, const struct code_level *restrict level, size_t count,
                              uint8_t *to)
{
    WITH_BITS(level->bits, decode_level_of(decoder, level->symbols, bits, count, to));
}

/* Level l has counts[l] symbols, and its planes begin at starts[l]. The literals count as one more level. */
struct block_layout {
    size_t counts[LEVELS_MAX + 1];
    const uint8_t *starts[LEVELS_MAX + 1];
};

/* Advances the input past a block. Returns false if it is cut short, or would outgrow the working memory. */
static INLINE bool take_block(const struct exponent_code *code, size_t groups, struct exponent_pass *pass,
                              struct block_layout *block)
{
    size_t available = (size_t)(pass->from_end - pass->from), counts_at = groups * plain_bytes(code);
    size_t size = counts_at + code->level_count * sizeof(uint16_t);
    block->counts[0] = groups * GROUP_ELEMENTS;
    for (size_t level = 0; level < code->level_count; level++) {
        if (size > available)
            return false;
        uint16_t escapes;
        memcpy(&escapes, pass->from + counts_at + level * sizeof escapes, sizeof escapes);
        if (escapes > BLOCK_ELEMENTS)
            return false;
        block->counts[level + 1] = escapes;
        block->starts[level] = pass->from + size;
        size += groups_of(block->counts[level]) * code->levels[level].bits * PLANE_BYTES;
    }
    if (size + block->counts[code->level_count] > available)
        return false;
    block->starts[code->level_count] = pass->from + size;
    pass->from += size + block->counts[code->level_count];
    return true;
}

/*
 * Decodes the levels from the last to the first. A level with more escapes than its count reads stale
 * symbols, but stays within the working memory, and is then refused.
 */
static INLINE bool decode_block(struct decoder *decoder, const struct exponent_code *code,
                                const struct block_layout *block, struct work *work, size_t *strips)
{
    size_t last = code->level_count;
    memcpy(work->escaped[last % 2], block->starts[last], block->counts[last]);
    for (size_t level = last - 1; level > 0; level--) {
        decoder->planes = block->starts[level];
        decoder->escaped = work->escaped[(level + 1) % 2];
        decode_level(decoder, &code->levels[level], block->counts[level], work->escaped[level % 2]);
        if (decoder->escaped != work->escaped[(level + 1) % 2] + block->counts[level + 1])
            return false;
    }
    decoder->planes = block->starts[0];
    decoder->escaped = work->escaped[1];
    for (size_t left = block->counts[0] * code->width; left;) {
        size_t size = MIN(left, STRIP_BYTES);
        uint8_t *strip = work->strips[++*strips % 2] + LINE;
        decode_strip(decoder, code, size, strip);
        enqueue(&decoder->queue, strip, size);
        left -= size;
    }
    return decoder->escaped == work->escaped[1] + block->counts[1];
}

static TARGET bool decode_blocks(const struct exponent_code *code, struct exponent_pass *pass)
{
    struct decoder decoder = {.queue = queue_begin(pass, 0)};
    size_t groups_left = (size_t)(pass->to_end - pass->to) / code->width / GROUP_ELEMENTS;
    for (size_t strips = 0; groups_left;) {
        size_t groups = MIN(groups_left, BLOCK_GROUPS);
        struct block_layout block;
        decoder.plain = pass->from;
        if (!take_block(code, groups, pass, &block))
            break;
        /* The next block's codes lie at its end but are read first, so prefetching begins further on. */
        decoder.ahead = (struct lookahead){.block = (uintptr_t)pass->from + PAGE,
                                           .share = (size_t)(pass->from - decoder.plain) / BLOCK_GROUPS + 1};
        if (!decode_block(&decoder, code, &block, pass->work, &strips))
            break;
        groups_left -= groups;
    }
    pass->raw_crc32c = queue_end(&decoder.queue, pass);
    return !groups_left;
}
