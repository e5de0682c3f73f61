// Blosc's bit shuffle, for items of 2 or 4 bytes. It is also undone for items of 1 or 8.
//
// It turns n items, where n is a multiple of 8, into one "plane" of n / 8 bytes for each bit of an item,
// lowest first. The 8 planes of one byte of the item make a "stream".
//
// The work is done a "group" of items at a time, which gives one vector of each plane:
//   1. Sort the bytes, so that each vector holds the same byte of items that lie 8 apart.
//   2. For each byte of the item, transpose the 8 x 8 bits that 8 such vectors have at each position.
#pragma once

#include "widen.h"

enum { GROUP = 8 * VECTOR, MAX_ITEMSIZE = 8 };

// In rows that are `step` apart, swaps the first's bits under `mask << step` with the second's under `mask`.
INLINE void swap_bits(Vector rows[8], int step, uint8_t mask) {
    UNROLLED for (int i = 0; i < 8; i++) {
        if (i & step) continue;
        Vector differing = (rows[i] >> step ^ rows[i + step]) & every_byte(mask);
        rows[i + step] ^= differing;
        rows[i] ^= differing << step;
    }
}

// At each byte position, bit j of rows[i] trades places with bit i of rows[j].
INLINE void transpose_bits(Vector rows[8]) {
    swap_bits(rows, 4, 0x0F);
    swap_bits(rows, 2, 0x33);
    swap_bits(rows, 1, 0x55);
}

// In each lane, turns 8 or 16 rows into columns. Interleaving the first half of the rows with the second
// rotates the bits of a byte's (row, column) by one, so a round for each bit of the row swaps the two.
INLINE void transpose_bytes(Vector rows[], size_t count) {
    UNROLLED for (size_t round = 1; round < count; round *= 2) {
        Vector mixed[LANE];
        UNROLLED for (size_t i = 0; i < count / 2; i++) {
            mixed[2 * i] = zip_low(rows[i], rows[i + count / 2]);
            mixed[2 * i + 1] = zip_high(rows[i], rows[i + count / 2]);
        }
        UNROLLED for (size_t i = 0; i < count; i++) rows[i] = mixed[i];
    }
}

// `planes` points at this group's place in the first plane.
INLINE void shuffle_group(const uint8_t *items, size_t itemsize, uint8_t *planes, size_t plane_nbytes) {
    const size_t octet = 8 * itemsize;  // the bytes of 8 items, which give one byte of each plane
    Vector sorted[8 * MAX_ITEMSIZE];    // sorted[k] gets byte k of each octet
    UNROLLED for (size_t k = 0; k < octet; k += LANE) {
        UNROLLED for (size_t i = 0; i < LANE; i++)
            sorted[k + i] = load_lanes(items + i * octet + k, LANE * octet);
        transpose_bytes(sorted + k, LANE);
    }
    UNROLLED for (size_t byte = 0; byte < itemsize; byte++) {
        Vector rows[8];
        UNROLLED for (size_t item = 0; item < 8; item++) rows[item] = sorted[item * itemsize + byte];
        transpose_bits(rows);
        UNROLLED for (size_t bit = 0; bit < 8; bit++, planes += plane_nbytes) store_vector(planes, rows[bit]);
    }
}

// The reverse, from byte `at` of each plane. Streams need not lie next to each other.
INLINE void unshuffle_group(
    const uint8_t *const streams[], size_t plane_nbytes, size_t at, size_t itemsize, uint8_t *items
) {
    const size_t octet = 8 * itemsize;
    Vector sorted[8 * MAX_ITEMSIZE];
    UNROLLED for (size_t byte = 0; byte < itemsize; byte++) {
        Vector rows[8];
        const uint8_t *plane = streams[byte] + at;
        UNROLLED for (size_t bit = 0; bit < 8; bit++, plane += plane_nbytes) rows[bit] = load_vector(plane);
        transpose_bits(rows);
        UNROLLED for (size_t item = 0; item < 8; item++) sorted[item * itemsize + byte] = rows[item];
    }
    const size_t rows = least(octet, LANE), step = LANE * octet / rows;
    UNROLLED for (size_t k = 0; k < octet; k += rows) {
        transpose_bytes(sorted + k, rows);
        UNROLLED for (size_t i = 0; i < rows; i++)
            store_lanes(items + i * step + k, LANE * octet, sorted[k + i]);
    }
}

