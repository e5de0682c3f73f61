// What every part of the kernel uses. The headers are compiled as one unit, from module.c.
//
// Only the headers that are named for a CPU use its intrinsics. avx2.h and neon.h define the same names.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE FAST inline __attribute__((always_inline))
#define UNUSED __attribute__((unused))  // on some CPUs
#define UNROLLED _Pragma("GCC unroll 32")

// Loops go a whole vector at a time, so they may run past their last byte by less than SLACK. Each
// function says which of its buffers must have that much to spare.
enum { SLACK = 64, CACHE_LINE = 64, PREFETCH_DISTANCE = 2048 };

// Shuffles move bytes within a lane, and a vector is one or more lanes.
enum { LANE = 16 };

// Whether the functions that are marked WIDE are in use. Both kinds give the same bytes.
static bool wide;

// How items reach a result. The first three numbers are those of `WIDENS`, in __init__.py.
typedef enum { AS_STORED, FROM_BFLOAT16, FROM_FLOAT16, BY_TABLE } WideningKind;

// Memory that is about to be written. Arithmetic that leaves the bus idle may fetch it meanwhile.
typedef struct {
    const uint8_t *start;
    size_t nbytes;
} Upcoming;

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

// From RAM to the second cache.
static inline __attribute__((always_inline)) void prefetch_ahead(const uint8_t *at) {
    __builtin_prefetch((const void *)((uintptr_t)at + PREFETCH_DISTANCE), 0, 2);
}

// On to the first, for what was `Upcoming`.
static inline __attribute__((always_inline)) void prefetch_near(const uint8_t *at) {
    __builtin_prefetch((const void *)((uintptr_t)at + PREFETCH_DISTANCE / 2), 0, 3);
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

#if !defined(__GNUC__) || defined(_WIN32)
#error "The kernel needs POSIX, and GCC or Clang. spillcache works without it."
#elif defined(__x86_64__)
#include "avx2.h"
#include "avx512.h"
#elif defined(__AARCH64EL__)
#include "neon.h"
#else
#error "The kernel needs x86-64 or 64-bit ARM. spillcache works without it."
#endif
