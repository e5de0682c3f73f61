"""`view.loader`: each sample once an epoch, over ranks and workers, and a resume that changes nothing."""

import copy
import itertools
import json
import multiprocessing
import operator
import pickle
import shutil
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import spillcache
from tests.fixtures.format_1 import ARCHIVE
from tests.lazy.caches import BFLOAT16, append_all, in_ram, noise, store
from tests.support import SLACK_GB, assert_same_tree, peak_growth_gb

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*use of fork\\(\\) may lead to deadlocks"),
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
]

COUNT = 600


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Rows of 8 KB in chunks of 4, so that the least budget has windows of about 60."""
    path = tmp_path_factory.mktemp("loader") / "preds.zarr"
    data = {"id": np.arange(COUNT), "x": np.repeat(np.arange(COUNT, dtype=np.float32)[:, None], 2000, axis=1)}
    store(path, data, 100, chunks={"x": (4, 2000)})
    return path


@pytest.fixture(scope="module")
def view(folder):
    return spillcache.open(folder, budget_gb=0.002)


def ids(batches, stop=None):
    found = []
    for batch in itertools.islice(batches, stop):
        assert torch.equal(batch["x"][:, -1], batch["id"].float())
        found.append(batch["id"].tolist())
    return found


def through(loader, workers, kind=DataLoader, **options):
    context = {"multiprocessing_context": "fork"} if workers else {}
    return kind(loader, batch_size=None, num_workers=workers, **context | options)


def epoch_of(view, epoch, workers=0, passes=0):
    """The pass that comes after so many others."""
    loader = view.loader(32, shuffle=True)
    loader.set_epoch(epoch)
    for _ in range(passes):
        next(iter(loader))
    return ids(through(loader, workers))


def check_epoch(view, count, size, ranks, workers, shuffle, drop_last, stop):
    def make(rank):
        options = {
            "shuffle": shuffle,
            "seed": stop,
            "drop_last": drop_last,
            "rank": rank,
            "world_size": ranks,
        }
        return view.take(slice(count)).loader(size, **options)

    if not drop_last and count % ranks and (size == 1 or count < ranks):
        with pytest.raises(ValueError, match="Pass drop_last=True" if count > ranks else "Use fewer ranks"):
            make(0)
        return
    seen = []
    for rank in range(ranks):
        loader, resumed = make(rank), make(rank)
        loader.set_epoch(3)
        whole = ids(through(loader, workers))
        assert (
            len(whole)
            == len(loader)
            == (count // (size * ranks) if drop_last else -(-count // (size * ranks)))
        )
        assert all(len(batch) == size for batch in (whole if drop_last else whole[:-2]))
        assert all(0 < len(batch) <= size for batch in whole)
        seen += itertools.chain(*whole)

        taken = stop % (len(whole) + 1)
        if not workers:
            loader.set_epoch(3)
            assert ids(iter(loader), taken) == whole[:taken]
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict(taken if workers else None))))
        assert ids(through(resumed, workers)) == whole[taken:]
    kept = count - count % (size * ranks) if drop_last else count
    assert len(set(seen)) == len(seen) == kept
    assert shuffle or seen == list(range(kept))


EPOCHS = {
    "count": st.integers(0, 30) | st.integers(200, COUNT),
    "shuffle": st.sampled_from([True, True, False]),
    "drop_last": st.sampled_from([False, False, True]),
    "stop": st.integers(0, 1000),
}


@settings(max_examples=50)
@given(size=st.integers(1, 9) | st.integers(10, 150), ranks=st.integers(1, 5), **EPOCHS)
@example(
    count=13, size=4, ranks=3, shuffle=True, drop_last=False, stop=1
)  # one sample for three last batches
def test_each_sample_comes_once_and_a_resumed_epoch_equals_an_unbroken_one(view, **case):
    check_epoch(view, workers=0, **case)


@settings(max_examples=5)
@given(size=st.integers(8, 80), ranks=st.integers(1, 2), workers=st.integers(1, 3), **EPOCHS)
@example(count=COUNT, size=17, ranks=2, workers=3, shuffle=True, drop_last=False, stop=11)
@example(count=441, size=8, ranks=1, workers=3, shuffle=True, drop_last=False, stop=30)
@example(count=100, size=8, ranks=1, workers=2, shuffle=False, drop_last=False, stop=3)
def test_so_it_is_with_workers(view, **case):
    check_epoch(view, **case)


def test_the_shuffle_follows_seed_and_epoch_and_mixes_all_of_the_data(view):
    first = epoch_of(view, 0)
    assert first == ids(view.loader(32, shuffle=True))
    assert epoch_of(view, 1) != first != ids(view.loader(32, shuffle=True, seed=1)) != epoch_of(view, 1)
    assert np.median([np.ptp(batch) for batch in first]) > 0.7 * COUNT
    assert (np.diff(np.concatenate(first)) == 1).mean() < 0.05


@pytest.mark.parametrize(
    ("workers", "options"), [(0, {}), (2, {}), (2, {"persistent_workers": True})], ids=str
)
def test_each_pass_has_a_new_order_and_a_resumed_run_has_the_same_ones(view, workers, options):
    def start():
        loader = view.loader(32, shuffle=True)
        return loader, through(loader, workers, **options)

    (loader, batches), passes = start(), []
    for number in range(3):
        torch.manual_seed(0)  # from which workers get their seeds
        passes.append(ids(batches))
        assert sorted(itertools.chain(*passes[-1])) == list(range(COUNT))
        assert all(not set(map(frozenset, passes[-1])) & set(map(frozenset, each)) for each in passes[:-1])
        if number == 1:
            state = loader.state_dict(batches=5)
    loader.set_epoch(0)
    assert ids(batches) == passes[0]

    loader, batches = start()
    loader.load_state_dict(state)
    assert [ids(batches), ids(batches)] == [passes[1][5:], passes[2]]


def test_passes_count_on_whoever_makes_them_and_an_unused_iterator_is_none(view):
    loader = view.loader(32, shuffle=True)
    for passes, workers in enumerate([2, 3, 0, 2]):
        iter(loader)
        assert ids(through(loader, workers)) == epoch_of(view, 0, workers, passes)


def test_a_stray_pass_never_makes_ranks_overlap(view):
    first, second = (view.loader(16, shuffle=True, rank=rank, world_size=2) for rank in range(2))
    next(iter(first))
    shares = [set(itertools.chain(*ids(loader))) for loader in (first, second)]
    assert sorted([*shares[0], *shares[1]]) == list(range(COUNT))
    first.set_epoch(1)
    assert 0.3 < len(shares[0] & set(itertools.chain(*ids(first)))) / len(shares[0]) < 0.7


def test_drop_last_leaves_out_other_samples_in_each_pass():
    view = in_ram({"id": np.arange(100)})
    loaders = [view.loader(8, shuffle=True, drop_last=True, rank=rank, world_size=2) for rank in range(2)]
    passes = [torch.cat([batch["id"] for each in loaders for batch in each]).tolist() for _ in range(4)]
    assert all(len(set(seen)) == len(seen) == 96 for seen in passes)
    assert len(set(itertools.chain(*passes))) == 100


def test_a_state_from_after_a_loop_goes_on_with_the_next_pass_and_one_from_within_with_none(view):
    def resumed(state):
        loader = view.loader(32, shuffle=True)
        loader.load_state_dict(state)
        assert loader.state_dict() == state | {"workers": 0}
        return loader

    loader = view.loader(32, shuffle=True)
    *_, within = (loader.state_dict() for _ in loader)
    after, following = loader.state_dict(), ids(loader)
    assert ids(resumed(after)) == following
    loader = resumed(within)
    assert [ids(loader), ids(loader)] == [[], following]
    for state in within, after:
        (loader := resumed(state)).set_epoch(0)
        assert ids(loader) == []
        (loader := resumed(state)).set_epoch(1)
        assert ids(loader) == epoch_of(view, 1)


def test_a_state_that_was_stored_with_a_format_1_cache_goes_on_as_it_would_have(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    view = spillcache.open(tmp_path / "one_part.zarr", budget_gb=0.002).take(np.arange(900) % 12)
    options = {"batch_size": 7, "shuffle": True, "seed": 5, "rank": 1, "world_size": 2, "drop_last": False}
    loader = view.loader(keys=["compressible", "odd/A"], **options)
    place = {"run_rows": 28, "epoch": 3, "batch": 40, "workers": 1, "window_rows": 202, "worker": None}
    loader.load_state_dict({"cache": "1b54680b9eeb2791", "view": "2e1d447f7f792edc"} | options | place)
    rest = [batch["odd"]["A"].tolist() for batch in loader]
    assert rest[0] == [203, 207, 207, 207, 206, 205, 206]
    assert zlib.crc32(str(rest).encode()) == 3745417665


def test_a_state_outlives_a_field_that_is_added_beside_its_own(folder, view, path):
    loader = view.loader(32, shuffle=True)
    whole = ids(loader)
    spillcache.add_fields(shutil.copytree(folder, path), {"heavy": np.ones((COUNT, 9000), np.float32)})
    resumed = spillcache.open(path).loader(32, keys=["id", "x"], shuffle=True)
    resumed.load_state_dict(loader.state_dict(5))
    assert ids(resumed) == whole[5:]


def test_the_default_device_is_not_the_loaders(view):
    with torch.device("meta"), torch.inference_mode():
        loader = view.loader(32, shuffle=True)
        batches = list(loader)
    assert ids(batches) == epoch_of(view, 0)
    assert ids(through(loader, 1)) == epoch_of(view, 0, passes=1)


def test_even_one_chunk_is_dealt_anew_in_each_epoch():
    loader = in_ram({"id": np.arange(100)}).loader(8, shuffle=True, drop_last=True, world_size=2)
    seen = set()
    for epoch in range(16):
        loader.set_epoch(epoch)
        seen.update(torch.cat([batch["id"] for batch in loader]).tolist())
    assert len(seen) == 100


def test_ranks_need_not_have_the_same_budget_or_workers(folder, view):
    first = view.loader(16, shuffle=True, world_size=2)
    second = spillcache.open(folder).loader(16, shuffle=True, rank=1, world_size=2)
    assert sorted(itertools.chain(*ids(through(first, 2)), *ids(second))) == list(range(COUNT))
    with pytest.raises(ValueError, match="rank 0, whose view had another budget"):
        second.load_state_dict(first.state_dict(3))


def test_a_state_fits_any_rank_any_budget_and_a_moved_cache(folder, view, path):
    first, second, resumed = (view.loader(16, shuffle=True, rank=rank, world_size=2) for rank in (0, 1, 1))
    whole = ids(first)
    resumed.load_state_dict(first.state_dict(5))
    assert ids(resumed) == ids(second)[5:]

    moved = spillcache.open(shutil.copytree(folder, path)).loader(16, shuffle=True, world_size=2)
    moved.load_state_dict(first.state_dict(5))
    assert ids(moved) == whole[5:]
    moved.set_epoch(0)
    assert (own := ids(moved))[5:] != whole[5:]
    smaller = view.loader(16, shuffle=True, world_size=2)
    smaller.load_state_dict(moved.state_dict(5))
    assert ids(smaller) == own[5:]


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}], ids=str)
def test_workers_follow_set_epoch_and_use_a_state_once(view, options):
    loader = view.loader(32, shuffle=True)
    batches = through(loader, 2, **options)
    zero, one = epoch_of(view, 0, 2), epoch_of(view, 1, 2)
    assert sorted(itertools.chain(*one)) == list(range(COUNT))
    assert ids(batches, 3) == zero[:3]
    with pytest.raises(RuntimeError, match=r"state_dict\(batches=step \+ 1\)"):
        loader.state_dict()
    state = loader.state_dict(batches=3)

    loader.set_epoch(1)
    assert loader.state_dict()["batch"] == 0
    assert ids(batches) == one

    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert ids(batches, 4) == zero[3:7]
    loader.load_state_dict(loader.state_dict(batches=4))
    assert ids(batches) == zero[7:]
    assert ids(batches) == epoch_of(view, 0, 2, passes=1)
    assert ids(loader) == epoch_of(view, 0, passes=2)


def test_spawned_persistent_workers_follow_the_loader_too(view):
    loader = view.loader(32, shuffle=True)
    batches = through(loader, 1, multiprocessing_context="spawn", persistent_workers=True)
    assert ids(batches, 5) == epoch_of(view, 0)[:5]
    state = loader.state_dict(batches=5)
    loader.set_epoch(1)
    assert ids(batches) == epoch_of(view, 1)
    loader.load_state_dict(state)
    assert ids(batches) == epoch_of(view, 0)[5:]


@pytest.mark.parametrize(
    ("workers", "options"), [(0, {}), (2, {}), (2, {"persistent_workers": True})], ids=str
)
def test_a_stateful_dataloader_resumes_within_an_epoch_and_after_it(view, workers, options):
    def run(state, epochs):
        loader = view.loader(32, shuffle=True)
        batches, found, states = through(loader, workers, StatefulDataLoader, **options), [], []
        batches.load_state_dict(state)
        for epoch in epochs:
            loader.set_epoch(epoch)
            for batch in batches:
                found += ids([batch])
                states.append(copy.deepcopy(batches.state_dict()))
        return found, states, batches.state_dict()

    first, states, finished = run({}, [1])
    second = epoch_of(view, 2, workers)
    assert first == epoch_of(view, 1, workers)
    rest, later, _ = run(states[4], [1, 2])
    assert rest == first[5:] + second
    assert run(later[2], [1])[0] == first[8:]
    assert run(finished, [2])[0] == second


def test_other_workers_cannot_finish_a_shuffled_epoch_but_can_an_ordered_one(view):
    loader = view.loader(32, shuffle=True)
    batches = through(loader, 2, persistent_workers=True)
    ids(batches, 1)
    ids(loader, 3)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="at most one worker, and this pass has 2 workers"):
        ids(batches)
    assert ids(loader) == epoch_of(view, 0, passes=1)[3:]
    assert ids(batches) == epoch_of(view, 0, 2, passes=2)

    loader = view.loader(32)
    whole = ids(loader)
    loader.load_state_dict(loader.state_dict(3))
    assert ids(through(loader, 2)) == whole[3:]
    assert ids(through(loader, 3)) == whole


class Late(IterableDataset):
    """Worker 1 begins a pass only when it is let."""

    def __init__(self, loader):
        self.loader, self.let = loader, multiprocessing.get_context("fork").Event()

    def __iter__(self):
        if get_worker_info().id:
            self.let.wait()
        yield from self.loader


def test_workers_never_mix_two_epochs(view):
    late = Late(view.loader(32, shuffle=True))
    batches = through(late, 2, persistent_workers=True)

    def with_a_late_call(epoch):
        late.let.clear()
        running = iter(batches)
        first = next(running)
        late.loader.set_epoch(epoch)
        late.let.set()
        return ids(itertools.chain([first], running))

    assert with_a_late_call(1) == epoch_of(view, 0, 2)
    with pytest.raises(RuntimeError, match="Call set_epoch and load_state_dict before"):
        with_a_late_call(2)


def test_copies_of_a_loader_go_their_own_ways(view):
    loader = view.loader(32, shuffle=True)
    batches = through(loader, 1, persistent_workers=True)
    ids(batches, 1)
    for other in copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)):
        others = through(other, 1, persistent_workers=True)
        ids(others, 1)
        other.set_epoch(1)
        assert ids(others) == epoch_of(view, 1)
    assert ids(batches) == epoch_of(view, 0, passes=1)


def test_a_forked_copy_goes_its_own_way_without_torchs_threads(view):
    """Once the parent has used them, they would hang the child."""
    loader, threads = view.loader(32, shuffle=True), torch.get_num_threads()
    batches = through(loader, 1, persistent_workers=True)
    ids(batches, 1)
    child = multiprocessing.get_context("fork").Process(target=loader.set_epoch, args=[2], daemon=True)
    torch.set_num_threads(2)
    try:
        torch.ones(10**6).add_(1)
        child.start()
    finally:
        torch.set_num_threads(threads)
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert ids(batches) == epoch_of(view, 0, passes=1)


def test_a_loaded_state_brings_its_epoch_and_another_epoch_drops_it(view):
    loader, resumed = view.loader(32, shuffle=True), view.loader(32, shuffle=True)
    loader.set_epoch(4)
    whole = ids(loader)
    resumed.load_state_dict(state := loader.state_dict(6))
    assert resumed.state_dict() == state
    assert (ids(resumed), ids(resumed)) == (whole[6:], epoch_of(view, 4, passes=1))
    resumed.load_state_dict(state)
    resumed.set_epoch(5)
    assert ids(resumed) == epoch_of(view, 5)


def test_without_workers_the_epoch_may_be_set_until_the_first_batch(view):
    loader = view.loader(32, shuffle=True)
    batches = through(loader, 0, StatefulDataLoader)
    batches.state_dict()  # which makes the iterator
    loader.set_epoch(2)
    assert ids(batches) == epoch_of(view, 2)

    loader.load_state_dict(loader.state_dict(5))
    running = iter(loader)
    loader.set_epoch(2)
    assert ids(running, 1) == epoch_of(view, 2)[5:6]
    assert loader.state_dict(1) == loader.state_dict()


def test_ranks_read_each_chunk_about_once_and_a_resume_reads_only_what_is_left(path, reads):
    data = {"x": noise(4000, 384), "tokens": list(noise(4000, 2, 20))}
    store(path, data, 1000, index=np.random.default_rng(0).permutation(4000), chunks={"x": (10, 384)})

    def read_by(skipped=0, **options):
        loader = spillcache.open(path, budget_gb=0.002).loader(20, keys=["x"], **options)
        next(iter(loader)) if skipped else None
        loader.load_state_dict(loader.state_dict(skipped))
        reads.clear()
        assert sum(1 for _ in loader) == len(loader) - skipped
        return reads.nbytes / data["x"].nbytes

    assert 0.8 < read_by(shuffle=True) < 1.1
    assert 0.2 < read_by(shuffle=True, rank=1, world_size=4) < 0.3
    assert read_by(180, shuffle=True) < 0.3


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Every kind of field, written in a random order by two ranks."""
    path, rng = tmp_path_factory.mktemp("mixed") / "preds.zarr", np.random.default_rng(0)
    for rank, index in enumerate(np.split(rng.permutation(120), 2)):
        data = {
            "id": index,
            "half": noise(60, 3, dtype=BFLOAT16, seed=rank),
            "tokens": [noise(at % 7, 900, seed=at) for at in index],
            "name": [f"sample {at}" for at in index],
        }
        with spillcache.SpillCache(path, rank=rank, world_size=2) as cache:
            append_all(cache, data, 20, index)
    return spillcache.open(path, budget_gb=0.002)


