"""The check on resuming, on toys: honest resumes must pass, and changes must be caught."""

import functools
import logging
import random
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

import spillcache
from spillcache import Field, Rows, StaleCacheError
from tests.fixtures import format_1_runs as runs
from tests.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:This DataLoader will create")

COUNT = 40
X = torch.randn(COUNT + 8, 16, generator=torch.Generator().manual_seed(0))


class Samples:
    def __init__(self, order=range(COUNT), noise=0.0, scale=1.0):
        self.order, self.noise, self.scale = order, noise, scale

    def __len__(self):
        return len(self.order)

    def __getitem__(self, at):
        x = X[self.order[at]] * self.scale + self.noise * torch.randn(16)
        return {"x": x, "id": at}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


class Net(nn.Module):
    def __init__(self, seed=0, dropout=0.0):
        super().__init__()
        self.calls, self.adapter = 0, 0
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.body = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Dropout(dropout), nn.Linear(64, 12))
            self.adapters = nn.ModuleList([nn.Linear(16, 12), nn.Linear(16, 12)])

    def forward(self, x):
        self.calls += 1
        return self.body(x) + self.adapters[self.adapter](x)

    def encode(self, x):
        return self.body(x)


@dataclass(frozen=True)
class Call:
    """A call of `predict`, which can be made with each kind of index."""

    model: Any = Net
    samples: Samples = field(default_factory=Samples)
    batch_size: int = 8
    loading: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    def __call__(self, path, index, **options):
        dataset = self.samples if index in ("auto", "names") else Stream(self.samples)
        index = [f"{at}.txt" for at in range(len(self.samples))] if index == "names" else index
        loader = DataLoader(dataset, self.batch_size, **self.loading)
        options = {"mode": "a", "progress": False, "index": index} | self.options | options
        return spillcache.predict(self.model(), loader, path, **options)


def stepping(step, **others):
    return Call(options={"step": lambda model, batch: step(model, batch["x"]), **others})


def autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x).float()


def padded(multiple):
    def collate(samples):
        rows = [sample["x"].repeat(1 + sample["id"] % 5, 1) for sample in samples]
        x = pad_sequence([*rows, torch.zeros(multiple, 16)], batch_first=True)[:-1]
        return {"x": x, "id": torch.tensor([sample["id"] for sample in samples])}

    return Call(loading={"collate_fn": collate})


def tokens(most):
    """As a causal model's, the first entries of a row do not depend on how many follow."""
    return stepping(
        lambda m, x: Rows(m(x).reshape(-1, 6, 2), mask=(torch.arange(6) < most).repeat(len(x), 1))
    )


def masking(samples):
    batch = default_collate(samples)
    return batch | {"x": batch["x"] * (torch.rand(batch["x"].shape) > 0.05)}


def hidden(seed=0, wrap=lambda net: lambda x: net(x)):
    return Call(lambda: wrap(Net(seed)), options={"inputs": ["x"]})


def with_adapter():
    net = Net()
    net.adapter = 1
    return net


def nudged():
    net = Net()
    net.body[0].bias.data[0] += 1e-6
    return net


def both(call):
    return call, call


