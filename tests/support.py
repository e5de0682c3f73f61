"""What many tests need: fresh processes, their peak memory, and comparison bit for bit."""

import os
import platform
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
HAS_KERNEL = platform.machine() in ("x86_64", "aarch64", "arm64")  # wherever there is a compiler
SLACK_GB = 0.064  # what a process may grow by on top of its budget

_MEASURE = """
def _status_gb(name):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(name)) * 1024 / 1e9

with open("/proc/self/clear_refs", "w") as _file:
    _file.write("5")  # forget the peak so far
_before_gb = _status_gb("VmRSS")
"""


def run_python(code_or_path, *args, env=None, cwd=None, timeout=240):
    """Run source text, or the script at a `Path`, in a new process with warnings as errors.

    Returns what it printed. Fails unless it exits with 0 and no thread or finalizer printed a traceback.
    """
    program = [code_or_path] if isinstance(code_or_path, Path) else ["-c", textwrap.dedent(code_or_path)]
    done = subprocess.run(
        [sys.executable, "-W", "error", *program, *map(str, args)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout


def peak_growth_gb(setup, work, *args):
    """How far resident memory rises while a new process runs `work`, above where `setup` left it.

    Both are source text. `setup` finds `sys`, `np` and `spillcache` imported, and `args` in `sys.argv[1:]`.
    """
    steps = ["import sys, numpy as np, spillcache", setup, _MEASURE, work]
    steps.append("print(_status_gb('VmHWM') - _before_gb)")
    return float(run_python("\n".join(map(textwrap.dedent, steps)), *args).splitlines()[-1])


def as_numpy(value):
    """A tensor, lazy array or anything array-like as an ndarray with the same bits."""
    torch = sys.modules.get("torch")
    if type(value).__name__ == "LazyArray":
        value = value[...]
    if torch is None or not isinstance(value, torch.Tensor):
        return np.asarray(value)
    value = value.detach().cpu().resolve_conj().resolve_neg()
    name = str(value.dtype).removeprefix("torch.")
    if not name.startswith(("bfloat", "float8")):
        return value.numpy()
    import ml_dtypes

    bits = value.view(torch.uint16 if value.element_size() == 2 else torch.uint8)
    return bits.numpy().view(getattr(ml_dtypes, name))


def assert_same_bits(actual, expected):
    """Same dtype, shape and bytes, so that NaN equals NaN and -0.0 differs from 0.0.

    What NumPy reads may be the float32 that holds an expected bfloat16 or float8.
    """
    read = actual[...] if type(actual).__name__ == "LazyArray" else actual
    actual, expected = as_numpy(read), as_numpy(expected)
    narrow = expected.dtype.name.startswith(("bfloat", "float8"))
    if narrow and actual.dtype == np.float32 and isinstance(read, np.ndarray | np.generic):
        expected = expected.astype(np.float32)
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)  # says where, if the values differ
        raise AssertionError(f"equal values, but different bits:\n{actual!r}\n{expected!r}")


def assert_same_rows(actual, expected):
    """Two sequences hold the same rows, each an array, a string or `None`."""
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert_same_tree(got, wanted)


def assert_same_tree(actual, expected):
    """Same structure and bits. A list in `expected` stands for any sequence of those rows."""
    if expected is None:
        assert actual is None
    elif isinstance(expected, str | bytes):
        assert isinstance(actual, type(expected))
        assert actual == expected
    elif isinstance(expected, Mapping):
        assert isinstance(actual, Mapping)
        assert list(actual) == list(expected)
        for key in expected:
            assert_same_tree(actual[key], expected[key])
    elif isinstance(expected, tuple):
        assert isinstance(actual, tuple)
        assert_same_rows(actual, expected)
    elif isinstance(expected, list):
        assert_same_rows(actual, expected)
    else:
        assert_same_bits(actual, expected)


def files_in(folder):
    """Every file under `folder`, with its size."""
    return {file: file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()}
