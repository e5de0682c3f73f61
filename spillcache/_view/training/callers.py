"""Frameworks tell a data set little of the loop that reads it, so the loader looks among its callers."""

import sys
import traceback
from collections.abc import Iterator
from typing import Any


def variables(module: str, function: str) -> Iterator[dict[str, Any]]:
    """Those of each call of that function that is under way. `module` is the end of its module's name."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == function and frame.f_globals.get("__name__", "").endswith(module):
            yield frame.f_locals
