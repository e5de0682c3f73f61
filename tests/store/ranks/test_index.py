"""What `index=` accepts and refuses, and what `pending` says is left to do."""

import numpy as np
import pytest

import spillcache
from spillcache import SchemaError, SpillCache
from tests.store.ranks.samples import assert_holds, batch, write
from tests.support import assert_same_bits


@pytest.mark.parametrize(
    "index",
    [[2, 1, 0], (2, 1, 0), range(2, -1, -1), np.array([2, 1, 0], np.uint8), np.arange(3, dtype=">u8")[::-1]],
    ids=repr,
)
def test_any_sequence_of_integers_is_an_index(path, index):
    with SpillCache(path) as cache:
        cache.append(batch([2, 1, 0]), index=index)
    view = spillcache.open(path)
    assert_holds(view, range(3))
    assert_same_bits(view.index, np.arange(3))


def test_the_caller_may_reuse_its_index_array(path):
    index = np.array([3, 1])
    with SpillCache(path) as cache:
        cache.append(batch([3, 1]), index=index)
        index[:] = [2, 0]
        cache.append(batch([2, 0]), index=index)
    assert_holds(spillcache.open(path), range(4))


def test_indices_may_be_huge_and_far_apart(path):
    with SpillCache(path) as cache:
        cache.append(batch([2, 0, 1]), index=[2**63 - 1, 0, 2**40])
    view = spillcache.open(path)
    assert_holds(view, range(3))
    assert list(view.index) == [0, 2**40, 2**63 - 1]
    with SpillCache(path, mode="a") as cache:
        assert cache.pending([2**40, 2**41]) == [2**41]


def test_the_index_of_a_view_cannot_be_used_to_change_it(path):
    write(path, [4, 2])
    view = spillcache.open(path)
    index = np.asarray(view.index)
    if index.flags.writeable:
        index[:] = 0
    assert list(view.index) == [2, 4]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([2, -1], "-1|negative"),
        ([2.0, 3.0], "integer"),
        (np.array([2.5, np.nan]), "integer"),
        ([True, False], "integer"),
        (["2", "3"], "integer"),
        ([2, None], "integer"),
        ([2], "index"),
        ([2, 3, 1], "index"),
        ([], "index"),
        ([[2, 3]], "index"),
        ([[2], [3, 1]], "index"),
        (2, "index"),
        ([2, 4], "num_samples"),
        ([2, 2**70], "index"),
        (np.array([2, 2**63], np.uint64), "index"),
        (None, "index"),
    ],
    ids=repr,
)
def test_a_bad_index_is_refused_and_the_cache_goes_on(path, index, message):
    with SpillCache(path, num_samples=4) as cache:
        cache.append(batch([1, 0]), index=[1, 0])
        with pytest.raises(SchemaError, match=message) as caught:
            cache.append(batch([8, 9]), index=index)
        assert isinstance(caught.value, ValueError)
        assert (cache.num_samples, cache.num_batches) == (2, 1)
        cache.append(batch([2, 3]), index=[2, 3])
    assert_holds(spillcache.open(path), range(4))


def test_an_index_cannot_begin_after_the_first_batch(path):
    write(path, [5], indexed=False)
    with SpillCache(path, mode="a") as cache, pytest.raises(SchemaError, match="index"):
        cache.append(batch([1]), index=[1])
    assert_holds(spillcache.open(path), [5])


def test_a_refused_first_batch_does_not_settle_whether_there_is_an_index(path):
    with SpillCache(path) as cache:
        with pytest.raises(SchemaError):
            cache.append(batch([1, 2]), index=[0])
        cache.append(batch([2, 1]))
    assert_holds(spillcache.open(path), [2, 1])


def test_everything_is_pending_in_a_new_cache(path):
    with SpillCache(path, mode="a") as cache:
        assert cache.pending(range(3)) == [0, 1, 2]
        assert cache.pending([]) == []


def test_pending_leaves_out_what_any_rank_stored_and_keeps_the_order(path):
    write(path, [0, 4], rank=0, world_size=2, num_samples=8)
    write(path, [5], rank=1, world_size=2, num_samples=8)
    with SpillCache(path, mode="a", rank=1, world_size=2, num_samples=8) as cache:
        assert cache.pending([7, 5, 1, 4, 1]) == [7, 1, 1]
        assert cache.pending(iter([0, 2])) == [2]
        left = cache.pending(np.arange(8)[::-1])
        assert isinstance(left, np.ndarray)
        assert left.tolist() == [7, 6, 3, 2, 1]


def test_pending_answers_for_the_moment_of_opening(path):
    options = {"mode": "a", "world_size": 2, "num_samples": 4}
    write(path, [0], rank=0, **options)
    with SpillCache(path, rank=0, **options) as cache:
        cache.append(batch([2]), index=[2])
        write(path, [1], rank=1, **options)
        assert cache.pending(range(4)) == [1, 2, 3]


def test_pending_counts_only_what_another_rank_has_committed(path):
    with SpillCache(path, rank=0, world_size=2) as other:
        other.append(batch([0]), index=[0])
        other.flush()
        other.append(batch([2]), index=[2])
        with SpillCache(path, mode="a", rank=1, world_size=2) as cache:
            assert cache.pending(range(3)) == [1, 2]


def test_pending_refuses_what_is_not_an_index(path):
    write(path, [0])
    with SpillCache(path, mode="a") as cache:
        for indices in [[0.5], [-1], ["a"]]:
            with pytest.raises((TypeError, ValueError)):
                cache.pending(indices)


def test_pending_refuses_a_cache_whose_samples_have_no_index(path):
    write(path, [0], indexed=False)
    with SpillCache(path, mode="a") as cache, pytest.raises(ValueError, match="index"):
        cache.pending([0, 1])
