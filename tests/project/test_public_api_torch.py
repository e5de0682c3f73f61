"""The adapters' names and signatures do not change by accident either."""

import pytest

from tests.project import public


@pytest.mark.filterwarnings("ignore:distutils Version classes")  # Catalyst's own
@pytest.mark.parametrize("module", public.INTEGRATIONS)
def test_names_and_signatures_are_as_pinned(module):
    assert public.describe(module) == public.pinned_file(module).read_text(), public.__doc__
