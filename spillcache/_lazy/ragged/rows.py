"""Ragged sources whose rows are those of other sources, as they are."""

import functools
from collections.abc import Sequence

import numpy as np

from spillcache._base.ragged import RaggedBlock, block_of, row_sizes
from spillcache._base.selections import (
    Box,
    Selection,
    as_array,
    as_key,
    ascending,
    by_part,
    compact,
    compose,
    edges_of,
    run_positions,
    shape_of,
)
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.evaluation import footprint
from spillcache._lazy.graph.locality import Locality, end_to_end
from spillcache._lazy.graph.offsets import Offsets, UnevenOffsets
from spillcache._lazy.graph.source import Request, RowShape, Source
from spillcache._lazy.nodes.expressions import cast
from spillcache._lazy.nodes.selecting import taken
from spillcache._lazy.nodes.shaping import reshaped
from spillcache._lazy.passes.tiling import TRIAL_ROWS
from spillcache._lazy.ragged.source import Ragged, RowLayout, RowObjects

_POSITION_NBYTES = 8


class Uniform(Ragged):
    """A dense source, among ragged ones."""

    def __init__(self, source: Source) -> None:
        self.shape, self.row_dtype, self.row_ndim = source.shape[:1], source.dtype, len(source.shape) - 1
        self.row_shape = source.shape[1:]
        self._source, self._row_nbytes = source, row_footprint(source)
        self._derive([source], [source] if source.row_axis == 0 else [])

    def needs(self, box: Box) -> Sequence[Request]:
        return [self._source.whole_rows(box[0])]

    def layout_from(self, rows: Selection, layouts: list[RowLayout]) -> RowLayout:
        return RowLayout(self._shapes(rows), np.full(len(rows), self._row_nbytes))

    def compute(self, box: Box, inputs: list[np.ndarray]) -> RaggedBlock:
        return block_of(inputs[0], self._shapes(box[0]))

    def row_from(self, rows: Selection, operands: list[Source | None]) -> Source | None:
        return taken(self._source, rows)

    def _shapes(self, rows: Selection) -> np.ndarray:
        return np.tile(np.array(self._source.shape[1:] or (1,), np.int64), (len(rows), 1))


def as_ragged(source: Source) -> Ragged:
    return source if isinstance(source, Ragged) else Uniform(source)


def row_footprint(source: Source) -> float:
    """What computing a row of a dense source takes, to judge by the first few."""
    trial = range(min(source.shape[0], TRIAL_ROWS))
    if not trial or not all(source.shape):
        return 0
    return footprint([source.whole_rows(trial)]).peak / len(trial)


class Forwarded(Ragged):
    """A source that gives the rows which it asks of its one operand."""

    def layout_from(self, rows: Selection, layouts: list[RowLayout]) -> RowLayout:
        return layouts[0]

    def compute(self, box: Box, inputs: list[RaggedBlock]) -> RaggedBlock:
        return inputs[0]

    def row_from(self, rows: Selection, operands: list[Source | None]) -> Source | None:
        return operands[0]


class TakenRows(Forwarded):
    def __init__(self, ragged: Ragged, rows: Selection) -> None:
        self._like(ragged, len(rows))
        self.rows = rows
        self.localities = [locality.taken(rows) for locality in ragged.localities]
        self.origin = ragged.origin and ragged.origin.taken(rows, ragged.shape[0])

    @functools.cached_property
    def row_shape(self) -> RowShape:
        return self.ragged.row_shape

    @property
    def loadable(self) -> Source:
        return taken(self.ragged.loadable, self.rows)

    def operands(self, rows: Selection) -> Sequence[Request]:
        return [Request(self.ragged, (compose(self.rows, rows),))]

    def _like(self, ragged: Ragged, count: int) -> None:
        self.ragged, self.shape = ragged, (count,)
        self.row_dtype, self.row_ndim, self.optional = ragged.row_dtype, ragged.row_ndim, ragged.optional
        self._derive([ragged], [])


class RepeatedRows(TakenRows):
    """A row for each token: that of the token's sample."""

    def __init__(self, ragged: Ragged, samples: Source) -> None:
        self._like(ragged, samples.shape[0])
        self._samples, self.localities = samples, samples.localities

    @property
    def loadable(self) -> Source:
        return RowObjects(self, None)

    def operands(self, rows: Selection) -> Sequence[Request]:
        return [Request(self.ragged, (compact(self._unique(rows)[0]),))]

    def layout_from(self, rows: Selection, layouts: list[RowLayout]) -> RowLayout:
        places = self._unique(rows)[1]
        return RowLayout(layouts[0].shapes[places], layouts[0].nbytes[places])

    def compute(self, box: Box, inputs: list[RaggedBlock]) -> RaggedBlock:
        return inputs[0].take(self._unique(box[0])[1])

    def _unique(self, rows: Selection) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(self._samples.compute((rows,), []), return_inverse=True)


