"""The `Source` interface, and the evaluation of a graph of them."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from spillcache._base.budget import Budget
from spillcache._base.selections import Box, Selection, Shape, cuts, shape_of
from spillcache._read.order import Order


class Request(NamedTuple):
    source: "Source"
    box: Box


class Locality(NamedTuple):
    """How a source's rows lie in storage. Of several fields that are read together, the heaviest decides."""

    row_nbytes: float = 0
    chunk_rows: int = 1
    stored_rows: int = 0
    order: Order | None = None  # None: as they are read

    def visit(self, rows: Selection, step: int) -> Iterator[Selection]:
        """The places within `rows`, at most `step` at a time, so that each chunk is needed once."""
        return cuts(self.order.arrange(rows) if self.order else range(len(rows)), step)


class Source:
    """An array that can give any box of its values: a node of the lazy graph.

    A source never changes, so any thread may use it. It says which boxes of other sources it `needs`, and
    `evaluate` brings it those.
    """

    shape: Shape
    dtype: np.dtype
    budget: Budget
    locality = Locality()
    splittable = True  # part of a row costs less than all of it
    uneven = False  # rows differ in size, so `nbytes` is only a guess unless it is told to be exact
    fresh = True  # `compute` gives memory that nothing else refers to
    direct = False  # `compute` reads in parallel straight into its result, so tiles would only add a copy
    quick_rows = False  # it has `row`
    mutates = False  # `compute` may change its inputs

    @property
    def identity(self) -> Hashable:
        """Equal for sources that are known to give the same values."""
        return id(self)

    def needs(self, box: Box) -> Sequence[Request]:
        return ()

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        """The values at `box`, given those that `needs` asked for."""
        raise NotImplementedError

    def row(self, position: int) -> Any:
        """One row, with no planning."""
        raise NotImplementedError

    def nbytes(self, box: Box, exact: bool) -> float:
        """The memory that `compute` takes."""
        return math.prod(shape_of(box)) * (64 if self.dtype == object else self.dtype.itemsize)

    def visit(self, rows: Selection, step: int) -> Iterator[Selection]:
        return self.locality.visit(rows, step)


def heaviest(sources: Sequence[Source]) -> Source:
    return max(sources, key=lambda source: source.locality.row_nbytes)


def evaluate(requests: Sequence[Request]) -> list[np.ndarray]:
    """Compute each distinct request of the graph once, and let go of it after its last use."""
    steps, uses = _plan(requests)
    values: dict[Hashable, np.ndarray] = {}
    for key, ((source, box), needed) in steps.items():
        inputs = []
        for need in needed:
            uses[need] -= 1
            shared = uses[need] or not steps[need][0].source.fresh
            inputs.append(values[need] if uses[need] else values.pop(need))
            if source.mutates and shared:
                inputs[-1] = inputs[-1].copy()
        values[key] = source.compute(box, inputs)
    return [values[_key(request)] for request in requests]


def footprint(requests: Sequence[Request], *, exact: bool = False) -> float:
    """The most memory that `evaluate` holds at one time."""
    steps, uses = _plan(requests)
    sizes: dict[Hashable, float] = {}
    held = peak = 0.0
    for key, ((source, box), needed) in steps.items():
        sizes[key] = source.nbytes(box, exact)
        held += sizes[key]
        # A function of the caller's is allowed temporaries as large as its inputs.
        peak = max(peak, held + source.mutates * sum(sizes[need] for need in needed))
        for need in needed:
            uses[need] -= 1
            held -= 0 if uses[need] else sizes[need]
    return peak


def _plan(
    requests: Sequence[Request],
) -> tuple[dict[Hashable, tuple[Request, list[Hashable]]], Counter[Hashable]]:
    """The requests, each after those that it needs, and how often each is used. No depth is too great."""
    steps: dict[Hashable, tuple[Request, list[Hashable]]] = {}
    uses = Counter(map(_key, requests))
    stack: list[tuple[Request, Sequence[Request] | None]] = [(request, None) for request in requests]
    while stack:
        request, needs = stack.pop()
        if (key := _key(request)) in steps:
            continue
        if needs is None:
            needs = request.source.needs(request.box)
            stack += [(request, needs), *((need, None) for need in reversed(needs))]
        else:
            steps[key] = (request, list(map(_key, needs)))
            uses.update(steps[key][1])
    return steps, uses


def _key(request: Request) -> Hashable:
    return request.source.identity, *(s if isinstance(s, range) else id(s) for s in request.box)
