"""The `zarr.json` documents that describe a commit to stock Zarr readers.

spillcache itself reads only the commit record. The documents are written out here, not built by zarr,
which takes longer to import than most caches take to open, and cannot be called at interpreter exit.
"""

from typing import Any

from spillcache._base import dtypes
from spillcache._store.format import filenames, tree
from spillcache._store.format.record import ColumnRecord, Commit, Role, Scope

Document = dict[str, Any]

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
# A Zarr reader must refuse an array with a key that it does not understand. It shows the key in its error.
GUARD = "read_with_spillcache_open_or_as_zarr"


def documents(commit: Commit, whole: bool = False) -> dict[str, Document]:
    """The document of every group and array that the part needs, by its directory, parents first.

    `whole`: the cache reads as the part's rows lie. Otherwise arrays at the root are guarded.
    """
    state = array("uint8", (0,), (1,), [BYTES]) | {"dimension_names": ["nothing"]}
    found = {"": group(), filenames.HIDDEN: group(), filenames.STATE: state}
    found[commit.prefix[:-1]] = group(commit.attrs)
    kinds = {tree.field_path(field.type.keys): field.type for field in commit.fields}
    # xarray needs a dimension's name to have one length in the whole tree.
    above = commit.nested_in and f"{commit.nested_in}/"
    for path, role, directory, _, column in commit.places():
        name = (above + directory).replace("/", ".")
        rows = f"{name}_rows"
        if path is not None and kinds[path].row_shape is None and role != Role.ENDS:
            encoding = kinds[path].dtype if kinds[path].dtype in dtypes.TEXT else "ragged"
            found[directory.rpartition("/")[0]] = group({"spillcache_encoding": encoding})
        elif path is not None and role == Role.DENSE and kinds[path].scope != Scope.OWN:
            rows = (above + commit.prefix).replace("/", ".") + kinds[path].scope
        axes = [f"{name}_axis{axis + 1}" for axis in range(len(column.row_shape))]
        found[directory] = _sharded(column, commit.version) | {"dimension_names": [rows, *axes]}
        misleading = commit.at_root and not (whole or commit.nested_in)
        if path is not None and role != Role.ENDS and (misleading or kinds[path].packed_topk):
            found[directory][GUARD] = {"must_understand": True}
    for directory in list(found):
        while directory:
            directory = directory.rpartition("/")[0]
            found.setdefault(directory, group())
    return dict(sorted(found.items()))


def shared(commit: Commit) -> tuple[str, ...]:
    """The directories whose documents belong to the whole cache: any rank may write one that is missing."""
    return (filenames.HIDDEN, filenames.STATE) if commit.at_root else ("", filenames.HIDDEN, filenames.STATE)


def file_name(directory: str) -> str:
    return f"{directory}/{filenames.METADATA}" if directory else filenames.METADATA


def group(attributes: Document | None = None) -> Document:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}


def _sharded(column: ColumnRecord, version: int) -> Document:
    grid = column.grid()
    blosc = []
    if column.codec:
        blosc = [
            {"name": "blosc", "configuration": column.codec._asdict() | {"typesize": grid.dtype.itemsize}}
        ]
    sharding = {
        "chunk_shape": list(column.chunk_shape),
        "codecs": [BYTES, *blosc, _CRC],
        "index_codecs": [BYTES, _CRC],
        "index_location": "start",
    }
    codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    shape = (column.rows, *column.row_shape)
    if version == 1 and column.dtype in dtypes.AS_BITS:
        bits = array(grid.dtype.name, shape, grid.shard_shape, codecs)
        return bits | {"attributes": {"spillcache_dtype": column.dtype}}
    return array(column.dtype, shape, grid.shard_shape, codecs) | {"attributes": {}}


def array(dtype: str, shape: tuple[int, ...], file_shape: tuple[int, ...], codecs: list[Any]) -> Document:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(file_shape)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": _fill_value(dtype),
        "codecs": codecs,
    }


def _fill_value(dtype: str) -> object:
    if dtype in dtypes.AS_BITS:
        return "0x" + "00" * dtypes.stored(dtype).itemsize  # as bits, since one of them has no zero
    return {"b": False, "f": 0.0, "c": [0.0, 0.0]}.get(dtypes.stored(dtype).kind, 0)
