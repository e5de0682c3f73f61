"""The feed whose index is a key of each batch. Stored samples are loaded again, but not computed."""

import itertools
from collections.abc import Iterator

import numpy as np

from spillcache._base.index import Index, as_index
from spillcache._predict.check import PROBES, Check, Probe
from spillcache._predict.feeds.feed import IRREGULAR, Feed, Item
from spillcache._predict.loading import loaders, randomness
from spillcache._predict.loading.batches import copied, cut, pick, size_of
from spillcache._predict.loading.plans import Plan
from spillcache._predict.store import Run, Stored

_MAX_AHEAD = 8  # batches that are held in RAM while stored samples are looked for


class KeyFeed(Feed):
    def __init__(self, loader: loaders.Loader, key: object) -> None:
        self.indexed_by = key
        self.num_batches = loaders.length_of(loader)
        self._num_real: int | None = None  # batches. Any after them are padding.
        share = loaders.share_of(loader)
        if share and share.num_real is not None and loaders.names_its_batches(loader):
            loaders.begin_epoch(loader)
            real, padding = Plan.of(loaders.batch_sampler_of(loader)).without_padding(share.num_real)
            loader = loaders.restarted(loader, [*real, *padding] if padding else real, in_order=True)
            self._num_real = len(real)
        self._loader = loader
        self._batches: loaders.Loader = loader
        self._stored: Stored | None = None
        self._owed: Index | None = None  # samples that the check read, and that must come again

    def resume(self, stored: Stored, check: Check) -> None:
        self._stored = stored
        if loaders.starts_midway(self._loader):  # a saved state may be ahead of the last commit
            self._batches = self._loader = loaders.restarted(self._loader)
        batches, ahead = iter(self._loader), []
        probes: list[Probe] = []
        for batch in itertools.islice(batches, _MAX_AHEAD if check.enabled else 0):
            ahead.append(copied(batch))  # a loader may reuse its buffers
            probes += self._probes(stored, ahead[-1:])
            if len(probes) == PROBES:
                break
        self._batches = itertools.chain(ahead, batches)
        restarts = not isinstance(self._loader, Iterator)

        def restart() -> None:
            self._batches, self._owed = self._loader, self._index(ahead[0])

        def again() -> list[Probe]:
            """The samples may be augmented at random, and in other batches each time."""
            if not restarts:
                return []
            restart()
            wanted = np.concatenate([probe.positions[probe.positions >= 0] for probe in probes])
            found = (
                probe
                for probe in self._probes(stored, self._loader)
                if np.isin(probe.positions, wanted).any()
            )
            return list(itertools.islice(found, len(probes)))

        with randomness.kept(self._loader):
            if len(ahead) == _MAX_AHEAD and restarts and not (probes or check.joins):
                restart()
                probes += itertools.islice(self._probes(stored, batches), PROBES)
            check.compare(probes, again, ahead)

    def items(self, run: Run) -> Iterator[Item]:
        irregular = bool(self._stored and self._stored.provenance.get(IRREGULAR))
        batches, self._batches = self._batches, ()
        for number, batch in enumerate(batches):
            index = self._index(batch)
            if not irregular and (irregular := size_of(batch) != len(index)):
                run.record({IRREGULAR: True})
            if self._owed is not None and (self._owed.find(index) >= 0).any():
                self._owed = None
            wanted = np.flatnonzero(self._stored.find(index) < 0) if self._stored else np.arange(len(index))
            is_padding = self._num_real is not None and number >= self._num_real
            if 0 < len(wanted) < len(index) and not irregular:
                yield Item(cut(batch, wanted), index.take(wanted), is_padding)
            elif len(wanted) or not len(index):  # if it cannot be cut, reading drops the repeats
                yield Item(batch, index, is_padding)
        if self._owed is not None and len(self._owed):
            raise ValueError(
                "the loader did not start again after the check had read from it, so samples may be missing. "
                "Pass iter(loader), or check=False with a fingerprint."
            )

    def _index(self, batch: object) -> Index:
        return as_index(pick(batch, self.indexed_by, "index"), f"index={self.indexed_by!r}")

    def _probes(self, stored: Stored, batches: loaders.Loader) -> Iterator[Probe]:
        for batch in batches:
            positions = stored.find(self._index(batch))
            if (positions >= 0).any():
                numbers, rows = stored.batches_of(positions[positions >= 0])
                number = int(numbers[0])
                whole = number >= 0 and len(rows) == len(positions) == stored.batch_sizes[number]
                exact = whole and (numbers == number).all() and (np.diff(rows) == 1).all()
                yield Probe(copied(batch), positions, number if exact else None)
