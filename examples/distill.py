"""Keep distilgpt2's 64 likeliest next tokens for real text, then train a small student from the cache.

    python examples/distill.py teacher.zarr

A token's logits take 201 KB, and its top 64 under 300 bytes. Padding is not stored. Needs `transformers`.
"""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import spillcache
from spillcache import Field, Rows

TEACHER = "distilbert/distilgpt2"
VOCABULARY, TOP = 50_257, 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def read_sentences() -> list[str]:
    """The distinct sentences of Python's documentation."""
    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"[A-Z][a-z]* [^.*=]{20,300}\.", text)))


def run_teacher(path: Path, sentences: list[str]) -> spillcache.CacheView:
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    tokenizer.pad_token = tokenizer.eos_token

    def tokenize(texts: list[str]) -> dict:
        return dict(tokenizer(texts, padding=True, return_tensors="pt"))

    def step(model: nn.Module, batch: dict) -> Rows:
        return Rows(
            {"logits": model(**batch).logits, "ids": batch["input_ids"]}, mask=batch["attention_mask"]
        )

    return spillcache.predict(
        AutoModelForCausalLM.from_pretrained(TEACHER).to(DEVICE),
        DataLoader(sentences, batch_size=8, collate_fn=tokenize),
        path,
        step=step,
        fields={"logits": Field(topk=TOP, dtype="float16"), "ids": Field(dtype="uint16")},
        mode="a",  # a second run finds the teacher's work there, and returns at once
        fingerprint="sentences of Python's documentation",
    )


class Student(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Log-probabilities of the next token, after each token that is not padding."""
        return self.head(self.recurrent(self.embedding(ids))[0][mask]).log_softmax(dim=-1)


def divergence(student: Student, batch: dict) -> torch.Tensor:
    """The KL divergence from the teacher, with all tokens beyond its top counted as one."""
    top, mask = batch["logits"], batch["ids_mask"]
    teacher = (top["values"][mask].float() - top["logsumexp"][mask][:, None]).exp()
    ours = student(batch["ids"].long(), mask).gather(-1, top["indices"].long()[mask]).exp()
    teacher, ours = (torch.cat([p, 1 - p.sum(-1, keepdim=True)], -1).clamp(min=1e-9) for p in (teacher, ours))
    return (teacher * (teacher / ours).log()).sum(-1).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", nargs="?", type=Path, default=Path("teacher.zarr"))
    parser.add_argument("--sentences", type=int, default=400, help="how many the teacher reads")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)

    view = run_teacher(args.path, read_sentences()[: args.sentences])
    tokens = len(view["ids"].joined)
    raw = sum(field.joined.nbytes for field in view.fields.values())
    on_disk = sum(file.stat().st_size for file in args.path.rglob("*") if file.is_file())
    print(f"{view.num_samples:,} sentences, {tokens:,} tokens")
    print(f"{raw / tokens:.0f} bytes a token, and {on_disk / tokens:.0f} on disk with all metadata")

    student = Student().to(DEVICE)
    optimizer = torch.optim.Adam(student.parameters(), lr=0.01)
    loader = view.torch(DEVICE).loader(8, shuffle=True)
    for epoch in range(args.epochs):
        loader.set_epoch(epoch)
        total = 0.0
        for batch in loader:
            loss = divergence(student, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")


if __name__ == "__main__":
    main()
