// Reductions of float32 values, where NumPy takes as long as reading them did.
//
// The loops are plain C, shaped so that the compiler vectorises them. The values are a table with rows of
// `width`, and each column of a run of rows is reduced. With a width of 1, such a lane is contiguous.
#pragma once

#include <math.h>

#include "common.h"

enum { TOTALS = 16, ROWS_AT_ONCE = 4, BUNDLE = 32, STRIP = 8 * BUNDLE, SAMPLE = 64 };

// For a short loop that GCC would otherwise unroll, and then fail to vectorise.
#define ROLLED _Pragma("GCC unroll 1")

// For a function that takes the instructions of its caller, be that FAST or WIDE.
#define PORTABLE static inline __attribute__((always_inline))

// What a value adds to its total. The numbers are those of `Term`, in _lazy/reduce/arithmetic.py.
typedef enum { VALUE, SQUARE, EXPONENTIAL } Term;

// `expf` of a power that is not positive, to about its last bit. libm's would not vectorise. It gives 0 for
// what is too small for a normal float.
PORTABLE float exponential(float power) {
    // Adding this rounds to a whole number, and leaves that in the low bits.
    const float rounder = 0x1.8p23f, rounded = power * 1.44269504f + rounder, doublings = rounded - rounder;
    const float x = (power - doublings * 0.693359375f) + doublings * 2.12194440e-4f;  // ln 2, in two parts
    const float high = ((1.0f / 5040 * x + 1.0f / 720) * x + 1.0f / 120) * x + 1.0f / 24;
    float result = 1 + (x + x * x * ((high * x + 1.0f / 6) * x + 1.0f / 2));
    const uint32_t bits = load_u32((const uint8_t *)&result) + (load_u32((const uint8_t *)&rounded) << 23);
    store_u32((uint8_t *)&result, bits & -(uint32_t)(power > -87));
    return result;
}

// SQUARE and EXPONENTIAL are of the value's distance from a centre.
PORTABLE double addend(Term term, float value, const double *centres, size_t at) {
    if (term == EXPONENTIAL) return exponential(value - (float)centres[at]);
    return term == SQUARE ? (value - centres[at]) * (value - centres[at]) : value;
}

PORTABLE double sum_lane(const float *values, size_t length, const double *centre, Term term) {
    double total = 0;
    size_t at = 0;
    if (length >= TOTALS) {
        double totals[TOTALS] = {0};
        for (; length - at >= TOTALS; at += TOTALS)
            for (size_t i = 0; i < TOTALS; i++) totals[i] += addend(term, values[at + i], centre, 0);
        for (size_t i = 0; i < TOTALS; i += 4)
            total += (totals[i] + totals[i + 1]) + (totals[i + 2] + totals[i + 3]);
    }
    for (; at < length; at++) total += addend(term, values[at], centre, 0);
    return total;
}

PORTABLE void add_rows(
    const float *restrict values, size_t rows, size_t width, const double *restrict centres, Term term,
    double *restrict totals
) {
    for (size_t i = 0; i < width; i++) {
        double total = totals[i];
        for (size_t row = 0; row < rows; row++) total += addend(term, values[row * width + i], centres, i);
        totals[i] = total;
    }
}

PORTABLE void sum_run(
    const float *values, size_t length, size_t width, const double *centres, Term term, double *totals
) {
    if (width == 1) {
        *totals = sum_lane(values, length, centres, term);
        return;
    }
    memset(totals, 0, width * sizeof *totals);
    size_t row = 0;
    for (; length - row >= ROWS_AT_ONCE; row += ROWS_AT_ONCE)
        add_rows(values + row * width, ROWS_AT_ONCE, width, centres, term, totals);
    for (; row < length; row++) add_rows(values + row * width, 1, width, centres, term, totals);
}

// Run i is the rows from edges[i] to edges[i + 1]. It has a row of `totals`, and one of `centres` if the term
// needs those.
typedef struct {
    const float *values;
    const uint64_t *edges;
    size_t runs, width;
    Term term;
    const double *centres;
    double *totals;
} Sums;

