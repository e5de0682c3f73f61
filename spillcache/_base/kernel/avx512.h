// Faster forms of the bit shuffle and of the checksum, for Ice Lake, Zen 4 and later. common.h includes it.
#pragma once

#define WIDE static __attribute__((target("avx512f,avx512bw,avx512vbmi,gfni,vpclmulqdq")))
#define WIDE_INLINE WIDE inline __attribute__((always_inline))

static bool has_wide_instructions(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi") &&
           __builtin_cpu_supports("gfni") && __builtin_cpu_supports("vpclmulqdq");
}

// The bit shuffle. bitshuffle.h has the words.
//
// A "slab" is 512 bytes of items. Eight vectors hold it, one for each bit of a byte, and each has an equal
// share of every stream. A byte transpose brings the 8 planes' bytes together, GFNI transposes their bits,
// and one permutation puts the streams' bytes in turn.

enum { SLAB = 512 };
typedef uint8_t Bytes __attribute__((vector_size(64)));

WIDE_INLINE Bytes byte_numbers(void) {
    const __m512i eights = _mm512_set_epi64(7, 6, 5, 4, 3, 2, 1, 0) * 0x0808080808080808;
    return (Bytes)(eights + 0x0706050403020100);
}

// In each lane, a byte's place is 3 bits of row and 4 of column. Each round rotates those 7 bits by one.
WIDE_INLINE void rotate_places(__m512i rows[8], int rounds) {
    UNROLLED for (int round = 0; round < rounds; round++) {
        __m512i mixed[8];
        UNROLLED for (int i = 0; i < 4; i++) {
            mixed[2 * i] = _mm512_unpacklo_epi8(rows[i], rows[i + 4]);
            mixed[2 * i + 1] = _mm512_unpackhi_epi8(rows[i], rows[i + 4]);
        }
        UNROLLED for (int i = 0; i < 8; i++) rows[i] = mixed[i];
    }
}

// In each 8 bytes, bit j of byte i becomes what bit i of byte 7 - j was.
WIDE_INLINE __m512i turn_bits(__m512i bytes) {
    return _mm512_gf2p8affine_epi64_epi8(_mm512_set1_epi64((long long)0x8040201008040201), bytes, 0);
}

WIDE_INLINE __m512i load_halves(const uint8_t *low, const uint8_t *high) {
    __m512i value = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i_u *)low));
    return _mm512_inserti64x4(value, _mm256_loadu_si256((const __m256i_u *)high), 1);
}

WIDE_INLINE void store_halves(uint8_t *low, uint8_t *high, __m512i value) {
    _mm256_storeu_si256((__m256i_u *)low, _mm512_castsi512_si256(value));
    _mm256_storeu_si256((__m256i_u *)high, _mm512_extracti64x4_epi64(value, 1));
}

WIDE_INLINE __m512i load_quarters(const uint8_t *const from[4], size_t at) {
    __m512i value = _mm512_castsi128_si512(_mm_loadu_si128((const __m128i_u *)(from[0] + at)));
    value = _mm512_inserti32x4(value, _mm_loadu_si128((const __m128i_u *)(from[1] + at)), 1);
    value = _mm512_inserti32x4(value, _mm_loadu_si128((const __m128i_u *)(from[2] + at)), 2);
    return _mm512_inserti32x4(value, _mm_loadu_si128((const __m128i_u *)(from[3] + at)), 3);
}

WIDE_INLINE void store_quarters(uint8_t *to, size_t step, __m512i value) {
    _mm_storeu_si128((__m128i_u *)to, _mm512_castsi512_si128(value));
    _mm_storeu_si128((__m128i_u *)(to + step), _mm512_extracti32x4_epi32(value, 1));
    _mm_storeu_si128((__m128i_u *)(to + 2 * step), _mm512_extracti32x4_epi32(value, 2));
    _mm_storeu_si128((__m128i_u *)(to + 3 * step), _mm512_extracti32x4_epi32(value, 3));
}

WIDE_INLINE void shuffle_slab(const uint8_t *items, size_t itemsize, uint8_t *planes, size_t plane_nbytes) {
    const Bytes n = byte_numbers() ^ 7;  // for `turn_bits`
    const Bytes by_stream = itemsize == 2 ? (n & 31) << 1 | n >> 5 : (n & 15) << 2 | n >> 4;
    __m512i rows[8];
    UNROLLED for (size_t k = 0; k < 8; k++) {
        prefetch_ahead(items + 64 * k);
        __m512i some = itemsize == 2 ? load_halves(items + 32 * k, items + SLAB / 2 + 32 * k)
                                     : _mm512_loadu_si512(items + 64 * k);
        rows[k] = turn_bits(_mm512_permutexvar_epi8((__m512i)by_stream, some));
    }
    rotate_places(rows, 4);
    UNROLLED for (size_t bit = 0; bit < 8; bit++, planes += plane_nbytes) {
        if (itemsize == 2) store_halves(planes, planes + 8 * plane_nbytes, rows[bit]);
        else store_quarters(planes, 8 * plane_nbytes, rows[bit]);
    }
}

