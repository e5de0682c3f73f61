"""A writer for other processes to run and stop. Its batches spill on two threads, and checkpoint often."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np

from spillcache import Field, Rows, SpillCache
from tests.support import ROOT, assert_same_bits, assert_same_rows

OPTIONS = {"budget_gb": 0.004, "threads": 2, "checkpoint_s": 0.001, "fields": {"x": Field(chunks=(1, 1024))}}
SIZE = 24
_RAMP = np.arange(SIZE * 2048, dtype=np.int32).reshape(SIZE, 2048)


def batch(number):
    return {
        "x": _RAMP * (2 * number + 1),
        "turns": np.full((SIZE, 3 + number // 7 % 2), number),
        "tokens": Rows([_RAMP[0, : (number + row) % 9] for row in range(SIZE)]),
        "id": [f"{number}.{row}" for row in range(SIZE)],
    }


def assert_unbroken(view, count):
    """The view is what appending the first `count` batches gives."""
    assert (view.num_batches, view.num_samples) == (count, count * SIZE)
    if count:
        expected = list(map(batch, range(count)))
        assert_same_bits(view["x"], np.concatenate([each["x"] for each in expected]))
        assert_same_rows(list(view["turns"][:]), [row for each in expected for row in each["turns"]])
        assert_same_rows(list(view["tokens"][:]), [row for each in expected for row in each["tokens"].items])
        assert list(view["id"][:]) == [row for each in expected for row in each["id"]]


def fill(cache, count):
    for number in range(cache.num_batches, count):
        cache.append(batch(number))


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())  # one write, so a kill leaves no half line


def run_until_stopped(cache, more):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    say("flushed", cache.num_batches)
    for number in range(cache.num_batches, cache.num_batches + more):
        cache.append(batch(number))
        say("appended", number + 1)
        if number % 11 == 10:
            cache.flush()
            say("flushed", number + 1)
    while True:
        time.sleep(0.01)


def resume(path, **options):
    return SpillCache(path, mode="a", **OPTIONS | options)


@contextlib.contextmanager
def started(code, *args):
    """A process that runs `code` with this module as `writer`, and `path` as its first argument."""
    program = (
        "import os, signal, sys, spillcache\nfrom tests.store.durability import writer\npath = sys.argv[1]\n"
    )
    command = [sys.executable, "-W", "error", "-c", program + textwrap.dedent(code), *map(str, args)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
