// The instructions that the kernel needs, on x86-64. common.h includes it.
#pragma once

#include <immintrin.h>

// Only functions with this mark may use the newer instructions, so the module itself loads on any x86-64
// and can ask the CPU first.
#define FAST static __attribute__((target("avx2,f16c,sse4.2")))
#define INSTRUCTIONS "AVX2"

static bool has_instructions(void) { return __builtin_cpu_supports("avx2"); }  // it implies the other two

enum { VECTOR = 32 };
typedef uint64_t Vector __attribute__((vector_size(VECTOR)));

INLINE Vector load_vector(const uint8_t *from) { return (Vector)_mm256_loadu_si256((const __m256i_u *)from); }

INLINE void store_vector(uint8_t *to, Vector value) { _mm256_storeu_si256((__m256i_u *)to, (__m256i)value); }

INLINE Vector every_byte(uint8_t value) { return (Vector)_mm256_set1_epi8((char)value); }

// A vector whose lanes lie `step` bytes apart.
INLINE Vector load_lanes(const uint8_t *from, size_t step) {
    return (Vector)_mm256_loadu2_m128i((const __m128i_u *)(from + step), (const __m128i_u *)from);
}

INLINE void store_lanes(uint8_t *to, size_t step, Vector value) {
    _mm256_storeu2_m128i((__m128i_u *)(to + step), (__m128i_u *)to, (__m256i)value);
}

// In each lane, the bytes of the low or the high halves of `a` and `b`, in turn.
INLINE Vector zip_low(Vector a, Vector b) { return (Vector)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b); }

INLINE Vector zip_high(Vector a, Vector b) { return (Vector)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b); }

// A bit for each of 32 bytes that is the same at `a` and at `b`.
INLINE uint32_t equal_bytes(const uint8_t *a, const uint8_t *b) {
    __m256i same = _mm256_cmpeq_epi8((__m256i)load_vector(a), (__m256i)load_vector(b));
    return (uint32_t)_mm256_movemask_epi8(same);
}

// A vector of float32, from half as many bytes.
INLINE Vector load_bfloat16(const uint8_t *from) {
    return (Vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i_u *)from)), 16);
}

INLINE Vector load_float16(const uint8_t *from) {
    return (Vector)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)from));
}

INLINE uint64_t crc_u64(uint64_t sum, uint64_t value) { return _mm_crc32_u64(sum, value); }

INLINE uint64_t crc_u8(uint64_t sum, uint8_t value) { return _mm_crc32_u8((uint32_t)sum, value); }

// `memcpy` for bytes that this core will not read again. They go round its caches, which is up to three
// times as fast, and evicts nothing.
FAST void copy_past_caches(uint8_t *to, const uint8_t *from, size_t nbytes) {
    size_t at = least(-(uintptr_t)to % CACHE_LINE, nbytes);
    memcpy(to, from, at);
    for (; nbytes - at >= CACHE_LINE; at += CACHE_LINE) {
        prefetch_ahead(from + at);
        _mm256_stream_si256((__m256i *)(to + at), (__m256i)load_vector(from + at));
        _mm256_stream_si256((__m256i *)(to + at + VECTOR), (__m256i)load_vector(from + at + VECTOR));
    }
    memcpy(to + at, from + at, nbytes - at);
    _mm_sfence();
}
