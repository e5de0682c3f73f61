"""`compute` gives the metric of one view, whatever the budget, the metric's past and the other ranks."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, MulticlassAccuracy

import spillcache
from tests.lazy.caches import in_ram, store


class Recorder(list):
    reset = list.clear

    def update(self, *arguments):
        self.append(arguments)

    def compute(self):
        return [len(first) for first, *_ in self]


def test_a_metric_is_reset_first():
    view, metric = in_ram({"label": np.arange(8) % 2, "wrong": 1 - np.arange(8) % 2}), BinaryAccuracy()
    assert [view.compute(metric, key, "label") for key in ("label", "wrong")] == [1, 0]


def test_batches_are_the_appended_ones_at_any_budget(path):
    scores = np.random.default_rng(0).random(100_000, np.float32)
    data = {"score": np.append(np.float32(-5), scores[1:]), "label": (scores > 0.5).astype(np.int64)}
    store(path, data, 30_000)
    expected = BinaryAccuracy()
    for batch in spillcache.open(path).torch().batches:
        expected.update(*batch.values())
    for view in (spillcache.open(path, budget_gb=budget) for budget in (0.002, 1)):
        assert view.compute(BinaryAccuracy(), "score", "label") == expected.compute()
        assert view.compute(Recorder(), "score", batch_size=60_000) == [60_000, 40_000]


def test_tokens_come_in_as_many_batches_as_their_samples():
    view = in_ram({"tokens": np.ones((6, 10))}, 2)
    assert view.compute(Recorder(), view["tokens"].joined) == [20, 20, 20]


def test_ragged_rows_come_singly_or_as_lists():
    view, metric = in_ram({"rows": [np.ones(n) for n in (1, 2, 3)], "id": np.arange(3)}, 2), Recorder()
    view.compute(metric, "rows", "id")
    assert [(row.shape, at.tolist()) for row, at in metric] == [((1, n + 1), [n]) for n in range(3)]
    view.compute(metric, "rows", ragged="lists")
    assert [list(map(len, rows)) for (rows,) in metric if isinstance(rows, list)] == [[1, 2], [3]]


def test_no_rank_is_waited_for(monkeypatch):
    view, metric = in_ram({"label": np.arange(8) % 2}), MetricCollection([BinaryAccuracy()])
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)  # so any collective would fail
    assert view.compute(metric, "label", "label") == {"BinaryAccuracy": 1}
    metric.update(torch.ones(1), torch.ones(1))
    with pytest.raises(ValueError, match="process group"):
        metric.compute()


@pytest.mark.parametrize(
    ("metric", "options"),
    [(Recorder, {}), (Recorder(), {"batch_size": 0}), (Recorder(), {"ragged": "padded"})],
)
def test_bad_arguments_are_named(metric, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options), "metric")):
        in_ram({"x": np.ones(2)}).compute(metric, "x", **options)


def test_float8_comes_in_a_type_that_torch_can_compute_in():
    scores = np.eye(3, dtype=ml_dtypes.float8_e4m3fn)
    view = in_ram({"scores": scores, "label": np.array([0, 1, 1])})
    for given in ["scores", view["scores"].astype("float8_e5m2")]:
        assert view.compute(MulticlassAccuracy(3, average="micro"), given, "label") == pytest.approx(2 / 3)
