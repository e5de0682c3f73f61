"""What counts as structure in a batch, and whether a list is structure or one entry per sample."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from spillcache._base import text
from spillcache._base.errors import UnsuitableError
from spillcache._base.selections import Shape
from spillcache._base.tensors import is_array, is_chunked
from spillcache._batch import arrays, lists
from spillcache._batch.options import Rows
from spillcache._store.format import tree

if TYPE_CHECKING:
    from torch.nn.utils.rnn import PackedSequence

Members = Mapping[Any, object]  # by keys that are not checked yet

_MAX_LOOKS = 100_000


def members(value: object) -> Members | None:
    """A mapping, dataclass, named tuple or DataFrame, by key. `None` for anything else."""
    if isinstance(value, dict | Mapping):
        return value
    if is_packed(value):
        return None
    if isinstance(value, tuple):  # torch.topk's result is no namedtuple, but has __match_args__ like one
        keys = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
        return dict(zip(keys, value, strict=False)) if keys else None
    if dataclasses.is_dataclass(value) and not (isinstance(value, type | Rows) or is_chunked(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame):  # its __array__ would mix the dtypes
        return dict(value.items())
    return None


def is_packed(value: object) -> TypeGuard["PackedSequence"]:
    """Whether `value` is torch's `PackedSequence`: ragged rows, though its class is a named tuple."""
    rnn = sys.modules.get("torch.nn.utils.rnn")
    return rnn is not None and isinstance(value, rnn.PackedSequence)


def is_sequence(value: object) -> TypeGuard[Sequence[object]]:
    """Whether `value` is a list or tuple whose entries stand on their own."""
    return isinstance(value, list | tuple) and not is_packed(value)


def is_key_value_cache(value: object) -> bool:
    return any(
        k.__name__ == "Cache" and k.__module__.startswith("transformers.") for k in type(value).__mro__
    )


def plainly_rows(entries: Sequence[object]) -> bool:
    """Whether the entries are strings, or a list of numbers or of lists of numbers."""
    kinds = set(map(type, entries)) - {lists.NONE}
    if not kinds or text.dtype_of(kinds):
        return bool(kinds)
    if isinstance(entries, tuple):
        return False
    return lists.all_numbers(kinds) or (
        lists.all_sequences(kinds) and lists.all_numbers(lists.nesting(entries)[1])
    )


def needs_evidence(entries: Sequence[object]) -> bool:
    """Whether entries that are not plainly rows could be either. Any other tuple is structure."""
    if isinstance(entries, tuple):
        return lists.all_numbers(set(map(type, entries)))
    return any(entry is not None for entry in entries)


def are_rows(
    entries: Sequence[object], batch_size: int | None, batch_dim: int, beside: Collection[Shape]
) -> bool:
    """Decide by the batch size that the index or other fields give, if any, and by those fields' shapes."""
    if isinstance(entries, tuple):
        return len(entries) == batch_size
    shapes = set(_shapes(entries, batch_dim))
    sizes = {shape[0] for shape in shapes}
    present = [entry for entry in entries if entry is not None]
    mappings = all(members(entry) is not None for entry in present)
    if all(isinstance(entry, list) for entry in present) and text.dtype_of(lists.nesting(present)[1]):
        return len(entries) == batch_size or sizes != {batch_size}
    if batch_size is None:
        if mappings or (len(sizes) > 1 and all(map(is_array, present))):
            return True
    elif (len(entries) == batch_size) != (sizes == {batch_size}):
        return len(entries) == batch_size
    elif len(entries) == batch_size:
        # Each sample may just happen to have that many detections. Auxiliary outputs repeat a field's shape.
        auxiliary = any(len(shape) > 1 and shape in beside for shape in shapes)
        if batch_size == 1 or (mappings and not auxiliary):
            return True
    leading = f"leading size {', '.join(map(str, sorted(sizes)[:8]))}" if sizes else "no leading size"
    evidence = "nothing gives the batch size" if batch_size is None else f"the batch size is {batch_size}"
    raise UnsuitableError(
        "a list that is clearly one entry per sample, or clearly structure",
        f"{len(entries)} entries of {leading}, where {evidence}",
        "Write Rows(x) for one entry per sample, tuple(x) for structure, or say it with Field(rows=...)",
    )


