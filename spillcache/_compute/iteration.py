"""One pass over the rows of several sources, in order or shuffled, a window at a time and read ahead."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spillcache._base import checks, threads
from spillcache._base.selections import (
    Selection,
    as_key,
    compact,
    compose,
    cuts,
    expand_runs,
    fitted,
    rereads,
)
from spillcache._compute import tiling
from spillcache._compute.source import Locality, Source, heaviest

_LEAST_WINDOW_NBYTES = 500_000
_STREAMING_WINDOW_NBYTES = 1 << 23  # for rows in stored order, more would only fall out of the CPU's cache
_MAX_QUIET_PASSES = 4

Blocks = list[np.ndarray]  # the same rows of each source


def batches(
    sources: Sequence[Source], size: int, shuffle: bool, seed: Any, drop_last: bool
) -> Iterator[Blocks]:
    size = checks.integer("size", size, least=1)
    rng = np.random.default_rng(seed) if shuffle else None
    return _batches(windows(sources, size, rng), size, rng, drop_last)


def _batches(
    found: Iterator[Blocks], size: int, rng: np.random.Generator | None, drop_last: bool
) -> Iterator[Blocks]:
    mixer = rng.spawn(1)[0] if rng else None  # `rng` is drawn from as windows are read ahead
    batch: Blocks = []
    for blocks in found:
        count = len(blocks[0])
        places: Selection = mixer.permutation(count) if mixer else range(count)
        while len(places):
            # A shuffled window ends with a chunk, so its last batch is filled up from the next.
            room = size - (len(batch[0]) if batch else 0)
            picked, places = [_picked(block, places[:room]) for block in blocks], places[room:]
            batch = list(map(np.concatenate, zip(batch, picked, strict=True))) if batch else picked
            if len(batch[0]) == size:
                yield batch
                batch = []
        del blocks
    if batch and not drop_last:
        yield batch


def _picked(block: np.ndarray, places: Selection) -> np.ndarray:
    """Those rows, in memory that does not keep the others alive."""
    if not isinstance(places, range):
        return block.take(places, axis=0)
    return block if len(places) == len(block) else block[as_key(places)].copy()


def rows(sources: Sequence[Source]) -> Iterator[list[Any]]:
    for blocks in windows(sources):
        alone = len(blocks[0]) == 1
        for at in range(len(blocks[0])):
            yield [block[at] if alone or block.ndim == 1 else block[at].copy() for block in blocks]
        del blocks


def windows(
    sources: Sequence[Source], unit: int = 1, rng: np.random.Generator | None = None
) -> Iterator[Blocks]:
    """All rows, a multiple of `unit` at a time. With `rng`, a window is randomly chosen chunks instead."""
    if not sources or not sources[0].shape[0]:
        return iter(())
    count, locality = sources[0].shape[0], heaviest(sources).locality
    # The window in use, the next, the last while it is let go of, and the chunks kept from their edges.
    allowance = max(sources[0].budget.nbytes // 4, _LEAST_WINDOW_NBYTES)
    row_nbytes = _nbytes(sources, range(1), exact=False) + tiling.SCATTERED_ROW_NBYTES
    most = max(1, int(allowance / row_nbytes) // unit) * unit
    if rng:
        chosen = _shuffled(locality, count, max(most, int(allowance / row_nbytes)), rng)
    else:
        least = min(most, max(1, int(_STREAMING_WINDOW_NBYTES / row_nbytes) // unit) * unit)
        chosen = cuts(range(count), _ordered_step(locality, least, most))

    def fits(positions: Selection) -> bool:
        return (
            not any(s.uneven for s in sources) or _nbytes(sources, positions, exact=True) <= 1.2 * allowance
        )

    reads = (functools.partial(_read, sources, part) for rows in chosen for part in fitted(rows, fits, unit))
    return threads.read_ahead(reads) if unit * row_nbytes <= 2 * allowance else (read() for read in reads)


def _read(sources: Sequence[Source], positions: Selection) -> Blocks:
    return [tiling.load_rows(source, positions) for source in sources]


def _nbytes(sources: Sequence[Source], positions: Selection, *, exact: bool) -> float:
    total = 0.0
    for source in sources:
        if source.dtype == object:
            total += sum(source.nbytes((page,), exact) for page in cuts(positions)) / 2
        else:
            total += len(positions) * np.prod(source.shape[1:], dtype=float) * source.dtype.itemsize
    return total


def _ordered_step(locality: Locality, step: int, most: int) -> int:
    """The least window in which the pass reads each chunk about once, or else the largest."""
    if locality.order is None:
        return step
    while (passes := rereads(locality.order.rows, step, locality.chunk_rows, locality.stored_rows)) > 1.3:
        if step == most:
            break
        step = min(2 * step, most)
    if passes > _MAX_QUIET_PASSES:
        warnings.warn(
            f"these rows were written in another order, so reading them in order takes about "
            f"{passes:.0f} passes over the data. Order them once with spillcache.merge(path, new_path), "
            "or raise budget_gb.",
            stacklevel=4,
        )
    return step


def _shuffled(locality: Locality, count: int, step: int, rng: np.random.Generator) -> Iterator[Selection]:
    """Chunks in random order, in windows of at most `step` positions."""
    stored = locality.order.arrange(range(count)) if locality.order else range(count)
    group = max(1, min(locality.chunk_rows, step // 2))  # a window always mixes several places
    for numbers in cuts(rng.permutation(-(-count // group)), step // group):
        starts = np.sort(numbers) * group
        yield compact(compose(stored, expand_runs(starts, np.minimum(group, count - starts))))
