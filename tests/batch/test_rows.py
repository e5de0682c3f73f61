"""`Rows` in its three forms, and the rule that tells a list of samples from a list of parts."""

import numpy as np
import pytest

from spillcache import Field, LazyArray, RaggedArray, Rows, SpillCache
from tests.batch.refusal import assert_refused
from tests.support import assert_same_bits, assert_same_rows, assert_same_tree

X = np.arange(24, dtype=np.float32).reshape(3, 4, 2)


def block(*shape):
    return np.random.default_rng(shape).random(shape, dtype=np.float32)


def detections(count):
    return {"boxes": block(count, 4), "labels": np.arange(count)}


class TestRows:
    def test_items_keep_their_own_shapes(self, store):
        items = [block(2, 3), block(0, 5), block(4, 1), block(1, 0)]
        view = store(Rows(items[:3]), Rows([]), Rows(tuple(items[3:])))
        assert_same_rows(view["output"], items)
        assert_same_tree(view.batches, [items[:3], [], items[3:]])

    def test_items_may_come_from_a_generator(self, store):
        assert_same_rows(store(Rows(row for row in X))["output"], list(X))

    def test_lone_numbers_make_a_dense_field(self, store):
        field = store(Rows([np.array(1.5), np.array(2.5)]))["output"]
        assert isinstance(field, LazyArray)
        assert_same_bits(field, np.array([1.5, 2.5]))

    def test_each_image_keeps_its_own_boxes(self, store):
        images = [detections(1), detections(0), detections(3)]
        view = store({"det": Rows(images[:2])}, {"det": Rows(images[2:])})
        assert list(view.fields) == ["det/boxes", "det/labels"]
        assert isinstance(view["det"]["boxes"], RaggedArray)
        assert_same_rows(view["det"]["boxes"], [image["boxes"] for image in images])
        assert_same_tree(view.samples, [{"det": image} for image in images])

    def test_dicts_may_nest_and_hold_numbers_and_strings(self, store):
        images = [{"id": f"im{n}", "area": n / 2, "tags": [n] * n, "det": detections(n)} for n in (1, 2)]
        view = store(Rows(images))
        assert_same_tree(view.samples, [{**image, "tags": np.array(image["tags"])} for image in images])

    def test_no_dicts_at_all_is_a_batch_of_zero_rows(self, store):
        view = store({"det": Rows([])}, {"det": Rows([detections(2)])}, {"det": Rows([])})
        assert view.num_batches == 3
        assert_same_tree(view.samples, [{"det": detections(2)}])

    def test_options_reach_inside_dicts(self, store):
        images = [detections(1), detections(2)]
        view = store(
            {"det": Rows(images)}, exclude=["det/labels"], fields={"*/boxes": Field(dtype="float16")}
        )
        assert_same_tree(view, {"det": {"boxes": [image["boxes"].astype(np.float16) for image in images]}})

    @pytest.mark.parametrize("dtype", [bool, np.int64])
    def test_a_mask_keeps_only_its_positions(self, store, dtype):
        mask = np.array([[0, 0, 1, 1], [0, 0, 0, 0], [1, 0, 1, 1]], dtype)
        batch = {"states": Rows(X, mask=mask), "scores": Rows(X[..., 0], mask=mask)}
        states = [X[0, 2:], X[1, :0], X[2, [0, 2, 3]]]
        assert_same_tree(store(batch), {"states": states, "scores": [row[:, 0] for row in states]})

    def test_a_mask_of_all_ones_still_gives_a_ragged_field(self, store):
        assert isinstance(store(Rows(X, mask=np.ones((3, 4), bool)))["output"], RaggedArray)

    @pytest.mark.parametrize("convert", [list, tuple, np.array, np.uint8])
    def test_lengths_cut_consecutive_runs(self, store, convert):
        nodes = block(300, 2)
        rows = store(Rows(nodes, lengths=convert([200, 0, 100])))["output"]
        assert_same_rows(rows, [nodes[:200], nodes[:0], nodes[200:]])

    def test_the_forms_may_alternate_with_plain_arrays(self, store):
        mask = np.ones((3, 4), bool)
        view = store(X, Rows(X, mask=mask), Rows(X.reshape(12, 2), lengths=[4] * 3), Rows(list(X)), X)
        assert_same_rows(view["output"], list(X) * 5)

    def test_one_mask_or_one_set_of_lengths_cuts_a_whole_tree(self, store):
        mask, flat = X[..., 0] % 3 > 0, X.reshape(12, 2)
        view = store(
            {
                "masked": Rows({"ids": X[..., 0], "layers": (X, -X), "none": None}, mask=mask),
                "cut": Rows((flat, {"first": flat[:, 0]}), lengths=[4] * 3),
            }
        )
        ids, *layers = ([row[m] for row, m in zip(x, mask, strict=True)] for x in (X[..., 0], X, -X))
        assert_same_tree(view["masked"], {"ids": ids, "layers": tuple(layers), "none": None})
        assert_same_tree(view["cut"], (list(X), {"first": list(X[..., 0])}))

    def test_a_tuple_is_a_tree_whatever_the_sizes(self, store):
        x = block(2, 2, 2)
        view = store({"a": Rows((x, -x), mask=np.ones((2, 2))), "b": Rows((x, -x), lengths=[1, 1])})
        assert_same_tree(view, {"a": (list(x), list(-x)), "b": (list(x[:, None]), list(-x[:, None]))})

    def test_a_tuple_that_can_only_be_the_rows_of_one_array_is_that(self, store):
        view = store({"a": Rows(tuple(X), mask=np.ones((3, 4))), "b": Rows((1, 2, 3), lengths=[1, 1, 1])})
        assert_same_tree(view, {"a": list(X), "b": list(np.array([[1], [2], [3]]))})

    @pytest.mark.parametrize(
        "odd", [X[:, :3], X[:2], X[:, 0, 0], 0.5, "text"], ids=lambda x: str(np.shape(x))
    )
    def test_a_leaf_that_disagrees_with_the_mask_is_named(self, odd):
        good, bad = ({"t": Rows({"a": X, "b": b}, mask=np.ones((3, 4)))} for b in (X, odd))
        assert_refused(bad, "'t/b'", good=good)

    def test_one_length_gives_each_sample_that_many_rows(self, store):
        flat = X.reshape(12, 2)
        batch = {"label": np.arange(3), "beams": Rows({"ids": flat, "score": flat[:, 0]}, lengths=4)}
        assert_same_tree(store(batch)["beams"], {"ids": X, "score": X[..., 0]})
        longer = block(4, 5)
        assert_same_rows(store(Rows(flat, lengths=4), Rows(longer, lengths=4))["output"], [*X, longer])

    def test_a_mask_and_lengths_together_are_refused(self):
        with pytest.raises((ValueError, TypeError), match=r"mask.*lengths|lengths.*mask"):
            Rows(X, mask=np.ones((3, 4), bool), lengths=[1, 1, 1])

    @pytest.mark.parametrize(
        ("bad", "words"),
        [
            pytest.param(lambda: Rows(X, mask=np.ones((3, 5), bool)), ["mask", "(3, 5)"], id="wide mask"),
            pytest.param(lambda: Rows(X, mask=np.ones((1, 4), bool)), ["mask", "(1, 4)"], id="short mask"),
            pytest.param(lambda: Rows(X, mask=np.ones(3, bool)), ["mask"], id="flat mask"),
            pytest.param(lambda: Rows(X, mask=np.full((3, 4), -np.inf)), ["mask"], id="additive mask"),
            pytest.param(lambda: Rows(X[0], lengths=[2, 3]), ["lengths", "5", "4"], id="too long"),
            pytest.param(lambda: Rows(X[0], lengths=[2, 1]), ["lengths", "3", "4"], id="too short"),
            pytest.param(lambda: Rows(X[0], lengths=[5, -1]), ["lengths"], id="negative length"),
            pytest.param(lambda: Rows(X[0], lengths=[1.5, 2.5]), ["lengths"], id="fractional lengths"),
            pytest.param(lambda: Rows(X[0], lengths=[[2, 2]]), ["lengths"], id="nested lengths"),
            pytest.param(lambda: Rows(X, lengths=[4, 2, 1]), ["mask="], id="lengths of a padded batch"),
            pytest.param(lambda: Rows(X[0], lengths=3), ["lengths=3", "4 rows"], id="no divisor"),
            pytest.param(lambda: Rows(X[0], lengths=0), ["lengths=0"], id="none each"),
            pytest.param(lambda: Rows(X[0], lengths=True), ["lengths", "bool"], id="a flag"),
            pytest.param(lambda: Rows([X[0], X[0, 0]]), ["axes"], id="mixed axes"),
            pytest.param(lambda: Rows([X[0], X[0].astype(int)]), ["float32", "int64"], id="mixed dtypes"),
            pytest.param(lambda: Rows([X[0], None]), ["optional"], id="a missing item"),
            pytest.param(lambda: Rows([X[0], {"a": X[0]}]), [], id="an array and a dict"),
        ],
    )
    def test_rows_that_make_no_sense_are_refused(self, bad, words):
        assert_refused({"tokens": bad()}, "tokens", *words, good={"tokens": Rows(list(X))})

    @pytest.mark.parametrize("order", [1, -1])
    def test_dicts_with_different_keys_are_refused(self, order):
        bad = Rows([detections(1), {"boxes": block(1, 4)}][::order])
        assert_refused({"det": bad}, "det/labels", good={"det": Rows([detections(2)])}, first=True)


