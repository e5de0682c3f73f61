"""The `reads` fixture, which counts the bytes that are read from local files."""

import os

import pytest

from spillcache._base import kernel


class Reads(list):
    """The size of every local read since the last `clear()`. A call of the kernel counts as one."""

    @property
    def nbytes(self):
        return sum(self)


def read_by_this_thread():
    """The system's count of bytes, before and after the read that fetches it."""
    with open("/proc/thread-self/io", "rb", buffering=0) as file:
        text = file.read(4096)
    nbytes = int(text.split()[1])
    return nbytes, nbytes + len(text)


@pytest.fixture
def reads(monkeypatch):
    sizes = Reads()
    pread, preadv = os.pread, os.preadv

    def counting_pread(*args):
        data = pread(*args)
        sizes.append(len(data))
        return data

    def counting_preadv(*args):
        nbytes = preadv(*args)
        sizes.append(nbytes)
        return nbytes

    def counting_kernel_read(*args):
        _, before = read_by_this_thread()
        done = kernel._native.read(*args[:-1], 1)  # on this thread alone, whose bytes are counted
        sizes.append(read_by_this_thread()[0] - before)
        return done

    monkeypatch.setattr(kernel, "read", counting_kernel_read, raising=False)
    monkeypatch.setattr(os, "pread", counting_pread)
    monkeypatch.setattr(os, "preadv", counting_preadv)
    return sizes
