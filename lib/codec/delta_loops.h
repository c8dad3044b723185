/*
 * The loops of differences, written once for all processors. Each path's file defines the following, and then
 * includes this one, which gives it `encode` and `apply`. A mask has a bit for each of a group's 64 elements.
 *
 *   TARGET                              the attribute of functions that use the path's instructions
 *   differing(a, b, width)              gives the mask of the elements in which two groups differ
 *   find_above(group, width, limits, masks)  gives, for each limit, the mask of the keys above it
 *   list_bits(bits, first, to)          writes first + i for each set bit i, and may clobber 64 numbers
 *   nth_bit(bits, n)                    gives the place of the set bit that has n set bits below it
 *   lanes                               a vector of 32-bit numbers
 *   words_at(from, places)              gives the 32 bits at each of these places, which count bits. A place
 *                                       is 0 to 31 past the one before, or else the result may be anything
 *   struct tally, tally_of, locate      as in delta_tally.h, which a path may include
 *
 * It also includes one of the checksum_*.h files.
 */
#include "base/size.h"
#include "codec/checksum_lines.h"

#define EACH_CLASS(c) UNROLLED for (size_t c = 0; c < CLASSES; c++)
/* Each hot loop is a function of its own, so that its variables all fit in registers. */
#define LOOP __attribute__((noinline)) TARGET

enum { ORDER_SAMPLE = 64, ORDER_MAX = 24, PREFETCH_BYTES = 8192 };
enum { SAMPLE_GROUPS = 256, SAMPLE_GROUPS_MIN = 16, SAMPLE_CHANGES = 96 };

static INLINE size_t ones(uint64_t bits)
{
    return (size_t)__builtin_popcountll(bits);
}

static INLINE uint64_t low_bits(uint64_t bits, size_t count)
{
    return bits & ((UINT64_C(1) << count) - 1);
}

static INLINE uint32_t highest_bit(uint32_t bits)
{
    return (uint32_t)(31 - __builtin_clz(bits));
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
            cost += 2 * (size_t)highest_bit(numbers[i] + (1U << order)) - order;
        if (cost > least)
            break;
        least = cost;
    }
    return order - 1;
}

/* This writes up to a group of codes. It joins them in fours, which the compiler does with vectors. */
static INLINE void put_codes(struct bit_writer *writer, const uint32_t *codes, const uint32_t *lengths,
                             size_t count)
{
    uint32_t pairs[GROUP_ELEMENTS / 2], pair_lengths[GROUP_ELEMENTS / 2], longest = 0;
    uint64_t fours[GROUP_ELEMENTS / 4], four_lengths[GROUP_ELEMENTS / 4];
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        pairs[i] = codes[2 * i] | codes[2 * i + 1] << lengths[2 * i] % 32;
        pair_lengths[i] = lengths[2 * i] + lengths[2 * i + 1];
        longest = MAX(longest, pair_lengths[i]);
    }
    if (count < GROUP_ELEMENTS || longest > 28) {
        for (size_t i = 0; i < count; i++)
            put_bits(writer, codes[i], lengths[i]);
        return;
    }
    for (size_t i = 0; i < COUNT_OF(fours); i++) {
        fours[i] = pairs[2 * i] | (uint64_t)pairs[2 * i + 1] << (uint64_t)pair_lengths[2 * i];
        four_lengths[i] = pair_lengths[2 * i] + pair_lengths[2 * i + 1];
    }
    UNROLLED for (size_t i = 0; i < COUNT_OF(fours); i++) put_bits(writer, fours[i], four_lengths[i]);
}

