"""The distillation example stores little, loses only what float16 loses, and teaches its student."""

import re
import runpy
import sys

import pytest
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
    assert int(re.search(r"(\d+) bytes a token", printed)[1]) <= 300

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(sys, "argv", ["distill.py", str(path), "--epochs=0"])
    monkeypatch.delattr(spillcache, "predict")  # which would lock the other ranks out
    example["main"]()
    assert "24 sentences" in capsys.readouterr().out

    tokenizer = transformers.AutoTokenizer.from_pretrained(example["TEACHER"])
    teacher = transformers.AutoModelForCausalLM.from_pretrained(example["TEACHER"])
    student = example["Student"](transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)).eval()
    view, losses = spillcache.open(path).take([0, 23]), []
    for position, sample in zip((0, 23), view.torch().samples, strict=True):
        ids = tokenizer(example["read_sentences"]()[position], return_tensors="pt").input_ids
        with torch.no_grad():
            expected = teacher(ids).logits[0].log_softmax(dim=-1)
            ours = transformers.GPT2LMHeadModel.forward(student, ids).logits[0].softmax(dim=-1).double()
        top, targets = sample["top"], [*ids[0, 1:].tolist(), tokenizer.eos_token_id]
        assert sample["input_ids"].tolist() == ids[0].tolist()
        stored = top["values"] - top["logsumexp"][:, None]
        rounding = (stored - stored[:, :1]).abs() * 2**-11 + 1e-3  # and that of running in a padded batch
        assert ((stored - expected.gather(-1, top["indices"])).abs() <= rounding).all()
        assert ((stored - expected.topk(64).values).abs() <= rounding).all()
        assert torch.allclose(sample["target_log_prob"], expected[range(len(targets)), targets], atol=1e-3)

        for p, q, indices, target in zip(expected.exp().double(), ours, top["indices"], targets, strict=True):
            kept = list({*indices.tolist(), target})
            losses.append(-p[kept] @ q[kept].log() - (1 - p[kept].sum()) * (1 - q[kept].sum()).log())

    (batch,) = view.loader(2, pad={"input_ids": example["END"]}, masks={"attention_mask": "input_ids"})
    assert student(**batch)["loss"].item() == pytest.approx(torch.stack(losses).mean().item(), rel=1e-3)
