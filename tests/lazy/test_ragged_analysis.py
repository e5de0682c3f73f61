"""One line of analysis serves a field whether or not it turned out ragged."""

import pickle

import numpy as np
import pytest

import spillcache
from spillcache import Field, LazyArray, RaggedArray, Rows
from tests.lazy.caches import in_ram, noise, store
from tests.support import assert_same_bits, assert_same_rows, run_python


def tokens(lengths):
    return {
        "h": [noise(n, 4, seed=at) for at, n in enumerate(lengths)],
        "id": [np.arange(n) % 4 for n in lengths],
        "name": [f"text {at}" for at in range(len(lengths))],
        "label": np.arange(len(lengths)) % 2,
    }


@pytest.fixture(scope="module", params=[[3, 3, 3, 3], [3, 1, 5, 2]], ids=["dense", "ragged"])
def both(request, tmp_path_factory):
    data = tokens(request.param)
    stored = data | {key: np.array(data[key]) for key in ["h", "id"] if len(set(request.param)) == 1}
    return store(tmp_path_factory.mktemp("tokens") / "preds.zarr", stored, 2), data


def test_reducing_every_varying_axis_gives_an_ndarray(both):
    view, data = both
    for ours, numpys in [
        (view["h"].mean(axis=1), [row.mean(axis=0) for row in data["h"]]),
        (np.sum(view["h"] ** 2, axis=(1, 2)), [(row**2).sum() for row in data["h"]]),
        (view["h"].argmax(axis=1), [row.argmax(axis=0) for row in data["h"]]),
        (view["h"].topk(1, axis=1)[0], [row.max(axis=0, keepdims=True) for row in data["h"]]),
        (view["h"].std(axis=(0, 1)), np.concatenate(data["h"]).std(axis=0)),
        (view["h"].sum(axis=1, where=view["h"] > 0), [row.clip(0).sum(axis=0) for row in data["h"]]),
        (view["h"].histogram(3, (-1, 1))[0], np.histogram(np.concatenate(data["h"]), 3, (-1, 1))[0]),
        (view["h"][view["h"] > 0], np.concatenate([row[row > 0] for row in data["h"]])),
    ]:
        assert type(ours) is np.ndarray
        np.testing.assert_allclose(ours, numpys, rtol=1e-5)
    assert view["h"].argmax() == np.concatenate(data["h"]).argmax()
    assert view["h"].mean(where=view["id"].lazy[..., None] > 0) == pytest.approx(
        np.concatenate(data["h"])[np.concatenate(data["id"]) > 0].mean()
    )


def test_token_accuracy_and_the_last_token(both):
    view, data = both
    right = (view["h"].lazy.argmax(axis=-1) == view["id"]).mean(axis=1)
    assert right.tolist() == [(h.argmax(-1) == i).mean() for h, i in zip(data["h"], data["id"], strict=True)]
    assert isinstance(view["h"].lazy[:, -1], LazyArray)
    assert_same_bits(view["h"].lazy[:, -1], np.array([row[-1] for row in data["h"]]))
    scaled = view["id"] * view["label"].lazy[:, None]
    assert_same_rows(list(scaled), [row * at for row, at in zip(data["id"], data["label"], strict=True)])


def test_map_rows_and_regroup(both):
    view, data = both
    picked = [h[np.arange(len(i)), i] for h, i in zip(data["h"], data["id"], strict=True)]
    assert_same_rows(
        view["h"].map_rows(lambda h, i: h[np.arange(len(i)), i], view["id"], ragged=True)[:], picked
    )
    flat = view["h"].joined.map(lambda h, i: h[np.arange(len(i)), i], view["id"].joined)
    for values in [flat, flat[:]]:
        assert_same_rows(list(view["id"].regroup(values)), picked)
    length, name = view["h"].map_rows(lambda h, name: (len(h), name.upper()), view["name"])
    assert (length.tolist(), name[3]) == (list(map(len, data["h"])), "TEXT 3")
    with pytest.raises(ValueError, match="joined"):
        view["id"].regroup(flat.lazy[1:])


def test_explode_gives_a_sample_for_each_token(both):
    view, data = both
    lengths = list(map(len, data["id"]))
    exploded = pickle.loads(pickle.dumps(view.explode(["id"])))
    samples = np.repeat(np.arange(4), lengths)
    assert list(exploded) == ["h", "id", "name", "label", "_sample", "_position"]
    assert exploded["_sample"].tolist() == samples.tolist()
    assert exploded["_position"].tolist() == [at for n in lengths for at in range(n)]
    assert exploded["name"].tolist() == [data["name"][at] for at in samples]
    assert_same_rows(list(exploded.take([5, 0])["h"]), [data["h"][samples[5]], data["h"][0]])
    for batch in view.explode(["h", "id"]).iter_batches(3, shuffle=True, seed=0):
        assert_same_bits(
            batch["h"], [data["h"][s][p] for s, p in zip(batch["_sample"], batch["_position"], strict=True)]
        )
        assert_same_bits(batch["id"], batch["_position"] % 4)


@pytest.fixture(scope="module")
def gaps():
    with spillcache.SpillCache(fields={"x": Field(optional=True), "score": Field(optional=True)}) as cache:
        cache.append({"x": Rows([np.array([[1.0, 2], [3, 4]]), None]), "score": [0.5, None]})
        cache.append({"x": Rows([np.empty((0, 2)), np.array([[5.0, 6]])]), "score": [None, 1.5]})
    return cache.view()


