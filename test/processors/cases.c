/* Prints this processor's paths of CODEC_EXPONENTS, checks them, and prints a checksum of what they wrote. */
#include <isa-l/crc.h>
#include <stdio.h>
#include <stdlib.h>

#include "codec/crc32c.h"
#include "codec/exponents.h"
#include "test/support/exponent_cases.h"

/* This stands in for ISA-L, of which only this machine's build is installed. */
unsigned int crc32_iscsi(unsigned char *buffer, int len, unsigned int init_crc)
{
    static uint32_t table[256];
    for (uint32_t byte = table[255] ? 256 : 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++)
            table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0x82f63b78 : 0);
    }
    for (int i = 0; i < len; i++)
        init_crc = init_crc >> 8 ^ table[(init_crc ^ buffer[i]) & 0xff];
    return init_crc;
}

int main(int argc, char **argv)
{
    for (size_t i = 0; exponent_path(i); i++)
        puts(exponent_path(i)->name);
    uint32_t all = 0;
    for (uint64_t seed = argc > 1 ? strtoul(argv[1], NULL, 10) : 0; seed; seed--)
        all = crc32c(all, &(uint32_t){check_exponent_case(seed)}, sizeof all);
    printf("%08x\n", all);
    return 0;
}
