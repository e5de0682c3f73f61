"""Copy the outputs of a model's inner layers while it runs."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from spillcache._predict.loading.batches import copied
from spillcache._predict.model.weights import unwrapped

if TYPE_CHECKING:
    from torch import nn


@contextmanager
def capture(model: nn.Module, names: str | Iterable[str]) -> Iterator[dict[str, Any]]:
    """Give a dict that holds the named submodules' outputs from the latest call of `model`.

        with spillcache.capture(model, ["layer3", "avgpool"]) as features:
            for x, y in loader:
                logits = model(x)
                cache.append({"logits": logits, **features})

    Names are those of `model.named_modules()`. The outputs are detached copies on the same device, so a
    later in-place operation, such as `ReLU(inplace=True)`, does not change them. Each call of `model`
    empties the dict first, and a submodule that runs twice in one call is a `RuntimeError`. A model under
    `torch.compile` is compiled again, with the copies.
    """
    import torch

    modules = dict(model.named_modules(remove_duplicate=False))
    wanted = dict.fromkeys([names] if isinstance(names, str) else names)
    for name in wanted:
        if not isinstance(name, str):
            raise TypeError(f"capture takes the names of submodules, but got a {type(name).__name__}")
        if name not in modules:
            raise ValueError(f"{type(model).__name__} has no submodule {name!r}. {_suggest(name, modules)}")
        if type(modules[name]).forward is torch.nn.Module.forward:
            inner = [f"{name}.{child}" for child, _ in modules[name].named_children()]
            raise ValueError(f"{name!r} is a container that is never called. Capture some of {inner[:8]}.")

    outputs: dict[str, object] = {}

    def record(name: str, module: nn.Module, args: object, output: object) -> None:
        if name in outputs:
            raise RuntimeError(
                f"{name!r} ran twice in one call of the model, so it has no single output. Capture a "
                "module that runs once. If you run the model by a method, and not as model(...), call "
                ".clear() on the captured dict before each batch."
            )
        outputs[name] = copied(output)

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: outputs.clear(), prepend=True))
        for name in wanted:
            hooks.enter_context(modules[name].register_forward_hook(partial(record, name)))
        if "torch._dynamo" in sys.modules:
            for module in {unwrapped(model), *(modules[name] for name in wanted)}:
                hooks.enter_context(_recompiled(module))
        yield outputs


@contextmanager
def _recompiled(module: nn.Module) -> Iterator[None]:
    """Compiled code does not notice a module's first hook, but it does notice a `forward` on the instance."""
    own = vars(module)
    if "forward" in own:  # a wrapper's or a patch, which it compares by identity
        before = own["forward"]
        own["forward"] = wraps(before)(lambda *args, **kwargs: before(*args, **kwargs))
    else:
        before, own["forward"] = None, module.forward
    try:
        yield
    finally:
        if before is None:
            del own["forward"]
        else:
            own["forward"] = before


def _suggest(name: str, known: Iterable[str]) -> str:
    known = [other for other in known if other]
    # A missing prefix, such as a wrapper's "module.", is the likeliest slip, and scores badly as a typo.
    nested = [other for other in known if other.endswith(f".{name}")]
    close = list(dict.fromkeys(nested + difflib.get_close_matches(name, known, n=5)))
    if close:
        return f"The closest names are {close[:5]}."
    return f"Its children are {[other for other in known if '.' not in other]}."
