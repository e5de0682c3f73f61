"""Two merges to one URL: one succeeds, and its result is whole."""

import concurrent.futures
import threading

import numpy as np
import pytest

import spillcache
from spillcache import CacheExistsError, SpillCache, WriteError


class Rivals:
    """Each gives its name as its user agent, and uploads a field of that name and a field `x`."""

    def __init__(self, server, bucket, folder, pool):
        self.server, self.bucket, self.folder, self.pool = server, bucket, folder, pool

    def start(self, name, **options):
        with SpillCache(self.folder / name) as cache:
            cache.append({name: np.arange(3), "x": [name] * 3})
        options |= self.server.options | {"client_options": {"user_agent": name}}
        return self.pool.submit(
            spillcache.merge, self.folder / name, self.bucket.path, storage_options=options
        )

    def stall_first(self, suffix):
        """Start `first`, and hold up its put of this object. Returns the merge, and what lets it go on."""
        reached, go = threading.Event(), threading.Event()

        def intercept(request):
            of_first = request.method == "PUT" and request.headers["User-Agent"] == "first"
            if of_first and request.path.endswith(suffix):
                reached.set()
                go.wait(100)

        self.server.intercept = intercept
        merge = self.start("first")
        assert reached.wait(100)
        return merge, go

    def assert_won_by(self, name):
        assert self.bucket.verify() == []
        assert list(self.bucket.open()["x"][:]) == [name] * 3


@pytest.fixture
def rivals(s3, bucket, tmp_path):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        yield Rivals(s3, bucket, tmp_path, pool)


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


def test_a_failed_upload_is_cleared_by_the_next_but_for_the_users_objects(rivals):
    def refuse_the_commit_and_clearing_up(request):
        replaces = "If-Match" in request.headers or "X-Amz-Copy-Source" in request.headers
        return 403 * (request.method in ("DELETE", "POST") or (request.method == "PUT" and replaces))

    rivals.server.intercept = refuse_the_commit_and_clearing_up
    assert isinstance(rivals.start("first").exception(), WriteError)
    assert "first/c.0" in rivals.bucket.names()
    rivals.server.intercept = lambda request: None
    mine = {"notes.txt", "backup/c.0", "backup/zarr.json"}
    rivals.bucket.change(dict.fromkeys(mine, b"mine" * 9))
    rivals.start("second").result()
    rivals.assert_won_by("second")
    assert {name for name in rivals.bucket.names() if name in mine or name.startswith("first")} == mine


def test_a_failed_upload_that_can_clear_up_leaves_nothing(rivals):
    rivals.server.intercept = lambda request: (
        403 * (request.method == "PUT" and "If-Match" in request.headers)
    )
    assert isinstance(rivals.start("first").exception(), WriteError)
    assert rivals.bucket.names() == set()


def test_a_store_without_conditional_puts_can_be_told_so(rivals):
    rivals.server.intercept = lambda request: 400 if "If-None-Match" in request.headers else None
    rivals.start("first", conditional_put="disabled").result()
    rivals.assert_won_by("first")
