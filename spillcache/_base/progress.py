"""A progress bar for long work, on a terminal only."""

import contextlib
import sys
from collections.abc import Callable, Iterator

Report = Callable[[float, float], object]  # given the bytes just done, and the total


@contextlib.contextmanager
def bar(label: str, enabled: bool = True) -> Iterator[Report]:
    if not (enabled and sys.stderr and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, unit="B", unit_scale=True, leave=False) as shown:

        def report(done: float, total: float) -> None:
            shown.total = total
            shown.update(min(done, total - shown.n))

        yield report
