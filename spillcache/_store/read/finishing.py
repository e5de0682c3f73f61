"""Whether a cache is finished, and if not, what it lacks."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from spillcache._base import checks
from spillcache._base.index import Index
from spillcache._base.order import Order
from spillcache._base.selections import Selection, as_array
from spillcache._store.format.ledger import Finish, Ledger
from spillcache._store.format.record import Commit
from spillcache._store.read.catalog import expected_samples

_MAX_SHOWN = 8  # in a message


def state_of(commits: Sequence[Commit], num_samples: int) -> Finish:
    unranked = sum(commit.num_samples for commit in commits if commit.rank is None)
    return Finish(num_samples, expected_samples(commits), unranked)


def shortfall(
    commits: Sequence[Commit],
    ledger: Ledger,
    order: Callable[[], Order],
    listed: Callable[[], Iterator[Index]],
) -> str | None:
    """`listed` gives the newest list, in pages."""
    expected, indexed = expected_samples(commits), any(commit.indexed for commit in commits)
    if ledger.finish and ledger.finish[:2] == (len(order()), expected):
        return None
    lacking = None
    if ledger.lists or (indexed and expected is not None):
        index = order().index or Index(range(0))
        limit = ledger.lists[-1].table_size if ledger.lists else expected or 0
        if ledger.lists:
            lacking = _unlisted(index, listed, limit)
        elif any(commit.named for commit in commits):  # a count of names says nothing of which they are
            lacking, limit = _too_few(len(index), limit), 1 << 62
        else:
            lacking = _gaps(index.positions, limit)
        # Samples beyond the list or the count came from a stream, which has to end like any other.
        if not lacking and (not len(index) or index.positions[-1] < limit or commits[0].unsorted):
            return None
    elif expected is not None:
        count = len(order())
        lacking = _too_few(count, expected)
        if count > expected and all(commit.version > 1 for commit in commits):
            lacking = f"it has {count:,} samples, and num_samples is {expected:,}, so some were stored twice"
    reasons = [*_open_writers(commits, ledger, counted=bool(lacking and indexed)), lacking]
    return "; ".join(filter(None, reasons)) or None


def _open_writers(commits: Sequence[Commit], ledger: Ledger, *, counted: bool) -> Iterator[str]:
    """`counted`: missing samples say more than the writers without a rank can."""
    ranked = [commit for commit in commits if commit.rank is not None]
    unranked = state_of(commits, 0).unranked_samples
    if not counted and (not ranked or unranked != (ledger.finish.unranked_samples if ledger.finish else 0)):
        yield "its writers had rank='any', and spillcache.finish(path) has not said that they are all done"
    if not ranked:
        return
    latest = max(ranked, key=lambda c: (not c.is_blank, c.grown, c.activity.updated, c.generation))
    last = {
        commit.rank: commit
        for commit in ranked
        if commit.rank is not None and commit.rank < latest.world_size
    }
    if absent := sorted(set(range(latest.world_size)) - set(last)):
        yield f"nothing came from {_ranks(absent)}"
    states = {
        "did not close": [rank for rank, c in last.items() if not (c.closed or c.paused or any(c.forgotten))],
        "lost samples to damage": [rank for rank, c in last.items() if not c.closed and any(c.forgotten)],
        "stopped early, at max_batches": [rank for rank, c in last.items() if not c.closed and c.paused],
        "did not run again when the cache grew": [
            r for r, c in last.items() if c.closed and c.round < latest.grown
        ],
    }
    for what, ranks in states.items():
        if ranks:
            yield f"{_ranks(ranks) if latest.world_size > 1 else 'its writer'} {what}"


def _too_few(count: int, expected: int) -> str | None:
    return f"only {count:,} of {expected:,} samples are stored" if count < expected else None


def _unlisted(index: Index, listed: Callable[[], Iterator[Index]], table_size: int) -> str | None:
    if _has_all(index.positions, table_size):
        return None
    stored, total, count = Index(index.positions), 0, 0
    shown: list[object] = []
    for page in listed():
        missing = np.flatnonzero(stored.find(Index(page.positions)) < 0)
        shown += page.take(missing[: _MAX_SHOWN - len(shown)]).values().tolist()
        total, count = total + len(page), count + len(missing)
    examples = checks.listed(shown) + " and more" * (count > len(shown))
    return f"{count:,} of the {total:,} listed samples are missing: {examples}" if count else None


def _has_all(ascending: Selection, count: int) -> bool:
    return not count or (len(ascending) >= count and ascending[count - 1] == count - 1)


def _gaps(index: Selection, count: int) -> str | None:
    if _has_all(index, count):
        return None
    edges = np.concatenate([[-1], (index := as_array(index))[index < count], [count]])
    gaps = np.flatnonzero(np.diff(edges) > 1)
    spans = _spans((edges[gap] + 1, edges[gap + 1] - 1) for gap in gaps)
    return f"{count + 2 - len(edges):,} of {count:,} samples are missing: {spans}"


def _ranks(ranks: list[int]) -> str:
    runs = (list(run) for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    return f"rank{'s' * (len(ranks) > 1)} {_spans((run[0][1], run[-1][1]) for run in runs)}"


def _spans(spans: Iterable[tuple[int, int]]) -> str:
    shown = [f"{a}" if a == b else f"{a} to {b}" for a, b in itertools.islice(spans, _MAX_SHOWN + 1)]
    return ", ".join(shown[:_MAX_SHOWN]) + " and more" * (len(shown) > _MAX_SHOWN)
