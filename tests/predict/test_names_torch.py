"""`predict` with names as its index: the cache grows, and the result is the listed samples in their order."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import spillcache
from spillcache import IncompleteCacheError, SchemaError, StaleCacheError
from tests.support import files_in


class Files:
    """A sample is the number in its name."""

    def __init__(self, numbers):
        self.numbers, self.loaded = list(numbers), []
        self.names = [f"dir/é {number}.txt" for number in self.numbers]

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, at):
        self.loaded.append(self.numbers[at])
        return {"x": torch.tensor(float(self.numbers[at])), "name": self.names[at]}


def double(x):
    return 2 * x


def predict(files, path, index=None, rank=None, model=double, loading=None, **options):
    sampler = None if rank is None else DistributedSampler(files, 2, rank)
    loader = DataLoader(files, 2, sampler=sampler, **loading or {})
    index = files.names if index is None else index
    return spillcache.predict(model, loader, path, index=index, mode="a", progress=False, **options)


def assert_holds(view, numbers):
    assert view.index.tolist() == Files(numbers).names
    assert view["output"][:].tolist() == [2 * number for number in numbers]


def test_a_later_list_may_add_drop_and_reorder(path):
    assert_holds(predict(Files(range(8)), path), range(8))
    files = Files([9, 7, 6, 5, 8, 3, 2, 0])
    assert_holds(predict(files, path), files.numbers)
    # The first and the last batch that are still whole, and then the new files.
    assert files.loaded == [2, 3, 6, 7, 9, 8]
    assert_holds(spillcache.open(path), [*range(8), 9, 8])


def test_a_shuffled_run_that_stops_early_returns_what_it_has_in_the_lists_order(path):
    files = Files(range(9, 0, -1))
    first = predict(files, path, loading={"shuffle": True}, max_batches=2)
    assert not first.complete
    assert_holds(first, sorted(files.loaded, reverse=True))
    assert_holds(predict(files, path, loading={"shuffle": True}), files.numbers)


def test_a_file_that_fails_can_be_deleted_and_the_run_resumed(path):
    def failing(x):
        return double(x) if 5 not in x else 1 / 0

    with pytest.raises(ZeroDivisionError):
        predict(Files(range(8)), path, model=failing)
    with pytest.raises(IncompleteCacheError):
        spillcache.open(path)
    predict(Files([0, 1, 2, 3, 4, 6, 7]), path, model=failing)
    assert_holds(spillcache.open(path), [0, 1, 2, 3, 4, 6, 7])


@pytest.mark.parametrize("index", [None, "name"], ids=["a list", "a key"])
def test_ranks_grow_a_cache(path, index):
    for rank in range(2):
        predict(Files(range(5)), path, index, rank)
    grown = [7, *range(5), 6, 5, 8]
    for rank in range(2):
        assert predict(Files(grown), path, index, rank) is None
        if index is None and rank == 0:
            with pytest.raises(IncompleteCacheError):
                spillcache.open(path)
    assert_holds(spillcache.open(path).loc(Files(grown).names), grown)
    assert spillcache.open(path).num_samples == 9


def test_ranks_follow_a_list_that_drops_and_reorders_in_a_world_of_any_size(path):
    predict(Files(range(6)), path)
    for numbers in [9, 5, 4, 8, 1, 0, 7], [7, 0, 10, 11]:
        predict(Files(numbers), path, rank=1, max_batches=0)
        for rank in range(2):
            predict(Files(numbers), path, rank=rank)
        assert_holds(spillcache.open(path).loc(Files(numbers).names), numbers)
    assert_holds(spillcache.open(path), [*range(6), 9, 8, 7, 10, 11])
    assert_holds(predict(Files([12, 3, 9]), path), [12, 3, 9])


@pytest.mark.parametrize("indices", [[None, "name", None], ["name", None, "name"]], ids=["a list", "a key"])
def test_names_may_come_in_a_list_one_time_and_in_the_batch_the_next(path, indices):
    for count, index in zip([3, 5, 8], indices, strict=True):
        assert_holds(predict(Files(range(count)), path, index), range(count))


def test_embeddings_grow_and_an_added_field_catches_up(path):
    def model(x):
        return x[:, None] * torch.tensor([3.0, 4.0])

    for numbers in range(5), [7, *range(1, 7)]:
        emb = predict(files := Files(numbers), path, model=model)
        assert emb.loc(files.names[:1])["output"][:].tolist() == [[3 * numbers[0], 4 * numbers[0]]]
        norms = np.sqrt((emb["output"] ** 2).lazy.sum(axis=1))
        added = spillcache.add_fields(path, {"norm": norms}, resume=True)
        assert added.loc(files.names)["norm"][:].tolist() == [5 * number for number in numbers]


def test_ranks_grow_a_cache_by_position(path):
    for count in 10, 20:
        predict(Files(range(count)), path, "auto", 0)
        with pytest.raises(IncompleteCacheError):
            spillcache.open(path)
        predict(Files(range(count)), path, "auto", 1)
        assert spillcache.open(path)["output"][:].tolist() == list(range(0, 2 * count, 2))


def test_names_in_the_batches_of_a_stream_grow_a_cache(path):
    def run(numbers):
        batches = iter(DataLoader(Files(numbers), 3))
        return spillcache.predict(double, batches, path, index="name", mode="a", progress=False)

    run(range(4))
    assert_holds(run([5, 0, 1, 4, 2, 3]), [0, 1, 2, 3, 5, 4])


@pytest.mark.parametrize("index", [None, "name"], ids=["a list", "a key"])
def test_another_model_is_refused_by_the_samples_name(path, index):
    predict(Files(range(4)), path, index)
    with pytest.raises(StaleCacheError, match=r"field 'output', sample 'dir/é \d.txt'"):
        predict(Files(range(6)), path, index, model=lambda x: 3 * x)
    assert_holds(spillcache.open(path), range(4))


def test_a_list_of_only_new_names_needs_a_fingerprint(path):
    predict(Files(range(4)), path)
    with pytest.raises(StaleCacheError, match="fingerprint"):
        predict(Files([8, 9]), path)
    assert_holds(predict(Files([8, 9]), path, fingerprint="double"), [8, 9])


def test_integers_are_names_too_and_need_no_path():
    view = predict(Files([30, 10, 20]), None, np.array([30, 10, 20]))
    assert (view.index.tolist(), view["output"][:].tolist()) == ([30, 10, 20], [60, 20, 40])


def test_a_loader_that_leaves_out_listed_samples_is_refused(path):
    with pytest.raises(ValueError, match=r"lists 5 samples, and the loader draws 4.*drop_last"):
        predict(Files(range(5)), path, loading={"drop_last": True})
    assert not path.exists()


def test_an_empty_list_and_a_cache_that_lost_every_sample_need_no_fingerprint(path):
    predict(Files(range(4)), path)
    assert predict(Files([]), path).num_samples == 0
    max(file for file in (path / "output").iterdir() if file.name != "zarr.json").unlink()
    spillcache.repair(path)
    assert_holds(predict(Files(range(4)), path), range(4))


@pytest.mark.parametrize(
    ("names", "error", "match"),
    [
        (["a", "b", "a"], ValueError, "'a' at places 0 and 2"),
        (["a", "b"], ValueError, "3 samples, got 2"),
        (["a", 1, "c"], TypeError, "1 at place 1"),
        ([1, 2, 3], SchemaError, "a string.*got 1"),
    ],
)
def test_a_bad_list_shows_the_offender_and_changes_nothing(path, names, error, match):
    predict(Files(range(3)), path)
    files = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    with pytest.raises(error, match=match):
        predict(Files(range(3)), path, names)
    assert {file: file.read_bytes() for file in path.rglob("*") if file.is_file()} == files


def test_a_list_needs_a_loader_that_shows_its_samples(path):
    with pytest.raises(TypeError, match="map-style"):
        spillcache.predict(double, [torch.ones(2)], path, index=["a", "b"])


@pytest.mark.parametrize("named", [True, False])
def test_tasks_of_any_scheduler_write_their_shares(path, named):
    files = Files(range(7))
    for number, share in enumerate([[4, 5, 6], [0, 1, 2, 3], [4, 5, 6]]):
        loader = DataLoader(files, 2, sampler=share)
        options = {"index": files.names if named else "auto", "mode": "a", "rank": "any", "progress": False}
        assert spillcache.predict(double, loader, path, **options) is None
        assert spillcache.open(path, partial=True).complete == (number > 0)
    assert spillcache.open(path)["output"][:].tolist() == list(range(0, 14, 2))


@pytest.mark.parametrize(
    ("change", "match"),
    [({"seed": 1}, "other weights"), ({"step": lambda model, x: -model(x)}, "field 'output'")],
    ids=["weights", "step"],
)
def test_a_task_with_another_model_is_refused_before_it_writes(path, change, match):
    def task(share, seed=0, **options):
        torch.manual_seed(seed)
        loader = DataLoader(torch.arange(8.0)[:, None], 2, sampler=share)
        spillcache.predict(
            torch.nn.Linear(1, 3), loader, path, mode="a", rank="any", progress=False, **options
        )

    task(range(4))
    files = files_in(path)
    with pytest.raises(StaleCacheError, match=match):
        task(range(4, 8), **change)
    assert files_in(path) == files
    task(range(4, 8))
    assert spillcache.open(path).num_samples == 8


@pytest.mark.parametrize("index", ["auto", list("abcdefgh")], ids=["positions", "names"])
@pytest.mark.parametrize("sign", [1, -1], ids=["the same step", "another step"])
def test_tasks_that_start_together_check_one_another(path, sign, index):
    """The other task starts, and stores its first batch, while this one computes its own."""
    model, data, calls = torch.nn.Linear(1, 3), torch.arange(8.0)[:, None], []

    def task(share, step):
        loader = DataLoader(data, 2, sampler=share)
        spillcache.predict(model, loader, path, step=step, index=index, mode="a", rank="any", progress=False)

    def plain(model, x):
        calls.append(spillcache.open(path, partial=True).num_samples if calls else 0)
        return model(x)

    def overtaken(model, x):
        if not calls:
            task(range(4), plain)
        return sign * model(x)

    if sign < 0:
        with pytest.raises(StaleCacheError, match="field 'output'"):
            task(range(4, 8), overtaken)
        assert spillcache.open(path, partial=True).num_samples == 4
    task(range(4, 8), overtaken if sign > 0 else lambda model, x: model(x))
    assert calls == [0, 2]
    torch.testing.assert_close(spillcache.open(path).torch()["output"][:], model(data).detach())
