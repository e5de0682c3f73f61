"""A shortcut for the usual batch: arrays on the host, with the keys, dtypes and shapes of the last one.

It decides nothing. It repeats what the full walk made of an equal batch, and leaves any other to that walk.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from spillcache._base import dtypes
from spillcache._batch import containers
from spillcache._batch.options import Rules
from spillcache._store.format.record import FieldType
from spillcache._store.format.tree import Tree
from spillcache._store.write.schema import Batch, Leaf, Schema, Tally

# What a bfloat16 tensor is gathered as. NumPy has no such dtype, and plain uint16 would match other tensors.
_BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])


class FastPath(NamedTuple):
    schema: Schema
    tree: Tree
    batch_size: int
    leaves: list[tuple[Leaf, np.dtype, tuple[int, ...]]]  # without their data

    @classmethod
    def of(cls, outputs: object, tree: Tree, before: Tally, batch: Batch, rules: Rules) -> "FastPath | None":
        """The fast path for a batch that changed nothing, and whose arrays are stored just as they are."""
        if batch.after.schema is not before.schema or not all(map(_is_dense, before.schema.fields.values())):
            return None
        found: list[np.ndarray] = []
        if not _gather(tree, outputs, found) or len(found) != len(batch.leaves):
            return None
        leaves = []
        for leaf, array in zip(batch.leaves, found, strict=True):
            name = "bfloat16" if array.dtype == _BFLOAT16_BITS else array.dtype.name
            plain = name == leaf.type.dtype and (array.dtype.isnative or name not in dtypes.AS_BITS)
            if not plain or not _is_dense(leaf.type) or rules.at(leaf.type.keys).field.batch_dim:
                return None
            leaves.append((Leaf(leaf.path, leaf.type, leaf.rows, leaf.nbytes), array.dtype, array.shape))
        return cls(before.schema, tree, batch.after.num_samples - before.num_samples, leaves)

    def admit(self, outputs: object, index: np.ndarray | None, before: Tally) -> Batch | None:
        schema, tree, size, expected = self
        found: list[np.ndarray] = []
        same_index = not schema.indexed if index is None else schema.indexed and len(index) == size
        if before.schema is not schema or not same_index or not _gather(tree, outputs, found):
            return None
        leaves = []
        for array, (leaf, dtype, shape) in zip(found, expected):  # noqa: B905 (`strict` takes 0.2 µs)
            if array.shape != shape or array.dtype != dtype:
                return None
            if leaf.type.dtype in dtypes.AS_BITS:
                array = array.view(dtypes.stored(leaf.type.dtype))
            leaves.append(Leaf(leaf.path, leaf.type, leaf.rows, leaf.nbytes, (array,)))
        total = before.num_samples + size
        return Batch(leaves, index, Tally(schema, total, before.num_batches + 1))


def _is_dense(kind: FieldType) -> bool:
    return kind.row_shape is not None


def _gather(tree: Tree, value: Any, found: list[np.ndarray]) -> bool:
    """Add the arrays of `value` to `found`, if it has just the structure of `tree`."""
    if isinstance(tree, str):
        kind = type(value)
        if kind is np.ndarray:
            found.append(value)
        elif (torch := sys.modules.get("torch")) and kind is getattr(torch, "Tensor", None) and value.is_cpu:
            try:
                if value.dtype is torch.bfloat16:
                    found.append(value.view(torch.int16).numpy().view(_BFLOAT16_BITS))
                else:
                    found.append(value.numpy())
            except (TypeError, RuntimeError):  # it is sparse, has a graph, or has a dtype that NumPy lacks
                return False
        else:
            return False
    elif isinstance(tree, dict):
        if type(value) is not dict:
            members = containers.contents(value) if isinstance(value, dict | tuple) else None
            if members is None or containers.attachments(value, members):
                return False
            value = members
        if len(value) != len(tree):
            return False
        for key, node in tree.items():
            if key not in value or not _gather(node, value[key], found):
                return False
    elif isinstance(tree, tuple):
        if type(value) is not tuple or len(value) != len(tree):
            return False
        return all(_gather(node, entry, found) for node, entry in zip(tree, value, strict=True))
    else:
        return value is None
    return True
