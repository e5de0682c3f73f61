"""Rounding never turns a finite value into infinity."""

import numpy as np
import pytest
import torch

from spillcache import Field, Rows, SpillCache
from tests.batch.refusal import assert_refused
from tests.lazy.caches import in_ram
from tests.support import assert_same_bits

FORMS = {
    "tensor": torch.tensor,
    "bfloat16": lambda values: torch.tensor(values).bfloat16(),
    "ndarray": np.array,
    "list": list,
    "rows": lambda values: Rows(torch.tensor(values), lengths=[0, len(values)]),
    "lazy": lambda values: in_ram({"x": np.array(values)})["x"],
    "lazy rows": lambda values: in_ram({"x": [np.array(values), np.ones(1)]})["x"],
}


@pytest.mark.parametrize("value", [70_000.0, -70_000.0])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_what_float16_cannot_hold_is_refused(form, value):
    good, fields = form([np.inf, -np.inf, np.nan, 60_000.0]), {"output": Field(dtype="float16")}
    assert_refused(form([np.inf, value]), "'output'", "bfloat16", good=good, fields=fields)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_so_is_what_float32_cannot_hold(dtype):
    assert_refused(np.array([1e300]), "1e+300", good=np.ones(1), fields={"output": Field(dtype=dtype)})


def test_so_is_a_top_value_too_far_below_the_largest():
    fields = {"output": Field(topk=2, dtype="float16")}
    assert_refused(torch.tensor([[0, -1e9]]), "bfloat16", good=torch.ones(1, 2), fields=fields)


@pytest.mark.parametrize("given", [torch.clone, torch.Tensor.numpy])
def test_the_ends_of_float32_round_to_those_of_bfloat16(given):
    wide, narrow = (
        [torch.finfo(t).min, torch.finfo(t).max, -np.inf] for t in (torch.float32, torch.bfloat16)
    )
    with SpillCache(fields={"output": Field(dtype="bfloat16")}) as cache:
        cache.append(given(torch.tensor(wide)))
    assert_same_bits(cache.view()["output"], torch.tensor(narrow))
