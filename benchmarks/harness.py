"""Runs contenders in fresh processes, turn by turn, and meters them.

A job is a function of a scratch folder that returns {measure: value}. It needs Linux, for the peak of
resident memory and for control of the page cache.
"""

import fnmatch
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from benchmarks.tables import Samples, show

Measures = dict[str, float]
Job = Callable[[Path], Measures]

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Run:
    """The command line's settings."""

    gb: float
    repeats: int
    device: str
    only: list[str]
    dir: str | None

    def wants(self, name: str) -> bool:
        return not self.only or any(fnmatch.fnmatch(name, pattern) for pattern in self.only)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="spillcache-benchmark-", dir=self.dir) as folder:
            yield Path(folder)

    def alternate(self, jobs: dict[str, Job], repeats: int | None = None, start: str = "spawn") -> Samples:
        """Gives each job a process and a folder of its own in each round, and reverses every other round."""
        samples: Samples = {name: {} for name in jobs if self.wants(name)}
        for turn in range(repeats or self.repeats):
            for name in list(samples)[:: -1 if turn % 2 else 1]:
                with self.scratch() as folder, Meter() as meter:
                    os.sync()  # no one pays for the files that the last job left or deleted
                    measures = isolated(jobs[name], folder, start=start)
                progress = ", ".join(f"{measure} {show(value)}" for measure, value in measures.items())
                print(f"[{meter.seconds:4.1f} s] {name}: {progress}", file=sys.stderr)
                for measure, value in measures.items():
                    samples[name].setdefault(measure, []).append(float(f"{value:.5g}"))
        return samples


def new_process(start: str = "spawn") -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context(start))


def isolated(function: Callable[..., Any], *args: Any, start: str = "spawn") -> Any:
    """Calls the function in a new process."""
    with new_process(start) as process:
        return process.submit(function, *args).result()


def _counter(file: str, name: str) -> int:
    return int(re.findall(rf"^{name}:\s+(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[0])


class Meter:
    """What a block of code cost this process, over all its threads."""

    def __enter__(self) -> Self:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._start = _counter("status", "VmRSS"), _counter("io", "rchar"), time.process_time()
        self._written_nbytes = _counter("io", "wchar")
        self._began = time.perf_counter()
        return self

    def __exit__(self, *error: object) -> None:
        self.seconds = time.perf_counter() - self._began
        rss_kb, read_nbytes, cpu_s = self._start
        self.cpu_s = time.process_time() - cpu_s
        self.read_gb = (_counter("io", "rchar") - read_nbytes) / 1e9
        self.written_gb = (_counter("io", "wchar") - self._written_nbytes) / 1e9
        self.rss_mb = (_counter("status", "VmHWM") - rss_kb) * 1024 / 1e6


def timed(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - began, result


def prime(gb: float) -> None:
    """Touches and frees some memory.

    A virtual machine's first use of a page can cost ten times a later one. Without this, that cost falls
    at random on whoever fills the page cache or a list.
    """
    np.empty(int(gb * 1e9), np.uint8)[::4096] = 1


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def size_gb(folder: Path) -> float:
    return sum(path.stat().st_size for path in files(folder)) / 1e9


def sync(folder: Path) -> None:
    """Makes every file and name under the folder durable."""
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def evict(folder: Path) -> None:
    for path in files(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder: Path) -> None:
    """Reads every file into the page cache, which direct writes and direct reads leave empty."""
    buffer = bytearray(1 << 20)
    for path in files(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
