"""The kernel's sums and searches give what NumPy's do, and refuse arrays that do not fit together."""

import numpy as np
import pytest

from spillcache._base.kernel import _native
from tests.base.kernel import arithmetic


def test_awkward_blocks_give_numpys_results():
    rounds = 250
    outcomes = arithmetic.fuzz(rounds, _native)
    assert outcomes["refused"] > outcomes["compared"] > 4 * rounds


def test_each_exponential_is_right_to_its_last_bit_or_so():
    powers = np.concatenate(
        [-np.linspace(0, 100, 400_000), -np.logspace(-45, 38, 9999), [-np.inf]], dtype="f4"
    )
    ours = np.empty(len(powers))
    _native.sum_runs(powers, len(powers), np.array([0, 1]), 2, np.zeros(len(powers)), ours)
    np.testing.assert_allclose(ours, np.exp(powers, dtype="f8"), rtol=2**-23, atol=2e-38)


@pytest.mark.parametrize("edges", [[0, 7], [0, 5], [4, 2, 6], [-1, 6], [0, 2**62 + 6], []])
def test_edges_that_leave_the_values_are_refused(edges):
    totals = np.empty(max(len(edges) - 1, 0))
    with pytest.raises(ValueError, match="do not fit"):
        _native.sum_runs(np.ones(6, np.float32), 1, np.array(edges, np.int64), 0, None, totals)


@pytest.mark.parametrize(
    "shape", [(0, 6, 1), (-1, 6, -1), (1, 2**32 + 6, 1), (2**62 + 1, 6, 1), (2**33, 6, 2**33)]
)
def test_shapes_that_overflow_are_refused(shape):
    with pytest.raises(ValueError, match=r"no array has|do not fit"):
        _native.find_peaks(
            (*shape, True), np.ones(6, np.float32), np.ones(1, np.float32), np.ones(1, np.uint32)
        )
