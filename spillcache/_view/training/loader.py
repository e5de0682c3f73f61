"""`Loader`. Importing this module imports torch."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from spillcache._base import checks
from spillcache._lazy.passes.epochs import Epochs, Position
from spillcache._view.fields import fingerprint
from spillcache._view.fields.table import Table
from spillcache._view.training.collate import Collate
from spillcache._view.training.cursor import ANY_WORKERS, Cursor

_MAX_COUNT = 2**62
_MEANINGS = {
    "cache": "another cache, or from this one when it had other samples",
    "view": "another view of this cache, or a loader with other keys",
    "run_rows": "a cache with other chunks",
}


class Loader(IterableDataset[Any]):
    """One rank's batches of a view, as tensors. Get one from `CacheView.loader`.

    Iterate over it, or share its work among processes with `DataLoader(loader, batch_size=None, ...)`.
    """

    def __init__(
        self,
        table: Table,
        device: Any,
        size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        rank: int,
        ranks: int,
    ) -> None:
        size = checks.integer("batch_size", size, least=1)
        seed = checks.integer("seed", seed, least=0)
        ranks = checks.integer("world_size", ranks, least=1)
        self._rank = checks.integer("rank", rank, least=0)
        if self._rank >= ranks:
            raise ValueError(f"rank must be less than world_size={ranks}, got {rank}")
        if not table.per_sample:
            raise ValueError(
                f"a loader needs fields with a row for each sample, got {checks.listed(table.types)}"
            )
        self._table, self._collate = table, Collate(table, device)
        sources = list(map(table.source, table.per_sample))
        self._epochs = Epochs(sources, size, seed if shuffle else None, drop_last, self._rank, ranks)
        self._cursor = Cursor(self._epochs.window_rows)
        self._settings = {
            "cache": fingerprint.of_cache(table.subset),
            "view": fingerprint.of_samples(table),
            "batch_size": size,
            "world_size": ranks,
            "shuffle": bool(shuffle),
            "seed": seed if shuffle else None,
            "drop_last": bool(drop_last),
            "run_rows": self._epochs.run_rows,
        }

    def __len__(self) -> int:
        """The batches of a whole epoch, which is the same number on every rank."""
        return self._epochs.num_batches

    def __repr__(self) -> str:
        return f"<loader of {len(self):,} batches from {self._table.subset.snapshot.root}>"

    def __iter__(self) -> Iterator[Any]:
        try:
            return self._batches(self._cursor.begin())
        except (ValueError, RuntimeError) as error:
            if not get_worker_info():
                raise
            return _raising(error)  # raised here, it would kill a persistent worker

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle of the passes to come. A loaded state is kept if it is of that epoch."""
        self._cursor.set_epoch(checks.integer("epoch", epoch, least=0, most=_MAX_COUNT))

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """How far the latest pass has come, as JSON.

        `batches` is how many your loop has taken from that pass. It is needed if workers read ahead of it.
        """
        worker = get_worker_info()
        at = self._cursor.after(None if batches is None else checks.integer("batches", batches, least=0))
        if batches and at.batch > len(self):
            raise ValueError(
                f"batches must be at most the {len(self) - (at.batch - batches):,} that this pass has, got "
                f"{batches:,}. Count from the start of the pass, also if it was resumed."
            )
        return {**self._settings, **at._asdict(), "rank": self._rank, "worker": worker and worker.id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a state. It reads none of the batches that came before."""
        self._check(state)
        at = Position(
            *(
                checks.integer(f"the state's {key}", state[key], least=0, most=_MAX_COUNT)
                for key in Position._fields
            )
        )
        if state["worker"] is None and at.batch > len(self):
            raise ValueError(f"the state's batch must be at most an epoch's {len(self):,}, got {at.batch:,}")
        if state["worker"] is None and not (self._settings["shuffle"] and 0 < at.batch < len(self)):
            at = at._replace(workers=ANY_WORKERS, window_rows=self._epochs.window_rows)
        if (
            self._settings["shuffle"]
            and state["rank"] != self._rank
            and at.window_rows != self._epochs.window_rows
        ):
            raise ValueError(
                f"the state is from rank {state['rank']}, whose view had another budget than this one. "
                "Open the view with the same budget_gb, or give each rank its own state."
            )
        self._cursor.load(at)

    def _check(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"expected what a loader's state_dict() gave, got {type(state).__name__}")
        if missing := [
            key for key in (*self._settings, *Position._fields, "rank", "worker") if key not in state
        ]:
            raise ValueError(
                f"expected what a loader's state_dict() gave, and this lacks {checks.listed(missing, 3)}. "
                "Load a StatefulDataLoader's state into a StatefulDataLoader."
            )
        for key, ours in self._settings.items():
            if state[key] != ours:
                other = _MEANINGS.get(key) or f"a loader with {key}={state[key]!r}, and this one has {ours!r}"
                raise ValueError(
                    f"the state is from {other}. Make the loader as it was, or begin an epoch with set_epoch."
                )
        worker = get_worker_info()
        if state["worker"] not in (None, worker and worker.id):
            raise ValueError(
                f"the state is that of worker {state['worker']} alone. Load a StatefulDataLoader's whole "
                "state into a StatefulDataLoader."
            )

    def _batches(self, start: Position) -> Iterator[Any]:
        start, worker = self._cursor.confirm(start), get_worker_info()
        own = start._replace(batch=start.batch + (worker.id if worker else 0))
        for count, blocks in enumerate(self._epochs.read(own), 1):
            batch = self._collate.batch(dict(zip(self._table.per_sample, blocks, strict=True)))
            self._cursor.at = start._replace(batch=start.batch + count * start.workers)
            yield batch


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
