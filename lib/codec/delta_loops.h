/*
 * The loops of differences, written once for all processors. Each path's file defines the following, and then
 * includes this one, which gives it `encode` and `apply`. A mask has a bit for each of a group's 64 elements.
 *
 *   TARGET                              the attribute of functions that use the path's instructions
 *   differing(a, b, width)              gives the mask of the elements in which two groups differ
 *   find_above(group, width, limits, masks)  gives, for each limit, the mask of the keys above it
 *   extract(bits, mask)                 gathers the masked bits at the low end
 *   deposit(bits, mask)                 spreads the low bits over the mask
 *   list_bits(bits, first, to)          writes first + i for each set bit i, and may clobber 64 numbers
 */
#include "base/size.h"

#define EACH_CLASS(c) UNROLLED for (size_t c = 0; c < CLASSES; c++)
/* Each hot loop is a function of its own, so that its variables all fit in registers. */
#define LOOP __attribute__((noinline)) TARGET

enum { ORDER_SAMPLE = 64, ORDER_MAX = 24, PREFETCH_BYTES = 8192 };

static INLINE size_t ones(uint64_t bits)
{
    return (size_t)__builtin_popcountll(bits);
}

static INLINE uint64_t low_bits(uint64_t bits, size_t count)
{
    return bits & ((UINT64_C(1) << count) - 1);
}

static INLINE size_t highest_bit(uint64_t bits)
{
    return (size_t)(63 - __builtin_clzll(bits));
}

static INLINE size_t list_bitmap(const uint64_t *bitmap, size_t words, uint32_t *to)
{
    size_t count = 0;
    for (size_t i = 0; i < words; i++) {
        uint64_t bits = bitmap[i];
        list_bits(bits, (uint32_t)(64 * i), to + count);
        count += ones(bits);
    }
    return count;
}

/* ---- Lists of numbers ---- */

struct bit_writer {
    uint8_t *to;
    uint64_t pending;
    size_t count; /* Fewer than 8 bits are pending. */
};

/* Takes at most 56 bits. */
static INLINE void put_bits(struct bit_writer *writer, uint64_t bits, size_t count)
{
    writer->pending |= bits << writer->count;
    memcpy(writer->to, &writer->pending, sizeof writer->pending);
    count += writer->count;
    writer->to += count / 8;
    writer->pending >>= count & 56;
    writer->count = count % 8;
}

static INLINE size_t best_order(const uint32_t *numbers, size_t count)
{
    size_t order = 0, stride = count / ORDER_SAMPLE + 1;
    for (size_t least = SIZE_MAX; order <= ORDER_MAX; order++) {
        size_t cost = 0;
        for (size_t i = 0; i < count; i += stride)
            cost += 2 * highest_bit(numbers[i] + (UINT64_C(1) << order)) - order;
        if (cost > least)
            break;
        least = cost;
    }
    return order - 1;
}

static LOOP void put_list(struct bit_writer *shared, const uint32_t *numbers, size_t count)
{
    if (!count)
        return;
    struct bit_writer writer = *shared;
    size_t order = best_order(numbers, count);
    uint64_t bias = UINT64_C(1) << order;
    put_bits(&writer, order, ORDER_BITS);
    for (size_t i = 0; i < count; i++) {
        size_t extra = highest_bit(numbers[i] + bias) - order;
        put_bits(&writer, UINT64_C(1) << extra, extra + 1);
    }
    for (size_t i = 0; i < count; i++) {
        size_t length = highest_bit(numbers[i] + bias);
        put_bits(&writer, low_bits(numbers[i] + bias, length), length);
    }
    *shared = writer;
}

/* Writes a set of ascending numbers, and leaves their gaps in their place. */
static INLINE void put_set(struct bit_writer *writer, uint32_t *members, size_t count)
{
    for (size_t i = count; i-- > 1;)
        members[i] -= members[i - 1] + 1;
    put_bits(writer, count, COUNT_BITS);
    put_list(writer, members, count);
}

