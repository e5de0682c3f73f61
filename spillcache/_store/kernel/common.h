// What every part of the kernel uses. The headers are compiled as one unit, from module.c.
#pragma once

#if !defined(__x86_64__) || !defined(__GNUC__) || defined(_WIN32)
#error "The kernel needs x86-64, POSIX, and GCC or Clang. spillcache works without it."
#endif

#include <immintrin.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// Only functions with these marks may use the newer instructions, so the module itself loads on any
// x86-64 and can ask the CPU first.
#define FAST static __attribute__((target("avx2,sse4.2,pclmul")))
#define INLINE FAST inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

typedef __m256i Vector;

// Loops go a whole vector at a time, so they may run past their last byte by less than this. Each
// function says which of its buffers must have that much to spare.
enum { VECTOR = sizeof(Vector), SLACK = 2 * VECTOR };

enum { CACHE_LINE = 64, PREFETCH_DISTANCE = 2048 };

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

INLINE Vector load_vector(const uint8_t *from) { return _mm256_loadu_si256((const __m256i_u *)from); }

INLINE void store_vector(uint8_t *to, Vector value) { _mm256_storeu_si256((__m256i_u *)to, value); }

INLINE void prefetch_ahead(const uint8_t *at) {
    _mm_prefetch((const char *)((uintptr_t)at + PREFETCH_DISTANCE), _MM_HINT_T1);
}

// `memcpy` for bytes that this core will not read again. They go round its caches, which is up to three
// times as fast, and evicts nothing.
FAST void copy_past_caches(uint8_t *to, const uint8_t *from, size_t nbytes) {
    size_t at = least(-(uintptr_t)to % CACHE_LINE, nbytes);
    memcpy(to, from, at);
    for (; nbytes - at >= CACHE_LINE; at += CACHE_LINE) {
        prefetch_ahead(from + at);
        _mm256_stream_si256((Vector *)(to + at), load_vector(from + at));
        _mm256_stream_si256((Vector *)(to + at + VECTOR), load_vector(from + at + VECTOR));
    }
    memcpy(to + at, from + at, nbytes - at);
    _mm_sfence();
}

static inline uint64_t load_u64(const uint8_t *from) {
    uint64_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline uint32_t load_u32(const uint8_t *from) {
    uint32_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline void store_u32(uint8_t *to, size_t value) {
    uint32_t narrow = (uint32_t)value;
    memcpy(to, &narrow, sizeof narrow);
}