VIEWS = {
    "as written": lambda v: v,
    "taken": lambda v: v.take(np.random.default_rng(0).integers(120, size=150)),
    "assigned": lambda v: v.assign({"more": {"twice": v["tokens"] * 2, "half": v["half"] + 1}}),
    "exploded": lambda v: v.explode(["tokens"]),
    "exploded and taken": lambda v: v.explode(["tokens"]).take(slice(None, None, -3)),
    "concatenated": lambda v: spillcache.concatenate([v.take(slice(70, None)), v]),
}


@pytest.mark.filterwarnings("ignore:these rows were written in another order")
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_batches_of_any_view_are_what_collate_gives(mixed, name, shuffle):
    def make(rank):
        view = VIEWS[name](mixed)
        view = view.assign({"place": np.arange(view.num_samples)})
        return view, view.loader(16, shuffle=shuffle, rank=rank, world_size=2)

    seen = []
    for rank in range(2):
        view, loader = make(rank)
        for batch in loader:
            seen += (places := batch["place"].tolist())
            assert_same_tree(batch, view.collate(view.samples[places]))
        resumed = pickle.loads(pickle.dumps(make(rank)[1]))
        resumed.load_state_dict(loader.state_dict(len(loader) - 1))
        assert_same_tree(list(resumed), [batch])
    assert sorted(seen) == list(range(view.num_samples))