static LOOP void put_list(struct bit_writer *shared, const uint32_t *numbers, size_t count)
{
    if (!count)
        return;
    struct bit_writer writer = *shared;
    uint32_t order = (uint32_t)best_order(numbers, count), bias = 1U << order;
    uint32_t codes[GROUP_ELEMENTS], lengths[GROUP_ELEMENTS];
    put_bits(&writer, order, ORDER_BITS);
    for (size_t first = 0; first < count; first += GROUP_ELEMENTS) {
        for (size_t i = 0; i < GROUP_ELEMENTS; i++) {
            uint32_t zeros = highest_bit((numbers[first + i] + bias) | bias) - order;
            codes[i] = 1U << zeros;
            lengths[i] = zeros + 1;
        }
        put_codes(&writer, codes, lengths, MIN(count - first, GROUP_ELEMENTS));
    }
    for (size_t first = 0; first < count; first += GROUP_ELEMENTS) {
        for (size_t i = 0; i < GROUP_ELEMENTS; i++) {
            lengths[i] = highest_bit((numbers[first + i] + bias) | bias);
            codes[i] = numbers[first + i] + bias - (1U << lengths[i]);
        }
        put_codes(&writer, codes, lengths, MIN(count - first, GROUP_ELEMENTS));
    }
    *shared = writer;
}

static INLINE void put_set(struct bit_writer *writer, const uint32_t *restrict members, size_t count,
                           uint32_t *restrict gaps)
{
    gaps[0] = members[0];
    for (size_t first = 1; first < count; first += GROUP_ELEMENTS)
        for (size_t i = 0; i < GROUP_ELEMENTS; i++)
            gaps[first + i] = members[first + i] - members[first + i - 1] - 1;
    put_bits(writer, count, COUNT_BITS);
    put_list(writer, gaps, count);
}

enum { LANES = sizeof(lanes) / sizeof(uint32_t) };

static INLINE lanes load_lanes(const void *from)
{
    lanes numbers;
    memcpy(&numbers, from, sizeof numbers);
    return numbers;
}

