"""Two merges to one URL: one succeeds, and its result is whole."""

import concurrent.futures
import threading

import numpy as np
import pytest

import spillcache
from spillcache import CacheExistsError, SpillCache, WriteError
from tests.store.ranks.s3 import Server


@pytest.fixture(scope="module")
def server():
    with Server().running() as server:
        server.client.create_bucket(Bucket="rivals")
        yield server


class Rivals:
    """Each signs with its own name, and uploads a field of that name and a field `x`."""

    def __init__(self, server, folder, pool):
        self.server, self.folder, self.pool = server, folder, pool
        self.url = f"s3://rivals/{folder.name}"

    def start(self, name, **options):
        with SpillCache(self.folder / name) as cache:
            cache.append({name: np.arange(3), "x": [name] * 3})
        options |= self.server.options | {"access_key_id": name}
        return self.pool.submit(spillcache.merge, self.folder / name, self.url, storage_options=options)

    def stall_first(self, suffix):
        """Start `first`, and hold up its put of this object. Returns the merge, and what lets it go on."""
        reached, go = threading.Event(), threading.Event()

        def intercept(request):
            of_first = request.method == "PUT" and "=first/" in request.headers["Authorization"]
            if of_first and request.path.endswith(suffix):
                reached.set()
                go.wait(100)

        self.server.intercept = intercept
        merge = self.start("first")
        assert reached.wait(100)
        return merge, go

    def objects(self):
        found = self.server.client.list_objects_v2(Bucket="rivals", Prefix=f"{self.folder.name}/")
        return {entry["Key"].partition("/")[2] for entry in found["Contents"]}

    def assert_won_by(self, name):
        assert spillcache.verify(self.url, storage_options=self.server.options) == []
        assert list(spillcache.open(self.url, storage_options=self.server.options)["x"][:]) == [name] * 3


@pytest.fixture
def rivals(server, tmp_path):
    server.intercept = lambda request: None
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        yield Rivals(server, tmp_path, pool)


def test_of_two_that_both_found_the_place_empty_one_succeeds(rivals):
    meeting = threading.Barrier(2)

    def meet_at_the_first_put(request):
        if request.path.endswith("/commit-0.json") and "If-None-Match" in request.headers:
            meeting.wait(100)

    rivals.server.intercept = meet_at_the_first_put
    merges = {name: rivals.start(name) for name in ("first", "second")}
    errors = {type(merge.exception()): name for name, merge in merges.items()}
    assert errors.keys() == {type(None), CacheExistsError}
    rivals.assert_won_by(errors[type(None)])


@pytest.mark.parametrize("stalled_at", ["x/values/c.0", "commit-0.json"])
def test_an_upload_that_was_taken_for_dead_fails_and_harms_nothing(rivals, stalled_at):
    first, go = rivals.stall_first(stalled_at)
    try:
        rivals.start("second").result()
    finally:
        go.set()
    assert isinstance(first.exception(), CacheExistsError)
    rivals.assert_won_by("second")


def test_a_failed_upload_is_cleared_at_once_but_for_the_users_objects(rivals):
    def refuse_the_commit(request):
        return 403 if "If-Match" in request.headers and request.method == "PUT" else None

    rivals.server.intercept = lambda request: refuse_the_commit(request) or 403 * (request.method == "DELETE")
    assert isinstance(rivals.start("first").exception(), WriteError)
    rivals.server.intercept = lambda request: None
    mine = {"notes.txt", "backup/c.0", "backup/zarr.json"}
    for key in mine:
        rivals.server.client.put_object(Bucket="rivals", Key=f"{rivals.folder.name}/{key}", Body=b"mine" * 9)
    rivals.start("second").result()
    rivals.assert_won_by("second")
    assert {key for key in rivals.objects() if key in mine or key.startswith("first")} == mine


def test_a_store_without_conditional_puts_can_be_told_so(rivals):
    rivals.server.intercept = lambda request: 400 if "If-None-Match" in request.headers else None
    rivals.start("first", conditional_put="disabled").result()
    rivals.assert_won_by("first")
