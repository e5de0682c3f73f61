"""Each adapter needs its own framework alone, and names the extra that installs it."""

import importlib
import sys

import pytest

from tests.support import run_python


def import_afresh(monkeypatch, adapter, without):
    for name in list(sys.modules):
        if name.startswith("spillcache.integrations") or name.partition(".")[0] in without:
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("spillcache.integrations", raising=False)
    for package in without:
        monkeypatch.setitem(sys.modules, package, None)
    try:
        return importlib.import_module(f"spillcache.integrations.{adapter}")
    finally:
        for name in [name for name in sys.modules if name.startswith("spillcache.integrations")]:
            del sys.modules[name]


@pytest.mark.parametrize(
    ("adapter", "without"),
    [
        ("catalyst", ["catalyst"]),
        ("lightning", ["lightning", "pytorch_lightning"]),
        ("transformers", ["transformers"]),
        ("transformers", ["accelerate"]),
    ],
)
def test_a_missing_framework_names_the_extra(monkeypatch, adapter, without):
    with pytest.raises(ImportError, match=rf"spillcache\[{adapter}\]"):
        import_afresh(monkeypatch, adapter, without)


@pytest.mark.parametrize(
    ("missing", "present"), [("lightning", "pytorch_lightning"), ("pytorch_lightning", "lightning.pytorch")]
)
def test_either_name_of_lightning_is_enough(monkeypatch, missing, present):
    base = importlib.import_module(present).callbacks.BasePredictionWriter
    assert issubclass(import_afresh(monkeypatch, "lightning", [missing]).SpillWriter, base)


def test_nothing_else_imports_a_framework():
    code = """
        import sys, spillcache.compat, spillcache.integrations
        print(sorted({"catalyst", "lightning", "pytorch_lightning", "transformers"} & set(sys.modules)))
    """
    assert run_python(code).strip() == "[]"
