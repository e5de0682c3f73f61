"""The examples of hand-written loops run, and give what the loops that they replace give."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.support import ROOT, assert_same_bits


def load(name):
    torch.manual_seed(0)
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))


@pytest.mark.parametrize(
    ("name", "printed"),
    [("iter_predict", "logits (203, 4)"), ("length_sorted", "(203, 8)"), ("validate", "112 samples")],
)
def test_runs_as_a_script(name, printed, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


def test_iter_predict_and_iter_apply():
    example = load("iter_predict")
    model, (tokens, labels) = example.Classifier().eval(), example.make_data()
    batches = list(example.iter_data(tokens, labels))
    with torch.no_grad():
        logits = [model(x) for x, _ in batches]
    costs = [cross_entropy(z, y).item() for z, (_, y) in zip(logits, batches, strict=True)]

    assert_same_bits(example.iter_predict(model.train(), tokens), torch.cat(logits))
    result = example.iter_apply(model, tokens, labels)
    assert_same_bits(result["logits"], torch.cat(logits))
    by_size = np.average(costs, weights=[len(x) for x, _ in batches])
    by_tokens = np.average(costs, weights=[(x != 0).sum().item() for x, _ in batches])
    assert result.batch_mean("cost") == pytest.approx(by_size, rel=1e-12)
    assert result.batch_mean("cost", weights="num_tokens") == pytest.approx(by_tokens, rel=1e-12)

    joined, cost = example.iter_apply_numpy(zip((z.numpy() for z in logits), costs, strict=True))
    assert_same_bits(joined, torch.cat(logits))
    assert cost == pytest.approx(by_size, rel=1e-12)


def test_mc_dropout_draws_what_a_plain_loop_draws():
    example = load("iter_predict")
    model, (tokens, _) = example.Classifier(), example.make_data()
    torch.manual_seed(1)
    with torch.no_grad():
        draws = [torch.stack([model(x).softmax(-1) for _ in range(3)], 1) for x in tokens.split(32)]
    torch.manual_seed(1)
    probabilities = example.mc_dropout(model.eval(), tokens, passes=3)
    assert_same_bits(probabilities, torch.cat(draws))
    assert probabilities.std(axis=1).mean() > 0.01


def test_length_sorted_batches_read_in_data_set_order():
    example = load("length_sorted")
    model, texts = example.Encoder(), example.make_texts()
    written = [position for _, positions in example.iter_x(texts) for position in positions]
    assert written != sorted(written)

    view = example.encode(model, texts).torch()
    assert view.num_samples == len(texts)
    for position, text in enumerate(texts):
        alone = model(text[:, None])[:, 0].detach()
        torch.testing.assert_close(view["states"][position], alone)
        torch.testing.assert_close(view["padded_states"][position][: len(text)], alone)
        torch.testing.assert_close(view["last_state"][position], alone[-1])


@pytest.mark.parametrize(("fraction", "size"), [(0.25, 64), (1.0, 203)])
def test_validate(fraction, size):
    example = load("validate")
    model, loader = example.Net(), example.make_loader()
    scores, view = example.validate(model, loader, cross_entropy, {"top1": example.TopK(1)}, fraction)

    x, target, meta = torch.utils.data.default_collate(loader.dataset[:size])
    logits, embedding = model(x)
    assert scores["loss"] == pytest.approx(cross_entropy(logits, target).item())
    assert scores["top1"] == (logits.argmax(1) == target).sum().item() / size
    assert list(view["id"]) == meta["id"]
    torch.testing.assert_close(view.torch()["output"][1][:], embedding.detach())
