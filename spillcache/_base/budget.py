"""What a view's reads may use."""

from typing import NamedTuple

VIEW_GB = 0.25  # unless the caller says otherwise
VIEW_NBYTES = round(VIEW_GB * 1e9)


class Budget(NamedTuple):
    nbytes: int
    threads: int
