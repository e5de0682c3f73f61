"""Run a language model in float32 and in bfloat16, see where they differ, and keep the differences.

    python examples/compare_runs.py runs

It writes runs/float32.zarr and runs/bfloat16.zarr, replacing any that are there. The runs take the passages
in different orders, and are lined up by index. Needs transformers.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import spillcache

MODEL = "distilbert/distilgpt2"
LENGTH = 32


def passages(count: int) -> list[dict]:
    """Pieces of Python's own documentation."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(" ".join(topics.values()).split())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return [
        {"input_ids": ids, "text": tokenizer.decode(ids)} for ids in tokens.unfold(0, LENGTH, LENGTH)[:count]
    ]


def run(path: Path, dtype: torch.dtype, data: list[dict]) -> spillcache.CacheView:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)
    loader = DataLoader(data, batch_size=8, shuffle=True)
    return spillcache.predict(
        model, loader, path, inputs=["input_ids"], keep=["text"], keys=["logits", "text"], mode="w"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--passages", type=int, default=64, help=f"of {LENGTH} tokens each")
    args = parser.parse_args()

    data = passages(args.passages)
    first = args.folder / "float32.zarr"
    a, b = run(first, torch.float32, data), run(args.folder / "bfloat16.zarr", torch.bfloat16, data)
    print(spillcache.compare(a, b), end="\n\n")

    # Adding a number to all of a token's logits changes nothing, so the predictions are compared too.
    p, q = a["logits"].log_softmax(), b["logits"].log_softmax()
    differences = {
        "max_abs_diff": abs(a["logits"] - b["logits"]).lazy.max(axis=(1, 2)),
        "kl": (np.exp(p) * (p - q)).lazy.sum(axis=2).lazy.mean(axis=1),
        "tokens_changed": (a["logits"].lazy.argmax(axis=2) != b["logits"].lazy.argmax(axis=2)).lazy.sum(
            axis=1
        ),
    }
    a = spillcache.add_fields(first, {"bfloat16": differences})
    print(a.describe(["bfloat16"]), end="\n\n")

    print("The passages whose predictions moved most, in nats for each token:")
    for kl, at in zip(*a["bfloat16/kl"].topk(min(3, a.num_samples)), strict=True):
        print(f"  {kl:.4f}  {a['text'][at].strip()[:88]}")


if __name__ == "__main__":
    main()
