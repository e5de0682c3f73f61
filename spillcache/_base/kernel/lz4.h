// The LZ4 block format: a decoder for any block, and an encoder made for bit planes.
//
// A block is a series of sequences. Each has a token, some literal bytes, and then a match: an offset
// back into the output, and how much to copy from there. The token's two halves hold the two lengths, and
// one that is 15 goes on in further bytes. The last sequence has no match.
#pragma once

#include "common.h"

enum {
    LZ4_MIN_MATCH = 4,
    LZ4_LONG = 15,
    LZ4_LAST_LITERALS = 5,  // the format's rules: a block ends in this many literals,
    LZ4_LAST_MATCH = 12,    // and no match starts closer than this to its end
};

// Copies forwards in whole vectors. Both sides need SLACK, and must be a vector or more apart.
INLINE void copy_vectors(uint8_t *to, const uint8_t *from, size_t nbytes) {
    size_t at = 0;
    do store_vector(to + at, load_vector(from + at));
    while ((at += VECTOR) < nbytes);
}

// Encoding

enum { WINDOW = 32 };         // the same on every CPU, so that the frames are too
enum { SHORTEST_MATCH = 6 };  // shorter ones save a fifth of a percent, and cost a tenth of the speed

INLINE uint8_t *put_length(uint8_t *out, size_t length) {
    if (length < LZ4_LONG) return out;
    for (length -= LZ4_LONG; length >= 255; length -= 255) *out++ = 255;
    *out++ = (uint8_t)length;
    return out;
}

// Writes a sequence, which has no match if `matched` is 0. Returns its end, or NULL if it might not fit.
INLINE uint8_t *put_sequence(
    uint8_t *out, const uint8_t *limit, const uint8_t *literals, size_t count, size_t offset, size_t matched
) {
    if (count + (count + matched) / 128 + SLACK > (size_t)(limit - out)) return NULL;
    size_t extra = matched ? matched - LZ4_MIN_MATCH : 0;
    *out++ = (uint8_t)(least(count, LZ4_LONG) << 4 | least(extra, LZ4_LONG));
    out = put_length(out, count);
    copy_vectors(out, literals, count);
    out += count;
    if (!matched) return out;
    *out++ = (uint8_t)offset;
    *out++ = (uint8_t)(offset >> 8);
    return put_length(out, extra);
}

// A bit for each byte of the window from `here` that equals the byte `offset` before it.
INLINE uint32_t repeats(const uint8_t *here, size_t offset) { return equal_bytes(here, here - offset); }

// The bits at which SHORTEST_MATCH set bits in a row begin.
INLINE uint32_t run_starts(uint32_t bits) {
    bits &= bits >> 1;
    bits &= bits >> 2;
    return bits & bits >> (SHORTEST_MATCH - 4);
}

// Compresses a stream of 8 planes, which needs SLACK. Returns the size, or 0 if `room` is too little.
//
// In floats, a plane is either noise, or nearly constant, or nearly the same as the plane before it. So
// there is no hash table: only those two offsets are tried, a window at a time.
FAST size_t lz4_encode_planes(const uint8_t *stream, size_t nbytes, uint8_t *out, size_t room) {
    const size_t plane_nbytes = nbytes / 8;
    uint8_t *next = out;
    size_t done = 0, at = 1, misses = 0;
    while (at + WINDOW + LZ4_LAST_MATCH <= nbytes) {
        uint32_t like_plane = at >= plane_nbytes ? run_starts(repeats(stream + at, plane_nbytes)) : 0;
        uint32_t constant = run_starts(repeats(stream + at, 1));
        if (!(like_plane | constant)) {
            at += WINDOW - SHORTEST_MATCH + 1 + 8 * misses++;  // ever faster through noise
            continue;
        }
        int first = __builtin_ctz(like_plane | constant);
        size_t offset = like_plane >> first & 1 ? plane_nbytes : 1;
        size_t start = at + (size_t)first, stop = start, end = nbytes - LZ4_LAST_LITERALS;
        uint32_t differing;
        while (!(differing = ~repeats(stream + stop, offset)) && stop + WINDOW < end) stop += WINDOW;
        stop = differing ? least(stop + (size_t)__builtin_ctz(differing), end) : end;
        // A long step may have landed in the middle of the match.
        while (misses && start > done && start > offset && stream[start - 1] == stream[start - 1 - offset])
            start--;

        next = put_sequence(next, out + room, stream + done, start - done, offset, stop - start);
        if (!next) return 0;
        done = at = stop;
        misses = 0;
    }
    next = put_sequence(next, out + room, stream + done, nbytes - done, 0, 0);
    return next ? (size_t)(next - out) : 0;
}

// Decoding

// The whole length, given the token's half. SIZE_MAX / 2, which fits nowhere, if the input ends first.
INLINE size_t take_length(const uint8_t **in, const uint8_t *end, size_t length) {
    if (length < LZ4_LONG) return length;
    while (*in < end) {
        uint8_t more = *(*in)++;
        length += more;
        if (more < 255) return length;
    }
    return SIZE_MAX / 2;
}

// A match may overlap its own output, which then repeats with the period `offset`.
INLINE void copy_match(uint8_t *out, size_t offset, size_t length) {
    if (offset >= VECTOR) {
        copy_vectors(out, out - offset, length);
    } else if (offset == 1) {
        Vector same = every_byte(out[-1]);
        for (size_t at = 0; at < length; at += VECTOR) store_vector(out + at, same);
    } else {
        // Each copy doubles what there is to copy from, until that fills a vector.
        size_t at = 0;
        for (; at < length && offset < VECTOR; at += offset, offset *= 2)
            store_vector(out + at, load_vector(out + at - offset));
        if (at < length) copy_vectors(out + at, out + at - offset, length - at);
    }
}

// Whether untrusted input decodes to exactly `nbytes`. Both buffers need SLACK.
FAST bool lz4_decode(const uint8_t *in, size_t in_nbytes, uint8_t *out, size_t nbytes) {
    const uint8_t *end = in + in_nbytes;
    size_t done = 0;
    while (in < end) {
        uint8_t token = *in++;
        size_t count = take_length(&in, end, token >> 4);
        if (count > (size_t)(end - in) || count > nbytes - done) return false;
        copy_vectors(out + done, in, count);
        in += count;
        done += count;
        if (end - in < 2) return in == end && done == nbytes;

        size_t offset = in[0] | (size_t)in[1] << 8;
        in += 2;
        size_t matched = take_length(&in, end, token & LZ4_LONG) + LZ4_MIN_MATCH;
        if (offset == 0 || offset > done || matched > nbytes - done) return false;
        copy_match(out + done, offset, matched);
        done += matched;
    }
    return false;
}
