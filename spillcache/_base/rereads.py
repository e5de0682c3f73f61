"""Noticing that one call keeps reading the same stored data, whatever the reason."""

import contextvars
import threading
from collections.abc import Hashable

from spillcache._base.errors import BudgetWarning, warner

MAX_QUIET_PASSES = 4
ADVICE = "Raise budget_gb, or first store the data in the order that you read it, with merge or view.save."


class Meter:
    """The bytes that one call has read, against the size of the columns that it read them from."""

    current: contextvars.ContextVar["Meter | None"] = contextvars.ContextVar("meter", default=None)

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
            if self._warned or self._read_nbytes <= max(MAX_QUIET_PASSES * self._size_nbytes, budget_nbytes):
                return
            self._warned = True
        self._warn(
            f"this call keeps coming back to the same rows, and takes more than {MAX_QUIET_PASSES} passes "
            f"over the data. {ADVICE}",
            BudgetWarning,
        )
