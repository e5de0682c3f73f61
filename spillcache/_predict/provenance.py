"""The options and the weights of a run, which must be those of every other run that writes its cache."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from spillcache._base.errors import StaleCacheError
from spillcache._predict.model.job import Job
from spillcache._predict.store import START_AGAIN, Facts, Run, Stored

LISTED = "names"  # how the options record an index that is a list
_STATISTICS, _DRAWS = "_statistics", "_draws"  # notes, which the parts of a cache need not agree on


class Recorded(NamedTuple):
    """What a cache says of the runs that wrote it."""

    root: str
    facts: Facts
    statistics: set[str]  # a model must have one of these, if there are any

    @classmethod
    def of(cls, stored: Stored) -> Self:
        # Ranks may have had statistics of their own, and may all be resumed from one rank's checkpoint.
        binding = stored.own_batches or all(commit.world_size == 1 for commit in stored.commits)
        found = ((commit.provenance or {}).get(_STATISTICS) for commit in stored.commits if binding)
        return cls(stored.root, stored.provenance, set(filter(None, found)))


class Provenance:
    def __init__(self, job: Job, indexed_by: object, recorded: Recorded | None) -> None:
        self._job, self.recorded = job, recorded
        both = indexed_by, (recorded.facts.get("options") or {}).get("index") if recorded else None
        if LISTED in both and "auto" not in both and None not in both:
            indexed_by = both[1]  # a name is the same, whether it comes in a list or in the batch
        self._facts: Facts = {"options": job.options(indexed_by)}
        if recorded:
            self._require(recorded.facts, f"{recorded.root} was made with")
            self.settle()

    def settle(self) -> None:
        """Compare the weights with the recorded ones, as soon as the model's modules are known."""
        if "weights" in self._facts or not self._job.modules.known:
            return
        self._facts["weights"], statistics = self._job.modules.digests()
        if recorded := self.recorded:
            self._require(recorded.facts, f"{recorded.root} was made with")
            if statistics and recorded.statistics and statistics not in recorded.statistics:
                raise StaleCacheError(
                    f"{recorded.root} was made with other weights: the model's running statistics have "
                    f"changed. Nothing was stored. {START_AGAIN}"
                )
        self._facts[_STATISTICS] = statistics

    def record(self, run: Run) -> None:
        """Before the run's first batch is stored."""
        self.settle()
        if run.shared:
            shared = {key: value for key, value in self._facts.items() if key != _STATISTICS}
            self._require(run.agree("model", shared), "another writer of this cache has")
        run.record(self._facts | {_DRAWS: self._job.draws})

    @property
    def newly_random(self) -> bool:
        """Whether the model or step takes random numbers now, and took none for the stored rows."""
        return bool(self._job.draws and self.recorded and self.recorded.facts.get(_DRAWS) is False)

    def _require(self, other: Mapping[str, object], whose: str) -> None:
        for key in self._facts.keys() & other.keys() - {_STATISTICS}:
            if None not in (other[key], self._facts[key]) and other[key] != self._facts[key]:
                raise StaleCacheError(
                    f"{whose} other {key}: {other[key]!r}, not {self._facts[key]!r}. Nothing was stored. "
                    f"To go on, give the same {key}. {START_AGAIN}"
                )
            self._facts[key] = other[key]  # weights that one run could not see are left to the check
