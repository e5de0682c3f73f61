"""`map` and `map_rows`: calling a function of the caller's, and making sources of what it gives."""

import contextlib
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from spillcache._base import checks, dtypes
from spillcache._lazy.array.output import Output
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.constants import plain
from spillcache._lazy.nodes.mapping import mapped
from spillcache._lazy.numpy.calls import Function
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.objects import FromObjects

if TYPE_CHECKING:
    import torch

Results = Source | tuple[Source, ...] | dict[Hashable, Source]  # in the form that the function gives its own


def map_blocks(
    function: Function, sources: Sequence[Source], output: Output, block_rows: int | None
) -> Results:
    block_rows = None if block_rows is None else checks.integer("block_rows", block_rows, least=1)
    return _OnBlocks(function, output).over(sources, block_rows)


def map_rows(function: Function, sources: Sequence[Source], output: Output, ragged: bool) -> Results:
    return (_OnRaggedRows if ragged else _OnRows)(function, output).over(sources)


class _OnBlocks:
    """The function, as the reading threads call it. Its first call settles what it gives."""

    def __init__(self, function: Function, output: Output) -> None:
        self._function, self._output = function, output
        self._autocast = _autocast_state(output)
        self._form: tuple[type | None, list[Hashable]] | None = None

    def __call__(self, *blocks: np.ndarray) -> list[np.ndarray]:
        with self._as_when_mapped():
            return list(map(plain, self._results(blocks)))

    def over(self, sources: Sequence[Source], block_rows: int | None = None) -> Results:
        alignment.require_paired(sources)
        found = self._sources(mapped(self, list(map(self._output.source, sources)), block_rows))
        kind, names = self._form or (None, [])
        return dict(zip(names, found, strict=True)) if kind is dict else tuple(found) if kind else found[0]

    def _sources(self, results: list[Source]) -> list[Source]:
        return results

    def _results(self, values: Iterable[object]) -> list[object]:
        result = self._function(*map(self._output, values))
        kind = dict if isinstance(result, Mapping) else tuple if self._is_several(result) else None
        named = dict(result if kind is dict else enumerate(result if kind else [result]))
        self._form = self._form or (kind, list(named))
        if not named or (kind, set(named)) != (self._form[0], set(self._form[1])):
            raise ValueError(
                "map's function must always give one array, or a tuple or dict of the same arrays, "
                f"and it gave {type(result).__name__} with keys {checks.listed(named)}"
            )
        return [named[name] for name in self._form[1]]

    def _is_several(self, result: object) -> bool:
        """Whether `result` is several. A tuple with a value for each row is one result, as a list is."""
        if not isinstance(result, tuple):
            return False
        if self._form:
            return self._form[0] is not None
        return len(result) > 1 or any(np.shape(each)[:1] in ((0,), (1,)) for each in result)

    @contextlib.contextmanager
    def _as_when_mapped(self) -> Iterator[None]:
        """torch's modes belong to a thread, so they would differ with which thread reads a block."""
        with contextlib.ExitStack() as stack:
            if self._output.tensors or self._autocast:
                import torch

                stack.enter_context(torch.no_grad() if self._output.tensors else contextlib.nullcontext())
                now = _autocast_state(self._output)
                for device, dtype in self._autocast.items():
                    if now[device] != dtype:
                        stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield


class _OnRows(_OnBlocks):
    def __call__(self, *blocks: np.ndarray) -> list[np.ndarray]:
        with self._as_when_mapped():
            rows = [list(map(_row, self._results(row))) for row in zip(*blocks, strict=True)]
        columns = list(zip(*rows, strict=True)) or [()]
        return [self._block(number, column) for number, column in enumerate(columns)]

    def _is_several(self, result: object) -> bool:
        return isinstance(result, tuple)

    def _block(self, number: int, rows: Sequence[np.ndarray | None]) -> np.ndarray:
        if len(shapes := {None if row is None else row.shape for row in rows}) > 1 or None in shapes:
            raise ValueError(
                f"map_rows's function gave rows of shapes {checks.listed(shapes, 3)}. "
                "For rows of differing shapes, or None, pass ragged=True."
            )
        return np.array(rows)


class _OnRaggedRows(_OnRows):
    """The first row that has any values settles the dtype and the number of axes, or else the first row."""

    def __init__(self, function: Function, output: Output) -> None:
        super().__init__(function, output)
        self._kinds: dict[int, tuple[np.dtype, int]] = {}
        self._empty_kinds: dict[int, tuple[np.dtype, int]] = {}

    def _sources(self, results: list[Source]) -> list[Source]:
        found: list[Source] = []
        for number, objects in enumerate(results):
            for position in range(1, objects.shape[0]):
                if number in self._kinds:
                    break
                tiling.load(objects, (range(position, position + 1),))
            kind = self._empty_kinds.get(number, (np.dtype(np.float64), 1))
            found.append(FromObjects(objects, *self._kinds.setdefault(number, kind)))
        return found

    def _block(self, number: int, rows: Sequence[np.ndarray | None]) -> np.ndarray:
        return np.fromiter(
            (row if row is None else self._checked(number, row) for row in rows), object, len(rows)
        )

    def _checked(self, number: int, row: np.ndarray) -> object:
        if row.dtype.name not in dtypes.NUMBERS:
            raise TypeError(
                f"with ragged=True, map_rows's function must give numbers, and it gave {row.dtype}"
            )
        if not row.size:  # an empty list has no dtype of its own
            self._empty_kinds.setdefault(number, (row.dtype, row.ndim))
            dtype, ndim = self._kinds.get(number, (row.dtype, row.ndim))
            return np.empty(row.shape if row.ndim == ndim else (0,) * ndim, dtype)
        dtype, ndim = self._kinds.setdefault(number, (row.dtype, row.ndim))
        if (row.dtype, row.ndim) != (dtype, ndim):
            raise ValueError(
                f"map_rows's function must always give one dtype and number of axes: it gave {dtype} with "
                f"{ndim} for an earlier row, and {row.dtype} with {row.ndim} for a later one"
            )
        return row.copy()[()]  # it may be part of a larger row, which it must not keep


def _row(value: object) -> np.ndarray | None:
    return None if value is None else plain(value)


def _autocast_state(output: Output) -> dict[str, "torch.dtype | None"]:
    """The dtype that each kind of device is casting to, or `None`."""
    if (torch := sys.modules.get("torch")) is None:
        return {}
    devices = {"cpu", "cuda", torch.device(output.device or "cpu").type}
    return {
        device: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        for device in filter(torch.amp.is_autocast_available, devices)
    }