// Items lie in RAM, and the CPU's own prefetcher is confused by the order in which a group takes them.
INLINE void prefetch_past(const uint8_t *items, size_t nbytes) {
    for (size_t line = 0; line < nbytes; line += CACHE_LINE) prefetch_ahead(items + line);
}

// With the item size a constant, every loop is unrolled.
FAST void shuffle_any_group(const uint8_t *items, size_t itemsize, uint8_t *planes, size_t plane_nbytes) {
    if (itemsize == 2) shuffle_group(items, 2, planes, plane_nbytes);
    else shuffle_group(items, 4, planes, plane_nbytes);
}

// Shuffles `count` items, a multiple of 8, into `planes`, which needs SLACK.
FAST void shuffle(const uint8_t *items, size_t count, size_t itemsize, uint8_t *planes) {
    const size_t whole = count - count % GROUP;
    if (whole < count) {
        // A short last group goes first, since it runs over into the start of each next plane.
        uint8_t padded[GROUP * MAX_ITEMSIZE] = {0};
        memcpy(padded, items + whole * itemsize, (count - whole) * itemsize);
        shuffle_any_group(padded, itemsize, planes + whole / 8, count / 8);
    }
#ifdef WIDE
    if (wide) {
        shuffle_slabs(items, whole * itemsize, itemsize, planes, count / 8);
        return;
    }
#endif
    for (size_t first = 0; first < whole; first += GROUP, items += GROUP * itemsize) {
        prefetch_past(items, GROUP * itemsize);
        shuffle_any_group(items, itemsize, planes + first / 8, count / 8);
    }
}

// Whether `unshuffle_groups` can give such items in this way.
static bool is_direct(WideningKind kind, size_t itemsize) {
    return kind == AS_STORED || (wide && itemsize == 2);
}

// Restores `count` items, a number of whole groups, from byte `at` of each plane.
FAST void unshuffle_groups(
    const uint8_t *const streams[], size_t plane_nbytes, size_t at, size_t itemsize, size_t count,
    UNUSED WideningKind kind, uint8_t *items
) {
#ifdef WIDE
    if (wide && (itemsize == 2 || itemsize == 4)) {
        unshuffle_slabs(streams, plane_nbytes, at, itemsize, count * itemsize, kind, items);
        return;
    }
#endif
    for (; count; count -= GROUP, at += GROUP / 8, items += GROUP * itemsize) {
        prefetch_past(items, GROUP * itemsize);
        if (itemsize == 1) unshuffle_group(streams, plane_nbytes, at, 1, items);
        else if (itemsize == 2) unshuffle_group(streams, plane_nbytes, at, 2, items);
        else if (itemsize == 4) unshuffle_group(streams, plane_nbytes, at, 4, items);
        else unshuffle_group(streams, plane_nbytes, at, 8, items);
    }
}

// Restores only the items from `start` to `stop`. Each stream needs SLACK.
FAST void unshuffle(
    const uint8_t *const streams[], size_t plane_nbytes, size_t itemsize, size_t start, size_t stop,
    Widening widening, uint8_t *out
) {
    const size_t out_itemsize = result_itemsize(widening, itemsize);
    while (start < stop) {
        size_t skipped = start % 8, count = (stop - start) / GROUP * GROUP;
        if (count && !skipped && is_direct(widening.kind, itemsize)) {
            unshuffle_groups(streams, plane_nbytes, start / 8, itemsize, count, widening.kind, out);
        } else {
            uint8_t spare[GROUP * MAX_ITEMSIZE];
            count = least(GROUP - skipped, stop - start);
            prefetch_past(out, count * out_itemsize);
            unshuffle_groups(streams, plane_nbytes, start / 8, itemsize, GROUP, AS_STORED, spare);
            deliver(widening, spare + skipped * itemsize, count * itemsize, out);
        }
        start += count;
        out += count * out_itemsize;
    }
}