PLAIN = Call()
DROPOUT = Call(lambda: Net(dropout=0.1), options={"model_mode": "dropout"})
AUGMENTED = Call(samples=Samples(noise=0.1))
SAMPLED = stepping(lambda m, x: torch.multinomial((20 * m(x)).softmax(1), 6, True), fingerprint="sampled")
TOP = {"fields": {"output": Field(topk=4, dtype="float16")}}
HONEST = {
    "the same call": both(PLAIN),
    "a smaller batch size": (PLAIN, Call(batch_size=3)),
    "a larger batch size": (PLAIN, Call(batch_size=20)),
    "other padding": (padded(0), padded(8)),
    "other padding and batch size": (replace(padded(0), batch_size=2), padded(0)),
    "a worker": (PLAIN, Call(loading={"num_workers": 1})),
    "autocast": (PLAIN, stepping(autocast)),
    "autocast, with an argmax": (
        stepping(lambda m, x: m(x).argmax(1)),
        stepping(lambda m, x: autocast(m, x).argmax(1)),
    ),
    "autocast, with a top k": (Call(options=TOP), stepping(autocast, **TOP)),
    "autocast, with a loss": tuple(
        stepping(lambda m, x, run=run: {"y": run(m, x), "loss": run(m, x).square().mean()})
        for run in (Net.__call__, autocast)
    ),
    "dropout": both(DROPOUT),
    "random augmentation": both(AUGMENTED),
    "augmentation and dropout": both(replace(DROPOUT, samples=AUGMENTED.samples)),
    "sampled tokens": both(SAMPLED),
    "one-sample batches": both(Call(batch_size=1)),
    "one number for each sample": (
        replace(stepping(lambda m, x: m(x)[:, 0]), batch_size=1),
        stepping(lambda m, x: autocast(m, x)[:, 0]),
    ),
    "constant outputs": both(stepping(lambda m, x: torch.ones(len(x), 3))),
    "outputs that depend on the batch": both(stepping(lambda m, x: m(x - x.mean(0)))),
    "text and empty lists": both(
        stepping(lambda m, x: {"text": [f"{v:.2f}" for v in x[:, 0]], "boxes": [[]] * len(x)})
    ),
    "a collate that masks at random": both(Call(loading={"collate_fn": masking})),
    "a lambda for the module": (Call(options={"inputs": ["x"]}), hidden()),
    "more samples at the end": (PLAIN, Call(samples=Samples(range(COUNT + 8)))),
}

SWAPPED = [1, 0, *range(2, COUNT)]
CHANGED = {
    "the data is reordered": (PLAIN, Call(samples=Samples(random.Random(0).sample(range(COUNT), COUNT)))),
    "two samples change places": (PLAIN, Call(samples=Samples(SWAPPED))),
    "the data is shifted by one": (PLAIN, Call(samples=Samples(range(1, COUNT + 1)))),
    "another transform": (PLAIN, Call(samples=Samples(scale=1.2))),
    "step negates": (PLAIN, stepping(lambda m, x: -m(x))),
    "step scales by a tenth": (PLAIN, stepping(lambda m, x: 1.1 * m(x))),
    "step gives fewer features": (PLAIN, stepping(lambda m, x: m(x)[:, :6])),
    "step gives another field": (
        stepping(lambda m, x: {"a": m(x)}),
        stepping(lambda m, x: {"a": m(x), "b": x}),
    ),
    "step gives another loss": tuple(
        stepping(lambda m, x, power=power: {"y": m(x), "loss": m(x).abs().pow(power).mean()})
        for power in (1, 3)
    ),
    "an argmax becomes an argmin": (
        stepping(lambda m, x: m(x).argmax(1)),
        stepping(lambda m, x: m(x).argmin(1)),
    ),
    "another model behind a lambda": (hidden(0), hidden(1)),
    "another model behind a partial": (hidden(0, functools.partial), hidden(1, functools.partial)),
    "one weight moves behind a partial": (
        hidden(),
        replace(hidden(), model=lambda: functools.partial(nudged())),
    ),
    "another adapter": (PLAIN, Call(with_adapter)),
    "another method": (PLAIN, Call(lambda: Net().encode)),
    "tokens are cut shorter": (tokens(8), tokens(3)),
    "tokens are cut longer": (tokens(3), tokens(8)),
    "step adds noise": (PLAIN, stepping(lambda m, x: m(x + 0.3 * torch.randn_like(x)))),
    "dropout is left on": tuple(
        Call(lambda on=on: Net(dropout=0.1).train(on), options={"model_mode": "keep"}) for on in (False, True)
    ),
    "shifted, under dropout": (DROPOUT, replace(DROPOUT, samples=Samples(range(1, COUNT + 1)))),
    "shifted, under augmentation": (AUGMENTED, Call(samples=Samples(range(1, COUNT + 1), noise=0.1))),
}
INDICES = ["auto", "id", None]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("name", HONEST)
def test_an_honest_resume_passes(path, name, index):
    first, second = HONEST[name]
    before = first(path, index, max_batches=3)
    view = second(path, index)
    assert (view.complete, view.num_samples) == (True, len(second.samples))
    for key, rows in before.take(slice(None)).fields.items():
        np.testing.assert_equal(list(view[key][: len(rows)]), list(rows))


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("name", CHANGED)
def test_a_change_is_caught_and_nothing_is_written(path, name, index):
    first, second = CHANGED[name]
    first(path, index, max_batches=3 if len(name) % 2 else None)  # a finished cache is checked too
    files = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    with pytest.raises(StaleCacheError, match=r"field '\w+', (sample|batch) \d|weights|the input 'x'"):
        second(path, index)
    assert {file: file.read_bytes() for file in path.rglob("*") if file.is_file()} == files


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("call", [PLAIN, DROPOUT], ids=["steady", "random"])
def test_a_new_run_has_no_extra_call_and_the_check_at_most_four(path, call, index):
    most = 2 if call is PLAIN and index != "auto" else 4
    net = call.model()
    call = replace(call, model=lambda: net, batch_size=2)
    call(path, index)
    assert net.calls == COUNT // 2
    call(path, index)
    assert net.calls == COUNT // 2 + most


