"""Any order of lists, writers, crashes, added fields and repairs, against a dict in RAM."""

import os
import shutil

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import spillcache
from spillcache import IncompleteCacheError, SpillCache
from tests.cache.named import assert_holds, dense, fill
from tests.support import assert_same_bits

SOAK = bool(os.environ.get("SPILLCACHE_SOAK"))
LISTS = st.lists(st.sampled_from("abcdefghij"), min_size=1, unique=True)
WRITERS = st.sampled_from([{}, {"rank": 0, "world_size": 2}, {"rank": 1, "world_size": 2}, {"rank": "any"}])
with_samples = precondition(lambda self: self.names)


class Machine(RuleBasedStateMachine):
    def __init__(self, folder):
        super().__init__()
        shutil.rmtree(folder, ignore_errors=True)
        self.path = folder / "cache"
        self.stored = {}  # each name that was ever listed, in its place, and whether it is stored
        self.lists, self.newest = [], []
        self.added = None  # the names that have the added field, if there is one
        self.earlier = None

    @property
    def names(self):
        return [name for name, stored in self.stored.items() if stored]

    @property
    def finished(self):
        return all(map(self.stored.get, self.newest))

    @rule(data=st.data(), writer=WRITERS, most=st.sampled_from([1, 2, 10, 10]), fails=st.booleans())
    def write(self, data, writer, most, fails):
        listed = data.draw(st.sampled_from(self.lists) | LISTS if self.lists else LISTS)
        with pytest.raises(EOFError), SpillCache(self.path, mode="a", index=listed, **writer) as cache:  # noqa: PT012
            todo = cache.pending(listed)
            assert todo == [name for name in listed if not self.stored.get(name)]
            fill(cache, todo := todo[::-1][:most], 2)
            if not fails:
                cache.close()
            raise EOFError
        if todo or not fails:
            if writer.get("rank") != "any" or listed not in self.lists:
                self.newest = listed
            self.lists.append(listed)
            self.stored |= {name: name in todo or self.stored.get(name, False) for name in listed}

    @precondition(lambda self: self.names and self.finished)
    @rule(everything=st.booleans())
    def add(self, everything):
        names = sorted(self.names if everything else self.newest)
        first = spillcache.open(self.path).loc(names)["x"].lazy[:, 0]
        spillcache.add_fields(self.path, {"first": first}, resume=True)
        self.added = {*(self.added or ()), *names}

    @precondition(lambda self: self.added)
    @rule()
    def drop(self):
        spillcache.drop_fields(self.path, "first")
        self.added = None

    @with_samples
    @rule()
    def repair(self):
        spillcache.repair(self.path)
        assert spillcache.verify(self.path) == []

    @with_samples
    @rule(data=st.data())
    def lose_a_shard(self, data):
        if not (shards := sorted(self.path.rglob("x/c.*"), key=lambda file: file.stat().st_mtime_ns)):
            return
        shards[data.draw(st.integers(0, 3)) % len(shards)].unlink()
        view, self.earlier = spillcache.open(self.path, partial=True), None
        for name in self.names:
            try:
                view.loc([name])["x"][0]
            except spillcache.CorruptCacheError:
                self.stored[name] = False
                self.added = self.added and (self.added - {name} or {None})
        spillcache.repair(self.path)

    @with_samples
    @invariant()
    def it_reads_as_the_dict(self):
        view = spillcache.open(self.path, partial=True)
        assert view.complete == self.finished
        assert_holds(view, self.names)
        assert ("first" in view) == bool(self.added)
        for name in self.names if self.added else ():
            if name in self.added:
                assert_same_bits(view.loc([name])["first"], dense([name])[:, 0])
            else:
                with pytest.raises(IncompleteCacheError):
                    view.loc([name])["first"][0]
        if self.earlier:
            assert_holds(*self.earlier)
        self.earlier = view, self.names


def test_a_cache_is_always_the_dict_of_its_samples(tmp_path):
    effort = settings(max_examples=300 if SOAK else 12, stateful_step_count=25 if SOAK else 14)
    run_state_machine_as_test(lambda: Machine(tmp_path / "run"), settings=effort)
