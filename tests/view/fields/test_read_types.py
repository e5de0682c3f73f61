"""A field is stored in a type that saves space, and read in one that is safe to compute with."""

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

import spillcache
from spillcache import Field, Rows, SchemaError, SpillCache
from tests.fixtures import format_1_runs
from tests.lazy.caches import BFLOAT16, in_ram, noise, store
from tests.support import assert_same_bits, assert_same_rows, run_python

COUNT = 30
LOGITS = 5 * noise(COUNT, 4, 50) - 100
DATA = {
    "brain": noise(COUNT, 3, dtype=BFLOAT16),
    "eight": noise(COUNT, 3, dtype=ml_dtypes.float8_e4m3fn),
    "ids": np.arange(65_536 - COUNT, 65_536),
    "rows": [noise(at % 4, 2, dtype=BFLOAT16, seed=at) for at in range(COUNT)],
    "tokens": [np.arange(at % 4, dtype=np.int32) + 124 for at in range(COUNT)],
    "top": LOGITS,
    "token_top": [LOGITS[at, : at % 4] for at in range(COUNT)],
}
FIELDS = {
    "ids": Field(dtype="uint16"),
    "tokens": Field(dtype="int8"),
    "top": Field(topk=3, dtype="float16"),
    "token_top": Field(topk=3, dtype="bfloat16"),
}
TYPES = {  # stored, and read
    "brain": ("bfloat16", "float32"),
    "eight": ("float8_e4m3fn", "float32"),
    "ids": ("uint16", "int64"),
    "rows": ("bfloat16", "float32"),
    "tokens": ("int8", "int32"),
    "top/values": ("float16", "float32"),
    "top/indices": ("uint8", "int64"),
    "top/logsumexp": ("float32", "float32"),
    "token_top/values": ("bfloat16", "float32"),
    "token_top/indices": ("uint8", "int64"),
    "token_top/logsumexp": ("float32", "float32"),
}


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    order = np.random.default_rng(0).permutation(COUNT)
    data = {
        key: rows[order] if isinstance(rows, np.ndarray) else [rows[at] for at in order]
        for key, rows in DATA.items()
    }
    return store(tmp_path_factory.mktemp("types") / "cache", data, index=order, fields=FIELDS)


def types_of(view):
    return {path: (field.stored_dtype.name, field.dtype.name) for path, field in view.fields.items()}


def test_every_way_of_reading_gives_the_read_type(view):
    assert types_of(view) == TYPES
    for path, (_, read) in TYPES.items():
        field = view[path]
        batch = next(view.select(path).iter_batches(4, keys=[path]))
        found = [
            field[3],
            field[2:4][1],
            field[[7, 3]][1],
            list(field)[3],
            field.joined[:],
            field.padded(0)[3],
        ]
        for tree in view.samples[3], batch, view.batches[0]:
            for key in path.split("/"):
                tree = tree[key]
            found.append(tree[0] if isinstance(tree, list) else tree)
        assert {each.dtype.name for each in found} == {read}
        for other in found[1:4]:
            assert_same_bits(other, found[0])


def test_arithmetic_on_what_is_loaded_is_right(view):
    assert in_ram({"x": np.ones(1000, BFLOAT16)}, 500)["x"][:].mean() == 1
    assert (view["ids"][:] + 1).max() == (view["ids"] + 1).max() == 65_536
    assert (view["tokens"] * 2)[3].tolist() == [248, 250, 252]
    assert view["tokens"].padded(-1000)[0].tolist() == [-1000] * 3
    assert_same_bits(view["brain"] * 3, DATA["brain"].astype(np.float32) * 3)


@pytest.mark.parametrize("assigned", [False, True])
def test_every_exporter_gives_the_read_type(view, tmp_path, assigned):
    if assigned:
        view = view.assign({"brain": view["brain"].astype("bfloat16"), "ids": DATA["ids"].astype(">i8")})
    for path in "brain", "ids", "top/values", "top/indices":
        view.export(tmp_path / "field.npy", [path], overwrite=True)
        column = view.to_arrow([path]).read_all()[path].combine_chunks()
        while pa.types.is_nested(column.type):
            column = column.flatten()
        expected = DATA[path].astype(TYPES[path][1]) if path in DATA else view[path][:]
        found = [np.load(tmp_path / "field.npy"), view.as_zarr()[path][:], view.to_xarray()[path].values]
        for values in [*found, view[path].to_dask().compute(), column.to_numpy().reshape(expected.shape)]:
            assert_same_bits(values, expected)
    assert_same_bits(view.to_pandas(["ids"])["ids"].to_numpy(), DATA["ids"])


