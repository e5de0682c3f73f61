"""`compare` finds every difference, and says which samples have it."""

import numpy as np
import pytest

import spillcache
from spillcache import compare
from tests.lazy.caches import BFLOAT16, in_ram, noise, store
from tests.support import files_in
from tests.view.runs import INDEX, samples, two_ranks


def assert_like_numpy(found, a, b, rtol=0, atol=0):
    pairs = [(x.astype(np.float64), y.astype(np.float64)) for x, y in zip(a, b, strict=True)]
    gaps = [np.abs(x - y) for x, y in pairs]
    differing = [at for at, (x, y) in enumerate(pairs) if not np.allclose(x, y, rtol, atol)]
    assert (found.equal, found.differing) == (not differing, len(differing))
    assert found.worst == sorted(differing, key=lambda at: -gaps[at].max())[:10]
    assert found.max_abs_diff == np.concatenate(gaps, axis=None).max()
    assert found.mean_abs_diff == pytest.approx(np.concatenate(gaps, axis=None).mean())
    assert found.argmax_changed == sum(x.size and (x.argmax(-1) != y.argmax(-1)).any() for x, y in pairs)


def test_any_view_equals_its_saved_copy(shown, path):
    view, data = shown
    found = compare(view, view.save(path))
    assert (found.equal, set(found), found.num_samples) == (True, set(data), len(data["id"]))


def test_runs_in_different_orders_are_lined_up_and_each_change_is_found(run, path):
    data = samples()
    data["id"][3] += 1  # which a float64 would not see
    data["flag"][4] = True
    data["logits"][5, 0] = np.nan
    data["grid"][6] += 1
    data["tokens"][7] = data["tokens"][7][:-1]
    data["hidden"][9][0, 0] = 100
    data["image"][11] = data["image"][11].reshape(3, 2)
    data["boxes"][12] = np.empty((0, 4), np.float32)
    data["text"][13] += " "
    data["note"][15] = None
    data["raw"][16] += b"\0"
    data["words"][17] = ["ab", "c"]
    two_ranks(path, data, seed=1)
    found = compare(run, path)
    changed = dict(zip(data, [3, 4, 5, 6, 7, 9, 11, 12, 13, 15, 16, 17], strict=True))
    assert {key: entry.worst for key, entry in found.items()} == {key: [at] for key, at in changed.items()}
    assert [key for key in found if found[key].other_shape] == ["tokens", "image", "boxes"]
    assert (found.equal, found["id"].max_abs_diff, found["logits"]["max_abs_diff"]) == (False, 1, np.inf)
    assert (found["id"].argmax_changed, found["text"].max_abs_diff) == (None, None)


@pytest.mark.parametrize("tolerance", [{}, {"atol": 0.007}, {"rtol": 0.0038}, {"atol": 1}], ids=str)
def test_the_figures_are_numpys(tolerance):
    data = {
        "dense": noise(300, 3, 100),
        "vectors": [noise(at % 9, 50, seed=at) for at in range(300)],
        "scores": [noise(at % 150, seed=at) / 4 + 1 for at in range(300)],
    }
    rounded = {key: [row.astype(BFLOAT16) for row in rows] for key, rows in data.items()}
    found = compare(
        in_ram(data, 300), in_ram(rounded | {"dense": np.stack(rounded["dense"])}, 300), **tolerance
    )
    for key in data:
        assert found[key].argmax_changed
        assert_like_numpy(found[key], data[key], rounded[key], **tolerance)


@pytest.mark.parametrize("view_gb", [0.002, 0.25])
def test_large_rows(tmp_path, view_gb):
    a = {"wide": noise(3, 2, 200_000), "tall": [noise(n, 8) for n in (60_000, 2, 70_000)]}
    b = {"wide": a["wide"].copy(), "tall": [row.copy() for row in a["tall"]]}
    b["wide"][0, 1, -1], b["wide"][2, 0, 7], b["tall"][2][-1] = 9, -9, -b["tall"][2][-1]
    views = [store(tmp_path / name, data, view_gb=view_gb) for name, data in (("a", a), ("b", b))]
    found = compare(*views)
    for key in a:
        assert_like_numpy(found[key], a[key], b[key])
    assert compare(views[0], views[1].take([2, 1, 0]))["tall"].other_shape == 2


