"""`predict` takes order and ranks from the loader's sampler, and resumes by sample."""

import multiprocessing

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    default_collate,
)

import spillcache
from spillcache import IncompleteCacheError, StaleCacheError
from tests.support import assert_same_bits

RESUME = {"mode": "a", "fingerprint": "numbers"}
UNCHECKED = {**RESUME, "check": False}

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create:UserWarning"),
]


class Numbers(Dataset):
    """Sample i is the number i. It counts its loads, also those in forked workers."""

    def __init__(self, length=23):
        self.loads = multiprocessing.get_context("fork").Array("i", length)

    def __len__(self):
        return len(self.loads)

    def __getitem__(self, i):
        with self.loads.get_lock():
            self.loads[i] += 1
        return {"x": torch.tensor([float(i)]), "id": i}


class Triple(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(3.0))
        self.register_buffer("bias", torch.tensor(0.0))
        self.seen = []

    def forward(self, x):
        self.seen += x[:, 0].int().tolist()
        return {"y": x * self.weight + self.bias}


def predict(loader, path, model=None, **options):
    return spillcache.predict(model or Triple(), loader, path, progress=False, **options)


def assert_predicted(view, ids):
    assert_same_bits(view["y"], 3 * np.array(ids, np.float32)[:, None])


def share(dataset, rank, world_size, batch_size=4, **options):
    return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, world_size, rank, **options))


def workers(count, **options):
    return {"num_workers": count, "multiprocessing_context": "fork", **options}


LOADERS = {
    "in order": lambda data: DataLoader(data, 4),
    "shuffled": lambda data: DataLoader(data, 4, shuffle=True),
    "a list as sampler": lambda data: DataLoader(data, 5, sampler=list(range(23))[::-1]),
    "uneven batches": lambda data: DataLoader(data, batch_sampler=[[22], [*range(5, 22)], [4, 0, 2], [3, 1]]),
    "one worker": lambda data: DataLoader(data, 4, shuffle=True, **workers(1, prefetch_factor=1)),
    "deep prefetch": lambda data: DataLoader(data, 2, shuffle=True, **workers(3, prefetch_factor=5)),
    "persistent": lambda data: DataLoader(data, 2, shuffle=True, **workers(2, persistent_workers=True)),
    "first come": lambda data: DataLoader(data, 1, shuffle=True, **workers(3, in_order=False)),
    "a world of one": lambda data: share(data, 0, 1),
}


@pytest.mark.parametrize("name", LOADERS)
def test_any_loader_gives_data_set_order(path, name):
    data = Numbers()
    view = predict(LOADERS[name](data), path, keep=["id"])
    assert_predicted(view, range(23))
    assert list(view.index) == list(view["id"]) == list(range(23))
    assert list(data.loads) == [1] * 23
    assert spillcache.open(path).complete


@pytest.mark.parametrize("name", LOADERS)
def test_resuming_loads_and_computes_no_stored_sample_but_those_of_four_batches(path, name):
    loader = LOADERS[name](Numbers())
    first = predict(loader, path, max_batches=len(loader) - 1, **RESUME)
    batches = [set((batch["y"][:, 0] / 3).tolist()) for batch in first.batches]
    assert not first.complete

    data, model = Numbers(), Triple()
    assert_predicted(predict(LOADERS[name](data), path, model, **RESUME), range(23))
    skipped = [batch for batch in batches[1:-1] if not batch <= set(model.seen)]
    assert len(skipped) == max(len(batches) - 4, 0)
    stored = set().union(*skipped)
    assert sorted(model.seen) == [i for i in range(23) if i not in stored]
    assert list(data.loads) == [int(i not in stored) for i in range(23)]


def test_the_loader_is_left_as_it_was(path):
    loader = DataLoader(Numbers(), 4, **workers(1, persistent_workers=True))
    next(iter(loader))
    predict(loader, path, max_batches=2, **RESUME)
    assert_predicted(predict(loader, path, **RESUME), range(23))
    assert torch.cat([batch["id"] for batch in loader]).tolist() == list(range(23))


