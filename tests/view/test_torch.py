"""Views read tensors, feed torchmetrics, and serve as data sets for a DataLoader."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import JaccardIndex, MeanSquaredError, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassCalibrationError

import spillcache
from spillcache import Field, Rows
from tests.lazy.caches import BFLOAT16, in_ram, noise, pad, store
from tests.lazy.conftest import arrays  # noqa: F401
from tests.support import assert_same_bits, assert_same_rows, assert_same_tree

COUNT = 50
DATA = {
    "id": np.arange(COUNT),
    "logits": noise(COUNT, 5),
    "label": np.arange(COUNT) % 5,
    "hidden": noise(COUNT, 3, dtype=BFLOAT16),
    "tokens": [noise(i % 4, 2, dtype=BFLOAT16, seed=i) for i in range(COUNT)],
    "name": [f"n{i}" for i in range(COUNT)],
}

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create:UserWarning"),
]


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    return store(tmp_path_factory.mktemp("torch") / "preds.zarr", DATA, chunks={"logits": (8, 5)})


def assert_tensor(actual, expected):
    assert isinstance(actual, torch.Tensor)
    assert_same_bits(actual, expected)


def test_every_layout_reads_as_tensors(arrays):  # noqa: F811
    lazy, values = arrays
    values = values.astype(BFLOAT16) if lazy.stored_dtype == BFLOAT16 else values
    assert_tensor(lazy.torch()[:], values)
    assert_tensor(lazy.torch()[::-2], values[::-2])
    for start, batch in zip(range(0, len(values), 9), lazy.torch().iter_batches(9), strict=True):
        assert_tensor(batch, values[start : start + 9])


def test_every_way_of_reading_gives_tensors(view):
    tensors = view.torch()
    assert_tensor(tensors["logits"][3, 1], DATA["logits"][3, 1])
    assert_tensor(next(iter(tensors["hidden"])), DATA["hidden"][0])
    assert_tensor(tensors.fields["hidden"][2], DATA["hidden"][2])
    assert_tensor((tensors["logits"] * 2)[:], DATA["logits"] * 2)
    assert_tensor(tensors["tokens"][3], DATA["tokens"][3])
    assert_tensor(view["tokens"].torch()[2:4][1], DATA["tokens"][3])
    assert_tensor(tensors["tokens"].joined[:], np.concatenate(DATA["tokens"]))
    assert_tensor(tensors["tokens"].padded(0)[:], pad(DATA["tokens"]))
    assert_tensor(tensors.samples[4]["label"], DATA["label"][4])
    assert_tensor(tensors.batches[1]["hidden"], DATA["hidden"][7:14])
    assert_tensor(tensors.take([8, 1])["logits"][:], DATA["logits"][[8, 1]])
    batch = next(iter(tensors.iter_batches(4)))
    assert_tensor(batch["tokens"][3], DATA["tokens"][3])
    assert list(batch["name"]) == DATA["name"][:4]
    assert type(view["logits"][:]) is np.ndarray


def test_tensors_go_to_the_device_that_was_asked_for(view):
    assert view.torch("meta").samples[0]["logits"].device.type == "meta"
    assert view["tokens"].torch(torch.device("meta"))[1].device.type == "meta"


def test_tensors_read_under_inference_mode_do_not_affect_later_training(view):
    with torch.inference_mode():
        view.torch()["logits"][:4]
    weight = torch.ones(5, requires_grad=True)
    (view.torch()["logits"][:4] * weight).sum().backward()
    np.testing.assert_allclose(weight.grad, DATA["logits"][:4].sum(axis=0), rtol=1e-6)


def test_tensors_serve_as_indices(view):
    rows, mask = torch.tensor([7, -1, 7]), torch.arange(COUNT) % 9 == 0
    assert_same_bits(view["logits"][rows], DATA["logits"][[7, -1, 7]])
    assert_same_bits(view["logits"][rows, torch.tensor(2)], DATA["logits"][[7, -1, 7], 2])
    assert_same_bits(view["logits"][torch.tensor([7])], DATA["logits"][[7]])
    assert_same_bits(view["logits"][mask], DATA["logits"][::9])
    assert_same_bits(view.take(mask)["id"], DATA["id"][::9])
    assert_same_rows(view["tokens"][rows], [DATA["tokens"][i] for i in (7, -1, 7)])
    assert view.samples[torch.tensor(3)]["name"] == "n3"


@pytest.mark.parametrize(
    "make_metric",
    [
        lambda: MulticlassAccuracy(10, top_k=2),
        lambda: MulticlassCalibrationError(10),
        lambda: MetricCollection([MulticlassAccuracy(10), MulticlassAUROC(10)]),
    ],
)
def test_compute_equals_the_metric_on_whole_tensors(path, make_metric):
    logits, label = noise(30_000, 10), np.arange(30_000) % 10
    view = store(path, {"logits": logits, "label": label}, 5000, view_gb=0.001)
    expected = make_metric()(torch.from_numpy(logits), torch.from_numpy(label))
    torch.testing.assert_close(view.compute(make_metric(), "logits", "label"), expected)


def test_compute_streams_tensors_through_any_object_in_the_order_of_the_paths(path):
    class Recorder(list):
        def update(self, *tensors):
            self.append(tensors)

        def compute(self):
            return len(self), *map(torch.cat, zip(*self, strict=True))

    x = noise(2000, 500, dtype=BFLOAT16)
    view = store(path, {"x": x, "id": np.arange(2000)}, 500, view_gb=0.001)
    calls, ids, values = view.compute(Recorder(), "id", "x")
    assert calls > 1
    assert_tensor(ids, np.arange(2000))
    assert_tensor(values, x)


def test_compute_on_a_subset_and_with_a_wrong_path(view):
    assert view.take([1, 7]).compute(MeanSquaredError(), "id", "label") == 12.5
    with pytest.raises(KeyError, match="logits"):
        view.compute(MeanSquaredError(), "logit", "label")


def assert_collated(batch):
    ids = batch["id"].tolist()
    rows = [DATA["tokens"][i] for i in ids]
    assert_tensor(batch["hidden"], DATA["hidden"][ids])
    assert_tensor(batch["logits"], DATA["logits"][ids])
    assert_tensor(batch["tokens"], pad(rows))
    assert_tensor(batch["tokens_mask"], pad([np.ones(len(row), bool) for row in rows]))
    assert list(batch["name"]) == [DATA["name"][i] for i in ids]


@pytest.mark.parametrize("tensors", [False, True])
def test_collate_pads_ragged_fields_and_adds_their_mask(view, tensors):
    view = view.torch() if tensors else view
    for ids in [[3, 0, 6], [1, 5], [4]]:  # the mask is there even when a batch's rows happen to agree
        batch = view.collate([view.samples[i] for i in ids])
        assert set(batch) == {*DATA, "tokens_mask"}
        assert_collated(batch)


def test_collate_keeps_structure_and_none():
    with spillcache.SpillCache(fields={"extra": Field(optional=True)}) as cache:
        for extra in [np.ones((1, 2)), None]:
            boxes = Rows([{"boxes": np.ones((3 if extra is None else 1, 4))}])
            cache.append({"pair": (np.ones(1), np.zeros(1)), "nothing": None, "det": boxes, "extra": extra})
    view = cache.view()
    batch = view.collate(list(view.samples))
    assert batch["nothing"] is None
    assert_tensor(batch["pair"][1], np.zeros(2))
    assert batch["det"]["boxes"].shape == (2, 3, 4)
    assert batch["det"]["boxes_mask"].tolist() == [[True, False, False], [True, True, True]]
    assert batch["extra"].tolist() == [[1, 1], [0, 0]]
    assert batch["extra_mask"].tolist() == [[True, True], [False, False]]


def test_collate_never_overwrites_a_stored_mask():
    view = in_ram({"x": [np.ones(1), np.ones(2)], "x_mask": np.array([7, 8])})
    with pytest.raises(ValueError, match="x_mask"):
        view.collate(list(view.samples))


def test_the_default_collate_handles_dense_fields():
    view = in_ram({"logits": DATA["logits"], "name": DATA["name"]})
    batch = next(iter(DataLoader(view.samples, batch_size=6)))
    assert_tensor(batch["logits"], DATA["logits"][:6])
    assert list(batch["name"]) == DATA["name"][:6]


@pytest.mark.parametrize(("start_method", "workers"), [("fork", 2), ("spawn", 1)])
def test_a_view_read_in_the_parent_then_serves_loader_workers(view, start_method, workers):
    assert_same_bits(view["logits"].max(axis=0), DATA["logits"].max(axis=0))
    unfinished_pass = iter(view.iter_batches(2))
    next(unfinished_pass)

    loader = DataLoader(
        view.samples,
        batch_size=8,
        shuffle=True,
        collate_fn=view.collate,
        num_workers=workers,
        multiprocessing_context=start_method,
        timeout=120,
    )
    batches = list(loader)
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == list(range(COUNT))
    for batch in batches:
        assert_collated(batch)
    assert next(unfinished_pass)["id"].tolist() == [2, 3]


def test_forked_workers_leave_a_spilled_temporary_cache_in_place(tmp_path):
    values = noise(200, 5000)
    with spillcache.SpillCache(budget_gb=0.002, tmp_dir=tmp_path) as cache:
        cache.append(values)
    view = cache.view()
    for _ in range(2):
        loader = DataLoader(view.samples, 64, num_workers=2, multiprocessing_context="fork", timeout=120)
        assert_tensor(torch.cat(list(loader)), values)
    assert_same_bits(view["output"], values)


@pytest.mark.parametrize("values", [noise(4, 1), noise(3, 2, dtype=BFLOAT16), np.arange(5)], ids=str)
def test_torch_converts_a_lazy_array_in_one_load(values):
    lazy = in_ram({"x": values})["x"]
    for tensor in [torch.as_tensor(lazy), torch.as_tensor(lazy.torch()), torch.from_dlpack(lazy)]:
        assert_same_bits(tensor, values)


@pytest.mark.parametrize("when_mapped", [False, True])
def test_map_keeps_the_autocast_state_that_it_was_called_in(path, when_mapped):
    head, lazy = (
        torch.nn.Linear(256, 4),
        store(path, {"x": noise(4000, 256)}, 1000, view_gb=0.002)["x"].torch(),
    )
    with torch.autocast("cpu", enabled=when_mapped):
        narrow = lazy.map(lambda block: torch.full((len(block),), head(block).dtype == torch.bfloat16))
    with torch.autocast("cpu", enabled=not when_mapped):
        assert set(narrow[:].tolist()) == {when_mapped}


def test_a_metric_that_needs_tensors_gets_images_of_differing_sizes_one_at_a_time():
    class Accuracy:
        right = seen = 0

        def update(self, pred, mask):
            self.seen += len(pred)
            self.right += int((pred == mask).sum())

        def compute(self):
            return self.right, self.seen

    logits = [noise(3, h, 4, seed=h) for h in [4, 4, 2]]
    masks = [row[::-1].argmax(0) for row in logits]
    view, expected = in_ram({"logits": logits, "mask": masks}), JaccardIndex("multiclass", num_classes=3)
    for row, mask in zip(logits, masks, strict=True):
        expected.update(torch.tensor(row[None]), torch.tensor(mask[None]))
    assert view.compute(JaccardIndex("multiclass", num_classes=3), "logits", "mask") == expected.compute()
    right = sum((mask == 1).sum() for mask in masks)
    assert view.compute(Accuracy(), view["logits"].argmax(axis=1), view["mask"]) == (right, 3)


def test_a_metric_gets_a_branch_as_a_list_of_dicts():
    class Collect(list):
        update = list.extend

        def compute(self):
            return self

    found = [{"boxes": torch.rand(n, 4), "labels": torch.arange(n)} for n in [2, 0, 3]]
    with spillcache.SpillCache() as cache:
        cache.append({"id": torch.arange(3), "preds": found})
    got = cache.view().compute(Collect(), "preds")
    assert [type(each["boxes"]) for each in got] == [torch.Tensor] * 3
    assert_same_tree(got, found)


def test_numpys_functions_give_ndarrays_and_take_tensors():
    a = in_ram({"x": noise(6, 4)})["x"].torch()
    for result in [np.flip(a), np.take_along_axis(a, np.zeros((6, 1), int), 1), np.sort(a)]:
        assert isinstance(result, np.ndarray)
    assert np.array_equal(torch.from_numpy(noise(6, 4)), a)
