"""zarr, TensorStore and xarray read the values that `open` gives, with no plug-in, or else refuse."""

import ml_dtypes
import numpy as np
import pytest
import tensorstore
import xarray
import zarr

import spillcache
from spillcache import Field, Rows, SpillCache
from tests.support import assert_same_bits, files_in, run_python

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
X = np.arange(1, 25, dtype=np.float32).reshape(4, 3, 2)


def with_zarr(path, name):
    return zarr.open_group(path, mode="r")[name][:]


def with_tensorstore(path, name):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path / name)}}
    return tensorstore.open(spec, read=True).result().read().result()


def with_xarray(path, name):
    group, _, leaf = name.rpartition("/")
    return xarray.open_zarr(path, group=group or None, consolidated=False, chunks=None)[leaf].values


every_reader = pytest.mark.parametrize("read", [with_zarr, with_tensorstore, with_xarray])


def write(path, *batches, **options):
    with SpillCache(path, **options) as cache:
        for batch in batches:
            cache.append(batch)


def arrays_in(path):
    members = zarr.open_group(path, mode="r").members(max_depth=None)
    return {name: node for name, node in members if isinstance(node, zarr.Array)}


@pytest.fixture(scope="module")
def spilled(tmp_path_factory):
    """Several shards, with rows split over chunks, written in two sittings with many commits."""
    path, rng = tmp_path_factory.mktemp("stock") / "preds.zarr", np.random.default_rng(0)
    expected = {
        "logits": rng.integers(100, size=(150, 3, 50_257)).astype(np.float32),
        "label": rng.integers(10, size=150),
        "hidden/0": rng.random((150, 7, 5)),
        "loss": rng.random(6),
    }
    for numbers in range(4), range(4, 6):
        with SpillCache(path, mode="a", budget_gb=0.016) as cache:
            for number in numbers:
                logits, label, hidden = (expected[name][25 * number :][:25] for name in list(expected)[:3])
                cache.append(
                    {"logits": logits, "label": label, "hidden": (hidden,), "loss": expected["loss"][number]}
                )
                cache.flush()
    assert len(files_in(path / "logits")) > 2
    return path, expected


@every_reader
def test_a_spilled_cache_is_the_concatenated_arrays(spilled, read):
    path, expected = spilled
    for name, values in expected.items():
        assert_same_bits(read(path, name), values)


@pytest.mark.parametrize("compression", ["fast", "small", "none"])
def test_every_dtype_and_compression(path, compression):
    batch = {name: (X % 5).astype(name) for name in DTYPES.split()}
    write(path, batch, batch, compression=compression)
    dataset = xarray.open_zarr(path, consolidated=False, chunks=None)
    for name, values in batch.items():
        for stock in with_zarr(path, name), with_tensorstore(path, name), dataset[name].values:
            assert_same_bits(stock, np.concatenate([values, values]))


def assert_refused(read, path, name="x"):
    with pytest.raises((ValueError, TypeError), match="read_with_spillcache"):
        read(path, name)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_narrow_floats_are_never_read_as_their_bits(path, name):
    write(path, {"x": (values := X.astype(getattr(ml_dtypes, name)))})
    assert_same_bits(with_tensorstore(path, "x").astype(np.float32), values.astype(np.float32))
    with pytest.raises(ValueError, match=name):
        with_zarr(path, "x")
    assert_same_bits(spillcache.open(path).as_zarr()["x"][:], values.astype(np.float32))


@every_reader
@pytest.mark.parametrize(
    ("index", "options"),
    [
        ([2, 0, 1], {}),
        ([0, 1, 1], {}),
        ([0, 1, 2], {"num_samples": 8}),
        (list("abc"), {"index": list("cab")}),
    ],
    ids=["out of order", "a repeat", "unfinished", "listed in another order"],
)
def test_rows_that_read_otherwise_are_refused(path, read, index, options):
    with SpillCache(path, **options) as cache:
        rows = [sorted(index).index(each) for each in index]
        cache.append({"x": X[rows], "ragged": Rows(list(X[rows]))}, index=index)
    assert_refused(read, path)
    assert_refused(read, path, "ragged/values")
    view = spillcache.open(path, partial=True)
    assert_same_bits(view.as_zarr()["x"][:], view["x"])
    view.save(path.with_name("saved"))
    assert_same_bits(read(path.with_name("saved"), "x"), view["x"])


@every_reader
@pytest.mark.parametrize("options", [{}, {"rank": "any"}, {"rank": 1, "world_size": 2}])
def test_a_cache_is_refused_while_it_grows_and_once_it_has_another_part(path, read, options):
    with SpillCache(path, index=list("ab")) as cache:
        cache.append({"x": X[:2]}, index=list("ab"))
    assert_same_bits(read(path, "x"), X[:2])
    with SpillCache(path, mode="a", index=list("abcd"), **options) as cache:
        cache.append({"x": X[2:]}, index=list("cd"))
        cache.flush()
        assert_refused(read, path)
    if options:
        assert_refused(read, path)
    else:
        assert_same_bits(read(path, "x"), X)