def test_keys_tuples_and_bare_fields(mixed):
    assert list(next(iter(mixed.loader(4, keys=["tok*", "name"])))) == ["tokens", "tokens_mask", "name"]
    for batch, expected in [
        ((np.arange(2), None), (torch.arange(2), None)),
        (np.arange(2), torch.arange(2)),
        (
            spillcache.Rows([np.array([7]), np.array([8, 9])]),
            {"output": torch.tensor([[7, 0], [8, 9]]), "output_mask": torch.tensor([[1, 0], [1, 1]]).bool()},
        ),
    ]:
        with spillcache.SpillCache() as cache:
            cache.append(batch)
        assert_same_tree(list(cache.view().loader(2)), [expected])


def test_a_state_from_anything_else_is_refused_and_changes_nothing(mixed, view):
    def refused(loader, state, message):
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(state)
        assert loader.state_dict()["batch"] == 0

    loader = mixed.loader(8, shuffle=True)
    next(iter(loader))
    state = loader.state_dict()
    refused(view.loader(8, shuffle=True), state, "another cache")
    refused(mixed.loader(9, shuffle=True), state, "batch_size=8, and this one has 9")
    refused(mixed.loader(8), state, "shuffle=True, and this one has False")
    refused(mixed.loader(8, shuffle=True, keys=["id"]), state, "other keys")
    for key, value in {"world_size": 2, "seed": 1, "drop_last": True}.items():
        refused(mixed.loader(8, shuffle=True, **{key: value}), state, f"{key}=.*, and this one has {value}")
    refused(
        mixed.loader(8, shuffle=True), through(loader, 0, StatefulDataLoader).state_dict(), "lacks 'cache'"
    )
    refused(mixed.loader(8, shuffle=True), state | {"worker": 1}, "worker 1 alone")

    tokens, (a, b) = mixed.explode(["tokens"]), (mixed.take(slice(at, at + 60)) for at in (0, 60))
    for one, other in [
        (a, b),
        (mixed.take([1, 5, 6]), mixed.take([1, 5, 7])),
        (tokens.take(slice(50)), tokens.take(slice(50, 100))),
        (spillcache.concatenate([a, b]), spillcache.concatenate([b, a])),
    ]:
        refused(other.loader(8), one.loader(8).state_dict(), "another view")


