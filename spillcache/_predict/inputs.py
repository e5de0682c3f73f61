"""A loader's batches: copying them, picking from them, and handing them to a model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from spillcache._base.checks import listed
from spillcache._base.tensors import is_array, is_tensor
from spillcache._batch import structure
from spillcache._predict.weights import unwrapped


def copied(value: Any) -> Any:
    """A copy that no later in-place operation can change."""
    if is_tensor(value):
        return value.detach().clone()
    if type(value) is list and set(map(type, value)) <= {int, float, str}:  # such as token ids
        return value.copy()
    return value.copy() if isinstance(value, np.ndarray) else structure.rebuilt(value, copied)


def pick(batch: Any, key: Any, argument: str) -> Any:
    """The part of a batch that `argument` names by a key or a position."""
    members = structure.members(batch)
    if members is not None and key in members.keys():  # noqa: SIM118 (a TensorDict refuses `in`)
        return members[key]
    if structure.is_sequence(batch) and isinstance(key, int) and -len(batch) <= key < len(batch):
        return batch[key]
    if members is None and isinstance(key, str) and not is_array(batch) and hasattr(batch, key):
        return getattr(batch, key)
    has = f"is a {type(batch).__name__}"
    if members is not None or structure.is_sequence(batch):
        has = f"has {listed(range(len(batch)) if members is None else members.keys())}"
    raise ValueError(f"{argument} names {key!r}, and the batch {has}")


def caller(model: Any, inputs: Sequence[Any] | None) -> Callable[[Any, Any], Any]:
    """The default `step`."""
    inner = unwrapped(model)
    try:
        parameters = list(inspect.signature(getattr(inner, "forward", inner)).parameters.values())
    except ValueError:  # a built-in, or a traced module
        parameters = []
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if schema := getattr(getattr(inner, "forward", None), "schema", None):  # TorchScript's signature
        named |= {argument.name for argument in schema.arguments[1:]}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)

    def step(model: Any, batch: Any) -> Any:
        if inputs is not None:
            chosen = {key: pick(batch, key, "inputs") for key in inputs}
            return model(*chosen.values()) if structure.is_sequence(batch) else model(**chosen)
        if not isinstance(batch, Mapping):
            return model(batch[0] if structure.is_sequence(batch) else batch)
        chosen = {key: v for key, v in batch.items() if key in named or (takes_any and is_tensor(v))}
        if not chosen:
            raise ValueError(
                f"the model takes {listed(sorted(named))}, and the batch has {listed(batch.keys())}. "
                "Name the keys with inputs=, or call the model yourself in step=."
            )
        return model(**chosen)

    return step
