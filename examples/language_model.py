"""Store distilgpt2's logits for real text, many times the budget, and get the same bits back later.

    python examples/language_model.py write logits.zarr
    python examples/language_model.py read logits.zarr

`write` notes a SHA-256 of the logits as they leave the model, which is that of their `torch.cat`. `read`
checks that hash and computes the perplexity, with neither torch nor the model. `write` needs `transformers`.
"""

import argparse
import hashlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import spillcache

MODEL = "distilbert/distilgpt2"
LENGTH = 128
BATCH_SIZE = 4


def write(path: Path, passages: int, budget_gb: float) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).eval()
    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]

    digest = hashlib.sha256()
    with torch.no_grad(), spillcache.SpillCache(path, mode="w", budget_gb=budget_gb) as cache:
        for input_ids in tokens.unfold(0, LENGTH, LENGTH)[:passages].split(BATCH_SIZE):
            logits = model(input_ids.to(device)).logits
            cache.append({"logits": logits, "input_ids": input_ids})
            digest.update(logits.cpu().numpy())
    path.with_suffix(".sha256").write_text(digest.hexdigest())

    stats = cache.stats()
    print(f"{stats.total_gb:.2f} GB of logits, {stats.total_gb / budget_gb:.1f} times the budget")
    print(f"at most {stats.peak_ram_gb:.3f} GB in RAM, {stats.disk_gb:.2f} GB on disk")


def surprise(logits: np.ndarray, input_ids: np.ndarray) -> np.ndarray:
    """Each passage's mean negative log-likelihood of the next token."""
    shifted = logits[:, :-1] - logits[:, :-1].max(axis=-1, keepdims=True)
    chosen = np.take_along_axis(shifted, input_ids[:, 1:, None], axis=-1)[..., 0]
    return (np.log(np.exp(shifted).sum(axis=-1)) - chosen).mean(axis=1)


def read(path: Path) -> None:
    preds = spillcache.open(path)
    logits = preds["logits"]

    digest = hashlib.sha256()
    for passage in logits:
        digest.update(passage)
    if digest.hexdigest() != path.with_suffix(".sha256").read_text():
        raise SystemExit("The logits differ from those that the model gave.")

    print(f"{logits.shape} {logits.dtype}: the same bits that the model gave")
    print(f"perplexity {np.exp(logits.map(surprise, preds['input_ids']).mean()):.2f}")
    print(f"likeliest token after each of the first passages: {logits[:4, -1].argmax(axis=-1)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["write", "read"])
    parser.add_argument("path", type=Path)
    parser.add_argument(
        "--passages", type=int, default=80, help=f"of {LENGTH} tokens, or 26 MB of logits, each"
    )
    parser.add_argument("--budget-gb", type=float, default=0.25)
    args = parser.parse_args()
    if args.action == "write":
        write(args.path, args.passages, args.budget_gb)
    else:
        read(args.path)


if __name__ == "__main__":
    main()
