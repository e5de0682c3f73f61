"""Views keep shards open, but leave most of the process's limit to the program."""

import contextlib
import os
import resource

import numpy as np
import psutil
import pytest

import spillcache
from tests.lazy.caches import store
from tests.support import assert_same_tree

FIELDS = {f"f{number}": np.arange(4.0) + number for number in range(131)}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    store(path := tmp_path_factory.mktemp("wide") / "preds.zarr", FIELDS)
    return path


@pytest.fixture
def limit():
    """A low limit on open files, whatever earlier tests left open."""
    old = resource.getrlimit(resource.RLIMIT_NOFILE)
    low = psutil.Process().num_fds() + 100
    resource.setrlimit(resource.RLIMIT_NOFILE, (low, old[1]))
    yield low
    resource.setrlimit(resource.RLIMIT_NOFILE, old)


def read_all(view):
    assert_same_tree({key: view[key][:] for key in FIELDS}, FIELDS)


def test_more_fields_than_the_limit_take_a_quarter_of_it(wide, limit):
    read_all(view := spillcache.open(wide))
    held = [file for file in psutil.Process().open_files() if file.path.startswith(str(wide))]
    assert 0 < len(held) <= limit // 4
    read_all(view)


def test_reading_goes_on_when_the_program_holds_nearly_every_descriptor(wide, limit):
    view, taken = spillcache.open(wide), []
    try:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(3):
            os.close(taken.pop())
        read_all(view)
    finally:
        for fd in taken:
            os.close(fd)