struct bit_reader {
    const uint8_t *from;
    size_t at, end; /* These count bits. A reader that has passed its end has failed, and yields zeros. */
};

/* Gives at least 57 bits. */
static INLINE uint64_t bits_at(const uint8_t *from, size_t at)
{
    return load_word(from + at / 8) >> at % 8;
}

static INLINE uint64_t take_bits(struct bit_reader *reader, size_t count)
{
    size_t at = reader->at;
    reader->at += count;
    return reader->at > reader->end ? 0 : low_bits(bits_at(reader->from, at), count);
}

static LOOP bool take_list(struct bit_reader *reader, uint32_t *numbers, size_t count)
{
    if (!count)
        return true;
    size_t order = take_bits(reader, ORDER_BITS), found = 0;
    const uint8_t *from = reader->from;
    for (size_t at = reader->at; found < count; at += 56) {
        if (at >= reader->end)
            return false;
        uint64_t bits = low_bits(bits_at(from, at), 56);
        list_bits(bits, (uint32_t)at, numbers + found);
        found += ones(bits);
    }
    size_t start = reader->at, at = numbers[count - 1] + 1, lengths = 0;
    /* The lengths add up to this, so the loop needs no check of the end. */
    reader->at = at + (at - start - count) + count * order;
    if (reader->at > reader->end)
        return false;
    uint32_t bias = 1U << order;
    for (size_t i = 0; i < count; i++) {
        size_t length = numbers[i] - start + order;
        start = numbers[i] + 1;
        lengths |= length;
        uint64_t top = UINT64_C(1) << length % 64;
        numbers[i] = (uint32_t)((bits_at(from, at) & (top - 1)) + top) - bias;
        at += length;
    }
    return lengths < 32;
}

/* Reads a set whose members must be below `bound`. */
static INLINE bool take_set(struct bit_reader *reader, uint32_t *members, size_t *count, size_t bound)
{
    size_t total = *count = take_bits(reader, COUNT_BITS);
    if (total > MIN(bound, CHANGES_MAX) || !take_list(reader, members, total))
        return false;
    uint64_t next = 0;
    for (size_t i = 0; i < total; i++) {
        next += (uint64_t)members[i] + 1;
        members[i] = (uint32_t)next - 1;
    }
    return next <= bound;
}

/* ---- A class's changes ---- */

static INLINE uint32_t magnitude(uint32_t step)
{
    return step >> 31 ? -step : step;
}

static LOOP void put_class(struct bit_writer *writer, struct delta_work *work, size_t c, size_t members)
{
    uint32_t *numbers = work->numbers, *steps = work->steps[c];
    size_t count = list_bitmap(work->bitmaps[c], (members + 63) / 64, numbers), large = 0;
    put_set(writer, numbers, count);
    for (size_t first = 0; first < count; first += 32) {
        uint64_t signs = 0;
        size_t end = MIN(first + 32, count);
        for (size_t i = first; i < end; i++) {
            uint32_t step = steps[i], size = magnitude(step);
            signs |= (uint64_t)(step >> 31) << i % 32;
            numbers[large] = (uint32_t)i;
            steps[large] = size - 2;
            large += size > 1;
        }
        put_bits(writer, signs, end - first);
    }
    put_set(writer, numbers, large);
    put_list(writer, steps, large);
}

/* Fills the class's bitmap and steps. `needed` is the least number of elements that the class must have. */
static LOOP bool take_class(struct bit_reader *reader, struct delta_work *work, size_t c, size_t elements,
                            size_t *needed)
{
    uint32_t *numbers = work->numbers, *steps = work->steps[c];
    uint64_t *bitmap = work->bitmaps[c];
    size_t count, large;
    if (!take_set(reader, numbers, &count, elements))
        return false;
    *needed = count ? numbers[count - 1] + 1 : 0;
    memset(bitmap, 0, (elements / 64 + 3) * sizeof *bitmap);
    for (size_t i = 0; i < count; i++)
        bitmap[numbers[i] / 64] |= UINT64_C(1) << numbers[i] % 64;

    size_t signs = reader->at;
    reader->at += count;
    if (!take_set(reader, numbers, &large, count) || reader->at > reader->end)
        return false;
    for (size_t first = 0; first < count; first += 32) {
        uint32_t negative = (uint32_t)bits_at(reader->from, signs + first);
        for (uint32_t i = 0; i < 32; i++)
            steps[first + i] = -(negative >> i & 1) | 1;
    }
    if (!take_list(reader, work->sizes, large))
        return false;
    for (size_t i = 0; i < large; i++)
        steps[numbers[i]] *= work->sizes[i] + 2;
    return true;
}

