"""The distillation example stores little, loses only what float16 loses, and teaches its student."""

import re
import runpy
import sys

import torch
import transformers

import spillcache
from tests.support import ROOT


def test_a_student_learns_from_the_teachers_own_log_probabilities(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["distill.py", str(path), "--sentences=24", "--epochs=3"])
    example = runpy.run_path(str(ROOT / "examples" / "distill.py"), run_name="__main__")
    printed = capsys.readouterr().out
    first, second, third = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert first > second > third
    assert third < 0.7 * first
    assert (
        int(re.search(r"(\d+) bytes a token", printed)[1]) <= 300
    )  # so few tokens take less than the metadata

    tokenizer = transformers.AutoTokenizer.from_pretrained(example["TEACHER"])
    teacher = transformers.AutoModelForCausalLM.from_pretrained(example["TEACHER"])
    samples = spillcache.open(path).torch().samples
    for position in (0, 23):
        ids = tokenizer(example["read_sentences"]()[position], return_tensors="pt").input_ids
        with torch.no_grad():
            expected = teacher(ids).logits[0].log_softmax(dim=-1)
        top = samples[position]["logits"]
        assert samples[position]["ids"].tolist() == ids[0].tolist()
        stored = top["values"].float() - top["logsumexp"][:, None]
        rounding = top["values"].float().abs() * 2**-11 + 1e-3  # and that of running in a padded batch
        assert ((stored - expected.gather(-1, top["indices"].long())).abs() <= rounding).all()
        assert ((stored - expected.topk(64).values).abs() <= rounding).all()
