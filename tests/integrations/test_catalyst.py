"""`AccumulativeMetric` gives what Catalyst's gives, alone and inside a runner."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import spillcache
from tests.integrations.ranks import run_on_two_ranks
from tests.support import assert_same_bits

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "distutils Version classes", DeprecationWarning)
    from catalyst import dl, metrics

    from spillcache.integrations.catalyst import AccumulativeMetric

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")  # Catalyst's loss.

KEYS = ["logits", "targets"]


class Engine(dl.CPUEngine):
    """Catalyst's own looks up a name that accelerate 1.0 removed, whatever the metric."""

    def mean_reduce_ddp_metrics(self, metrics):
        return metrics


def batches(*sizes):
    torch.manual_seed(0)
    return [{"logits": torch.randn(n, 3), "targets": torch.randint(3, (n,)), "x": object()} for n in sizes]


def fill(metric, data, num_batches=None, num_samples=None):
    metric.reset(num_batches or len(data), num_samples or sum(len(batch["logits"]) for batch in data))
    for batch in data:
        metric.update(**batch)
    return metric


def assert_holds(result, data):
    assert list(result) == KEYS
    for key in KEYS:
        assert_same_bits(result[key][:], torch.cat([batch[key] for batch in data]))


def loaders():
    torch.manual_seed(0)
    sizes = {"train": 22, "valid": 13}
    data = {name: TensorDataset(torch.randn(n, 5), torch.randint(3, (n,))) for name, n in sizes.items()}
    return {name: DataLoader(data[name], batch_size=4, shuffle=name == "train") for name in data}


def train(callbacks, epochs=2):
    model = nn.Linear(5, 3)
    runner = dl.SupervisedRunner()
    runner.train(
        model=model,
        criterion=nn.CrossEntropyLoss(),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        loaders=loaders(),
        num_epochs=epochs,
        callbacks=callbacks,
        engine=Engine(),
    )
    return runner


def accuracy_of(base, **options):
    class Accuracy(base):
        """Remembers what it was computed from, for each loader of each epoch."""

        def compute_key_value(self):
            data = self.compute()
            self.seen.append(data)
            return {"accuracy": (data["logits"][:].argmax(1) == data["targets"][:]).float().mean()}

    metric = Accuracy(keys=KEYS, **options)
    metric.seen = []
    return metric


@pytest.mark.parametrize("named", [False, True])
def test_in_a_runner_over_several_loaders_and_epochs(path, named):
    ours = accuracy_of(AccumulativeMetric, path=path if named else None)
    theirs = accuracy_of(metrics.AccumulativeMetric)
    runner = train([dl.LoaderMetricCallback(metric, ["logits"], ["targets"]) for metric in (theirs, ours)])

    assert [len(data["logits"]) for data in ours.seen] == [22, 13, 22, 13]
    for number, (got, expected) in enumerate(zip(ours.seen, theirs.seen, strict=True)):
        assert_holds(got, [expected])
        if named:
            assert_holds(spillcache.open(path / str(number)), [expected])
    assert runner.epoch_metrics["valid"]["accuracy"] == theirs.compute_key_value()["accuracy"].item()


def test_load_serves_catalysts_own_metrics():
    def loss(logits, targets):
        return nn.functional.cross_entropy(logits, targets)

    theirs, ours = (metrics.FunctionalLoaderMetric(loss, name, KEYS) for name in ("theirs", "ours"))
    ours.accumulative_metric = AccumulativeMetric(KEYS, load=True)
    runner = train([dl.LoaderMetricCallback(metric, ["logits"], ["targets"]) for metric in (theirs, ours)])
    for scores in runner.epoch_metrics["train"], runner.epoch_metrics["valid"]:
        assert scores["ours"] == scores["theirs"]


def test_attributes_follow_the_original():
    ours, theirs = (cls(KEYS, True, "a_", "_b") for cls in (AccumulativeMetric, metrics.AccumulativeMetric))
    assert isinstance(ours, metrics.ICallbackLoaderMetric)

    def check(*extra):
        names = ["keys", "num_samples", "collected_samples", "collected_batches", "prefix", "suffix", *extra]
        assert [getattr(ours, name) for name in names] == [getattr(theirs, name) for name in names]

    check("storage")
    for _ in range(2):
        ours.reset(2, 7)
        theirs.reset(2, 7)
        check("storage")
        for batch in batches(4, 3):
            assert ours.update(**batch) is theirs.update(**batch)
            check()
        for result in ours.storage, ours.compute(), ours.compute_key_value():
            assert type(result) is dict
            assert isinstance(result["logits"][0], torch.Tensor)
            assert_holds(result, [theirs.storage])