/* ---- The pass over the elements ---- */

struct walk {
    struct delta_work *work;
    struct delta_header header;
    size_t members[CLASSES]; /* So many elements of each class have gone by. */
    uint32_t *next_step[CLASSES];
    uint8_t class_by_key[256];
};

static INLINE void walk_begin(struct walk *walk, const struct delta_pass *pass)
{
    *walk = (struct walk){.work = pass->work, .header = pass->header};
    EACH_CLASS(c)
    walk->next_step[c] = pass->work->steps[c];
    for (size_t c = 1; c < CLASSES; c++) {
        size_t first = pass->header.limits[c - 1] + 1U;
        memset(walk->class_by_key + first, (int)c, 256 - first);
    }
}

static INLINE void find_classes(const uint8_t *group, size_t width, const uint8_t *limits, uint64_t *masks)
{
    masks[0] = UINT64_MAX;
    find_above(group, width, limits, masks + 1);
    UNROLLED for (size_t c = 0; c + 1 < CLASSES; c++) masks[c] ^= masks[c + 1];
}

static INLINE void prefetch_group(const uint8_t *group, size_t width)
{
    UNROLLED for (size_t i = 0; i < width; i++)
        __builtin_prefetch((const void *)((uintptr_t)group + PREFETCH_BYTES + i * LINE), 0, 2);
}

static INLINE uint8_t *padded(uint8_t *buffer, const uint8_t *strip, size_t size, size_t width)
{
    memset(mempcpy(buffer, strip, size), 0, -size % (GROUP_ELEMENTS * width));
    return buffer;
}

/* Returns the number of changes. */
static INLINE size_t compare_strip(struct walk *walk, const uint8_t *base, const uint8_t *raw, size_t groups,
                                   size_t width)
{
    struct delta_work *work = walk->work;
    struct delta_header header = walk->header;
    size_t members[CLASSES];
    EACH_CLASS(c)
    members[c] = walk->members[c];
    for (size_t g = 0; g < groups; g++) {
        size_t offset = g * GROUP_ELEMENTS * width;
        prefetch_group(base + offset, width);
        prefetch_group(raw + offset, width);
        uint64_t masks[CLASSES], changed = differing(base + offset, raw + offset, width);
        find_classes(base + offset, width, header.limits, masks);
        work->changed[g] = changed;
        EACH_CLASS(c)
        {
            uint64_t bits = extract(changed, masks[c]), *word = &work->bitmaps[c][members[c] / 64];
            word[0] |= bits << members[c] % 64;
            word[1] = bits >> 1 >> ~members[c] % 64;
            members[c] += ones(masks[c]);
        }
    }
    EACH_CLASS(c)
    walk->members[c] = members[c];
    size_t count = list_bitmap(work->changed, groups, work->places), unused = 32 - 8 * width;
    for (size_t i = 0; i < count; i++) {
        uint32_t old = element_at(base, work->places[i], width);
        uint32_t step = element_at(raw, work->places[i], width) - old;
        *walk->next_step[walk->class_by_key[key_of(old, width)]]++ =
            (uint32_t)((int32_t)(step << unused) >> unused);
    }
    return count;
}

