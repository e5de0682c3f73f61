"""Embed a folder of text files with all-MiniLM-L6-v2, and keep the embeddings up to date.

    python examples/embed_folder.py notes/ notes.zarr --query "How do I sort a list?"

Run it again after files were added, edited or deleted: only new and edited ones are embedded, once a few
stored ones have come out the same again. Needs `transformers`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModel, AutoTokenizer, BatchEncoding

import spillcache

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Texts(Dataset[str]):
    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, position: int) -> str:
        return self.files[position].read_text(errors="replace")


def embed(model: torch.nn.Module, batch: BatchEncoding) -> torch.Tensor:
    tokens = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
    return torch.nn.functional.normalize(tokens.sum(dim=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("path")
    parser.add_argument("--query", default="How do I sort a list?")
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args()

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)

    def tokenize(texts: list[str]) -> BatchEncoding:
        return tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")

    files = sorted(args.folder.rglob("*.txt"))
    if not files:
        parser.error(f"{args.folder} has no .txt files")
    # With its time in its name, an edited file is a new sample.
    names = [f"{file.relative_to(args.folder)}@{file.stat().st_mtime_ns}" for file in files]
    loader = DataLoader(Texts(files), args.batch_size, collate_fn=tokenize)
    # The fingerprint matters only if no stored file is left to check the model on.
    view = spillcache.predict(model, loader, args.path, step=embed, index=names, mode="a", fingerprint="mean")
    print(f"{view.num_samples} files, of {spillcache.open(args.path).num_samples} versions that are stored")

    with torch.no_grad():
        scores = (view["output"] @ embed(model, tokenize([args.query]))[0].numpy())[:]
    for position in np.argsort(-scores)[:3]:
        print(f"  {scores[position]:.2f}  {files[position]}")


if __name__ == "__main__":
    main()