def test_a_finished_cache_returns_after_the_check_alone(path):
    predict(DataLoader(Numbers(), 4), path, **RESUME)
    data, model = Numbers(), Triple()
    assert_predicted(predict(DataLoader(data, 9), path, model, **UNCHECKED), range(23))
    assert model.seen == []
    assert not any(data.loads)
    assert_predicted(predict(DataLoader(data, 9), path, model, **RESUME), range(23))
    assert (
        sorted(model.seen)
        == np.flatnonzero(data.loads).tolist()
        == [*range(4), *range(8, 12), *range(16, 23)]
    )


def test_a_crash_in_the_model_loses_no_finished_batch(path):
    def crash(module, args, output):
        if 13 in module.seen:
            raise torch.OutOfMemoryError

    model = Triple()
    model.register_forward_hook(crash)
    with pytest.raises(torch.OutOfMemoryError):
        predict(DataLoader(Numbers(), 4), path, model, **RESUME)
    model = Triple()
    assert_predicted(predict(DataLoader(Numbers(), 2), path, model, **RESUME), range(23))
    assert model.seen == [0, 1, 10, 11, 6, 7, *range(12, 23)]  # the check keeps to the smaller batch size


@pytest.mark.parametrize(("length", "world_size"), [(5, 2), (23, 4), (2, 5)])
def test_a_padding_sampler_gives_each_sample_once_and_in_order(path, length, world_size):
    for rank in range(world_size):
        assert predict(share(Numbers(length), rank, world_size), path) is None
    assert_predicted(spillcache.open(path), range(length))


def test_ranks_come_from_a_sampler_inside_a_batch_sampler(path):
    data = Numbers()
    for rank in range(2):
        sampler = BatchSampler(DistributedSampler(data, 2, rank), 3, drop_last=False)
        assert predict(DataLoader(data, batch_sampler=sampler), path) is None
    assert_predicted(spillcache.open(path), range(23))


def test_ranks_may_be_given_for_a_sampler_of_your_own(path):
    for rank, ids in enumerate([range(9, 23), range(9)]):
        with pytest.raises((IncompleteCacheError, spillcache.CacheNotFoundError)):
            spillcache.open(path)
        assert predict(DataLoader(Numbers(), 4, sampler=ids), path, rank=rank, world_size=2) is None
    assert_predicted(spillcache.open(path), range(23))


def test_a_rank_that_contradicts_the_sampler_is_refused(path):
    with pytest.raises(ValueError, match="rank"):
        predict(share(Numbers(), 0, 2), path, rank=1, world_size=2)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 2)])
def test_resuming_with_another_world_size_and_batch_size(path, before, after):
    for rank in range(before):
        predict(share(Numbers(), rank, before, 2), path, max_batches=rank + 1, **RESUME)
    stored = set(np.asarray(spillcache.open(path, partial=True).index).tolist())

    data, model = Numbers(), Triple()
    for rank in range(after):
        predict(share(data, rank, after, 5, seed=1), path, model, **UNCHECKED)
    assert_predicted(spillcache.open(path), range(23))
    assert set(model.seen) == set(np.flatnonzero(data.loads).tolist()) == set(range(23)) - stored


def test_drop_last_finishes_at_the_end_of_the_loader(path):
    assert_predicted(predict(DataLoader(Numbers(), 4, drop_last=True), path), range(20))
    assert spillcache.open(path).complete


def test_drop_last_drops_the_same_samples_after_resuming(path):
    predict(DataLoader(Numbers(), 4, drop_last=True), path, max_batches=2, **RESUME)
    assert_predicted(predict(DataLoader(Numbers(), 7, drop_last=True), path, **RESUME), range(21))


def test_a_sampler_that_drops_samples_finishes_when_every_rank_has_ended(path):
    loaders = [share(Numbers(), rank, 3, drop_last=True) for rank in range(3)]
    for loader in loaders[:2]:
        predict(loader, path, **RESUME)
    predict(loaders[2], path, max_batches=1, **RESUME)
    with pytest.raises(IncompleteCacheError, match=r"ranks?\D*2"):
        spillcache.open(path)
    predict(loaders[2], path, **RESUME)
    assert_predicted(spillcache.open(path), sorted(i for loader in loaders for i in loader.sampler))


def test_a_sampler_over_some_samples_gives_their_positions_in_the_data_set(path):
    view = predict(DataLoader(Numbers(), 2, sampler=SubsetRandomSampler([17, 3, 9])), path)
    assert list(view.index) == [3, 9, 17]
    assert_predicted(spillcache.open(path), [3, 9, 17])


