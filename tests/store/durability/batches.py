"""The batches that these tests store, and the check that a cache holds exactly them.

A batch's values depend on the sitting that wrote it, so rows left behind by a dead writer never pass for
those of the writer that resumed. A run is therefore described by its history: each batch's sitting.
"""

import functools

import numpy as np

import spillcache
from spillcache import Field, Rows
from tests.support import assert_same_bits

TURNS_AT = 2  # the first batch in which the field "turns" has another shape
# Small enough that a few batches spill, and that "x" and "turns" fill several shards.
OPTIONS = {
    "budget_gb": 0.00014,
    "fields": {"x": Field(chunks=(1, 64)), "turns": Field(chunks=(1, 1))},
    "checkpoint_s": None,
}


@functools.cache
def values(number, sitting):
    rng = np.random.default_rng([number, sitting])
    size = 5 + number % 3
    return {
        "x": rng.integers(1, 1000, (size, 256)).astype(np.float32),
        "turns": rng.integers(1, 1000, (size, 16 if number < TURNS_AT else 1), np.int16),
        "tokens": [rng.integers(1, 1000, (row % 4, 3)) for row in range(size)],
        "id": [f"é{number}.{sitting}" * (row % 3) for row in range(size)],
        "sitting": np.int64(sitting),
    }


def batch(number, sitting=0):
    return values(number, sitting) | {"tokens": Rows(values(number, sitting)["tokens"])}


def rows(history, name):
    found = [values(number, sitting)[name] for number, sitting in enumerate(history)]
    return found if name == "sitting" else [row for part in found for row in part]


def assert_field(view, name, history):
    found, wanted = view[name][:], rows(history, name)
    if name in ("x", "sitting"):
        assert_same_bits(found, np.array(wanted))
    elif name == "id":
        assert list(found) == wanted
    else:
        assert list(map(_exactly, found)) == list(map(_exactly, wanted))


def _exactly(row):
    return row.dtype, row.shape, row.tobytes()


def assert_holds(view, history):
    assert (view.num_batches, view.num_samples) == (len(history), len(rows(history, "id")))
    if history:
        for name in values(0, 0):
            assert_field(view, name, history)
        assert list(view.batches[len(history) - 1]["id"]) == values(len(history) - 1, history[-1])["id"]


def history_of(view):
    """The history that a view claims, once all its values are seen to match it."""
    history = tuple(view["sitting"][:].tolist()) if view.num_batches else ()
    assert_holds(view, history)
    return history


def committed(path):
    return history_of(spillcache.open(path, partial=True))


def stock_arrays(history):
    """What stock Zarr should find in the fields' arrays, by directory."""
    if not history:
        return {}
    turns, text = rows(history, "turns"), [np.frombuffer(s.encode(), np.uint8) for s in rows(history, "id")]
    dense = len(rows(history[:TURNS_AT], "id"))
    found = {name: np.array(rows(history, name)) for name in ("x", "sitting")}
    found["_spillcache/batches"] = np.cumsum([len(values(*batch)["id"]) for batch in enumerate(history)])
    found["turns/dense" if turns[dense:] else "turns"] = np.array(turns[:dense])
    for name, ragged in (("tokens", rows(history, "tokens")), ("id", text), ("turns", turns[dense:])):
        if ragged:
            found[f"{name}/values"] = np.concatenate([row.ravel() for row in ragged])
            found[f"{name}/offsets"] = np.cumsum([0, *(row.size for row in ragged)])
            found[f"{name}/shapes"] = np.array([row.shape for row in ragged])
    return found
