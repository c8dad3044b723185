/* The path for aarch64. exponents_loops.h says what each function must do. */
#include "codec/exponents_path.h"

#ifdef __aarch64__
#include <arm_neon.h>
#include <sys/auxv.h>

#ifdef __clang__
#define TARGET __attribute__((target("crc")))
#define crc32c_word __builtin_arm_crc32cd
#else
#define TARGET __attribute__((target("+crc")))
#define crc32c_word __builtin_aarch64_crc32cx
#endif
typedef uint8_t vector __attribute__((vector_size(16)));

#define OWN_BIT ((vector){1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128})

/* A negative count shifts to the right. */
static INLINE vector rotate(vector v, size_t width, unsigned bits)
{
    if (width == 2)
        return (vector)(vshlq_u16((uint16x8_t)v, vdupq_n_s16((int16_t)-bits)) |
                        vshlq_u16((uint16x8_t)v, vdupq_n_s16((int16_t)(16 - bits))));
    return (vector)(vshlq_u32((uint32x4_t)v, vdupq_n_s32((int32_t)-bits)) |
                    vshlq_u32((uint32x4_t)v, vdupq_n_s32((int32_t)(32 - bits))));
}

static INLINE vector blend(vector mask, vector a, vector b)
{
    return vbslq_u8(mask, a, b);
}

static INLINE vector symbols_of(const uint8_t *table, vector codes)
{
    return vqtbl1q_u8(vld1q_u8(table), codes);
}

static INLINE vector codes_of(const struct code_tables *tables, vector symbols)
{
    vector low_bits = symbols & (TABLE_SIZE - 1);
    return vornq_u8(symbols_of(tables->code_by_low_bits, low_bits),
                    vceqq_u8(symbols_of(tables->symbol_by_low_bits, low_bits), symbols));
}

/* Each byte keeps the bit of its own position, and three rounds of pairwise sums then merge eight bytes. */
static INLINE uint64_t get_plane(const vector group[], unsigned bit)
{
    vector wanted = vdupq_n_u8((uint8_t)(1 << bit)), own[4];
    UNROLLED for (size_t i = 0; i < 4; i++) own[i] = vandq_u8(vtstq_u8(group[i], wanted), OWN_BIT);
    vector all = vpaddq_u8(vpaddq_u8(own[0], own[1]), vpaddq_u8(own[2], own[3]));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(all, all)), 0);
}

static INLINE void add_plane(vector group[], unsigned bit, const uint8_t *from)
{
    vector plane = vreinterpretq_u8_u64(vdupq_n_u64(load_word(from)));
    UNROLLED for (size_t i = 0; i < 4; i++)
    {
        vector own_byte = (vector){0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1} + (uint8_t)(2 * i);
        group[i] = vbslq_u8(vdupq_n_u8((uint8_t)(1 << bit)), vtstq_u8(vqtbl1q_u8(plane, own_byte), OWN_BIT),
                            group[i]);
    }
}

/* Byte i of the result counts the set bits in the bytes below byte i of the mask. */
static INLINE uint64_t bits_below(uint64_t mask)
{
    return vget_lane_u64(vreinterpret_u64_u8(vcnt_u8(vcreate_u8(mask))), 0) * UINT64_C(0x0101010101010100);
}

static INLINE void compact(const vector group[], uint64_t mask, uint8_t *to)
{
    uint64_t offsets = bits_below(mask);
    UNROLLED for (size_t i = 0; i < 8; i++)
    {
        uint8x8_t positions = vld1_u8((const uint8_t *)&set_bit_positions[i % 2][mask >> 8 * i & 0xff]);
        vst1_u8(to + (offsets >> 8 * i & 0xff), vqtbl1_u8(group[i / 2], positions));
    }
}

/* In each vector, a running sum of the hits, which are -1, gives each its position in `from`. */
static INLINE void expand(vector group[], uint64_t mask, const vector hits[], const uint8_t *from)
{
    uint64_t offsets = bits_below(mask);
    UNROLLED for (size_t i = 0; i < 4; i++)
    {
        uint8x16_t sums = hits[i], zero = vdupq_n_u8(0);
        sums += vextq_u8(zero, sums, 15);
        sums += vextq_u8(zero, sums, 14);
        sums += vextq_u8(zero, sums, 12);
        sums += vextq_u8(zero, sums, 8);
        /* An index past the table leaves the byte as it is. */
        group[i] =
            vqtbx1q_u8(group[i], vld1q_u8(from + (offsets >> 16 * i & 0xff)), ~vandq_u8(sums, hits[i]));
    }
}

/* Arm cores notice a run of whole-line stores and bypass the cache by themselves. */
#define stream vst1q_u8
#define end_streams()

typedef uint32_t checksum;
#define checksum_begin(crc) (~(uint32_t)(crc))
#define checksum_add_two(sum, lines) checksum_add(checksum_add(sum, lines), (lines) + LINE)
#define checksum_end(sum) (~(sum))

static INLINE checksum checksum_add(checksum sum, const uint8_t *line)
{
    UNROLLED for (size_t at = 0; at < LINE; at += 8) sum = crc32c_word(sum, load_word(line + at));
    return sum;
}

#include "codec/exponents_loops.h"

static bool is_supported(void)
{
    return getauxval(AT_HWCAP) & HWCAP_CRC32;
}

const struct exponent_path exponents_neon = {"NEON", is_supported, encode_blocks, decode_blocks};
#endif
