"""A batch's index, as the columns of its part, and as the runs that the record keeps of it."""

from dataclasses import dataclass

import numpy as np

from spillcache._base import text
from spillcache._base.index import STRINGS, Index
from spillcache._base.selections import Selection, compact, cuts
from spillcache._store.format.record import Role
from spillcache._store.format.record_file import MAX_RUNS
from spillcache._store.write.encoding import Columns

Runs = tuple[range, ...] | None  # `None` once there are too many


@dataclass(frozen=True)
class Placed:
    """As an `index=`: the positions of names that the cache has listed, for a writer that has no list."""

    positions: np.ndarray


def name_roles(names: Index) -> tuple[Role, ...]:
    return (Role.DIGESTS, Role.NAMES, Role.NAME_ENDS) if names.kind == STRINGS else (Role.DIGESTS,)


def append_names(own: Columns, names: Index) -> np.ndarray:
    """Store names as the part's own, and return the values that stand for them in its index."""
    first = own[Role.DIGESTS].rows
    for rows in cuts(range(len(names))):
        own[Role.DIGESTS].append(names.digests(rows))
        if names.kind == STRINGS:
            encoded = list(map(text.encode, names.take(rows).values()))
            own[Role.NAME_ENDS].append(own[Role.NAMES].rows + np.cumsum(list(map(len, encoded))))
            own[Role.NAMES].append(np.frombuffer(b"".join(encoded), np.uint8))
    return -1 - np.arange(first, first + len(names))


def extended(runs: Runs, values: Selection) -> Runs:
    """The runs of a column that has got these values."""
    while runs is not None and len(values):
        head = _first_run(values)
        if runs:
            last = runs[-1]
            step = last.step if len(last) > 1 else head[0] - last[0]
            if step and head[0] == last[-1] + step:
                head = head if head.step == step else head[:1]
                runs, values = (*runs[:-1], range(last[0], head[-1] + step, step)), values[len(head) :]
                continue
        runs, values = (*runs, head) if len(runs) < MAX_RUNS else None, values[len(head) :]
    return runs


def _first_run(values: Selection) -> range:
    if isinstance(values := compact(values), range):
        return values
    steps = np.diff(values)
    run = compact(values[: 1 + int((steps != steps[0]).argmax()) * bool(steps[0])])
    assert isinstance(run, range)
    return run
