// The Python module. It checks its arguments, lets go of the GIL, and calls chunks.h.
// _native.pyi describes its functions.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "chunks.h"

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
    return require(!compressed || itemsize == 2 || itemsize == 4, "compressed items must have 2 or 4 bytes");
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
    Workspace workspace = make_workspace(layout);
    uint64_t *sizes = malloc((size_t)table->len);
    if (sizes && workspace.block && workspace.chunk) {
        PyThreadState *thread = PyEval_SaveThread();
        encode_chunks(layout, data->buf, edges, count, out->buf, sizes, workspace);
        PyEval_RestoreThread(thread);
        result = PyBytes_FromStringAndSize((const char *)sizes, (Py_ssize_t)(count * sizeof *sizes));
    } else {
        result = PyErr_NoMemory();
    }
    free(sizes);
    free_workspace(workspace);
    return result;
}

static PyObject *read_buffers(Layout layout, int fd, Py_buffer *index, Py_buffer *table, Py_buffer *out) {
    if (!is_table(index, sizeof(Entry)) || !is_table(table, sizeof(Piece))) return NULL;
    const Piece *pieces = table->buf;
    const size_t count = (size_t)table->len / sizeof *pieces, entries = (size_t)index->len / sizeof(Entry);
    const size_t chunk_size = layout.nbytes / layout.itemsize, out_size = (size_t)out->len / layout.itemsize;
    for (const Piece *piece = pieces; piece < pieces + count; piece++) {
        bool fits =
            within(piece->start, piece->count, chunk_size) && within(piece->at, piece->count, out_size);
        if (!require(fits, "a piece is out of range")) return NULL;
    }

    PyObject *result;
    Workspace workspace = make_workspace(layout);
    if (workspace.block && workspace.chunk) {
        PyThreadState *thread = PyEval_SaveThread();
        size_t done = read_pieces(layout, fd, index->buf, entries, pieces, count, out->buf, workspace);
        PyEval_RestoreThread(thread);
        result = PyLong_FromSize_t(done);
    } else {
        result = PyErr_NoMemory();
    }
    free_workspace(workspace);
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
    Layout layout;
    int fd;
    Py_buffer index, pieces, out;
    if (!PyArg_ParseTuple(args, "O&iy*y*w*", parse_layout, &layout, &fd, &index, &pieces, &out)) return NULL;
    PyObject *result = read_buffers(layout, fd, &index, &pieces, &out);
    PyBuffer_Release(&index);
    PyBuffer_Release(&pieces);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *py_copy(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer to, from;
    if (!PyArg_ParseTuple(args, "w*y*", &to, &from)) return NULL;
    bool possible = require(to.len == from.len, "the sizes differ");
    if (possible) {
        PyThreadState *thread = PyEval_SaveThread();
        copy_past_caches(to.buf, from.buf, (size_t)to.len);
        PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    return possible ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"encode", py_encode, METH_VARARGS, NULL},
    {"read", py_read, METH_VARARGS, NULL},
    {"copy", py_copy, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("sse4.2") &&
        __builtin_cpu_supports("pclmul"))
        return PyModuleDef_Init(&definition);
    PyErr_SetString(PyExc_ImportError, "this CPU lacks AVX2");
    return NULL;
}
