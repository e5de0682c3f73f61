"""Keep distilgpt2's 64 likeliest next tokens for real text, then train a small student from the cache.

    python examples/distill.py teacher.zarr

A token's logits take 201 KB, and its top 64 under 300 bytes. Padding is not stored. The student trains under
the `Trainer`, in one process or under `torchrun`, once the cache is there. Needs the `transformers` extra.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
)

import spillcache
from spillcache import Field, Rows

TEACHER = "distilbert/distilgpt2"
TOP, END = 64, 50_256  # the token that ends a text also pads it
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def read_sentences() -> list[str]:
    """The distinct sentences of Python's documentation."""
    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"[A-Z][a-z]* [^.*=]{20,300}\.", text)))


def targets_of(input_ids: Tensor) -> Tensor:
    """The token that follows each, with an axis to gather by."""
    return nn.functional.pad(input_ids[:, 1:], (0, 1), value=END)[..., None]


def run_teacher(path: Path, sentences: list[str]) -> spillcache.CacheView:
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    tokenizer.pad_token = tokenizer.eos_token

    def tokenize(texts: list[str]) -> dict:
        return dict(tokenizer(texts, padding=True, return_tensors="pt"))

    def step(model: nn.Module, batch: dict) -> Rows:
        ids, logits = batch["input_ids"], model(**batch).logits
        # The token that really follows is often not among the top, and says most about the text.
        target = logits.gather(-1, targets_of(ids)).squeeze(-1) - logits.logsumexp(-1)
        return Rows(
            {"input_ids": ids, "top": logits, "target_log_prob": target}, mask=batch["attention_mask"]
        )

    return spillcache.predict(
        AutoModelForCausalLM.from_pretrained(TEACHER).to(DEVICE),
        DataLoader(sentences, batch_size=8, collate_fn=tokenize),
        path,
        step=step,
        fields={"top": Field(topk=TOP, dtype="float16"), "input_ids": Field(dtype="uint16")},
        mode="a",  # a second run finds the teacher's work there
        fingerprint="sentences of Python's documentation",
    )


class Student(GPT2LMHeadModel):
    def forward(self, input_ids: Tensor, attention_mask: Tensor, top: dict, target_log_prob: Tensor) -> dict:
        """The cross-entropy with the teacher over its top tokens, the target, and all the others as one."""
        hidden = self.transformer(input_ids, attention_mask=attention_mask).last_hidden_state
        ours = self.lm_head(hidden[attention_mask]).log_softmax(-1)

        targets = targets_of(input_ids)
        beyond_top = (top["indices"] != targets).all(-1, keepdim=True)  # or the target would count twice
        theirs = (top["values"] - top["logsumexp"][..., None]).exp()
        theirs = torch.cat([theirs, target_log_prob[..., None].exp() * beyond_top], -1)[attention_mask]
        kept = torch.cat([top["indices"], targets], -1)[attention_mask]

        others = ours.scatter(-1, kept, -torch.inf).logsumexp(-1)
        return {"loss": -((theirs * ours.gather(-1, kept)).sum(-1) + (1 - theirs.sum(-1)) * others).mean()}


def train(view: spillcache.CacheView, epochs: int, folder: str) -> Trainer:
    class FromCache(Trainer):
        def get_train_dataloader(self) -> DataLoader:
            padding = {"pad": {"input_ids": END}, "masks": {"attention_mask": "input_ids"}}
            return DataLoaderShard(view.loader(8, shuffle=True, rank="auto", **padding), batch_size=None)

    arguments = TrainingArguments(
        folder,
        num_train_epochs=epochs,
        learning_rate=0.02,
        lr_scheduler_type="constant",
        logging_strategy="epoch",
        save_strategy="no",
        use_cpu=DEVICE == "cpu",
        disable_tqdm=True,
    )
    trainer = FromCache(Student(GPT2Config(n_layer=1, n_embd=64, n_head=2, use_cache=False)), arguments)
    trainer.train()
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", nargs="?", type=Path, default=Path("teacher.zarr"))
    parser.add_argument("--sentences", type=int, default=400, help="how many the teacher reads")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)

    if "RANK" in os.environ:  # under torchrun, whose ranks cannot all be the cache's one writer
        view = spillcache.open(args.path)
    else:
        view = run_teacher(args.path, read_sentences()[: args.sentences])
    tokens = len(view["input_ids"].joined)
    raw = sum(field.joined.size * field.stored_dtype.itemsize for field in view.fields.values())
    on_disk = sum(file.stat().st_size for file in args.path.rglob("*") if file.is_file())
    print(f"{view.num_samples:,} sentences, {tokens:,} tokens")
    print(f"{raw / tokens:.0f} bytes a token, and {on_disk / tokens:.0f} on disk with all metadata")

    with tempfile.TemporaryDirectory() as folder:
        history = train(view, args.epochs, folder).state.log_history
    for epoch, loss in enumerate(entry["loss"] for entry in history if "loss" in entry):
        print(f"epoch {epoch}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
