"""Several strings for each sample, and paths."""

from pathlib import Path, PurePosixPath

import numpy as np
import pytest

import spillcache
from spillcache import Field, RaggedArray, Rows, SpillCache
from tests.batch.refusal import assert_refused

WORDS = [["a", "émeu", ""], [], [""], ["\xff\0", "\udcff", "\n"]]


def test_each_row_reads_back_as_its_list(store):
    view = store({"words": WORDS[:2]}, {"words": WORDS[2:]})
    assert isinstance(view["words"], RaggedArray)
    assert list(view["words"]) == view["words"][:] == WORDS
    assert view["words"][3] == view.samples[3]["words"] == view.torch()["words"][3] == WORDS[3]
    assert view.batches[1]["words"] == WORDS[2:]
    assert next(iter(view.iter_batches(3)))["words"] == WORDS[:3]


def test_lists_of_one_length_stay_lists(store):
    square = [["a", "b"], ["c", "d"]]
    view = store({"y": [0, 1], "words": square})
    assert view["words"][:] == view.batches[0]["words"] == square


def test_they_follow_the_index_through_a_merge(path, tmp_path):
    with SpillCache(path) as cache:
        cache.append(WORDS, index=[3, 2, 1, 0])
    spillcache.merge(path, tmp_path / "merged")
    assert spillcache.open(tmp_path / "merged")["output"][:] == WORDS[::-1]


@pytest.mark.parametrize(
    "batch",
    [
        Rows(list("abcd"), lengths=2),
        Rows(tuple("abcd"), lengths=[2, 2]),
        Rows([["a", "-", "b"], ["c", "d", "-"]], mask=[[1, 0, 1], [1, 1, 0]]),
        Rows([np.array(["a", "b"]), np.array(["c", "d"], object)]),
        np.array([["a", "b"], ["c", "d"]]),
        [[Path("a"), "b"], ["c", Path("d")]],
    ],
)
def test_every_way_to_give_them(store, batch):
    assert store(batch)["output"][:] == [["a", "b"], ["c", "d"]]


def test_empty_lists_may_come_first_or_last_and_differ_from_missing_ones(store):
    assert store([[], []], [["a"]], [[]])["output"][:] == [[], [], ["a"], []]
    view = store([[], None], [None, ["a"]], fields={"output": Field(optional=True)})
    assert view["output"][:] == [[], None, None, ["a"]]


def test_what_default_collate_transposed_is_still_structure(store):
    view = store({"y": [0, 1], "captions": [("a0", "b0"), ("a1", "b1"), ("a2", "b2")]})
    assert list(view["captions/2"]) == ["a2", "b2"]


@pytest.mark.parametrize("bad", [["a"], [["a", 1]], [["a", None]], [[b"a"]], [[["a"]]], [[1]]], ids=str)
def test_anything_else_in_such_a_field_is_refused(bad):
    assert_refused({"words": bad}, "'words'", "strings", good={"words": [["a"]]})


def test_an_empty_list_is_no_empty_string():
    assert_refused({"s": [[]]}, "'s'", good={"s": ["a"]}, fields={"s": Field(optional=True)})


def test_a_path_is_a_string(store):
    view = store({"file": [Path("a.png"), PurePosixPath("b/é.png"), "c"], "root": Path("data")})
    assert (list(view["file"]), list(view["root"])) == (["a.png", "b/é.png", "c"], ["data"])
