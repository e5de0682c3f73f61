// The instructions that the kernel needs, on 64-bit ARM. avx2.h says what each name does.
#pragma once

#include <arm_neon.h>

#define FAST static
#define INSTRUCTIONS "NEON with CRC32"

#ifdef __linux__
#include <sys/auxv.h>
static bool has_instructions(void) { return getauxval(AT_HWCAP) & HWCAP_CRC32; }
#elif defined(__ARM_FEATURE_CRC32)
static bool has_instructions(void) { return true; }
#else
#error "The kernel cannot tell whether this CPU has CRC instructions. spillcache works without it."
#endif

enum { VECTOR = 16 };
typedef uint64_t Vector __attribute__((vector_size(VECTOR)));

INLINE Vector load_vector(const uint8_t *from) { return (Vector)vld1q_u8(from); }

INLINE void store_vector(uint8_t *to, Vector value) { vst1q_u8(to, (uint8x16_t)value); }

INLINE Vector every_byte(uint8_t value) { return (Vector)vdupq_n_u8(value); }

INLINE Vector load_lanes(const uint8_t *from, size_t step) { return (void)step, load_vector(from); }

INLINE void store_lanes(uint8_t *to, size_t step, Vector value) { (void)step, store_vector(to, value); }

INLINE Vector zip_low(Vector a, Vector b) { return (Vector)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b); }

INLINE Vector zip_high(Vector a, Vector b) { return (Vector)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b); }

// No instruction gathers a bit from each byte. So each byte keeps a bit of its own, and neighbours are added.
INLINE uint32_t equal_bytes(const uint8_t *a, const uint8_t *b) {
    const uint8x16_t bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    uint8x16_t low = vandq_u8(vceqq_u8(vld1q_u8(a), vld1q_u8(b)), bits);
    uint8x16_t high = vandq_u8(vceqq_u8(vld1q_u8(a + VECTOR), vld1q_u8(b + VECTOR)), bits);
    uint8x16_t sums = vpaddq_u8(low, high);
    sums = vpaddq_u8(sums, sums);
    return vgetq_lane_u32(vreinterpretq_u32_u8(vpaddq_u8(sums, sums)), 0);
}

INLINE Vector load_bfloat16(const uint8_t *from) {
    return (Vector)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16);
}

INLINE Vector load_float16(const uint8_t *from) {
    return (Vector)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

// These are optional in ARMv8.0, and GCC and Clang differ in how a function asks for their intrinsics.
INLINE uint64_t crc_u64(uint64_t sum, uint64_t value) {
    __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(sum) : "r"(value));
    return sum;
}

INLINE uint64_t crc_u8(uint64_t sum, uint8_t value) {
    __asm__(".arch_extension crc\n\tcrc32cb %w0, %w0, %w1" : "+r"(sum) : "r"(value));
    return sum;
}

// ARM's cores notice a long run of stores, and then go round their caches by themselves.
FAST void copy_past_caches(uint8_t *to, const uint8_t *from, size_t nbytes) { memcpy(to, from, nbytes); }
