"""The two psutil calls that spillcache makes, for a Linux GPU machine on which nothing can be installed.

The GPU benchmark and the tests put this folder last on the path, so the real psutil always comes first.
"""

import re
from pathlib import Path
from types import SimpleNamespace


def virtual_memory() -> SimpleNamespace:
    kilobytes = re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[0]
    return SimpleNamespace(available=1024 * int(kilobytes))


def disk_partitions(all: bool) -> list[SimpleNamespace]:
    mounts = map(str.split, Path("/proc/self/mounts").read_text().splitlines())
    return [SimpleNamespace(mountpoint=mount[1], fstype=mount[2]) for mount in mounts]