PORTABLE void sum_each_run(Sums sums) {
    for (size_t i = 0, width = sums.width; i < sums.runs; i++) {
        const float *run = sums.values + sums.edges[i] * width;
        const size_t length = sums.edges[i + 1] - sums.edges[i];
        double *totals = sums.totals + i * width;
        if (sums.term == VALUE) sum_run(run, length, width, NULL, VALUE, totals);
        else if (sums.term == SQUARE) sum_run(run, length, width, sums.centres + i * width, SQUARE, totals);
        else sum_run(run, length, width, sums.centres + i * width, EXPONENTIAL, totals);
    }
}

#ifdef WIDE
// This fuses products with sums, so a last bit may differ.
WIDE void sum_runs_widely(Sums sums) { sum_each_run(sums); }
#endif

FAST void sum_runs(Sums sums) {
#ifdef WIDE
    if (wide) {
        sum_runs_widely(sums);
        return;
    }
#endif
    sum_each_run(sums);
}

// Runs of one length, and what is sought in them: the largest values for a `sign` of 1, the least for -1.
typedef struct {
    size_t runs, length, width;
    float sign;
} Search;

// The best value of each lane, and its row. As in `argmax`, the first NaN wins, or else the first of equals.
FAST void find_peaks(
    Search search, const float *restrict values, float *restrict peaks, uint32_t *restrict rows
) {
    const size_t width = search.width;
    for (size_t run = 0; run < search.runs; run++, peaks += width, rows += width) {
        memcpy(peaks, values, width * sizeof *peaks);
        memset(rows, 0, width * sizeof *rows);
        for (uint32_t row = 0; row < search.length; row++, values += width)
            for (size_t i = 0; i < width; i++) {
                const float value = values[i], peak = peaks[i];
                const bool wins = !(search.sign * value <= search.sign * peak) & (peak == peak);
                const uint32_t earlier = rows[i];
                peaks[i] = wins ? value : peak;
                rows[i] = wins ? row : earlier;
            }
    }
}

// For each lane, its `k` best values so far, best first, and their positions. NaN is the largest value.
// A place that is still free holds NaN, at a negative position.
typedef struct {
    size_t k;
    float *values;
    int64_t *positions;
} Leaders;

INLINE bool ranks_above(float a, float b) { return !(a <= b) && b == b; }

INLINE void offer(Leaders leaders, size_t lane, float sign, float value, int64_t position) {
    float *values = leaders.values + lane * leaders.k;
    int64_t *positions = leaders.positions + lane * leaders.k;
    for (size_t at = leaders.k; at--;) {
        const bool wins = sign > 0 ? ranks_above(value, values[at]) : ranks_above(values[at], value);
        if (!wins && positions[at] >= 0) break;
        if (at + 1 < leaders.k) values[at + 1] = values[at], positions[at + 1] = positions[at];
        values[at] = value, positions[at] = position;
    }
}

// The bar that a value must clear, once multiplied by the sign, to be worth offering. All clear NaN.
INLINE float bar_of(Leaders leaders, size_t lane, float sign) {
    return sign * leaders.values[(lane + 1) * leaders.k - 1];
}

// A bit for each of the first BUNDLE of `count` values that clears its bar. A `step` of 0 means one bar.
INLINE uint32_t clearing(const float *values, size_t count, float sign, const float *bars, size_t step) {
    uint32_t bits = 0;
    if (count >= BUNDLE)
        ROLLED for (uint32_t i = 0; i < BUNDLE; i++)
            bits |= (uint32_t)!(sign * values[i] <= bars[i * step]) << i;
    else
        for (uint32_t i = 0; i < count; i++) bits |= (uint32_t)!(sign * values[i] <= bars[i * step]) << i;
    return bits;
}

// `b`, unless `a` is known to be larger.
INLINE float larger(float a, float b) { return a > b ? a : b; }

