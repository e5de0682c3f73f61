// Blosc 1 frames with LZ4 and the bit shuffle, as c-blosc reads and writes them.
//
//   header   version, LZ4's version, flags and item size in a byte each; then the decoded size, the size
//            of a block and the size of the frame, as uint32
//   table    where each block starts in the frame, as uint32
//   blocks   each is shuffled, and stored as one stream for each byte of the item, or as a single one
//   stream   its stored size as uint32, then an LZ4 block, or the bytes themselves if that is their size
#pragma once

#include "bitshuffle.h"
#include "lz4.h"

enum {
    VERSION_AT,
    LZ4_VERSION_AT,
    FLAGS_AT,
    ITEMSIZE_AT,
    NBYTES_AT,
    BLOCK_NBYTES_AT = 8,
    FRAME_NBYTES_AT = 12
};
enum { HEADER_NBYTES = 16, BLOSC_VERSION = 2, LZ4_VERSION = 1 };
enum { FLAG_VERBATIM = 0x02, FLAG_BITSHUFFLE = 0x04, FLAG_UNSPLIT = 0x10, FLAG_LZ4 = 0x20 };
enum { MAX_BLOCK_NBYTES = 1 << 16, MIN_SPLIT_ITEMS = 128 };

// Blosc's rules for a block of `nbytes`, in a frame whose full blocks have `block_nbytes`.
static inline bool is_shuffled(size_t nbytes, size_t itemsize) { return nbytes / itemsize % 8 == 0; }

static inline size_t stream_count(size_t nbytes, size_t block_nbytes, size_t itemsize, uint8_t flags) {
    bool split = !(flags & FLAG_UNSPLIT) && nbytes == block_nbytes && nbytes / itemsize >= MIN_SPLIT_ITEMS;
    return split ? itemsize : 1;
}

// Encoding

enum { USUAL_BLOCK_NBYTES = 1 << 15 };  // stays in the CPU's cache, and is little to unpack for one row

// Equal blocks that can be shuffled, so that only a few items are left for a short last one.
static size_t choose_block_nbytes(size_t nbytes, size_t itemsize) {
    size_t blocks = (nbytes + USUAL_BLOCK_NBYTES - 1) / USUAL_BLOCK_NBYTES;
    size_t share = nbytes / blocks;
    return share < 8 * itemsize ? nbytes : share - share % (8 * itemsize);
}

// Writes the table and the blocks after a frame's header. Returns the frame's size, or 0 if over `room`.
FAST size_t encode_blocks(const uint8_t *chunk, uint8_t *frame, size_t room, uint8_t *scratch) {
    const size_t itemsize = frame[ITEMSIZE_AT], nbytes = load_u32(frame + NBYTES_AT);
    const size_t block_nbytes = load_u32(frame + BLOCK_NBYTES_AT);
    const size_t blocks = (nbytes + block_nbytes - 1) / block_nbytes;
    size_t end = HEADER_NBYTES + 4 * blocks;
    if (end > room) return 0;
    for (size_t block = 0; block < blocks; block++, chunk += block_nbytes) {
        store_u32(frame + HEADER_NBYTES + 4 * block, end);
        size_t length = least(block_nbytes, nbytes - block * block_nbytes);
        if (is_shuffled(length, itemsize)) shuffle(chunk, length / itemsize, itemsize, scratch);
        else memcpy(scratch, chunk, length);

        size_t stream_nbytes = length / stream_count(length, block_nbytes, itemsize, frame[FLAGS_AT]);
        for (const uint8_t *stream = scratch; stream < scratch + length; stream += stream_nbytes) {
            if ((end += 4) > room) return 0;
            size_t stored =
                lz4_encode_planes(stream, stream_nbytes, frame + end, least(stream_nbytes, room - end));
            if (!stored) {
                if (stream_nbytes > room - end) return 0;
                memcpy(frame + end, stream, stored = stream_nbytes);
            }
            store_u32(frame + end - 4, stored);
            end += stored;
        }
    }
    return end;
}

// Makes the frame of a chunk, and returns its size: at most HEADER_NBYTES more than the chunk's.
FAST size_t
encode_frame(const uint8_t *chunk, size_t nbytes, size_t itemsize, uint8_t *frame, uint8_t *scratch) {
    frame[VERSION_AT] = BLOSC_VERSION;
    frame[LZ4_VERSION_AT] = LZ4_VERSION;
    frame[FLAGS_AT] = FLAG_LZ4 | FLAG_BITSHUFFLE;
    frame[ITEMSIZE_AT] = (uint8_t)itemsize;
    store_u32(frame + NBYTES_AT, nbytes);
    store_u32(frame + BLOCK_NBYTES_AT, choose_block_nbytes(nbytes, itemsize));
    size_t frame_nbytes = encode_blocks(chunk, frame, HEADER_NBYTES + nbytes, scratch);
    if (!frame_nbytes) {
        frame[FLAGS_AT] |= FLAG_VERBATIM;
        memcpy(frame + HEADER_NBYTES, chunk, nbytes);
        frame_nbytes = HEADER_NBYTES + nbytes;
    }
    store_u32(frame + FRAME_NBYTES_AT, frame_nbytes);
    return frame_nbytes;
}

