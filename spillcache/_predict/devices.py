"""Moving a batch to the model's device, without waiting for the work that is queued there."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from spillcache._batch import cuda, structure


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
    if device is None or not callable(getattr(batch, "to", None)):
        return structure.rebuilt(batch, lambda value: to_device(value, device))
    target = torch.device(device)
    uploads = cuda.driver.uploads_to(target)
    # Some move in place. A named tuple, such as PackedSequence, cannot.
    movable: Any = batch if isinstance(batch, tuple | torch.Tensor) else copy.copy(batch)
    # Some do not go through `Tensor.to`, so they are asked as well. Only CUDA's copies are safe to leave.
    options = {"non_blocking": True} if target.type == "cuda" and _takes_non_blocking(movable) else {}
    with _Uploads(target) if uploads else contextlib.nullcontext():
        return movable.to(device, **options)


def _takes_non_blocking(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return True
    try:
        inspect.signature(value.to).bind("device", non_blocking=True)
    except (TypeError, ValueError):
        return False
    return True


class _Uploads(TorchFunctionMode):
    """A container's own `to` knows which of its tensors to move. This sees to it that none of them waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.to and _can_be_pinned(args[0]):
            given = kwargs.get("device", args[1] if len(args) > 1 else None)
            if isinstance(given, str | torch.device) and torch.device(given) == self._device:
                uploaded = cuda.driver.upload(args[0], self._device)
                if "device" in kwargs:  # what is left of the call may change the dtype or the layout
                    return func(uploaded, **kwargs | {"device": None})
                return func(uploaded, None, *args[2:], **kwargs)
        return func(*args, **kwargs)


def _can_be_pinned(tensor: torch.Tensor) -> bool:
    plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return tensor.is_cpu and plain and 0 not in tensor.stride()  # an expanded one cannot be written to
