"""Each option of `Field`, and which `Field` applies to which path."""

import ml_dtypes
import numpy as np
import pytest
import zarr

import spillcache
from spillcache import Field, RaggedArray, Rows, SchemaError, SpillCache
from tests.batch.refusal import assert_refused
from tests.support import assert_same_bits, assert_same_rows, assert_same_tree, files_in

X = np.random.default_rng(0).standard_normal((3, 5, 2))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("dtype", value) for value in ("bool", "float64", "half precision", np.complex64)),
        *(("topk", value) for value in (0, -1, 2.0, True)),
        *(("batch_dim", value) for value in (-1, 0.5, "time")),
        *(("chunks", value) for value in ((0, 2), (-1,), (1.5,), (), "big")),
        ("compression", "gzip"),
        ("rows", "yes"),
    ],
    ids=str,
)
def test_a_bad_option_is_named_at_once(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        Field(**{name: value})


def test_an_exact_path_wins_and_then_the_first_pattern(store):
    fields = {"h*": Field(dtype="float16"), "*": Field(dtype="float32"), "hidden/1": Field()}
    view = store({"hidden": (X, X), "logits": X}, fields=fields)
    assert_same_tree(view, {"hidden": (X.astype(np.float16), X), "logits": X.astype(np.float32)})


class TestDtype:
    @pytest.mark.parametrize("dtype", ["float16", "bfloat16", np.float32, np.dtype("f2"), ml_dtypes.bfloat16])
    def test_rounds_every_kind_of_float_field(self, store, dtype):
        batch = {"dense": X, "ragged": Rows([X[0], X[1, :2], X[2]]), "listed": [0.1, 0.2, 0.3], "loss": 0.1}
        view = store(batch, fields={"*": Field(dtype=dtype)})
        assert_same_bits(view["dense"], X.astype(dtype))
        assert_same_bits(view["ragged"][1], X[1, :2].astype(dtype))
        assert_same_bits(view["listed"], np.array([0.1, 0.2, 0.3]).astype(dtype))
        assert_same_bits(view["loss"], np.array([0.1]).astype(dtype))

    def test_a_pattern_leaves_other_kinds_of_field_exact(self, store):
        batch = {"x": X, "ids": np.array([2049, 2051, 70_001]), "z": X + 1j, "names": ["a", "b", "c"]}
        assert_same_tree(store(batch, fields={"*": Field(dtype="float16")}), {**batch, "x": X.astype("f2")})


class TestNarrowIntegers:
    @pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", np.int32, "uint32"])
    def test_every_kind_of_field_holds_the_whole_range(self, store, dtype):
        ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max])
        batch = {
            "dense": ends,
            "rows": Rows(ends, lengths=[0, 2]),
            "list": ends.tolist(),
            "one": int(ends[1]),
        }
        view = store(batch, fields=dict.fromkeys(batch, Field(dtype=dtype)))
        assert {field.stored_dtype for field in view.fields.values()} == {np.dtype(dtype)}
        assert_same_tree(view, {"dense": ends, "rows": [ends[:0], ends], "list": ends, "one": ends[1:]})

    def test_only_an_exact_path_narrows(self, store):
        batch = {"ids": np.arange(3), "inner": {"ids": np.arange(3)}, "x": X}
        assert_same_tree(store(batch, fields={"*": Field(dtype="int8"), "inner": Field(dtype="int8")}), batch)

    def test_padding_need_not_fit(self, store):
        ids = np.array([[7, -100]])
        view = store(Rows(ids, mask=ids >= 0), fields={"output": Field(dtype="uint8")})
        assert_same_rows(view["output"], [np.int64([7])])

    @pytest.mark.parametrize(
        ("bad", "got"),
        [
            (np.array([1, 256]), "256"),
            (np.int8([1, -1]), "-1"),
            (np.uint64([2**64 - 1]), str(2**64 - 1)),
            ([1, 300], "300"),
            (np.r_[np.zeros(3_000_000, int), 999], "999"),
            (np.ones(2), "float64"),
            (np.ones(2, bool), "bool"),
        ],
    )
    def test_what_does_not_fit_is_refused(self, bad, got):
        options = {"fields": {"ids": Field(dtype="uint8")}, "budget_gb": 0.002}
        assert_refused({"ids": bad}, "ids", "uint8", f"got {got}", good={"ids": np.arange(2)}, **options)


