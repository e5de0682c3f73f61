"""Rounding, padding and chance are no difference between stored rows and fresh ones. All else is."""

import ml_dtypes
import numpy as np
import pytest

from spillcache._cache.likeness import compare

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 40)).astype(np.float32)
LOGITS = 3 * X - 100
TOKENS = RNG.integers(1, 1000, (16, 12))
COUNTING = np.r_[0:4, 996:1000].astype(np.float32)


def noisy(rows, scale):
    return rows + RNG.normal(scale=scale, size=rows.shape)


def changed(rows, at, value):
    rows = rows.copy()
    rows[at] = value
    return rows


SAME = {
    "rounding": (X, noisy(X, 0.02)),
    "bfloat16 with an offset": (LOGITS, LOGITS.astype(ml_dtypes.bfloat16)),
    "a constant in bfloat16": (np.full(4, 0.3), np.full(4, 0.3, ml_dtypes.bfloat16)),
    "one row": (X[:1], X[:1] * (1 + 1e-7)),
    "masks and NaN": (
        changed(X, (0, slice(2)), [np.nan, -3.4e38]),
        changed(X, (0, slice(2)), [np.nan, -np.inf]),
    ),
    "right padding": (X.reshape(16, 10, 4)[:, :7], X.reshape(16, 10, 4)),
    "left padding": (X.reshape(16, 10, 4)[:, 3:], X.reshape(16, 10, 4)),
    "padded scores": (X, np.pad(X, [(0, 0), (0, 5)])),
    "padded tokens": (np.pad(TOKENS, [(0, 0), (2, 0)]), np.pad(TOKENS, [(0, 0), (1, 4)])),
    "a flipped argmax": (X.argmax(1), changed(X.argmax(1), 3, 41)),
    "text and gaps": (["a", None, "c"], ["a", None, "c"]),
}
OTHER = {
    "a tenth larger": (X, 1.1 * X),
    "a shift of 1% of the offset": (LOGITS, LOGITS + 1),
    "one row": (X, changed(X, 5, X[6])),
    "one row a little, and no other": (X, changed(X, 5, X[5] + 0.12)),
    "the next sample": (COUNTING, COUNTING + 1),
    "a small constant": (3 * COUNTING, 3 * COUNTING + 1),
    "another constant": (np.ones(4), np.full(4, 1.1)),
    "fewer features": (X, X[:, :20]),
    "NaN": (X, changed(X, (2, 2), np.nan)),
    "other tokens": (TOKENS, TOKENS[::-1]),
    "more tokens": (TOKENS[:, :6], TOKENS),
    "another type": (TOKENS, TOKENS.astype(float)),
    "text": (["a", "b"], ["b", "a"]),
    "a gap": (["a", "b"], ["a", None]),
}


@pytest.mark.parametrize("name", SAME)
def test_these_are_the_same_rows(name):
    stored, fresh = SAME[name]
    verdict = compare({"y": stored}, {"y": fresh}, lambda: pytest.fail("no second run is needed"))
    assert (verdict.difference, verdict.random) == (None, set())


@pytest.mark.parametrize("name", OTHER)
def test_these_are_other_rows(name):
    stored, fresh = OTHER[name]
    assert compare({"y": stored}, {"y": fresh}, lambda: {"y": fresh}).difference.path == "y"


def test_rows_without_padding_may_gain_an_entry_here_and_there_but_are_not_cut():
    def differs(lengths):
        fresh = {"y": [row[:length] for row, length in zip(rows, lengths, strict=True)]}
        return compare({"y": rows}, fresh, lambda: fresh, unpadded=["y"]).difference is not None

    rows = X.reshape(16, 10, 4)
    assert not differs([9, 9, *[10] * 14])
    assert differs([9] * 16)
    assert differs([6, *[10] * 15])


def test_the_row_and_its_values_are_named():
    fresh = {"y": changed(COUNTING, 2, 7)}
    assert compare({"y": COUNTING}, fresh, lambda: fresh).difference == (
        "y",
        2,
        "it held 2 where it has 7 now",
    )


def test_a_label_may_not_flip_and_a_top_k_may_change_places():
    stored, fresh = {"y": TOKENS[:, 0]}, {"y": changed(TOKENS[:, 0], 3, 0)}
    assert compare(stored, fresh, lambda: fresh, exact=["y"]).difference.row == 3
    fresh = {"y/indices": TOKENS[:, ::-1]}
    assert compare({"y/indices": TOKENS}, fresh, lambda: fresh).telling == {"y/indices"}


def test_random_rows_need_only_be_as_near_as_two_fresh_runs():
    def run(rows, scale):
        return {"y": noisy(rows, scale)}

    assert compare(run(X, 0.3), run(X, 0.3), lambda: run(X[:8], 0.3)) == (None, {"y"}, set(), ["y"], False)
    assert compare(run(X[::-1], 0.3), run(X, 0.3), lambda: run(X, 0.3)).difference
    assert compare(run(X, 5), run(X, 5), lambda: run(X, 5)) == (None, set(), {"y"}, ["y"], False)
