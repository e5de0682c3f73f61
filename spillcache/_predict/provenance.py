"""The options and the weights of a run, which must be those of every other run that writes its cache."""

from collections.abc import Mapping
from typing import Any

from spillcache._base.errors import StaleCacheError
from spillcache._predict.job import Job
from spillcache._predict.store import START_AGAIN, Run, Stored

_STATISTICS = "_statistics"


class Provenance:
    def __init__(self, job: Job, indexed_by: object, stored: Stored | None) -> None:
        self._job, self._stored = job, stored
        self._facts: dict[str, Any] = {"options": job.options(indexed_by)}
        self._recorded: Mapping[str, Any] = {}
        if stored:
            self._require(stored.provenance, f"{stored.root} was made with")
            self.settle()

    def settle(self) -> None:
        """Compare the weights with the stored ones, as soon as the model's modules are known."""
        if "weights" in self._facts or not self._job.modules.known:
            return
        weights, statistics = self._job.modules.digests()
        self._facts["weights"] = weights
        if stored := self._stored:
            self._require(stored.provenance, f"{stored.root} was made with")
            # Ranks may have had statistics of their own, and may all be resumed from one rank's checkpoint.
            known = {(commit.provenance or {}).get(_STATISTICS) for commit in stored.commits} - {None}
            alone = all(commit.world_size == 1 for commit in stored.commits)
            if statistics and known and statistics not in known and (alone or stored.own_batches):
                raise stored.stale("was made with other weights: the model's running statistics have changed")
        self._facts[_STATISTICS] = statistics

    def expect(self, recorded: Mapping[str, Any]) -> None:
        """For a task, which takes what the cache has recorded from the one that checked it."""
        self._recorded = recorded

    def record(self, run: Run) -> None:
        """Before the run's first batch is stored."""
        self.settle()
        self._require(self._recorded, "this cache was made with")
        if run.shared:
            shared = {key: value for key, value in self._facts.items() if key != _STATISTICS}
            self._require(run.agree("model", shared), "another writer of this cache has")
        run.record(self._facts)

    def _require(self, other: Mapping[str, Any], whose: str) -> None:
        for key in self._facts.keys() & other.keys() - {_STATISTICS}:
            if None not in (other[key], self._facts[key]) and other[key] != self._facts[key]:
                raise StaleCacheError(
                    f"{whose} other {key}: {other[key]!r}, not {self._facts[key]!r}. Nothing was stored. "
                    f"{START_AGAIN}"
                )
            self._facts[key] = other[key]  # weights that one run could not see are left to the check
