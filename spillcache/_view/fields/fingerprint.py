"""Short digests that tell caches and views apart, the same in any process and wherever the files lie."""

import hashlib
from collections.abc import Iterator

import numpy as np

from spillcache._base.selections import compact, cuts
from spillcache._lazy.graph.source import walk
from spillcache._store.read.snapshot import Subset
from spillcache._view.fields.stored import FieldSource
from spillcache._view.fields.table import Table


def of_cache(subset: Subset) -> str:
    return _digest([(commit.id, commit.num_samples) for commit in subset.snapshot.commits])


def of_samples(table: Table) -> str:
    """Which samples a table has, and how its fields are made. Users' functions and floats are left out."""
    sources = {path: table.source(path) for path in table.per_sample}
    found: dict[int, str] = {}
    for source in walk(sources.values()):
        if isinstance(source, FieldSource):
            made_of: list[object] = [of_cache(source.subset), source.field.path, source.subset.taken]
        else:
            made_of = [[found[id(each)] for each in source.inputs], source.__reduce__()[1]]
        found[id(source)] = _digest([source.shape, made_of])
    return _digest([table.subset.taken, [(path, found[id(source)]) for path, source in sources.items()]])


def _digest(value: object) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(value):
        digest.update(piece)
    return digest.hexdigest()[:16]


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.int64:
        value = compact(value)
        if isinstance(value, np.ndarray):
            yield from (page.tobytes() for page in cuts(value))
    if isinstance(value, range):
        value = (len(value), *value[:2])
    if isinstance(value, tuple | list):
        yield b"("
        for item in value:
            yield from _pieces(item)
        yield b")"
    elif isinstance(value, str | int | np.integer):
        yield f"{value},".encode(errors="backslashreplace")
