"""An `iterX` loop: length-sorted, padded, time-major batches, read back unpadded and in data-set order.

python examples/length_sorted.py
"""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import spillcache
from spillcache import Field, Rows

VOCABULARY, HIDDEN = 50, 8


class Encoder(nn.Module):
    """Takes tokens of shape (time, batch), and gives states of shape (time, batch, hidden)."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, HIDDEN)
        self.rnn = nn.GRU(HIDDEN, HIDDEN)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.rnn(self.embed(tokens))[0]


def make_texts(size: int = 203) -> list[torch.Tensor]:
    return [torch.randint(1, VOCABULARY, (length,)) for length in torch.randint(1, 30, (size,)).tolist()]


def iter_x(
    texts: list[torch.Tensor], batch_size: int = 4, window: int = 20
) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """Time-major batches and their samples' positions, sorted by length within `window` batches."""
    for start in range(0, len(texts), window * batch_size):
        stop = min(start + window * batch_size, len(texts))
        order = sorted(range(start, stop), key=lambda position: len(texts[position]))
        for first in range(0, len(order), batch_size):
            positions = order[first : first + batch_size]
            yield pad_sequence([texts[position] for position in positions]), positions


@torch.no_grad()
def encode(model: nn.Module, texts: list[torch.Tensor]) -> spillcache.CacheView:
    # batch_dim=1 takes a time-major output as it is, padding included.
    fields = {"padded_states": Field(batch_dim=1)}
    with spillcache.SpillCache(budget_gb=0.05, fields=fields, num_samples=len(texts)) as cache:
        for tokens, positions in iter_x(texts):
            states = model(tokens)
            mask = (tokens != 0).T
            outputs = {
                "padded_states": states,
                "states": Rows(states.transpose(0, 1), mask=mask),  # Only the real tokens.
                "last_state": states[mask.sum(dim=1) - 1, range(len(positions))],
            }
            cache.append(outputs, index=positions)  # This is all that restoring the order takes.
    return cache.view()


def main() -> None:
    torch.manual_seed(0)
    texts = make_texts()
    view = encode(Encoder().eval(), texts)

    print("lengths of the first texts: ", [len(text) for text in texts[:8]])
    print("lengths of the first states:", [len(states) for states in view["states"][:8]])
    print("last states:", view["last_state"].shape)
    print("all tokens' states:", view["states"].joined.shape)
    print("padded to the longest text:", view["states"].padded(0).shape)


if __name__ == "__main__":
    main()
