"""Every streamed function gives what NumPy gives, whatever form each operand has, in few passes or a warning.

`make test` tries each call a few times, on a model of the library at a small scale, where a few thousand
values make many tiles. `make soak` tries far more cases, and some of them at the real scale.
"""

import ast
import re
import shutil
import sys
import warnings
import zlib

import numpy as np
import pytest

import spillcache
from spillcache._lazy.numpy import dispatch
from tests.lazy.caches import assert_like_numpy
from tests.lazy.generated import operands
from tests.lazy.generated.calls import CALLS
from tests.store.durability import SOAK
from tests.support import files_in

SMALL = 256  # how many times smaller the model is
MAX_PASSES = 4
# n, k and m at the small scale. A tile holds many rows, or less than one, or less than a row's last axis.
LENGTHS = [(700, 6, 4), (130, 24, 3), (5, 900, 2), (3, 4, 1100), (40, 70, 5), (6, 5, 4)]
BUDGETS_GB = [0.001, 0.004, 0.02]
OPERAND = re.compile(r"\b([a-z])\d?_([nkm]+)\b")


@pytest.fixture(params=[SMALL, 1] if SOAK else [SMALL], ids=lambda scale: f"1:{scale}")
def scale(request, monkeypatch):
    """Shrinks every large number of bytes by which reading is planned."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("spillcache._lazy.", "spillcache._store.columns.reader")):
            for key, value in vars(module).items():
                if key.endswith("_NBYTES") and value >= 1 << 16 and key != "_INDICES_NBYTES":
                    monkeypatch.setattr(module, key, value // request.param)
    return request.param


class Case:
    """One call, with operands and a budget that are drawn from the seed."""

    def __init__(self, call, seed, scale, folder):
        rng = self._rng = np.random.default_rng([zlib.crc32(call.encode()), seed])
        self.call, self._scale, self._folder = call, scale, folder
        self.budget_gb = rng.choice(BUDGETS_GB) / scale
        lengths = dict(zip("nkm", LENGTHS[rng.integers(len(LENGTHS))], strict=True))
        lengths[max(lengths, key=lengths.get)] *= SMALL // scale
        shapes = {found[0]: tuple(map(lengths.get, found[2])) for found in OPERAND.finditer(call)}
        # The result of a product or a covariance has the square of an axis.
        if re.search("cov|corr|matmul", call):
            shapes = {name: self._shortened(name, shape) for name, shape in shapes.items()}
        self.values = {name: operands.KINDS[name[0]](rng, shape) for name, shape in shapes.items()}
        ndim = len(next(iter(shapes.values())))
        axis = int(rng.integers(-ndim, ndim))
        axes = [axis, None, tuple(rng.permutation(ndim)[:2].tolist())][rng.integers(3)]
        self.names = {"axis": axis, "axes": axes, "keep": bool(rng.integers(2))}
        self.forms, self.lazy, surely_lazy = {}, {}, rng.choice(list(shapes))
        for name, values in self.values.items():
            self.lazy[name] = self._stored(name, values) if name == surely_lazy or rng.integers(5) else values

    def __repr__(self):
        shapes = {name: values.shape for name, values in self.values.items()}
        return f"{self.call} with {self.names}, {shapes}, {self.forms}, budget_gb={self.budget_gb}"

    @staticmethod
    def _shortened(name, shape):
        return tuple(
            n if axis == "n" else min(n, 90) for axis, n in zip(name.split("_")[1], shape, strict=True)
        )

    def _stored(self, name, values):
        rng, path = self._rng, self._folder / name
        derive, writing = rng.choice(operands.DERIVATIONS), str(rng.choice(operands.WRITINGS))
        stored, restore = derive(values, rng, writing != "in order")
        operands.write(path, stored, writing, (1 << 18) // self._scale, rng)
        self.forms[name] = f"{derive.__name__}, {writing}"
        return restore(spillcache.open(path, budget_gb=self.budget_gb)["x"])

    def run(self, arrays):
        result = eval(self.call, {"np": np, "lazy": lambda a: getattr(a, "lazy", a), **self.names, **arrays})
        return loaded(result)


def loaded(result):
    if isinstance(result, tuple):
        return tuple(map(loaded, result))
    return result[:] if isinstance(result, spillcache.LazyArray) else result


def assert_same_result(actual, expected, widens):
    if isinstance(expected, tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same_result(ours, theirs, widens)
        return
    assert isinstance(actual, np.ndarray) == isinstance(expected, np.ndarray)
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype or (
        widens and actual.dtype == np.float64 and expected.dtype.kind == "f"
    )
    assert actual.shape == expected.shape
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(actual, expected)
        return
    # NumPy adds float32 in float32.
    slack = 2e-4 * np.abs(expected[np.isfinite(expected)]).max(initial=0.01)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=slack)


def check(case, folder, reads):
    widens = bool(re.search(r"\.(sum|mean|std|var)\(", case.call))
    caught = []

    def ours():
        reads.clear()
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always", spillcache.BudgetWarning)
            result = case.run(case.lazy)
        caught.extend(str(warning.message) for warning in found)
        return result

    assert_like_numpy(ours, lambda: case.run(case.values), lambda a, b: assert_same_result(a, b, widens))
    passes = reads.nbytes / sum(files_in(folder).values())
    assert passes <= MAX_PASSES or reads.nbytes <= case.budget_gb * 1e9 or "passes" in " ".join(caught), (
        passes
    )
    assert "# loads" in case.call or not any(message.startswith("loading") for message in caught), caught


@pytest.mark.parametrize("call", CALLS)
def test_a_call_gives_what_numpy_gives(call, scale, tmp_path, reads):
    rounds = 4 if not SOAK else 40 if scale == SMALL else 3
    # Which way a product is worked out depends on the forms of both operands.
    for seed in range(rounds * (3 if re.search("dot|@", call) else 1)):
        case = Case(call, seed, scale, folder := tmp_path / str(seed))
        try:
            check(case, folder, reads)
        except BaseException as error:
            error.add_note(f"seed {seed}: {case}")
            raise
        shutil.rmtree(folder)


def test_every_streamed_function_has_a_call():
    nodes = [node for call in CALLS for node in ast.walk(ast.parse(call)) if isinstance(node, ast.Call)]
    called = [eval(name) for node in nodes if re.fullmatch(r"np[.\w]+", name := ast.unparse(node.func))]
    assert [function.__name__ for function in dispatch.HANDLERS if function not in called] == []
    assert set(dispatch.UFUNC_HANDLERS) <= {function.__name__ for function in called}
