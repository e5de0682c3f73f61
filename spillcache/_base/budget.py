"""What a view's reads may use."""

from typing import NamedTuple

from spillcache._base import machine
from spillcache._base.errors import BudgetWarning, warn

VIEW_GB = 0.25  # unless the caller says otherwise
VIEW_NBYTES = round(VIEW_GB * 1e9)
INDEX_NBYTES = 8_000_000  # for a writer's look at the stored order
SPARE_NBYTES = 1 << 24  # of what any operation may take beside its budget


class Budget(NamedTuple):
    nbytes: int
    threads: int

    def announce(self, nbytes: float, what: str, way: str) -> None:
        """Before `what` takes `nbytes`: refuse if they are not there, and warn if they exceed the budget."""
        machine.require_memory(nbytes, what)
        if nbytes > self.nbytes:
            sizes = f"{nbytes / 1e6:,.1f} MB, and the view's budget is {self.nbytes / 1e6:,.1f} MB"
            warn(f"{what} takes {sizes}. {way}", BudgetWarning)