def test_empty_and_missing_rows(gaps):
    x = gaps["x"]
    assert x.sum(axis=1).tolist() == [[4, 6], [0, 0], [0, 0], [5, 6]]
    assert np.isnan(x.mean(axis=(1, 2))).tolist() == [False, True, True, False]
    assert x.max(axis=(1, 2), initial=-1).tolist() == [4, -1, -1, 6]
    with pytest.raises(ValueError, match=r"sample 1.*identity"):
        x.max(axis=1)
    assert isinstance(x.argmax(axis=-1), RaggedArray)
    assert (x * 2).sum(axis=-1).tolist() == [[6, 14], None, [], [22]]
    assert (gaps["score"] * 2).tolist() == [1, None, None, 3]
    assert (gaps["score"].mean(), gaps["score"].max(axis=0)) == (1, 1.5)
    assert gaps.explode(["x"])["score"].tolist() == [0.5, 0.5, 1.5]


def test_rows_that_differ_name_the_first_such_sample(path):
    order = np.array([3, 2, 1, 0])
    data = {"a": [np.ones(n) for n in [9, 2, 1, 3]], "b": [np.ones(n) for n in [4, 2, 5, 3]]}
    view = store(path, data, 1, index=order)
    a, b = view["a"], view["b"]
    for pair in [lambda: a + b, lambda: spillcache.stack([a, b], axis=-1), lambda: view.explode(["a", "b"])]:
        with pytest.raises(ValueError, match=r"sample 1 have shapes \(1,.*\(5,"):
            pair()
    with pytest.raises(ValueError, match="sample 0"):
        a * np.arange(4)  # as in NumPy, this meets the tokens and not the samples


@pytest.mark.parametrize(
    ("step", "error", "words"),
    [
        (lambda v: v["h"] + v["id"], ValueError, r"lazy\[\.\.\., None\]"),
        (lambda v: v["h"].mean(axis=0), ValueError, r"axis=\(0, 1\)"),
        (lambda v: v["h"].lazy[:, 2][:], IndexError, "sample 1"),
        (lambda v: v["h"].lazy[:, :, 4], IndexError, "out of bounds"),
        (lambda v: v["h"].lazy[:, [0]], IndexError, "map_rows"),
        (lambda v: v["h"].topk(2, axis=1), ValueError, "sample 1.*at most 1"),
        (lambda v: v["id"] @ np.ones((3, 2)), ValueError, "matmul"),
        (lambda v: v["h"].map_rows(lambda row: row)[:], ValueError, "ragged=True"),
        (lambda v: bool(v["id"] == 1), ValueError, "ambiguous"),
        (lambda v: spillcache.stack([v["h"], v["h"]]), ValueError, "axis=1"),
        (lambda v: v.explode(["label"]), ValueError, "label"),
    ],
)
def test_bad_input(step, error, words):
    with pytest.raises(error, match=words):
        step(in_ram(tokens([3, 1, 5, 2])))


def test_ragged_results_of_a_function_are_computed_once():
    data, seen = tokens([3, 1, 5, 2]), []
    kept = in_ram(data)["id"].map_rows(
        lambda row: seen.append(1) or (row[row > 0] if len(row) > 1 else None), ragged=True
    )
    seen.clear()
    assert (kept * 2).sum(axis=1).tolist() == [6, 0, 12, 2]
    assert kept.joined.tolist() == [1, 2, 1, 2, 3, 1]
    assert kept[1] is None
    assert len(seen) == 4


def test_a_description_shows_which_axes_vary():
    view = in_ram({"h": tokens([3, 1])["h"], "image": [noise(3, 2, 5), noise(3, 4, 1)]})
    assert "(2, ?, 4)" in repr(view["h"])
    assert "(2, 3, ?, ?)" in repr(view)
    assert "int64 (2, ?, ?)" in repr(view["image"].argmax(axis=1))


def test_reshape_merges_the_tokens_of_all_samples(both):
    view, data = both
    for shape in [(-1, 4), (-1,), (-1, 2, 2), (-1, 2)]:
        assert_same_bits(view["h"].reshape(*shape), np.concatenate(data["h"]).reshape(shape))
    assert view["id"].reshape((-1, 1)).shape == (sum(map(len, data["id"])), 1)


def test_what_only_a_dense_array_can_do_says_how_to_get_one():
    h = in_ram({"h": [noise(3, 4), noise(1, 4)]})["h"]
    for shape in [(2, -1), (-1, 8), ()]:  # these would mix the values of different samples
        with pytest.raises(ValueError, match="must merge the axes that vary"):
            h.reshape(shape)
    with pytest.raises(AttributeError, match=r"joined\.map or"):
        h.map(abs)


def test_mapped_rows_are_set_aside_in_a_file_without_a_name_and_a_full_disk_is_explained(tmp_path):
    code = """
        import errno, os, resource, signal, sys, numpy as np, spillcache
        with spillcache.SpillCache() as cache:
            cache.append({"n": np.arange(600)})
        rows = cache.view()["n"].map_rows(np.arange, ragged=True)
        assert rows.joined[::-999].tolist() == np.concatenate(rows[:])[::-999].tolist()
        assert os.listdir(sys.argv[1]) == []

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        try:
            cache.view()["n"].map_rows(np.arange, ragged=True).sum()
        except spillcache.WriteError as error:
            print(error.errno == errno.EFBIG, error)
    """
    printed = run_python(code, tmp_path, env={"TMPDIR": str(tmp_path)})
    assert printed.startswith("True a scratch file in")
    assert "TMPDIR" in printed
