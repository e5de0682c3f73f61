"""`CacheView`."""

import copy
import functools
import itertools
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from spillcache._base import checks
from spillcache._base.extras import require
from spillcache._base.index import as_index
from spillcache._base.progress import bar
from spillcache._lazy.array import operands
from spillcache._lazy.array.arrays import LazyArray, RaggedArray
from spillcache._lazy.array.output import NUMPY, Device, Output
from spillcache._lazy.graph.keys import rows_of
from spillcache._lazy.passes import epochs
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.files.store import Location
from spillcache._store.format import tree
from spillcache._store.format.tree import Key, Keys, Tree
from spillcache._view import display
from spillcache._view.exports import arrow, files, frames
from spillcache._view.fields import assigning, tables
from spillcache._view.fields.table import Table
from spillcache._view.saving.tables import save
from spillcache._view.sequences import Batches, Samples
from spillcache._view.summaries import describing, metrics, per_batch
from spillcache._view.training.collate import Collate
from spillcache._view.training.ranks import Ranks

if TYPE_CHECKING:
    import pandas
    import pyarrow
    import xarray
    import zarr

    from spillcache._view.training.loader import Loader

_INTEGER = re.compile("0|-?[1-9][0-9]*")


class _Fields(Mapping[str, LazyArray | RaggedArray]):
    """Every field by its path. A lazy array is made when it is first asked for."""

    def __init__(self, table: Table, output: Output) -> None:
        self._table, self._output = table, output
        self._made: dict[str, LazyArray | RaggedArray] = {}

    def __len__(self) -> int:
        return len(self._table.types)

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.types)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __getitem__(self, path: str) -> LazyArray | RaggedArray:
        if path not in self._made:
            source, kind = self._table.source(path), self._table.types[path]
            ragged = isinstance(source, Ragged) or kind.optional or kind.dtype == "str_list"
            self._made[path] = (RaggedArray if ragged else LazyArray)(source, self._output)
        return self._made[path]


class _Branch(Mapping[Key, Any]):
    """A mapping of the tree, with lazy arrays for its fields."""

    def __init__(self, fields: _Fields, node: dict[Key, Tree], keys: Keys) -> None:
        self._fields, self._node, self._keys = fields, node, keys

    def __len__(self) -> int:
        return len(self._node)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._node)

    def __repr__(self) -> str:
        return repr(dict(self))

    # Comparing the fields would compare lazy arrays, which have no truth value.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __getitem__(self, key: Key) -> Any:
        if not isinstance(key, str | numbers.Integral):
            raise KeyError(
                f"a view's keys are field paths, got {key!r:.100}. For some samples, use view.take(rows)."
            )
        if key in self._node:
            return self._value(self._node[key], (*self._keys, key))
        if found := _descend(self._node, str(key), self._keys):
            return self._value(*found)
        hint = " For one sample, use view.samples[i]." if isinstance(key, numbers.Integral) else ""
        known = [path for _, path in tree.leaves(self._node)]
        raise KeyError(f"there is no {key!r} here. The fields are: {checks.listed(known)}.{hint}")

    def _value(self, node: Tree, keys: Keys) -> object:
        if isinstance(node, dict):
            return _Branch(self._fields, node, keys)
        if isinstance(node, tuple):
            return tuple(self._value(child, (*keys, at)) for at, child in enumerate(node))
        return None if node is None else self._fields[node]


def _descend(node: Tree, path: str, keys: Keys) -> tuple[Tree, Keys] | None:
    """The node at a path, in which keys may hold slashes of their own."""
    for name in itertools.accumulate(path.split("/"), "{}/{}".format):
        for key in (name, *([int(name)] if _INTEGER.fullmatch(name) else ())):
            in_tuple = isinstance(node, tuple) and isinstance(key, int) and 0 <= key < len(node)
            if not (in_tuple or (isinstance(node, dict) and key in node)):
                continue
            if name == path:
                return tree.child(node, key), (*keys, key)
            if found := _descend(tree.child(node, key), path[len(name) + 1 :], (*keys, key)):
                return found
    return None


