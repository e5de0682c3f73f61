import pytest

from tests.store.anywhere.places import InBucket, InFolder
from tests.store.anywhere.s3 import Server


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
