// A stored chunk, which is a frame or the raw bytes and then a CRC32C, in plain memory.
#pragma once

#include "crc32c.h"
#include "frame.h"

enum { MAX_OVERHEAD = HEADER_NBYTES + CRC_NBYTES };

// What all the chunks of a column have in common. A compressed item has 1, 2, 4 or 8 bytes.
typedef struct {
    size_t nbytes, itemsize;
    bool compressed;
} Layout;

// The bytes that shuffling or unpacking one block takes.
static size_t block_room(Layout layout) { return least(layout.nbytes, MAX_BLOCK_NBYTES) + SLACK; }

// Stores `count` chunks end to end in `out`, and their sizes in `sizes`. Chunk i is the items of `data`
// from edges[i] to edges[i + 1], padded with zeros. The caller has checked that all of it fits.
FAST void encode_chunks(
    Layout layout, const uint8_t *data, const uint64_t *edges, size_t count, uint8_t *out, uint64_t *sizes,
    uint8_t *block, uint8_t *frame
) {
    for (size_t i = 0; i < count; i++) {
        const uint8_t *chunk = data + edges[i] * layout.itemsize;
        size_t given = (edges[i + 1] - edges[i]) * layout.itemsize, nbytes = layout.nbytes;
        if (given < nbytes) {
            chunk = memcpy(out, chunk, given);
            memset(out + given, 0, nbytes - given);
        }
        if (layout.compressed) {
            nbytes = encode_frame(chunk, nbytes, layout.itemsize, frame, block);
            chunk = frame;
        }
        store_u32(out + nbytes, crc32c(chunk, nbytes, (Upcoming){0}));
        if (chunk != out) copy_past_caches(out, chunk, nbytes);
        out += sizes[i] = nbytes + CRC_NBYTES;
    }
}

// Checks a stored chunk of at least CRC_NBYTES, which needs SLACK, and points the decoder at it.
FAST bool open_chunk(Decoder *decoder, bool compressed, const uint8_t *stored, size_t nbytes, Upcoming out) {
    nbytes -= CRC_NBYTES;
    if (crc32c(stored, nbytes, out) != load_u32(stored + nbytes)) return false;
    return compressed ? open_frame(decoder, stored, nbytes) : open_verbatim(decoder, stored, nbytes);
}
