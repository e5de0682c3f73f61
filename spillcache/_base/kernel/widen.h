// Narrow floats to float32, which holds each exactly.
#pragma once

#include "common.h"

typedef struct {
    WideningKind kind;
    const uint8_t *table;  // the float32 of each byte
} Widening;

enum { TABLE_NBYTES = 256 * sizeof(float) };

static size_t narrow_itemsize(Widening widening) { return widening.kind == BY_TABLE ? 1 : 2; }

static size_t result_itemsize(Widening widening, size_t itemsize) {
    return widening.kind == AS_STORED ? itemsize : sizeof(float);
}

// One vector of 2-byte floats becomes two.
INLINE void widen_vector(bool bfloat16, const uint8_t *from, uint8_t *to) {
    UNROLLED for (size_t at = 0; at < VECTOR; at += VECTOR / 2)
        store_vector(to + 2 * at, bfloat16 ? load_bfloat16(from + at) : load_float16(from + at));
}

// Copies `nbytes` from `from`, widened if that is asked. Neither side needs SLACK.
FAST void deliver(Widening widening, const uint8_t *from, size_t nbytes, uint8_t *to) {
    if (widening.kind == AS_STORED) {
        memcpy(to, from, nbytes);
        return;
    }
    if (widening.kind == BY_TABLE) {
        UNROLLED for (size_t i = 0; i < nbytes; i++) memcpy(to + 4 * i, widening.table + 4 * from[i], 4);
        return;
    }
    const bool bfloat16 = widening.kind == FROM_BFLOAT16;
    for (; nbytes >= VECTOR; nbytes -= VECTOR, from += VECTOR, to += 2 * VECTOR) {
        widen_vector(bfloat16, from, to);
    }
    if (!nbytes) return;
    uint8_t narrow[VECTOR] = {0}, widened[2 * VECTOR];
    widen_vector(bfloat16, memcpy(narrow, from, nbytes), widened);
    memcpy(to, widened, 2 * nbytes);
}
