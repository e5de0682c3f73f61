"""All that a container holds, also where its usual interface would hide, merge or round some of it."""

import dataclasses
import functools
import sys
from collections import UserDict
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from spillcache._base import series
from spillcache._base.errors import UnsuitableError
from spillcache._base.selections import edges_of, expand_runs
from spillcache._base.tensors import is_array, is_tensor
from spillcache._batch import arrays, structure
from spillcache._batch.options import Rows

if TYPE_CHECKING:
    from torch.nn.utils.rnn import PackedSequence

_DATA = (str, bytes, int, float, list, tuple, Rows)


def contents(value: object) -> structure.Members | None:
    """The members of a mapping, dataclass, named tuple or table. `None` for anything else."""
    if type(value) is dict:
        return value
    if type(value) in (list, tuple, Rows) or isinstance(value, np.ndarray) or is_tensor(value):
        return None
    tensordict = sys.modules.get("tensordict")
    if tensordict and tensordict.is_tensor_collection(value):
        if tensordict.is_non_tensor(value):
            raise UnsuitableError("a list", f"a {type(value).__name__} on its own", "Pass its .tolist()")
        declared = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()  # of a tensorclass
        held = _of_tensordict(getattr(value, "_tensordict", value), tensordict)
        return {field.name: None for field in declared} | held
    if (columns := series.columns_of(value)) is not None:
        return columns
    found = structure.members(value)
    if found is None:
        return None
    if isinstance(value, tuple) and len(value) > len(found):
        return {**found, **dict(list(enumerate(value))[len(found) :])}
    return found


def attachments(value: object, members: structure.Members) -> structure.Members:
    """Data that a container carries beside its `members`: public attributes, or a DataFrame's named index."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame):
        levels = enumerate(value.index.names)
        return {name: value.index.get_level_values(at) for at, name in levels if name not in (None, *members)}
    # The attributes of any other mapping are its own workings.
    if not (isinstance(value, dict | UserDict | tuple) or dataclasses.is_dataclass(value)):
        return {}
    return {
        name: member
        for name, member in getattr(value, "__dict__", {}).items()
        if member is not None
        and name not in members
        and not str(name).startswith("_")
        and (isinstance(member, _DATA) or is_array(member) or structure.members(member) is not None)
        and not (name == "data" and isinstance(value, UserDict))
        and not isinstance(getattr(type(value), str(name), None), functools.cached_property)
    }


def unpacked(packed: "PackedSequence") -> Rows:
    """A row for each sequence, in their original order. This waits for the device that has that order."""
    counts = packed.batch_sizes.numpy()  # how many sequences reach each step
    places = (
        np.arange(counts[0]) if packed.unsorted_indices is None else arrays.on_host(packed.unsorted_indices)
    )
    lengths = np.searchsorted(-counts, -places)
    steps = expand_runs(np.zeros_like(lengths), lengths)
    positions = np.stack([np.zeros_like(steps), edges_of(counts)[steps] + np.repeat(places, lengths)])
    (data,) = arrays.gathered(arrays.checked(packed.data)[None], positions, len(steps))
    return Rows(data, lengths=lengths)


def check_attributes(array: object) -> None:
    """Refuse a subclass of ndarray or tensor that carries other arrays, such as its errors or its mask."""
    extras = getattr(array, "__dict__", None)
    if (
        not extras
        or not (isinstance(array, np.ndarray) or is_tensor(array))
        or type(array).__module__ == "torch"
    ):
        return
    for name, extra in extras.items():
        if name.startswith("_") or not (is_array(extra) and np.ndim(extra)):
            continue
        # A wrapper may keep the very tensor that it stands for.
        if not (is_tensor(extra) and is_tensor(array) and extra.data_ptr() == array.data_ptr()):
            got = f"a {type(array).__name__} that also holds .{name}"
            raise UnsuitableError("one array", got, "Pass a dict of the two as plain arrays")


def _of_tensordict(value: Any, tensordict: ModuleType) -> dict[str, object]:
    def plain(member: Any) -> object:
        if not tensordict.is_non_tensor(member):
            return member
        return Rows(member.tolist()) if member.batch_size else member.data

    if not isinstance(value, tensordict.LazyStackedTensorDict):
        return {key: plain(member) for key, member in value.items()}
    # A lazy stack leaves out the keys that some of its members lack, and cannot stack differing shapes.
    found = {}
    for key in dict.fromkeys(key for member in value.tensordicts for key in member.keys()):  # noqa: SIM118
        rows = [member.get(key, None) for member in value.tensordicts]
        if len({getattr(row, "shape", None) for row in rows}) == 1:
            found[key] = plain(value.get(key))
        elif value.stack_dim == 0:
            found[key] = Rows(list(map(plain, rows)))
        else:
            got = f"one along axis {value.stack_dim}, whose members differ in {key!r}"
            raise UnsuitableError("a lazy stack along the samples", got, "Stack along axis 0, or pad")
    return found
