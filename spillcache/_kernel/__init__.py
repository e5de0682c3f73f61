"""The optional compiled kernel: it encodes or reads many chunks in one call, without the GIL.

It makes ordinary Blosc frames, so either side reads what the other wrote. It never reports a chunk as bad:
it stops there, and leaves it to `_format/codec.py`, which reads it with numcodecs or says what is wrong.

`module.c` checks the arguments, `chunks.h` has the two jobs, and each other header is one format.
"""

import os

SWITCH = "SPILLCACHE_NO_KERNEL"


def _why_absent() -> str | None:
    if os.environ.get(SWITCH, "0") not in ("", "0"):
        return f"{SWITCH} is set"
    try:
        import spillcache._kernel._native  # noqa: F401
    except ModuleNotFoundError:
        return "it was not built"
    except ImportError as error:
        return str(error)
    return None


_absence = _why_absent()
IN_USE = _absence is None
STATUS = "compiled kernel" if IN_USE else f"numcodecs; no kernel, as {_absence}"

if IN_USE:
    from spillcache._kernel._native import copy as copy
    from spillcache._kernel._native import encode as encode
    from spillcache._kernel._native import read as read
