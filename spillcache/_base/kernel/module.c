// The Python module. It checks its arguments, lets go of the GIL, and calls the headers.
// _native.pyi describes its functions.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "arithmetic_calls.h"
#include "reading.h"

enum { MAX_CHUNK_NBYTES = 1 << 28 };

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

// An "O&" converter, from a tuple.
static int parse_layout(PyObject *tuple, void *result) {
    Py_ssize_t size, itemsize;
    int compressed;
    if (!PyArg_Parse(tuple, "(nnp)", &size, &itemsize, &compressed)) return false;
    bool possible = size > 0 && itemsize > 0 && size <= MAX_CHUNK_NBYTES / itemsize;
    if (!require(possible, "a chunk must hold from 1 byte to 256 MiB")) return false;
    *(Layout *)result = (Layout){(size_t)(size * itemsize), (size_t)itemsize, compressed};
    bool known = !compressed || MAX_ITEMSIZE % itemsize == 0;
    return require(known, "compressed items must have 1, 2, 4 or 8 bytes");
}

// The same, from a number or from the bytes of a table. The call's arguments keep those alive.
static int parse_widening(PyObject *object, void *result) {
    if (PyBytes_Check(object)) {
        *(Widening *)result = (Widening){BY_TABLE, (const uint8_t *)PyBytes_AsString(object)};
        return require(PyBytes_Size(object) == TABLE_NBYTES, "a table must have 256 float32");
    }
    unsigned char number;
    if (!PyArg_Parse(object, "b", &number)) return false;
    *(Widening *)result = (Widening){.kind = number};
    return require(number < BY_TABLE, "there is no such widening");
}

// Whether a buffer can be taken for one or more rows of uint64.
static bool is_table(const Py_buffer *buffer, size_t row_nbytes) {
    bool whole = buffer->len && (size_t)buffer->len % row_nbytes == 0;
    return require(whole && (uintptr_t)buffer->buf % 8 == 0, "a table must be whole, aligned rows of uint64");
}

// Whether `count` items from `start` lie within `size`, however large the numbers are.
static bool within(uint64_t start, uint64_t count, size_t size) {
    return start <= size && count <= size - start;
}

static PyObject *encode_buffers(Layout layout, Py_buffer *data, Py_buffer *table, Py_buffer *out) {
    bool known = !layout.compressed || layout.itemsize == 2 || layout.itemsize == 4;
    if (!require(known, "items must have 2 or 4 bytes to be compressed")) return NULL;
    if (!is_table(table, sizeof(uint64_t))) return NULL;
    const uint64_t *edges = table->buf;
    const size_t count = (size_t)table->len / sizeof *edges - 1;
    for (size_t i = 0; i < count; i++) {
        uint64_t items = edges[i + 1] - edges[i];
        bool fits = within(edges[i], items, (size_t)data->len / layout.itemsize);
        if (!require(fits && items <= layout.nbytes / layout.itemsize, "an edge is out of range"))
            return NULL;
    }
    if (!require(count <= (size_t)out->len / (layout.nbytes + MAX_OVERHEAD), "out is too small")) return NULL;

    PyObject *result;
    uint8_t *block = malloc(block_room(layout)), *frame = malloc(layout.nbytes + HEADER_NBYTES + SLACK);
    uint64_t *sizes = malloc((size_t)table->len);
    if (block && frame && sizes) {
        PyThreadState *thread = PyEval_SaveThread();
        encode_chunks(layout, data->buf, edges, count, out->buf, sizes, block, frame);
        PyEval_RestoreThread(thread);
        result = PyBytes_FromStringAndSize((const char *)sizes, (Py_ssize_t)(count * sizeof *sizes));
    } else {
        result = PyErr_NoMemory();
    }
    free(block);
    free(frame);
    free(sizes);
    return result;
}

// Finds each piece's chunk. The next of `shards` is taken whenever the pieces move on to another shard.
static bool find_places(PyObject *shards, const Piece *pieces, size_t count, Place *places) {
    for (size_t i = 0, taken = 0; i < count; taken++) {
        int fd;
        Py_buffer index;
        PyObject *shard = PyList_GetItem(shards, (Py_ssize_t)taken);
        if (!shard || !PyArg_Parse(shard, "(iy*)", &fd, &index)) return false;
        bool sound = is_table(&index, sizeof(Entry));
        if (sound) {
            const size_t size = (size_t)index.len / sizeof(Entry), first = pieces[i].chunk / size * size;
            for (; i < count && pieces[i].chunk >= first && pieces[i].chunk - first < size; i++)
                places[i] = (Place){fd, ((const Entry *)index.buf)[pieces[i].chunk - first]};
        }
        PyBuffer_Release(&index);
        if (!sound) return false;
    }
    return true;
}

