"""A GPU that is as late as CUDA allows, made of CPU tensors.

Kernels and copies queue on a stream, and run in order only when something waits for them. Until then, what
they will write holds poison. So code that reads early, or reuses a buffer early, gets wrong values.
"""

import contextlib
import threading
import weakref
from collections import Counter, defaultdict, deque

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from spillcache._batch import cuda

POISON = 0xA5
_HOST_READS = {"cpu", "numpy", "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__repr__"}


class Stream:
    def __init__(self):
        self.jobs = deque()
        self.done = 0

    @property
    def end(self):
        return self.done + len(self.jobs)

    def run_to(self, position):
        with torch.inference_mode():  # which may write into any tensor, as a device does
            while self.done < position:
                self.jobs.popleft()()
                self.done += 1


class FakeGpu(cuda.Driver):
    """Stands in for the driver. Only pinning is replaced: its other calls meet fakes inside torch."""

    def __init__(self):
        self.waits = 0  # how often the host stood still for unfinished work
        self.calls = Counter()  # kernels by name; "copy" and "upload", also as "pageable copy" and so on
        self.threads = set()  # those that made a CUDA call
        self._pinned = {}
        self._streams = defaultdict(Stream)
        self._stream_name = "default"
        self._tensors = weakref.WeakValueDictionary()

    def install(self, monkeypatch):
        monkeypatch.setattr(cuda, "driver", self)
        monkeypatch.setattr(torch.cuda, "Event", lambda blocking: Event(self, blocking))
        monkeypatch.setattr(torch.cuda, "current_stream", self.current_stream)
        monkeypatch.delattr(torch.cuda, "synchronize")  # nothing may wait for a whole device
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self._pin(tensor))
        monkeypatch.setattr(torch.Tensor, "to", lambda *args, **kwargs: self._to(*args, **kwargs))

    # What tests call

    def put(self, tensor, device=0):
        """The tensor on a device, as the result of a kernel that has not run yet."""
        return self._kernel(torch.clone, (tensor.clone(),), {}, device)

    def finish(self):
        """Let every device catch up, unasked."""
        for stream in self._streams.values():
            stream.run_to(stream.end)

    @contextlib.contextmanager
    def side_stream(self):
        self._stream_name = "side"
        yield
        self._stream_name = "default"

    def allocated_nbytes(self):
        storages = [tensor.plain.untyped_storage() for tensor in self._tensors.values()]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def pinned_nbytes(self):
        """All that was ever pinned: torch never returns any, and rounds each piece up to a power of two."""
        return sum(1 << (nbytes - 1).bit_length() for nbytes in self._pinned.values())

    # What the library calls

    def uploads_to(self, device):
        return device.type == "cpu" and device.index is not None

    def empty(self, shape, dtype, device):
        self.threads.add(threading.current_thread())
        return self._kernel(torch.empty, (shape,), {"dtype": dtype, "device": "cpu"}, device.index)

    def pinned(self, nbytes):
        self.threads.add(threading.current_thread())
        tensor = torch.full((nbytes,), POISON, dtype=torch.uint8, device="cpu")
        self._pinned[tensor.untyped_storage()] = nbytes
        return tensor

    def _pin(self, tensor):
        """As in ATen's Memory.cpp: pinned memory is not copied, and other memory keeps its strides."""
        if tensor.untyped_storage() in self._pinned:
            return tensor
        span = 1 + sum(
            (length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        memory = self.pinned(span * tensor.element_size()).view(tensor.dtype)
        return memory.as_strided(tensor.shape, tensor.stride()).copy_(tensor)

    def _to(self, tensor, *args, **kwargs):
        """A host tensor that is moved to `device(n)` is uploaded."""
        if torch._C._is_torch_function_mode_enabled():
            return torch.overrides.handle_torch_function(torch.Tensor.to, (), tensor, *args, **kwargs)
        device = next((x for x in (*args, kwargs.get("device")) if isinstance(x, torch.device)), None)
        if isinstance(tensor, DeviceTensor) or device is None or device.type != "cpu" or device.index is None:
            return torch._C.TensorBase.to(tensor, *args, **kwargs)
        source = self._on_its_way(self.current_stream(device), tensor, kwargs.get("non_blocking"))
        return self._kernel(torch.clone, (source,), {}, device.index)

    def _on_its_way(self, stream, source, non_blocking):
        """What the device will read: pinned memory as it is by then, unless the host waits."""
        pinned = source.untyped_storage() in self._pinned
        self._upload(stream, pinned, blocking=not non_blocking)
        return source if pinned and non_blocking else source.clone()

    def _upload(self, stream, pinned, blocking):
        self.calls["upload" if pinned else "pageable upload"] += 1
        if blocking or not pinned:  # CUDA may wait for the stream before it stages pageable memory
            self.wait(stream, stream.end)

    def current_stream(self, device=None):
        self.threads.add(threading.current_thread())
        return self._streams[device.index if device else 0, self._stream_name]

    def wait(self, stream, position):
        self.threads.add(threading.current_thread())
        self.waits += stream.done < position
        stream.run_to(position)

    def call(self, func, args, kwargs):
        """Any torch function that is given a tensor of this GPU."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DeviceTensor)]
        (number,) = {tensor.number for tensor in tensors}
        name, target, stream = func.__name__, args[0], self.current_stream(tensors[0].device)
        if name == "__getitem__" and any(map(_is_on_host, tree_leaves(args[1:]))):
            self._upload(stream, pinned=False, blocking=True)
        if name == "copy_" and _is_on_host(args[1]):
            args = (target, self._on_its_way(stream, args[1], kwargs.get("non_blocking")))
        args, kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.plain, (args, kwargs))
        if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
            raise TypeError("can't convert cuda device type tensor to numpy")
        if name in _HOST_READS:
            self.calls["pageable copy"] += 1
            self.wait(stream, stream.end)
            return func(args[0].clone(), *args[1:], **kwargs)
        if name == "copy_" and not isinstance(target, DeviceTensor):
            return self._copy_to_host(stream, *args, **kwargs)
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            stream.jobs.append(lambda: func(*args, **kwargs))
            return target
        return self._kernel(func, args, kwargs, number, tensors)

    def _copy_to_host(self, stream, target, source, non_blocking=False):
        target.view(torch.uint8).fill_(POISON)  # the copy may begin at any moment
        stream.jobs.append(lambda: target.copy_(source))
        pinned = target.untyped_storage() in self._pinned
        self.calls["copy" if pinned else "pageable copy"] += 1
        if not (non_blocking and pinned):
            self.wait(stream, stream.end)
        return target

    def _kernel(self, func, args, kwargs, number, inputs=()):
        storages = {tensor.plain.untyped_storage() for tensor in inputs}

        def place(result):
            at = next(at for at, found in enumerate(tree_leaves(results)) if found is result)
            if result.untyped_storage() not in storages:  # or it is a view, which launches nothing
                self.calls[func.__name__] += not at
                result.untyped_storage().fill_(POISON)
                stream = self._streams[number, self._stream_name]
                stream.jobs.append(lambda: result.copy_(tree_leaves(func(*args, **kwargs))[at]))
            tensor = result.as_subclass(DeviceTensor)
            tensor.plain, tensor.gpu, tensor.number = result, self, number
            self._tensors[id(tensor)] = tensor
            return tensor

        trial = args
        if func.__name__ == "__getitem__":  # positions that have not arrived yet are poison
            trial = (args[0], tree_map_only(torch.Tensor, torch.zeros_like, args[1]))
        results = func(*trial, **kwargs)
        return tree_map_only(torch.Tensor, place, results)


def _is_on_host(value):
    return isinstance(value, torch.Tensor | np.ndarray) and not isinstance(value, DeviceTensor)


class DeviceTensor(torch.Tensor):
    is_cuda, is_cpu = True, False

    @property
    def device(self):
        return torch.device("cpu", self.number)  # a CPU build can move tensors to these, and they differ

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        return first.gpu.call(func, args, kwargs or {})


class Event:
    def __init__(self, gpu, blocking):
        assert blocking, "waiting for this event would spin a core"
        self._gpu = gpu
        self._stream, self._position = Stream(), 0  # one that was never recorded reports done

    def record(self, stream):
        self._stream, self._position = stream, stream.end

    def query(self):
        self._gpu.threads.add(threading.current_thread())
        return self._stream.done >= self._position

    def synchronize(self):
        self._gpu.wait(self._stream, self._position)
