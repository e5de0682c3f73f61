"""A loader's batches: moving them to a device, cutting them, and handing them to a model."""

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from spillcache._base.checks import listing
from spillcache._batch import arrays, structure
from spillcache._loop.models import unwrapped


class UncuttableError(Exception):
    """A batch has a value whose rows cannot be told apart."""


def device_of(model: Any) -> Any:
    """Where the model's first tensor is, if it has any."""
    model = getattr(model, "__self__", model)
    if not hasattr(model, "parameters") or not hasattr(model, "buffers"):
        return None
    device = next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)
    offloaded = hasattr(model, "_hf_hook") and device is not None and device.type == "meta"
    return None if offloaded else device  # Accelerate's hooks move the inputs themselves


def to_device(batch: Any, device: Any) -> Any:
    """A copy of the batch's structure, with its tensors and whatever else has `.to` on `device`."""
    if device is None:
        return _rebuilt(batch, lambda value: to_device(value, None))
    if arrays.is_tensor(batch):
        return batch.to(device, non_blocking=str(device).startswith("cuda"))
    if callable(getattr(batch, "to", None)):
        # Some move in place. A named tuple, such as PackedSequence, cannot.
        movable: Any = batch if isinstance(batch, tuple) else copy.copy(batch)
        return movable.to(device)
    return _rebuilt(batch, lambda value: to_device(value, device))


def size_of(batch: Any) -> int | None:
    """The leading size of the batch's first array or list of strings."""
    return next((len(value) for value in _values(batch)), None)


def cut(batch: Any, rows: np.ndarray, size: int) -> Any:
    """These rows of a batch of `size` samples."""
    if _has_rows(batch):
        if len(batch) != size:
            raise UncuttableError(f"a value of shape {tuple(batch.shape)} in a batch of {size}")
        return batch[rows]
    if isinstance(batch, list | tuple) and batch and not any(map(_holds_rows, batch)):
        return type(batch)(batch[row] for row in rows) if len(batch) == size else batch
    if not _is_structure(batch) and hasattr(batch, "to") and not arrays.is_tensor(batch):
        raise UncuttableError(f"a {type(batch).__name__}")
    if isinstance(batch, list) and len(batch) == size and size_of(batch) != size:  # one image for each sample
        return [batch[row] for row in rows]
    return _rebuilt(batch, lambda value: cut(value, rows, size))


def pick(batch: Any, key: Any, argument: str) -> Any:
    """The part of a batch that `argument` names by a key or a position."""
    members = structure.members(batch)
    if members is not None and key in members.keys():  # noqa: SIM118 (a TensorDict refuses `in`)
        return members[key]
    if isinstance(batch, list | tuple) and isinstance(key, int) and -len(batch) <= key < len(batch):
        return batch[key]
    if members is None and isinstance(key, str) and not arrays.is_array(batch) and hasattr(batch, key):
        return getattr(batch, key)
    has = f"is a {type(batch).__name__}"
    if members is not None or isinstance(batch, list | tuple):
        has = f"has {listing(range(len(batch)) if members is None else members.keys())}"
    raise ValueError(f"{argument} names {key!r}, and the batch {has}")


def caller(model: Any, inputs: Sequence[Any] | None) -> Callable[[Any, Any], Any]:
    """The default `step`."""
    inner = unwrapped(model)
    try:
        parameters = list(inspect.signature(getattr(inner, "forward", inner)).parameters.values())
    except ValueError:  # a built-in
        parameters = []
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)

    def step(model: Any, batch: Any) -> Any:
        if inputs is not None:
            chosen = {key: pick(batch, key, "inputs") for key in inputs}
            return model(*chosen.values()) if isinstance(batch, list | tuple) else model(**chosen)
        if not isinstance(batch, Mapping):
            return model(batch[0] if isinstance(batch, list | tuple) else batch)
        chosen = {key: v for key, v in batch.items() if key in named or (takes_any and arrays.is_tensor(v))}
        if not chosen:
            raise ValueError(
                f"the model takes {listing(sorted(named))}, and the batch has {listing(batch.keys())}. "
                "Name the keys with inputs=, or call the model yourself in step=."
            )
        return model(**chosen)

    return step


def _is_structure(value: Any) -> bool:
    return isinstance(value, list | tuple) or structure.members(value) is not None


def _holds_rows(value: Any) -> bool:
    return _is_structure(value) or _has_rows(value)


def _has_rows(value: Any) -> bool:
    return arrays.is_array(value) and getattr(value, "ndim", 0) > 0


def _values(batch: Any) -> Iterator[Any]:
    if not _is_structure(batch):
        yield from [batch] * _holds_rows(batch)
    elif (members := structure.members(batch)) is None and not any(map(_holds_rows, batch)):
        yield batch
    else:
        for value in batch if members is None else members.values():
            yield from _values(value)


def _rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container of the same type, with each member changed. Anything else is itself."""
    if isinstance(value, Mapping):
        changed = {key: change(member) for key, member in value.items()}
        if not hasattr(value, "__setitem__") or hasattr(value, "batch_size"):
            return changed if not hasattr(value, "apply") else value.apply(change, batch_size=[])
        twin: Any = copy.copy(value)
        for key, member in changed.items():
            twin[key] = member
        return twin
    if isinstance(value, list | tuple):
        return (
            type(value)(*map(change, value)) if hasattr(value, "_fields") else type(value)(map(change, value))
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, change(getattr(value, field.name)))
        return twin
    return value
