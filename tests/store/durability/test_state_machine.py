"""Any order of appends, refusals, views, commits, crashes and resumes, against a list in RAM."""

import contextlib
import mmap
import random
import weakref
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import spillcache
from spillcache import SchemaError
from tests.store.durability import SOAK, batches
from tests.store.durability.disk import Disk, at_random, restore
from tests.store.durability.run import Run
from tests.store.durability.storage import Operation, Storage

pytestmark = pytest.mark.filterwarnings("ignore:spilling to .* in memory")
while_open = precondition(lambda self: self.run.cache is not None)
while_closed = precondition(lambda self: self.run.cache is None)
REFUSALS = [
    {"x": np.ones((5, 256))},
    {"id": ["too few"]},
    {"new": np.ones(5)},
    {"tokens": object()},
    {"turns": np.ones((9, 7), np.int16)},
]


class Machine(RuleBasedStateMachine):
    def __init__(self, folder):
        super().__init__()
        self.exits = contextlib.ExitStack()
        self.folder = folder
        self.storage = self.exits.enter_context(Storage(self.folder).watching())
        self.disk = Disk()
        self.views = []
        self.mapped = weakref.WeakSet()  # the memory that the open writer really holds
        self.exits.enter_context(mock.patch.object(mmap, "mmap", self._map(mmap.mmap)))

    def _map(self, real):
        def watched(*args, **options):
            self.mapped.add(memory := real(*args, **options))
            return memory

        return watched

    @property
    def history(self):
        return self.run.promise.accepted

    @initialize(
        budget_gb=st.sampled_from([batches.OPTIONS["budget_gb"], 0.0002, 0.004]), checkpoints=st.booleans()
    )
    def create(self, budget_gb, checkpoints):
        self.budget_gb = budget_gb
        self.run = Run(
            self.storage, budget_gb=budget_gb, threads=2, checkpoint_s=1e-9 if checkpoints else None
        )
        self.run.open()

    @while_open
    @rule(count=st.integers(1, 6))
    def append(self, count):
        self.run.fill(len(self.history) + count)

    @precondition(lambda self: self.run.cache is not None and self.history)
    @rule(change=st.sampled_from(REFUSALS))
    def refused_append(self, change):
        with pytest.raises(SchemaError):
            self.run.cache.append(batches.batch(len(self.history)) | change)

    @while_open
    @rule()
    def view(self):
        self.views = [*self.views[-1:], (self.run.cache.view(), self.history)]
        batches.assert_holds(*self.views[-1])

    @while_open
    @rule()
    def flush(self):
        self.run.flush()
        assert batches.committed(self.run.path) == self.history

    @while_open
    @rule()
    def close(self):
        cache = self.run.cache
        self.run.close()
        batches.assert_holds(cache.view(), self.history)
        batches.assert_holds(spillcache.open(self.run.path), self.history)

    @while_open
    @rule(power_cut=st.none() | st.integers(0, 2**16))
    def crash(self, power_cut):
        self.check_views()
        self.views = []
        self.run.kill()
        if power_cut is not None:
            for entry in self.storage.journal:
                if isinstance(entry, Operation):
                    self.disk.apply(entry)
            files = self.disk.after_power_cut(*at_random(self.disk.unsynced, random.Random(power_cut)))
            restore(self.folder, files)
            self.storage.journal.clear()
            self.disk = Disk(files)
        view = spillcache.open(self.run.path, partial=True)
        self.run.promise.check(batches.history_of(view), view.complete)

    @while_closed
    @rule()
    def resume(self):
        self.mapped.clear()
        self.run.open()

    @invariant()
    def the_accounts_are_right(self):
        if cache := self.run.cache:
            stats = cache.stats()
            assert (cache.num_batches, cache.num_samples) == (
                len(self.history),
                len(batches.rows(self.history, "id")),
            )
            assert (
                sum(map(len, list(self.mapped))) / 1e9 <= stats.ram_gb <= stats.peak_ram_gb <= self.budget_gb
            )
            arrays = batches.stock_arrays(self.history)
            values = [
                array for name, array in arrays.items() if not name.endswith(("offsets", "shapes", "batches"))
            ]
            assert round(stats.total_gb * 1e9) == sum(array.nbytes for array in values)

    def check_views(self):
        for view, history in self.views:
            batches.assert_holds(view, history)

    def teardown(self):
        with self.exits:
            try:
                self.check_views()
            finally:
                if getattr(self, "run", None) and self.run.cache:
                    self.run.kill()


def test_a_cache_is_always_the_list_of_its_batches(scratch):
    effort = settings(max_examples=200 if SOAK else 12, stateful_step_count=30 if SOAK else 16)
    run_state_machine_as_test(lambda: Machine(scratch()), settings=effort)
