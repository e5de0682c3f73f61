"""`Source`, a node of the lazy graph."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from spillcache._base.budget import VIEW_NBYTES, Budget
from spillcache._base.errors import SpillCacheError
from spillcache._base.selections import Box, Selection, Shape, everything, shape_of
from spillcache._lazy.graph.alignment import Origin
from spillcache._lazy.graph.facts import Facts
from spillcache._lazy.graph.locality import Locality
from spillcache._lazy.graph.offsets import Offsets

RowShape = tuple[int | None, ...]  # `None` for an axis that varies

OBJECT_NBYTES = 64
_UNSET = Budget(VIEW_NBYTES, 1)


class Request(NamedTuple):
    source: "Source"
    box: Box


class Source:
    """An array that can give any box of its values.

    A source never changes, so any thread may use it. It says which boxes of other sources it `needs`, and
    `evaluate` brings it those. It pickles as the arguments that made it.
    """

    shape: Shape
    dtype: np.dtype
    optional = False  # rows may be missing
    budget = _UNSET
    inputs: Sequence["Source"] = ()
    localities: Sequence[Locality] = ()  # along `row_axis`, of the stored fields beneath: heaviest first
    origin: Origin | None = None  # the samples along `row_axis`
    unreshaped: "Source | None" = None  # the same values in C order, in a shape nearer to the stored one
    whole: frozenset[int] = frozenset()  # the axes of which a part costs as much as all
    uneven = False  # boxes of one shape may differ in what they cost
    serial = False  # one row takes so much that tiles must be computed one at a time
    direct = False  # `compute` reads in parallel straight into its result, so tiles would only add a copy
    foreign = False  # code of the caller's computes it, which may be a model
    _axes: tuple[int, ...] = ()
    _arguments: tuple[object, ...]

    def __new__(cls, *arguments: object) -> Self:
        source = super().__new__(cls)
        source._arguments = arguments
        return source

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), self._arguments

    @property
    def identity(self) -> Hashable:
        """Equal for sources that are known to give the same values."""
        return id(self)

    # `shape` and `dtype` are those of what `compute` gives. These describe the values, also of ragged rows.

    @functools.cached_property
    def row_dtype(self) -> np.dtype:
        return self.dtype

    @functools.cached_property
    def row_ndim(self) -> int:
        return len(self.shape) - 1

    @functools.cached_property
    def row_shape(self) -> RowShape:
        return self.shape[1:]

    @property
    def ndim(self) -> int:
        return 1 + self.row_ndim

    @property
    def full_shape(self) -> RowShape:
        return self.shape[0], *self.row_shape

    @property
    def is_text(self) -> bool:
        return self.row_dtype.kind == "O"

    @property
    def name(self) -> str:
        """What an error calls this source."""
        return f"field {name!r}" if (name := self.facts().name) else "this array"

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes in the order that storage has them, which is the best order to cut them in."""
        return self._axes or tuple(range(len(self.shape)))

    @property
    def row_axis(self) -> int:
        """The axis along which the stored rows lie. It is 0 unless the axes were moved."""
        return self._axes[0] if self._axes else 0

    @property
    def locality(self) -> Locality:
        return self.localities[0] if self.localities else Locality.sequential(self.shape[self.row_axis])

    @functools.cached_property
    def offsets(self) -> Offsets:
        """Where each row begins once the rows are joined along their first axis."""
        return Offsets(self.shape[0], math.prod(self.shape[1:2]))

    @property
    def loadable(self) -> "Source":
        """These values as a source whose `compute` gives an ndarray."""
        return self

    def whole_rows(self, rows: Selection) -> Request:
        """The request for all of each of these rows."""
        return Request(self, (rows, *everything(self.shape[1:])))

    def needs(self, box: Box) -> Sequence[Request]:
        return ()

    def compute(self, box: Box, inputs: list[Any]) -> Any:
        """The values at `box`, given those that `needs` asked for. What it keeps must be read-only."""
        raise NotImplementedError

    def row(self, position: int) -> object:
        """One row, with no planning, or `NotImplemented` if there is no quick way to it."""
        return NotImplemented

    def nbytes(self, box: Box, given: float) -> float:
        """The size of what `compute` gives for inputs of `given` bytes."""
        count = math.prod(shape_of(box))
        # Strings are taken to be as long as those that they are made from.
        return max(count * OBJECT_NBYTES, given) if self.dtype == object else count * self.dtype.itemsize

    def work_nbytes(self, box: Box, given: float) -> float:
        """What `compute` takes beside its inputs and its result."""
        return 0

    def facts(self) -> Facts:
        try:
            shape = self.full_shape
        except (OSError, SpillCacheError):  # telling which axes vary reads shapes, and `repr` must not fail
            shape = (self.shape[0], *[None] * self.row_ndim)
        nbytes = None if self.dtype == object else math.prod(self.shape) * self.dtype.itemsize
        return Facts("", self.row_dtype.name, shape, nbytes)

    def not_one_array(self) -> TypeError:
        return TypeError(
            f"{self.name} is ragged, so it is not one array. Use its .padded(value) or .joined, "
            ".map_rows(fn), or [:] for a list of its rows."
        )

    def _derive(self, inputs: Sequence["Source"], aligned: Sequence["Source"]) -> None:
        """Inherit from the inputs. `aligned` are those whose stored rows are this source's."""
        self.inputs = inputs
        self.budget = budget_of(inputs)
        self.uneven = self.uneven or any(source.uneven for source in inputs)
        self.serial = any(source.serial for source in inputs)
        self.localities = localities_of(aligned)
        self.origin = next((source.origin for source in aligned if source.origin), None)


def budget_of(sources: Iterable[Source]) -> Budget:
    """The budget of the first source that comes from a view."""
    return next((source.budget for source in sources if source.budget is not _UNSET), _UNSET)


def localities_of(sources: Iterable[Source]) -> list[Locality]:
    """A locality for each order that the sources are stored in, heaviest first."""
    found = sorted((each for s in sources for each in s.localities), key=lambda each: -each.row_nbytes)
    by_order: dict[int, Locality] = {}
    for locality in found:
        by_order.setdefault(id(locality.order), locality)
    return list(by_order.values())


def unreshaped(sources: Sequence[Source]) -> list[Source]:
    """The sources, still lined up, in a shape nearer to the stored one if they share one.

    Flattening a transposed array interleaves its stored rows, so that each tile would need all of them.
    """
    found = [
        source.unreshaped for source in sources if source.unreshaped and source.shape == sources[0].shape
    ]
    return found if len(found) == len(sources) and len({s.shape for s in found}) == 1 else list(sources)


def pickled(sources: Iterable[Source], kind: type, *arguments: object) -> tuple[object, ...]:
    """The `__reduce__` of an object that holds sources. Inputs go first, so that any depth pickles."""
    return _unpickled, (walk(sources), kind, *arguments)


def _unpickled(graph: list[Source], kind: type, *arguments: object) -> object:
    return kind(*arguments)


def walk(sources: Iterable[Source]) -> list[Source]:
    """The sources and all beneath them, each after its inputs."""
    found: dict[int, Source] = {}
    stack = [(source, False) for source in sources]
    while stack:
        source, ready = stack.pop()
        if ready:
            found[id(source)] = source
        elif id(source) not in found:
            stack += [(source, True), *((each, False) for each in source.inputs)]
    return list(found.values())