class TestBatchDim:
    def test_time_major_outputs_are_stored_sample_major(self, store):
        batches = [{"states": x.swapaxes(0, 1), "label": np.arange(len(x))} for x in (X, X[:2])]
        view = store(*batches, fields={"states": Field(batch_dim=1)})
        assert view.num_samples == 5
        assert_same_bits(view["states"], np.concatenate([X, X[:2]]))

    def test_time_may_change_between_batches(self, store):
        view = store(X.swapaxes(0, 1), X[:, :2].swapaxes(0, 1), fields={"output": Field(batch_dim=1)})
        assert_same_rows(view["output"], [*X, *X[:, :2]])

    def test_the_state_of_an_lstm_is_covered_by_one_pattern(self, store):
        state = X.swapaxes(0, 1)
        assert_same_tree(
            store((X, (state, state)), fields={"1/*": Field(batch_dim=1)}).batches[0], (X, (X, X))
        )

    def test_an_array_without_that_axis_is_refused(self):
        fields = {"states": Field(batch_dim=1)}
        assert_refused(
            {"states": X[:, 0, 0]}, "states", "batch_dim", good={"states": X}, first=True, fields=fields
        )


class TestNotPerSample:
    def test_it_is_concatenated_and_left_out_of_samples(self, store):
        batches = [{"graph": X[:n], "nodes": np.full((nodes, 2), n)} for n, nodes in [(3, 7), (1, 0), (2, 4)]]
        view = store(*batches, fields={"nodes": Field(per_sample=False)})
        assert view.num_samples == 6
        assert_same_bits(view["nodes"], np.concatenate([batch["nodes"] for batch in batches]))
        assert_same_tree(view.batches, batches)
        assert_same_tree(view.samples[3], {"graph": X[0]})

    def test_it_combines_with_batch_dim_for_edge_lists(self, store):
        edges = np.arange(14).reshape(2, 7)
        view = store({"graph": X, "edges": edges}, fields={"edges": Field(per_sample=False, batch_dim=1)})
        assert_same_bits(view["edges"], edges.T)

    def test_it_may_be_ragged_or_strings(self, store):
        batches = [
            {"x": X, "beams": [[1], [2, 3]], "words": ["a"]},
            {"x": X, "beams": [[4]], "words": ["b", "c", "d", "e"]},
        ]
        view = store(*batches, fields={"[bw]*": Field(per_sample=False)})
        assert list(view["words"]) == list("abcde")
        assert_same_tree(view.batches[1], {**batches[1], "beams": [np.array([4])]})


class TestOptional:
    @pytest.mark.parametrize("absent", [{}, {"extra": None}], ids=["missing", "None"])
    @pytest.mark.parametrize("present", ["100", "010", "001", "101", "111"])
    def test_absent_samples_read_as_none(self, store, absent, present):
        batches = [
            {"x": X, **({"extra": X + n} if flag == "1" else absent)} for n, flag in enumerate(present)
        ]
        view = store(*batches, fields={"extra": Field(optional=True)})
        expected = [row + n if flag == "1" else None for n, flag in enumerate(present) for row in X]
        assert isinstance(view["extra"], RaggedArray)
        assert_same_rows(view["extra"], expected)
        assert_same_rows(view["extra"][::-2], expected[::-2])
        assert_same_rows([sample["extra"] for sample in view.samples], expected)
        assert_same_bits(view["extra"].joined, np.concatenate([row for row in expected if row is not None]))

    def test_an_absent_row_is_not_an_empty_row(self, store):
        rows = [X[0], None, X[0, :0]]
        assert_same_rows(store(Rows(rows), fields={"output": Field(optional=True)})["output"], rows)

    def test_labels_strings_and_lone_values_may_be_optional(self, store):
        full = {"x": X, "label": np.arange(3), "note": ["a", "", "c"], "loss": 0.5}
        view = store({"x": X[:1]}, full, {"x": X[:1]}, fields={"[ln]*": Field(optional=True)})
        assert_same_rows(view["label"], [None, *np.arange(3), None])
        assert_same_rows(view["note"], [None, "a", "", "c", None])
        assert_same_rows(view["loss"], [None, 0.5, None])

    def test_a_whole_branch_may_be_absent(self, store):
        batches = {"x": X, "aux": {"a": X}}, {"x": X, "aux": None}, {"x": X}
        assert_same_rows(store(*batches, fields={"aux/*": Field(optional=True)})["aux/a"], [*X] + [None] * 6)

    def test_a_key_may_be_absent_from_some_dicts_of_a_batch(self, store):
        images = [{"boxes": X[0]}, {"boxes": X[1], "masks": X[2]}]
        assert_same_rows(store(Rows(images), fields={"masks": Field(optional=True)})["masks"], [None, X[2]])

    def test_it_may_first_come_after_rows_have_spilled(self, path):
        big = np.zeros((3000, 1000))
        with SpillCache(path, budget_gb=0.016, fields={"late": Field(optional=True)}) as cache:
            cache.append({"x": big})
            cache.flush()
            cache.append({"x": big[:3], "late": X})
        assert_same_rows(spillcache.open(path)["late"], [None] * 3000 + [*X])

    def test_its_dtype_is_still_fixed(self):
        fields = {"extra": Field(optional=True)}
        assert_refused(
            {"extra": X.astype("f4")}, "extra", "float32", "float64", good={"extra": X}, fields=fields
        )