static INLINE void change_strip(struct walk *walk, uint8_t *raw, size_t groups, size_t width)
{
    struct delta_work *work = walk->work;
    struct delta_header header = walk->header;
    size_t members[CLASSES];
    EACH_CLASS(c)
    members[c] = walk->members[c];
    for (size_t g = 0; g < groups; g++) {
        const uint8_t *group = raw + g * GROUP_ELEMENTS * width;
        prefetch_group(group, width);
        uint64_t masks[CLASSES], changed = 0;
        find_classes(group, width, header.limits, masks);
        EACH_CLASS(c)
        {
            const uint64_t *word = &work->bitmaps[c][members[c] / 64];
            changed |= deposit(word[0] >> members[c] % 64 | word[1] << 1 << ~members[c] % 64, masks[c]);
            members[c] += ones(masks[c]);
        }
        work->changed[g] = changed;
    }
    EACH_CLASS(c)
    walk->members[c] = members[c];
    size_t count = list_bitmap(work->changed, groups, work->places);
    for (size_t i = 0; i < count; i++) {
        size_t place = work->places[i];
        uint32_t element = element_at(raw, place, width);
        element += *walk->next_step[walk->class_by_key[key_of(element, width)]]++;
        memcpy(raw + place * width, &element, width);
    }
}

#define FOR_WIDTH(width, function, ...)                                                                      \
    ((width) == 2   ? function(__VA_ARGS__, 2)                                                               \
     : (width) == 4 ? function(__VA_ARGS__, 4)                                                               \
                    : function(__VA_ARGS__, 1))

static LOOP bool encode(struct delta_pass *pass, const uint8_t *base, const uint8_t *raw)
{
    struct delta_work *work = pass->work;
    struct walk walk;
    walk_begin(&walk, pass);
    EACH_CLASS(c)
    work->bitmaps[c][0] = 0;
    size_t width = pass->header.width, group_size = GROUP_ELEMENTS * width, changes = 0;
    for (size_t at = 0; at < pass->size; at += STRIP_ELEMENTS * width) {
        size_t size = MIN(STRIP_ELEMENTS * width, pass->size - at);
        const uint8_t *old = size % group_size ? padded(work->padded[0], base + at, size, width) : base + at;
        const uint8_t *now = size % group_size ? padded(work->padded[1], raw + at, size, width) : raw + at;
        changes += FOR_WIDTH(width, compare_strip, &walk, old, now, (size + group_size - 1) / group_size);
        if (changes > CHANGES_MAX)
            return false;
        pass->raw_crc32c = crc32c(pass->raw_crc32c, now, size);
    }
    struct bit_writer writer = {.to = work->stored};
    for (size_t c = 0; c < CLASSES; c++)
        put_class(&writer, work, c, walk.members[c]);
    pass->stored_size = (size_t)(writer.to - work->stored) + (writer.count > 0);
    return true;
}

static LOOP bool apply(struct delta_pass *pass, uint8_t *raw)
{
    struct delta_work *work = pass->work;
    size_t width = pass->header.width, group_size = GROUP_ELEMENTS * width, needed[CLASSES];
    struct bit_reader reader = {work->stored, 0, 8 * pass->stored_size};
    for (size_t c = 0; c < CLASSES; c++)
        if (!take_class(&reader, work, c, pass->size / width, &needed[c]))
            return false;
    if (reader.end - reader.at >= 8 || bits_at(reader.from, reader.at))
        return false;
    struct walk walk;
    walk_begin(&walk, pass);
    for (size_t at = 0; at < pass->size; at += STRIP_ELEMENTS * width) {
        size_t size = MIN(STRIP_ELEMENTS * width, pass->size - at);
        uint8_t *strip = size % group_size ? padded(work->padded[0], raw + at, size, width) : raw + at;
        FOR_WIDTH(width, change_strip, &walk, strip, (size + group_size - 1) / group_size);
        pass->raw_crc32c = crc32c(pass->raw_crc32c, strip, size);
        if (strip != raw + at)
            memcpy(raw + at, strip, size);
    }
    /* The padding was counted in the first class. */
    walk.members[0] -= -pass->size % group_size / width;
    for (size_t c = 0; c < CLASSES; c++)
        if (walk.members[c] < needed[c])
            return false;
    return true;
}
