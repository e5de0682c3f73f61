"""Every CUDA call that the library makes. All run on the caller's thread, and none waits for a whole device.

Another thread that queried an event or pinned memory could break the caller's CUDA graph capture.
"""

from typing import TYPE_CHECKING, Protocol

from spillcache._base.selections import Shape

if TYPE_CHECKING:
    import torch

_MAX_BUFFER_NBYTES = 1 << 23


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Driver:
    def owns(self, tensor: "torch.Tensor") -> bool:
        """Whether to copy it without waiting. Other devices get a blocking copy: MPS's are not safe."""
        return tensor.is_cuda

    def uploads_to(self, device: "torch.device") -> bool:
        import torch

        return device.type == "cuda" and torch.cuda.is_available()

    def pinned(self, nbytes: int) -> "torch.Tensor":
        import torch

        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def empty(self, shape: Shape, dtype: "torch.dtype", device: "torch.device") -> "torch.Tensor":
        import torch

        return torch.empty(shape, dtype=dtype, device=device)

    def copy(self, target: "torch.Tensor", source: "torch.Tensor") -> None:
        """Queue a copy on the device's current stream, whose order protects it from later kernels."""
        target.copy_(source, non_blocking=True)

    def record(self, device: "torch.device") -> Event:
        import torch

        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]  # or waiting spins a core
        event.record(torch.cuda.current_stream(device))
        return event

    def fetch(self, tensor: "torch.Tensor") -> "torch.Tensor":
        """Copy to the host, and wait."""
        return tensor.cpu()


driver = Driver()


def buffer_nbytes(budget_nbytes: int) -> int:
    """The size of a ring's buffers. It is a power of two, since torch rounds pinned allocations up to one."""
    return min(_MAX_BUFFER_NBYTES, 1 << max(12, (budget_nbytes // 64).bit_length() - 1))


def pinned(nbytes: int) -> "torch.Tensor":
    import torch

    with torch.inference_mode(False):  # or it could not be written outside that mode
        return driver.pinned(nbytes)