def test_bad_arguments_are_named(view):
    for options, error, message in [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank must be less than world_size=2"),
        ({"rank": "all"}, ValueError, "rank must be an integer or 'auto'"),
        ({"rank": "auto", "world_size": 2}, ValueError, "finds 1 in the process group"),
        ({"keys": ["y"]}, KeyError, "'y' matches no per-sample field"),
        ({"keys": []}, ValueError, "needs fields with a row for each sample"),
    ]:
        with pytest.raises(error, match=message):
            view.loader(**{"batch_size": 4} | options)
    loader = view.loader(100)
    with pytest.raises(ValueError, match="no pass has begun"):
        loader.state_dict(2)
    with pytest.raises(ValueError, match="batch must be at most an epoch's 6, got 7"):
        loader.load_state_dict(loader.state_dict() | {"batch": 7})
    ids(loader)
    loader.load_state_dict(loader.state_dict(4))
    ids(loader)
    with pytest.raises(ValueError, match="at most the 2 that this pass has, got 6"):
        loader.state_dict(6)


def test_passes_keep_the_budget_where_some_rows_are_far_larger_and_torch_comes_late(path):
    with spillcache.SpillCache(path, budget_gb=0.05) as cache:
        for number in range(24):
            length = 100 if 2 <= number < 6 else 1
            tokens = spillcache.Rows([np.ones((length, 100), np.float32)] * 500)
            cache.append({"tokens": tokens, "text": ["text" * 40 * length] * 500, "x": np.ones((500, 400))})
    setup = """
        view = spillcache.open(sys.argv[1], budget_gb=0.016)
        assert "torch" not in sys.modules
        import warnings
        warnings.filterwarnings("ignore", ".*passes over the data")  # a window of large rows is read in parts
        view.loader(1)
    """
    work = """
        for loader in view.loader(32), view.loader(32, shuffle=True), view.explode(["tokens"]).loader(
            512, keys=["tokens", "_sample"], shuffle=True
        ):
            assert sum(1 for _ in loader) == len(loader)
    """
    assert peak_growth_gb(setup, work, path) < 0.016 + SLACK_GB