class ConcatenatedRows(Ragged):
    def __init__(self, parts: Sequence[Ragged]) -> None:
        self._parts, self._edges = parts, edges_of([part.shape[0] for part in parts]).tolist()
        self.shape, self.row_ndim = (self._edges[-1],), parts[0].row_ndim
        self.row_dtype = np.result_type(*(part.row_dtype for part in parts))
        self.optional = any(part.optional for part in parts)
        self._derive(parts, [])
        self.localities = [end_to_end([part.locality for part in parts])]
        self.origin = alignment.concatenated([part.origin for part in parts])
        if not self.shape[0]:  # no rows to go by
            self.row_shape = parts[0].row_shape

    def operands(self, rows: Selection) -> Sequence[Request]:
        return [Request(self._parts[number], (own,)) for number, own, _ in by_part(rows, self._edges)]

    def layout_from(self, rows: Selection, layouts: list[RowLayout]) -> RowLayout:
        return RowLayout(*(np.concatenate(each)[self._order(rows)] for each in zip(*layouts, strict=True)))

    def compute(self, box: Box, inputs: list[RaggedBlock]) -> RaggedBlock:
        values = np.concatenate([block.values for block in inputs], dtype=self.row_dtype)
        return block_of(values, np.concatenate([block.shapes for block in inputs])).take(self._order(box[0]))

    def row_from(self, rows: Selection, operands: list[Source | None]) -> Source | None:
        return operands[0] and cast(operands[0], self.row_dtype)

    def _order(self, rows: Selection) -> np.ndarray:
        """Where each of the rows is among those of the parts."""
        return np.argsort(as_array(ascending(rows)[1]))


class _Cut(Ragged):
    """The first axis of a dense source, cut into rows."""

    def __init__(self, values: Source, offsets: Offsets) -> None:
        self.shape, self.row_dtype = (offsets.count,), values.dtype
        self._values, self._offsets, self._token_nbytes = values, offsets, row_footprint(values)

    def shapes_of(self, rows: Selection) -> np.ndarray:
        raise NotImplementedError

    def needs(self, box: Box) -> Sequence[Request]:
        request = self._values.whole_rows(self._tokens(box[0]))
        return [request] if all(shape_of(request.box)) else []

    def layout_from(self, rows: Selection, layouts: list[RowLayout]) -> RowLayout:
        nbytes = self._offsets.spans(rows)[1] * (self._token_nbytes + _POSITION_NBYTES)
        return RowLayout(self.shapes_of(rows), nbytes)

    def compute(self, box: Box, inputs: list[np.ndarray]) -> RaggedBlock:
        return block_of(inputs[0] if inputs else np.empty(0, self.row_dtype), self.shapes_of(box[0]))

    def row_from(self, rows: Selection, operands: list[Source | None]) -> Source | None:
        (shape,) = self.shapes_of(rows).tolist()
        if shape[0] < 0:
            return None
        return reshaped(taken(self._values, self._tokens(rows)), (1, *shape[: self.row_ndim]))

    def _tokens(self, rows: Selection) -> Selection:
        return run_positions(*self._offsets.spans(rows))


class Regrouped(_Cut):
    """Values for the tokens of `like`, in its rows."""

    def __init__(self, like: Ragged, values: Source) -> None:
        super().__init__(values, like.offsets)
        self._like, self.optional = like, like.optional
        self.row_shape = (None,) * min(like.row_ndim, 1) + values.shape[1:]
        self.row_ndim = len(self.row_shape)
        self._derive([like, values], [like])
        if values.localities and like.localities and self.shape[0]:  # the values may be much the heavier
            rows, ratio = like.locality, values.shape[0] / self.shape[0]
            nbytes = values.locality.row_nbytes * ratio
            self.localities = [
                Locality(rows.order, nbytes, rows.chunk_rows, rows.stored_rows, rows.find_shared)
            ]

    @property
    def joined(self) -> Source | None:
        return self._values if self._like.row_ndim else None

    def shapes_of(self, rows: Selection) -> np.ndarray:
        lengths = self._like.layout(rows).shapes[:, :1]
        rest = np.tile(np.array(self._values.shape[1:], np.int64), (len(rows), 1))
        shapes = np.hstack([lengths, rest])[:, -max(self.row_ndim, 1) :]
        return np.where(lengths < 0, -1, shapes)


class Listed(_Cut):
    """Rows of known `shapes`, whose elements lie end to end in `values`."""

    def __init__(self, values: Source, shapes: np.ndarray, row_ndim: int) -> None:
        sizes, in_order = row_sizes(shapes), Locality.sequential(len(shapes))
        super().__init__(values, UnevenOffsets(lambda rows: sizes[as_key(rows)], in_order))
        self._shapes, self.row_ndim, self.optional = shapes, row_ndim, bool((shapes < 0).any())
        self._derive([values], [])

    def shapes_of(self, rows: Selection) -> np.ndarray:
        return self._shapes[as_key(rows)]