@pytest.mark.parametrize(
    ("a", "b", "equal"),
    [
        ([np.nan, np.inf, -0.0], [np.nan, np.inf, 0.0], True),
        ([1, 2], [1.0, 2.0], True),
        ([1 + 1j, np.nan], [1 + 1j, np.nan], True),
        ([1 + 1j], [1 - 1j], False),
        ([1.0], [np.inf], False),
        ([-np.inf], [np.inf], False),
        ([2**60 + 1], [2.0**60], False),
        ([2**60], [np.nan], False),
        ([-1], [2**64 - 1], False),
        (np.int8([-128]), np.int8([127]), False),
    ],
    ids=str,
)
def test_awkward_values(a, b, equal):
    a, b = in_ram({"x": np.array(a)}), in_ram({"x": np.array(b)})
    assert [compare(a, b).equal, compare(b, a).equal, compare(a, b, rtol=1e-30).equal] == [equal] * 3


def test_what_only_one_side_has_is_listed(run):
    a = run.take([9, 4, 4, 30, 2]).select(["id", "text"])
    b = run.take([2, 4, 7, 9]).select(["id", "logits"])
    found = compare(a, b)
    assert (found.equal, found["id"].equal, found.num_samples) == (False, True, 3)
    assert (found.fields_only_in_a, found.fields_only_in_b) == (["text"], ["logits"])
    assert found.samples_only_in_a.tolist() == INDEX[[4, 30]].tolist()
    assert found.samples_only_in_b.tolist() == INDEX[[7]].tolist()
    assert compare(a, b.assign({"id": b["id"] + (b.index == INDEX[2])}))["id"].worst == [4]
    assert compare(a, a.take([4, 3, 2, 1, 0]), keys=["id"]).equal
    assert compare(a, b, keys=["logits"]).fields_only_in_b == ["logits"]


def test_without_an_index_samples_go_by_position():
    found = compare(in_ram({"x": np.arange(5)}), in_ram({"x": np.arange(3)}))
    assert (found.equal, found["x"].equal, found.samples_only_in_a.tolist()) == (False, True, [3, 4])


def test_fields_that_cannot_be_compared_differ():
    views = []
    for size, text, vector in ((2, ["1", "2"], np.ones(2)), (1, np.arange(1), np.ones((1, 1)))):
        with spillcache.SpillCache() as cache:
            for _ in range(2 // size):
                cache.append({"text": text, "vector": vector, "loss": 0.5})
        views.append(cache.view())
    found = compare(*views)
    assert not any(entry.equal for entry in found.values())
    assert found["loss"].mismatch == "a has 1 rows, and b has 2"
    assert "text: a has one str per row, and b has int64" in str(found)
    assert compare(views[1], views[1])["loss"].equal


def test_it_reads_each_side_once(tmp_path, reads):
    data = {"x": noise(8000, 500), "r": [noise(1 + at % 200, 4) for at in range(8000)]}
    index = np.random.default_rng(0).permutation(8000)
    a, b = (store(tmp_path / name, data, 1000, index=index, view_gb=0.03) for name in "ab")
    reads.clear()
    assert compare(a, b).equal
    assert 0.9 < reads.nbytes / sum(files_in(tmp_path).values()) < 1.15


def test_mistakes(run, path):
    for options, error, message in [
        ({"keys": ["nope"]}, KeyError, "'nope' matches no field"),
        ({"keys": []}, ValueError, "nothing would be compared"),
        ({"atol": -1}, ValueError, "atol"),
        ({"rtol": np.nan}, ValueError, "rtol"),
        ({"rtol": "0.1"}, TypeError, "rtol"),
    ]:
        with pytest.raises(error, match=message):
            compare(run, run, **options)
    with pytest.raises(TypeError, match=r"b must be a view .* got LazyArray"):
        compare(run, run["logits"])
    with pytest.raises(spillcache.CacheNotFoundError):
        compare(run, path)
    with pytest.raises(TypeError, match=r"\.equal"):
        bool(compare(run, run))