def appended(view, path):
    with SpillCache(path) as cache:
        cache.append(dict(view.fields))
    return cache.view()


def added(view, path):
    store(path, {"id": np.arange(view.num_samples)})
    return spillcache.add_fields(path, dict(view.fields)).select(list(view.fields))


def halves(view):
    return [view.take(slice(10)), view.take(slice(10, None))]


@pytest.mark.parametrize(
    "copy",
    [
        lambda view, path: view.save(path),
        lambda view, path: view.assign(dict(view.fields)).save(path),
        lambda view, path: view.drop_index().save(path),
        lambda view, path: spillcache.concatenate(halves(view)).save(path),
        lambda view, path: spillcache.merge(halves(view), path),
        appended,
        added,
    ],
)
def test_a_copy_of_an_unchanged_field_keeps_both_types(view, path, copy):
    found = copy(view, path)
    assert types_of(found) == TYPES
    for name, field in view.fields.items():
        assert_same_rows(found[name][:], list(field[:]))


def test_moving_values_keeps_the_stored_type_and_computing_does_not(view):
    brain, rows = view["brain"], view["rows"]
    moved = [brain.lazy[::2, 1], brain.T, brain.ravel(), spillcache.stack([brain, brain]), rows.lazy[1:, 1:]]
    moved += [rows.joined, rows.padded(-np.inf), rows.regroup(rows.joined), view.explode("rows")["brain"]]
    assert {(each.stored_dtype, each.dtype.name) for each in moved} == {(BFLOAT16, "float32")}
    changed = [brain * 1, brain.astype("float32"), rows.padded(0.1), view["top/values"].lazy[:, :, 1:]]
    changed.append(spillcache.stack([brain, view["eight"]]))
    assert {each.stored_dtype.name for each in changed} == {"float32"}


def test_views_that_read_alike_concatenate(view, path):
    wide = in_ram({"brain": noise(2, 3), "ids": np.array([-1, 2**40])})
    both = spillcache.concatenate([view.select(["brain", "ids"]), wide]).save(path)
    assert_same_bits(both["brain"], np.concatenate([view["brain"][:], noise(2, 3)]))
    assert both["ids"][-3:].tolist() == [65_535, -1, 2**40]


