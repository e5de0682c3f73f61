"""Run a frozen encoder once, then train a linear probe on each layer's tokens from the cache.

    python examples/linear_probe.py features.zarr

The probes learn a generated sentence's topic from any one of its tokens, and are scored on nouns that
training never saw. `explode` gives each token its sentence's topic, so the two are shuffled together.
Needs transformers and torchmetrics.
"""

import argparse
import itertools
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate
from torchmetrics.classification import MulticlassAccuracy
from transformers import AutoModel, AutoTokenizer

import spillcache

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = [
    ["horse", "rabbit", "sparrow", "tiger", "goat", "whale", "fox", "lizard", "sheep", "owl"],
    ["soup", "bread", "cheese", "salad", "pasta", "cake", "stew", "sandwich", "pie", "rice"],
    ["truck", "bicycle", "tram", "ferry", "van", "tractor", "bus", "scooter", "train", "taxi"],
    ["violin", "trumpet", "piano", "drum", "flute", "harp", "guitar", "cello", "banjo", "clarinet"],
]
TRAINING_NOUNS = 7
PEOPLE = ["My neighbour", "The teacher", "A tourist", "Her brother", "Our guest"]
ACTIONS = ["asked about", "took a photo of", "pointed at", "wrote about", "walked past"]


def write_sentences(count: int) -> list[dict]:
    sentences = [
        {"text": f"{person} {action} the {noun}.", "topic": topic, "held_out": place >= TRAINING_NOUNS}
        for person, action in itertools.product(PEOPLE, ACTIONS)
        for topic, nouns in enumerate(TOPICS)
        for place, noun in enumerate(nouns)
    ]
    return random.Random(0).sample(sentences, min(count, len(sentences)))


def extract_features(path: Path, count: int) -> spillcache.CacheView:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def collate(sentences: list[dict]) -> dict:
        batch = default_collate(sentences)
        return {**batch, "tokens": dict(tokenizer(batch["text"], padding=True, return_tensors="pt"))}

    def step(model: torch.nn.Module, batch: dict) -> dict:
        layers = model(**batch["tokens"], output_hidden_states=True).hidden_states
        return {"layers": spillcache.Rows(layers, mask=batch["tokens"]["attention_mask"])}

    return spillcache.predict(
        AutoModel.from_pretrained(MODEL),
        DataLoader(write_sentences(count), batch_size=64, collate_fn=collate),
        path,
        step=step,
        keep=["topic", "held_out"],
        mode="a",  # a second run finds the features there, and returns at once
        fingerprint="topic sentences, every token",
    )


def train_probe(train: spillcache.CacheView, depth: int, epochs: int) -> torch.nn.Module:
    layer = f"layers/{depth}"
    probe = torch.nn.Linear(train[layer].shape[1], len(TOPICS))
    optimizer = torch.optim.Adam(probe.parameters(), lr=0.01)
    loader = train.loader(128, keys=[layer, "topic"], shuffle=True)
    for epoch in range(epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(probe(batch["layers"][depth]), batch["topic"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return probe.requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", type=Path, default=Path("features.zarr"))
    parser.add_argument("--sentences", type=int, default=1000, help="how many to encode, at most 1000")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    torch.manual_seed(0)

    features = extract_features(args.path, args.sentences)
    held_out = np.asarray(features["held_out"])
    train, test = (features.take(rows).explode(["layers"]) for rows in (~held_out, held_out))
    print(f"Training on {train.num_samples} tokens, scoring on {test.num_samples}")

    for depth in range(len(features["layers"])):
        probe = train_probe(train, depth, args.epochs)
        accuracy = MulticlassAccuracy(len(TOPICS), average="micro")
        for batch in test.loader(1024, keys=[f"layers/{depth}", "topic"]):
            accuracy.update(probe(batch["layers"][depth]), batch["topic"])
        print(f"layer {depth}: {accuracy.compute():.1%}")


if __name__ == "__main__":
    main()
