"""A model behind its wrappers, and a digest of its weights."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import google_crc32c
import numpy as np

from spillcache._base.errors import UnsuitableError
from spillcache._base.tensors import is_tensor
from spillcache._batch import arrays

if TYPE_CHECKING:
    from torch import nn

M = TypeVar("M")

_DDP = "DistributedDataParallel"
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# The attribute in which each kind of wrapper keeps the model.
_WRAPPERS = {
    "DataParallel": "module",
    _DDP: "module",
    "DeepSpeedEngine": "module",
    "_FabricModule": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def unwrapped(model: M) -> M:
    while name := next((_WRAPPERS[name] for name in class_names(model) if name in _WRAPPERS), None):
        model = getattr(model, name)
    return model


def without_collectives(model: object) -> object:
    """DDP's forward waits for the other ranks, which after a resume may have no batches left."""
    return getattr(model, _WRAPPERS[_DDP]) if _DDP in class_names(model) else model


class Digests(NamedTuple):
    weights: str | None = None
    statistics: str | None = None  # running ones, which differ between ranks after training under DDP


def summaries(root: nn.Module) -> list[tuple[str, str]]:
    """Each tensor's name and a line on its values.

    Sharded and offloaded weights count by name and shape alone, since gathering them is a collective.
    """
    if any("FullyShardedDataParallel" in class_names(module) for module in root.modules()):
        # Under this wrapper the shapes differ between ranks too.
        return [(name, "") for name, _ in _state(root, "") if "_flat_param" not in name]
    return [(name, f" {_summary(tensor)}") for name, tensor in _state(root, "")]


def digests(lines: Iterable[tuple[str, str]]) -> Digests:
    weights, statistics = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=8)
    for name, line in lines:
        (statistics if name.rpartition(".")[2] in _STATISTICS else weights).update(f"{name}{line};".encode())
    return Digests(weights.hexdigest(), statistics.hexdigest())


def _state(module: nn.Module, prefix: str) -> Iterator[tuple[str, object]]:
    """What `state_dict` has, without the wrappers' names, and without its hooks, which may be collectives."""
    module = unwrapped(module)
    own: dict[str, object] = {}
    module._save_to_state_dict(own, prefix, True)
    for name, value in own.items():
        yield from (
            (name, item) for item in (value if isinstance(value, tuple) else [value]) if is_tensor(item)
        )
    for name, child in module.named_children():
        yield from _state(child, f"{prefix}{name}.")


def _summary(tensor: Any) -> str:
    if "UninitializedTensorMixin" in class_names(tensor):
        return "uninitialized"
    if hasattr(tensor, "ds_shape"):  # DeepSpeed's shard
        return str(tuple(tensor.ds_shape))
    try:
        plain = arrays.checked(tensor.dequantize() if tensor.is_quantized else tensor)
        pieces = arrays.pieces(plain.reshape(-1), arrays.dtype_name(plain.dtype))
    except UnsuitableError:
        return str(tuple(tensor.shape))
    crc = 0
    for piece in pieces:
        bits = piece if isinstance(piece, np.ndarray) else arrays.bits(piece)
        crc = google_crc32c.extend(crc, np.ascontiguousarray(bits).view(np.uint8))
    return f"{tuple(tensor.shape)} {tensor.dtype} {crc}"


def class_names(value: object) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]
