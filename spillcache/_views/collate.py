"""Samples stacked into a batch of tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spillcache._batch.arrays import as_numpy
from spillcache._format import dtypes, tree
from spillcache._format.record import FieldType
from spillcache._format.tree import Tree
from spillcache._ragged.source import Ragged
from spillcache._sources.table import Table
from spillcache._views.output import Output


class Collate:
    """A `collate_fn` for `view.samples`. It holds the view's structure, and none of its data."""

    def __init__(self, table: Table, device: Any) -> None:
        self._tree, self._types = table.sample_tree, table.per_sample
        self._dense = {path for path in table.per_sample if not isinstance(table.source(path), Ragged)}
        self._output = Output(True, device)

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self._node(self._tree, samples)

    def _node(self, node: Tree, values: Sequence[Any]) -> Any:
        if node is None:
            return None
        if isinstance(node, str) and not self._padded(node):
            text = self._types[node].dtype in dtypes.TEXT
            return list(values) if text else self._output(np.stack(list(map(as_numpy, values))))
        if isinstance(node, str):  # a bare ragged field has no mapping to put its mask in
            return self._node({tree.BARE[0]: node}, [{tree.BARE[0]: value} for value in values])
        found: dict[Any, Any] = {}
        for key, child in tree.children(node):
            column = [value[key] for value in values] if child is not None else []
            if not (isinstance(child, str) and self._padded(child)):
                found[key] = self._node(child, column)
            elif tree.child(node, f"{key}_mask") is not None:
                raise ValueError(
                    f"collate adds '{key}_mask' for the ragged field {child!r}, and a stored field has that "
                    "name. Use iter_batches(), or a collate_fn of your own."
                )
            else:
                found[key], found[f"{key}_mask"] = map(self._output, _pad(column, self._types[child]))
        return tuple(found.values()) if isinstance(node, tuple) and len(found) == len(node) else found

    def _padded(self, path: str) -> bool:
        return path not in self._dense and self._types[path].dtype not in dtypes.TEXT


def _pad(values: Sequence[Any], kind: FieldType) -> tuple[np.ndarray, np.ndarray]:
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
