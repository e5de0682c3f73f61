"""Moving a batch to the model's device, without waiting for the work that is queued there."""

import copy
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from spillcache._batch import cuda, structure, uploads

Device = torch.device | str | int


def device_of(model: object) -> torch.device | None:
    """Where the model's first tensor is, if it has any."""
    model = getattr(model, "__self__", model)
    if not hasattr(model, "parameters") or not hasattr(model, "buffers"):
        return None
    device = next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)
    offloaded = hasattr(model, "_hf_hook") and device is not None and device.type == "meta"
    return None if offloaded else device  # Accelerate's hooks move the inputs themselves


def to_device(batch: object, device: Device | None) -> object:
    """A copy of the batch's structure, with its tensors and whatever else has `.to` on `device`."""
    if device is None or not callable(getattr(batch, "to", None)):
        return structure.rebuilt(batch, lambda value: to_device(value, device))
    target = torch.device(device)
    # Some move in place. A named tuple, such as PackedSequence, cannot.
    movable: Any = batch if isinstance(batch, tuple | torch.Tensor) else copy.copy(batch)
    if not cuda.driver.uploads_to(target):  # only CUDA's copies are safe to leave unfinished
        return movable.to(device)
    # Some would wait for the whole device unless they are asked not to.
    options = {"non_blocking": True} if _takes_non_blocking(movable) else {}
    with _Uploads(target) as mode:
        moved = movable.to(device, **options)
    if mode.bypassed or (options and not mode.moved):
        cuda.driver.record(target).synchronize()  # or the device might read memory that the loader refills
    return moved


def _takes_non_blocking(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return True
    try:
        inspect.signature(value.to).bind("device", non_blocking=True)
    except (TypeError, ValueError):
        return False
    return True


class _Uploads(TorchFunctionMode):
    """A container's own `to` knows which of its tensors to move. This sends them through the ring."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.moved = False  # whether `Tensor.to` was called at all
        self.bypassed = False  # whether it was for a tensor on the host that the ring could not take

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.Tensor.to:
            return func(*args, **kwargs)
        self.moved, source = True, args[0]
        given = kwargs.get("device", args[1] if len(args) > 1 else None)
        if (
            _is_plain(source)
            and isinstance(given, str | torch.device)
            and torch.device(given) == self._device
        ):
            uploaded = uploads.ring.upload(source, self._device)
            if "device" in kwargs:  # what is left of the call may change the dtype or the layout
                return func(uploaded, **kwargs | {"device": None})
            return func(uploaded, None, *args[2:], **kwargs)
        result = func(*args, **kwargs)
        self.bypassed |= source.is_cpu and result.device != source.device
        return result


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) is torch.Tensor and tensor.is_cpu and dense and not tensor.requires_grad
