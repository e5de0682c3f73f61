"""`predict` takes indices from torchdata's and Accelerate's loaders, and guesses none."""

import itertools
from collections import OrderedDict

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    random_split,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from tqdm import tqdm

import spillcache
from spillcache import StaleCacheError
from tests.integrations.ranks import run_on_two_ranks
from tests.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*use of fork", "ignore:This DataLoader will create", "ignore:'set_vital' is deprecated"
)

X = torch.arange(8.0)
RESUME = {"mode": "a", "fingerprint": "f"}


def predict(loader, path=None, model=torch.clone, **options):
    return spillcache.predict(model, loader, path, progress=False, **options)


def stored(path):
    return spillcache.open(path)["output"][:].tolist()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(X)


LOADERS = {
    "stateful": lambda **options: StatefulDataLoader(X, 2, **options),
    "stateful, with a worker": lambda **options: StatefulDataLoader(X, 2, num_workers=1, **options),
    "prepared": lambda **options: prepare_data_loader(DataLoader(X, 2, **options)),
    "both": lambda **options: prepare_data_loader(DataLoader(X, 2, **options), use_stateful_dataloader=True),
}


@pytest.mark.parametrize("name", LOADERS)
def test_shuffled_samples_read_in_order_and_resume(path, name):
    assert_same_bits(predict(LOADERS[name](shuffle=True))["output"], X)
    assert predict(LOADERS[name](shuffle=True), path, max_batches=2, **RESUME).num_samples == 4
    assert_same_bits(predict(LOADERS[name](shuffle=True), path, **RESUME)["output"], X)


def restored(make, num_batches):
    first, second = make(), make()
    assert len(list(itertools.islice(first, num_batches))) == num_batches
    second.load_state_dict(first.state_dict())
    return second


@pytest.mark.parametrize("name", ["stateful", "both"])
@pytest.mark.parametrize("done", [1, 2])
def test_a_restored_state_loses_no_sample(path, name, done):
    predict(LOADERS[name](), path, max_batches=1, **RESUME)
    assert_same_bits(predict(restored(LOADERS[name], done), path, **RESUME)["output"], X)


def test_a_restored_stream_goes_back_for_its_index_and_is_refused_without_one(tmp_path):
    def make():
        return StatefulDataLoader(Stream(), 2, collate_fn=lambda rows: [torch.stack(rows).long()])

    for name, index in ("keyed", 0), ("counted", "auto"):
        predict(make(), tmp_path / name, max_batches=1, index=index, **RESUME)
    predict(restored(make, 2), tmp_path / "keyed", index=0, **RESUME)
    assert stored(tmp_path / "keyed") == X.tolist()
    with pytest.raises(StaleCacheError, match="Nothing was stored"):
        predict(iter(restored(make, 2)), tmp_path / "counted", **RESUME)


def test_skipped_batches_leave_the_cache_unfinished(path):
    predict(LOADERS["prepared"](), path, max_batches=1, **RESUME)
    assert not predict(skip_first_batches(LOADERS["prepared"](), 2), path, **RESUME).complete


def test_a_finished_shuffle_that_dropped_its_last_batch_stays_as_it_is(path):
    for _ in range(3):
        assert (
            predict(StatefulDataLoader(X, 5, shuffle=True, drop_last=True), path, **RESUME).num_samples == 5
        )


def test_a_new_run_goes_on_from_a_restored_state():
    assert_same_bits(predict(restored(LOADERS["stateful"], 1))["output"], X[2:])


def test_torchdatas_distributed_sampler_gives_the_ranks(path):
    for rank in range(3):
        predict(StatefulDataLoader(X, 2, sampler=StatefulDistributedSampler(X, 3, rank)), path)
    assert stored(path) == X.tolist()


def two_patches(rows):
    return torch.stack(rows).repeat_interleave(2)


def test_a_collate_that_changes_the_count_names_index_none():
    for collate in two_patches, lambda rows: rows[0][None]:
        loader = DataLoader(X, 2, collate_fn=collate)
        with pytest.raises(spillcache.SchemaError) as refusal:
            predict(loader)
        assert "index=None" in str(refusal.value)
        assert_same_bits(predict(loader, index=None)["output"], torch.cat(list(loader)))


@pytest.mark.parametrize("name", ["stateful", "prepared"])
def test_a_run_that_was_begun_without_an_index_goes_on_without(path, name):
    predict(LOADERS[name](collate_fn=two_patches), path, max_batches=1, index=None, **RESUME)
    view = predict(LOADERS[name](collate_fn=two_patches), path, **RESUME)
    assert_same_bits(view["output"], X.repeat_interleave(2))


def test_keys_that_are_no_positions_need_index_none():
    loader = StatefulDataLoader({"a": X[0], "b": X[1]}, 2, sampler=["b", "a"])
    with pytest.raises(TypeError, match="index=None"):
        predict(loader)
    assert predict(loader, index=None)["output"][:].tolist() == [1, 0]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_ranks_with_a_data_set_each_keep_their_samples(path, kind):
    for rank, share in enumerate(X.split(4)):
        predict(kind(share, 2), path, rank=rank, world_size=2)
    assert stored(path) == X.tolist()


@pytest.mark.parametrize("index", [None, 1, "auto"])
def test_ranks_with_a_data_set_each_may_have_uneven_shares(path, index):
    for rank, share in enumerate(X.split(5)):
        loader = DataLoader([(x, int(x)) for x in share], 2)
        predict(loader, path, index=index, rank=rank, world_size=2)
    assert stored(path) == X.tolist()


