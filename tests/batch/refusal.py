"""The check that every bad batch must pass."""

import pytest

from spillcache import SchemaError, SpillCache
from tests.support import assert_same_tree


def assert_refused(bad, *words, good, first=False, **options):
    """`bad` is a `SchemaError` that holds `words`, and the cache goes on as if it had never come.

    It comes after three `good` batches, or before any if `first`.
    """
    before = 0 if first else 3
    with SpillCache(**options) as cache, SpillCache(**options) as untroubled:
        for _ in range(before):
            cache.append(good)
        with pytest.raises(SchemaError) as error:
            cache.append(bad)
        assert cache.num_batches == before
        cache.append(good)
        for _ in range(before + 1):
            untroubled.append(good)
    for word in (f"batch {before}", *words):
        assert word.lower() in str(error.value).lower()
    assert len(str(error.value)) < 2000
    assert cache.num_samples == untroubled.num_samples
    assert [type(field) for field in cache.view().fields.values()] == [
        type(field) for field in untroubled.view().fields.values()
    ]
    assert_same_tree(cache.view().batches, list(untroubled.view().batches))
