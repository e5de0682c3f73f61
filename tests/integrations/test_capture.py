"""`capture` gives copies of inner layers' outputs, one forward at a time."""

import dataclasses
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import spillcache
from tests.support import assert_same_bits, assert_same_tree


@pytest.fixture
def model():
    torch.manual_seed(0)
    encoder = nn.Sequential(OrderedDict(linear=nn.Linear(4, 6), relu=nn.ReLU(inplace=True)))
    return nn.Sequential(OrderedDict(encoder=encoder, head=nn.Linear(6, 2)))


def count_hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


def test_activations_go_into_a_cache_unchanged_by_later_in_place_layers(model):
    batches = torch.randn(11, 4).split(4)
    with spillcache.SpillCache() as cache, spillcache.capture(model, ["encoder.linear", "encoder"]) as seen:
        for x in batches:
            cache.append({"logits": model(x), **seen})
            assert not seen["encoder"].requires_grad

    before_relu = torch.cat([model.encoder.linear(x) for x in batches])
    assert (before_relu < 0).any()
    assert_same_bits(cache.view()["encoder.linear"], before_relu)
    assert_same_bits(cache.view()["encoder"], before_relu.relu())


def test_the_model_still_trains(model):
    with spillcache.capture(model, "encoder") as seen:
        model(torch.randn(8, 4)).sum().backward()
    assert list(seen) == ["encoder"]
    assert model.encoder.linear.weight.grad.any()


def test_each_forward_starts_empty():
    class Branches(nn.ModuleDict):
        def forward(self, x, branch):
            return self[branch](x)

    model = Branches({"a": nn.Tanh(), "b": nn.Sigmoid()})
    with spillcache.capture(model, ["a", "b", "a"]) as seen:
        for branch in "ab":
            output = model(torch.ones(2), branch)
            assert_same_tree(seen, {branch: output})


def test_nested_outputs_are_copied():
    @dataclasses.dataclass(frozen=True)
    class Box:
        value: torch.Tensor

    model = nn.Sequential(nn.Identity())
    x = torch.ones(3)
    packed = pack_sequence([x])
    with spillcache.capture(model, ["0"]) as seen:
        model({"pair": (x, None), "list": [x], "box": Box(x), "top": x.topk(1), "packed": packed})
    x.zero_()
    packed.data.zero_()

    got = seen["0"]
    assert got["pair"][1] is None
    assert got["top"].values.tolist() == [1]
    for copy in got["pair"][0], got["list"][0], got["box"].value, got["packed"].data:
        assert copy.tolist() == [1, 1, 1]


def test_a_module_that_runs_twice_is_an_error_and_the_hooks_go():
    shared = nn.ReLU()
    model = nn.Sequential(shared, nn.Linear(2, 2), shared)
    with pytest.raises(RuntimeError, match="'2' ran twice"), spillcache.capture(model, ["2"]):
        model(torch.ones(1, 2))
    assert count_hooks(model) == 0


def test_a_model_run_by_a_method_needs_clear(model):
    x = torch.ones(1, 4)
    with spillcache.capture(model, ["head"]) as seen:
        model.forward(x)
        with pytest.raises(RuntimeError, match=r"\.clear\(\)"):
            model.forward(x)
        seen.clear()
        assert_same_bits(model.forward(2 * x), seen["head"])
    assert count_hooks(model) == 0


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("encoder.liner", r"closest names are \['encoder.linear'"),
        ("relu", r"closest names are \['encoder.relu'"),
        ("zzz", r"children are \['encoder', 'head'\]"),
    ],
)
def test_an_unknown_name_lists_the_close_ones(model, name, hint):
    with pytest.raises(ValueError, match=hint), spillcache.capture(model, ["head", name]):
        pass
    assert count_hooks(model) == 0


def test_modules_are_not_names(model):
    with pytest.raises(TypeError, match="got a Linear"), spillcache.capture(model, [model.head]):
        pass


def test_a_container_that_is_never_called_is_refused():
    model = nn.ModuleDict({"layers": nn.ModuleList([nn.ReLU()])})
    with pytest.raises(ValueError, match=r"layers\.0"), spillcache.capture(model, ["layers"]):
        pass


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Tanh()

    def forward(self, x):
        return self.second(self.first(x))


@pytest.mark.parametrize("compiled", ["the model", "a wrapper", "a function", "a patched layer"])
def test_a_compiled_model_that_has_already_run(compiled):
    torch.compiler.reset()
    model = Halves()
    if compiled == "a patched layer":
        model.first.forward = model.first.forward
    run = torch.compile((lambda x: model(x)) if compiled == "a function" else model, backend="eager")
    root, prefix = (run, "_orig_mod.") if compiled == "a wrapper" else (model, "")
    run(torch.ones(1, 4))
    members = [set(vars(module)) for module in model.modules()]
    for _ in range(2):
        with spillcache.capture(root, f"{prefix}first") as seen:
            for x in torch.randn(2, 1, 4):
                run(x)
                assert_same_tree(seen, {f"{prefix}first": nn.Linear.forward(model.first, x)})
        seen.clear()
        run(x)
        assert seen == {}
    assert [set(vars(module)) for module in model.modules()] == members


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", ["layers.0", "layers.1.linear1"])
def test_an_encoder_that_drops_its_padding_gives_ragged_rows(name):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, lengths = torch.randn(3, 5, 8), [5, 2, 3]
    padding = torch.arange(5) >= torch.tensor(lengths)[:, None]
    with spillcache.SpillCache() as cache, spillcache.capture(encoder, name) as seen, torch.no_grad():
        encoder(x, src_key_padding_mask=padding)
        assert seen[name].is_nested
        cache.append(seen)
        for row, sample, length in zip(cache.view().torch()[name], x, lengths, strict=True):
            encoder(sample[None, :length])
            torch.testing.assert_close(row, seen[name][0])
