"""The memory and cores that this process may really use, which psutil alone overstates under a cgroup."""

import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from spillcache._base import checks

HARMLESS_NBYTES = 64_000_000  # too little to ask the system about
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_LOCAL_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_STEP_TASKS_PER_NODE",
)
# For cgroup v2, then v1: the limit, the usage, and the page cache that the kernel would drop first.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def budget_nbytes(budget_gb: object, world_size: int = 1) -> int:
    if isinstance(budget_gb, str) and budget_gb == "auto":
        return free_memory() // (4 * local_ranks(world_size))
    return checks.gigabytes("budget_gb", budget_gb)


def free_memory() -> int:
    """Bytes that this process can still allocate."""
    free: int = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        for limit_file, usage_file, droppable in _MEMORY_FILES:
            limit, usage = _numbers(folder / limit_file), _numbers(folder / usage_file)
            if limit and usage:
                words = _words(folder / "memory.stat")
                cached = int(words[words.index(droppable) + 1]) if droppable in words else 0
                free = min(free, limit[0] - (usage[0] - cached))
    return max(free, 0)


def require_memory(nbytes: float, what: str) -> None:
    """Refuse at once a result that would bring on the out-of-memory killer."""
    if nbytes > HARMLESS_NBYTES and nbytes > (free := free_memory()):
        raise MemoryError(
            f"{what} needs {nbytes / 1e9:,.2f} GB, and {free / 1e9:,.2f} GB is free. Stream it instead: "
            "use iter_batches(), map(), a reduction such as mean(), or a smaller slice."
        )


def cores(world_size: int = 1) -> int:
    """This process's share of the node's cores."""
    total = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    # A launcher that pins each rank to cores of its own has already done the sharing.
    return max(1, min(allowed, min(total, _cpu_quota()) // local_ranks(world_size)))


def local_ranks(world_size: int) -> int:
    """How many ranks share this node. Where no launcher says, all of them are assumed to."""
    for name in _LOCAL_RANK_COUNTS:
        count = os.environ.get(name, "").split("(")[0].split(",")[0]  # SLURM writes "4(x2),3"
        if count.isdecimal() and int(count) > 0:
            return int(count)
    return world_size


def open_file_limit() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    limit = os.sysconf("SC_OPEN_MAX")  # the soft limit, as it is now
    return limit if limit > 0 else sys.maxsize


def memory_backed(path: str) -> bool:
    """Whether files written under `path` would occupy RAM."""
    return file_system(path) in ("tmpfs", "ramfs", "devtmpfs")


def file_system(path: str) -> str | None:
    target = Path(path).resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((mounts[folder] for folder in (target, *target.parents) if folder in mounts), None)


@functools.cache
def _cpu_quota() -> int:
    quota = 1 << 20
    for folder in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            found = [number for name in files for number in _numbers(folder / name)]
            if len(found) == 2:  # no limit is written "max" or "-1", which leaves only the period
                quota = min(quota, math.ceil(found[0] / found[1]))
    return quota


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and all its ancestors, since SLURM sets the limit on one of those."""
    for line in _words(_OWN_CGROUPS):
        if line.count(":") >= 2:
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (_CGROUP_ROOT / controllers / folder for folder in (own, *own.parents))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _words(file) if word.isdecimal()]
