"""Users' programs depend on these names and signatures, so none changes by accident."""

import importlib
import inspect

import pytest

from tests.project import public


@pytest.mark.parametrize("module", public.CORE)
def test_names_and_signatures_are_as_pinned(module):
    assert public.describe(module) == public.pinned_file(module).read_text(), public.__doc__


@pytest.mark.parametrize("name", public.CORE)
def test_nothing_else_looks_public(name):
    module = importlib.import_module(name)
    visible = {key for key, value in vars(module).items() if key[0] != "_" and not inspect.ismodule(value)}
    assert visible <= set(module.__all__)
