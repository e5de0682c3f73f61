"""Feeding lazy arrays to a metric object, such as TorchMetrics'."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from spillcache._lazy.array import operands
from spillcache._lazy.array.output import Output
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import iteration
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.format import tree
from spillcache._store.format.tree import Tree


def update(metric: Any, arguments: Sequence[Any], output: Output) -> None:
    """An argument is a lazy array, or a mapping or tuple of them."""
    sources: list[Source] = []
    trees = [_numbered(argument, sources) for argument in arguments]
    if len({source.shape[0] for source in sources}) != 1:
        got = [source.shape[0] for source in sources]
        raise ValueError(f"compute needs one or more fields with as many rows each, got {got} rows")
    alignment.require_aligned(source.origin for source in sources)
    ragged = [int(node) for node in trees if isinstance(node, str) and isinstance(sources[int(node)], Ragged)]

    def feed(blocks: list[np.ndarray]) -> None:
        metric.update(*(_argument(node, blocks, output) for node in trees))

    singly = bool(ragged) and _wants_tensors(metric)
    proven = singly or not ragged
    for blocks in iteration.windows(list(map(output.source, sources))):
        if not proven:
            singly, proven = not _accepts(metric, functools.partial(feed, blocks)), True
        elif not singly:
            feed(blocks)
        for at in range(len(blocks[0])) if singly else ():
            if all(blocks[number][at] is not None for number in ragged):
                feed([b[at][None] if number in ragged else b[at : at + 1] for number, b in enumerate(blocks)])


def _numbered(value: Any, sources: list[Source]) -> Tree:
    """The tree of an argument, whose leaves are places in `sources`."""
    if source := operands.source_of(value):
        sources.append(source)
        return str(len(sources) - 1)
    if isinstance(value, Mapping):
        return {key: _numbered(child, sources) for key, child in value.items()}
    if isinstance(value, tuple) or value is None:
        return value and tuple(_numbered(child, sources) for child in value)
    sources.append(operands.rows(value, sources[0].budget if sources else Source.budget))
    return str(len(sources) - 1)


def _argument(node: Tree, blocks: list[np.ndarray], output: Output) -> Any:
    if isinstance(node, str):
        return output.rows(blocks[int(node)])
    rows = zip(*blocks, strict=True)
    return [tree.build(node, lambda number, row=row: output(row[int(number)])) for row in rows]  # type: ignore[misc]


def _wants_tensors(metric: Any) -> bool:
    """Whether it, or a metric inside it, declares that the first argument of `update` is a tensor."""
    parts = metric.modules() if hasattr(metric, "modules") else [metric]
    signatures = (inspect.signature(part.update) for part in parts if hasattr(part, "update"))
    hints = (
        str(first.annotation).lower() for each in signatures for first in list(each.parameters.values())[:1]
    )
    return any("tensor" in hint and "list" not in hint and "sequence" not in hint for hint in hints)


def _accepts(metric: Any, feed: Callable[[], None]) -> bool:
    """Try a metric that does not say. If it fails, it is put back as it was."""
    try:
        before = copy.deepcopy(vars(metric))
    except (TypeError, RuntimeError):  # with no way back, a failure is the caller's to see
        feed()
        return True
    try:
        feed()
    except (TypeError, AttributeError, ValueError, RuntimeError):
        vars(metric).clear()
        vars(metric).update(before)
        return False
    return True
