"""Any sequence of appends, views and flushes gives what a list would hold."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spillcache import SpillCache
from tests.batch.cuda_torch.data import BUDGET_GB
from tests.batch.cuda_torch.fake import FakeGpu

APPENDS = st.tuples(
    st.sampled_from(["device", "device", "host"]),
    st.sampled_from([0, 1, 3, 32, 33, 250, 900, 2100]),  # 32 rows of 1,024 are exactly one buffer
    st.sampled_from([1024, 1024, 1024, 1021]),
)


@settings(max_examples=40)
@given(st.lists(APPENDS | APPENDS | st.sampled_from(["finish", "view", "flush"]), max_size=14))
def test_any_order_of_calls_gives_what_a_list_holds(steps):
    fake, kept, generator = FakeGpu(), [], torch.Generator().manual_seed(0)

    def check(view):
        assert view.num_batches == len(kept)
        if any(map(len, kept)):
            values = view["output"].shapes.prod(axis=1)
            assert values.tolist() == [x.shape[1] for x in kept for _ in range(len(x))]
            for number, x in enumerate(kept):
                assert np.asarray(view.batches[number]).tobytes() == x.numpy().tobytes()

    with pytest.MonkeyPatch.context() as monkeypatch, SpillCache(budget_gb=BUDGET_GB) as cache:
        fake.install(monkeypatch)
        calls = {"finish": fake.finish, "view": lambda: check(cache.view()), "flush": cache.flush}
        for step in steps:
            if step in calls:
                calls[step]()
            else:
                kept.append(torch.rand(step[1:], generator=generator))
                x = fake.put(kept[-1]) if step[0] == "device" else kept[-1].clone()
                cache.append(x)
                x.zero_()
            assert cache.num_samples == sum(map(len, kept))
    check(cache.view())
    assert fake.pinned_nbytes() <= BUDGET_GB * 1e9 / 2
    assert cache.stats().peak_ram_gb <= BUDGET_GB
