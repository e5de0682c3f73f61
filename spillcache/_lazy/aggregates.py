"""The results of reductions, over any axes of dense and ragged sources alike."""

import math
from collections.abc import Sequence

import numpy as np

from spillcache._base.selections import Axes, Shape
from spillcache._lazy import operations
from spillcache._lazy.graph.evaluation import Memo
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.source import Ragged
from spillcache._lazy.reduce import catalog
from spillcache._lazy.reduce.catalog import Reduction
from spillcache._lazy.reduce.reducers import Reducer
from spillcache._lazy.reduce.reductions import collect

Result = np.ndarray | np.generic | Source


def reduce(
    source: Source,
    function: Reduction,
    axis: Axes,
    keepdims: bool = False,
    where: Source | None = None,
    name: str = "",
    **options: object,
) -> Result:
    """The result of one of NumPy's reductions. It is a source while a ragged axis is left."""
    reducer = catalog.reducer_for(function, source, axis, where is not None, **options)
    if len(reducer.axes) == source.ndim and not where:  # so the shape makes no difference
        flat = isinstance(source, Ragged) and source.row_ndim and function in catalog.POSITIONS
        if simpler := operations.raveled(source) if flat else source.unreshaped:
            result = reduce(simpler, function, None, False, None, name, **options)
            assert not isinstance(result, Source)  # no axis is left
            return np.reshape(result, (1,) * source.ndim * keepdims)[()]
    return results(source, name or function.__name__, reducer, keepdims, where)[0]


def results(
    source: Source, name: str, reducer: Reducer, keepdims: bool, where: Source | None
) -> Sequence[Result]:
    """Each of the reducer's results. `name` is what the caller asked for."""
    if isinstance(source, Ragged) and 0 not in reducer.axes:
        lazy = operations.reduced(source, reducer, keepdims, where)
        if isinstance(lazy[0], Ragged):
            return lazy
        _announce(source, name, reducer, lazy[0].shape)
        return tiling.load_rows(lazy, range(source.shape[0]))
    if isinstance(source, Ragged) and reducer.finds and source.row_ndim:
        raise ValueError(
            f"{name} cannot go along the samples of a ragged array. Use joined, or padded(value)."
        )
    shape = reducer.result_shape(tuple(length or 0 for length in source.full_shape))
    shape = tuple(length for at, length in enumerate(shape) if keepdims or at not in reducer.axes)
    dense, reducer.axes, mask = operations.over_samples(source, reducer.axes, where)
    _announce(source, name, reducer, reducer.result_shape(dense.shape))
    found = Memo.current().run(collect, operations.widened(dense), reducer, mask)
    if isinstance(source, Ragged) and reducer.finds:  # from among the values, to among the samples
        found[-1] = source.offsets.find(found[-1].ravel())[0]
    return [result.reshape(shape)[()] for result in found]


def _announce(source: Source, name: str, reducer: Reducer, shape: Shape) -> None:
    nbytes = math.prod(shape) * sum(dtype.itemsize for dtype in reducer.dtypes)
    method = name.removeprefix("np.")
    member = f"lazy.{method}" if method == "topk" or getattr(np, method, None) in catalog.METHODS else "map"
    way = f"a.{member}(...) keeps it lazy, for further steps that stream."
    source.budget.announce(nbytes, f"the result of {name}", way)
