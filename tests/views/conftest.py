import os

import pytest

from tests.views.layouts import LAYOUTS


class Reads(list):
    """The size of every local read since the last `clear()`."""

    @property
    def nbytes(self):
        return sum(self)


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

    monkeypatch.setattr(os, "pread", counting_pread)
    monkeypatch.setattr(os, "preadv", counting_preadv)
    return sizes


@pytest.fixture(scope="session", params=LAYOUTS)
def arrays(request, tmp_path_factory):
    """A lazy array of each layout, and its values."""
    return LAYOUTS[request.param](tmp_path_factory.mktemp("layout") / "preds.zarr")
