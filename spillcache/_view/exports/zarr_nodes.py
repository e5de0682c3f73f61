"""The Zarr groups and arrays that stand for a table's fields."""

import functools
import json
from collections.abc import Sequence

import numcodecs
import numpy as np

from spillcache._base import dtypes
from spillcache._base.ragged import row_sizes
from spillcache._base.selections import Box, Shape, as_key, cuts, edges_of
from spillcache._lazy import operations
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.expressions import Elementwise
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.format import filenames, metadata
from spillcache._store.format.metadata import Document
from spillcache._view.exports import columns
from spillcache._view.exports.columns import Generated, index_source
from spillcache._view.fields.table import Table

# For each text dtype: Zarr's name for it, and its codec.
_TEXT = {
    "str": ("string", numcodecs.VLenUTF8()),
    "str_list": ("string", numcodecs.VLenUTF8()),
    "bytes": ("variable_length_bytes", numcodecs.VLenBytes()),
}


class ArrayNode:
    """A dense source in uncompressed chunks. `text` is its text dtype, if it has one."""

    def __init__(
        self, source: Source, dimensions: Sequence[str], text: str | None = None, optional: bool = False
    ) -> None:
        self._source, self._dimensions, self._text, self._optional = source, dimensions, text, optional

    @functools.cached_property
    def _chunks(self) -> Shape:
        source, room = self._source, tiling.limit(self._source.budget) / 2
        rows, *inner = columns.chunk_shape(source)
        while self._text and rows > 1:  # a run of strings may be far longer than their average
            sizes = (tiling.loaded_nbytes(source, (chunk,)) for chunk in cuts(range(source.shape[0]), rows))
            if (most := max(sizes, default=0)) <= room:
                break
            rows = max(1, int(rows * room / (2 * most)))
        return rows, *inner

    @property
    def grid(self) -> list[range]:
        return [range(-(-n // step)) for n, step in zip(self._source.shape, self._chunks, strict=True)]

    def document(self) -> Document:
        name = self._text or self._source.dtype.name
        found = metadata.array(name, self._source.shape, self._chunks, [metadata.BYTES])
        if self._text:
            kind, codec = _TEXT[self._text]
            codecs = [{"name": codec.codec_id, "configuration": {}}]
            found |= {"data_type": kind, "fill_value": "", "codecs": codecs}
        return found | {"dimension_names": list(self._dimensions)}

    def chunk(self, cell: tuple[int, ...]) -> bytes | memoryview:
        steps = zip(self._source.shape, self._chunks, cell, strict=True)
        values = tiling.load(self._source, tuple(range(n)[at * step :][:step] for n, step, at in steps))
        if self._text:
            if not self._optional and any(row is None for row in values):  # a function's type is a guess
                raise ValueError(
                    "an assigned field of strings has None after its first rows, which this Zarr array "
                    "cannot show. Have the function give a string for every row."
                )
            rows = [json.dumps(row) for row in values] if self._text == "str_list" else values.tolist()
            rows += [None] * (self._chunks[0] - len(rows))  # which the codecs store as empty
            return memoryview(_TEXT[self._text][1].encode(np.fromiter(rows, object)))
        if values.shape != self._chunks:
            padding = [(0, step - n) for step, n in zip(self._chunks, values.shape, strict=True)]
            values = np.pad(values, padding)
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


Nodes = dict[str, Document | ArrayNode]  # by directory


def nodes_of(table: Table) -> Nodes:
    nodes: Nodes = {"": metadata.group(table.subset.snapshot.attrs)}
    for path, kind in table.types.items():
        (directory,) = filenames.field_directories([kind.keys])  # alone, since no file system folds its case
        source, name = table.source(path), directory.replace("/", ".")
        dimensions = columns.dimensions(table, path, name)
        text = kind.dtype if kind.dtype in dtypes.TEXT else None
        if isinstance(source, Ragged):
            parts = _ragged(source, dimensions[0], name)
            nodes |= {f"{directory}/{key}": part for key, part in parts.items()}
        elif text and kind.optional:
            nodes[f"{directory}/values"] = ArrayNode(source, dimensions, text, optional=True)
            nodes[f"{directory}/missing"] = ArrayNode(Elementwise(np.equal, [source, None]), dimensions)
        else:
            nodes[directory] = ArrayNode(source, dimensions, text)
    if (index := table.index) is not None:
        values = index_source(index)
        nodes[f"{filenames.HIDDEN}/index"] = ArrayNode(values, ["sample"], "str" if values.is_text else None)
    for directory in list(nodes):
        while directory := directory.rpartition("/")[0]:
            nodes.setdefault(directory, metadata.group())
    return nodes


def _ragged(source: Ragged, rows: str, name: str) -> dict[str, ArrayNode]:
    """Row `i` is `values[offsets[i] : offsets[i + 1]]`, in the shape `shapes[i]`."""
    flat = None in source.row_shape[1:]
    values = operations.raveled(source) if flat else operations.joined(source)

    @functools.cache
    def edges() -> np.ndarray:
        lengths = np.empty(source.shape, np.int64)
        for places, shapes in source.shape_pages():
            lengths[as_key(places)] = row_sizes(shapes if flat else shapes[:, :1])
        return edges_of(lengths)

    def offsets(box: Box) -> np.ndarray:
        return edges()[as_key(box[0])].copy()

    def shapes(box: Box) -> np.ndarray:
        return np.array(source.regular(source.layout(box[0]).shapes)[:, as_key(box[1])])

    count, width = source.shape[0], max(source.row_ndim, 1)
    axes = [f"{name}_axis{axis + 1}" for axis in range(len(values.shape))]
    return {
        "values": ArrayNode(values, axes),
        "offsets": ArrayNode(Generated((count + 1,), offsets), [f"{name}_offsets"]),
        "shapes": ArrayNode(Generated((count, width), shapes), [rows, f"{name}_axes"]),
    }
