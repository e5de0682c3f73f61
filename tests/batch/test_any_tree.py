"""Whatever the tree, dtypes, shapes and batch sizes, the same bits come back by every route."""

import math
import tempfile
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import spillcache
from spillcache import Rows, SpillCache
from tests.support import assert_same_rows, assert_same_tree

DTYPES = [
    "uint8",
    "int16",
    "int64",
    "float16",
    "float32",
    "complex128",
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e5m2,
]


@dataclass
class Leaf:
    """A recipe for one field."""

    kind: str
    dtype: np.dtype
    shape: list[int]

    def draw(self, size, rng):
        """What to append for a batch of `size`, and the rows that it holds."""

        def array(*shape):
            return np.frombuffer(rng.bytes(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)

        match self.kind:
            case "dense":
                value = array(*self.shape[::-1], size).T
                return value, list(value)
            case "changing":
                value = array(size, rng.integers(2, 4), *self.shape)
                return value, list(value)
            case "items":
                rows = [array(*rng.integers(4, size=1 + len(self.shape))) for _ in range(size)]
                return Rows(rows), rows
            case "masked":
                value, mask = array(size, 4, *self.shape), rng.random((size, 4)) < 0.6
                return Rows(value, mask=mask), [row[keep] for row, keep in zip(value, mask, strict=True)]
            case "runs":
                lengths = rng.integers(4, size=size)
                value = array(lengths.sum(), *self.shape)
                return Rows(value, lengths=lengths), np.split(value, lengths.cumsum())[:-1]
            case "strings":
                rows = ["".join(rng.choice(list("aé名🙂 "), rng.integers(5))) for _ in range(size)]
                return rows, rows
            case "lone":
                value = array()
                return value, [value]


def leaves(kinds):
    shapes = st.lists(st.sampled_from([0, 1, 2, 3, 37]), max_size=2)
    return st.builds(Leaf, st.sampled_from(kinds), st.sampled_from(DTYPES).map(np.dtype), shapes)


def branches(children):
    keys = st.text(st.characters(exclude_characters="/"), max_size=4) | st.integers(-2, 9)
    items = st.lists(st.tuples(keys, children), min_size=1, max_size=3, unique_by=lambda item: str(item[0]))
    return items.map(dict) | st.lists(children, min_size=1, max_size=3).map(tuple)


PER_SAMPLE = leaves(["dense", "changing", "items", "masked", "runs", "strings"])
TREES = st.fixed_dictionaries(
    {
        "x": PER_SAMPLE,
        "tree": st.recursive(PER_SAMPLE, lambda inner: branches(inner | st.none()), max_leaves=6),
    },
    optional={"loss": leaves(["lone"])},
)


def map_tree(function, tree, path=()):
    """`tree` with `function(path, leaf)` in place of each leaf."""
    if isinstance(tree, dict):
        return {key: map_tree(function, child, (*path, str(key))) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_tree(function, child, (*path, str(at))) for at, child in enumerate(tree))
    return None if tree is None else function("/".join(path), tree)


def check(view, tree, sizes, rows):
    """`rows[path][number]` holds the rows of that field in that batch."""
    assert (view.num_samples, view.num_batches) == (sum(sizes), len(sizes))
    assert list(view.fields) == list(rows)
    joined = {path: [row for batch in batches for row in batch] for path, batches in rows.items()}
    for path, field in view.fields.items():
        assert_same_rows(field, joined[path])

    def batch(number):
        return map_tree(
            lambda path, leaf: rows[path][number][0 if leaf.kind == "lone" else slice(None)], tree
        )

    def sample(position):
        per_sample = {key: node for key, node in tree.items() if key != "loss"}
        return map_tree(lambda path, _: joined[path][position], per_sample)

    assert_same_tree(view.batches, [batch(number) for number in range(len(sizes))])
    assert_same_tree(view.samples, [sample(position) for position in range(sum(sizes))])


@settings(max_examples=100)
@given(
    tree=TREES,
    steps=st.lists(
        st.tuples(st.sampled_from([0, 1, 2, 3, 9]), st.sampled_from(["append", "append", "flush", "reopen"])),
        min_size=1,
        max_size=5,
    ).filter(lambda steps: any(size for size, _ in steps)),
    compression=st.sampled_from(["fast", "small", "none"]),
    seed=st.integers(0, 99),
)
def test_the_same_bits_come_back_through_fields_samples_and_batches(tree, steps, compression, seed):
    rng, rows, sizes = np.random.default_rng(seed), {}, []

    def draw(path, leaf):
        value, held = leaf.draw(sizes[-1], rng)
        rows.setdefault(path, []).append(held)
        return value

    with tempfile.TemporaryDirectory() as path:
        options = {"mode": "a", "budget_gb": 0.002, "compression": compression}
        cache = SpillCache(path, **options)
        try:
            for size, step in steps:
                if step == "flush":
                    cache.flush()
                elif step == "reopen":
                    cache.close()
                    cache = SpillCache(path, **options)
                sizes.append(size)
                cache.append(map_tree(draw, tree))
            check(cache.view(), tree, sizes, rows)
        finally:
            cache.close()
        check(spillcache.open(path), tree, sizes, rows)
