/* Random codes and data for CODEC_EXPONENTS. It needs neither cmocka nor zstd, so it is easy to
 * cross-compile. */
#ifndef SUPPORT_EXPONENT_CASES_H
#define SUPPORT_EXPONENT_CASES_H

#include <stdint.h>

/*
 * Makes a case from the seed, and aborts unless every path of this processor writes the same bytes, reads
 * them back, computes the right checksums, and treats damage alike. Returns the checksum of the stored bytes.
 */
uint32_t check_exponent_case(uint64_t seed);

#endif
