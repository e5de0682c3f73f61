"""A bad batch is an error that says where, what and how to fix it, and changes nothing."""

import numpy as np
import pytest

import spillcache
from spillcache import Rows, SchemaError, SpillCache
from tests.batch.refusal import assert_refused
from tests.support import assert_same_bits, assert_same_tree

X = np.arange(12, dtype=np.float32).reshape(4, 3)
GOOD = {"first": X, "head": {"logits": X}, "ids": list("abcd"), "loss": 0.5, "step": 1, "scores": (X, X)}
GOOD["nothing"] = None


def case(name, changes, *words):
    return pytest.param(changes, words, id=name)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        case(
            "wider dtype", {"head": {"logits": X.astype("f8")}}, "head/logits", "float32", "float64", "dtype"
        ),
        case("narrower dtype", {"head": {"logits": X.astype("f2")}}, "head/logits", "float32", "float16"),
        case("integer array", {"head": {"logits": X.astype("i4")}}, "head/logits", "float32", "int32"),
        case("more axes", {"head": {"logits": X[..., None]}}, "head/logits", "axes", "(4, 3, 1)"),
        case("fewer axes", {"head": {"logits": X[:, 0]}}, "head/logits", "axes", "(4,)"),
        case("new key", {"head": {"logits": X, "aux": X}}, "head/aux", "optional"),
        case("missing key", {"head": {}}, "head/logits", "optional"),
        case("None for a field", {"head": {"logits": None}}, "head/logits", "optional"),
        case("a field for None", {"nothing": X}, "nothing", "optional"),
        case("a leaf for a branch", {"head": X}, "head"),
        case("a branch for a leaf", {"first": {"inner": X}}, "first"),
        case("numbers for strings", {"ids": [1, 2, 3, 4]}, "ids", "str", "int64"),
        case("bytes for strings", {"ids": [b"a"] * 4}, "ids", "str", "bytes"),
        case("strings mixed with numbers", {"ids": ["a", "b", "c", 4]}, "ids"),
        case("a string missing", {"ids": ["a", "b", "c", None]}, "ids"),
        case("rows for a lone value", {"loss": np.zeros(4)}, "loss"),
        case("a float for an integer", {"step": 1.5}, "step", "int64", "float64"),
        case("an integer too large", {"step": 2**64}, "step"),
        case("an integer that a float would round", {"loss": 2**53 + 1}, "loss"),
        case("a longer tuple", {"scores": (X, X, X)}, "scores", "torch.stack"),
        case("a shorter tuple", {"scores": (X,)}, "scores", "torch.stack"),
        case("an object", {"loss": object()}, "loss", "object", "exclude="),
        case("turns ragged, then fails", {"first": X[:, :2], "step": "one"}, "step"),
        case(
            "row counts",
            {"head": {"logits": np.zeros((17, 3), "f4")}},
            *("head/logits", "17", "first", "4", "batch_dim", "per_sample=False", "Rows", "exclude"),
        ),
        case("one row, which NumPy would broadcast", {"head": {"logits": X[:1]}}, "head/logits", "1", "4"),
        case("one squeezed row among four", {"head": {"logits": X[0]}}, "head/logits"),
    ],
)
def test_a_batch_that_differs_from_the_first(changes, words):
    assert_refused({**GOOD, **changes}, *words, good=GOOD)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        case("object", {"odd": object()}, "odd", "object", "exclude="),
        case("set", {"odd": {1, 2}}, "odd", "set", "exclude="),
        case("function", {"odd": {"fn": len}}, "odd/fn", "function", "exclude="),
        case("generator", {"odd": (n for n in range(4))}, "odd", "generator", "exclude="),
        case("array of objects", {"odd": np.array([{}, {}, {}, {}])}, "odd", "object", "exclude="),
        case("dates", {"odd": np.zeros(4, "datetime64[s]")}, "odd", "datetime64", "exclude="),
        case("records", {"odd": np.zeros(4, "i4,f4")}, "odd", "exclude="),
        case("masked array", {"odd": np.ma.masked_less(X, 3)}, "odd", "mask"),
        case("list of objects", {"odd": [object()] * 4}, "odd", "object", "exclude="),
        case("numbers mixed with strings", {"odd": [1, 2, 3, "4"]}, "odd"),
        case("strings mixed with bytes", {"odd": ["a", "b", "c", b"d"]}, "odd"),
        case("numbers mixed with lists", {"odd": [1, 2, 3, [4]]}, "odd"),
        case("integers that only a float could hold", {"odd": [-1, 2**63 + 1, 0, 0]}, "odd"),
        case("an integer that its float neighbours would round", {"odd": [0.5, 2**53 + 1, 0, 0]}, "odd"),
        case("float key", {"odd": {1.5: X}}, "odd", "1.5"),
        case("tuple key", {"odd": {("a", "b"): X}}, "odd", "key"),
        case("one path twice", {"head/logits": X}, "head/logits"),
        case("one path twice, by an integer", {"odd": {1: X, "1": X}}, "odd/1"),
        case("row counts", {"odd": X.T}, "odd", "3", "4", "batch_dim", "per_sample=False", "Rows", "exclude"),
    ],
)
def test_a_bad_first_batch_fixes_nothing(changes, words):
    assert_refused({**GOOD, **changes}, *words, good={"first": np.arange(2)}, first=True)


