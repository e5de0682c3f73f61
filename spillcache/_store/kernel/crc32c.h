// CRC32C, with the CPU's own instruction.
//
// That instruction takes three cycles, but a new one can start in each. So three lanes of the input are
// summed side by side, and then joined.
#pragma once

#include "common.h"

enum { CRC_NBYTES = 4, CRC_LANE = 1024 };

// Polynomials modulo the CRC's: x^(8 * CRC_LANE - 33), and the same for two lanes.
static const uint32_t PAST_ONE_LANE = 0x170076FA, PAST_TWO_LANES = 0xA51B6135;

// What a running sum becomes after as many zeros as `factor` stands for. The product adds one power of x
// and the reduction 32, hence the 33 above.
INLINE uint64_t crc_advance(uint64_t sum, uint32_t factor) {
    __m128i product = _mm_clmulepi64_si128(_mm_cvtsi32_si128((int)sum), _mm_cvtsi32_si128((int)factor), 0);
    return _mm_crc32_u64(0, (uint64_t)_mm_cvtsi128_si64(product));
}

FAST uint32_t crc32c(const uint8_t *data, size_t nbytes) {
    uint64_t sum = UINT32_MAX;
    for (; nbytes >= 3 * CRC_LANE; data += 3 * CRC_LANE, nbytes -= 3 * CRC_LANE) {
        uint64_t second = 0, third = 0;
        UNROLLED for (size_t at = 0; at < CRC_LANE; at += 8) {
            sum = _mm_crc32_u64(sum, load_u64(data + at));
            second = _mm_crc32_u64(second, load_u64(data + CRC_LANE + at));
            third = _mm_crc32_u64(third, load_u64(data + 2 * CRC_LANE + at));
        }
        sum = crc_advance(sum, PAST_TWO_LANES) ^ crc_advance(second, PAST_ONE_LANE) ^ third;
    }
    for (; nbytes >= 8; data += 8, nbytes -= 8) sum = _mm_crc32_u64(sum, load_u64(data));
    for (; nbytes; data++, nbytes--) sum = _mm_crc32_u8((uint32_t)sum, *data);
    return ~(uint32_t)sum;
}
