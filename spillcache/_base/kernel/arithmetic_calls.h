// The Python functions of arithmetic.h. Each checks that its arrays fit together, and lets go of the GIL.
#pragma once

#include <Python.h>

#include "arithmetic.h"

// Whether a buffer is an aligned table of just `rows` by `width` items, however large the numbers are.
static bool holds(const Py_buffer *buffer, size_t itemsize, size_t rows, size_t width) {
    size_t size, nbytes;
    if (__builtin_mul_overflow(rows, width, &size) || __builtin_mul_overflow(size, itemsize, &nbytes))
        return false;
    return (size_t)buffer->len == nbytes && (uintptr_t)buffer->buf % itemsize == 0;
}

// Ends a call that took `count` buffers, and that did its work if they were `fitting`.
static PyObject *conclude(bool fitting, Py_buffer *buffers, size_t count) {
    while (count--) PyBuffer_Release(buffers + count);
    if (fitting) return Py_NewRef(Py_None);
    PyErr_SetString(PyExc_ValueError, "the arrays do not fit together");
    return NULL;
}

#define WITHOUT_GIL(call)                                                                                    \
    do {                                                                                                     \
        PyThreadState *thread = PyEval_SaveThread();                                                         \
        call;                                                                                                \
        PyEval_RestoreThread(thread);                                                                        \
    } while (false)

// An "O&" converter, from a tuple. A search has at least one value, and its rows fit in 32 bits.
static int parse_search(PyObject *tuple, void *result) {
    Py_ssize_t runs, length, width, size;
    int largest;
    if (!PyArg_Parse(tuple, "(nnnp)", &runs, &length, &width, &largest)) return false;
    *(Search *)result = (Search){(size_t)runs, (size_t)length, (size_t)width, largest ? 1 : -1};
    bool possible = runs > 0 && length > 0 && width > 0 && length <= UINT32_MAX &&
                    !__builtin_mul_overflow(runs, width, &size);
    if (!possible) PyErr_SetString(PyExc_ValueError, "no array has this shape");
    return possible;
}

static PyObject *py_sum_runs(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_ssize_t columns;
    unsigned char term;
    Py_buffer taken[4], *values = taken, *table = taken + 1, *centres = taken + 2, *totals = taken + 3;
    if (!PyArg_ParseTuple(args, "y*ny*bz*w*", values, &columns, table, &term, centres, totals)) return NULL;
    const uint64_t *edges = table->buf;
    const size_t width = (size_t)columns, runs = (size_t)table->len / sizeof *edges - 1;
    bool fitting = table->len >= 8 && holds(table, 8, runs + 1, 1) && holds(values, 4, edges[runs], width) &&
                   columns > 0 && holds(totals, 8, runs, width) && term <= EXPONENTIAL &&
                   (term == VALUE || holds(centres, 8, runs, width));
    for (size_t i = 0; fitting && i < runs; i++) fitting = edges[i] <= edges[i + 1];
    const Sums sums = {values->buf, edges, runs, width, term, centres->buf, totals->buf};
    if (fitting) WITHOUT_GIL(sum_runs(sums));
    return conclude(fitting, taken, 4);
}

static PyObject *py_find_peaks(PyObject *Py_UNUSED(module), PyObject *args) {
    Search search;
    Py_buffer taken[3], *values = taken, *peaks = taken + 1, *rows = taken + 2;
    if (!PyArg_ParseTuple(args, "O&y*w*w*", parse_search, &search, values, peaks, rows)) return NULL;
    const size_t lanes = search.runs * search.width;
    bool fitting =
        holds(values, 4, lanes, search.length) && holds(peaks, 4, lanes, 1) && holds(rows, 4, lanes, 1);
    if (fitting) WITHOUT_GIL(find_peaks(search, values->buf, peaks->buf, rows->buf));
    return conclude(fitting, taken, 3);
}

static PyObject *py_challenge_leaders(PyObject *Py_UNUSED(module), PyObject *args) {
    Search search;
    Py_buffer taken[4], *values = taken, *positions = taken + 1, *best = taken + 2, *places = taken + 3;
    if (!PyArg_ParseTuple(args, "O&y*y*w*w*", parse_search, &search, values, positions, best, places))
        return NULL;
    const size_t lanes = search.runs * search.width;
    const Leaders leaders = {(size_t)best->len / 4 / lanes, best->buf, places->buf};
    bool fitting = holds(values, 4, lanes, search.length) && holds(positions, 8, search.length, 1) &&
                   leaders.k && holds(best, 4, lanes, leaders.k) && holds(places, 8, lanes, leaders.k);
    if (fitting) WITHOUT_GIL(challenge_leaders(search, values->buf, positions->buf, leaders));
    return conclude(fitting, taken, 4);
}

static PyObject *py_count_bins(PyObject *Py_UNUSED(module), PyObject *args) {
    double scale, first;
    Py_buffer taken[2], *values = taken, *counts = taken + 1;
    if (!PyArg_ParseTuple(args, "y*ddw*", values, &scale, &first, counts)) return NULL;
    const size_t size = (size_t)values->len / 4, bins = (size_t)counts->len / 8;
    bool fitting = holds(values, 4, size, 1) && bins && holds(counts, 8, bins, 1);
    if (fitting) WITHOUT_GIL(count_bins(values->buf, size, scale, first, counts->buf, bins));
    return conclude(fitting, taken, 2);
}