class CacheView(_Branch):
    """A read-only mapping of lazy fields, nested as they were appended.

        view["logits"][:32]
        view["hidden_states/3"].mean(axis=0)
        view.samples[7]

    A view never changes, is safe across threads and `fork`, and pickles small. Get one from `open`,
    `predict`, `merge` or `SpillCache.view`.
    """

    def __init__(self, table: Table, output: Output = NUMPY) -> None:
        self._table, self._snapshot, self._output = table, table.subset.snapshot, output
        whole = table.tree
        if isinstance(whole, tuple):
            whole = {str(at): node for at, node in enumerate(whole)}
        nodes = tree.children({tree.BARE[0]: whole} if isinstance(whole, str) else whole)
        top = {key: node for key, node in nodes if any(tree.leaves(node))}
        super().__init__(_Fields(table, output), top, ())
        self._samples: Samples | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return CacheView, (self._table, self._output)

    def __repr__(self) -> str:
        return display.text(display.of_table(self._table))

    def _repr_html_(self) -> str:
        return display.html(display.of_table(self._table))

    @property
    def fields(self) -> Mapping[str, Any]:
        """Every field, by its path."""
        return self._fields

    @property
    def num_samples(self) -> int:
        return self._table.num_samples

    @property
    def num_batches(self) -> int:
        return self._snapshot.num_batches

    @property
    def attrs(self) -> dict[str, Any]:
        return copy.deepcopy(self._snapshot.attrs)

    @property
    def complete(self) -> bool:
        """Whether the cache was finished when this view was made."""
        return self._snapshot.shortfall() is None

    @functools.cached_property
    def _index(self) -> np.ndarray | None:
        index = self._table.index
        return None if index is None else np.broadcast_to(index.values(), len(index))

    @property
    def index(self) -> np.ndarray | None:
        """Each sample's position in the data set or its name, read-only, or `None` if no index was given."""
        return self._index

    @property
    def samples(self) -> Sequence[Any]:
        """One tree for each sample, of the per-sample fields. It is a map-style data set for `DataLoader`."""
        if self._samples is None:
            self._samples = Samples(self._table, self._output)
        return self._samples

    @property
    def collate(self) -> Collate:
        """A `collate_fn` for `samples`. It pads ragged fields, and adds `<key>_mask` for each."""
        return self.collator()

    def collator(
        self, *, pad: Mapping[str, complex] | None = None, masks: Mapping[str, str] | None = None
    ) -> Collate:
        """`collate`, with the padding and the masks that `loader` takes.

        collate = view.collator(pad={"input_ids": 50256}, masks={"attention_mask": "input_ids"})
        """
        return Collate(self._table, self._output.device, pad, masks)

    @property
    def batches(self) -> Sequence[Any]:
        """The batches as appended, in written order, with repeated samples."""
        if not self._table.has_batches:
            raise ValueError(
                "this view has no batches: take() or merge() has moved its samples, or it has fields that "
                "were not appended. Use iter_batches()."
            )
        return Batches(self._table, self._output)

    def take(self, rows: object) -> "CacheView":
        """A lazy view of the per-sample fields, at the samples that a slice, positions or a mask choose."""
        chosen = rows_of(operands.key(rows, self._table.origin), self.num_samples)
        if isinstance(chosen, int):
            raise TypeError(
                f"take needs a slice, positions or a mask, got {rows!r}. For one sample, use samples[i]."
            )
        return CacheView(self._table.take(chosen), self._output)

    def loc(self, indices: object) -> "CacheView":
        """`take`, by position in the data set or by name. It lines up views that hold different samples."""
        try:
            wanted = as_index(indices, "loc")
        except TypeError as error:
            raise TypeError(f"{error} For a mask, use take.") from None
        return CacheView(self._table.take(tables.located(self._table, wanted)), self._output)

    def drop_index(self) -> "CacheView":
        """The per-sample fields without an index, so that they pair with any other rows by position."""
        return CacheView(tables.without_index(self._table), self._output)

    def select(self, keys: Iterable[str]) -> "CacheView":
        """A view of the fields that these paths or glob patterns match."""
        return CacheView(self._table.select(self._table.matching(keys, per_sample=False)), self._output)

    def assign(self, fields: Mapping[str, object]) -> "CacheView":
        """A view with these fields added or replaced. Nothing is computed or stored.

        Each is a lazy or ragged array, an ndarray or a list, with a row for each sample, or a dict of those.
        """
        return CacheView(self._table.with_fields(assigning.fields(self._table, fields)), self._output)

    def explode(self, keys: Iterable[str]) -> "CacheView":
        """A view with one sample for each token of these fields, whose lengths must agree.

        The other per-sample fields repeat. `_sample` is each token's position in this view, and `_position`
        its place in that sample.
        """
        return CacheView(tables.exploded(self._table, self._table.matching(keys)), self._output)

    def save(
        self,
        dest: Location,
        *,
        budget_gb: float | str = 1.0,
        compression: str = "fast",
        storage_options: Mapping[str, object] | None = None,
        overwrite: bool = False,
        progress: bool = True,
    ) -> "CacheView":
        """Write this view as a new cache, in a folder or at a URL, and return that one's view.

        It keeps the view's order and its `index`. `progress` shows a bar on a terminal.
        """
        with bar("saving", progress) as report:
            saved = save([self._table], dest, budget_gb, compression, storage_options, report, overwrite)
        return CacheView(saved, self._output)

    def torch(self, device: Device = None) -> "CacheView":
        """The same view, reading tensors."""
        return CacheView(self._table, Output(True, device))

    def iter_batches(
        self,
        size: int,
        *,
        keys: Iterable[str] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
    ) -> Iterator[Any]:
        """Trees of `size` samples, read ahead. Ragged fields and strings come as lists.

        `keys` are paths or glob patterns. A shuffled pass gives each sample once: it mixes randomly
        chosen chunks, in windows that fit the budget.
        """
        paths = self._table.matching(keys)
        if not paths and self.num_batches:
            raise ValueError(
                f"there are no per-sample fields to iterate over. "
                f"Use batches for {checks.listed(self.fields)}."
            )
        shown = tree.prune(self._table.sample_tree, set(paths), nones=keys is None)
        sources = [self._output.source(self._table.source(path)) for path in paths]
        found = epochs.batches(sources, size, shuffle, seed, drop_last, self._table.locality)
        values = (dict(zip(paths, map(self._output.rows, blocks), strict=True)) for blocks in found)
        return (tree.build(shown, batch.__getitem__) for batch in values)

    def loader(
        self,
        batch_size: int,
        *,
        keys: Iterable[str] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | Literal["auto"] | None = None,
        world_size: int | None = None,
        pad: Mapping[str, complex] | None = None,
        masks: Mapping[str, str] | None = None,
    ) -> "Loader":
        """A torch `IterableDataset` of this rank's batches.

            loader = view.loader(256, shuffle=True, rank="auto", masks={"attention_mask": "input_ids"})
            for epoch in range(10):
                loader.set_epoch(epoch)
                for batch in loader: ...

        Each sample comes once a pass over all ranks, and every rank has `len(loader)` batches. Ragged fields
        are padded with `pad[path]`, or else 0, or -100 for labels. `masks` names the masks to add, each with
        its field; by default every ragged field gets `<key>_mask`.
        """
        from spillcache._view.training.loader import Loader  # which imports torch

        table = self._table if keys is None else self._table.select(self._table.matching(keys))
        collate = Collate(table, self._output.device, pad, masks)
        return Loader(table, collate, batch_size, shuffle, seed, drop_last, Ranks(rank, world_size))

    def compute(
        self, metric: metrics.Metric, *paths: object, batch_size: int | None = None, ragged: str = "tensors"
    ) -> Any:
        """Reset a metric, stream fields as tensors through its `update`, and return its `compute()`.

        Args:
            metric: TorchMetrics' makes no collective call here, so one rank may compute it alone.
            paths: Paths or lazy arrays. A branch, such as detections, comes as a list of dicts.
            batch_size: By default that of the first appended batch. The budget has no say in it.
            ragged: Ragged rows come as "tensors" of one sample each, or as "lists" of a batch's rows.
        """
        arguments = [self[path] if isinstance(path, str) else path for path in paths]
        output = Output(True, self._output.device)
        return metrics.compute(metric, arguments, self._table, output, batch_size, ragged)

    def batch_mean(self, path: str, weights: str | None = None) -> float:
        """The mean of a per-batch value, weighted by batch size, or by the per-batch field `weights`."""
        return per_batch.batch_mean(self._table, path, weights)

    def to_pandas(self, keys: Iterable[str] | None = None) -> "pandas.DataFrame":
        """A DataFrame of the fields that have one number or string for each sample."""
        return frames.data_frame(self._table, keys)

    def describe(self, keys: Iterable[str] | None = None, *, progress: bool = True) -> describing.Summary:
        """Each field's range, mean, spread, NaNs and histogram, in one pass. It prints as a table."""
        return describing.describe(self._table, keys, progress)

    def to_arrow(self, keys: Iterable[str] | None = None) -> "pyarrow.RecordBatchReader":
        """A `pyarrow.RecordBatchReader` that streams the per-sample fields, in this view's order."""
        return arrow.reader(self._table, self._table.matching(keys))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def export(
        self,
        dest: Location,
        keys: Iterable[str] | None = None,
        *,
        overwrite: bool = False,
        progress: bool = True,
    ) -> None:
        """Stream the per-sample fields into a `.parquet` file, or one field into a `.npy` file."""
        files.export(self._table, dest, keys, overwrite, progress)

    def as_zarr(self) -> "zarr.Group":
        """A read-only `zarr.Group` over this view, as it reads. Nothing is copied."""
        from spillcache._view.exports import zarr_store  # zarr is slow to import

        return zarr_store.group(self._table)

    def to_xarray(self) -> "xarray.Dataset":
        """A lazy `xarray.Dataset`, with the index as its `sample` coordinate."""
        require("xarray", "xarray")
        from spillcache._view.exports.dataset import dataset

        return dataset(self._table)


def table_of(view: CacheView) -> Table:
    """For the layers above, which work on what a view shows."""
    return view._table
