// CRC32C, with the CPU's own instruction.
//
// That instruction takes up to three cycles, but a new one can start in each. So three stripes of the input
// are summed side by side, and then joined.
#pragma once

#include "common.h"

enum { CRC_NBYTES = 4, STRIPE = 1024 };

// Polynomials modulo the CRC's: x^(8 * STRIPE - 33), and the same for two stripes.
static const uint32_t PAST_ONE_STRIPE = 0x170076FA, PAST_TWO_STRIPES = 0xA51B6135;

// What a running sum becomes after as many zeros as `factor` stands for. The carry-less product adds one
// power of x and the reduction 32, hence the 33 above.
INLINE uint64_t crc_advance(uint64_t sum, uint32_t factor) {
    uint64_t product = 0;
    UNROLLED for (int bit = 0; bit < 32; bit++) product ^= factor >> bit & 1 ? sum << bit : 0;
    return crc_u64(0, product);
}

FAST uint64_t crc_continue(uint64_t sum, const uint8_t *data, size_t nbytes) {
    for (; nbytes >= 3 * STRIPE; data += 3 * STRIPE, nbytes -= 3 * STRIPE) {
        uint64_t second = 0, third = 0;
        UNROLLED for (size_t at = 0; at < STRIPE; at += 8) {
            sum = crc_u64(sum, load_u64(data + at));
            second = crc_u64(second, load_u64(data + STRIPE + at));
            third = crc_u64(third, load_u64(data + 2 * STRIPE + at));
        }
        sum = crc_advance(sum, PAST_TWO_STRIPES) ^ crc_advance(second, PAST_ONE_STRIPE) ^ third;
    }
    for (; nbytes >= 8; data += 8, nbytes -= 8) sum = crc_u64(sum, load_u64(data));
    for (; nbytes; data++, nbytes--) sum = crc_u8(sum, *data);
    return sum;
}

FAST uint32_t crc32c(const uint8_t *data, size_t nbytes, UNUSED Upcoming upcoming) {
    uint64_t sum = UINT32_MAX;
#ifdef WIDE
    if (wide && nbytes >= 2 * FOLDED_NBYTES) {
        uint8_t folded[FOLDED_NBYTES];
        const size_t head = -(uintptr_t)data % CACHE_LINE;
        const size_t body = (nbytes - head) / sizeof folded * sizeof folded;
        crc_fold((uint32_t)crc_continue(sum, data, head), data + head, body, folded, upcoming);
        sum = crc_continue(0, folded, sizeof folded);
        data += head + body;
        nbytes -= head + body;
    }
#endif
    return ~(uint32_t)crc_continue(sum, data, nbytes);
}
