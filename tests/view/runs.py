"""A run with every kind of field, and views of it beside the rows that they should show."""

import numpy as np

import spillcache
from tests.lazy.caches import BFLOAT16, append_all, noise

COUNT = 40
INDEX = 3 * np.arange(COUNT) + 1


def samples():
    """Each field is an array or a list of rows."""
    numbers = range(COUNT)
    return {
        "id": 2**62 + np.arange(COUNT),
        "flag": np.arange(COUNT) % 3 == 0,
        "logits": noise(COUNT, 5),
        "grid": noise(COUNT, 2, 3, dtype=BFLOAT16),
        "tokens": [np.arange(at % 4) + at for at in numbers],
        "hidden": [noise(at % 4, 3, dtype=np.float16, seed=at) for at in numbers],
        "image": [noise(1 + at % 2, 1 + at % 3, seed=at) for at in numbers],
        "boxes": [None if at % 5 == 2 else noise(at % 3, 4, seed=at) for at in numbers],
        "text": [f"sample {'é' * (at % 7)}" for at in numbers],
        "note": [None if at % 4 == 1 else "n" * (at % 3) for at in numbers],
        "raw": [bytes([at, 0] * (at % 3)) for at in numbers],
        "words": [["a", "bc"][: 1 + at % 2] for at in numbers],
    }


def picked(data, positions):
    return {
        key: rows[positions] if isinstance(rows, np.ndarray) else [rows[at] for at in positions]
        for key, rows in data.items()
    }


def two_ranks(path, data, seed=0):
    order = np.random.default_rng(seed).permutation(COUNT)
    fields = {key: spillcache.Field(optional=True) for key in ("boxes", "note") if key in data}
    for rank in range(2):
        mine = np.append(order[rank::2], order[0])
        with spillcache.SpillCache(
            path, rank=rank, world_size=2, fields=fields, attrs={"model": "m"}
        ) as cache:
            append_all(cache, picked(data, mine), index=INDEX[mine])
    return spillcache.open(path)


def _assigned(view, data):
    fields = {
        "pred": view["logits"].lazy.argmax(axis=1),
        "twice": view["tokens"] * 2,
        "own": np.arange(COUNT),
    }
    added = {"pred": data["logits"].argmax(axis=1), "twice": [2 * row for row in data["tokens"]]}
    return view.assign(fields), data | added | {"own": np.arange(COUNT)}


def _exploded(view, data):
    lengths = list(map(len, data["tokens"]))
    sample = np.repeat(np.arange(COUNT), lengths)
    tokens = {key: np.concatenate(data[key]) for key in ("tokens", "hidden")}
    places = {"_sample": sample, "_position": np.concatenate(list(map(np.arange, lengths)))}
    return view.explode(list(tokens)), picked(data, sample) | tokens | places


KINDS = {
    "whole": lambda view, data: (view, data),
    "taken": lambda view, data: (view.take([31, 2, 2, 17, 5]), picked(data, [31, 2, 2, 17, 5])),
    "empty": lambda view, data: (view.take([]), picked(data, [])),
    "assigned": _assigned,
    "exploded": _exploded,
    "concatenated": lambda view, data: (
        spillcache.concatenate([view.take(slice(25, None)), view.take(slice(9))]),
        picked(data, [*range(25, COUNT), *range(9)]),
    ),
}


def as_lists(rows):
    """Rows as plain Python, as Arrow's readers give them."""
    return [row.tolist() if isinstance(row, np.ndarray | np.generic) else row for row in rows]


def columns_of(data):
    return {key: as_lists(rows) for key, rows in data.items()}
