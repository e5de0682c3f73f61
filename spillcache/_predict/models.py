"""A model behind its wrappers: its mode, and a digest of its weights."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np

from spillcache._base.errors import UnsuitableError
from spillcache._base.tensors import is_tensor
from spillcache._batch import arrays

MODES = ("eval", "dropout", "keep")
_DROPPING = ("DropPath", "StochasticDepth", "TransformerEncoder", "TransformerEncoderLayer")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# The attribute in which each kind of wrapper keeps the model.
_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "_FabricModule": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def unwrapped(model: Any) -> Any:
    while name := next((_WRAPPERS[name] for name in _class_names(model) if name in _WRAPPERS), None):
        model = getattr(model, name)
    return model


def without_collectives(model: Any) -> Any:
    """DDP's forward waits for the other ranks, which after a resume may have no batches left."""
    return model.module if "DistributedDataParallel" in _class_names(model) else model


@contextlib.contextmanager
def in_mode(model: Any, mode: str) -> Iterator[None]:
    import torch

    root = _module_of(model)
    flags = {module: module.training for module in root.modules()} if root is not None else {}
    switched = root is not None and mode != "keep"
    try:
        if switched:
            with contextlib.suppress(NotImplementedError):  # an exported program's mode is fixed
                root.eval()
        for module in filter(_drops_out, flags if mode == "dropout" else ()):
            module.training = True
        with torch.no_grad():  # under inference_mode, what the model caches could never be trained with
            yield
    finally:
        if switched and flags[root]:
            with contextlib.suppress(NotImplementedError):
                root.train()  # a module may do more in it than set its flag, as LoRA's layers do
        for module, flag in flags.items():
            module.training = flag


def _drops_out(module: Any) -> bool:
    """Attention and recurrent layers apply dropout themselves, or skip it on a fused path."""
    named = any("Dropout" in name or name in _DROPPING for name in _class_names(module))
    return named or any("dropout" in name and isinstance(rate, float) for name, rate in vars(module).items())


def weights_digests(model: Any) -> tuple[str | None, str | None]:
    """Of the weights, and of running statistics, which differ between ranks after training under DDP.

    Sharded and offloaded weights count by name and shape alone, since gathering them is a collective.
    """
    root = _module_of(model)
    if root is None:
        return None, None
    flat_shards = any("FullyShardedDataParallel" in _class_names(module) for module in root.modules())
    weights, statistics = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=8)
    for name, tensor in _state(root, ""):
        digest = statistics if name.rpartition(".")[2] in _STATISTICS else weights
        if not flat_shards:
            digest.update(f"{name} {_summary(tensor)};".encode())
        elif "_flat_param" not in name:  # even the shapes differ between ranks
            digest.update(f"{name};".encode())
    return weights.hexdigest(), statistics.hexdigest()


def _state(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """What `state_dict` has, without the wrappers' names, and without its hooks, which may be collectives."""
    module = unwrapped(module)
    own: dict[str, Any] = {}
    module._save_to_state_dict(own, prefix, True)
    for name, value in own.items():
        yield from (
            (name, item) for item in (value if isinstance(value, tuple) else [value]) if is_tensor(item)
        )
    for name, child in module.named_children():
        yield from _state(child, f"{prefix}{name}.")


def _summary(tensor: Any) -> str:
    if "UninitializedTensorMixin" in _class_names(tensor):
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


def _module_of(model: Any) -> Any:
    """The module that is being run: `model` itself, or the one whose method it is."""
    found = getattr(model, "__self__", model)
    return found if "Module" in _class_names(found) and hasattr(found, "named_children") else None


def _class_names(value: Any) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]
