"""A view's samples and batches, as lazy sequences of trees."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from spillcache._base.selections import Selection, compose
from spillcache._lazy.array.output import Output
from spillcache._lazy.graph import keys
from spillcache._lazy.passes import iteration, tiling
from spillcache._store.format import tree
from spillcache._store.format.record import Scope
from spillcache._view.fields.table import Table, field_source


class Samples(Sequence[Any]):
    """One tree for each sample, of the per-sample fields. It is a map-style data set for `DataLoader`."""

    def __init__(self, table: Table, output: Output) -> None:
        self._table, self._output = table, output
        self._sources = {path: output.source(table.source(path)) for path in table.per_sample}

    def __reduce__(self) -> tuple[object, ...]:
        return Samples, (self._table, self._output)

    def __len__(self) -> int:
        return self._table.num_samples

    def __repr__(self) -> str:
        return f"<{len(self):,} samples of {self._table.subset.snapshot.root}>"

    def __getitem__(self, key: object) -> Any:
        rows = keys.rows_of(key, len(self))
        if isinstance(rows, int):
            return self._read(range(rows, rows + 1))[0]
        return Samples(self._table.take(rows), self._output)

    def __getitems__(self, positions: Sequence[int]) -> list[object]:
        """`DataLoader` asks for a batch at once, so that samples in one chunk share its decoding."""
        rows = keys.rows_of(list(positions), len(self))
        assert not isinstance(rows, int)
        return self._read(rows)

    def __iter__(self) -> Iterator[Any]:
        if not self._sources:
            return (self._build(()) for _ in range(len(self)))
        return map(self._build, iteration.rows(list(self._sources.values())))

    def _read(self, rows: Selection) -> list[object]:
        blocks = tiling.load_rows(list(self._sources.values()), rows)
        return [self._build(block[at] for block in blocks) for at in range(len(rows))]

    def _build(self, values: Iterable[object]) -> object:
        found = dict(zip(self._sources, map(self._output, values), strict=True))
        return tree.build(self._table.sample_tree, found.__getitem__)


class Batches(Sequence[Any]):
    """The batches as they were appended, in written order, with repeated samples."""

    def __init__(self, table: Table, output: Output, numbers: Selection | None = None) -> None:
        self._table, self._snapshot, self._output = table, table.subset.snapshot, output
        self._numbers = range(self._snapshot.num_batches) if numbers is None else numbers
        appended = [path for path in table.types if path in self._snapshot.fields]
        self._sources = {
            path: output.source(field_source(table.subset, path, as_written=True)) for path in appended
        }
        self._tree = self._snapshot.tree if table.plain else tree.prune(table.tree, self._sources)

    def __len__(self) -> int:
        return len(self._numbers)

    def __repr__(self) -> str:
        return f"<{len(self):,} batches of {self._snapshot.root}>"

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, map(int, self._numbers))

    def __getitem__(self, key: object) -> Any:
        chosen = keys.rows_of(key, len(self))
        if isinstance(chosen, int):
            return self._read(int(self._numbers[chosen]))
        return Batches(self._table, self._output, compose(self._numbers, chosen))

    def _read(self, number: int) -> object:
        rows = self._snapshot.batch_rows(number)

        def value(path: str) -> object:
            kind = self._table.types[path]
            (block,) = tiling.load_rows([self._sources[path]], rows[path])
            if kind.scope == Scope.BATCH:
                return self._output(block[0])
            if kind.optional and len(block) and all(row is None for row in block):
                return None
            if block.dtype == object and kind.stacked:
                shapes = {getattr(row, "shape", None) for row in block}
                block = np.stack(list(block)) if len(shapes) == 1 else block
            return self._output.rows(block)

        return tree.build(self._tree, value)
