"""Simulated faults need no real disk, and thousands of tiny runs are several times quicker without one."""

import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def scratch():
    """Makes empty folders, in memory where the system allows."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as parent:
        yield lambda: Path(tempfile.mkdtemp(dir=parent)).resolve()