// Decoding. Every byte of a frame is untrusted, whatever its checksum says.

// A frame being read, and the block of it that was last unpacked.
typedef struct {
    size_t nbytes, itemsize;  // what the caller expects
    uint8_t *scratch;         // holds a block, and SLACK
    const uint8_t *frame;     // needs SLACK
    size_t frame_nbytes, block_nbytes;
    size_t block_start, block_stop;  // in decoded bytes
    bool shuffled;
    const uint8_t *streams[MAX_ITEMSIZE];  // in the frame or in `scratch`; only the first if not shuffled
} Decoder;

// Takes bytes that need no decoding as one block that is already unpacked.
static bool open_verbatim(Decoder *self, const uint8_t *bytes, size_t nbytes) {
    self->streams[0] = bytes;
    self->shuffled = false;
    self->block_start = 0;
    self->block_stop = nbytes;
    return nbytes == self->nbytes;
}

// False if the header is wrong, or is that of a kind of frame that is left to Blosc.
static bool open_frame(Decoder *self, const uint8_t *frame, size_t frame_nbytes) {
    if (frame_nbytes < HEADER_NBYTES || frame[VERSION_AT] != BLOSC_VERSION) return false;
    if (load_u32(frame + NBYTES_AT) != self->nbytes || load_u32(frame + FRAME_NBYTES_AT) != frame_nbytes)
        return false;
    if ((frame[FLAGS_AT] & ~(FLAG_UNSPLIT | FLAG_VERBATIM)) != (FLAG_LZ4 | FLAG_BITSHUFFLE)) return false;
    if (frame[LZ4_VERSION_AT] != LZ4_VERSION || frame[ITEMSIZE_AT] != self->itemsize) return false;

    size_t block_nbytes = load_u32(frame + BLOCK_NBYTES_AT);
    if (!block_nbytes || block_nbytes > least(self->nbytes, MAX_BLOCK_NBYTES)) return false;
    if (frame[FLAGS_AT] & FLAG_VERBATIM)
        return open_verbatim(self, frame + HEADER_NBYTES, frame_nbytes - HEADER_NBYTES);
    self->frame = frame;
    self->frame_nbytes = frame_nbytes;
    self->block_nbytes = block_nbytes;
    self->block_start = self->block_stop = 0;
    size_t blocks = (self->nbytes + block_nbytes - 1) / block_nbytes;
    return block_nbytes % self->itemsize == 0 && HEADER_NBYTES + 4 * blocks <= frame_nbytes;
}

// Undoes the LZ4 of one block. Streams that were stored as they are stay where they lie.
FAST bool unpack_block(Decoder *self, size_t block) {
    const size_t start = block * self->block_nbytes, length = least(self->block_nbytes, self->nbytes - start);
    const size_t count = stream_count(length, self->block_nbytes, self->itemsize, self->frame[FLAGS_AT]);
    const size_t stream_nbytes = length / count;
    self->shuffled = is_shuffled(length, self->itemsize);
    size_t at = load_u32(self->frame + HEADER_NBYTES + 4 * block);
    for (size_t i = 0; i < count; i++) {
        if ((at += 4) > self->frame_nbytes) return false;
        const uint8_t *stream = self->frame + at;
        size_t stored = load_u32(stream - 4);
        if ((at += stored) > self->frame_nbytes) return false;

        uint8_t *unpacked = self->scratch + i * stream_nbytes;
        self->streams[i] = unpacked;
        if (stored != stream_nbytes) {
            if (!lz4_decode(stream, stored, unpacked, stream_nbytes)) return false;
        } else if (self->shuffled) {
            self->streams[i] = stream;
        } else {
            memcpy(unpacked, stream, stored);
        }
    }
    for (size_t i = count; i < self->itemsize; i++)
        self->streams[i] = self->streams[0] + i * length / self->itemsize;
    self->block_start = start;
    self->block_stop = start + length;
    return true;
}

// Decodes the bytes from `start` to `stop`, which are whole items within the chunk.
FAST bool decode_range(Decoder *self, size_t start, size_t stop, Widening widening, uint8_t *out) {
    const size_t itemsize = self->itemsize;
    while (start < stop) {
        bool unpacked = self->block_start <= start && start < self->block_stop;
        if (!unpacked && !unpack_block(self, start / self->block_nbytes)) return false;
        size_t first = start - self->block_start, length = least(stop, self->block_stop) - start;
        if (self->shuffled) {
            size_t plane_nbytes = (self->block_stop - self->block_start) / itemsize / 8;
            unshuffle(
                self->streams, plane_nbytes, itemsize, first / itemsize, (first + length) / itemsize,
                widening, out
            );
        } else {
            deliver(widening, self->streams[0] + first, length, out);
        }
        start += length;
        out += length / itemsize * result_itemsize(widening, itemsize);
    }
    return true;
}