static PyObject *
read_buffers(Read *read, PyObject *shards, Py_buffer *table, Py_buffer *out, size_t threads) {
    if (!is_table(table, sizeof(Piece))) return NULL;
    const Layout layout = read->layout;
    bool suited = read->widening.kind == AS_STORED || layout.itemsize == narrow_itemsize(read->widening);
    if (!require(suited, "this widening is for items of another size")) return NULL;
    const Piece *pieces = table->buf;
    const size_t count = (size_t)table->len / sizeof *pieces, chunk_size = layout.nbytes / layout.itemsize;
    const size_t out_size = (size_t)out->len / result_itemsize(read->widening, layout.itemsize);
    for (const Piece *piece = pieces; piece < pieces + count; piece++) {
        bool fits =
            within(piece->start, piece->count, chunk_size) && within(piece->at, piece->count, out_size);
        if (!require(fits, "a piece is out of range")) return NULL;
    }

    Place *places = malloc(count * sizeof *places);
    if (!places) return PyErr_NoMemory();
    PyObject *result = NULL;
    if (find_places(shards, pieces, count, places)) {
        read->pieces = pieces;
        read->places = places;
        read->out = out->buf;
        PyThreadState *thread = PyEval_SaveThread();
        ssize_t done = read_pieces(read, count, threads);
        PyEval_RestoreThread(thread);
        result = done < 0 ? PyErr_NoMemory() : PyLong_FromSsize_t(done);
    }
    free(places);
    return result;
}

static PyObject *py_encode(PyObject *Py_UNUSED(module), PyObject *args) {
    Layout layout;
    Py_buffer data, edges, out;
    if (!PyArg_ParseTuple(args, "O&y*y*w*", parse_layout, &layout, &data, &edges, &out)) return NULL;
    PyObject *result = encode_buffers(layout, &data, &edges, &out);
    PyBuffer_Release(&data);
    PyBuffer_Release(&edges);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *py_read(PyObject *Py_UNUSED(module), PyObject *args) {
    Read read = {0};
    PyObject *shards;
    Py_buffer pieces, out;
    unsigned char threads;
    if (!PyArg_ParseTuple(
            args, "O&O!y*w*O&b", parse_layout, &read.layout, &PyList_Type, &shards, &pieces, &out,
            parse_widening, &read.widening, &threads
        ))
        return NULL;
    PyObject *result = read_buffers(&read, shards, &pieces, &out, threads);
    PyBuffer_Release(&pieces);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *py_copy(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer to, from;
    Widening widening = {.kind = AS_STORED};
    if (!PyArg_ParseTuple(args, "w*y*|O&", &to, &from, parse_widening, &widening)) return NULL;
    const bool widens = widening.kind != AS_STORED;
    const Py_ssize_t itemsize = (Py_ssize_t)narrow_itemsize(widening);
    bool alike = widens ? from.len % itemsize == 0 && to.len == from.len / itemsize * 4 : to.len == from.len;
    if (require(alike, "the sizes differ")) {
        PyThreadState *thread = PyEval_SaveThread();
        if (widens) deliver(widening, from.buf, (size_t)from.len, to.buf);
        else copy_past_caches(to.buf, from.buf, (size_t)from.len);
        PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    return alike ? Py_NewRef(Py_None) : NULL;
}

static bool can_be_wide(void) {
#ifdef WIDE
    return has_wide_instructions();
#else
    return false;
#endif
}

static PyObject *py_use_avx512(PyObject *Py_UNUSED(module), PyObject *wanted) {
    return PyBool_FromLong(wide = wanted == Py_True && can_be_wide());
}

static PyMethodDef functions[] = {
    {"encode", py_encode, METH_VARARGS, NULL},
    {"read", py_read, METH_VARARGS, NULL},
    {"copy", py_copy, METH_VARARGS, NULL},
    {"use_avx512", py_use_avx512, METH_O, NULL},
    {"sum_runs", py_sum_runs, METH_VARARGS, NULL},
    {"find_peaks", py_find_peaks, METH_VARARGS, NULL},
    {"challenge_leaders", py_challenge_leaders, METH_VARARGS, NULL},
    {"count_bins", py_count_bins, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    if (!has_instructions()) {
        PyErr_SetString(PyExc_ImportError, "this CPU lacks " INSTRUCTIONS);
        return NULL;
    }
    wide = can_be_wide();
    return PyModuleDef_Init(&definition);
}
