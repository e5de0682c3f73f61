"""Arrays from caches whose indices differ are never paired up, and are welcome wherever they are not."""

import numpy as np
import pytest

import spillcache
from tests.lazy.caches import noise, store


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`x` is a matrix, `n` a label, `r` ragged and `s` a string. The two agree only on their first sample."""
    folder = tmp_path_factory.mktemp("runs")
    data = {"x": noise(3, 3), "n": np.array([1, 2, 1]), "s": list("abc"), "r": [noise(n) for n in (2, 1, 3)]}
    return [store(folder / str(at), data, index=np.array(i)) for at, i in enumerate([[0, 1, 2], [0, 2, 3]])]


PAIRS = """
a["x"] - b["x"]
(a["x"] * 2).lazy[:, 0] != b["x"].lazy.sum(axis=1)
a["x"].T + b["n"]
a["x"].ravel().lazy[1:] + b["x"].ravel().lazy[1:]
a["x"].T.ravel() + b["x"].T.ravel()
a["r"] + b["r"]
a["r"].joined + b["r"].joined
a["r"].regroup(b["r"].joined)
a["r"].map_rows(np.sort, ragged=True).padded(0) + b["r"].padded(0)
a["s"] == b["s"]
np.where(a["n"] > 1, b["n"], 0)
np.add(a["n"], b["n"], out=np.empty(3))
a["x"].map(np.add, b["x"])
a["r"].map_rows(np.dot, b["r"])
a["x"].sum(where=b["x"] > 0)
a["x"].T.lazy.sum(axis=0, where=b["n"] > 1)
a["x"][b["x"] > 0]
a["x"][b["n"] > 1, 0]
a["x"].T[:, b["n"] > 1]
a["x"].T[..., b["n"] > 1]
a["x"].lazy[b["n"] > 1]
a["r"][b["r"] > 0]
a["x"][np.arange(3), b["n"]]
a.take(b["n"] > 1)
a.assign({"other": b["n"]})
spillcache.stack([a["x"], b["x"]])
spillcache.stack([a["r"], b["r"]], axis=1)
spillcache.concatenate([a["x"], b["x"]], axis=1)
spillcache.concatenate([a["n"], a["n"]]) - spillcache.concatenate([a["n"], b["n"]])
np.stack([a["n"], b["n"]])
np.column_stack([a["s"], b["s"]])
a["x"].T @ b["x"]
a["n"] @ b["x"]
a["x"].lazy[:, None] @ b["x"].lazy[..., None]
np.dot(a["n"], b["n"])
np.vdot(a["x"], b["x"])
np.vecdot(a["x"], b["x"])
np.cov(a["n"], b["n"])
np.corrcoef(a["x"], b["x"], rowvar=False)
np.average(a["x"], 0, b["n"])
np.bincount(a["n"], b["n"])
np.histogram(a["n"], weights=b["n"])
np.array_equal(a["s"], b["s"])
np.allclose(a["x"], b["x"])
np.compress(b["n"] > 1, a["x"], 0)
np.take_along_axis(a["x"], b["n"].lazy[:, None], 1)
np.trapezoid(a["n"], b["n"])
np.interp([1.5], a["n"], b["n"])
np.einsum("ij,ij->i", a["x"], b["x"])
np.lexsort((a["n"], b["n"]))
""".strip().splitlines()

NOT_PAIRS = """
a["x"] @ b["x"].T
a["x"] @ b["x"]
np.inner(a["x"], b["x"])
a["n"].lazy[:, None] == b["n"]
a["x"] - b["x"].lazy[1:2]
a["x"].T[b["n"] > 1]
a["x"][b["n"]]
np.take(a["x"], b["n"], 0)
np.concatenate([a["x"], b["x"]])
np.concatenate([a["s"], b["s"]])
spillcache.concatenate([a["r"], b["r"]])
np.isin(a["s"], b["s"])
np.intersect1d(a["n"], b["n"])
np.searchsorted(a["n"].lazy[::2], b["n"].lazy[1:])
np.subtract.outer(a["n"], b["n"])
a["x"].lazy[:2] - a["x"].lazy[1:]
""".strip().splitlines()


def run(line, a, b):
    return eval(line, {"np": np, "spillcache": spillcache, "a": a, "b": b})


@pytest.mark.parametrize("line", PAIRS)
def test_different_samples_are_refused_until_the_index_is_dropped(runs, line):
    a, b = runs
    with pytest.raises(ValueError, match=r"not of the same samples.*has index.*loc.*drop_index"):
        run(line, a, b)
    run(line, a, b.drop_index())
    run(line, a, a)


@pytest.mark.parametrize("line", NOT_PAIRS)
def test_what_pairs_no_samples_is_allowed(runs, line):
    a, b = runs
    assert run(line, a, b).tolist() == run(line, a, a).tolist()


def test_views_that_are_lined_up_combine(runs):
    a, b = (view.loc([2, 0]) for view in runs)
    assert (a["n"] - b["n"]).tolist() == [-1, 0]