class TestLists:
    WAYS_OUT = ("Rows(", "tuple(", "Field(rows=")

    def test_only_its_length_matches_the_batch_size_so_it_is_rows(self, store):
        items = [block(5, 2), block(5, 2) + 1, block(5, 2) + 2]
        assert_same_rows(store({"x": X, "masks": items})["masks"], items)

    def test_only_its_entries_match_the_batch_size_so_it_is_structure(self, store):
        maps = [block(3, 8, 8), block(3, 4, 4)]
        assert_same_tree(store({"maps": maps, "x": X}).batches[0], {"maps": tuple(maps), "x": X})

    def test_dicts_whose_entries_match_the_batch_size_are_structure(self, store):
        view = store({"x": X, "aux": [{"logits": X}, {"logits": X + 1}]})
        assert list(view.fields) == ["x", "aux/0/logits", "aux/1/logits"]

    def test_the_index_gives_the_batch_size_too(self):
        pair = [block(3, 2), block(3, 2)]
        with SpillCache() as as_rows, SpillCache() as as_structure:
            as_rows.append({"y": pair}, index=[0, 1])
            as_structure.append({"y": pair}, index=[0, 1, 2])
        assert list(as_rows.view().fields) == ["y"]
        assert list(as_structure.view().fields) == ["y/0", "y/1"]

    @pytest.mark.parametrize(("size", "count"), [(1, 0), (1, 1), (1, 2), (2, 2), (3, 3)])
    def test_detections_are_rows_however_many_the_first_images_hold(self, store, size, count):
        images = [detections(count)] * size
        view = store({"file": ["a"] * size, "preds": images})
        assert_same_tree(view.samples, [{"file": "a", "preds": image} for image in images])

    def test_one_entry_in_a_batch_of_one_is_its_row(self, store):
        assert_same_rows(store({"x": X[:1], "boxes": [block(1, 4)]})["boxes"], [block(1, 4)])

    def test_without_evidence_dicts_are_rows(self, store):
        images = [detections(1), detections(0), detections(3)]
        assert_same_tree(store(images[:2], images[2:]).samples, images)

    def test_without_evidence_arrays_of_different_lengths_are_rows(self, store):
        items = [block(2, 4), block(5, 4)]
        assert_same_rows(store(items)["output"], items)

    @pytest.mark.parametrize(
        "bad",
        [
            pytest.param({"x": X, "unclear": [block(3, 2)] * 3}, id="both match"),
            pytest.param({"x": X, "unclear": [{"x": X}] * 3}, id="both match, in auxiliary outputs"),
            pytest.param({"x": X, "unclear": [block(5, 2)] * 2}, id="neither matches"),
            pytest.param({"unclear": [block(5, 2)] * 2}, id="no evidence"),
            pytest.param({"unclear": [block(5, 2)]}, id="no evidence, one entry"),
            pytest.param({"loss": 0.5, "unclear": [block(5, 2)] * 2}, id="a lone value is no evidence"),
        ],
    )
    def test_any_other_list_is_refused_with_the_ways_out(self, bad):
        assert_refused(bad, "unclear", *self.WAYS_OUT, good={"x": X}, first=True)

    def test_a_field_with_its_own_row_count_is_no_evidence(self):
        bad, fields = {"nodes": X, "unclear": [block(5, 2)] * 3}, {"nodes": Field(per_sample=False)}
        assert_refused(bad, "unclear", *self.WAYS_OUT, good={"nodes": X}, first=True, fields=fields)

    def test_each_way_out_works(self, store):
        unclear = [X[:, 0], X[:, 1], X[:, 2]]
        batch = {"a": Rows(unclear), "b": tuple(unclear), "c": unclear, "d": unclear, "e": tuple(unclear)}
        view = store(batch, fields={"c": Field(rows=True), "d": Field(rows=False), "e": Field(rows=True)})
        assert_same_tree(
            view, {"a": unclear, "b": tuple(unclear), "c": unclear, "d": tuple(unclear), "e": unclear}
        )

    def test_numbers_can_be_declared_either_way(self, store):
        fields = {"metrics": Field(rows=False), "label": Field(rows=True)}
        assert list(store({"metrics": [0.5, 0.75], "label": (1, 2)}, fields=fields).fields) == [
            *("metrics/0", "metrics/1", "label")
        ]

    def test_the_first_batch_settles_it_for_good(self, store):
        view = store(
            {"x": X, "rows": [block(5, 2)] * 3, "maps": [block(3, 2)] * 2},
            {"x": X[:2], "rows": [block(2, 2)] * 2, "maps": [block(2, 2)] * 2},
        )
        assert_same_rows(view["rows"], [block(5, 2)] * 3 + [block(2, 2)] * 2)
        assert_same_tree(view["maps"], (np.concatenate([block(3, 2), block(2, 2)]),) * 2)

    def test_it_stays_settled_when_the_cache_is_continued(self, path):
        for size, length in (3, 5), (2, 2):
            with SpillCache(path, mode="a") as cache:
                cache.append({"x": X[:size], "rows": [block(length, 2)] * size, "maps": [block(size, 2)] * 2})
        assert list(cache.view().fields) == ["x", "rows", "maps/0", "maps/1"]
        assert cache.num_samples == 5
