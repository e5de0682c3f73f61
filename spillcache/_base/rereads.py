"""Noticing that one call keeps reading the same stored data, whatever the reason."""

import contextvars
import threading
from collections.abc import Hashable

from spillcache._base.errors import BudgetWarning, warner

MAX_QUIET_PASSES = 4
_ADVICE = "Raise budget_gb, or first store the data in the order that you read it, with merge or view.save."


class ReadMeter:
    """The bytes that one call has read, against the size of the columns that it read them from."""

    current: contextvars.ContextVar["ReadMeter | None"] = contextvars.ContextVar("meter", default=None)

    def __init__(self) -> None:
        self._lock, self._warn = threading.Lock(), warner()
        self._columns: set[Hashable] = set()
        self._read_nbytes = self._size_nbytes = 0
        self._warned = False

    def add(self, column: Hashable, column_nbytes: int, nbytes: int, budget_nbytes: int) -> None:
        with self._lock:
            self._size_nbytes += 0 if column in self._columns else column_nbytes
            self._columns.add(column)
            self._read_nbytes += nbytes
        if self._read_nbytes > max(MAX_QUIET_PASSES * self._size_nbytes, budget_nbytes):
            self._warn_once(f"this call keeps coming back to its rows, and takes over {MAX_QUIET_PASSES}")

    def expect(self, passes: float) -> None:
        """Warn at once, where a plan says how often the data will be read."""
        if passes > MAX_QUIET_PASSES:
            self._warn_once(f"these rows were written in another order, so this takes about {passes:.0f}")

    def _warn_once(self, start: str) -> None:
        with self._lock:
            warned, self._warned = self._warned, True
        if not warned:
            self._warn(f"{start} passes over the data. {_ADVICE}", BudgetWarning)