// A bar that at least `k` values of a lane clear, or NaN. It saves most of the offers that a lane's first
// values would get: among BUNDLE interleaved parts, the k with the best peaks each have one such value.
INLINE float first_bar(const float *values, size_t length, float sign, size_t k) {
    if (k >= BUNDLE || length < BUNDLE) return NAN;
    float peaks[BUNDLE], beaten[BUNDLE];
    for (size_t i = 0; i < BUNDLE; i++) peaks[i] = -INFINITY;
    for (size_t at = 0; at + BUNDLE <= least(length, BUNDLE * BUNDLE); at += BUNDLE)
        ROLLED for (size_t i = 0; i < BUNDLE; i++) peaks[i] = larger(sign * values[at + i], peaks[i]);
    ROLLED for (size_t i = 0; i < BUNDLE; i++) {
        uint32_t rivals = 0;
        UNROLLED for (size_t other = 0; other < BUNDLE; other++) rivals += peaks[other] > peaks[i];
        beaten[i] = rivals >= (uint32_t)k ? peaks[i] : -INFINITY;
    }
    UNROLLED for (size_t half = BUNDLE / 2; half; half /= 2)
        ROLLED for (size_t i = 0; i < half; i++) beaten[i] = larger(beaten[i + half], beaten[i]);
    return beaten[0] > -INFINITY ? beaten[0] : NAN;
}

// The step after `at`, of `count`. Every SAMPLE-th comes first, and then the others: taken in order, each of
// some ascending values would displace all the leaders.
INLINE size_t next_step(size_t at, size_t count) {
    if (at % SAMPLE == 0) return at + SAMPLE < count ? at + SAMPLE : 1;
    return at + 1 + ((at + 1) % SAMPLE == 0);
}

INLINE void lead_lane(
    Search search, const float *values, const int64_t *positions, Leaders leaders, size_t lane
) {
    const float sign = search.sign, first = first_bar(values, search.length, sign, leaders.k);
    const size_t bundles = (search.length + BUNDLE - 1) / BUNDLE;
    for (size_t bundle = 0; bundle < bundles; bundle = next_step(bundle, bundles)) {
        const float last = bar_of(leaders, lane, sign), bar = last > first || first != first ? last : first;
        const size_t at = bundle * BUNDLE;
        uint32_t bits = clearing(values + at, search.length - at, sign, &bar, 0);
        for (; bits; bits &= bits - 1) {
            const size_t row = at + (size_t)__builtin_ctz(bits);
            offer(leaders, lane, sign, values[row], positions[row]);
        }
    }
}

// Up to STRIP lanes side by side, from `lane` on.
INLINE void lead_strip(
    Search search, const float *values, const int64_t *positions, Leaders leaders, size_t lane
) {
    const size_t count = least(search.width - lane % search.width, STRIP);
    const float sign = search.sign;
    float bars[STRIP];
    for (size_t i = 0; i < count; i++) bars[i] = bar_of(leaders, lane + i, sign);
    for (size_t row = 0; row < search.length; row = next_step(row, search.length)) {
        const float *own = values + row * search.width;
        for (size_t at = 0; at < count; at += BUNDLE)
            for (uint32_t bits = clearing(own + at, count - at, sign, bars + at, 1); bits; bits &= bits - 1) {
                const size_t i = at + (size_t)__builtin_ctz(bits);
                offer(leaders, lane + i, sign, own[i], positions[row]);
                bars[i] = bar_of(leaders, lane + i, sign);
            }
    }
}

// Lets the values challenge the leaders of their lanes. `positions` has one for each row of a run.
FAST void challenge_leaders(Search search, const float *values, const int64_t *positions, Leaders leaders) {
    const size_t width = search.width;
    for (size_t run = 0; run < search.runs; run++) {
        const float *first = values + run * search.length * width;
        if (width == 1)
            lead_lane(search, first, positions, leaders, run);
        else
            for (size_t at = 0; at < width; at += STRIP)
                lead_strip(search, first + at, positions, leaders, run * width + at);
    }
}

INLINE uint64_t bits_of(double value) { return load_u64((const uint8_t *)&value); }

// Adds 1 to counts[floor(value * scale) - first] for each value. One beyond the bins goes to the last.
FAST void count_bins(
    const float *values, size_t size, double scale, double first, int64_t *counts, size_t bins
) {
    // Adding this rounds to a whole number, and leaves that in the low bits. `floor` would not vectorise.
    const double rounder = 0x1.8p52;
    uint64_t found[STRIP];
    for (size_t at = 0; at < size; at += STRIP) {
        const size_t count = least(size - at, STRIP);
        for (size_t i = 0; i < count; i++) {
            const double scaled = values[at + i] * scale, rounded = (scaled - first) + rounder;
            found[i] = bits_of(rounded) - bits_of(rounder) - ((rounded - rounder) + first > scaled);
        }
        for (size_t i = 0; i < count; i++) counts[least(found[i], bins - 1)]++;
    }
}
