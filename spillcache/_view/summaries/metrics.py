"""Feeding lazy arrays to a metric object, such as TorchMetrics'."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from spillcache._base import checks
from spillcache._base.selections import cuts
from spillcache._lazy import operations
from spillcache._lazy.array import operands
from spillcache._lazy.array.output import Output
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import epochs, iteration, tiling
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.format import tree
from spillcache._store.format.tree import Tree
from spillcache._view.fields.table import Table

_MOST_DEFAULT_NBYTES = 64_000_000  # of a batch. A saved view may record all its samples as one.


class Metric(Protocol):
    def update(self, *arguments: Any, **options: Any) -> object: ...
    def compute(self) -> Any: ...


def compute(
    metric: Metric, arguments: Sequence[object], table: Table, output: Output, size: int | None, ragged: str
) -> Any:
    """The metric of `arguments`, each of which is a lazy array, an array, or a mapping or tuple of them."""
    methods = (getattr(metric, name, None) for name in ("update", "compute"))
    if isinstance(metric, type) or not all(map(callable, methods)):
        raise TypeError(f"metric must be an object with update and compute methods, got {metric!r:.100}")
    checks.one_of("ragged", ragged, ("tensors", "lists"))
    sources: list[Source] = []
    trees = [_numbered(argument, table, sources) for argument in arguments]
    if len({source.shape[0] for source in sources}) != 1:
        got = [source.shape[0] for source in sources]
        raise ValueError(f"compute needs one or more fields with as many rows each, got {got} rows")
    alignment.require_aligned(source.origin for source in sources)
    size = _default_size(table, sources) if size is None else checks.integer("batch_size", size, least=1)
    alone = [int(node) for node in trees if isinstance(node, str) and isinstance(sources[int(node)], Ragged)]
    batches = epochs.batches([_computable(source, output) for source in sources], size, False, None, False)
    if alone and ragged == "tensors":
        batches = (sample for blocks in batches for sample in _samples(blocks, alone))
    with _without_collectives(metric):
        if hasattr(metric, "reset"):
            metric.reset()
        for blocks in batches:
            metric.update(*(_argument(node, blocks, output) for node in trees))
        return metric.compute()


def _computable(source: Source, output: Output) -> Source:
    """The source to make a metric's tensors from. torch can hold float8, but hardly compute in it."""
    shown = output.source(source)
    return operations.widened(source) if shown.row_dtype.name.startswith("float8") else shown


def _default_size(table: Table, sources: list[Source]) -> int:
    """The first appended batch's samples, or as large a share of other rows, such as tokens."""
    snapshot, rows = table.subset.snapshot, sources[0].shape[0]
    pages = map(snapshot.batch_sizes, cuts(range(snapshot.num_batches)))
    size = next((int(sizes[sizes > 0][0]) for sizes in pages if sizes.any()), 1)
    size = max(size, size * rows // max(snapshot.num_samples, 1))
    trial = range(min(rows, tiling.TRIAL_ROWS))
    nbytes = iteration.Windows(sources).loaded_nbytes(trial)
    return max(1, min(size, int(_MOST_DEFAULT_NBYTES * len(trial) / max(nbytes, 1))))


def _samples(blocks: list[np.ndarray], ragged: list[int]) -> Iterator[list[np.ndarray]]:
    """Batches of one sample, in which ragged rows are dense. Samples that lack such a row are left out."""
    for at in range(len(blocks[0])):
        if all(blocks[number][at] is not None for number in ragged):
            yield [block[at][None] if n in ragged else block[at : at + 1] for n, block in enumerate(blocks)]


@contextlib.contextmanager
def _without_collectives(metric: Metric) -> Iterator[None]:
    """TorchMetrics would gather from every rank, and wait for those that never call it. A view is whole."""
    modules = metric.modules() if hasattr(metric, "modules") else ()
    checks_of = [
        (each, each.distributed_available_fn) for each in modules if hasattr(each, "distributed_available_fn")
    ]
    try:
        for each, _ in checks_of:
            each.distributed_available_fn = bool  # which gives False
        yield
    finally:
        for each, check in checks_of:
            each.distributed_available_fn = check


def _numbered(value: object, table: Table, sources: list[Source]) -> Tree:
    """The tree of an argument, whose leaves are places in `sources`."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {key: _numbered(child, table, sources) for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(_numbered(child, table, sources) for child in value)
    sources.append(operands.rows(value, table.budget))
    return str(len(sources) - 1)


def _argument(node: Tree, blocks: list[np.ndarray], output: Output) -> object:
    if node is None or isinstance(node, str):
        return node and output.rows(blocks[int(node)])
    rows = zip(*blocks, strict=True)
    return [tree.build(node, lambda number, row=row: output(row[int(number)])) for row in rows]  # type: ignore[misc]