WIDE_INLINE void store_widened(uint8_t *to, WideningKind kind, __m256i narrow) {
    prefetch_ahead(to);
    if (kind == FROM_FLOAT16) _mm512_storeu_ps(to, _mm512_cvtph_ps(narrow));
    else _mm512_storeu_si512(to, _mm512_slli_epi32(_mm512_cvtepu16_epi32(narrow), 16));
}

WIDE_INLINE void unshuffle_slab(
    const uint8_t *const streams[], size_t plane_nbytes, size_t at, size_t itemsize, WideningKind kind,
    uint8_t *items
) {
    const Bytes n = byte_numbers();
    const Bytes by_item = itemsize == 2 ? (n & 1) << 5 | n >> 1 : (n & 3) << 4 | n >> 2;
    __m512i rows[8];
    UNROLLED for (size_t bit = 0; bit < 8; bit++, at += plane_nbytes)  // backwards, for `turn_bits`
        rows[7 - bit] =
            itemsize == 2 ? load_halves(streams[0] + at, streams[1] + at) : load_quarters(streams, at);
    rotate_places(rows, 3);
    UNROLLED for (size_t k = 0; k < 8; k++) {
        __m512i some = _mm512_permutexvar_epi8((__m512i)by_item, turn_bits(rows[k]));
        if (kind != AS_STORED) {
            store_widened(items + 64 * k, kind, _mm512_castsi512_si256(some));
            store_widened(items + SLAB + 64 * k, kind, _mm512_extracti64x4_epi64(some, 1));
            continue;
        }
        prefetch_near(items + 64 * k);
        if (itemsize == 2) store_halves(items + 32 * k, items + SLAB / 2 + 32 * k, some);
        else _mm512_storeu_si512(items + 64 * k, some);
    }
}

// `nbytes` is a number of whole slabs.
WIDE void
shuffle_slabs(const uint8_t *items, size_t nbytes, size_t itemsize, uint8_t *planes, size_t plane_nbytes) {
    for (size_t done = 0; done < nbytes; done += SLAB) {
        if (itemsize == 2) shuffle_slab(items + done, 2, planes + done / 16, plane_nbytes);
        else shuffle_slab(items + done, 4, planes + done / 32, plane_nbytes);
    }
}

WIDE void unshuffle_slabs(
    const uint8_t *const streams[], size_t plane_nbytes, size_t at, size_t itemsize, size_t nbytes,
    WideningKind kind, uint8_t *items
) {
    const uint8_t *const own[] = {streams[0], streams[1], streams[2], streams[3]};  // safe from the stores
    for (size_t done = 0; done < nbytes; done += SLAB) {
        if (itemsize == 4) unshuffle_slab(own, plane_nbytes, at + done / 32, 4, AS_STORED, items + done);
        else if (kind == AS_STORED) unshuffle_slab(own, plane_nbytes, at + done / 16, 2, kind, items + done);
        else unshuffle_slab(own, plane_nbytes, at + done / 16, 2, kind, items + 2 * done);
    }
}

// The checksum

enum { FOLDED_NBYTES = 256 };

// Makes FOLDED_NBYTES whose CRC32C, from 0, is that of `data` from `sum`. `nbytes` is a multiple of them.
WIDE void crc_fold(uint32_t sum, const uint8_t *data, size_t nbytes, uint8_t *folded, Upcoming upcoming) {
    // Modulo the CRC's polynomial, x^(8 * FOLDED_NBYTES + 31) and x^(8 * FOLDED_NBYTES - 33).
    const __m512i factors = _mm512_broadcast_i32x4(_mm_set_epi64x(0xB9E02B86, 0xDCB17AA4));
    __m512i sums[4];
    UNROLLED for (size_t i = 0; i < 4; i++) sums[i] = _mm512_loadu_si512(data + 64 * i);
    sums[0] ^= _mm512_set_epi64(0, 0, 0, 0, 0, 0, 0, sum);
    for (size_t at = FOLDED_NBYTES; at < nbytes; at += FOLDED_NBYTES) {
        UNROLLED for (size_t i = 0; i < 4; i++) {
            if (at < upcoming.nbytes) __builtin_prefetch(upcoming.start + at - 64 * (4 - i), 0, 2);
            __m512i low = _mm512_clmulepi64_epi128(sums[i], factors, 0x00);
            __m512i high = _mm512_clmulepi64_epi128(sums[i], factors, 0x11);
            sums[i] = low ^ high ^ _mm512_loadu_si512(data + at + 64 * i);
        }
    }
    UNROLLED for (size_t i = 0; i < 4; i++) _mm512_storeu_si512(folded + 64 * i, sums[i]);
}
