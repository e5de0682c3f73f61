"""`predict` in one process: what the model is given, in which mode, and what is stored."""

from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import spillcache
from spillcache import CacheExistsError, Field, IncompleteCacheError, SchemaError
from tests.support import assert_same_bits, assert_same_rows, assert_same_tree

X = torch.arange(30.0).reshape(10, 3)
Y = torch.arange(10)
RECORDS = [{"x": x, "scale": x[:1], "labels": y, "id": f"s{y}"} for x, y in zip(X, Y, strict=True)]


def predict(*args, **options):
    return spillcache.predict(*args, **{"progress": False, **options})


def pairs():
    return DataLoader(TensorDataset(X, Y), batch_size=4)


def records():
    return DataLoader(RECORDS, batch_size=4)


class Scaler(nn.Module):
    def forward(self, x, scale=2):
        return {"logits": x * scale}


class Spy(nn.Module):
    """Notes the keys that it is given."""

    def forward(self, x, id=None, **others):
        self.given = {"x", *others} | ({"id"} if id else set())
        return x


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 64), nn.BatchNorm1d(64), nn.Dropout(0.5))


def test_it_gives_what_the_usual_loop_gives(network, path):
    view = predict(network, pairs(), path)
    with torch.no_grad():
        expected = torch.cat([network.eval()(x) for x, _ in pairs()])
    assert (view.complete, view.num_samples, view.num_batches) == (True, 10, 3)
    assert_same_bits(view["output"], expected)
    assert_same_bits(spillcache.open(path)["output"], expected)


def test_without_a_path_the_view_outlives_the_call(tmp_path):
    batches = [torch.randn(100, 10_000) for _ in range(6)]
    view = predict(nn.Identity(), batches, budget_gb=0.016, tmp_dir=tmp_path)
    assert list(tmp_path.iterdir())
    assert_same_bits(view["output"], torch.cat(batches))


def test_options_reach_the_cache(path):
    options = {"attrs": {"split": "val"}, "exclude": ["1"], "fields": {"0": Field(dtype="float16")}}
    view = predict(lambda x: (x, x), pairs(), path, **options)
    assert (view.attrs, list(view.fields)) == ({"split": "val"}, ["0"])
    assert_same_bits(view["0"], X.half())
    with pytest.raises(CacheExistsError):
        predict(nn.Identity(), pairs(), path)
    assert_same_bits(predict(nn.Identity(), pairs(), path, mode="w")["output"], X)


