import itertools

import pytest

import spillcache
from spillcache import SpillCache


@pytest.fixture(params=["in RAM", "reopened"])
def store(request, tmp_path):
    """`store(*batches, **options)` gives a view of those batches, from a live writer or from disk."""
    names = itertools.count()

    def store(*batches, **options):
        in_ram = request.param == "in RAM"
        path = None if in_ram else tmp_path / f"{next(names)}.zarr"
        with SpillCache(path, **options) as cache:
            for batch in batches:
                cache.append(batch)
            view = cache.view()
        return view if in_ram else spillcache.open(path)

    return store
