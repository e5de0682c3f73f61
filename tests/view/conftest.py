import pytest

from tests.view.runs import KINDS, samples, two_ranks


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A shuffled cache of two ranks, with a repeat."""
    return two_ranks(tmp_path_factory.mktemp("run") / "preds.zarr", samples())


@pytest.fixture(params=KINDS)
def shown(request, run):
    """A view of each kind, and the rows of each of its fields."""
    return KINDS[request.param](run, samples())