@pytest.mark.filterwarnings("ignore:.*passes over the data")
@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_beyond_the_budget_are_announced_and_never_read_ahead(path, shuffle):
    with spillcache.SpillCache(path) as cache:
        for length in [1] * 3 + [10_000] * 2 + [1] * 30:  # so that most rows say nothing of the large ones
            audio = spillcache.Rows([np.ones(length, np.float32)] * 20)
            cache.append({"tokens": spillcache.Rows([np.arange(100), np.arange(99)] * 10), "audio": audio})
    view = spillcache.open(path, budget_gb=0.008).explode(["tokens"])
    loader = (view.take(slice(6000, 9000)) if shuffle else view).loader(1000, shuffle=shuffle)
    tracemalloc.start()
    try:
        with pytest.warns(spillcache.BudgetWarning, match="a batch of this loader takes 50") as warned:
            count = sum(map(len, map(operator.itemgetter("audio"), loader)))
        peak_gb = tracemalloc.get_traced_memory()[1] / 1e9
    finally:
        tracemalloc.stop()
    assert count == (3000 if shuffle else view.num_samples)
    assert sum("a batch" in str(each.message) for each in warned) == 1
    assert peak_gb < 0.008 + 0.04 + 0.05  # the budget, one batch's rows, and those with their mask
