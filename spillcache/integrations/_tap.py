"""Learn which samples a framework's loop has drawn from a loader."""

from collections.abc import Iterator
from typing import Any


class Tap:
    """A batch sampler that notes what it yields, since the loader runs ahead of the model."""

    def __init__(self, batch_sampler: Any) -> None:
        self._tapped = batch_sampler
        self._ahead: dict[int, list[Any]] = {}

    def indices(self, number: int) -> list[Any]:
        """Those of this batch of the pass. Earlier ones are forgotten."""
        self._ahead.pop(number - 1, None)
        return self._ahead[number]

    def __iter__(self) -> Iterator[Any]:
        self._ahead.clear()
        for number, batch in enumerate(self._tapped):
            self._ahead[number] = [int(key) if hasattr(key, "__index__") else key for key in batch]
            yield batch

    def __len__(self) -> int:
        return len(self._tapped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._tapped, name)