def test_integers_read_in_a_type_that_holds_every_batch():
    with SpillCache(fields={"output": Field(dtype="uint16")}) as cache:
        for values in np.uint8([255]), np.int16([300]), np.uint64([65_535]):
            cache.append(values)
    assert_same_bits(cache.view()["output"], np.int64([255, 300, 65_535]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("offset", [0, -100.26, 1e5])
def test_the_likeliest_entry_keeps_its_probability(dtype, offset):
    logits = np.float32([[0, -9.74, -19.74], [-1, 0.5, 0.25]]) + np.float32(offset)
    batch = {"dense": logits, "rows": Rows(logits, lengths=[0, 2]), "own": Rows([logits[0], logits[1, :2]])}
    with (
        SpillCache(fields={"*": Field(topk=2, dtype=dtype)}) as cache,
        SpillCache(fields={"*": Field(topk=2)}) as exact,
    ):
        cache.append(batch)
        exact.append(batch)
    for key in batch:
        top, wanted = cache.view()[key], exact.view()[key]
        values, full = (each["values"].ravel()[:].reshape(2, 2) for each in (top, wanted))
        assert_same_bits(values[:, 0], full[:, 0])
        assert_same_bits(top["logsumexp"].ravel(), wanted["logsumexp"].ravel())
        np.testing.assert_allclose(values[:, 1] - full[:, 0], full[:, 1] - full[:, 0], rtol=2**-8)


@pytest.mark.parametrize(("dtype", "least"), [("float16", -65_504), ("bfloat16", np.finfo("f4").min)])
def test_top_values_may_be_masked_or_not_finite(dtype, least):
    logits = np.float32([[64, least, -np.inf], [np.inf, np.inf, 1], [-np.inf] * 3, [np.nan, 2, 1]])
    with SpillCache(fields={"output": Field(topk=3, dtype=dtype)}) as cache:
        cache.append(logits)
    np.testing.assert_allclose(cache.view()["output/values"][:], logits, rtol=2**-8)


def test_any_part_of_packed_values_reads_as_the_whole_does(view):
    dense, ragged = view["top/values"], view["token_top/values"]
    values, rows = dense[:], ragged[:]
    np.testing.assert_allclose(values, -np.sort(-LOGITS)[..., :3], atol=0.01)
    assert dense.shape == (COUNT, 4, 3)
    assert ragged.shapes.tolist() == [[at % 4, 3] for at in range(COUNT)]
    for key in np.s_[5], np.s_[::-3, 1:, 1:], np.s_[[4, 2], :, [2, 0]], np.s_[..., 1], np.s_[:0]:
        assert_same_bits(dense[key], values[key])
        assert_same_bits(
            ragged.padded(0)[key], np.stack([np.pad(r, [(0, 3 - len(r)), (0, 0)]) for r in rows])[key]
        )
    assert_same_bits(ragged[7, 1:, 1:], rows[7][1:, 1:])
    assert_same_bits(ragged.joined[3::2, 2], np.concatenate(rows)[3::2, 2])


def test_packed_values_may_turn_ragged_and_have_empty_or_missing_rows():
    with SpillCache(fields={"x": Field(topk=2, dtype="float16")}) as cache:
        for rows in LOGITS[:1], LOGITS[1:2, :2], Rows([LOGITS[0, :0]]), Rows([np.empty(0)]):
            cache.append({"x": rows})
    assert cache.view()["x/values"].shapes.tolist() == [[4, 2], [2, 2], [0, 2], [0, 2]]
    with SpillCache(fields={"x": Field(topk=2, dtype="float16", optional=True)}) as cache:
        cache.append({"x": Rows([None, LOGITS[0, 0]])})
    assert cache.view()["x/values"][0] is None
    assert cache.view()["x/values"][1][0] == LOGITS[0, 0].max()


def test_packed_values_can_be_cut_along_any_axis_as_they_are_appended():
    with SpillCache(fields={"output": Field(topk=3, dtype="float16")}) as cache:
        cache.append(LOGITS[:, 0])
    top = cache.view()["output/values"]
    with SpillCache() as cut:
        cut.append({"last": Rows(top, mask=top[:] > -92), "first": Rows(top, lengths=[1] * COUNT)})
    assert_same_rows(cut.view()["last"][:], [row[row > -92] for row in top[:]])
    assert_same_bits(cut.view()["first"].joined, top[:])


def test_packed_values_refuse_another_k(path):
    with SpillCache(path, fields={"output": Field(topk=2, dtype="float16")}) as cache:
        cache.append(LOGITS)
    with (
        SpillCache(path, mode="a", fields={"output": Field(topk=3, dtype="float16")}) as cache,
        pytest.raises(SchemaError, match=r"topk=2.*topk=3"),
    ):
        cache.append(LOGITS)


def test_top_k_of_format_1_has_safe_types_and_can_be_continued(tmp_path):
    path = format_1_runs.unpack(tmp_path) / "types.zarr"
    before = spillcache.open(path)
    assert (before["top/indices"].dtype, before["top_half/values"].dtype) == (np.int64, np.float32)
    old = before["top_brain/values"][:]
    with SpillCache(path, mode="a", fields=format_1_runs.FIELDS) as cache:
        cache.append(format_1_runs.batch([0, 1]))
    assert_same_bits(cache.view()["top_brain/values"], np.concatenate([old, old[:2]]))
    assert cache.view()["ids"].dtype == np.int64


def test_astype_knows_bfloat16_before_anything_has_imported_it():
    run_python("""
        import sys, numpy as np, spillcache
        with spillcache.SpillCache() as cache:
            cache.append({"x": np.ones(2), "rows": spillcache.Rows([np.ones(1), np.ones(2)])})
        assert "ml_dtypes" not in sys.modules
        assert cache.view()["rows"].astype("bfloat16")[1].dtype.name == "bfloat16"
        assert cache.view()["x"].astype("float8_e5m2")[:].tolist() == [1, 1]
    """)
