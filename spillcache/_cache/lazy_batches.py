"""Lazy and chunked arrays within a batch, which are read a window at a time as they are stored."""

import math
from collections.abc import Iterator
from typing import Any

from spillcache._base import dtypes
from spillcache._base.budget import Budget
from spillcache._base.tensors import is_chunked
from spillcache._batch import leaves
from spillcache._batch.casts import Cast
from spillcache._lazy.array.arrays import Array, LazyArray
from spillcache._lazy.nodes.chunked import Chunked
from spillcache._store.format import topk, tree
from spillcache._store.write.schema import Leaf
from spillcache._view.fields.types import as_field
from spillcache._view.saving.computed import Computed, Stream


class BatchReader:
    """Reads the lazy arrays in a batch, in `room` bytes beside the budgets of their own views."""

    def __init__(self, room: int) -> None:
        self._room = room

    def adopted(self, value: Any) -> Any:
        if not is_chunked(value) or math.prod(value.shape) * value.dtype.itemsize <= self._room // 4:
            return value
        return LazyArray(Chunked(value, Budget(self._room, 1)))

    def stream(self, array: Array) -> leaves.LazyRows:
        source, kind = as_field(tree.BARE, array._source, trial_rows=0)
        field = Computed.of(source, kind, kind.keys)

        def windows(cast: Cast) -> Iterator[Leaf]:
            converted = field if kind.dtype in dtypes.TEXT else field._replace(cast=cast)
            return (leaf for (leaf,) in Stream([converted], self._room // 4).leaves(range(len(array))))

        size = self._room if source.dtype == object else math.prod(source.shape)
        return leaves.LazyRows(topk.as_read(field.type), size, windows)
