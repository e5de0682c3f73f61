"""A commit record as a file. What is read is untrusted, also when its checksum passes."""

import json
import math
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import google_crc32c

from spillcache._base import dtypes
from spillcache._base.selections import Shape
from spillcache._store.format import FormatError, codec, grid, names, topk, tree
from spillcache._store.format.names import Keys
from spillcache._store.format.record import ColumnRecord, Commit, FieldRecord, FieldType, Origin, Role, Scope

R = TypeVar("R")

VERSION = 1
MAX_NBYTES = 1 << 26
MAX_WORLD_SIZE = 1 << 20
MAX_COUNT = 1 << 56  # of rows, and of a column's elements
MAX_ROW_NDIM = 31
_FIELD_ROLES = (Role.DENSE, Role.VALUES, Role.OFFSETS, Role.SHAPES, Role.ENDS)
_ENVELOPE = re.compile(rb'\{"crc32c":"([0-9a-f]{8})","commit":(.*)\}\n', re.DOTALL)


def pack(commit: Commit) -> bytes:
    """Every key is spelled out here, so that no rename in the code can change what is stored."""
    body = {
        "id": commit.id,
        "rank": commit.rank,
        "world_size": commit.world_size,
        "at_root": commit.at_root,
        "attrs": commit.attrs,
        "fingerprint": commit.fingerprint,
        "expected_samples": commit.expected_samples,
        "provenance": commit.provenance,
        "epoch": commit.generation,
        "closed": commit.closed,
        "reordered": commit.reordered,
        "num_samples": commit.num_samples,
        "num_batches": commit.num_batches,
        "tree": tree.to_json(commit.tree),
        "fields": list(map(_field_json, commit.fields)),
        "batches": commit.batches and _column_json(commit.batches),
        "index": None,
    }
    # Under a key of its own, so that a reader that does not know of it cannot sort by it.
    body["unsorted_index" if commit.unsorted else "index"] = commit.index and _column_json(commit.index)
    flags = {"paused": commit.paused, "added": commit.added}
    return seal(body | {key: True for key in flags if flags[key]})


def seal(body: dict[str, Any]) -> bytes:
    """The file of any record: its format, its body, and their checksum."""
    text = json.dumps({"format": VERSION} | body, separators=(",", ":")).encode()
    return b'{"crc32c":"%08x","commit":%s}\n' % (google_crc32c.value(text), text)


def _field_json(field: FieldRecord) -> dict[str, Any]:
    kind = field.type
    return {
        "keys": kind.keys,
        "scope": kind.scope,
        "dtype": kind.dtype,
        "row_ndim": kind.row_ndim,
        "row_shape": kind.row_shape,
        "optional": kind.optional,
        "stacked": kind.stacked,
        "read_dtype": kind.read_dtype,
        "packed_topk": kind.packed_topk,
        "columns": {role: _column_json(column) for role, column in field.columns.items()},
    }


def _column_json(column: ColumnRecord) -> dict[str, Any]:
    how = column.codec
    tokens = {str(origin.generation): f"{origin.token:016x}" for origin in column.origins if origin.token}
    return {
        "id": column.id,
        "dtype": column.dtype,
        "row_shape": column.row_shape,
        "chunk_shape": column.chunk_shape,
        "shard_rows": column.shard_rows,
        "compression": column.compression,
        "codec": how and [how.cname, how.clevel, how.shuffle, how.blocksize],
        "rows": column.rows,
        "disk_nbytes": column.disk_nbytes,
        "epochs": [[origin.generation, origin.first] for origin in column.origins],
    } | ({"tokens": tokens} if tokens else {})


def parse(data: bytes) -> Commit:
    return unseal(data, _commit)


