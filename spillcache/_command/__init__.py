"""The `spillcache` command. Any failure is one line on stderr, and an exit status."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Sequence

import spillcache
from spillcache._command import commands
from spillcache._command.arguments import parser

_STATUS_OF: dict[type, int] = {
    spillcache.CorruptCacheError: commands.DAMAGED,
    spillcache.IncompleteCacheError: commands.UNFINISHED,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that unfinished work is cleared away
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows is not UTF-8
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status: int = arguments.run(arguments)
        try:
            print(printed.getvalue(), end="", flush=True)
        except BrokenPipeError:  # the reader, such as `head`, has had enough; the verdict stands
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return status
    except KeyboardInterrupt:
        return commands.INTERRUPTED
    except (spillcache.SpillCacheError, OSError, KeyError, ValueError, ImportError, MemoryError) as error:
        message = error.args[0] if isinstance(error, KeyError) else error  # which would be quoted
        print(f"spillcache: {' '.join(str(message).split())}", file=sys.stderr)
        return _STATUS_OF.get(type(error), commands.MISTAKE)
