"""The README and the manual show the benchmark results that are saved, and no others."""

import pytest

from benchmarks import publish, results
from benchmarks.__main__ import PARTS
from tests.project import pages


@pytest.mark.parametrize("page", pages.PAGES, ids=pages.name)
def test_the_figures_are_the_saved_ones(page):
    """If not, run `python -m benchmarks --publish`."""
    assert page.read_text(encoding="utf-8") == publish.updated(page, results.load(results.PUBLISHED))


def test_every_saved_part_is_shown_and_every_part_that_is_shown_can_be_run():
    assert set() < set(results.load(results.PUBLISHED)) <= publish.parts() <= set(PARTS)
