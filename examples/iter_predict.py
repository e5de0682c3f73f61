"""`iter_predict` and `iter_apply` without `np.concatenate`: logits, their costs, and MC dropout.

python examples/iter_predict.py
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import spillcache

VOCABULARY, CLASSES = 50, 4
PAD = 0


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.EmbeddingBag(VOCABULARY, 16, padding_idx=PAD)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(16, CLASSES))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.embed(tokens))


def make_data(size: int = 203, width: int = 12) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = torch.randint(1, VOCABULARY, (size, width))
    tokens[torch.arange(width) >= torch.randint(1, width + 1, (size, 1))] = PAD
    return tokens, torch.randint(CLASSES, (size,))


def iter_data(*tensors: torch.Tensor, batch_size: int = 32) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(tensor.split(batch_size) for tensor in tensors), strict=True)


def iter_predict(model: nn.Module, tokens: torch.Tensor, model_mode: str = "eval") -> spillcache.LazyArray:
    """The logits of every sample."""
    view = spillcache.predict(model, iter_data(tokens), model_mode=model_mode, budget_gb=0.05, progress=False)
    return view["output"]


def iter_apply(model: nn.Module, tokens: torch.Tensor, labels: torch.Tensor) -> spillcache.CacheView:
    """The logits, beside each batch's mean cost and token count. A number is stored once for each batch."""

    def step(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> dict[str, torch.Tensor]:
        x, y = batch
        logits = model(x)
        return {"logits": logits, "cost": F.cross_entropy(logits, y), "num_tokens": (x != PAD).sum()}

    return spillcache.predict(model, iter_data(tokens, labels), step=step, budget_gb=0.05, progress=False)


def mc_dropout(model: nn.Module, tokens: torch.Tensor, passes: int = 8) -> spillcache.LazyArray:
    """Class probabilities of shape (samples, passes, classes), with dropout left on."""

    def step(model: nn.Module, batch: tuple[torch.Tensor]) -> torch.Tensor:
        return torch.stack([model(batch[0]).softmax(dim=-1) for _ in range(passes)], dim=1)

    view = spillcache.predict(
        model, iter_data(tokens), step=step, model_mode="dropout", budget_gb=0.05, progress=False
    )
    return view["output"]


def iter_apply_numpy(results: Iterator[tuple[np.ndarray, float]]) -> tuple[spillcache.LazyArray, float]:
    """The same for a framework that hands back NumPy logits and a cost, as a TensorFlow session does."""
    with spillcache.SpillCache(budget_gb=0.05) as cache:
        for logits, cost in results:
            cache.append({"logits": logits, "cost": cost})
    view = cache.view()
    return view["logits"], view.batch_mean("cost")


def main() -> None:
    torch.manual_seed(0)
    model = Classifier()
    tokens, labels = make_data()

    predicted = iter_predict(model, tokens).argmax(axis=1)
    print(f"accuracy: {(predicted == labels.numpy()).mean():.3f}")

    result = iter_apply(model, tokens, labels)
    print(f"cost, summed over samples: {result.batch_mean('cost') * result.num_samples:.3f}")
    print(f"cost, weighted by batch size: {result.batch_mean('cost'):.4f}")
    print(f"cost, weighted by token count: {result.batch_mean('cost', weights='num_tokens'):.4f}")

    spread = mc_dropout(model, tokens).std(axis=1)
    print(f"MC dropout, mean spread of a probability: {spread.mean():.4f}")

    logits, cost = iter_apply_numpy((batch["logits"], float(batch["cost"])) for batch in result.batches)
    print(f"from NumPy batches: logits {logits.shape}, cost {cost:.4f}")


if __name__ == "__main__":
    main()
