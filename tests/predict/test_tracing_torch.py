"""A row gets an index only if it is that sample's, whatever the collate function and the sampler do."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import spillcache
from spillcache import SchemaError, StaleCacheError

X = torch.arange(8.0)
LENGTHS = [3, 9, 2, 5, 4, 4, 7, 1, 6, 2, 3, 8, 2]
TEXTS = [100 * at + torch.arange(1, 1 + length) for at, length in enumerate(LENGTHS)]


def predict(loader, path=None, step=lambda _, batch: batch, **options):
    return spillcache.predict(None, loader, path, step=step, progress=False, **options)


def pad(texts, **options):
    return pad_sequence(texts, batch_first=True, **options)


def longest_first(texts):
    return sorted(texts, key=len, reverse=True)


def masked(texts):
    ids = pad(texts)
    return {"ids": ids.masked_fill((torch.rand(ids.shape) < 0.3) & (ids % 100 != 1), -1), "mask": ids != 0}


def popping(texts):
    return torch.stack([texts.pop(0)[:1] for _ in range(len(texts))])


def flat(texts):
    return torch.cat(texts), torch.tensor([0, *map(len, texts)]).cumsum(0)


def first(batch):
    return batch[:, 0]


# Each is a collate function, and what reads each row's first token from its batch.
KEEPING = {
    "padding": (pad, first),
    "left padding": (
        lambda t: pad([x.flip(0) for x in t]).flip(1),
        lambda b: b.masked_fill(b == 0, 9999).amin(1),
    ),
    "time-major": (pad_sequence, lambda b: b[0]),
    "cut to the shortest": (lambda t: torch.stack([x[: min(map(len, t))] for x in t]), first),
    "a list": (list, lambda b: [int(x[0]) for x in b]),
    "an object": (lambda t: SimpleNamespace(ids=pad(t), places=torch.arange(len(t))), lambda b: b.ids[:, 0]),
    "text": (lambda t: [str(int(x[0])) for x in t], lambda b: list(map(int, b))),
    "random masks": (masked, lambda b: b["ids"][:, 0]),
    "noise": (lambda t: pad(t)[:, :1] + torch.rand(len(t), 1) / 2, lambda b: b[:, 0].long()),
    "end to end": (flat, lambda b: b[0][b[1][:-1]]),
    "packed": (lambda t: pack_sequence(t, enforce_sorted=False), lambda b: pad_packed_sequence(b)[0][0]),
    "it empties its list": (popping, first),
    "squeezed": (lambda t: pad(t)[:, :1].squeeze(), lambda b: b.reshape(-1)),
}
UNDONE = ["padding", "left padding", "time-major", "a list", "an object", "text", "end to end", "squeezed"]
FIRSTS = [int(text[0]) for text in TEXTS]


def run(collate, read, size=4, **options):
    torch.manual_seed(0)
    loader = DataLoader(TEXTS, size, shuffle=True, collate_fn=collate)
    return predict(loader, step=lambda _, batch: read(batch), **options)["output"][:].tolist()


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", KEEPING)
def test_a_collate_that_keeps_the_order_passes(name, size):
    assert run(*KEEPING[name], size) == FIRSTS


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("move", [longest_first, lambda t: t[::-1], lambda t: random.sample(t, len(t))])
@pytest.mark.parametrize("name", KEEPING)
def test_a_collate_that_reorders_is_undone_or_refused(name, move, size):
    collate, read = KEEPING[name]
    random.seed(0)
    try:
        found = run(lambda texts: collate(move(texts)), read, size)
    except SchemaError:
        assert name not in UNDONE
    else:
        assert found == FIRSTS


@pytest.mark.parametrize("move", [list, lambda rows: rows[::-1], lambda rows: sorted(rows, key=sum)])
@pytest.mark.parametrize("scale", [lambda x: 1, lambda x: x.std(0)], ids=["centred", "standardized"])
def test_a_collate_that_uses_the_batchs_statistics_is_refused_if_it_reorders(move, scale):
    def collate(rows):
        x = torch.stack(move(rows))
        return (x - x.mean(0)) / scale(x), torch.arange(len(x))

    loader = DataLoader(torch.randn(24, 6, generator=torch.Generator().manual_seed(0)), 6, collate_fn=collate)
    if move is list:
        assert predict(loader)["0"][:].tolist() == torch.cat([x for x, _ in loader]).tolist()
    else:
        with pytest.raises(SchemaError, match="reorders the samples"):
            predict(loader)


def test_a_collate_that_adds_the_old_places_is_refused_since_the_model_may_use_them():
    def collate(texts):
        order = torch.tensor(list(map(len, texts))).argsort(descending=True)
        return pad(texts)[order], order.argsort()

    def read(batch):
        return batch[0][batch[1], 0]

    with pytest.raises(SchemaError, match="old places"):
        run(collate, read)
    assert run(collate, read, check=False) == FIRSTS


@pytest.mark.parametrize(
    "refill",
    [
        lambda rows: (kept := [x for x in rows if x is not None]) + kept[: len(rows) - len(kept)],
        lambda rows: [rows[0] if x is None else x for x in rows],
        lambda rows: [X[random.randrange(8)] if x is None else x for x in rows],
        lambda rows: [x for x in rows if x is not None],
    ],
    ids=["at the end", "in place", "with any other", "not at all"],
)
def test_a_collate_that_drops_a_sample_is_refused(path, refill):
    loader = DataLoader(
        [None if x == 5 else x for x in X], 4, collate_fn=lambda rows: torch.stack(refill(rows))
    )
    with pytest.raises(SchemaError, match=r"\[4, 5, 6, 7\].*drops a sample.*index=None"):
        predict(loader, path)
    assert spillcache.open(path, partial=True)["output"][:].tolist() == [0, 1, 2, 3]


def test_a_placeholder_for_a_missing_sample_keeps_its_place():
    def collate(rows):
        return torch.tensor([-1.0 if x is None else x for x in rows])

    view = predict(DataLoader([0.0, None, 2.0, None], 3, collate_fn=collate))
    assert view["output"][:].tolist() == [0, -1, 2, -1]


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_sorting_collate_is_undone_in_a_worker_and_after_resuming(path):
    loader = DataLoader(TEXTS, 4, shuffle=True, num_workers=1, collate_fn=lambda t: pad(longest_first(t)))
    for max_batches in 2, None:
        view = predict(loader, path, lambda _, batch: first(batch), mode="a", max_batches=max_batches)
    assert view["output"][:].tolist() == FIRSTS


def test_trying_a_collate_changes_neither_its_random_numbers_nor_its_count():
    class Counting:
        count = 0

        def __call__(self, rows):
            self.count += 1
            return {"x": torch.stack(rows), "noise": torch.rand(len(rows)) + self.count}

    def noise(check):
        torch.manual_seed(0)
        return predict(DataLoader(X, 3, collate_fn=Counting()), check=check)["noise"][:].tolist()

    assert noise(check=True) == noise(check=False)


def test_a_collate_that_keeps_the_order_costs_one_more_call_for_most_batches():
    calls = []
    predict(DataLoader(torch.arange(80), 8, collate_fn=lambda rows: calls.append(1) or default_collate(rows)))
    assert len(calls) == 10 + 8 + 9  # the batches, the first one's samples, and the others rotated


@pytest.mark.parametrize("stop", [None, 1])
def test_a_sampler_that_repeats_samples_with_augmentation_is_refused(path, stop):
    torch.manual_seed(0)
    loader = DataLoader(X[:4], 4, sampler=[*range(4)] * 3)
    options = {"step": lambda _, x: x + torch.rand(len(x)) / 10, "mode": "a"}
    if stop:
        predict(loader, path, max_batches=stop, **options)
    with pytest.raises(SchemaError, match="index=None"):
        predict(loader, path, **options)
    assert not spillcache.open(path, partial=True).complete
    assert predict(loader, index=None, **options).num_samples == 12


def test_one_id_on_different_samples_is_refused():
    with pytest.raises(SchemaError, match="7"):
        predict([{"x": X[:3], "id": [7, 7, 9]}], index="id")


def share(dataset, rank, size=2):
    return DataLoader(dataset, size, sampler=DistributedSampler(dataset, 2, rank, shuffle=False))


@pytest.mark.parametrize("index", ["auto", "id"])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_samplers_padding_stays_out_of_per_batch_values(path, size, index):
    dataset = [{"loss": loss, "id": at} for at, loss in enumerate([10.0, 1.0, 1.0, 1.0, 1.0])]
    for rank in range(2):
        predict(share(dataset, rank, size), path, lambda _, batch: batch["loss"].mean(), index=index)
    assert spillcache.open(path).batch_mean("output") == pytest.approx(2.8)


def test_batch_mean_skips_a_batch_that_came_twice_and_refuses_one_with_padding(path):
    for rank, batches in enumerate([[[0, 1], [2]], [[2], [3, 4]], [[5, 0]]]):
        if rank == 2:
            assert spillcache.open(path, partial=True).batch_mean("output") == 2
        with spillcache.SpillCache(path, rank=rank, world_size=3) as cache:
            for index in batches:
                cache.append(X[index].mean(), index=index)
    with pytest.raises(ValueError, match="padding"):
        spillcache.open(path).batch_mean("output")


class Augmented:
    def __init__(self, order):
        self.order = order

    def __len__(self):
        return len(self.order)

    def __getitem__(self, at):
        return {"x": self.order[at], "flip": random.random() < 0.5}


def test_ranks_that_list_their_data_in_other_orders_are_refused(path):
    predict(share(Augmented(X), 0), path)
    with pytest.raises(StaleCacheError, match="other data: the input 'x' of sample 0"):
        predict(share(Augmented(X[[1, 0, 3, 2, 5, 4, 7, 6]]), 1), path)
    predict(share(Augmented(X), 1), path)
    assert spillcache.open(path)["x"][:].tolist() == X.tolist()


def test_ranks_that_shuffle_a_data_set_each_or_all_go_through_the_same_are_refused(tmp_path):
    predict(DataLoader(X[:4], 2, shuffle=True), tmp_path / "own", rank=0, world_size=2)
    with pytest.raises(StaleCacheError, match="data set of its own"):
        predict(DataLoader(X[4:7], 2, shuffle=True), tmp_path / "own", rank=1, world_size=2)
    predict(DataLoader(X, 2), tmp_path / "same", rank=0, world_size=2)
    with pytest.raises(ValueError, match="stored twice"):
        predict(DataLoader(X, 2), tmp_path / "same", rank=1, world_size=2)


def test_a_retried_share_without_an_index_does_not_finish_the_cache(path):
    options = {"index": None, "num_samples": 8, "world_size": 3}
    for rank, rows in enumerate([X[:4], X[4:]]):
        predict(DataLoader(rows, 2), path, rank=rank, **options)
    with pytest.raises(SchemaError, match="at most num_samples=8"):
        predict(DataLoader(X[4:], 2), path, rank=2, **options)
    assert spillcache.open(path, partial=True)["output"][:].tolist() == X.tolist()


def test_a_rank_with_other_weights_is_refused_before_it_commits(path):
    def run(rank, seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(1, 1)
        spillcache.predict(lambda x: model(x), share(X[:, None], rank), path, progress=False)

    run(0, 0)
    with pytest.raises(StaleCacheError, match="other weights"):
        run(1, 1)
    run(1, 0)
    assert spillcache.open(path).num_samples == 8
