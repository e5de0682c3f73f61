"""Resuming cuts a batch only where it is plain which values have a row for each sample."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import spillcache
from tests.support import assert_same_bits

NUMBERS = torch.arange(24.0)


def predict(model, loader, path, **options):
    return spillcache.predict(model, loader, path, mode="a", fingerprint="f", progress=False, **options)


def images(size):
    return [([torch.full((3, 4, 4), n) for n in batch.tolist()],) for batch in NUMBERS.split(size)]


def means(batch):
    return torch.stack([image.mean() for image in batch])


class Graphs:
    def __init__(self, x):
        self.x = x


class Dealt(IterableDataset):
    def __iter__(self):
        return iter(NUMBERS[get_worker_info().id :: 2])


@pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("loader", "model"),
    [
        (images, means),
        (lambda size: [Graphs(x) for x in NUMBERS.split(size)], lambda batch: batch.x),
        (lambda size: [x.repeat(5, 1) for x in NUMBERS.split(size)], lambda x: x[0]),
        (lambda size: DataLoader(Dealt(), size, num_workers=2), torch.clone),
    ],
    ids=["images", "objects", "time-major", "dealt by workers"],
)
def test_batches_that_cannot_be_counted_resume_only_at_their_first_size(path, loader, model):
    predict(model, loader(3), path, max_batches=3)
    with pytest.raises(spillcache.StaleCacheError, match="batch size"):
        predict(model, loader(4), path)
    assert_same_bits(
        predict(model, loader(3), path)["output"],
        torch.cat([model(batch[0] if isinstance(batch, tuple) else batch) for batch in loader(3)]),
    )


def test_an_input_that_all_samples_share_is_never_cut(path):
    def loader(size):
        return [{"x": x, "shared": torch.arange(4.0), "id": x.long()} for x in NUMBERS.split(size)]

    def model(x, shared):
        return x * shared.sum()

    predict(model, loader(2), path, index="id", max_batches=1)
    assert_same_bits(predict(model, loader(4), path, index="id")["output"], NUMBERS * 6)


def test_a_model_that_is_left_to_train_resumes_from_its_first_weights(path):
    batches = NUMBERS[:, None].split(4)
    predict(nn.BatchNorm1d(1), batches, path, model_mode="keep", max_batches=2)
    assert predict(nn.BatchNorm1d(1), batches, path, model_mode="keep").num_samples == 24


def test_a_list_of_samples_with_one_channel_is_not_taken_for_one_sample(path):
    clips = [torch.full((1, 5), n) for n in NUMBERS.tolist()]
    options = {"step": lambda _, batch: means(batch), "index": None}
    predict(None, DataLoader(clips, 1, collate_fn=list), path, max_batches=3, **options)
    with pytest.raises(spillcache.StaleCacheError, match="batch size"):
        predict(None, DataLoader(clips, 4, collate_fn=list), path, **options)


def test_batches_of_two_sizes_are_never_counted(path):
    def dropping(x):
        return x[x != 9]

    predict(dropping, NUMBERS.split(2), path, max_batches=2)
    predict(dropping, NUMBERS.split(8), path, max_batches=2)
    with pytest.raises(spillcache.StaleCacheError, match="batch size"):
        predict(dropping, NUMBERS.split(2), path)


@pytest.mark.parametrize("model", [torch.clone, lambda x: x[:1]], ids=["samples", "batches"])
def test_a_loader_that_ends_before_what_is_stored_does_not_finish_the_cache(path, model):
    predict(model, iter(NUMBERS.split(4)), path, max_batches=4)
    with pytest.raises(spillcache.StaleCacheError, match="short of"):
        predict(model, iter(NUMBERS[:8].split(4)), path)
    assert not spillcache.open(path, partial=True).complete