def test_an_index_of_another_length_is_refused():
    with SpillCache() as cache:
        with pytest.raises(SchemaError, match="index"):
            cache.append(X, index=[0, 1, 2])
        cache.append(X)
    assert_same_bits(cache.view()["output"], X)


def test_an_array_that_fails_to_convert_stores_nothing_of_its_batch():
    class Deleted:
        def __array__(self, dtype=None, copy=None):
            raise RuntimeError("buffer was donated")

    with SpillCache() as cache:
        cache.append({"a": X, "b": X})
        with pytest.raises((RuntimeError, SchemaError), match="donated"):
            cache.append({"a": X + 1, "b": Deleted()})
        cache.append({"a": X + 2, "b": X + 2})
    assert_same_tree(cache.view(), dict.fromkeys("ab", np.concatenate([X, X + 2])))


def test_a_refused_batch_larger_than_the_budget_leaves_no_trace_on_disk(path):
    big = np.arange(3_000_000.0).reshape(-1, 3)
    with SpillCache(path, budget_gb=0.016) as cache:
        cache.append({"a": big, "b": ["id"] * len(big)})
        with pytest.raises(SchemaError, match="b"):
            cache.append({"a": -big, "b": ["id"] * (len(big) - 1) + [object()]})
        cache.append({"a": big[:2], "b": ["y", "z"]})
    view = spillcache.open(path)
    assert_same_bits(view["a"], np.concatenate([big, big[:2]]))
    assert view["b"][-3:].tolist() == ["id", "y", "z"]


class TestLimits:
    @staticmethod
    def nested(depth):
        tree = X
        for _ in range(depth):
            tree = {"n": tree}
        return tree

    def test_thirty_two_levels_are_fine(self, store):
        assert_same_tree(store(self.nested(32)), self.nested(32))

    @pytest.mark.parametrize("depth", [33, 5000])
    def test_deeper_nesting_is_refused(self, depth):
        assert_refused(self.nested(depth), "32", good=X, first=True)

    def test_ten_thousand_fields_are_fine_and_one_more_is_not(self):
        with SpillCache() as cache:
            with pytest.raises(SchemaError, match=r"10,?000"):
                cache.append(dict.fromkeys(range(10_001), X))
            cache.append(dict.fromkeys(range(10_000), X))
        assert_same_bits(cache.view()["9999"], X)

    def test_a_path_may_have_1024_characters(self, store):
        batch = {"a" * 500: {"b" * 523: X}}
        assert_same_tree(store(batch), batch)

    @pytest.mark.parametrize("length", [524, 1_000_000])
    def test_a_longer_path_is_refused(self, length):
        assert_refused({"a" * 500: {"b" * length: X}}, "024", good=X, first=True)

    def test_long_keys_at_every_level_still_fit_the_file_system(self, store):
        batch = X
        for _ in range(8):
            batch = {"名" * 127: batch}
        assert_same_tree(store(batch), batch)

    @pytest.mark.parametrize("kind", ["dict", "list", "Rows", "list of dicts"])
    def test_a_tree_that_contains_itself_is_refused(self, kind):
        loop = [] if kind == "list" else {"x": X}
        if kind == "list":
            loop += [loop, loop]
        else:
            loop["a"] = loop["b"] = {"dict": loop, "Rows": Rows([loop] * 4), "list of dicts": [loop] * 2}[
                kind
            ]
        assert_refused({"loop": loop}, "loop", good=X, first=True)

    @pytest.mark.parametrize("leaf", [X, None, {}], ids=["arrays", "None", "nothing"])
    def test_a_small_tree_that_unfolds_into_a_billion_leaves_is_refused(self, leaf):
        tree = leaf
        for _ in range(30):
            tree = (tree, tree)
        assert_refused(tree, good=X, first=True)
