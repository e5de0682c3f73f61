"""`Field(topk=)` gives what `torch.topk` and `torch.logsumexp` give, for every form of value."""

import numpy as np
import pytest
import torch

from spillcache import Field, Rows, SpillCache
from tests.batch.refusal import assert_refused
from tests.support import as_numpy, assert_same_bits, assert_same_tree

X = torch.randn(3, 4, 300, generator=torch.Generator().manual_seed(0)) * 5
MASK = torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0], [0, 1, 1, 1]]).bool()
TOP = {"logits": Field(topk=3)}
both = pytest.mark.parametrize("given", [torch.clone, as_numpy], ids=["tensor", "ndarray"])


def assert_top_of(branch, rows, k=3):
    assert list(branch) == ["values", "indices", "logsumexp"]
    assert branch["logsumexp"].dtype == np.float32
    assert len(branch["values"]) == len(rows)
    for at, row in enumerate(rows):
        values = row.double().topk(k).values
        assert_same_bits(branch["values"][at], values.to(row.dtype))
        stored = torch.from_numpy(branch["indices"][at].astype(np.int64))
        assert_same_bits(row.double().gather(-1, stored), values)  # ties may come in any order
        assert stored.sort().values.diff().all()
        np.testing.assert_allclose(branch["logsumexp"][at], row.double().logsumexp(-1), rtol=1e-6, atol=1e-6)


@both
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn], ids=str
)
def test_every_float(store, given, dtype):
    x = X.to(dtype)
    assert_top_of(store({"logits": given(x[:2])}, {"logits": given(x[2:])}, fields=TOP)["logits"], x)


FORMS = {
    "masked": (lambda x: Rows(x, mask=MASK), [x[m] for x, m in zip(X, MASK, strict=True)]),
    "all masked": (lambda x: Rows(x, mask=MASK & False), list(X[:, :0])),
    "masked heads": (
        lambda x: Rows(x.reshape(3, 4, 2, 150), mask=MASK),
        [x[m].reshape(-1, 2, 150) for x, m in zip(X, MASK, strict=True)],
    ),
    "masked candidates": (lambda x: Rows(x[:, 0], mask=X[:, 0] < 1), [x[x < 1] for x in X[:, 0]]),
    "lengths": (lambda x: Rows(x[0], lengths=[1, 0, 3]), X[0].split([1, 0, 3])),
    "flat lengths": (lambda x: Rows(x[0, 0], lengths=[297, 3]), X[0, 0].split([297, 3])),
    "k each": (lambda x: Rows(x[0], lengths=2), X[0].split(2)),
    "items": (lambda x: Rows([x[0], x[1, :1]]), [X[0], X[1, :1]]),
    "unstacked": (Rows, X),
    "lists": (lambda x: x[0].tolist(), X[0].double()),
    "strided": (lambda x: x.swapaxes(1, 2), X.mT),
    "no rows": (lambda x: x[:0], []),
}


@both
@pytest.mark.parametrize("form", FORMS)
def test_every_form(given, form):
    make, rows = FORMS[form]
    with SpillCache(fields=TOP) as cache:
        cache.append({"logits": make(given(X))})
    assert_top_of(cache.view()["logits"], rows)


@both
def test_a_batch_of_many_slabs(given):
    x = torch.randn(2, 20, 70_000, generator=torch.Generator().manual_seed(1))
    mask = torch.arange(40).reshape(2, 20) % 7 > 0
    with SpillCache(fields={"*": Field(topk=3)}) as cache:
        cache.append({"all": given(x), "kept": Rows(given(x), mask=mask)})
    assert_top_of(cache.view()["all"], x)
    assert_top_of(cache.view()["kept"], [row[m] for row, m in zip(x, mask, strict=True)])


@both
@pytest.mark.parametrize(("width", "dtype"), [(256, "u1"), (257, "u2"), (65_536, "u2"), (65_537, "u4")])
def test_indices_are_the_narrowest_integers_that_fit(given, width, dtype):
    with SpillCache(fields={"output": Field(topk=1)}) as cache:
        cache.append(given(torch.arange(float(width))[None]))
    assert cache.view()["output/indices"].stored_dtype == dtype
    assert_same_bits(cache.view()["output/indices"], np.array([[width - 1]]))


