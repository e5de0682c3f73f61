"""Trees go in as mappings, dataclasses and tuples, and come back by the same names."""

import dataclasses
from collections import OrderedDict, UserDict, namedtuple
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
import pytest

from tests.support import assert_same_bits, assert_same_tree

A = np.arange(6, dtype=np.float32).reshape(3, 2)
B = np.arange(3)
Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Output:
    a: object
    b: object


@pytest.mark.parametrize(
    "container",
    [dict, OrderedDict, UserDict, lambda **items: MappingProxyType(items), Pair, Output],
    ids=["dict", "OrderedDict", "UserDict", "MappingProxyType", "named tuple", "dataclass"],
)
def test_named_structure_reads_back_as_a_mapping(store, container):
    view = store(container(a=A, b=container(a=B, b=A)))
    assert list(view.fields) == ["a", "b/a", "b/b"]
    assert_same_tree(view, {"a": A, "b": {"a": B, "b": A}})
    assert_same_tree(view.batches[0], {"a": A, "b": {"a": B, "b": A}})
    assert_same_tree(view.samples[1], {"a": A[1], "b": {"a": B[1], "b": A[1]}})


def test_a_bare_leaf_is_named_output_and_comes_back_bare(store):
    view = store(A, A + 6)
    assert list(view) == list(view.fields) == ["output"]
    assert_same_bits(view["output"], np.concatenate([A, A + 6]))
    assert_same_tree(view.batches[1], A + 6)
    assert_same_tree(view.samples[3], A[0] + 6)


def test_a_tuple_is_named_by_position(store):
    view = store((A, (B, A)))
    assert list(view.fields) == ["0", "1/0", "1/1"]
    assert_same_bits(view["0"], A)
    assert_same_bits(view["1/0"], B)
    assert_same_tree(view.batches[0], (A, (B, A)))
    assert_same_tree(view.samples[2], (A[2], (B[2], A[2])))


def test_a_nested_tuple_is_indexed_like_a_tuple(store):
    hidden = store({"hidden": (A, A + 1, A + 2)})["hidden"]
    assert len(hidden) == 3
    assert_same_bits(hidden[-1], A + 2)


def test_a_position_that_was_left_out_is_none(store):
    view = store({"hidden": (A, A + 1, A + 2, A + 3)}, keys=["hidden/2"])
    assert_same_tree(view["hidden"], (None, None, A + 2, None))
    assert_same_tree(view.batches[0], {"hidden": (None, None, A + 2, None)})


def test_a_tensor_beside_a_none_gives_both_back(store):
    view = store({"logits": A, "loss": None, "pair": (None, B)})
    assert list(view.fields) == ["logits", "pair/1"]
    assert_same_tree(view.batches[0], {"logits": A, "loss": None, "pair": (None, B)})
    assert_same_tree(view.samples[0], {"logits": A[0], "loss": None, "pair": (None, B[0])})


def test_empty_containers_are_no_fields(store):
    view = store(*[{"x": A, "extras": {}, "layers": ()}] * 2)
    assert list(view.fields) == ["x"]
    assert view.num_samples == 6


def test_keys_may_come_in_another_order_or_container(store):
    view = store({"a": A, "b": B}, {"b": B + 3, "a": A + 6}, Pair(A, B))
    assert_same_tree(view, {"a": np.concatenate([A, A + 6, A]), "b": np.concatenate([B, B + 3, B])})


def test_the_same_container_twice_is_not_a_cycle(store):
    shared = {"x": A}
    assert list(store({"a": shared, "b": shared}).fields) == ["a/x", "b/x"]


ODD_KEYS = [
    *(
        "",
        " ",
        ".",
        "..",
        "../up",
        "/",
        "/root",
        "a/b",
        "a\\b",
        "zarr.json",
        "__x",
        "_spillcache",
        "c",
        "c.0",
    ),
    *(
        "Logits",
        "logits",
        "LOGITS",
        "%41",
        "A",
        "é",
        "e\u0301",
        "名前",
        "🙂",
        "\0",
        "\n",
        "\ud800",
        "*",
        "[a]",
    ),
    *("CON", "nul.txt", "end.", "values", "offsets", "k" * 1000, "k" * 999 + "K", "é" * 500, 0, -1, 10**30),
]


@pytest.mark.parametrize("nested", [False, True], ids=["at the top", "nested"])
def test_any_string_or_integer_is_a_key(store, tmp_path, nested):
    # The key "" would hold the paths of "/" and "/root" as its children, so it is kept apart from them.
    for keys in ODD_KEYS[:1], ODD_KEYS[1:]:
        batch = {key: B + number for number, key in enumerate(keys)}
        batch = {"in": batch} if nested else batch
        view = store(batch)
        assert_same_tree(view, batch)
        assert_same_tree(view.batches[0], batch)
    assert {file.suffix for file in tmp_path.iterdir()} <= {".zarr"}


def test_a_key_with_a_slash_may_share_its_start_with_a_field(store):
    batch = {"loss": B, "loss/cls": B + 1, "loss/box": B + 2}
    assert_same_tree(store(batch), batch)


def test_numpy_strings_and_integers_are_keys_too(store):
    view = store({np.str_("cat"): A, np.int64(7): B})
    assert_same_tree(view.batches[0], {"cat": A, 7: B})


def test_a_view_is_a_read_only_mapping(store):
    view = store({"logits": A, "head": {"aux": B}})
    assert isinstance(view, Mapping)
    assert (len(view), list(view), list(view["head"])) == (2, ["logits", "head"], ["aux"])
    assert "head" in view
    assert "tail" not in view
    assert view.get("tail") is None
    assert_same_bits(view["head"]["aux"], view["head/aux"])
    with pytest.raises(TypeError):
        view["logits"] = A
    with pytest.raises(KeyError, match="logits"):
        view["logit"]
    with pytest.raises(KeyError, match="samples"):
        view[0]
