"""On x86-64 and 64-bit ARM these tests fail if the kernel was not built. No other CPU has one."""

import pytest

from tests.support import HAS_KERNEL

collect_ignore_glob = [] if HAS_KERNEL else ["test_*.py"]


def pytest_generate_tests(metafunc):
    if "_each_instruction_set" in metafunc.fixturenames:
        from spillcache._base.kernel import _native

        names = ["usual", "avx512"] if _native.use_avx512(True) else ["usual"]
        metafunc.parametrize("_each_instruction_set", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
def _each_instruction_set(request):
    from spillcache._base.kernel import _native

    _native.use_avx512(request.param == "avx512")
    yield
    _native.use_avx512(True)


@pytest.fixture
def _kernel_in_use(monkeypatch):
    """Whatever SPILLCACHE_NO_KERNEL says."""
    from spillcache._base import kernel
    from spillcache._base.kernel import _native

    monkeypatch.setattr(kernel, "IN_USE", True)
    for name in set(kernel.__all__) & set(vars(_native)):
        monkeypatch.setattr(kernel, name, getattr(_native, name), raising=False)