@both
def test_infinities_and_nan(store, given):
    inf = float("inf")
    x = torch.tensor([[-inf] * 3, [0, -inf, 1], [inf, 0, 1], [0, float("nan"), 1], [3e38, 0, -3e38]])
    view = store(given(x), fields={"output": Field(topk=2)})
    np.testing.assert_array_equal(view["output/values"][:], x.topk(2).values)
    np.testing.assert_allclose(view["output/logsumexp"][:], x.logsumexp(-1), rtol=1e-6)


def test_the_last_axis_may_vary(store):
    assert_top_of(
        store({"logits": X[0]}, {"logits": X[1, :, :9]}, fields=TOP)["logits"], [*X[0], *X[1, :, :9]]
    )
    rows = [X[0, 0, :5], X.flatten()]
    assert_top_of(store(*({"logits": Rows([row])} for row in rows), fields=TOP)["logits"], rows)


def test_dtype_rounds_only_the_values(store):
    view = store({"logits": X}, fields={"logits": Field(topk=3, dtype="bfloat16")})["logits"]
    values, indices = X.topk(3)
    assert_same_bits(view["values"], (values - values[..., :1]).bfloat16().float() + values[..., :1])
    assert_same_bits(view["indices"], indices)
    np.testing.assert_allclose(view["logsumexp"][:], X.logsumexp(-1), rtol=1e-6)


def test_the_parts_can_be_selected_and_given_options(store):
    fields = TOP | {"logits/indices": Field(dtype="int64")}
    view = store({"logits": X}, fields=fields, exclude=["logits/logsumexp"])
    assert_same_tree(view, {"logits": dict(zip(("values", "indices"), X.topk(3), strict=True))})
    assert list(store({"logits": X, "y": X}, fields=TOP, keys=["logits/values"]).fields) == ["logits/values"]


def test_time_major_squeezed_and_optional_batches(store):
    view = store({"logits": X.transpose(0, 1)}, fields={"logits": Field(topk=3, batch_dim=1)})
    assert_top_of(view["logits"], X)
    assert_top_of(store({"logits": X[0, :3]}, {"logits": X[0, 3]}, fields=TOP)["logits"], X[0])
    view = store(
        {"y": [0]}, {"y": [1, 2], "logits": Rows([X[0], None])}, fields={"l*": Field(topk=3, optional=True)}
    )
    assert_same_tree(view["logits/values"], [None, X[0].topk(3).values, None])


def test_a_glob_passes_by_what_has_no_scores(store):
    batch = {"layers": (X, X), "ids": X.long(), "score": X[:, 0, 0], "loss": 0.5, "name": list("abc")}
    view = store(batch, fields={"*": Field(topk=3)})
    assert_top_of(view["layers"][1], X)
    assert [path for path in view.fields if "/" not in path] == ["ids", "score", "loss", "name"]


def test_it_goes_on_when_the_cache_is_continued(path):
    for x in (X[:2], X[2:, :1]):
        with SpillCache(path, mode="a", fields=TOP) as cache:
            cache.append({"logits": x})
    assert_top_of(cache.view()["logits"], [X[0], X[1], X[2, :1]])


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (X[..., :2], ["topk=3", "one of 2"]),
        (Rows(X[:, :, 0], mask=MASK), ["topk=3", "one of 0"]),
        (torch.ones(1, 1, 70_000), ["uint16", "70000", "Field(dtype="]),
        (X.long(), ["topk=3", "floats", "int64"]),
        (X[:, 0, 0], ["topk=3", "axis"]),
        (["a", "b"], ["topk=3", "floats"]),
        (Rows(X, mask=MASK[:2]), ["mask"]),
    ],
)
def test_bad_input(bad, words):
    assert_refused({"logits": bad}, "logits", *words, good={"logits": X}, fields=TOP)


def test_an_integer_dtype_cannot_go_with_it():
    with pytest.raises(ValueError, match=r"topk.*int32"):
        Field(topk=2, dtype="int32")
