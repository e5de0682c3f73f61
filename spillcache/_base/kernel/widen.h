// Floats of 2 bytes to float32, which holds each exactly.
#pragma once

#include "common.h"

// The numbers are those of `WIDENS`, in __init__.py.
typedef enum { AS_STORED, FROM_BFLOAT16, FROM_FLOAT16 } Widening;

INLINE void widen_vector(Widening widening, const uint8_t *from, uint8_t *to) {
    store_vector(to, widening == FROM_BFLOAT16 ? load_bfloat16(from) : load_float16(from));
}

// `nbytes` are those at `from`. Neither side needs SLACK.
FAST void widen(Widening widening, const uint8_t *from, size_t nbytes, uint8_t *to) {
    for (; nbytes >= VECTOR; nbytes -= VECTOR, from += VECTOR, to += 2 * VECTOR) {
        prefetch_near(to);
        widen_vector(widening, from, to);
        widen_vector(widening, from + VECTOR / 2, to + VECTOR);
    }
    if (!nbytes) return;
    uint8_t narrow[VECTOR] = {0}, widened[2 * VECTOR];
    memcpy(narrow, from, nbytes);
    widen_vector(widening, narrow, widened);
    widen_vector(widening, narrow + VECTOR / 2, widened + VECTOR);
    memcpy(to, widened, 2 * nbytes);
}
