// The kernel's two jobs, on plain memory. A stored chunk is a frame or the raw bytes, then a CRC32C.
#pragma once

#include <stdlib.h>
#include <unistd.h>

#include "crc32c.h"
#include "frame.h"

enum { MAX_OVERHEAD = HEADER_NBYTES + CRC_NBYTES };

// What all the chunks of a column have in common. The item size is 2 or 4 if they are compressed.
typedef struct {
    size_t nbytes, itemsize;
    bool compressed;
} Layout;

// Where a stored chunk lies: an entry of a shard's index, and so untrusted.
typedef struct {
    uint64_t offset, nbytes;
} Entry;

// `count` items from item `start` of a chunk go to item `at` of the result.
typedef struct {
    uint64_t chunk, start, count, at;
} Piece;

// What either job works in: room for a shuffled block, and for a stored chunk.
typedef struct {
    uint8_t *block, *chunk;
} Workspace;

static Workspace make_workspace(Layout layout) {
    return (Workspace){
        .block = malloc(least(layout.nbytes, MAX_BLOCK_NBYTES) + SLACK),
        .chunk = malloc(layout.nbytes + MAX_OVERHEAD + SLACK),
    };
}

static void free_workspace(Workspace workspace) {
    free(workspace.block);
    free(workspace.chunk);
}

// Stores `count` chunks end to end in `out`, and their sizes in `sizes`. Chunk i is the items of `data`
// from edges[i] to edges[i + 1], padded with zeros. The caller has checked that all of it fits.
FAST void encode_chunks(
    Layout layout, const uint8_t *data, const uint64_t *edges, size_t count, uint8_t *out, uint64_t *sizes,
    Workspace workspace
) {
    for (size_t i = 0; i < count; i++) {
        const uint8_t *chunk = data + edges[i] * layout.itemsize;
        size_t given = (edges[i + 1] - edges[i]) * layout.itemsize, nbytes = layout.nbytes;
        if (given < nbytes) {
            chunk = memcpy(out, chunk, given);
            memset(out + given, 0, nbytes - given);
        }
        if (layout.compressed) {
            nbytes = encode_frame(chunk, nbytes, layout.itemsize, workspace.chunk, workspace.block);
            chunk = workspace.chunk;
        }
        store_u32(out + nbytes, crc32c(chunk, nbytes));
        if (chunk != out) copy_past_caches(out, chunk, nbytes);
        out += sizes[i] = nbytes + CRC_NBYTES;
    }
}

// Reads a chunk into `stored`, and checks it.
FAST bool open_chunk(Decoder *decoder, Layout layout, int fd, Entry entry, uint8_t *stored) {
    if (entry.nbytes < CRC_NBYTES || entry.nbytes > layout.nbytes + MAX_OVERHEAD) return false;
    if (pread(fd, stored, entry.nbytes, (off_t)entry.offset) != (ssize_t)entry.nbytes) return false;
    size_t nbytes = entry.nbytes - CRC_NBYTES;
    if (crc32c(stored, nbytes) != load_u32(stored + nbytes)) return false;
    return layout.compressed ? open_frame(decoder, stored, nbytes) : open_verbatim(decoder, stored, nbytes);
}

// Reads, checks and decodes pieces in order, up to the first chunk that fails for any reason. Returns how
// many it did. Pieces of one chunk that follow each other share a read. The caller has checked that each
// lies within a chunk, and within `out`.
FAST size_t read_pieces(
    Layout layout, int fd, const Entry *index, size_t entries, const Piece *pieces, size_t count,
    uint8_t *out, Workspace workspace
) {
    Decoder decoder = {.nbytes = layout.nbytes, .itemsize = layout.itemsize, .scratch = workspace.block};
    for (size_t done = 0; done < count; done++) {
        Piece piece = pieces[done];
        bool is_open = done && piece.chunk == pieces[done - 1].chunk;
        if (!is_open && !open_chunk(&decoder, layout, fd, index[piece.chunk % entries], workspace.chunk))
            return done;
        size_t start = piece.start * layout.itemsize, stop = start + piece.count * layout.itemsize;
        if (!decode_range(&decoder, start, stop, out + piece.at * layout.itemsize)) return done;
    }
    return count;
}
