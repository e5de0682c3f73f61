"""A trainer's `validate`: tuple outputs, string ids, a criterion, metric objects and part of the loader.

python examples/validate.py
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import spillcache

CLASSES = 5


class Net(nn.Module):
    """Returns (logits, embedding)."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(20, 32), nn.ReLU())
        self.head = nn.Linear(32, CLASSES)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        embedding = self.body(x)
        return self.head(embedding), embedding


class TopK:
    """Any object with `update` and `compute` will do, such as one from torchmetrics."""

    def __init__(self, k: int) -> None:
        self.k, self.hits, self.seen = k, 0, 0

    def update(self, logits: torch.Tensor, target: torch.Tensor) -> None:
        self.hits += int((logits.topk(self.k).indices == target[:, None]).sum())
        self.seen += len(target)

    def compute(self) -> float:
        return self.hits / self.seen


def make_loader(size: int = 203) -> DataLoader:
    """Batches of (input, target, meta)."""
    samples = [(torch.randn(20), i % CLASSES, {"id": f"scan-{i:04}"}) for i in range(size)]
    return DataLoader(samples, batch_size=16)


def validate(
    model: nn.Module,
    loader: DataLoader,
    criterion: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    metrics: dict[str, Any],
    fraction: float = 1.0,
) -> tuple[dict[str, float], spillcache.CacheView]:
    """The average loss and metrics over the first `fraction` of the batches, and the predictions."""

    def step(model: nn.Module, batch: list[Any]) -> dict[str, Any]:
        x, target, meta = batch
        output = model(x)
        return {"output": output, "target": target, "id": meta["id"], "loss": criterion(output[0], target)}

    num_batches = math.ceil(fraction * len(loader))
    view = spillcache.predict(
        model, loader, step=step, max_batches=num_batches, budget_gb=0.05, progress=False
    )
    scores = {name: view.compute(metric, "output/0", "target") for name, metric in metrics.items()}
    return {"loss": view.batch_mean("loss"), **scores}, view


def main() -> None:
    torch.manual_seed(0)
    metrics = {"top1": TopK(1), "top3": TopK(3)}
    scores, view = validate(Net(), make_loader(), nn.CrossEntropyLoss(), metrics, fraction=0.5)

    print(f"{view.num_samples} samples:", ", ".join(f"{name} {value:.3f}" for name, value in scores.items()))
    logits, embeddings = view["output"]
    wrong = logits.argmax(axis=1) != view["target"][:]
    print("first mistakes:", ", ".join(view["id"][wrong][:3]))
    print("embeddings:", embeddings.shape)


if __name__ == "__main__":
    main()
