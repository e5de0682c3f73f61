"""Each request of a job fails in turn, in each way. The call is made again, and gives the usual result."""

import contextlib
import itertools
import random
import socket
import threading

import numpy as np
import pytest

from spillcache import CacheNotFoundError, CorruptCacheError, IncompleteCacheError, WriteError
from tests.store.anywhere.places import InBucket
from tests.store.durability import SOAK

NAMES = [f"{number}.jpg" for number in range(6)]
FAULTS = ["refused", "timed out", "reply lost", "sent twice", "lands late"]


class Fault:
    """Strikes the request of this number."""

    def __init__(self, server, kind, number):
        self.server, self.kind, self.number = server, kind, number
        self.count, self.late, self.struck = itertools.count(), [], None
        self.lock = threading.Lock()

    @property
    def options(self):
        """The client tries again only where that is the fault, so that the library meets all the others."""
        retries = {"retry_config": {"max_retries": int(self.kind == "sent twice")}}
        timeout = {"client_options": {"timeout": "1s"}} if self.kind == "timed out" else {}
        return self.server.options | retries | timeout

    def __call__(self, request):
        if next(self.count) != self.number:
            return None
        self.struck, link = f"{request.method} {request.full_path}", request.environ["werkzeug.socket"]
        if self.kind == "refused":
            return 403
        if self.kind == "timed out":
            link.recv(1)  # returns when the client has given up
        elif self.kind != "lands late":
            self.server.carry_out(request)
        elif request.method == "PUT":  # nothing can make a delete conditional
            self.late.append(request)
        if self.kind != "sent twice":
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        return 500

    def land(self):
        while self.late:
            self.server.carry_out(self.late.pop())


class Job:
    """Steps that are each made again until they work. A late request lands after its step, or the last."""

    def __init__(self, place, fault):
        self.place, self.fault = place, fault
        self.errors = []

    def step(self, call, *args, errors=WriteError, **kwargs):
        for _ in range(5):
            try:
                result = call(*args, **kwargs)
            except errors as error:
                assert not isinstance(error, CorruptCacheError | CacheNotFoundError)  # noqa: PT017
                self.errors.append(error)
                continue
            if self.fault.number % 2:
                self.fault.land()
            return result
        raise self.errors[-1]

    def write(self, *batches, index=None, **options):
        cache = self.step(self.place.SpillCache, index=index, **options)
        for numbers in batches:
            self.step(cache.append, outputs(numbers), index=index and [index[number] for number in numbers])
            self.step(cache.close if numbers is batches[-1] else cache.flush)


def outputs(numbers):
    """`turns` is dense for the first two samples, so its shards are moved."""
    return {"x": np.array(numbers), "turns": np.full((len(numbers), 1 + (numbers[0] > 1)), numbers[0])}


def assert_whole(place, added=()):
    view = place.open()
    assert list(view) == ["x", "turns", *added]
    assert view["x"][:].tolist() == list(range(6))
    assert [row.tolist() for row in view["turns"][:]] == [[0]] * 2 + [[2, 2]] * 2 + [[4, 4]] * 2
    assert all(view[name][:].tolist() == list(range(0, 12, 2)) for name in added)
    assert place.verify() == []


def write_unfinished(place, *batches, **options):
    with contextlib.suppress(KeyboardInterrupt), place.SpillCache(mode="a", **options) as cache:
        for numbers in batches:
            cache.append(outputs(numbers), index=numbers if options else None)
        raise KeyboardInterrupt


# Each scenario yields once the place is ready, and again when the job is done.


def a_new_cache(place, job):
    yield
    job.write([0, 1], [2, 3], [4, 5], mode="a")
    yield
    assert_whole(place)


def resuming(place, job):
    write_unfinished(place, [0, 1], [2, 3])
    yield
    job.write([4, 5], mode="a")
    yield
    assert_whole(place)


def replacing(place, job):
    write_unfinished(place, [7, 8])
    yield
    job.write([0, 1], [2, 3], [4, 5], mode="w")
    yield
    assert_whole(place)


def tasks_with_names(place, job):
    yield
    job.write([4, 5], index=NAMES, mode="a", rank="any", fingerprint=1)
    job.write([0, 1], [2, 3], index=NAMES, mode="a", rank="any", fingerprint=1)
    yield
    assert_whole(place)
    assert place.open().index.tolist() == NAMES


def finishing(place, job):
    write_unfinished(place, [0, 1], [2, 3], [4, 5], rank="any")
    yield
    job.step(job.place.finish, errors=OSError)
    yield
    assert_whole(place)


def adding_fields(place, job):
    Job(place, Fault(None, None, 0)).write([0, 1], [2, 3], [4, 5])
    yield
    job.step(job.place.add_fields, {"double": 2 * np.arange(6)}, resume=True, errors=OSError)
    yield
    assert_whole(place, ["double"])


def repairing(place, job):
    write_unfinished(place, [0, 1], [2, 3], rank="any", num_samples=6)
    kept = place.names()
    write_unfinished(place, [4, 5], rank="any", num_samples=6)
    place.delete(next(name for name in place.names() - kept if name.endswith("/x/c.0")))
    yield
    job.step(job.place.repair, errors=OSError)
    yield
    assert place.open(partial=True).num_samples == 4
    write_unfinished(place, [4, 5], rank="any", num_samples=6)
    assert_whole(place)


def removing(place, job):
    Job(place, Fault(None, None, 0)).write([0, 1])
    yield
    job.step(job.place.remove, errors=OSError)
    yield
    assert place.names() == set()


def attempt(s3, scenario, kind, number):
    """Returns how many requests the job made."""
    place, fault = InBucket(s3.options), Fault(s3, kind, number)
    faulty = InBucket(fault.options)
    faulty.path = place.path
    steps = scenario(place, Job(faulty, fault))
    try:
        next(steps)
        s3.intercept = fault
        next(steps)
        s3.intercept = lambda request: None
        fault.land()
        next(steps, None)
    except BaseException as error:
        error.add_note(f"request {number}, {fault.struck}: {kind}")
        raise
    return next(fault.count)


@pytest.mark.parametrize(
    "scenario",
    [a_new_cache, resuming, replacing, tasks_with_names, finishing, adding_fields, repairing, removing],
)
def test_a_request_fails(s3, scenario):
    cases = list(itertools.product(FAULTS, range(attempt(s3, scenario, "refused", -1))))
    for kind, number in cases if SOAK else random.Random(scenario.__name__).sample(cases, 2):
        attempt(s3, scenario, kind, number)


def test_an_outage_is_like_a_full_disk(s3, bucket):
    rows = np.random.default_rng(0).integers(0, 256, (24, 1 << 20), np.uint8)
    with bucket.SpillCache(budget_gb=0.008, compression="none") as cache:
        cache.append(rows[:2])
        cache.flush()
        s3.intercept = lambda request: 403
        with pytest.raises(WriteError, match=r"2 samples in 1 batch.* kept"):  # noqa: PT012
            for row in rows[2:]:
                cache.append(row[None])
            cache.flush()
        s3.intercept = lambda request: None
        with pytest.raises(IncompleteCacheError, match="It has 2 samples"):
            bucket.open()
        for row in rows[cache.num_samples :]:
            cache.append(row[None])
    assert np.array_equal(bucket.open()["output"][:], rows)
