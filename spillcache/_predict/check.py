"""The check on resuming: a few stored batches are computed again, and compared."""

import glob
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from spillcache._base.errors import StaleCacheError
from spillcache._cache import likeness
from spillcache._predict.loading import contents, randomness
from spillcache._predict.loading.batches import copied
from spillcache._predict.model.job import Job
from spillcache._predict.provenance import Provenance
from spillcache._predict.store import START_AGAIN, Options, Run, Stored
from spillcache._view.cache_view import CacheView

PROBES = 2  # batches, each of which may run twice. If they need not, as many more may run once.
_REDRAWS = 12  # before a refusal, where two runs may have agreed by chance
_LEAST_ROWS = 16  # stored ones, to show how far apart samples lie

_log = logging.getLogger("spillcache")


class Probe(NamedTuple):
    """A batch of the loader that holds stored samples."""

    batch: object
    positions: np.ndarray  # of each row's sample in the stored view, or -1
    number: int | None = None  # of the stored batch that it repeats exactly, if there is one


class _Picked(Sequence[object]):
    """Some rows of a field, each read when it is asked for. A field that is absent has only missing rows."""

    def __init__(self, field: Any, positions: Sequence[int]) -> None:
        self._field, self._positions = field, positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, at: Any) -> Any:
        return None if self._field is None else self._field[int(self._positions[at])]


class _Fresh(NamedTuple):
    """What the probes gave."""

    view: CacheView
    rows: dict[int, int]  # by the sample's position in the stored view
    batches: dict[int, int]  # by the stored batch's number


