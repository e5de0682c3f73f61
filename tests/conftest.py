"""Settings for the whole suite: seeded property tests, and what runs without a GPU or without torch."""

import importlib.util
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

HAS_TORCH = importlib.util.find_spec("torch") is not None

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path):
    """Without torch the rest of the suite still runs, which shows that the library does not need it."""
    if HAS_TORCH or not collection_path.is_relative_to(Path(__file__).parent):
        return None
    name = collection_path.name
    return True if "torch" in name or name in ("integrations", "examples") else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def path(tmp_path):
    """Where a test may create its cache."""
    return tmp_path / "preds.zarr"
