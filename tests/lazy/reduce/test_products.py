"""Products and covariances, whichever axis of each operand the stored rows lie along."""

import itertools

import numpy as np
import pytest

import spillcache
from tests.lazy.caches import in_ram, noise, store


def forms(values, folder):
    """The same matrix, come by in each way."""
    count, width = values.shape
    down, across = (np.random.default_rng(0).permutation(n) for n in values.shape)
    return {
        "plain": in_ram({"x": values}, count)["x"],
        "transposed": in_ram({"x": values.T}, width)["x"].T,
        "computed": -in_ram({"x": -values}, count)["x"],
        "unordered": store(folder / "a", {"x": values[down]}, count, index=down)["x"],
        "unordered and transposed": store(folder / "b", {"x": values.T[across]}, width, index=across)["x"].T,
        "ndarray": values,
    }


@pytest.mark.parametrize(("height", "shared", "width"), [(64, 1000, 128), (300, 70, 65), (3, 200, 2)])
def test_a_product_covers_all_of_the_shared_axis(tmp_path, height, shared, width):
    left, right = noise(height, shared, dtype="f8"), noise(shared, width, dtype="f8", seed=1)
    lefts, rights = forms(left, tmp_path / "left"), forms(right, tmp_path / "right")
    for (one, a), (other, b) in itertools.product(lefts.items(), rights.items()):
        for product in [np.dot(a, b), np.asarray(b.T @ a.T).T, np.inner(a, b.T)]:
            np.testing.assert_allclose(product, left @ right, atol=1e-10, err_msg=f"{one}, {other}")


@pytest.mark.parametrize("shape", [(2, 3), (3, 2), (70, 90)])
@pytest.mark.parametrize("rowvar", [True, False])
def test_a_covariance_covers_every_observation(tmp_path, shape, rowvar):
    values = noise(*shape, dtype="f8")
    for name, a in forms(values, tmp_path).items():
        for function, count in itertools.product([np.cov, np.corrcoef], [1, 2]):
            ours, theirs = (function(*[m, values**2][:count], rowvar=rowvar) for m in (a, values))
            np.testing.assert_allclose(ours, theirs, atol=1e-10, err_msg=name)


def test_a_product_across_the_stored_rows_takes_a_few_passes_or_warns(path, reads):
    values = noise(150, 50_000)
    a = store(path, {"x": values}, 150)["x"]
    for call in [np.cov, lambda m: np.dot(m, values[:2].T), lambda m: np.dot(values[:2], m.T)]:
        reads.clear()
        np.testing.assert_allclose(call(a), call(values), atol=0.05)
        assert reads.nbytes < 4 * values.nbytes
    with pytest.warns(spillcache.BudgetWarning, match="passes"):
        covariance = np.cov(spillcache.open(path, budget_gb=0.002)["x"])
    np.testing.assert_allclose(covariance, np.cov(values), atol=1e-12)


def test_only_the_shared_axis_has_to_be_of_the_same_samples(tmp_path):
    left, right = noise(3, 4), noise(4, 3)
    a = store(tmp_path / "a", {"x": left}, index=np.array([1, 5, 9]))["x"]
    b = store(tmp_path / "b", {"x": right}, index=np.arange(4))["x"]
    np.testing.assert_allclose(np.dot(a, b), left @ right, atol=1e-6)
