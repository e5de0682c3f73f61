"""Every way that a lazy array comes about. Each returns it with the ndarray that it stands for."""

import numpy as np

import spillcache
from tests.lazy.caches import BFLOAT16, append_all, in_ram, noise, pad, store

VALUES = noise(23, 5, 6)
ORDER = np.random.default_rng(1).permutation(len(VALUES))
GRID = {"x": (3, 2, 4)}  # divides no axis evenly
TOKENS = [noise(length, 4, seed=seed) for seed, length in enumerate([3, 0, 7, 1, 1, 5, 0, 2, 6, 4, 0])]
LAYOUTS = {}


def layout(make):
    LAYOUTS[make.__name__] = make
    return make


@layout
def ram(path):
    return in_ram({"x": VALUES})["x"], VALUES


@layout
def ram_grid(path):
    return in_ram({"x": VALUES}, chunks=GRID)["x"], VALUES


@layout
def disk(path):
    return store(path, {"x": VALUES})["x"], VALUES


@layout
def disk_grid(path):
    return store(path, {"x": VALUES}, chunks=GRID)["x"], VALUES


@layout
def uncompressed_split_rows(path):
    return store(path, {"x": VALUES}, chunks={"x": (1, 2, 6)}, compression="none")["x"], VALUES


@layout
def ram_and_disk(path):
    values = noise(101, 30, 250)
    with spillcache.SpillCache(budget_gb=0.002, tmp_dir=path.parent) as cache:
        append_all(cache, {"x": values})
        assert cache.stats().spilled
        return cache.view()["x"], values


@layout
def resumed(path):
    store(path, {"x": VALUES[:10]}, chunks=GRID)
    with spillcache.SpillCache(path, mode="a") as cache:
        append_all(cache, {"x": VALUES[10:]})
        return cache.view()["x"], VALUES


@layout
def larger_than_the_budget(path):
    values = noise(40, 9, 1100)
    return store(path, {"x": values}, view_gb=0.001)["x"], values


@layout
def one_axis(path):
    return store(path, {"x": VALUES[:, 0, 0]}, chunks={"x": (4,)})["x"], VALUES[:, 0, 0]


@layout
def bfloat16(path):
    values = VALUES.astype(BFLOAT16)
    return store(path, {"x": values}, chunks=GRID)["x"], values.astype(np.float32)


@layout
def no_rows(path):
    return store(path, {"x": VALUES[:0]})["x"], VALUES[:0]


@layout
def empty_rows(path):
    return store(path, {"x": VALUES[:, :0]})["x"], VALUES[:, :0]


@layout
def expression(path):
    scale, bias = noise(23, 1, 6, seed=2), noise(5, 1, seed=3)
    view = store(path, {"x": VALUES, "scale": scale}, chunks=GRID)
    return view["x"] * view["scale"] - bias, VALUES * scale - bias


@layout
def mapped(path):
    def rotate(block):
        return block.transpose(0, 2, 1)[:, 1:]

    return store(path, {"x": VALUES}, chunks=GRID)["x"].map(rotate), rotate(VALUES)


@layout
def padded(path):
    return store(path, {"x": TOKENS}, 3)["x"].padded(-1), pad(TOKENS, -1)


@layout
def padded_left(path):
    return store(path, {"x": TOKENS}, 3)["x"].padded(9, side="left"), pad(TOKENS, 9, "left")


@layout
def joined(path):
    return store(path, {"x": TOKENS}, 3)["x"].joined, np.concatenate(TOKENS)


@layout
def dense_joined(path):
    return store(path, {"x": VALUES}, chunks=GRID)["x"].joined, np.concatenate(VALUES)


@layout
def taken(path):
    rows = [22, 3, 3, 17, 0, 9, 10, 11, 4]
    return store(path, {"x": VALUES}, chunks=GRID).take(rows)["x"], VALUES[rows]


@layout
def written_out_of_order(path):
    return store(path, {"x": VALUES[ORDER]}, index=ORDER, chunks=GRID)["x"], VALUES


@layout
def sliced(path):
    key = np.s_[[22, 3, 3, 17, 0, 9, 10, 11, 4], ::-2, None, 1:]
    return store(path, {"x": VALUES}, chunks=GRID)["x"].lazy[key], VALUES[key]


@layout
def transposed(path):
    lazy = store(path, {"x": VALUES[ORDER]}, index=ORDER, chunks=GRID)["x"]
    return lazy.transpose(2, 0, 1), VALUES.transpose(2, 0, 1)


@layout
def reshaped(path):
    lazy = store(path, {"x": VALUES[ORDER]}, index=ORDER, chunks=GRID)["x"]
    return lazy.reshape(46, 5, 3), VALUES.reshape(46, 5, 3)


@layout
def reduced(path):
    return store(path, {"x": VALUES}, chunks=GRID)["x"].lazy.topk(3, 1)[0], -np.sort(-VALUES, 1)[:, :3]


@layout
def concatenated(path):
    lazy = store(path, {"x": VALUES[ORDER]}, index=ORDER, chunks=GRID)["x"]
    return spillcache.concatenate([lazy, VALUES[:2], -lazy]), np.concatenate([VALUES, VALUES[:2], -VALUES])


@layout
def joined_expression(path):
    order = np.random.default_rng(0).permutation(len(TOKENS))
    lazy = store(path, {"x": [TOKENS[i] for i in order]}, 3, index=order)["x"]
    return (lazy * 2).lazy[:, 1:].joined, np.concatenate([row[1:] * 2 for row in TOKENS])