def test_calling_updates_and_computes_without_closing(path):
    metric, data = AccumulativeMetric(KEYS, path=path), batches(4, 4, 2)
    metric.reset(3, 10)
    results = [metric(**batch) for batch in data]
    for count, result in enumerate(results, start=1):
        assert_holds(result, data[:count])


def test_only_collected_samples_are_returned(path):
    data = batches(4, 3)
    assert_holds(fill(AccumulativeMetric(KEYS, path=path), data, num_samples=100).compute(), data)
    assert_holds(spillcache.open(path / "0"), data)


def test_a_loader_cut_short_is_finished_by_the_next_reset(path):
    data = batches(4, 3)
    metric = fill(AccumulativeMetric(KEYS, path=path), data, num_batches=9, num_samples=100)
    with pytest.raises(spillcache.IncompleteCacheError):
        spillcache.open(path / "0")
    fill(metric, data[:1])
    assert_holds(spillcache.open(path / "0"), data)


def test_a_loader_may_have_more_batches_than_it_said(path):
    data = batches(4, 4, 2)
    assert_holds(fill(AccumulativeMetric(KEYS, path=path), data, num_batches=1).compute(), data)
    assert_holds(spillcache.open(path / "0"), data)


def test_without_keys_it_only_counts_batches():
    metric = fill(AccumulativeMetric(), batches(2, 2))
    assert (metric.compute(), metric.collected_batches, metric.collected_samples) == ({}, 2, 0)


def test_mode_decides_what_happens_to_earlier_runs(path):
    first, second, third = batches(2, 3, 4)
    fill(AccumulativeMetric(KEYS, path=path), [first])
    with pytest.raises(spillcache.CacheExistsError, match="mode='w'"):
        AccumulativeMetric(KEYS, path=path)
    fill(AccumulativeMetric(KEYS, path=path, mode="a"), [second])
    assert_holds(spillcache.open(path / "0"), [first])
    assert_holds(spillcache.open(path / "1"), [second])
    fill(AccumulativeMetric(KEYS, path=path, mode="w"), [third])
    assert_holds(spillcache.open(path / "0"), [third])
    assert [run.name for run in path.iterdir()] == ["0"]


def test_loading_on_every_call_warns():
    metric, data = AccumulativeMetric(KEYS, load=True), batches(2)
    metric.reset(1, 2)
    with pytest.warns(UserWarning, match="compute_on_call=False"):
        result = metric(**data[0])
    assert type(result["logits"]) is torch.Tensor
    assert metric.storage["logits"] is result["logits"]


def test_bad_use():
    with pytest.raises(TypeError, match="budget"):
        AccumulativeMetric(KEYS, budget=1)
    with pytest.raises(TypeError, match="rank"):
        AccumulativeMetric(KEYS, rank=0)
    with pytest.raises(TypeError, match=r"\['logits'\]"):
        AccumulativeMetric("logits")
    metric = AccumulativeMetric(KEYS)
    with pytest.raises(ValueError, match="reset"):
        metric.update(**batches(2)[0])
    metric.reset(1, 2)
    with pytest.raises(KeyError, match="targets"):
        metric.update(logits=torch.ones(2, 3))
    assert metric.collected_batches == 0


def test_two_processes(tmp_path):
    run_on_two_ranks(__name__, tmp_path)
    data = batches(4, 3, 2)
    assert_holds(spillcache.open(tmp_path / "0"), [data[0], data[2], data[1]])


def on_each_rank(folder):
    torch.distributed.init_process_group("gloo")
    for data in batches(1, 1), batches(4, 3, 2):  # The second run replaces the first.
        share = data[torch.distributed.get_rank() :: 2]
        metric = fill(AccumulativeMetric(KEYS, path=folder, mode="w"), share, num_samples=9)
        assert_holds(metric.compute(), share)
