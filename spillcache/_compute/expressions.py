"""Sources that are computed from others."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from spillcache._base.selections import (
    Box,
    Selection,
    as_array,
    as_key,
    ascending,
    by_cell,
    everything,
    outer_key,
    run_cuts,
    shape_of,
)
from spillcache._compute.boxes import unbroken
from spillcache._compute.source import Locality, Request, Source, evaluate, heaviest

_SMALL_ROW_NBYTES = 1 << 18


class Constant(Source):
    """An ndarray of the caller's."""

    fresh = False

    def __init__(self, values: np.ndarray) -> None:
        self.shape, self.dtype = values.shape, values.dtype
        self._values = values

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        return np.asarray(self._values[outer_key(box)])


class _Function(Source):
    lead: Source  # the stored source whose order of rows is followed

    def __init__(self, sources: Sequence[Source], aligned: Sequence[Source]) -> None:
        """`aligned` are those of the sources whose rows are this one's."""
        self._sources = sources
        self._first = next(source for source in sources if not isinstance(source, Constant))
        leads = [source.lead if isinstance(source, _Function) else source for source in aligned]
        self.lead = heaviest(leads) if leads else Source()
        self.locality = self.lead.locality
        self.splittable = all(source.splittable for source in sources)
        self.uneven = any(source.uneven for source in sources)
        self.budget = self._first.budget

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "locality"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.locality = self.lead.locality

    def visit(self, rows: Selection, step: int) -> Iterator[Selection]:
        return self.lead.visit(rows, step)


class Elementwise(_Function):
    def __init__(
        self, function: Callable[..., Any], operands: Sequence[Any], output: int | None = None
    ) -> None:
        """An operand is a source or a scalar. `output` chooses among a function's several results."""
        sources = [operand for operand in operands if isinstance(operand, Source)]
        self._function, self._operands, self._output = function, operands, output
        self.dtype = self.compute((), [np.empty(0, source.dtype) for source in sources]).dtype
        try:
            self.shape = np.broadcast_shapes(*(source.shape for source in sources))
        except ValueError:
            shapes = " ".join(str(source.shape) for source in sources)
            raise ValueError(f"operands could not be broadcast together with shapes {shapes}") from None
        aligned = [s for s in sources if (len(s.shape), s.shape[0]) == (len(self.shape), self.shape[0])]
        super().__init__(sources, aligned)

    def needs(self, box: Box) -> Sequence[Request]:
        requests = []
        for source in self._sources:
            axes = zip(source.shape, self.shape[-len(source.shape) :], box[-len(source.shape) :], strict=True)
            requests.append(
                Request(source, tuple(wanted if n == whole else range(1) for n, whole, wanted in axes))
            )
        return requests

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        blocks = iter(inputs)
        result = self._function(*(next(blocks) if isinstance(o, Source) else o for o in self._operands))
        values: np.ndarray = result if self._output is None else result[self._output]
        return values


class Mapped(_Function):
    fresh = False
    mutates = True

    def __init__(self, function: Callable[..., np.ndarray], sources: Sequence[Source]) -> None:
        count = sources[0].shape[0]
        if others := [source.shape for source in sources if source.shape[:1] != (count,)]:
            raise ValueError(
                f"map needs {count:,} rows in every array, as in the first, and got shape {others[0]}"
            )
        super().__init__(sources, sources)
        self.splittable = False
        self._function = function
        first = range(min(count, 1))
        sample = self._call([evaluate([request])[0].copy() for request in self.needs((first,))])
        self.shape, self.dtype = (count, *sample.shape[1:]), sample.dtype

    def needs(self, box: Box) -> Sequence[Request]:
        return [Request(source, (box[0], *everything(source.shape[1:]))) for source in self._sources]

    def nbytes(self, box: Box, exact: bool) -> float:
        return super().nbytes((box[0], *everything(self.shape[1:])), exact)

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        block = self._call(inputs)
        if (block.shape[1:], block.dtype) != (self.shape[1:], self.dtype):
            raise ValueError(
                f"map's function must always give rows of one shape and dtype: it gave {self.dtype} "
                f"{self.shape[1:]} for the first row, and {block.dtype} {block.shape[1:]} for a later one"
            )
        return np.asarray(block[outer_key((range(len(block)), *box[1:]))])

    def _call(self, blocks: list[np.ndarray]) -> np.ndarray:
        count = len(blocks[0])
        result = self._function(*blocks)
        if result.shape[:1] != (count,):
            raise ValueError(
                f"map's function must keep the number of rows: it was given {count:,}, and gave shape "
                f"{result.shape}. To reduce over rows, call sum() or mean() on the mapped array."
            )
        return result.astype(object) if result.dtype.kind in "US" else result  # widths differ between blocks


class JoinedDense(_Function):
    """A dense source with its first two axes joined. As in `JoinedRagged`, its rows are called tokens."""

    def __init__(self, source: Source) -> None:
        super().__init__([source], [])
        count, self._length, *rest = source.shape
        self.shape, self.dtype = (count * self._length, *rest), source.dtype
        self._whole_rows = math.prod(source.shape[1:]) * self.dtype.itemsize <= _SMALL_ROW_NBYTES
        self.lead = _Tokens(source)
        self.locality = self.lead.locality

    def needs(self, box: Box) -> Sequence[Request]:
        source, tokens = self._first, box[0]
        if self._whole_rows or not source.splittable:
            return [Request(source, (self._rows_of(tokens)[0], range(self._length), *box[1:]))]
        cells = by_cell(ascending(tokens)[0], self._length)
        return [Request(source, (range(row, row + 1), within, *box[1:])) for row, within, _ in cells]

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        if self._whole_rows or not self._first.splittable:
            block = inputs[0].reshape(len(inputs[0]) * self._length, *shape_of(box[1:]))
            picked = block[as_key(self._rows_of(box[0])[1])]
            return picked if self._first.fresh else picked.copy()
        out = np.empty(shape_of(box), self.dtype)
        tokens, places = ascending(box[0])
        for (_, _, part), block in zip(by_cell(tokens, self._length), inputs, strict=True):
            out[as_key(places[part])] = block[0]
        return out

    def _rows_of(self, tokens: Selection) -> tuple[Selection, Selection]:
        """The rows that hold these tokens, and the tokens' places once those rows are joined."""
        if unbroken(tokens) and len(tokens):
            first, skipped = divmod(tokens[0], self._length)
            return range(first, tokens[-1] // self._length + 1), range(skipped, skipped + len(tokens))
        rows, within = np.divmod(as_array(tokens), max(self._length, 1))
        rows, numbers = np.unique(rows, return_inverse=True)
        return rows, numbers * self._length + within


class _Tokens(Source):
    """How the tokens of a dense source lie in storage."""

    def __init__(self, source: Source) -> None:
        self._source = source
        length, stored = max(source.shape[1], 1), source.locality
        whole = stored.row_nbytes <= _SMALL_ROW_NBYTES
        self.locality = Locality(stored.row_nbytes / length, stored.chunk_rows * length if whole else 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Tokens, (self._source,)

    def visit(self, rows: Selection, step: int) -> Iterator[Selection]:
        count, length = self._source.shape[:2]
        order = self._source.locality.order
        if (
            not order
            or isinstance(order.rows, range)
            or not isinstance(rows, range)
            or rows != range(count * length)
        ):
            yield from super().visit(rows, step)
            return
        for positions in self._source.visit(range(count), max(1, step // max(length, 1))):
            yield from run_cuts(as_array(positions) * length, np.full(len(positions), length), step)
