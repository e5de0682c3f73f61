"""Which sample each row of a loader's batch is: for `predict`, and for loops that a framework runs.

A copy of the loader notes the keys that its sampler draws, and what its collate function does with them.
Whatever stands between that and the loop sees only the batches.
"""

import collections
import contextlib
import copy
import operator
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from spillcache._base.errors import SchemaError, index_refusal, is_about_index
from spillcache._predict.loading import collates, contents, loaders

_MAX_AHEAD = 1024  # batches that a loader's own `__iter__` may hold back


class Drawn(NamedTuple):
    """For each row of a batch, its sample's position in the data set, and whether it is more than padding."""

    positions: np.ndarray
    real: np.ndarray


class _Loaded(NamedTuple):
    keys: list[Any]
    before: int  # the samples that this pass drew earlier
    finding: collates.Finding
    checksums: set[int]


def traced(
    loader: loaders.Batched, batches: loaders.Batches | None = None, *, trust_collate: bool = False
) -> loaders.Batched:
    """A copy of a loader that `names_its_batches`, with a `Trace`. It may be given other batches to load."""
    twin = loaders.restarted(loader, batches)
    base = loaders.base_of(twin)
    vars(base)["_get_iterator"] = Trace(twin, trust_collate).iterator
    return twin


def trace_of(loader: object) -> "Trace | None":
    owner = getattr(getattr(loader, "_get_iterator", None), "__self__", None)
    return owner if isinstance(owner, Trace) else None


@contextlib.contextmanager
def explained(ways_out: str) -> Iterator[None]:
    """Add the caller's own advice to an error about an index that the user never gave."""
    try:
        yield
    except SchemaError as error:
        if is_about_index(error):
            raise index_refusal(f"{error} {ways_out}") from None
        raise


class Trace:
    """The batches that a loader has loaded, and that its loop has yet to ask about."""

    def __init__(self, loader: loaders.Batched, trust_collate: bool) -> None:
        self._base = weakref.ref(loaders.base_of(loader))  # a cycle would keep its workers alive
        self._trust_collate = trust_collate
        self.agreed = False  # the ranks have compared the loader's data
        self._in_turn = loaders.keeps_its_turn(loader)
        self._name = type(loader).__name__
        self._num_real = share.num_real if (share := loaders.share_of(loader)) else None
        self._loaded: collections.deque[_Loaded] = collections.deque(
            maxlen=None if self._in_turn else _MAX_AHEAD
        )

    def iterator(self) -> Iterator[object]:
        """Stands in for the loader's `_get_iterator`, which every `__iter__` comes down to."""
        base = self._base()
        assert base is not None
        inner, tap = copy.copy(base), _Tap(loaders.batch_sampler_of(base), self._loaded)
        batched = base.batch_sampler is not None
        watched = batched and not (self._trust_collate or base.collate_fn is default_collate)
        vars(inner).update({"batch_sampler" if batched else "sampler": tap, "in_order": True})
        if watched:
            inner.collate_fn = collates.Watched(base.collate_fn)
        return _Noting(type(inner)._get_iterator(inner), tap, watched, self._in_turn)

    def knows(self, batch: object) -> bool:
        return self._place(batch) is not None

    def next(self, batch: object) -> Drawn:
        """For the batch that the loop has just been given. Raises `SchemaError` if that cannot be told."""
        if (place := self._place(batch)) is None:
            raise index_refusal(
                f"the __iter__ of {self._name} gives other batches than its sampler's, so it is not known "
                "which sample each row is."
            )
        keys, before, finding, _ = self._loaded[place]
        del self._loaded[place]
        if isinstance(finding, str):
            raise index_refusal(
                f"in the batch of the positions {keys!r:.100}, the collate function {finding}, so it is not "
                "known which sample each row is."
            )
        try:
            index = np.fromiter(map(operator.index, keys), np.int64)
        except TypeError:
            raise index_refusal(f"expected a sampler of integers, got the keys {keys!r:.100}.") from None
        real = np.arange(len(keys)) < (len(keys) if self._num_real is None else self._num_real - before)
        return Drawn(index, real) if finding is None else Drawn(index[finding], real[finding])

    def _place(self, batch: object) -> int | None:
        if self._in_turn:
            return 0 if self._loaded else None
        given = _checksums(batch)
        return next((at for at, each in enumerate(self._loaded) if set() < each.checksums <= given), None)


class _Tap:
    """A batch sampler that notes what it yields, since the loader runs ahead of the model."""

    def __init__(self, batch_sampler: Any, loaded: collections.deque[_Loaded]) -> None:
        self._tapped = batch_sampler
        self.loaded = loaded
        self.drawn: collections.deque[tuple[list[Any], int]] = collections.deque()

    def __iter__(self) -> Iterator[object]:
        self.drawn.clear()
        self.loaded.clear()
        count = 0
        for batch in self._tapped:
            keys = batch.tolist() if hasattr(batch, "tolist") else list(batch)
            self.drawn.append((keys, count))
            count += len(keys)
            yield batch

    def __len__(self) -> int:
        return len(self._tapped)


class _Noting:
    """A loader's iterator, which notes each batch's samples as it gives the batch."""

    def __init__(self, iterator: Iterator[Any], tap: _Tap, watched: bool, in_turn: bool) -> None:
        self._iterator, self._tap, self._watched, self._in_turn = iterator, tap, watched, in_turn

    def __iter__(self) -> Iterator[object]:
        return self

    def __next__(self) -> object:
        try:
            item = next(self._iterator)
        except Exception:
            with contextlib.suppress(IndexError):  # the loop may skip a batch that fails to load
                self._tap.drawn.popleft()
            raise
        finding, batch = item if self._watched else (None, item)
        checksums = set() if self._in_turn else _checksums(batch)
        self._tap.loaded.append(_Loaded(*self._tap.drawn.popleft(), finding, checksums))
        return batch

    def __len__(self) -> int:
        return len(self._tap)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("_iterator"), name)


def _checksums(batch: object) -> set[int]:
    return set(contents.checksums(batch).values())