def test_a_subset_reads_in_its_own_order(path):
    view = predict(DataLoader(Subset(Numbers(), [17, 3, 9]), 2, shuffle=True), path)
    assert list(view.index) == [0, 1, 2]
    assert_predicted(spillcache.open(path), [17, 3, 9])


def test_a_sample_that_is_drawn_again_with_the_same_values_reads_once(path):
    predict(DataLoader(Numbers(5), 2, sampler=[4, 1, 4, 1, 1]), path)
    assert_predicted(spillcache.open(path), [1, 4])


def drop_fives_and_sort(samples):
    return default_collate(sorted((s for s in samples if s["id"] % 5), key=lambda s: -s["id"]))


def test_a_key_of_the_batch_is_the_index_when_collate_sorts_and_drops(path):
    kept = [i for i in range(23) if i % 5]
    predict(
        DataLoader(Numbers(), 4, collate_fn=drop_fives_and_sort), path, index="id", max_batches=2, **RESUME
    )
    model = Triple()
    predict(DataLoader(Numbers(), 6, collate_fn=drop_fives_and_sort), path, model, index="id", **RESUME)
    assert_predicted(spillcache.open(path), kept)
    checked = [4, 3, 2, 1, 11, 9, 8, 7, 6]
    assert model.seen[: len(checked)] == checked
    assert sorted(model.seen[len(checked) :]) == [i for i in kept if i >= 8]


def test_a_collate_that_drops_samples_cannot_use_the_samplers_indices(path):
    with pytest.raises(spillcache.SchemaError, match="index"):
        predict(DataLoader(Numbers(), 4, collate_fn=drop_fives_and_sort), path)


def test_without_an_index_rows_stay_in_the_loaders_order(path):
    view = predict(DataLoader(Numbers(), 2, sampler=[4, 1, 4]), path, index=None)
    assert view.index is None
    assert_predicted(view, [4, 1, 4])


def test_a_plain_iterable_resumes_after_the_stored_samples_with_another_batch_size(path):
    predict(iter(DataLoader(Numbers(), 4)), path, max_batches=2, **RESUME)
    model = Triple()
    assert_predicted(predict(iter(DataLoader(Numbers(), 5)), path, model, **RESUME), range(23))
    assert model.seen == list(range(23))  # the check takes the first batch, and what is stored of the last


def test_resuming_unchecked_needs_a_fingerprint(path):
    with pytest.raises(ValueError, match="fingerprint"):
        predict(DataLoader(Numbers(), 4), path, mode="a", check=False)
    assert not path.exists()


@pytest.mark.parametrize("max_batches", [2, None], ids=["unfinished", "finished"])
@pytest.mark.parametrize("tensor", ["weight", "bias"])
def test_a_cache_is_stale_once_the_models_weights_have_changed(path, tensor, max_batches):
    model = Triple()
    count = predict(DataLoader(Numbers(), 4), path, model, max_batches=max_batches, **RESUME).num_samples
    getattr(model, tensor).data += 1e-6
    with pytest.raises(StaleCacheError, match="weights"):
        predict(DataLoader(Numbers(), 4), path, model, **RESUME)
    assert_predicted(spillcache.open(path, partial=True), range(count))


@pytest.mark.parametrize(
    ("length", "change"),
    [
        (22, {}),
        (23, {"fingerprint": "other numbers"}),
        (23, {"keep": ["id"]}),
        (23, {"model_mode": "dropout"}),
        (23, {"fields": {"y": spillcache.Field(dtype="float16")}}),
    ],
    ids=str,
)
def test_a_cache_is_stale_once_the_data_or_what_is_stored_has_changed(path, length, change):
    predict(DataLoader(Numbers(), 4), path, max_batches=2, **RESUME)
    with pytest.raises(StaleCacheError):
        predict(DataLoader(Numbers(length), 4), path, **{**RESUME, **change})
    assert_predicted(spillcache.open(path, partial=True), range(8))


def test_wrappers_and_tuning_options_do_not_make_a_cache_stale(path):
    predict(DataLoader(Numbers(), 4), path, max_batches=2, **RESUME)
    view = predict(DataLoader(Numbers(), 4), path, nn.DataParallel(Triple()), budget_gb=0.1, **RESUME)
    assert_predicted(view, range(23))


