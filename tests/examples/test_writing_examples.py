"""The examples that write a cache run at a small size, and store what their models really give."""

import math
import re
import runpy
import sys

import pytest
import torch
import transformers

import spillcache
from tests.store.format.test_stock_readers import with_tensorstore, with_xarray, with_zarr
from tests.support import ROOT, SLACK_GB, assert_same_bits, run_python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Runs an example in this process, since importing transformers again would take longer than it does."""

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(label, printed):
    return [float(number) for number in re.findall(rf"{label} +\+?([\d.]+)", printed)]


def test_the_demo_keeps_its_budget_learns_something_and_cleans_up(tmp_path):
    printed = run_python(
        EXAMPLES / "demo.py", "--data-gb", 0.2, "--budget-gb", 0.02, "--train-steps", 60, cwd=tmp_path
    )
    writing, reading = figures("peak RAM", printed)
    assert max(writing, reading) <= 0.02 + SLACK_GB
    assert figures("outputs", printed) == [0.2]
    assert 0.1 < figures("on disk", printed)[0] < 0.2
    assert 1 < figures("perplexity", printed)[0] < 1000  # guessing would give 4,096
    assert not list(tmp_path.iterdir())


def test_language_model_logits_are_what_torch_cat_gives_in_every_reader(path, run_here):
    run_here("language_model.py", "write", path, "--passages", 5, "--budget-gb", 0.016)
    printed = run_python(EXAMPLES / "language_model.py", "read", path)

    view = spillcache.open(path).torch()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).eval()
    with torch.no_grad():
        outputs = [model(ids, labels=ids) for ids in view["input_ids"][:].to(device).split(4)]
    expected = torch.cat([output.logits for output in outputs])
    assert expected.nbytes >= 8 * 0.016e9
    assert_same_bits(view["logits"][:], expected)
    for read in with_zarr, with_tensorstore, with_xarray:
        assert_same_bits(read(path, "logits"), expected)
    loss = sum(output.loss.item() * len(output.logits) for output in outputs) / len(expected)
    assert figures("perplexity", printed) == [pytest.approx(math.exp(loss), rel=1e-3)]


def test_token_embeddings_are_those_of_each_sentence_alone(path, run_here):
    query = "Assert statements insert debugging assertions"
    printed = run_here("token_embeddings.py", path, "--sentences", 40, "--query", query)

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )
    view = spillcache.open(path).torch()
    assert len(set(view["id"])) == 40
    for position in (0, 31, 39):
        sample = view.samples[position]
        with torch.no_grad():
            alone = model(**tokenizer(sample["text"], return_tensors="pt")).last_hidden_state[0]
        torch.testing.assert_close(sample["embeddings"], alone, atol=1e-4, rtol=0)
    assert "assert:" in printed.split(query)[1].splitlines()[1]
