"""The check on resuming, on MiniLM's embeddings and distilgpt2's logits of real sentences."""

import functools
import re
from dataclasses import dataclass, field, replace
from pydoc_data.topics import topics
from typing import Any

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import spillcache
from spillcache import Field, Rows, StaleCacheError

MINILM, GPT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
PROSE = " ".join(" ".join(topics.values()).split())
SENTENCES = list(dict.fromkeys(re.findall(r"[A-Z][a-z]* [a-z ,]{20,60}\.", PROSE)))[:11]


@pytest.fixture(scope="module")
def load():
    @functools.cache
    def load(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        kind = transformers.AutoModel if name == MINILM else transformers.AutoModelForCausalLM
        return tokenizer, kind.from_pretrained(name)

    return load


def states(model, batch):
    return model.base_model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)[0]


def pooled(model, batch):
    """The mean over each sentence's tokens: of the hidden states, or of a language model's logits."""
    mask = batch["attention_mask"][..., None]
    mean = (states(model, batch) * mask).sum(1) / mask.sum(1)
    return getattr(model, "lm_head", torch.nn.Identity())(mean).float()


def tokens(model, batch):
    return Rows(states(model, batch), mask=batch["attention_mask"])


def in_bfloat16(step):
    return torch.autocast("cpu", torch.bfloat16)(step)


def best(model, batch):
    return pooled(model, batch).argmax(1)


def generated(sample):
    def step(model, batch):
        ids = batch["input_ids"][:, :4]
        options = {"max_new_tokens": 3, "do_sample": sample, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, 4:]

    return step


@dataclass(frozen=True)
class Call:
    step: Any = pooled
    texts: Any = tuple(SENTENCES[:10])
    prompt: str = ""
    batch_size: int = 4
    padding: dict = field(default_factory=dict)
    collator: Any = None
    options: dict = field(default_factory=dict)

    def __call__(self, tokenizer, model, path, **options):
        def collate(texts):
            encoded = tokenizer([self.prompt + text for text in texts], padding=True, **self.padding)
            if self.collator:
                return self.collator(tokenizer)(
                    [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]
                )
            return encoded.convert_to_tensors("pt")

        loader = DataLoader(self.texts, self.batch_size, collate_fn=collate)
        return spillcache.predict(
            model, loader, path, step=self.step, mode="a", progress=False, **self.options, **options
        )


PLAIN = Call()
DROPOUT = Call(options={"model_mode": "dropout", "fingerprint": "dropout"})
TOP = {"fields": {"output": Field(topk=20, dtype="float16")}}
MASKED = Call(collator=transformers.DataCollatorForLanguageModeling, options={"fingerprint": "masked"})
SAMPLED = Call(generated(sample=True), options={"fingerprint": "sampled"})
HONEST = {
    "another batch size": (PLAIN, Call(batch_size=3)),
    "one-sample batches": (Call(batch_size=1, texts=SENTENCES[:3]),) * 2,
    "other padding": (Call(states), Call(states, padding={"pad_to_multiple_of": 24})),
    "ragged tokens, another batch size": (Call(tokens), Call(tokens, batch_size=3)),
    "autocast": (PLAIN, Call(in_bfloat16(pooled))),
    "autocast, with a top k": (Call(options=TOP), Call(in_bfloat16(pooled), options=TOP)),
    "autocast, with an argmax": (Call(best), Call(in_bfloat16(best))),
    "dropout": (DROPOUT, DROPOUT),
}
CHANGED = {
    "another prompt": (PLAIN, Call(prompt="query: ")),
    "the data is shifted by one": (PLAIN, Call(texts=SENTENCES[1:])),
    "one text is edited": (PLAIN, Call(texts=["Not so. " + SENTENCES[0], *SENTENCES[1:10]])),
    "shorter truncation": (PLAIN, Call(padding={"truncation": True, "max_length": 6})),
    "ragged tokens, truncated": (Call(tokens), Call(tokens, padding={"truncation": True, "max_length": 6})),
    "another pooling": (PLAIN, Call(lambda model, b: pooled(model, {key: b[key][:, :1] for key in b}))),
    "shifted, under dropout": (DROPOUT, replace(DROPOUT, texts=SENTENCES[1:])),
}


def cases(table, **extra):
    shared = [
        pytest.param(model, *table[name], id=f"{name}-{model[-6:]}")
        for model in (MINILM, GPT)
        for name in table
    ]
    return shared + [pytest.param(*case, id=name) for name, case in extra.items()]


@pytest.mark.parametrize(
    ("name", "first", "second"),
    cases(
        HONEST,
        masked=(MINILM, MASKED, MASKED),
        sampled=(GPT, SAMPLED, SAMPLED),
        greedy=(GPT, Call(generated(sample=False)), Call(generated(sample=False), batch_size=3)),
    ),
)
def test_an_honest_resume_passes(load, path, name, first, second):
    torch.manual_seed(0)
    first(*load(name), path, max_batches=2)
    assert second(*load(name), path).num_samples == len(second.texts)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    cases(CHANGED, greedy=(GPT, Call(generated(sample=False)), Call(generated(sample=False), prompt="Q: "))),
)
def test_a_change_is_caught(load, path, name, first, second):
    torch.manual_seed(0)
    first(*load(name), path, max_batches=2)
    with pytest.raises(StaleCacheError, match=r"field 'output', sample \d"):
        second(*load(name), path)
