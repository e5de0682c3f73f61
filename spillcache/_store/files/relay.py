"""Method calls that are made in a new interpreter, for a process that cannot make them itself.

obstore's threads do not survive a fork, so its requests would hang in a DataLoader's forked worker.
"""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
from typing import Any

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from spillcache._store.files.relay import serve; serve()"
_idle: dict[int, list["subprocess.Popen[bytes]"]] = {}  # by the process that started them


def call(target: object, method: str, *args: Any) -> Any:
    """`target.method(*args)`. The interpreter is kept for the next call, and ends with this process."""
    idle = _idle.setdefault(os.getpid(), [])
    try:
        process = idle.pop()
    except IndexError:
        command = [sys.executable, "-c", _SERVE, *sys.path]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdin is not None
    assert process.stdout is not None
    try:
        pickle.dump((pickle.dumps(target), method, args), process.stdin)
        process.stdin.flush()
        result, error = pickle.load(process.stdout)
    except BaseException:
        with process:  # its next answer would be to this call
            process.kill()
        raise
    idle.append(process)
    if error:
        raise error
    return result


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    load = functools.lru_cache(8)(pickle.loads)  # so that a target keeps its connections
    with contextlib.suppress(EOFError, BrokenPipeError):  # the caller has ended
        while True:
            target, method, args = pickle.load(sys.stdin.buffer)
            answer: tuple[Any, Exception | None]
            try:
                answer = getattr(load(target), method)(*args), None
            except Exception as error:
                answer = None, error
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
