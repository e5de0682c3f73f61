"""Find where a sentiment classifier goes wrong, in a process that never imports torch.

    python examples/error_analysis.py reviews.zarr

The first run classifies generated reviews in a child process. Later runs only reopen the cache.
A review's label follows from its template, and some templates are meant to trip the model.
Needs transformers and matplotlib.
"""

import argparse
import itertools
import multiprocessing
import random
from pathlib import Path

import numpy as np

import spillcache

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTIMENTS = ["negative", "positive"]
SUBJECTS = ["film", "plot", "acting", "script", "ending", "music", "dialogue", "cast", "pacing", "sequel"]
ADJECTIVES = [
    ["awful", "dull", "clumsy", "tedious", "bland", "weak", "lifeless", "forgettable"],
    ["superb", "charming", "gripping", "clever", "moving", "strong", "lively", "memorable"],
]
# {same} is an adjective with the review's own sentiment, and {opposite} one with the other.
TEMPLATES = {
    "plain": "The {subject} is {same}.",
    "negated": "The {subject} is not {opposite}.",
    "contrast": "I expected the {subject} to be {opposite}, but it is {same}.",
    "hearsay": "Critics call the {subject} {opposite}. They are wrong.",
    "denied": "Nobody could call the {subject} {opposite}.",
    "double negative": "I cannot say that the {subject} is not {same}.",
}


def write_reviews(count: int) -> list[dict]:
    rng = random.Random(0)
    combinations = list(itertools.product(TEMPLATES, SUBJECTS, [0, 1], range(len(ADJECTIVES[0]))))
    rng.shuffle(combinations)
    return [
        {
            "text": TEMPLATES[template].format(
                subject=subject, same=ADJECTIVES[label][word], opposite=ADJECTIVES[1 - label][word]
            ),
            "template": template,
            "label": label,
        }
        for template, subject, label, word in combinations[:count]
    ]


def classify(path: Path, count: int) -> None:
    from torch.utils.data import DataLoader, default_collate
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)

    def collate(reviews: list[dict]) -> dict:
        batch = default_collate(reviews)
        return {**batch, **tokenizer(batch["text"], padding=True, return_tensors="pt")}

    loader = DataLoader(write_reviews(count), batch_size=32, collate_fn=collate)
    spillcache.predict(
        model, loader, path, inputs=["input_ids", "attention_mask"], keep=["text", "template", "label"]
    )


def negative_log_likelihood(logits: np.ndarray, label: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(label)), label]


def top_probability(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits.max(axis=1) - np.logaddexp.reduce(logits, axis=1))


def report_errors(preds: spillcache.CacheView, correct: np.ndarray) -> None:
    print(f"Accuracy: {correct.mean():.1%} of {preds.num_samples} reviews")
    for template in TEMPLATES:
        print(f"  {template:<16}{correct[np.asarray(preds['template'] == template)].mean():7.1%}")

    print("Worst examples:")
    losses, rows = preds["logits"].map(negative_log_likelihood, preds["label"]).topk(5)
    for loss, review in zip(losses, preds.take(rows).samples, strict=True):
        print(f"  loss {loss:5.2f}  {SENTIMENTS[review['label']]:<9} {review['text']}")


def plot_calibration(confidence: spillcache.LazyArray, correct: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    # This model is nearly always sure, so the bins narrow towards 1.
    edges = [0.5, 0.9, 0.99, 0.999, 1.0]
    counts, _ = confidence.histogram(edges)
    hits, _ = np.histogram(confidence[correct], edges)
    claimed, _ = np.histogram(confidence[:], edges, weights=confidence[:])
    error = np.abs(hits - claimed).sum() / counts.sum()
    print(f"Expected calibration error: {error:.1%}")

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    bins = np.arange(len(counts))
    for shift, total, name, colour in [(-0.2, claimed, "confidence", "0.7"), (0.2, hits, "accuracy", "C0")]:
        bars = axes.bar(bins + shift, 100 * total / np.maximum(counts, 1), 0.4, label=name, color=colour)
        axes.bar_label(bars, fmt="%.1f")
    ranges = itertools.pairwise(edges)
    axes.set_xticks(
        bins, [f"{a:.1%} to {b:.1%}\n{n} reviews" for (a, b), n in zip(ranges, counts, strict=True)]
    )
    axes.set(xlabel="Probability of the predicted class", ylabel="Mean over the bin, %", ylim=(0, 108))
    axes.set_title(f"Calibration: confidence and accuracy differ by {error:.1%} on average")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=150)
    print(f"Wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", type=Path, default=Path("reviews.zarr"))
    parser.add_argument("--reviews", type=int, default=960, help="how many to classify, at most 960")
    parser.add_argument("--plot", type=Path, default=Path("calibration.png"))
    args = parser.parse_args()

    if not args.path.exists():
        child = multiprocessing.get_context("spawn").Process(target=classify, args=(args.path, args.reviews))
        child.start()
        child.join()
        if child.exitcode:
            raise SystemExit(child.exitcode)

    preds = spillcache.open(args.path)
    correct = np.asarray(preds["logits"].argmax(axis=1) == preds["label"])  # streams; one byte a review
    report_errors(preds, correct)
    plot_calibration(preds["logits"].map(top_probability), correct, args.plot)


if __name__ == "__main__":
    main()