@every_reader
def test_a_run_that_failed_is_refused_until_it_is_called_finished(path, read):
    with pytest.raises(EOFError), SpillCache(path) as cache:  # noqa: PT012
        cache.append({"x": X})
        raise EOFError
    assert_refused(read, path)
    spillcache.finish(path)
    assert_same_bits(read(path, "x"), X)


@every_reader
def test_packed_top_values_are_refused(path, read):
    write(path, {"x": X}, fields={"x": Field(topk=2, dtype="float16")})
    assert_refused(read, path, "x/values")


@every_reader
def test_fields_of_every_length_share_a_group(path, read):
    batch = {"x": X, "wider": X.reshape(4, 6), "none": X[:, :0], "nodes": X[0], "edges": X[0, 0], "loss": 0.5}
    fields = {"[ne][od][dg]es": Field(per_sample=False)}
    write(path, {**batch, "id": list("abcd"), "ragged": Rows(list(X))}, fields=fields)
    for name, values in batch.items():
        assert_same_bits(read(path, name), np.atleast_1d(values))


def test_per_sample_fields_line_up_in_xarray(spilled):
    path, expected = spilled
    dataset = xarray.open_zarr(path, consolidated=False, chunks=None)
    assert set(dataset.data_vars) == {"logits", "label", "loss"}
    chosen = dataset.isel({dataset["label"].dims[0]: 70})
    assert_same_bits(chosen["logits"].values, expected["logits"][70])


@every_reader
def test_ragged_fields_and_strings_are_values_and_offsets(path, read):
    rows = [X[0], X[1, :0], X[2, :1]]
    write(path, {"tokens": Rows(rows), "id": ["né", "", "c"]})
    values, offsets, shapes = (read(path, f"tokens/{name}") for name in ("values", "offsets", "shapes"))
    for number, row in enumerate(rows):
        assert_same_bits(values[offsets[number] : offsets[number + 1]].reshape(shapes[number]), row)
    text, offsets = read(path, "id/values").tobytes(), read(path, "id/offsets")
    assert [text[offsets[n] : offsets[n + 1]].decode() for n in range(3)] == ["né", "", "c"]


@pytest.mark.parametrize("committed", [False, True])
def test_a_field_that_turned_ragged_is_not_a_shortened_array(path, committed):
    with SpillCache(path) as cache:
        cache.append({"x": X})
        if committed:
            cache.flush()
        cache.append({"x": X[:, :1]})
    assert isinstance(zarr.open_group(path, mode="r")["x"], zarr.Group)
    assert "x/values" in arrays_in(path)
    assert_same_bits(with_zarr(path, "x/dense"), X)


def test_odd_keys_give_distinct_arrays_that_every_reader_opens(path):
    keys = [
        "",
        ".",
        "..",
        "a/b",
        "a\\b",
        "zarr.json",
        "__x",
        "_spillcache",
        "Key",
        "key",
        "名前",
        "\0",
        "k" * 900,
        7,
    ]
    write(path, {key: np.full((2, 3), number) for number, key in enumerate(keys)})
    names = [name for name in arrays_in(path) if not name.startswith("_spillcache/")]
    assert len({name.casefold() for name in names}) == len(keys)
    for read in with_zarr, with_tensorstore, with_xarray:
        assert sorted(read(path, name)[1, 2] for name in names) == list(range(len(keys)))


@every_reader
@pytest.mark.parametrize(
    "name", ["sample", "samples", "batch", "row", "x_1", "x_dim_1", "Logits", "val.acc@1"]
)
def test_an_everyday_key_is_the_name_of_its_array(path, read, name):
    write(path, {"x": X, name: X[:, 0], "loss": 0.5})
    assert_same_bits(read(path, name), X[:, 0])


def test_the_whole_tree_lists_and_loads_once_it_is_finished(path):
    def load_everything():
        for name, array in arrays_in(path).items():
            assert_same_bits(with_tensorstore(path, name), array[:])
        return xarray.open_datatree(path, engine="zarr", consolidated=False).load()

    batch = {"x": X, "head": {"x": X[:, 0], "id": list("abcd")}, "ragged": Rows(list(X)), "loss": 0.5}
    with SpillCache(path, attrs={"split": "val"}) as cache:
        cache.append(batch)
        cache.flush()
        cache.append(batch)
        assert_refused(with_zarr, path)
    assert_same_bits(load_everything()["head/x"].values, np.concatenate([X, X])[:, 0])


def test_reading_needs_nothing_that_importing_spillcache_registers(spilled):
    path, expected = spilled
    code = """
        import sys
        sys.modules["spillcache"] = sys.modules["ml_dtypes"] = None
        import zarr
        print(zarr.open_group(sys.argv[1])["logits"][-1].sum(dtype="float64"))
    """
    assert float(run_python(code, path)) == expected["logits"][-1].sum(dtype="float64")
