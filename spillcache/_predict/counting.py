"""The feed that has no index, and so resumes by counting off what is stored."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from spillcache._predict import inputs, loaders
from spillcache._predict.replay import Checksums
from spillcache._predict.resume import Run
from spillcache._predict.samples import cut, outline, size_of

Item = tuple[Any, np.ndarray | None]
# Notes in a run's provenance: that some batch's samples could not be told apart, and how the run began.
IRREGULAR, _FIRST = "_irregular", "_first"
_RECUT = "_recut"  # it was resumed with other batches, so their count means nothing
_SEEN = "_seen"  # the checksums of the batches that were stored
_LEAST_STUDIED = 64  # samples: fewer do not show whether a value is an id, a label or a constant
_WAYS_OUT = (
    "Give the same samples in the same order from the start, with a label or an id beside any that are "
    "randomly augmented. Or start again with mode='w' and an index: index='auto' with a map-style "
    "DataLoader, or a key of the batch."
)


class Feed:
    """Batches in the loader's order, with no index. A resumed run skips what is stored, if it is the same.

    It counts samples for as long as every batch has had a plain size, and as many rows of output. After
    that it can only count batches, so the loader must cut them as it did before.
    """

    indexed_by: Any = None

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.order = loaders.Order(loader)
        self.length = loaders.length_of(loader.dataset) if isinstance(loader, DataLoader) else None
        # What other ranks, and a resumed run, must have too.
        self.data: dict[str, Any] = {"data set length": self.length}
        self.num_batches = loaders.length_of(loader)  # that are left, where that is known
        self.num_samples: int | None = None  # that this rank has yet to store
        self.covers_all = False
        self._expected: int | None = None  # the cache's samples after this batch, at one row for each input

    def has_more(self, run: Run) -> bool:
        return not run.was_finished()

    def start(self, run: Run) -> Iterator[Item]:
        seen = Checksums(fetch=run.resumable, study=run.cache.num_batches > 0)
        batches = self._resumed(run, seen) if run.cache.num_batches else iter(self.loader)
        for batch in batches:
            size = self._size_of(batch)
            first = not run.cache.num_batches
            regular = size is not None and (first or not run.provenance.get(IRREGULAR))
            self._expected = run.cache.num_samples + size if size is not None and regular else None
            if first:  # a checkpoint may commit this batch before its rows of output have been counted
                run.record({_FIRST: self._outline(batch), IRREGULAR: True})
            if not run.temporary:
                seen.add(batch, countable=size is not None)  # before the model can change it in place
                run.record_with_batch(
                    {_SEEN: {"batches": run.cache.num_batches + 1, "values": seen.to_json()}}
                )
            yield batch, None

    def store(self, run: Run, outputs: Any, index: np.ndarray | None) -> None:
        run.cache.append(outputs)
        irregular = run.cache.num_samples != self._expected
        if irregular != run.provenance.get(IRREGULAR):
            run.record({IRREGULAR: irregular})

    def _resumed(self, run: Run, seen: Checksums) -> Iterator[Any]:
        """The batches after those that are stored, which `seen` has then been given."""
        stored = run.provenance.get(_SEEN)
        if not stored or stored["batches"] != run.cache.num_batches:  # an earlier release wrote the last ones
            stored = None
            if self.order.is_random or loaders.starts_midway(self.loader):
                raise _unconfirmed(
                    "it is shuffled" if self.order.is_random else "it starts from a saved state"
                )
        self.num_batches = None
        by_samples = not run.provenance.get(IRREGULAR)
        recut, batches = (self._after_samples if by_samples else self._after_batches)(run, seen)
        if stored and (stored["values"] != (skipped := seen.to_json()) or None in skipped.values()):
            study, ahead, count = copy.deepcopy(seen), [], run.cache.num_samples
            while count < _LEAST_STUDIED and (following := list(itertools.islice(batches, 1))):
                ahead.append(inputs.copied(following[0]))  # a loader may reuse its buffers
                study.add(ahead[-1], countable=self._size_of(ahead[-1]) is not None)
                count += size_of(ahead[-1]) or 8
            num_samples = run.cache.num_samples if by_samples else None
            if doubt := study.doubt(
                stored["values"], skipped, num_samples=num_samples, shuffled=self.order.is_random
            ):
                raise _unconfirmed(f"it is shuffled, and {doubt}" if self.order.is_random else doubt, recut)
            batches = itertools.chain(ahead, batches)
        if recut:
            run.record({_RECUT: True})
        seen.stop_studying()
        return batches

    def _after_samples(self, run: Run, seen: Checksums) -> tuple[bool, Iterator[Any]]:
        """Whether the batches are cut otherwise than they were, and the rest of them."""
        batches, recut = iter(self.loader), False
        samples, first = run.cache.num_samples, run.provenance.get(_FIRST)
        while samples > 0:
            if (batch := next(batches, None)) is None:
                raise _too_short(f"{samples:,} samples")
            if first and samples == run.cache.num_samples and (found := self._outline(batch)) != first:
                if found["first batch"][0] != first["first batch"][0]:  # a value for each sample, not a row
                    raise _other_batches(f"{found}, where it began with {first}")
                recut = True
            size = size_of(batch)
            if size is None:
                raise _other_batches("a batch whose samples cannot be counted")
            if size > samples:
                batches = itertools.chain([cut(batch, np.arange(samples, size))], batches)
                batch = cut(batch, np.arange(samples))
            seen.add(batch, countable=True)
            samples -= size
        return recut, batches

    def _after_batches(self, run: Run, seen: Checksums) -> tuple[bool, Iterator[Any]]:
        if run.provenance.get(_RECUT):
            raise ValueError(
                "this run has had two batch sizes, and outputs without a row for each input, so its place in "
                "the loader is unknown. Start again, with a key of the batch as index."
            )
        batches, left = iter(self.loader), run.cache.num_batches
        for batch in itertools.islice(batches, left):
            if left == run.cache.num_batches:
                found, first = self._outline(batch), run.provenance.get(_FIRST)
                if found != first:
                    raise _other_batches(f"{found}, where it began with {first}")
                if None in found["first batch"] and found["batches"] is None and found["batch_size"] is None:
                    raise _other_batches("batches that show no size to compare")
            seen.add(batch, countable=self._size_of(batch) is not None)
            left -= 1
        if left:
            raise _too_short(f"{left:,} batches")
        return False, batches

    def _size_of(self, batch: Any) -> int | None:
        return None if _dealt_by_workers(self.loader) else size_of(batch)

    def _outline(self, first: Any) -> dict[str, Any]:
        loader = self.loader
        return {
            "batch_size": loader.batch_size if isinstance(loader, DataLoader) else None,
            "batches": loaders.length_of(loader),
            "workers": _dealt_by_workers(loader),
            "first batch": outline(first),
        }


def _dealt_by_workers(loader: Any) -> int:
    """How many workers take turns at an iterable data set, if several. Batch size then sets the order."""
    dealt = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
    return loader.num_workers if dealt and loader.num_workers > 1 else 0


def _too_short(by: str) -> ValueError:
    return ValueError(
        f"the loader ended {by} short of what is stored. To resume, it must give all the data again."
    )


def _other_batches(got: str) -> ValueError:
    return ValueError(
        f"without an index, this run resumes only with the batch size that it began with, and got {got}. "
        "Use the same loader, or start again with a key of the batch as index."
    )


def _unconfirmed(why: str, recut: bool = False) -> ValueError:
    padding = " Another batch size may also pad the samples otherwise." if recut else ""
    return ValueError(
        f"without an index, a run resumes only if the loader is seen to give the stored samples again, but "
        f"{why}.{padding} Nothing was stored. {_WAYS_OUT}"
    )