class Check:
    def __init__(
        self, job: Job, stored: Stored, provenance: Provenance, options: Options, enabled: bool
    ) -> None:
        self.enabled = enabled
        self._job, self._stored, self._provenance, self._options = job, stored, provenance, options
        self._world_size = options.get("world_size", 1)
        # A rank that starts late finds the others' batches, but resumes nothing.
        same_world = all(commit.world_size == self._world_size for commit in stored.commits)
        self.joins = self._world_size > 1 and same_world and not stored.own_batches
        self._calls = 0

    def compare(
        self, probes: Sequence[Probe], again: Callable[[], Sequence[Probe]], spare: Sequence[object] = ()
    ) -> bool:
        """Refuse outputs that are not the stored ones. Returns whether other samples would have shown.

        Args:
            probes: The first `PROBES` are always compared, and any others if calls are left.
            again: Loads the probes anew, or some of them. It is called only if the outputs differ.
            spare: Any batch of the loader, for a rank that has no probe.
        """
        if not self.enabled:
            _log.info("%s: resuming unchecked, on its fingerprint", self._stored.root)
            return False
        with randomness.kept(), self._job.modules.buffers_kept():
            verdict, others = None, probes[PROBES:]
            if probes:
                verdict = self._verdict(probes[:PROBES], lambda: again()[:PROBES])
            if others and self._calls <= PROBES and (self._world_size == 1 or not self._is_chancy(others)):
                self._verdict(others, lambda: again()[PROBES:])
            batches = [probe.batch for probe in probes] or spare
            while batches and self._world_size > 1 and self._calls < 2 * PROBES:  # it may be a collective
                self._call(batches[0])
        if verdict is None:
            if self._stored.view.num_samples:  # `repair` may have left none
                self._unverified("the loader offers none of its stored samples")
            return False
        outputs = [path for path in verdict.compared if not self._is_kept(path)] or verdict.compared
        if verdict.random.issuperset(outputs):
            self._unverified(
                "its outputs are too random to compare" if outputs else "no output can be compared"
            )
        else:
            _log.info(
                "%s: %d batches were computed again, and gave the stored rows", self._stored.root, self._calls
            )
        return bool(verdict.telling)

    def _verdict(self, probes: Sequence[Probe], again: Callable[[], Sequence[Probe]]) -> likeness.Verdict:
        fresh = self._run(probes)
        samples, batches = list(fresh.rows), list(fresh.batches)
        verdict = self._compare(fresh, None, samples, batches)
        for second in self._repeats(probes, again) if verdict.difference else ():
            samples.sort(key=lambda position: position not in second.rows)
            batches.sort(key=lambda number: number not in second.batches)
            if not (verdict := self._compare(fresh, second, samples, batches)).steady:
                break
        if verdict.difference:
            path, row, how = verdict.difference
            if path not in fresh.view.fields:
                raise self._stored.stale(
                    f"has the field {path!r}, which the model or step does not give now",
                    "If the field came from elsewhere, as through assign and save, go on in a copy without "
                    f"it: view.select([...]).save(dest). {START_AGAIN}",
                )
            if self._provenance.newly_random:
                how += ". The model or step draws random numbers now, and did not then"
            where = (
                f"batch {batches[row]}" if path in self._per_batch(fresh) else self._stored.name(samples[row])
            )
            raise self._differs(f"in field {path!r}, {where}, {how}")
        return verdict

    def _repeats(self, probes: Sequence[Probe], again: Callable[[], Sequence[Probe]]) -> Iterator[_Fresh]:
        """Further runs of probes that differ, to show how far chance moves their rows."""
        if self._provenance.newly_random:
            return
        yield self._run(loaded := again() or probes)
        if self._world_size == 1 and self._is_chancy(probes):  # ranks must keep to their count of calls
            seen = [contents.checksums(probe.batch) for probe in (*probes, *loaded)]
            for _ in range(_REDRAWS):
                loaded = again() or probes
                if self._job.draws or any(contents.checksums(probe.batch) not in seen for probe in loaded):
                    yield self._run(loaded)

    def _is_chancy(self, probes: Sequence[Probe]) -> bool:
        """Whether so few coins may be tossed for these that two runs could well agree."""
        return self._job.draws or sum(len(probe.positions) for probe in probes) < _LEAST_ROWS

    def _compare(
        self, fresh: _Fresh, second: _Fresh | None, samples: list[int], batches: list[int]
    ) -> likeness.Verdict:
        stored, per_batch = self._stored, self._per_batch(fresh)
        paths = [*dict.fromkeys([*stored.per_sample, *per_batch, *fresh.view.fields])]

        def fields(view: CacheView, rows: list[int], numbers: list[int]) -> likeness.Fields:
            def rows_of(path: str) -> Sequence[object]:
                if path not in per_batch:
                    return _Picked(view.fields.get(path), rows)
                return [_value(view, path, number) for number in numbers]

            return {path: rows_of(path) for path in paths}

        def of(run: _Fresh) -> likeness.Fields:
            rows = [run.rows[position] for position in samples if position in run.rows]
            return fields(
                run.view, rows, [run.batches[number] for number in batches if number in run.batches]
            )

        first = min(samples, default=0)
        near = [
            p for p in range(first, min(first + _LEAST_ROWS, stored.view.num_samples)) if p not in fresh.rows
        ]
        old = fields(stored.view, samples + near[: max(_LEAST_ROWS - len(samples), 0)], batches)
        kept = list(filter(self._is_kept, paths))
        again = of(second) if second else {}
        unpadded = Stored(fresh.view).unpadded
        return likeness.compare(old, of(fresh), lambda: again, kept, per_batch, unpadded=unpadded)

    def _per_batch(self, fresh: _Fresh) -> list[str]:
        return [*self._stored.per_batch, *Stored(fresh.view).per_batch]

    def _run(self, probes: Sequence[Probe]) -> _Fresh:
        """The outputs go through a temporary cache, to be cut, cast and chosen as the stored ones were."""
        rows: dict[int, int] = {}
        batches: dict[int, int] = {}
        with Run.trial(self._options) as run:
            cache = run.cache
            for probe in probes:
                first, count = cache.num_samples, len(probe.positions)
                if probe.number is not None and self._stored.has_batches:
                    batches[probe.number] = cache.num_batches
                index = range(first, first + count) if self._stored.indexed else None
                cache.append(self._call(probe.batch), index=index)
                if cache.num_samples != first + count:
                    raise self._differs(
                        f"a batch that gave {count} rows gives {cache.num_samples - first} now, so it "
                        "may have another batch size"
                    )
                rows |= {at: first + row for row, at in enumerate(probe.positions.tolist()) if at >= 0}
        return _Fresh(cache.view(), rows, batches)

    def _call(self, batch: object) -> object:
        outputs = self._job(copied(batch))
        self._calls += 1
        self._provenance.settle()
        return outputs

    def _is_kept(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{name}/") for name in self._job.kept)

    def _differs(self, how: str) -> StaleCacheError:
        _log.info("%s: the check failed: %s", self._stored.root, how)
        return self._stored.stale(
            f"was made from something else: {how}. The model, step, the data or their order have changed",
            f"{START_AGAIN} If the model or step has state of its own, pass check=False and a fingerprint.",
        )

    def _unverified(self, why: str) -> None:
        if self._options.get("fingerprint") is None and not self.joins:
            raise self._stored.stale(
                f"cannot be checked: {why}",
                "If you know that the model's code, step and the data are those that made the stored rows, "
                "say so with a fingerprint=, such as 'v1', and change that whenever they change.",
            )
        _log.info("%s: resuming unchecked, since %s", self._stored.root, why)


def _value(view: CacheView, path: str, number: int) -> object:
    """What one batch brought to a field that has no row for each sample. Ragged rows count by the first."""
    if path not in view.fields:
        return None
    value = view.select([glob.escape(path)]).batches[number]
    while isinstance(value, Mapping | tuple | list):
        members = value.values() if isinstance(value, Mapping) else value
        value = next((member for member in members if member is not None), None)
    return value
