"""Score a segmentation model on images of differing sizes, whose logits are ten times the budget.

    python examples/segmentation.py masks.zarr

A small network learns for a few seconds to find discs and stripes in generated, noisy images.
Nothing is downloaded.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

import spillcache

CLASSES = ["background", "disc", "stripe"]


def draw(rng: np.random.Generator, height: int, width: int) -> tuple[torch.Tensor, torch.Tensor, float]:
    """An image, its mask, and how noisy it is."""
    y, x = np.mgrid[:height, :width] / min(height, width)
    mask = np.zeros((height, width), np.uint8)
    mask[abs(x - y * rng.uniform(-1, 1) - rng.uniform(0.3, 0.7)) < 0.1] = 2
    mask[np.hypot(*(np.stack([y, x]) - rng.uniform(0.2, 0.8, (2, 1, 1)))) < 0.2] = 1
    noise = rng.uniform(0.5, 4)
    image = np.array([0.0, 1.0, -1.0])[mask] + noise * rng.standard_normal(mask.shape)
    return torch.tensor(image, dtype=torch.float32)[None], torch.from_numpy(mask), noise


def train(rng: np.random.Generator) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 5, padding=2), nn.ReLU(), nn.Conv2d(4, len(CLASSES), 5, padding=2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(150):
        image, mask, _ = draw(rng, 64, 64)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(image[None]), mask[None].long()).backward()
        optimizer.step()
    return model.eval()


def write(path: Path, budget_gb: float) -> None:
    rng = np.random.default_rng(0)
    model = train(rng)
    with torch.no_grad(), spillcache.SpillCache(path, budget_gb=budget_gb) as cache:
        while cache.stats().total_gb < 11 * budget_gb:
            image, mask, noise = draw(rng, *rng.integers(200, 500, 2))
            cache.append({"logits": model(image[None]), "mask": mask[None], "noise": [noise]})


def score(path: Path, budget_gb: float) -> None:
    run = spillcache.open(path, budget_gb=budget_gb)
    print(run)
    pred, mask = run["logits"].lazy.argmax(axis=1), run["mask"]

    found, wanted = pred > 0, mask > 0
    overlap = (found & (pred == mask)).sum(axis=(1, 2))
    dice = 2 * overlap / (found.sum(axis=(1, 2)) + wanted.sum(axis=(1, 2)))
    print(f"\nMean Dice of the foreground: {dice.mean():.3f}")

    count = len(CLASSES)
    confusion = np.bincount((mask * count + pred).ravel(), minlength=count**2).reshape(count, count)
    print("\nPixels, by true class (rows) and predicted class:")
    for name, row in zip(CLASSES, confusion, strict=True):
        print(f"{name:>12}", *(f"{pixels:>12,}" for pixels in row))

    print("\nThe worst images:")
    for at in np.argsort(dice)[:3]:
        height, width = mask.shapes[at]
        print(f"  image {at}: Dice {dice[at]:.3f}, {height} x {width}, noise {run['noise'][at]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--budget-gb", type=float, default=0.05)
    args = parser.parse_args()
    if not args.path.exists():
        write(args.path, args.budget_gb)
    score(args.path, args.budget_gb)


if __name__ == "__main__":
    main()