@pytest.mark.parametrize(
    ("name", "value"),
    [("model_mode", "train"), ("max_batches", -1), ("max_batches", 1.5), ("budget_gb", 0), ("budget", 1)],
)
def test_a_bad_argument_is_named_and_leaves_nothing_behind(path, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        predict(nn.Identity(), pairs(), path, **{name: value})
    assert not path.exists()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(X)


@pytest.mark.parametrize(
    "loader",
    [
        pytest.param(lambda: list(X.split(4)), id="list of tensors"),
        pytest.param(lambda: ((x, object()) for x in X.split(4)), id="generator of tuples"),
        pytest.param(lambda: map(namedtuple("Batch", "x y"), X.split(4), Y.split(4)), id="named tuples"),
        pytest.param(lambda: DataLoader(Stream(), batch_size=4), id="iterable data set"),
        pytest.param(lambda: DataLoader(X.split(4), batch_size=None), id="batched data set"),
    ],
)
def test_any_iterable_is_a_loader(loader):
    view = predict(nn.Identity(), loader())
    assert view.complete
    assert_same_bits(view["output"], X)


def test_an_empty_loader_gives_an_empty_cache(path):
    assert predict(nn.Identity(), [], path).num_samples == 0
    assert spillcache.open(path).complete


class TestInputs:
    def test_a_mapping_gives_the_keys_that_forward_names(self):
        assert_same_tree(predict(Scaler(), records()), {"logits": X * X[:, :1]})

    def test_kwargs_add_every_tensor(self):
        spy = Spy()
        predict(spy, [{"x": X, "id": list("abcdefghij"), "labels": Y, "paths": ["p"] * 10}])
        assert spy.given == {"x", "id", "labels"}

    @pytest.mark.parametrize(
        "wrap",
        [nn.DataParallel, lambda model: torch.compile(model, backend="eager")],
        ids=["parallel", "compiled"],
    )
    def test_wrappers_are_seen_through(self, wrap):
        assert_same_tree(predict(wrap(Scaler()), records()), {"logits": X * X[:, :1]})

    def test_inputs_names_the_keys(self):
        assert_same_tree(predict(Scaler(), records(), inputs=["x"]), {"logits": X * 2})

    def test_an_input_that_the_batch_lacks_lists_those_it_has(self):
        with pytest.raises((KeyError, ValueError), match=r"(?s)pixels.*labels"):
            predict(Scaler(), records(), inputs=["pixels"])

    def test_a_mapping_with_nothing_for_forward_says_what_to_do(self):
        with pytest.raises((TypeError, ValueError), match=r"inputs=|step="):
            predict(nn.Linear(3, 2), records())

    def test_step_replaces_the_call(self):
        def step(model, batch):
            assert not model.training
            assert not torch.is_grad_enabled()
            return {"top": model(batch["x"])["logits"].argmax(1), "id": batch["id"]}

        view = predict(Scaler(), records(), step=step)
        assert_same_tree(view, {"top": X.argmax(1), "id": [record["id"] for record in RECORDS]})


class TestKeep:
    def test_keys_are_stored_beside_the_outputs(self):
        view = predict(Scaler(), records(), inputs=["x"], keep=["labels", "id"])
        assert_same_tree(view, {"logits": X * 2, "labels": Y, "id": [record["id"] for record in RECORDS]})

    def test_keys_and_positions_can_be_named(self):
        assert_same_tree(predict(nn.Identity(), pairs(), keep={"label": 1}), {"output": X, "label": Y})
        assert_same_bits(predict(Scaler(), records(), keep={"target": "labels"})["target"], Y)

    def test_a_tuple_of_outputs_keeps_its_paths(self):
        view = predict(lambda x: (x, x + 1), pairs(), keep={"label": -1})
        assert_same_tree(view.fields, {"0": X, "1": X + 1, "label": Y})

    def test_detections_keep_their_paths(self):
        def detect(images):
            return [{"boxes": image[: int(image[0]) % 2]} for image in images]

        view = predict(detect, pairs(), keep={"label": 1})
        assert_same_rows(view.fields[next(iter(view.fields))], [image["boxes"] for image in detect(X)])
        assert_same_bits(view["label"], Y)

    def test_it_never_changes_what_the_model_is_given(self):
        spy = Spy()
        predict(spy, records(), keep=["labels", "id"])
        assert spy.given == {"x", "id", "scale", "labels"}

    def test_it_is_stored_whatever_keys_selects(self):
        view = predict(lambda x: {"a": x, "b": x}, pairs(), keys=["a"], keep={"label": 1})
        assert_same_tree(view, {"a": X, "label": Y})

    def test_a_name_that_the_outputs_have_is_refused(self):
        with pytest.raises(SchemaError, match="logits"):
            predict(Scaler(), records(), keep={"logits": "labels"})

    def test_a_key_that_the_batch_lacks_lists_those_it_has(self):
        with pytest.raises((KeyError, ValueError), match=r"(?s)target.*labels"):
            predict(Scaler(), records(), keep=["target"])


class TestModelMode:
    @staticmethod
    def flags(model):
        return [module.training for module in model.modules()]

    @pytest.mark.parametrize(
        ("model_mode", "expected"),
        [
            ("eval", [False] * 4),
            ("dropout", [False, False, False, True]),
            ("keep", [True, False, True, True]),
        ],
    )
    def test_flags_are_set_and_then_restored(self, network, model_mode, expected):
        network[0].eval()
        seen = []

        def step(model, batch):
            seen.append(self.flags(model))
            return model(batch[0])

        predict(network, pairs(), step=step, model_mode=model_mode)
        assert seen == [expected] * 3
        assert self.flags(network) == [True, False, True, True]

    def test_dropout_gives_another_draw_each_time_and_leaves_batch_norm_alone(self, network):
        one, other = (predict(network, pairs(), model_mode="dropout")["output"][:] for _ in range(2))
        assert (one != other).any()
        assert network[1].num_batches_tracked == 0

    def test_a_failing_model_is_restored_and_its_batches_are_kept(self, network, path):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            predict(network, [X, X, X[:, :2]], path)
        assert self.flags(network) == [True] * 4
        assert torch.is_grad_enabled()
        assert not spillcache.open(path, partial=True).complete
        assert spillcache.open(path, partial=True).num_samples == 20

    def test_a_model_that_keeps_state_can_still_be_trained_afterwards(self):
        class Rotary(nn.Linear):
            table = None

            def forward(self, x):
                if self.table is None:
                    self.table = torch.ones(2)
                return super().forward(x) * self.table

        model = Rotary(3, 2)
        predict(model, pairs())
        model(X).sum().backward()
        assert_same_bits(model.bias.grad, torch.full((2,), 10.0))


class TestDevice:
    """The meta device stands in for an accelerator."""

    class Graph:
        def __init__(self, device="cpu"):
            self.device = torch.device(device)

        def to(self, device, **options):
            return type(self)(device)

    def devices_seen(self, model, **options):
        def step(model, batch):
            assert batch["id"] == ["a"]
            leaves = batch["x"], batch["more"][0], batch["more"][1]["deep"][0], batch["graph"]
            return [leaf.device.type for leaf in leaves]

        batch = {"x": X, "more": (X, {"deep": [X]}), "graph": self.Graph(), "id": ["a"]}
        return set(predict(model, [batch], step=step, **options)["output"])

    def test_batches_follow_the_model(self):
        assert self.devices_seen(nn.Linear(3, 2, device="meta")) == {"meta"}
        assert self.devices_seen(nn.BatchNorm1d(3, affine=False, device="meta")) == {"meta"}
        assert self.devices_seen(nn.Identity()) == {"cpu"}

    def test_device_overrides_that(self):
        assert self.devices_seen(nn.Linear(3, 2), device="meta") == {"meta"}

    def test_what_is_kept_makes_no_round_trip(self):
        view = predict(nn.Identity(), pairs(), device="meta", step=lambda model, batch: {}, keep={"label": 1})
        assert_same_bits(view["label"], Y)


class TestMaxBatches:
    @pytest.mark.parametrize("loader", [pairs, lambda: iter(X.split(4))], ids=["DataLoader", "iterator"])
    def test_a_run_cut_short_returns_its_view_and_stays_unfinished(self, path, loader):
        view = predict(nn.Identity(), loader(), path, max_batches=2)
        assert not view.complete
        assert_same_bits(view["output"], X[:8])
        assert "stopped early, at max_batches" in repr(view)
        with pytest.raises(IncompleteCacheError, match="unfinished: its writer stopped early"):
            spillcache.open(path)

    def test_no_batch_is_taken_that_will_not_be_used(self):
        batches = iter(X.split(4))
        predict(nn.Identity(), batches, max_batches=2)
        assert_same_bits(next(batches), X[8:])

    @pytest.mark.parametrize("max_batches", [3, 100])
    @pytest.mark.parametrize("loader", [pairs, lambda: X.split(4)], ids=["DataLoader", "tuple"])
    def test_a_limit_that_cuts_nothing_finishes(self, loader, max_batches):
        assert predict(nn.Identity(), loader(), max_batches=max_batches).complete


def test_the_progress_bar_shows_samples_time_and_gigabytes(capsys):
    spillcache.predict(nn.Identity(), pairs(), budget_gb=0.5)
    printed = capsys.readouterr()
    assert printed.out == ""
    for part in ("10/10", "<00:00", "samples/s", "RAM", "0.5", "GB", "disk"):
        assert part in printed.err


def test_without_progress_nothing_is_printed(capsys):
    predict(nn.Identity(), pairs())
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5, batch_first=True),
        lambda: nn.LSTM(8, 8, num_layers=2, dropout=0.5, batch_first=True),
    ],
    ids=["transformer", "LSTM"],
)
def test_dropout_reaches_layers_that_apply_it_themselves(make):
    model, batches = make(), [torch.ones(2, 5, 8)]

    def draw(mode):
        return next(iter(predict(model, batches, model_mode=mode).fields.values()))[:].tolist()

    assert draw("eval") == draw("eval")
    assert draw("dropout") != draw("dropout")


def test_a_module_that_does_more_in_train_is_switched_back():
    class Merging(nn.Identity):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = Merging().train()
    predict(model, [X])
    assert not model.merged


def test_what_is_kept_is_the_input_before_the_model_changed_it():
    view = predict(nn.ReLU(inplace=True), [(-X,)], keep={"x": 0})
    assert_same_bits(view["x"], -X)


def test_a_run_that_fails_in_its_first_batch_can_simply_be_run_again(path):
    with pytest.raises(ValueError, match="lables"):
        predict(Scaler(), records(), path, keep=["lables"])
    assert_same_bits(predict(Scaler(), records(), path, keep=["labels"])["labels"], Y)
