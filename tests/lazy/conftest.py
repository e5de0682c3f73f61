import pytest

from tests.lazy.layouts import LAYOUTS


@pytest.fixture(scope="session", params=LAYOUTS)
def arrays(request, tmp_path_factory):
    """A lazy array of each layout, and its values."""
    return LAYOUTS[request.param](tmp_path_factory.mktemp("layout") / "preds.zarr")
