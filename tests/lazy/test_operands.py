"""What is passed beside a lazy array counts as it was at the call, as in NumPy, or is refused."""

import numpy as np
import pytest
import scipy.sparse

import spillcache
from tests.lazy.caches import in_ram, noise, store

X = noise(4, 3)
ROWS = [noise(2, 3), noise(1, 3), noise(3, 3), noise(2, 3)]


@pytest.fixture(scope="module")
def view():
    return in_ram({"x": X, "r": ROWS})


@pytest.mark.parametrize(
    "step",
    [
        lambda v, buffer: v["x"] + buffer,
        lambda v, buffer: buffer[0] * v["x"],
        lambda v, buffer: v["x"] + buffer[0, 0, ...],
        lambda v, buffer: v["x"] + np.broadcast_to(buffer[0], (4, 3)),
        lambda v, buffer: np.where(v["x"] > 0, v["x"], buffer),
        lambda v, buffer: v["x"].clip(max=buffer - 2) + np.clip(v["x"], a_min=buffer, a_max=None),
        lambda v, buffer: v["x"] @ buffer.T,
        lambda v, buffer: v["x"].map(np.add, buffer),
        lambda v, buffer: v["x"].map_rows(np.add, buffer),
        lambda v, buffer: v["x"].regroup(buffer.ravel()),
        lambda v, buffer: v["x"].lazy.sum(axis=1, initial=buffer[0, 0, ...]),
        lambda v, buffer: spillcache.stack([v["x"], buffer]),
        lambda v, buffer: spillcache.concatenate([v["x"], buffer]),
        lambda v, buffer: v.assign({"y": buffer})["y"],
        lambda v, buffer: v.assign({"y": [buffer[0], buffer[1, :1], None, buffer[2]]})["y"],
        lambda v, buffer: v["r"] - buffer[0],
        lambda v, buffer: v["r"] @ buffer.T,
        lambda v, buffer: np.dot(v["r"], buffer.T),
        lambda v, buffer: np.isin((v["r"] * 2).round(), buffer),
        lambda v, buffer: np.digitize(v["r"], buffer[0]),
        lambda v, buffer: np.diff(v["r"], axis=1, prepend=buffer[:, None]),
        lambda v, buffer: np.average(v["r"], 2, buffer[0] * [1, 1, 0] + [0, 0, 1]),
    ],
)
def test_a_buffer_may_be_refilled_before_the_result_is_read(view, step):
    buffer, results = np.empty((4, 3)), []
    for value in (1, 2, 3):
        buffer[:] = value
        results.append(step(view, buffer))
    expected = [step(view, np.full((4, 3), float(value))).tolist() for value in (1, 2, 3)]
    assert expected[0] != expected[2]
    assert [result.tolist() for result in results] == expected


def test_a_mask_may_be_refilled_before_the_result_is_read(view):
    mask = np.array([True, False, True, True])
    chosen, sums = view["x"].lazy[mask], view["x"].lazy.sum(axis=1, where=mask[:3])
    mask[:] = False
    assert len(chosen[:]) == 3
    np.testing.assert_allclose(sums[:], X[:, ::2].sum(axis=1), rtol=1e-6)


def test_a_large_operand_is_copied_with_a_warning_unless_it_is_read_only(path, tmp_path):
    x = store(path, {"x": X}, view_gb=0.001)["x"].lazy[:, :1]
    large = np.ones(3_000_000)
    with pytest.warns(spillcache.BudgetWarning, match="copying this operand.*read-only"):
        x + large
    np.save(tmp_path / "large.npy", large)
    large.setflags(write=False)
    for quiet in [large, np.load(tmp_path / "large.npy", "r"), np.broadcast_to(1.0, large.shape)]:
        assert (x + quiet)[2, -1] == X[2, 0].item() + 1


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_a_sparse_operand_is_refused_with_the_way_that_works(view, kind):
    x, matrix = view["x"], kind(np.eye(3))
    for call in [
        lambda: x @ matrix,
        lambda: np.dot(x, matrix),
        lambda: x * matrix,
        lambda: view["r"] @ matrix,
    ]:
        with pytest.raises(TypeError, match=r"sparse.*map"):
            call()
    np.testing.assert_array_equal(x.map(lambda rows: rows @ matrix)[:], X)


def test_a_mapped_function_may_change_rows_that_others_use(view):
    def zeroed(row):
        row[...] = 0
        return row.sum()

    both = view.assign({"zero": view["r"].map_rows(zeroed), "sum": view["r"].map_rows(np.sum)})
    (batch,) = both.iter_batches(4)
    assert batch["sum"].tolist() == [row.sum() for row in ROWS] == [row.sum() for row in batch["r"]]
