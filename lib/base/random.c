#include "base/random.h"

#include <errno.h>
#include <stdatomic.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/clock.h"

s3ckpt_status random_hex(char *to, size_t digits, s3ckpt_error *error)
{
    if (getentropy(to, digits) != 0)
        return fail_system(error, errno, "cannot get random bytes");
    for (size_t i = 0; i < digits; i++)
        to[i] = "0123456789abcdef"[to[i] & 15];
    to[digits] = '\0';
    return S3CKPT_OK;
}

s3ckpt_status random_nonce(uint32_t *nonce, s3ckpt_error *error)
{
    return getentropy(nonce, sizeof *nonce) ? fail_system(error, errno, "cannot get random bytes")
                                            : S3CKPT_OK;
}

uint64_t random_u64(void)
{
    static atomic_uint_least64_t draws;
    uint64_t draw = hash_mix(atomic_fetch_add(&draws, 1) + ((uint64_t)getpid() << 40));
    return hash_mix(draw ^ (uint64_t)(clock_now() * 1e9));
}

double random_unit(void)
{
    return (double)(random_u64() >> 11) * 0x1p-53;
}

uint64_t hash_mix(uint64_t value)
{
    value = (value ^ (value >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ (value >> 27)) * UINT64_C(0x94d049bb133111eb);
    return value ^ (value >> 31);
}

uint64_t hash_bytes(uint64_t hash, const void *data, size_t size)
{
    const unsigned char *bytes = data;
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ bytes[i]) * UINT64_C(0x100000001b3);
    return hash;
}