class TestLayout:
    @pytest.mark.parametrize("chunks", [(1, 5, 2), (7, 2, 1), (64, 1, 2), (2, 9, 9)], ids=str)
    def test_chunks_are_as_asked(self, path, chunks):
        with SpillCache(path, fields={"output": Field(chunks=chunks)}) as cache:
            for number in range(9):
                cache.append(X + number)
            expected = np.concatenate([X + number for number in range(9)])
            assert_same_bits(cache.view()["output"], expected)
        stock = zarr.open_group(path)["output"]
        assert stock.chunks == tuple(map(min, chunks, (chunks[0], 5, 2)))
        assert_same_bits(stock[:], expected)
        assert_same_bits(spillcache.open(path)["output"][5:20, 1::2], expected[5:20, 1::2])

    def test_chunks_with_the_wrong_number_of_axes_are_refused(self):
        with SpillCache(fields={"x": Field(chunks=(2, 2, 2, 2))}) as cache:
            with pytest.raises(ValueError, match="chunks"):
                cache.append({"x": X})
            assert cache.num_batches == 0

    def test_chunks_larger_than_the_budget_are_refused(self):
        with SpillCache(budget_gb=0.016, fields={"x": Field(chunks=(10**6, 5, 2))}) as cache:
            with pytest.raises(ValueError, match="budget_gb"):
                cache.append({"x": X})
            assert cache.num_batches == 0

    def test_compression_can_differ_by_field(self, path):
        zeros = np.zeros((1000, 1000), np.float32)
        with SpillCache(path, fields={"raw": Field(compression="none")}) as cache:
            cache.append({"raw": zeros, "packed": zeros})
        raw, packed = (sum(files_in(path / name).values()) for name in ("raw", "packed"))
        assert packed < zeros.nbytes / 20
        assert raw >= zeros.nbytes


def test_an_exact_parent_wins_over_a_glob_that_also_matches_it(store):
    fields = {
        "layers": Field(dtype="float16"),
        "layers/1*": Field(dtype="float32"),
        "*": Field(compression="small"),
    }
    view = store({"layers": (np.ones((2, 3)), np.ones((2, 3))), "x": np.ones(2)}, fields=fields)
    assert [field.dtype for field in view.fields.values()] == ["float16", "float32", "float64"]


@pytest.mark.parametrize(
    ("options", "closest"),
    [
        ({"fields": {"logit": Field(dtype="float16")}}, "logits"),
        ({"exclude": ["emial"]}, "email"),
        ({"exclude": ["user/nmae"]}, "user/name"),
        ({"exclude": ["usr"]}, "user"),
        ({"exclude": ["email/address"]}, "email"),
        ({"keys": ["logit"]}, "logits"),
    ],
)
def test_an_option_that_names_no_path_is_refused_with_the_closest(options, closest):
    batch = {"logits": np.ones(1), "email": ["a@example.org"], "user": {"name": ["a"]}}
    with SpillCache(**options) as cache:
        with pytest.raises(SchemaError, match=f"Did you mean '{closest}'"):
            cache.append(batch)
        assert cache.num_batches == 0


def test_an_option_may_name_what_could_still_come_or_is_left_out_anyway(store):
    batch = {"x": np.ones(1), "none": None, "other": {"deep": {"er": [1]}}}
    exclude = ["mail*", "none/below", "other", "other/deep/er", "late"]
    fields = {"y*": Field(dtype="float16"), "late": Field(optional=True), "none": Field(topk=1)}
    assert list(store(batch, exclude=exclude, fields=fields)) == ["x"]


def test_samples_count_even_if_all_their_values_are_missing(store):
    view = store({"a": [None, None]}, {"a": ["x", None]}, fields={"a": Field(optional=True)})
    assert view["a"][:] == [None, None, "x", None]
