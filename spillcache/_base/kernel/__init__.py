"""The optional compiled kernel: it encodes or reads many chunks in one call, without the GIL.

It makes ordinary Blosc frames, so either side reads what the other wrote. It never reports a chunk as bad:
it stops there, and leaves it to `format/codec.py`, which reads it with numcodecs or says what is wrong.

`module.c` checks the arguments, and each header is one job, one format or one CPU.
"""

import os

__all__ = [
    "IN_USE",
    "STATUS",
    "WIDENS",
    "challenge_leaders",
    "copy",
    "count_bins",
    "encode",
    "find_peaks",
    "read",
    "sum_runs",
]

SWITCH = "SPILLCACHE_NO_KERNEL"
WIDENS = {"bfloat16": 1, "float16": 2}  # what it can give as float32, and the number that asks for that

_absence = None
if os.environ.get(SWITCH, "0") not in ("", "0"):
    _absence = f"{SWITCH} is set"
else:
    try:
        from spillcache._base.kernel._native import (
            challenge_leaders,
            copy,
            count_bins,
            encode,
            find_peaks,
            read,
            sum_runs,
        )
    except ModuleNotFoundError:
        _absence = "it was not built"
    except ImportError as error:  # the CPU is too old, or the build is
        _absence = str(error)

IN_USE = _absence is None
STATUS = "compiled kernel" if IN_USE else f"numcodecs; no kernel, as {_absence}"