def test_a_run_begun_without_a_fingerprint_resumes_with_one_and_then_holds_to_it(path):
    predict(DataLoader(Numbers(), 4), path, max_batches=1)
    changed = Triple()
    changed.bias += 1
    with pytest.raises(StaleCacheError):
        predict(DataLoader(Numbers(), 4), path, changed, **RESUME)
    predict(DataLoader(Numbers(), 4), path, max_batches=1, **RESUME)
    with pytest.raises(StaleCacheError):
        predict(DataLoader(Numbers(), 4), path, mode="a", fingerprint="letters")
    assert_predicted(predict(DataLoader(Numbers(), 4), path, **RESUME), range(23))


def test_ranks_begun_without_a_fingerprint_resume_in_a_smaller_world(path):
    for rank in range(3):
        predict(share(Numbers(), rank, 3), path, max_batches=1)
    for rank in range(2):
        predict(share(Numbers(), rank, 2), path, **RESUME)
    assert_predicted(spillcache.open(path), range(23))


def test_ranks_with_different_weights_do_not_open(path):
    changed = Triple()
    changed.bias += 1
    predict(share(Numbers(), 0, 2), path)

    def finish():
        predict(share(Numbers(), 1, 2), path, changed)
        spillcache.open(path)

    with pytest.raises(StaleCacheError):
        finish()


def test_tensors_serve_as_index_and_as_the_question_to_pending(path):
    with spillcache.SpillCache(path) as cache:
        with pytest.raises(spillcache.SchemaError, match="integer"):
            cache.append(torch.ones(2), index=torch.ones(2))
        cache.append(torch.tensor([2, 0]), index=torch.tensor([2, 0], dtype=torch.int32))
    with spillcache.SpillCache(path, mode="a") as cache:
        assert_same_bits(cache.pending(torch.arange(4)), np.array([1, 3]))
        assert cache.pending(DistributedSampler(range(6), 2, 0, shuffle=False)) == [4]
        assert list(cache.view()["output"]) == [0, 2]


def test_ranks_may_differ_in_running_statistics_and_resume_from_either(path):
    def normed(mean):
        model = nn.BatchNorm1d(1)
        model.running_mean += mean / 100  # after training under DDP they differ a little
        return model

    options = {**RESUME, "step": lambda model, batch: model(batch["x"])}
    for rank in range(2):
        predict(share(Numbers(), rank, 2), path, normed(rank), max_batches=1, **options)
    with pytest.raises(StaleCacheError, match="statistics"):
        predict(share(Numbers(), 1, 2), path, normed(7), **options)
    for rank in range(2):
        predict(share(Numbers(), rank, 2), path, normed(0), **options)
    assert spillcache.open(path).num_samples == 23


def test_a_finished_cache_takes_the_samples_of_another_sampler(path):
    predict(DataLoader(Numbers(), 2, sampler=[0, 1, 2]), path, **RESUME)
    view = predict(DataLoader(Numbers(), 2, sampler=[2, 5, 6]), path, **RESUME)
    assert view.index.tolist() == [0, 1, 2, 5, 6]


def test_a_loader_with_an_iter_of_its_own_gives_data_set_order(path):
    class Prefetching(DataLoader):
        def __iter__(self):
            return iter(list(super().__iter__()))

    assert_predicted(predict(Prefetching(Numbers(), 4, shuffle=True), path), range(23))


def test_merge_refuses_other_weights_and_remembers_its_own(tmp_path):
    changed = Triple()
    changed.bias += 1
    for name, rows, model in (
        ("a", range(10), None),
        ("b", range(10, 23), None),
        ("c", range(10, 23), changed),
    ):
        predict(DataLoader(Numbers(), 4, sampler=rows), tmp_path / name, model, **RESUME)
    with pytest.raises(StaleCacheError, match="weights"):
        spillcache.merge([tmp_path / "a", tmp_path / "c"], tmp_path / "merged")
    spillcache.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "merged")
    with pytest.raises(StaleCacheError, match="weights"):
        predict(DataLoader(Numbers(), 4), tmp_path / "merged", changed, **RESUME)
