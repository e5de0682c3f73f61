from pathlib import Path

import pytest

from tests.store.anywhere.places import InBucket, InFolder
from tests.store.anywhere.s3 import Server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test-s3` runs only the tests that reach the server."""
    for item in (item for item in items if item.path.parent == Path(__file__).parent):
        place = item.callspec.params.get("place") if "place" in item.fixturenames else None
        if place == "bucket" or (place is None and "server" in item.fixturenames):
            item.add_marker("s3")


@pytest.fixture(scope="session")
def server():
    with Server().running() as server:
        yield server


@pytest.fixture
def s3(server):
    server.exchanges.clear()
    yield server
    server.intercept = lambda request: None


@pytest.fixture
def bucket(s3):
    return InBucket(s3.options)


@pytest.fixture(params=["folder", "bucket"])
def place(request, tmp_path):
    return InFolder(tmp_path) if request.param == "folder" else request.getfixturevalue("bucket")
