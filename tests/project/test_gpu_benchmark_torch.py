"""Before it times anything, the GPU benchmark names what is missing, builds the kernel, and records that."""

import ctypes
import json

from benchmarks import gpu
from benchmarks.gpu import timing
from benchmarks.tables import Table
from spillcache._base import kernel


def test_missing_packages_are_named_with_a_way_to_bring_them(monkeypatch):
    monkeypatch.setattr(gpu, "NEEDED", ["numpy", "no_such_codec"])
    assert gpu.main([]).endswith("--find-links wheels no_such_codec")


def test_the_kernel_is_built_and_the_results_say_whether_it_ran(tmp_path, monkeypatch):
    def recorded(source):
        (tmp_path / "module.c").write_text(source)
        assert gpu.main(["--device", "cpu", "--json", str(tmp_path / "results.json")]) is None
        return json.loads((tmp_path / "results.json").read_text())["kernel"]

    monkeypatch.setattr(gpu, "KERNEL", tmp_path)
    monkeypatch.setattr(timing, "AIMS", {})
    monkeypatch.setattr(timing, "with_topk", lambda settings: Table("", "", {"a": {timing.TIME: [1.0]}}))
    monkeypatch.setattr(timing, "run_tests", lambda settings: {"passed": True})
    assert "no compiler here" in recorded("#error no compiler here")["build_error"]
    found = recorded("#include <Python.h>\nint answer(void) { return 7; }")
    assert found == {"in_use": kernel.IN_USE, "status": kernel.STATUS, "build_error": None}
    assert ctypes.CDLL(str(tmp_path / "_native.abi3.so")).answer() == 7
