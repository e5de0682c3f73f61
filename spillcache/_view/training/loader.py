"""`Loader`. Importing this module imports torch."""

import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torch.utils.data import IterableDataset, get_worker_info

from spillcache._base import checks
from spillcache._lazy import stored
from spillcache._lazy.passes.epochs import Epochs, Position
from spillcache._view.fields import fingerprint
from spillcache._view.fields.table import Table
from spillcache._view.training import accelerate, lightning
from spillcache._view.training.collate import Collate
from spillcache._view.training.cursor import ANY_WORKERS, Cursor, start_of
from spillcache._view.training.ranks import Ranks, Share

_MAX_COUNT = 2**62
_MEANINGS = {
    "cache": "another cache, or from this one when it had other samples",
    "view": "another view of this cache, or a loader with other keys",
}
_OPTIONAL = {"passes": 0, "whole_runs": 0, "finished": False}  # stored checkpoints may lack these


class Loader(IterableDataset[Any]):
    """One rank's batches of a view, as tensors. Get one from `CacheView.loader`.

    Iterate over it, or share its work among processes with `DataLoader(loader, batch_size=None, ...)`.
    """

    batch_sampler = None  # Lightning reads it of anything that has a `sampler`

    def __init__(
        self,
        table: Table,
        collate: Collate,
        size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        ranks: Ranks,
    ) -> None:
        self._size = checks.integer("batch_size", size, least=1)
        seed = checks.integer("seed", seed, least=0)
        if not table.per_sample:
            raise ValueError(
                f"a loader needs fields with a row for each sample, got {checks.listed(table.types)}"
            )
        self._table, self._assembly, self._ranks = table, collate.for_view(), ranks
        self._seed, self._drop_last = seed if shuffle else None, bool(drop_last)
        self._made_from = {"cache": fingerprint.of_cache(table.subset), "view": fingerprint.of_samples(table)}
        self._cursor = Cursor()
        self._planned: dict[Share, Epochs] = {}
        self._prepared: weakref.ref[Any] | None = None  # Accelerate's `DataLoader`, if it makes the passes
        self._steered = False  # whether the user has set an epoch or a state since Accelerate last did
        len(self)  # which refuses too few samples for the ranks

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_planned": {}, "_prepared": None}

    def __len__(self) -> int:
        """The batches of a whole pass, which is the same number on every rank."""
        # It is all that these frameworks ask of a `DataLoader`'s data set before they begin.
        lightning.lend(self, self._set_samplers_epoch)
        if self._seed is not None:
            accelerate.check_trainer()
        return self._epochs.num_batches

    def __repr__(self) -> str:
        return f"<loader of {len(self):,} batches from {self._table.subset.snapshot.root}>"

    def __iter__(self) -> Iterator[Any]:
        try:
            return self._batches(self._epochs, self._cursor.prepare())
        except (ValueError, RuntimeError) as error:
            if not get_worker_info():
                raise
            return _raising(error)  # raised here, it would kill a persistent worker

    @property
    def sampler(self) -> types.SimpleNamespace:
        """Has `set_epoch`, for Lightning and other loops that call it on a `DataLoader`'s sampler."""
        return types.SimpleNamespace(set_epoch=self._set_samplers_epoch)

    @property
    def dataset(self) -> NoReturn:
        raise AttributeError(
            f"a loader has no dataset. For the Trainer to resume it, {accelerate.FOR_THE_TRAINER}"
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order, and deal the ranks' shares. A loaded state of that epoch is kept."""
        epoch = checks.integer("epoch", epoch, least=0, most=_MAX_COUNT)
        if prepared := accelerate.caller():
            chosen = self._cursor.chosen if self._steered else None
            resumed = bool(chosen and 0 < chosen.batch < len(self))
            accelerate.check(prepared, self._ranks.share.world_size, resumed=resumed)
            if chosen:  # Accelerate's own count gives way. It cannot take a pass that has no batch left.
                epoch = prepared.iteration = chosen.epoch + (chosen.batch >= len(self))
            self._prepared = weakref.ref(prepared)
        self._steered = not prepared
        self._cursor.set_epoch(epoch)

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """How far the latest pass has come, as JSON.

        `batches` is how many your loop has taken from that pass. It is needed if workers read ahead of it.
        """
        worker, cursor = get_worker_info(), self._cursor
        at = cursor.after(None if batches is None else checks.integer("batches", batches, least=0))
        if batches and at.batch > len(self):
            raise ValueError(
                f"batches must be at most the {len(self) - (at.batch - batches):,} that this pass has, got "
                f"{batches:,}. Count from the start of the pass, also if it was resumed."
            )
        finished = batches is None and cursor.finished
        if (prepared := self._prepared and self._prepared()) and not cursor.chosen and not worker:
            if batches is None and not accelerate.caller():
                fetched = at.batch - cursor.after(0).batch
                at = cursor.after(accelerate.taken(prepared, fetched))
            at, finished = start_of(at.epoch + 1) if at.batch >= len(self) else at, False
        place = {"finished": finished, "rank": self._ranks.share.rank, "worker": worker and worker.id}
        return self._settings | self._sized(at)._asdict() | place

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a state. It reads none of the batches that came before."""
        state = self._checked(state)
        at = Position(
            *(
                checks.integer(f"the state's {key}", state[key], least=0, most=_MAX_COUNT)
                for key in Position._fields
            )
        )
        whole = state["worker"] is None  # and not one worker's part of a pass
        if whole and at.batch > len(self):
            raise ValueError(f"the state's batch must be at most an epoch's {len(self):,}, got {at.batch:,}")
        if whole and (self._seed is None or not 0 < at.batch < len(self)):
            at = at._replace(workers=ANY_WORKERS, window_rows=0, whole_runs=1)
        if (
            self._seed is not None
            and state["rank"] != self._ranks.share.rank
            and at.window_rows not in (0, self._epochs.start.window_rows)
        ):
            raise ValueError(
                f"the state is from rank {state['rank']}, whose view had another budget or other fields "
                "than this one. Open the view with the same budget_gb, or give each rank its own state."
            )
        ended = whole and at.batch == len(self)
        self._cursor.load(at, ended=ended, finished=ended and bool(state["finished"]))
        self._steered = True
        if accelerate.caller():  # its stateful DataLoader loads a state after it has set the epoch
            self.set_epoch(at.epoch)

    def _set_samplers_epoch(self, epoch: int) -> None:
        def skip(batches: int) -> None:
            self.set_epoch(epoch)  # again, since a state may have been loaded just now
            if not self._cursor.at.batch:  # or a loaded state says so, and knows the budget too
                self._cursor.load(start_of(epoch)._replace(batch=batches), ended=False, finished=False)

        self.set_epoch(epoch)
        lightning.resume(skip)

    @property
    def _epochs(self) -> Epochs:
        if (share := self._ranks.share) not in self._planned:
            sources = [stored.for_tensors(self._table.source(path)) for path in self._table.per_sample]
            self._planned[share] = Epochs(
                sources, self._size, self._seed, self._drop_last, self._table.locality, *share
            )
        return self._planned[share]

    @property
    def _settings(self) -> dict[str, object]:
        """What a state and the loader that takes it must have in common."""
        return self._made_from | {
            "batch_size": self._size,
            "world_size": self._ranks.share.world_size,
            "shuffle": self._seed is not None,
            "seed": self._seed,
            "drop_last": self._drop_last,
        }

    def _sized(self, at: Position) -> Position:
        own = self._epochs.start
        return at._replace(
            window_rows=at.window_rows or own.window_rows, run_rows=at.run_rows or own.run_rows
        )

    def _checked(self, state: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(state, Mapping):
            raise TypeError(f"expected what a loader's state_dict() gave, got {type(state).__name__}")
        state, settings = {**_OPTIONAL, **state}, self._settings
        if missing := [key for key in (*settings, *Position._fields, "rank", "worker") if key not in state]:
            raise ValueError(
                f"expected what a loader's state_dict() gave, and this lacks {checks.listed(missing, 3)}. "
                "Load a StatefulDataLoader's state into a StatefulDataLoader."
            )
        for key, ours in settings.items():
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
        return state

    def _batches(self, epochs: Epochs, start: Position) -> Iterator[Any]:
        start, worker = self._cursor.begin(start), get_worker_info()
        if self._prepared and not accelerate.caller():
            self._prepared = None
        own = self._sized(start)._replace(batch=start.batch + (worker.id if worker else 0))
        warned = False
        for count, blocks in enumerate(epochs.read(own), 1):
            arrays = self._assembly.arrays(blocks)
            nbytes = sum(array.nbytes for array in arrays.values())
            if not warned and (warned := nbytes > self._table.budget.nbytes):
                way = "Choose fewer keys, a smaller batch_size or a larger budget_gb."
                self._table.budget.announce(nbytes, "a batch of this loader", way)
            self._cursor.advance(start, count)
            yield self._assembly.build(arrays)
            del arrays
        self._cursor.finished = True


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
