"""Samples stacked into a batch of tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from spillcache._base import dtypes
from spillcache._base.tensors import as_numpy
from spillcache._lazy.array.output import Output
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.format import tree
from spillcache._store.format.record import FieldType
from spillcache._store.format.tree import Tree
from spillcache._view.fields.table import Table

Column = Sequence[Any] | np.ndarray


class Collate:
    """A `collate_fn` for `view.samples`. It holds the view's structure, and none of its data."""

    def __init__(self, table: Table, device: Any) -> None:
        self._tree, self._types = table.sample_tree, table.per_sample
        self._dense = {path for path in table.per_sample if not isinstance(table.source(path), Ragged)}
        self._output = Output(True, device)

    def __call__(self, samples: Sequence[Any]) -> Any:
        columns = dict(_columns(self._tree, samples))
        for path in self._dense:
            if self._types[path].dtype not in dtypes.TEXT:
                columns[path] = np.stack(list(map(as_numpy, columns[path])))
        return self.batch(columns)

    def batch(self, columns: Mapping[str, Column]) -> Any:
        """The batch that has these rows of each field. Those of a dense field are one array."""
        if isinstance(self._tree, str) and self._padded(self._tree):  # its mask needs a mapping to lie in
            return self._node({tree.BARE[0]: self._tree}, columns)
        return self._node(self._tree, columns)

    def _node(self, node: Tree, columns: Mapping[str, Column]) -> Any:
        if node is None:
            return None
        if isinstance(node, str):
            return (
                list(columns[node]) if self._types[node].dtype in dtypes.TEXT else self._output(columns[node])
            )
        found: dict[Any, Any] = {}
        for key, child in tree.children(node):
            if not (isinstance(child, str) and self._padded(child)):
                found[key] = self._node(child, columns)
            elif tree.child(node, f"{key}_mask") is not None:
                raise ValueError(
                    f"collate adds '{key}_mask' for the ragged field {child!r}, and a stored field has that "
                    "name. Leave one out with select(), or use iter_batches()."
                )
            else:
                found[key], found[f"{key}_mask"] = map(self._output, _pad(columns[child], self._types[child]))
        return tuple(found.values()) if isinstance(node, tuple) and len(found) == len(node) else found

    def _padded(self, path: str) -> bool:
        return path not in self._dense and self._types[path].dtype not in dtypes.TEXT


def _columns(node: Tree, values: Sequence[Any]) -> Iterator[tuple[str, Column]]:
    if isinstance(node, str):
        yield node, values
    for key, child in tree.children(node):
        if child is not None:
            yield from _columns(child, [value[key] for value in values])


def _pad(values: Column, kind: FieldType) -> tuple[np.ndarray, np.ndarray]:
    """Rows padded with zeros, and a mask of the samples and of the first axis of their rows."""
    rows = {at: as_numpy(value) for at, value in enumerate(values) if value is not None}
    ndim = 1 if kind.row_ndim is None else kind.row_ndim
    shape = [max((row.shape[axis] for row in rows.values()), default=0) for axis in range(ndim)]
    padded = np.zeros((len(values), *shape), dtypes.as_read(kind.dtype or "float64"))
    mask = np.zeros(padded.shape[:2], bool)
    for at, row in rows.items():
        corner: tuple[Any, ...] = (at, *map(slice, row.shape))
        padded[corner], mask[corner[:2]] = row, True
    return padded, mask
