"""The fake is late, keeps stream order, and shows up a missing wait. The other tests rest on that."""

import pytest
import torch

from spillcache import SpillCache
from tests.batch.cuda_torch.data import BUDGET_GB, fill
from tests.batch.cuda_torch.fake import POISON, Event
from tests.support import assert_same_bits


def test_a_copy_runs_only_when_waited_for_and_sees_what_came_before_it(fake):
    x, target = fake.put(torch.arange(4, dtype=torch.uint8)) + 1, fake.pinned(4).zero_()
    fake.copy(target, x)
    event = fake.record(x.device)
    x.zero_()
    assert not event.query()
    assert target.tolist() == [POISON] * 4
    assert fake.waits == 0
    event.synchronize()
    assert target.tolist() == [1, 2, 3, 4]
    assert fake.waits == 1
    assert x.tolist() == [0] * 4
    assert fake.waits == 2


def test_a_copy_into_ordinary_memory_waits(fake):
    assert torch.empty(3).copy_(fake.put(torch.ones(3)), non_blocking=True).tolist() == [1, 1, 1]
    assert (fake.calls["pageable copy"], fake.waits) == (1, 1)


@pytest.mark.parametrize(
    ("upload", "kind", "waits"),
    [
        (lambda x, keys: keys.pin_memory().to(x.device, non_blocking=True), "upload", 0),
        (lambda x, keys: keys.pin_memory().to(x.device), "upload", 1),
        (lambda x, keys: keys.to(x.device, non_blocking=True), "pageable upload", 1),
        (lambda x, keys: x[keys], "pageable upload", 1),
    ],
)
def test_an_upload_waits_unless_it_is_pinned_and_does_not_block(fake, upload, kind, waits):
    uploaded = upload(fake.put(torch.arange(3)), torch.tensor([2, 0]))
    assert (fake.calls[kind], fake.waits) == (1, waits)
    assert uploaded.tolist() == [2, 0]


def test_pinning_keeps_what_is_pinned_and_takes_a_slices_whole_span(fake):
    pinned = torch.ones(1000, 1000)[:, 0].pin_memory()
    assert pinned.pin_memory() is pinned
    assert (pinned.stride(), fake.pinned_nbytes()) == ((1000,), 1 << 22)
    uploaded = pinned.to(fake.put(pinned).device, non_blocking=True)
    pinned.zero_()
    assert not uploaded.any()


def test_it_counts_the_memory_that_a_view_keeps(fake):
    row = fake.put(torch.ones(10, 10))[0]
    assert fake.allocated_nbytes() == 400
    del row
    assert fake.allocated_nbytes() == 0


@pytest.mark.parametrize(
    ("method", "broken"),
    [("synchronize", lambda self: None), ("query", lambda self: True), ("record", lambda self, stream: None)],
)
@pytest.mark.parametrize("rows", [4, 2500], ids=["queued", "streamed"])
def test_without_a_wait_the_values_are_wrong(fake, monkeypatch, method, broken, rows):
    monkeypatch.setattr(Event, method, broken)
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        expected = fill(cache, fake, range(1), rows)
    with pytest.raises(AssertionError, match=f"Mismatched elements: {rows}000 / {rows}000"):
        assert_same_bits(cache.view()["output"], expected)
