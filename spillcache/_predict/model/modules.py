"""The modules that a model runs, also behind a lambda or a wrapper: their mode, weights and buffers."""

import contextlib
import inspect
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from spillcache._predict.model import weights

Step = Callable[[Any, Any], object]  # given the model and a batch

_DROPPING = ("DropPath", "StochasticDepth", "TransformerEncoder", "TransformerEncoderLayer")
_MAX_COUNTER_NBYTES = 1 << 20  # a larger buffer of integers holds quantized weights


class Modules:
    """Those of a model that is a module or a method of one. Those of any other callable show as it runs."""

    def __init__(self, model: object, mode: str) -> None:
        owner = getattr(model, "__self__", model)
        self.given = owner if isinstance(owner, nn.Module) else None
        self._mode = mode
        self._flags: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._weighed: dict[nn.Module, list[tuple[str, str]] | None] = {}  # the roots of the first call
        self._digests: weights.Digests | None = None
        self._has_run = False
        self._caller: int | None = None  # the thread that is within `call`
        self._buffers: list[tuple[nn.Module, str, torch.Tensor, torch.Tensor]] | None = None

    @property
    def known(self) -> bool:
        return self.given is not None or self._has_run

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Set the modules' mode, with gradients off, and restore their flags afterwards."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._restore_flags)
            if self.given is not None:
                self._adopt(self.given)
            else:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(self._notice))
            with torch.no_grad():  # under inference_mode, what the model caches could never be trained with
                yield

    def call(self, step: Step, model: object, batch: object) -> object:
        self._caller = threading.get_ident()
        try:
            outputs = step(model, batch)
        finally:
            self._caller = None
        self._has_run = True
        return outputs

    def digests(self) -> weights.Digests:
        """Of the weights. A model that is left to train changes them, so its are from before it ran."""
        if self._digests is None:
            found = (
                weights.summaries(root) if lines is None else lines for root, lines in self._weighed.items()
            )
            lines = list(itertools.chain.from_iterable(found))
            self._digests = weights.digests(lines) if lines or self.given is not None else weights.Digests()
        return self._digests

    @contextlib.contextmanager
    def buffers_kept(self) -> Iterator[None]:
        self._buffers = []
        try:
            for root in self._roots:
                self._save_buffers(root)
            yield
        finally:
            saved, self._buffers = self._buffers, None
            for module, name, buffer, values in saved:
                if module._buffers.get(name) is buffer and not torch.equal(buffer.cpu(), values):
                    buffer.data = values.to(buffer.device)
                elif (now := module._buffers.get(name)) is not None and now.shape == buffer.shape:
                    module._buffers[name] = buffer  # one of another shape is a table that has grown

    def _notice(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling() or module in self._flags or self._caller != threading.get_ident():
            return
        # A method such as `generate` passes no hook, but it is on the stack when it calls a layer.
        frame = inspect.currentframe()
        while frame and frame.f_code is not Modules.call.__code__:
            owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
            if isinstance(owner, nn.Module) and any(inner is module for inner in owner.modules()):
                module = owner
            frame = frame.f_back
        self._adopt(module)

    def _adopt(self, root: nn.Module) -> None:
        new = [module for module in root.modules() if module not in self._flags]
        self._flags.update((module, module.training) for module in new)
        self._roots.add(root)
        if not self._has_run:
            self._weighed[root] = weights.summaries(root) if self._mode == "keep" else None
        self._save_buffers(root)
        if self._mode != "keep":
            with contextlib.suppress(NotImplementedError):  # an exported program's mode is fixed
                root.eval()
        for module in filter(_drops_out, root.modules() if self._mode == "dropout" else ()):
            module.training = True

    def _restore_flags(self) -> None:
        for root in self._roots:
            if self._mode != "keep" and self._flags[root]:
                with contextlib.suppress(NotImplementedError):
                    root.train()  # a module may do more in it than set its flag, as LoRA's layers do
        for module, flag in self._flags.items():
            module.training = flag
        self._flags.clear()
        self._roots.clear()

    def _save_buffers(self, root: nn.Module) -> None:
        if self._buffers is None:
            return
        for module in root.modules():
            for name, buffer in module.named_buffers(recurse=False):
                plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_meta
                if plain and (buffer.is_floating_point() or buffer.nbytes <= _MAX_COUNTER_NBYTES):
                    self._buffers.append((module, name, buffer, buffer.to("cpu", copy=True)))


def _drops_out(module: nn.Module) -> bool:
    """Attention and recurrent layers apply dropout themselves, or skip it on a fused path."""
    named = any("Dropout" in name or name in _DROPPING for name in weights.class_names(module))
    return named or any("dropout" in name and isinstance(rate, float) for name, rate in vars(module).items())