def test_prepared_loaders_give_their_ranks_and_no_padding(path):
    seen = []
    for rank in range(2):
        loader = prepare_data_loader(DataLoader(X[:5], 2), num_processes=2, process_index=rank)
        predict(loader, path, lambda x: seen.append(x.tolist()) or {"output": x, "loss": x.mean()})
    assert stored(path) == X[:5].tolist()
    assert seen == [[0, 1], [4], [2, 3], [1, 2]]  # the last is all padding: it runs, and is discarded
    assert spillcache.open(path).batch_mean("loss") == 2


def test_a_loader_that_is_dealt_twice_is_refused(path):
    loader = DataLoader(X, 2, sampler=DistributedSampler(X, 2, 0))
    with pytest.raises(ValueError, match="twice"):
        predict(prepare_data_loader(loader, num_processes=2, process_index=0), path)


@pytest.mark.parametrize(
    "wrapped",
    [lambda split: split, lambda split: Subset(split, range(6)), lambda split: ConcatDataset([split])],
)
def test_a_run_resumes_only_on_the_same_random_split(path, wrapped):
    def split(seed):
        return random_split(X, [6, 2], torch.Generator().manual_seed(seed))[0]

    predict(DataLoader(wrapped(split(0)), 2), path, max_batches=1, **RESUME)
    with pytest.raises(StaleCacheError, match="'output', sample"):
        predict(DataLoader(wrapped(split(1)), 2), path, **RESUME)
    predict(DataLoader(wrapped(split(0)), 2), path, **RESUME)
    assert stored(path) == split(0).indices


def test_what_the_outputs_carry_and_cannot_be_stored_is_refused_beside_keep():
    def model(x):
        outputs = OrderedDict(y=x)
        outputs.classes = ["cat", "dog", "bird"]
        return outputs

    with pytest.raises(spillcache.SchemaError, match="classes"):
        predict([(X,)], model=model, keep={"x": 0})
    assert list(predict([(X,)], model=model, keep={"x": 0}, exclude=["classes"])) == ["y", "x"]


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


class OwnIter(StatefulDataLoader):
    def __iter__(self):
        yield from super().__iter__()


HIDDEN = {
    "a subclass": lambda **options: OwnIter(X, 2, **options),
    "a wrapper": lambda **options: Prefetcher(Prefetcher(DataLoader(X, 2, **options))),
    "a progress bar": lambda **options: tqdm(DataLoader(X, 2, **options), disable=True),
    "an iterator": lambda **options: iter(DataLoader(X, 2, **options)),
    "a generator": lambda **options: (batch for batch in DataLoader(X, 2, **options)),
    "a map": lambda **options: map(torch.clone, DataLoader(X, 2, **options)),
    "no batching": lambda **options: DataLoader(X[:, None], None, **options),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_loader_that_shows_no_sampler_is_stored_as_it_comes(name):
    view = predict(HIDDEN[name](sampler=range(7, -1, -1)))
    assert (view.index is None) == (name != "a subclass")
    assert_same_bits(view["output"], X.flip(0) if view.index is None else X)
    assert_same_bits(predict(HIDDEN[name]())["output"], X)


def test_a_loader_that_is_seen_to_shuffle_and_cannot_be_traced_is_refused():
    with pytest.raises(ValueError, match=r"it shuffles.*index=None"):
        predict(HIDDEN["no batching"](shuffle=True))


def test_a_sampler_that_can_be_run_only_once_loses_nothing():
    batches = BatchSampler((i for i in range(7, -1, -1)), 2, drop_last=False)
    assert_same_bits(predict(DataLoader(X, batch_sampler=batches))["output"], X)


def test_two_processes(tmp_path):
    run_on_two_ranks(__name__, tmp_path)
    assert stored(tmp_path / "0-7-False") == X[:7].tolist()


def on_each_rank(folder):
    configurations = [{}, {"split_batches": True}, {"even_batches": False}, {"use_stateful_dataloader": True}]
    for number, configuration in enumerate(configurations):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))
        rank = accelerator.process_index
        torch.manual_seed(rank)  # Accelerate gives every rank the first one's shuffle.
        for length, shuffle in (7, False), (5, True), (1, False):
            path = folder / f"{number}-{length}-{shuffle}"
            for max_batches in 1, None:
                loader = accelerator.prepare(DataLoader(X[:length], 2, shuffle=shuffle))
                assert predict(loader, path, max_batches=max_batches, **RESUME) is None
                accelerator.wait_for_everyone()
            assert stored(path) == X[:length].tolist()

    with pytest.raises(ValueError, match=f"rank {rank} of 2.*world_size=1"):
        predict(accelerator.prepare(DataLoader(X[:7], 2)))
    view = predict(accelerator.prepare(DataLoader(X[:7], 2)), world_size=1)
    assert view["output"][:].tolist() == view.index.tolist() == [[0, 1, 4, 5], [2, 3, 6]][rank]

    for dispatch in True, False:
        accelerator = Accelerator(
            cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch)
        )
        with pytest.raises(ValueError, match=f"share of rank {rank} of 2.*its key as index"):
            predict(accelerator.prepare(DataLoader(Stream(), 2)), folder / f"stream-{dispatch}")
