"""The adapters have the names and signatures that the reference documents, too."""

import importlib

import pytest

from tests.project import public

MODULES = ["compat", "integrations.catalyst", "integrations.lightning", "integrations.transformers"]


@pytest.mark.filterwarnings("ignore:distutils Version classes")  # Catalyst's own
def test_names_and_signatures_are_as_documented():
    modules = [importlib.import_module(f"spillcache.{name}") for name in MODULES]
    meter = modules[0].Meter
    owners = [*modules, meter, type("Instance", (), {"meter": meter.__call__})]
    assert list(public.differences(public.sections()["Adapters"], owners)) == []
    assert public.undocumented(name for module in modules for name in module.__all__) == []
