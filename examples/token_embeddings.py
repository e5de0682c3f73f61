"""Store all-MiniLM-L6-v2's embedding of every token of real sentences, without padding, beside string ids.

    python examples/token_embeddings.py tokens.zarr

Then search them, matching each token of a query to its closest token in each sentence. Needs `transformers`.
"""

import argparse
import re
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import spillcache

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32


def read_sentences() -> dict[str, str]:
    """The distinct sentences of Python's documentation, by ids such as "assert:2"."""
    ids = {}
    for topic, text in topics.items():
        for number, sentence in enumerate(
            re.findall(r"[A-Z][a-z]* [^.*=]{20,300}\.", " ".join(text.split()))
        ):
            ids.setdefault(sentence, f"{topic}:{number}")
    return {name: sentence for sentence, name in ids.items()}


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--sentences", type=int, help="how many to store (default: all)")
    parser.add_argument("--query", default="How do I add debugging checks to my code?")
    args = parser.parse_args()

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()
    sentences = list(read_sentences().items())[: args.sentences]

    padded_tokens = 0
    with spillcache.SpillCache(args.path, mode="w", budget_gb=0.016) as cache:
        for start in range(0, len(sentences), BATCH_SIZE):
            ids, texts = zip(*sentences[start : start + BATCH_SIZE], strict=True)
            batch = tokenizer(list(texts), padding=True, return_tensors="pt")
            embeddings = spillcache.Rows(model(**batch).last_hidden_state, mask=batch.attention_mask)
            cache.append({"id": ids, "text": texts, "embeddings": embeddings})
            padded_tokens += batch.attention_mask.numel()

    stored = spillcache.open(args.path)
    embeddings = stored["embeddings"]
    print(
        f"{len(embeddings):,} sentences, {len(embeddings.joined):,} tokens ({padded_tokens:,} with padding)"
    )
    print(f"{stored['id'][0]} has shape {embeddings[0].shape}; joined, all have {embeddings.joined.shape}")

    query = unit(model(**tokenizer(args.query, return_tensors="pt")).last_hidden_state[0].numpy())
    similarity = embeddings.joined.map(lambda tokens: unit(tokens) @ query.T)[:]
    scores = np.maximum.reduceat(similarity, embeddings.offsets[:-1]).mean(axis=1)
    print(f"\n{args.query}")
    for position in np.argsort(-scores)[:3]:
        print(f"  {scores[position]:.2f}  {stored['id'][position]}  {stored['text'][position]}")


if __name__ == "__main__":
    main()
