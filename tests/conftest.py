"""Settings for the whole suite: seeded property tests, and what runs without a GPU or without torch.

`pytest -m gpu` also runs on a machine that has few of the test tools, so it collects only `cuda_torch/`.
"""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
GPU_TESTS = TESTS / "batch" / "cuda_torch"
HAS_TORCH = find_spec("torch") is not None

pytest_plugins = ["tests.reads"]
# Without these, a URL that a test gave no options for would send its client to a cloud's metadata address.
os.environ |= {
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": "made-up",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
}

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    if not find_spec("pytest_timeout"):
        parser.addini("timeout", "has no effect without pytest-timeout")


def pytest_ignore_collect(collection_path, config):
    if TESTS not in collection_path.parents:
        return None
    name = collection_path.name
    if config.option.markexpr in ("gpu", "fake_gpu"):
        on_the_way = collection_path.is_relative_to(GPU_TESTS) or GPU_TESTS.is_relative_to(collection_path)
        return not on_the_way or name == "test_any_order.py" or None
    # Without torch the rest of the suite still runs, which shows that the library does not need it.
    return True if not HAS_TORCH and ("torch" in name or name in ("integrations", "examples")) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        assert item.path.parent.name == "cuda_torch", "pytest -m gpu would not find this test"
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def path(tmp_path):
    """Where a test may create its cache."""
    return tmp_path / "preds.zarr"


@pytest.fixture(scope="module", autouse=True)
def _without_syncs(request):
    """The tests of values write thousands of small caches. They cut no power, so they wait for no disk."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.relative_to(TESTS).parts[0] in ("batch", "lazy", "view"):
            patch.setattr("os.fsync", lambda fd: None)
        yield