static INLINE void store_lanes(void *to, lanes numbers)
{
    memcpy(to, &numbers, sizeof numbers);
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

/* Writes the places of the next `count` ones. It may go on to the end of a word. */
static INLINE bool find_ones(const struct bit_reader *reader, uint32_t *places, size_t count)
{
    const uint8_t *from = reader->from;
    for (size_t at = reader->at, end = reader->end, found = 0; found < count; at += 56) {
        if (at >= end)
            return false;
        uint64_t bits = low_bits(bits_at(from, at), 56);
        list_bits(bits, (uint32_t)at, places + found);
        found += ones(bits);
    }
    return true;
}

/* The place of a number's one tells where its value lies, so no number waits for the one before it. Each is
 * increased by `extra`. */
static LOOP bool take_list(struct bit_reader *reader, uint32_t *numbers, size_t count, uint32_t extra)
{
    if (!count)
        return true;
    uint32_t order = (uint32_t)take_bits(reader, ORDER_BITS), start = (uint32_t)reader->at;
    /* At first `numbers` holds the places of the ones, after that of an imagined one before the list. */
    numbers[0] = start - 1;
    if (!find_ones(reader, numbers + 1, count))
        return false;
    uint32_t values = numbers[count] + 1;
    /* The lengths add up to this, so the loop needs no check of the end. */
    reader->at = values + (values - start - count) + count * order;
    if (reader->at > reader->end)
        return false;
    const uint8_t *from = reader->from;
    lanes numbering, all_lengths = {0}, one = (lanes){0} + 1;
    for (uint32_t i = 0; i < LANES; i++)
        numbering[i] = i;
    /* The last vector overhangs the list. Adjacent places there give lengths of `order`, which are valid. */
    store_lanes(numbers + count + 1, numbering + values);
    /* A value begins after the zeros of the numbers before it, and `order` more bits for each of them. */
    lanes shifts = numbering * (order - 1) + (values - start + 1);
    for (size_t i = 0; i < count; i += LANES, shifts += LANES * (order - 1)) {
        lanes before = load_lanes(numbers + i), lengths = load_lanes(numbers + i + 1) - before + (order - 1);
        lanes tops = one << lengths % 32;
        all_lengths |= lengths;
        store_lanes(numbers + i,
                    (words_at(from, before + shifts) & (tops - 1)) + tops + (extra - (1U << order)));
    }
    uint32_t lengths = 0;
    for (size_t i = 0; i < LANES; i++)
        lengths |= all_lengths[i];
    return lengths < 32;
}

/* Reads a set of at most `bound` members, and gives how far each is past the one before. The first counts
 * from -1. */
static INLINE bool take_gaps(struct bit_reader *reader, uint32_t *gaps, size_t *count, size_t bound)
{
    *count = take_bits(reader, COUNT_BITS);
    return *count <= MIN(bound, CHANGES_MAX) && take_list(reader, gaps, *count, 1);
}

/* ---- A class's changes ---- */

static LOOP void put_class(struct bit_writer *writer, struct delta_work *work, size_t c, size_t count)
{
    uint32_t *steps = work->classes[c].steps, *large = work->classes[c].ranks;
    size_t large_count = 0;
    put_set(writer, work->classes[c].ranks, count, work->numbers);
    for (size_t first = 0; first < count; first += GROUP_ELEMENTS) {
        uint32_t sizes[GROUP_ELEMENTS], units[GROUP_ELEMENTS];
        for (size_t i = 0; i < GROUP_ELEMENTS; i++) {
            sizes[i] = steps[first + i] >> 31 ? -steps[first + i] : steps[first + i];
            units[i] = 1;
        }
        size_t now = MIN(count - first, GROUP_ELEMENTS);
        uint64_t present = UINT64_MAX >> (GROUP_ELEMENTS - now);
        uint64_t signs = differing((void *)sizes, (void *)&steps[first], 4) & present;
        uint64_t are_large = differing((void *)sizes, (void *)units, 4) & present;
        put_bits(writer, low_bits(signs, 32), MIN(now, 32));
        put_bits(writer, signs >> 32, now - MIN(now, 32));
        memcpy(&steps[first], sizes, sizeof sizes);
        list_bits(are_large, (uint32_t)first, large + large_count);
        large_count += ones(are_large);
    }
    put_set(writer, large, large_count, work->numbers);
    for (size_t i = 0; i < large_count; i++)
        work->numbers[i] = steps[large[i]] - 2;
    put_list(writer, work->numbers, large_count);
}

/* Fills the class's ranks and steps. `needed` is the least number of elements that the class must have. */
static LOOP bool take_class(struct bit_reader *reader, struct delta_work *work, size_t c, size_t elements,
                            size_t *needed)
{
    uint32_t *numbers = work->numbers, *sizes = work->sizes;
    uint32_t *steps = work->classes[c].steps, *ranks = work->classes[c].ranks;
    size_t count, large;
    if (!take_gaps(reader, ranks, &count, elements))
        return false;
    uint64_t last = UINT64_MAX;
    UNROLLED for (uint32_t *rank = ranks; rank < ranks + count; rank++) *rank = (uint32_t)(last += *rank);
    if ((*needed = last + 1) > elements)
        return false;
    /* These ranks lie in no strip, so `locate` stops at them. */
    memset(ranks + count, 0xff, RANKS_AT_ONCE * sizeof *ranks);

    size_t signs = reader->at;
    reader->at += count;
    if (!take_gaps(reader, numbers, &large, count) || reader->at > reader->end)
        return false;
    for (size_t first = 0; first < count; first += 32) {
        uint32_t negative = (uint32_t)bits_at(reader->from, signs + first);
        for (uint32_t i = 0; i < 32; i++)
            steps[first + i] = -(negative >> i & 1) | 1;
    }
    if (!take_list(reader, sizes, large, 2))
        return false;
    for (uint64_t i = 0, change = UINT64_MAX; i < large; i++) {
        if ((change += numbers[i]) >= count)
            return false;
        steps[change] *= sizes[i];
    }
    return true;
}

/* ---- The pass over the elements ---- */

struct walk {
    checksum sum;
    bool is_summed; /* The reader has been asked for a checksum. */
    bool is_behind; /* The reader has changed a strip, and checksums it while it works on the next. */
    struct delta_work *work;
    struct delta_header header;
    uint64_t members[CLASSES];    /* So many elements of each class have gone by. */
    uint32_t *next_step[CLASSES]; /* The rank of the same change lies LIST_ROOM numbers further on. */
    uint8_t class_by_key[256];
};

static INLINE void walk_begin(struct walk *walk, const struct delta_pass *pass)
{
    *walk = (struct walk){.sum = checksum_begin(0), .work = pass->work, .header = pass->header};
    EACH_CLASS(c)
    walk->next_step[c] = pass->work->classes[c].steps;
    for (size_t c = 1; c < CLASSES; c++) {
        size_t first = pass->header.limits[c - 1] + 1U;
        memset(walk->class_by_key + first, (int)c, 256 - first);
    }
}

/* A strip counts the steps of all classes in one register, with 16 bits for each. */
static INLINE uint32_t *take_step(const struct walk *walk, size_t c, uint64_t *taken)
{
    uint32_t *step = walk->next_step[c] + (uint16_t)(*taken >> 16 * c);
    *taken += UINT64_C(1) << 16 * c;
    return step;
}

static INLINE void pass_steps(struct walk *walk, uint64_t taken)
{
    EACH_CLASS(c)
    walk->next_step[c] += (uint16_t)(taken >> 16 * c);
}

static INLINE void find_classes(const uint8_t *group, size_t width, const uint8_t *limits, uint64_t *masks)
{
    masks[0] = UINT64_MAX;
    find_above(group, width, limits, masks + 1);
    UNROLLED for (size_t c = 0; c + 1 < CLASSES; c++) masks[c] ^= masks[c + 1];
}

static INLINE void prefetch_group(uintptr_t group, size_t width)
{
    UNROLLED for (size_t i = 0; i < width; i++) __builtin_prefetch((const void *)(group + i * LINE));
}

/* Returns the number of changes. */
static INLINE size_t compare_strip(struct walk *walk, const uint8_t *base, const uint8_t *raw, size_t groups,
                                   size_t width)
{
    struct delta_work *work = walk->work;
    struct delta_header header = walk->header;
    uint64_t members[CLASSES], masks[WRITE_GROUPS][CLASSES], before[WRITE_GROUPS][CLASSES];
    uint64_t taken = 0;
    size_t count = 0, unused = 32 - 8 * width;
    checksum sum = walk->sum;
    for (size_t g = 0; g < groups; g++) {
        size_t offset = g * GROUP_ELEMENTS * width;
        prefetch_group((uintptr_t)base + offset + PREFETCH_BYTES, width);
        prefetch_group((uintptr_t)raw + offset + PREFETCH_BYTES, width);
        uint64_t changed = differing(base + offset, raw + offset, width);
        find_classes(base + offset, width, header.limits, masks[g]);
        list_bits(changed, (uint32_t)(g * GROUP_ELEMENTS), work->strip.places + count);
        count += ones(changed);
        sum = checksum_lines(sum, raw + offset, width);
    }
    walk->sum = sum;
    UNROLLED for (size_t c = 0; c < CLASSES; c++) members[c] = walk->members[c];
    for (size_t g = 0; g < groups; g++) {
        EACH_CLASS(c)
        {
            before[g][c] = members[c];
            members[c] += ones(masks[g][c]);
        }
    }
    UNROLLED for (size_t c = 0; c < CLASSES; c++) walk->members[c] = members[c];
    for (size_t i = 0; i < count; i++) {
        size_t place = work->strip.places[i], g = place / GROUP_ELEMENTS;
        uint32_t old = element_at(base, place, width), step = element_at(raw, place, width) - old;
        size_t c = walk->class_by_key[key_of(old, width)];
        uint32_t *next = take_step(walk, c, &taken);
        next[0] = (uint32_t)((int32_t)(step << unused) >> unused);
        next[LIST_ROOM] = (uint32_t)(before[g][c] + ones(low_bits(masks[g][c], place % GROUP_ELEMENTS)));
    }
    pass_steps(walk, taken);
    return count;
}

/* Gives each class's mask for each group of a strip. Groups past the end have no members. */
static INLINE void classify_strip(struct walk *walk, const uint8_t *raw, size_t groups, size_t width,
                                  uint64_t *masks)
{
    struct delta_header header = walk->header;
    size_t group_size = GROUP_ELEMENTS * width;
    checksum sum = walk->sum;
    bool is_behind = walk->is_behind;
    for (size_t g = 0; g < groups; g++) {
        /* Taking the two halves of the next strip in turn keeps more reads in flight, and gains two fifths.
         */
        prefetch_group((uintptr_t)raw + (READ_GROUPS + g % 2 * (READ_GROUPS / 2) + g / 2) * group_size,
                       width);
        uint64_t above[CLASSES - 1];
        find_above(raw + g * group_size, width, header.limits, above);
        UNROLLED for (size_t c = 1; c < CLASSES; c++) masks[c * READ_GROUPS + g] = above[c - 1];
        if (is_behind)
            sum = checksum_lines(sum, raw - (READ_GROUPS - g) * group_size, width);
    }
    walk->sum = sum;
    walk->is_behind = walk->is_summed;
    /* Each mask so far also has the members of the higher classes, which this takes out. */
    UNROLLED for (size_t g = 0; g < READ_GROUPS; g += sizeof(lanes) / sizeof *masks)
    {
        lanes left = ~(lanes){0};
        UNROLLED for (size_t c = 1; c < CLASSES; c++)
        {
            lanes above = load_lanes(&masks[c * READ_GROUPS + g]);
            store_lanes(&masks[(c - 1) * READ_GROUPS + g], left ^ above);
            left = above;
        }
    }
    for (size_t c = 0; groups < READ_GROUPS && c < CLASSES; c++)
        memset(&masks[c * READ_GROUPS + groups], 0, (READ_GROUPS - groups) * sizeof *masks);
}

/* Only the classes are found for every element. All other work is in proportion to the changes. */
static INLINE void change_strip(struct walk *walk, uint8_t *raw, size_t groups, size_t width)
{
    _Alignas(LINE) uint64_t masks[CLASSES * READ_GROUPS];
    uint16_t *spots = walk->work->strip.spots;
    uint32_t *steps = walk->work->strip.steps;
    size_t count = 0;
    classify_strip(walk, raw, groups, width, masks);
    struct tally tallies[CLASSES];
    UNROLLED for (size_t c = 0; c < CLASSES; c++) tallies[c] = tally_of(&masks[c * READ_GROUPS]);
    EACH_CLASS(c)
    {
        uint32_t *next = walk->next_step[c], passed = (uint32_t)walk->members[c];
        for (size_t found = RANKS_AT_ONCE; found == RANKS_AT_ONCE; count += found, next += found) {
            found = locate(&tallies[c], next + LIST_ROOM, passed, (uint16_t)(c * STRIP_MAX), spots + count);
            memcpy(steps + count, next, RANKS_AT_ONCE * sizeof *steps);
        }
        walk->next_step[c] = next;
        walk->members[c] += tallies[c].total;
    }
    UNROLLED for (size_t i = 0; i < count; i++)
    {
        uint32_t spot = spots[i], mask = spot / GROUP_ELEMENTS, rank = spot % GROUP_ELEMENTS;
        size_t place = (spot & (STRIP_MAX - GROUP_ELEMENTS)) + nth_bit(masks[mask], rank);
        uint32_t element = element_at(raw, place, width) + steps[i];
        memcpy(raw + place * width, &element, width);
    }
}

#define FOR_WIDTH(width, function, ...)                                                                      \
    ((width) == 2   ? function(__VA_ARGS__, 2)                                                               \
     : (width) == 4 ? function(__VA_ARGS__, 4)                                                               \
                    : function(__VA_ARGS__, 1))

static LOOP size_t compare(struct walk *walk, const uint8_t *base, const uint8_t *raw, size_t size)
{
    size_t width = walk->header.width;
    return FOR_WIDTH(width, compare_strip, walk, base, raw, size / GROUP_ELEMENTS >> width / 2);
}

static LOOP void change(struct walk *walk, uint8_t *raw, size_t size)
{
    size_t width = walk->header.width;
    FOR_WIDTH(width, change_strip, walk, raw, size / GROUP_ELEMENTS >> width / 2);
}

/* Multiples of the golden ratio cover a chunk evenly wherever they stop, and keep in step with no row. */
static INLINE size_t sampled_group(uint32_t turn, size_t groups)
{
    return (size_t)((uint64_t)(turn * 0x9e3779b9U) * groups >> 32);
}

/* Gives the classes equal shares of a sample's changes. It is false if most elements changed. */
static INLINE bool choose_limits(struct delta_pass *pass, const uint8_t *base, const uint8_t *raw,
                                 size_t width)
{
    uint32_t by_key[256] = {0};
    size_t group_size = GROUP_ELEMENTS * width, groups = pass->size / group_size, changes = 0;
    uint32_t turn = 0;
    for (; turn < MIN(groups, SAMPLE_GROUPS) && (turn < SAMPLE_GROUPS_MIN || changes < SAMPLE_CHANGES);
         turn++) {
        size_t ahead = sampled_group(turn + SAMPLE_GROUPS_MIN, groups) * group_size;
        prefetch_group((uintptr_t)base + ahead, width);
        prefetch_group((uintptr_t)raw + ahead, width);
        size_t at = sampled_group(turn, groups) * group_size;
        for (uint64_t left = differing(base + at, raw + at, width); left; left &= left - 1, changes++)
            by_key[key_of(element_at(base + at, (size_t)__builtin_ctzll(left), width), width)]++;
    }
    size_t key = 0, below = 0;
    for (size_t c = 1; c < CLASSES; c++) {
        while (key < 255 && (2 * below + by_key[key]) * CLASSES < 2 * c * changes)
            below += by_key[key++];
        pass->header.limits[c - 1] = (uint8_t)(key ? key - 1 : 0);
    }
    return 2 * changes <= (size_t)turn * GROUP_ELEMENTS;
}

static LOOP bool encode(struct delta_pass *pass, const uint8_t *base, const uint8_t *raw)
{
    if (!FOR_WIDTH(pass->header.width, choose_limits, pass, base, raw))
        return false;
    struct delta_work *work = pass->work;
    struct walk walk;
    walk_begin(&walk, pass);
    size_t width = pass->header.width, changes = 0;
    size_t tail = pass->size % (GROUP_ELEMENTS * width), end = pass->size - tail;
    for (size_t at = 0; at < end && changes <= CHANGES_MAX; at += WRITE_GROUPS * GROUP_ELEMENTS * width)
        changes += compare(&walk, base + at, raw + at, MIN(WRITE_GROUPS * GROUP_ELEMENTS * width, end - at));
    pass->raw_crc32c = crc32c(checksum_end(walk.sum), raw + end, tail);
    uint8_t last[2][GROUP_ELEMENTS * WIDTH_MAX] = {0};
    if (changes <= CHANGES_MAX)
        changes += compare(&walk, memcpy(last[0], base + end, tail), memcpy(last[1], raw + end, tail),
                           GROUP_ELEMENTS * width);
    if (changes > CHANGES_MAX)
        return false;
    struct bit_writer writer = {.to = work->stored};
    for (size_t c = 0; c < CLASSES; c++)
        put_class(&writer, work, c, (size_t)(walk.next_step[c] - work->classes[c].steps));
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
    walk.is_summed = pass->wants_crc32c;
    size_t tail = pass->size % group_size, end = pass->size - tail;
    for (size_t at = 0; at < end; at += READ_GROUPS * group_size)
        change(&walk, raw + at, MIN(READ_GROUPS * group_size, end - at));
    size_t summed = end - MIN(end, READ_GROUPS * group_size);
    uint32_t crc = checksum_end(walk.sum);
    walk.is_behind = false;
    uint8_t last[GROUP_ELEMENTS * WIDTH_MAX] = {0};
    change(&walk, memcpy(last, raw + end, tail), group_size);
    memcpy(raw + end, last, tail);
    if (pass->wants_crc32c)
        pass->raw_crc32c = crc32c(crc, raw + summed, pass->size - summed);
    /* The padding was counted in the first class. */
    walk.members[0] -= GROUP_ELEMENTS - tail / width;
    for (size_t c = 0; c < CLASSES; c++)
        if (walk.members[c] < needed[c])
            return false;
    return true;
}
