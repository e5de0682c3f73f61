"""An added field lacks the samples that came after it. It can be shown, and its other rows can be read."""

import numpy as np
import pytest

import spillcache
from spillcache import IncompleteCacheError, SpillCache
from tests.support import assert_same_rows

ADDED = {
    "dense": np.ones((2, 3)),
    "tokens": [np.ones((2, 3)), np.ones((1, 3))],
    "ids": [np.arange(2), np.arange(1)],
    "optional": [1, None],
}


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    path = tmp_path_factory.mktemp("grown") / "preds.zarr"
    with SpillCache(path, index=["a", "b"]) as cache:
        cache.append({"x": np.ones(2)}, index=["a", "b"])
    spillcache.add_fields(path, {**ADDED, "text": ["y", "z"]})
    with SpillCache(path, mode="a", index=["a", "b", "c"]) as cache:
        cache.append({"x": np.ones(1)}, index=["c"])
    return spillcache.open(path)


def test_every_view_of_it_can_be_shown(view):
    for shown in [view, view.take([2, 0]), view.drop_index(), spillcache.concatenate([view, view])]:
        assert "tokens" in repr(shown)
        assert "tokens" in shown._repr_html_()
        assert f"({shown.num_samples}, ?, " in repr(shown["tokens"])


@pytest.mark.parametrize("path", ADDED)
@pytest.mark.parametrize(
    "read", [lambda a: a[:], lambda a: a[1:], lambda a: a[2], list, np.sum, lambda a: a.joined[:]]
)
def test_a_read_that_reaches_a_lacking_row_is_refused(view, path, read):
    with pytest.raises(IncompleteCacheError, match="resume=True"):
        read(view[path])


def test_shapes_and_text_are_refused_too(view):
    for read in [lambda: view["ids"].shapes, lambda: view["ids"].offsets, lambda: view["text"][:]]:
        with pytest.raises(IncompleteCacheError, match="resume=True"):
            read()


@pytest.mark.parametrize("path", ["dense", "tokens", "ids"])
def test_the_other_rows_read(view, path):
    assert_same_rows(view[path][:2], ADDED[path])
    assert view.loc(["a", "b"])[path].sum() == sum(map(np.sum, ADDED[path]))