@pytest.mark.parametrize("index", INDICES)
def test_every_rank_runs_as_many_batches_for_the_check(path, index):
    def run(rank, max_batches):
        net, samples = Net(), Samples()
        loader = DataLoader(samples, 4, sampler=DistributedSampler(samples, 3, rank))
        spillcache.predict(net, loader, path, mode="a", index=index, max_batches=max_batches, progress=False)
        return net.calls

    run(0, 3), run(1, 1)
    assert [run(rank, 0) for rank in range(3)] == [4, 4, 4]


class Flipped(Samples):
    def __getitem__(self, at):
        return {"x": X[at].flip(0) if torch.rand(1) < 0.5 else X[at]}


COINS = {
    "for each batch": stepping(lambda m, x: m(x if torch.rand(1) < 0.5 else x.flip(1))),
    "for a lone sample": Call(samples=Flipped(), batch_size=1),
}


@pytest.mark.parametrize("name", COINS)
def test_a_coin_that_falls_alike_in_two_runs_is_no_change(tmp_path, name):
    for seed in range(8):
        torch.manual_seed(seed)
        for max_batches in 3, 1:
            view = COINS[name](tmp_path / str(seed), "names", fingerprint="coin", max_batches=max_batches)
        assert view.num_batches == 4


@pytest.mark.parametrize("batch_size", [1, 4])
def test_an_order_that_keeps_both_ends_in_place_is_caught(path, batch_size):
    Call(batch_size=batch_size)(path, "names")
    order = [*range(4), *range(COUNT - 5, 3, -1), *range(COUNT - 4, COUNT)]
    with pytest.raises(StaleCacheError, match="field 'output'"):
        Call(samples=Samples(order), batch_size=batch_size)(path, "names")


def test_a_field_that_came_from_elsewhere_is_named_with_the_way_out(path, tmp_path):
    call = stepping(lambda m, x: {"output": m(x)})
    view = call(tmp_path / "first", "names")
    view.assign({"norm": np.ones(COUNT)}).save(path)
    with pytest.raises(StaleCacheError, match=r"has the field 'norm'.*select"):
        call(path, "names")
    spillcache.open(path).select(["output"]).save(tmp_path / "copy")
    grown = replace(call, samples=Samples(range(COUNT + 8)))(tmp_path / "copy", "names")
    assert grown.num_samples == COUNT + 8


def test_random_numbers_and_buffers_are_put_back(tmp_path):
    def run(name, **options):
        model = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.1))
        loader = DataLoader(X, 8, shuffle=True, generator=torch.Generator().manual_seed(0))
        options |= {"mode": "a", "fingerprint": "f", "model_mode": "keep", "progress": False}
        torch.manual_seed(1)
        view = spillcache.predict(model, loader, tmp_path / name, **options)
        return view["output"][:], model[0].running_mean, torch.rand(1)

    for name in "ab":
        run(name, max_batches=2)
    for checked, unchecked in zip(run("a"), run("b", check=False), strict=True):
        assert_same_bits(checked, unchecked)