def is_one_array(rows: Rows) -> bool:
    """Whether the tuple that a mask or lengths cut holds the rows of one array, and cannot be structure."""
    entries = rows.items
    if lists.all_numbers(kinds := set(map(type, entries))) or text.dtype_of(kinds):
        return True
    if not all(is_array(entry) or _holds_numbers(entry) for entry in entries):
        return False
    shapes = {tuple(np.shape(entry)) for entry in entries}
    if rows.mask is not None:
        cut = rows.mask.shape
    else:
        cut = (int(rows.lengths.sum()) if rows.lengths.ndim else -1,)
    return all((len(entries), *shape)[: len(cut)] == cut != shape[: len(cut)] for shape in shapes)


def _holds_numbers(value: Any) -> bool:
    return lists.all_sequences([type(value)]) and lists.all_numbers(set(map(type, value)))


def _shapes(entries: Sequence[object], batch_dim: int) -> Iterator[Shape]:
    """The shapes of the leaves below, as they would be stored. Ragged ones give only their number of rows."""
    pending = [(entry, 1) for entry in entries[:_MAX_LOOKS]]
    for _ in range(_MAX_LOOKS):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > tree.MAX_DEPTH:
            raise too_deep()
        if isinstance(value, Rows):
            counted = next(x for x in (value.lengths, value.mask, value.items) if x is not None)
            if isinstance(counted, Sized) and getattr(counted, "ndim", None) != 0:
                yield (len(counted),)
        elif is_packed(value):
            yield (int(value.batch_sizes[0]),)
        elif isinstance(value, list | tuple) and members(value) is None and plainly_rows(value):
            yield (len(value),)
        elif (inner := children(value)) is not None:
            pending.extend((member, depth + 1) for _, member in inner)
        elif arrays.is_nested(value):
            yield (value.size(0),)
        elif len(shape := tuple(getattr(value, "shape", ()))) > batch_dim:
            yield (shape[batch_dim], *shape[:batch_dim], *shape[batch_dim + 1 :])


def too_deep() -> UnsuitableError:
    return UnsuitableError(
        f"at most {tree.MAX_DEPTH} levels of nesting", "more, or a tree that contains itself"
    )


def children(value: object) -> Iterable[tuple[object, object]] | None:
    """The keys or positions of any container, with its members. `None` for anything else."""
    if (found := members(value)) is not None:
        return found.items()
    return enumerate(value) if is_sequence(value) else None


def map_leaves(
    change: Callable[[str, Any], Any], value: Any, sequence: type | None = None, path: str = ""
) -> Any:
    """Plain dicts, lists and tuples, or only `sequence`s, with `change(path, leaf)` for each leaf."""
    if not (isinstance(value, Mapping) or is_sequence(value)):
        return change(path, value)
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    prefix = f"{path}/" if path else ""
    mapped = {key: map_leaves(change, member, sequence, f"{prefix}{key}") for key, member in items}
    if isinstance(value, Mapping):
        return mapped
    return (sequence or (list if isinstance(value, list) else tuple))(mapped.values())


def rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container of the same type, with each member changed. Anything else is itself."""
    if isinstance(value, Mapping):
        changed = {key: change(member) for key, member in value.items()}
        if not hasattr(value, "__setitem__") or hasattr(value, "batch_size"):
            return changed if not hasattr(value, "apply") else value.apply(change, batch_size=[])
        twin: Any = copy.copy(value)
        for key, member in changed.items():
            twin[key] = member
        return twin
    if is_packed(value):  # its batch sizes must stay on the host
        return type(value)(change(value.data), value.batch_sizes, *map(change, value[2:]))
    if isinstance(value, list | tuple):
        return (
            type(value)(*map(change, value)) if hasattr(value, "_fields") else type(value)(map(change, value))
        )
    if dataclasses.is_dataclass(value) and not (isinstance(value, type) or is_chunked(value)):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, change(getattr(value, field.name)))
        return twin
    return value