def unseal(data: bytes, build: Callable[[dict[str, Any]], R]) -> R:
    """What `build` makes of a record's body. It may stumble over a malformed one in any ordinary way."""
    envelope = _ENVELOPE.fullmatch(data)
    if not envelope or int(envelope[1], 16) != google_crc32c.value(envelope[2]):
        raise FormatError("it fails its checksum")
    try:
        body = json.loads(envelope[2])
        if type(body["format"]) is not int or body["format"] != VERSION:
            raise FormatError(
                f"it is in format {body['format']!r:.20}, and this release reads format {VERSION}; "
                "upgrade spillcache"
            )
        return build(body)
    except KeyError as error:
        raise FormatError(f"it lacks {error}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"it is malformed: {error!s:.200}") from None


def _commit(data: dict[str, Any]) -> Commit:
    _expect(re.fullmatch("[0-9a-f]{32}", data["id"]), "id is not 32 hexadecimal digits")
    fields = _typed(data, "fields", list)
    _expect(len(fields) <= names.MAX_FIELDS, "there are too many fields")
    paths = {tuple(_typed(field, "keys", list)) for field in fields}
    world_size = _count(data["world_size"], "world_size", 1, MAX_WORLD_SIZE)
    expected = data["expected_samples"]
    index = data["unsorted_index" if "unsorted_index" in data else "index"]
    commit = Commit(
        id=data["id"],
        rank=_count(data["rank"], "rank", 0, world_size - 1),
        world_size=world_size,
        at_root=_typed(data, "at_root", bool),
        attrs=_typed(data, "attrs", dict),
        fingerprint=data["fingerprint"],
        expected_samples=None if expected is None else _count(expected, "expected_samples"),
        provenance=None if data["provenance"] is None else _typed(data, "provenance", dict),
        generation=_count(data["epoch"], "epoch", 0, (1 << 32) - 2),
        closed=_typed(data, "closed", bool),
        paused="paused" in data and _typed(data, "paused", bool),
        added="added" in data and _typed(data, "added", bool),
        unsorted="unsorted_index" in data,
        reordered=_typed(data, "reordered", bool),
        num_samples=_count(data["num_samples"], "num_samples"),
        num_batches=_count(data["num_batches"], "num_batches"),
        tree=tree.from_json(data["tree"]),
        fields=tuple(_field(field, paths) for field in fields),
        batches=None if data["batches"] is None else _column(data["batches"]),
        index=None if index is None else _column(index),
    )
    _check_whole(commit)
    return commit


def _field(data: dict[str, Any], paths: Collection[Keys]) -> FieldRecord:
    keys = tuple(_typed(data, "keys", list))
    _expect(keys and all(type(key) in (str, int) for key in keys), "keys are not strings and integers")
    _expect(len(names.field_path(keys)) <= names.MAX_PATH_CHARS, "a path is too long")
    read_dtype = (
        data["read_dtype"] if "read_dtype" in data else _implied_read_dtype(keys, data["dtype"], paths)
    )
    kind = FieldType(
        keys=keys,
        scope=Scope(_among(data["scope"], list(Scope))),
        dtype=None if data["dtype"] is None else _among(data["dtype"], dtypes.NUMBERS + dtypes.TEXT),
        row_ndim=None if data["row_ndim"] is None else _count(data["row_ndim"], "row_ndim", 0, MAX_ROW_NDIM),
        row_shape=None if data["row_shape"] is None else _shape(data["row_shape"], 0),
        optional=_typed(data, "optional", bool),
        stacked=_typed(data, "stacked", bool),
        read_dtype=None if read_dtype is None else _among(read_dtype, _read_dtypes(data["dtype"])),
        packed_topk=_count(data.get("packed_topk", 0), "packed_topk"),
    )
    if kind.packed_topk:
        width = kind.row_shape[-1:] if kind.row_shape is not None else (kind.packed_topk + 1,)
        fits = kind.dtype in topk.UNITS and kind.row_ndim and width == (kind.packed_topk + 1,)
        _expect(fits and kind.read_as == "float32", "packed_topk does not suit its field")
    columns = _typed(data, "columns", dict)
    return FieldRecord(kind, {Role(_among(role, _FIELD_ROLES)): _column(columns[role]) for role in columns})


def _read_dtypes(stored: str | None) -> Collection[str]:
    """Those that a field of this dtype may be read as."""
    return dtypes.INTEGERS if stored in dtypes.INTEGERS else ("float32",) if stored in topk.UNITS else ()


def _implied_read_dtype(keys: Keys, stored: str | None, paths: Collection[Keys]) -> str | None:
    """Format 1 records no read types, but the parts of a top-k field are known by their names."""
    if not all((*keys[:-1], part) in paths for part in topk.PARTS):
        return None
    if keys[-1] == "indices" and stored in dtypes.INTEGERS:
        return "int64"
    return "float32" if (keys[-1], stored) == ("values", "float16") else None


def _column(data: dict[str, Any]) -> ColumnRecord:
    column = ColumnRecord(
        id=_count(data["id"], "a column's id", 0, (1 << 32) - 1),
        dtype=_among(data["dtype"], dtypes.NUMBERS),
        row_shape=_shape(data["row_shape"], 0),
        chunk_shape=_shape(data["chunk_shape"], 1),
        shard_rows=_count(data["shard_rows"], "shard_rows", 1),
        compression=_among(data["compression"], codec.COMPRESSIONS),
        codec=None if data["codec"] is None else _codec(*_typed(data, "codec", list)),
        rows=_count(data["rows"], "rows"),
        disk_nbytes=_count(data["disk_nbytes"], "disk_nbytes", 0, 1 << 62),
        origins=_origins(data),
    )
    extents = [max(n, 1) for n in column.row_shape]
    _expect(len(column.chunk_shape) == len(extents) + 1, "a chunk has the wrong number of axes")
    _expect(all(c <= n for c, n in zip(column.chunk_shape[1:], extents, strict=True)), "a chunk is too wide")
    _expect(max(column.rows, 1) * math.prod(extents) <= MAX_COUNT, "a column is too large")
    _expect((column.codec is None) == (column.compression == "none"), "a codec contradicts its compression")
    cut = column.grid()
    _expect(cut.chunk_nbytes <= grid.MAX_CHUNK_NBYTES, "a chunk is too large")
    _expect(column.shard_rows % cut.chunk_rows == 0, "a shard does not hold whole chunks")
    _expect(cut.shard_chunks <= grid.MAX_SHARD_CHUNKS, "a shard has too many chunks")
    return column


def _origins(data: dict[str, Any]) -> tuple[Origin, ...]:
    tokens = _typed(data, "tokens", dict) if "tokens" in data else {}
    _expect(all(re.fullmatch("[0-9a-f]{16}", token) for token in tokens.values()), "a token is malformed")
    return tuple(
        Origin(_count(epoch, "an epoch"), _count(first, "a row"), int(tokens.get(str(epoch), "0"), 16))
        for epoch, first in _typed(data, "epochs", list)
    )


def _codec(cname: Any, clevel: Any, shuffle: Any, blocksize: Any) -> codec.Codec:
    return codec.Codec(
        _among(cname, codec.COMPRESSORS),
        _count(clevel, "clevel", 0, 9),
        _among(shuffle, codec.SHUFFLES),
        _count(blocksize, "blocksize", 0, grid.MAX_CHUNK_NBYTES),
    )


def _check_whole(commit: Commit) -> None:
    """Check that the counts, the tree and the columns tell one story."""
    listed = sorted(tuple(map(str, field.type.keys)) for field in commit.fields)
    in_tree = sorted(tuple(map(str, keys)) for keys, _ in tree.leaves(commit.tree))
    _expect(listed == in_tree, "the tree and the fields differ")
    _expect(len({"/".join(keys) for keys in listed}) == len(listed), "two fields have one path")
    _expect(commit.rank == 0 or not commit.at_root, "only rank 0 can lie at the root")
    _expect(commit.batches or not (commit.num_batches or commit.num_samples), "it lacks its batches")
    _check_integers(commit.batches, commit.num_batches)
    _check_integers(commit.index, commit.num_samples)
    for field in commit.fields:
        _check_field(field, commit)
    ids = [place.column.id for place in commit.places()]
    _expect(len(set(ids)) == len(ids), "two columns have one id")


def _check_field(field: FieldRecord, commit: Commit) -> None:
    kind, columns = field.type, field.columns
    problem = f"the columns of {names.field_path(kind.keys)!r} do not match its type"
    dense, values, shapes = map(columns.get, (Role.DENSE, Role.VALUES, Role.SHAPES))
    text = kind.dtype in dtypes.TEXT
    roles = {Role.ENDS} if kind.scope == Scope.OWN else set()
    if kind.row_shape is not None or dense:
        roles.add(Role.DENSE)
    if kind.row_shape is None and kind.row_ndim is not None:
        roles |= {Role.OFFSETS, Role.SHAPES} | ({Role.VALUES} if kind.dtype else set())
    _expect(roles == set(columns) and (kind.row_ndim is not None or not columns), problem)
    _expect(not text or (kind.row_ndim == 1 and not dense), problem)
    if dense:
        _expect(dense.dtype == kind.dtype and len(dense.row_shape) == kind.row_ndim, problem)
        _expect(kind.row_shape in (None, dense.row_shape) and not (kind.optional and not shapes), problem)
    if values:
        _expect((values.dtype, values.row_shape) == ("uint8" if text else kind.dtype, ()), problem)
    if shapes:
        _expect((shapes.dtype, shapes.row_shape) == ("int64", (kind.shape_width,)), problem)
        _check_integers(columns[Role.OFFSETS], shapes.rows + 1)
    _check_integers(columns.get(Role.ENDS), commit.num_batches)
    if kind.scope != Scope.OWN and columns:
        rows = sum(column.rows for column in (dense, shapes) if column)
        _expect(rows == (commit.num_samples if kind.scope == Scope.SAMPLE else commit.num_batches), problem)


def _check_integers(column: ColumnRecord | None, rows: int) -> None:
    if column:
        found = (column.dtype, column.row_shape, column.rows)
        _expect(found == ("int64", (), rows), f"column {column.id} is not {rows} integers")


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _typed(data: dict[str, Any], key: str, kind: type) -> Any:
    _expect(type(data[key]) is kind, f"{key} is not a {kind.__name__}")
    return data[key]


def _among(value: Any, allowed: Collection[str]) -> str:
    _expect(value in allowed, f"{value!r} is not one of {', '.join(allowed)}")
    return str(value)


def _count(value: Any, name: str, least: int = 0, most: int = MAX_COUNT) -> int:
    _expect(type(value) is int and least <= value <= most, f"{name} is not an integer from {least} to {most}")
    return int(value)


def _shape(value: Any, least: int) -> Shape:
    _expect(type(value) is list and len(value) <= MAX_ROW_NDIM + least, "a shape is not a short list")
    return tuple(_count(length, "an axis", least) for length in value)