def test_a_seeded_stream_whose_model_also_draws_numbers_resumes(path):
    call = replace(DROPOUT, samples=AUGMENTED.samples)
    call(path, None, max_batches=3)
    torch.manual_seed(0)  # its first batch is then the same, and no other
    assert call(path, None).num_samples == COUNT


@pytest.mark.parametrize("index", INDICES)
def test_outputs_that_are_too_random_need_a_fingerprint(path, index):
    call = stepping(lambda m, x: torch.randn(x.shape), keep=["id"])
    call(path, index, max_batches=2)
    with pytest.raises(StaleCacheError, match=r"too random.*fingerprint="):
        call(path, index)
    assert call(path, index, fingerprint="noise")["id"][:].tolist() == list(range(COUNT))


def test_a_loader_that_offers_no_stored_sample_needs_a_fingerprint(path):
    def run(ids, once=False, **options):
        batches = [{"x": X[[at]], "id": [at]} for at in ids]
        options |= {"mode": "a", "index": "id", "progress": False}
        return spillcache.predict(Net(), iter(batches) if once else batches, path, **options)

    run([20, 21])
    with pytest.raises(StaleCacheError, match=r"none of its stored samples.*fingerprint="):
        run(range(12))
    with pytest.raises(StaleCacheError, match="none of its stored samples"):
        run(range(22), once=True)
    assert run([*range(12), 21]).index.tolist() == [*range(12), 20, 21]
    assert run([30], fingerprint="f").num_samples == 15


def test_a_step_with_state_of_its_own_resumes_unchecked(path):
    counter = iter(range(COUNT))
    call = stepping(lambda m, x: torch.tensor([next(counter) for _ in x]), fingerprint="counting")
    call(path, "auto", max_batches=2)
    assert call(path, "auto", check=False)["output"][:].tolist() == list(range(COUNT))


def test_the_verdict_is_logged(path, caplog):
    PLAIN(path, "auto")
    with caplog.at_level(logging.INFO, "spillcache"):
        PLAIN(path, "auto")
    assert "4 batches were computed again, and gave the stored rows" in caplog.text


@pytest.mark.parametrize(
    "wrap",
    [functools.partial, lambda net: lambda x: net(x), lambda net: lambda x: net.encode(x)],
    ids=["partial", "lambda", "a method in a lambda"],
)
def test_modules_behind_any_callable_run_in_eval_mode(wrap):
    net = Net(dropout=0.5)
    seen = []
    net.body[0].register_forward_pre_hook(lambda *_: seen.append([m.training for m in net.modules()]))
    spillcache.predict(wrap(net), X.split(8), progress=False)
    assert not np.any(seen)
    assert all(module.training for module in net.modules())


def test_a_compiled_module_behind_a_lambda_is_compiled_once(path):
    graphs = []
    net = torch.compile(
        nn.Sequential(nn.Linear(16, 4), nn.Dropout()), backend=lambda g, _: graphs.append(g) or g
    )
    view = spillcache.predict(lambda x: net(x), X.split(8), path, progress=False)
    assert len(graphs) == 1
    assert view["output"][:].all()


@pytest.mark.parametrize("name", ["one_rank", "no_index", "two_ranks"])
def test_an_unfinished_format_1_cache_resumes_if_it_passes_the_check(tmp_path, name):
    path = runs.unpack(tmp_path) / f"{name}.zarr"
    options = {"index": None} if name == "no_index" else {}
    for rank in (0, 1) if name == "two_ranks" else [None]:
        with pytest.raises(StaleCacheError, match="field 'output'"):
            runs.predict(path, runs.loader(rank=rank), step=lambda m, batch: -m(batch[0]), **options)
        runs.predict(path, runs.loader(rank=rank), **options)
    assert_same_bits(spillcache.open(path)["output"], runs.outputs())
    assert_same_bits(spillcache.open(path)["label"], runs.labels())
