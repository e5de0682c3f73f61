"""Users' programs depend on what the reference documents, so the code has just those names and signatures."""

import inspect
from collections.abc import Mapping

import pytest

import spillcache
from spillcache import CacheView, LazyArray, RaggedArray, SpillCache
from tests.project import public

# The sections that list a class's members. All others list the package's own names.
CLASSES = {
    "SpillCache": [SpillCache],
    "CacheView": [CacheView],
    "Arrays": [LazyArray, RaggedArray],
    "LazyArray": [LazyArray],
    "RaggedArray": [RaggedArray],
}
SECTIONS = {title: text for title, text in public.sections().items() if title != "Adapters"}


@pytest.mark.parametrize("title", [title for title, text in SECTIONS.items() if any(public.documented(text))])
def test_names_and_signatures_are_as_documented(title):
    assert list(public.differences(SECTIONS[title], [*CLASSES.get(title, ()), spillcache])) == []


def test_the_check_notices_a_wrong_signature_and_a_missing_name():
    table = "| function | meaning |\n|---|---|\n| `stack(arrays, axis=1)`, `heap` | |\n"
    assert len(list(public.differences(table, [spillcache]))) == 2


@pytest.mark.parametrize("owner", [SpillCache, CacheView, LazyArray, RaggedArray])
def test_every_public_member_is_documented(owner):
    assert public.undocumented(set(dir(owner)) - set(dir(Mapping))) == []


def test_every_public_name_is_documented():
    visible = {
        key for key, value in vars(spillcache).items() if key[0] != "_" and not inspect.ismodule(value)
    }
    assert visible <= set(spillcache.__all__)
    assert public.undocumented(spillcache.__all__) == []
