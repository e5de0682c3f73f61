"""A commit record as a file. What is read is untrusted, also when its checksum passes."""

import math
import re
from collections.abc import Collection
from typing import Any

from spillcache._base import dtypes
from spillcache._base.index import INTEGERS, STRINGS
from spillcache._base.selections import Shape
from spillcache._store.format import codec, filenames, grid, topk, tree
from spillcache._store.format.parsing import MAX_COUNT, among, count, expect, identifier, seal, typed, unseal
from spillcache._store.format.record import (
    PART_COLUMNS,
    Activity,
    Author,
    ColumnRecord,
    Commit,
    FieldRecord,
    FieldType,
    Forgotten,
    Mark,
    Role,
    Scope,
)
from spillcache._store.format.tree import Keys

MAX_WORLD_SIZE = 1 << 20
MAX_ROW_NDIM = 31
MAX_RUNS = 64
_MAX_INDEX = (1 << 63) - 1
_FIELD_ROLES = (Role.DENSE, Role.VALUES, Role.OFFSETS, Role.SHAPES, Role.ENDS)


def pack(commit: Commit) -> bytes:
    """Every key is spelled out here, so that no rename in the code can change what is stored."""
    columns = {role.value: _column_json(column) for role, column in commit.columns.items()}
    if commit.unsorted and commit.indexed:  # under its own key, so that no older reader sorts by it
        columns["unsorted_index"] = columns.pop("index")
    body = {
        "format": commit.version,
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
        "batches": None,
        "index": None,
        "runs": commit.runs and [[run.start, run.step, len(run)] for run in commit.runs],
        "activity": commit.activity,
    }
    optional = {
        "sealed": commit.sealed,
        "paused": commit.paused,
        "sequel": commit.sequel,
        "round": commit.round,
        "grown": commit.grown,
        "named": commit.named,
        "table_size": commit.table_size,
        "nested_in": commit.nested_in,
        "basis": list(map(mark_json, commit.basis)),
        "forgotten_samples": [[rows.start, rows.stop] for rows in commit.forgotten.samples],
        "forgotten_batches": [[rows.start, rows.stop] for rows in commit.forgotten.batches],
    }
    return seal(body | columns | {key: value for key, value in optional.items() if value})


def mark_json(mark: Mark) -> dict[str, Any]:
    counts = {"num_batches": mark.num_batches, "num_samples": mark.num_samples}
    return {"id": mark.id, **counts, "epoch": mark.generation, "token": f"{mark.token:016x}"}


def type_json(kind: FieldType) -> dict[str, Any]:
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
    }


def _field_json(field: FieldRecord) -> dict[str, Any]:
    return type_json(field.type) | {"columns": {role: _column_json(c) for role, c in field.columns.items()}}


def _column_json(column: ColumnRecord) -> dict[str, Any]:
    how = column.codec
    tokens = {str(author.generation): f"{author.token:016x}" for author in column.authors if author.token}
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
        "epochs": [[author.generation, author.first] for author in column.authors],
    } | ({"tokens": tokens} if tokens else {})


def parse(data: bytes) -> Commit:
    return unseal(data, _commit)


def mark(data: dict[str, Any]) -> Mark:
    samples = data.get("num_samples")
    return Mark(
        identifier(data["id"]),
        count(data["num_batches"], "num_batches"),
        None if samples is None else count(samples, "num_samples"),
        count(data["epoch"], "epoch"),
        int(data["token"], 16),
    )


def _commit(data: dict[str, Any]) -> Commit:
    fields = typed(data, "fields", list)
    expect(len(fields) <= tree.MAX_FIELDS, "there are too many fields")
    paths = {tuple(typed(field, "keys", list)) for field in fields}
    world_size = count(data["world_size"], "world_size", 1, MAX_WORLD_SIZE)
    expected, named, runs = data["expected_samples"], data.get("named"), data.get("runs")
    num_samples, num_batches = (count(data[key], key) for key in ("num_samples", "num_batches"))
    own = {role: data.get(role) for role in PART_COLUMNS}
    own[Role.INDEX] = data["unsorted_index" if "unsorted_index" in data else "index"]
    added = filenames.addition(data["id"]) if typed(data, "added", bool, False) else ""  # as format 1 says it
    commit = Commit(
        version=data["format"],
        id=identifier(data["id"]),
        rank=None if data["rank"] is None else count(data["rank"], "rank", 0, world_size - 1),
        sequel=count(data.get("sequel", 0), "sequel", 0, 10**9),
        world_size=world_size,
        at_root=typed(data, "at_root", bool),
        attrs=typed(data, "attrs", dict),
        fingerprint=data["fingerprint"],
        expected_samples=None if expected is None else count(expected, "expected_samples"),
        provenance=None if data["provenance"] is None else typed(data, "provenance", dict),
        generation=count(data["epoch"], "epoch", 0, (1 << 32) - 2),
        round=count(data.get("round", 0), "round"),
        grown=count(data.get("grown", 0), "grown"),
        closed=typed(data, "closed", bool),
        sealed=typed(data, "sealed", bool, False),
        paused=typed(data, "paused", bool, False),
        nested_in=typed(data, "nested_in", str, added),
        basis=tuple(map(mark, typed(data, "basis", list, []))),
        unsorted="unsorted_index" in data,
        reordered=typed(data, "reordered", bool),
        named=None if named is None else among(named, (STRINGS, INTEGERS)),
        table_size=count(data.get("table_size", 0), "table_size"),
        runs=None if runs is None else tuple(_run(*run) for run in runs),
        forgotten=Forgotten(
            _spans(typed(data, "forgotten_samples", list, []), num_samples),
            _spans(typed(data, "forgotten_batches", list, []), num_batches),
        ),
        activity=_activity(*typed(data, "activity", list, [0, 0, 0, None])),
        num_samples=num_samples,
        num_batches=num_batches,
        tree=tree.from_json(data["tree"]),
        fields=tuple(_field(field, paths) for field in fields),
        columns={role: _column(column) for role, column in own.items() if column is not None},
    )
    _check_whole(commit)
    return commit


def _run(start: int, step: int, length: int) -> range:
    count(abs(step), "a run's step", 1, _MAX_INDEX)
    run = range(start, start + step * count(length, "a run's length", 1), step)
    count(max(abs(run[0]), abs(run[-1])), "an index", 0, _MAX_INDEX)
    return run


def _spans(pairs: list[list[int]], rows: int) -> tuple[range, ...]:
    edges = [count(edge, "a forgotten row", 0, rows) for start, stop in pairs for edge in (start, stop)]
    expect(edges == sorted(set(edges)), "forgotten rows are out of order")
    return tuple(map(range, edges[::2], edges[1::2]))


def _activity(started: float, updated: float, seconds: float, versions: dict[str, str] | None) -> Activity:
    expect(all(0 <= time < 1e11 for time in (started, updated, seconds)), "a time is impossible")
    return Activity(started, updated, seconds, versions and {str(k): str(v) for k, v in versions.items()})


def _field(data: dict[str, Any], paths: Collection[Keys]) -> FieldRecord:
    columns = typed(data, "columns", dict)
    found = {Role(among(role, _FIELD_ROLES)): _column(columns[role]) for role in columns}
    return FieldRecord(field_type(data, paths), found)


def field_type(data: dict[str, Any], paths: Collection[Keys]) -> FieldType:
    """`paths` are the keys of the field's siblings."""
    keys = tuple(typed(data, "keys", list))
    expect(keys and all(type(key) in (str, int) for key in keys), "keys are not strings and integers")
    expect(len(tree.field_path(keys)) <= tree.MAX_PATH_CHARS, "a path is too long")
    read_dtype = (
        data["read_dtype"] if "read_dtype" in data else _implied_read_dtype(keys, data["dtype"], paths)
    )
    kind = FieldType(
        keys=keys,
        scope=Scope(among(data["scope"], list(Scope))),
        dtype=None if data["dtype"] is None else among(data["dtype"], dtypes.NUMBERS + dtypes.TEXT),
        row_ndim=None if data["row_ndim"] is None else count(data["row_ndim"], "row_ndim", 0, MAX_ROW_NDIM),
        row_shape=None if data["row_shape"] is None else _shape(data["row_shape"], 0),
        optional=typed(data, "optional", bool),
        stacked=typed(data, "stacked", bool),
        read_dtype=None if read_dtype is None else among(read_dtype, _read_dtypes(data["dtype"])),
        packed_topk=count(data.get("packed_topk", 0), "packed_topk"),
    )
    if kind.packed_topk:
        width = kind.row_shape[-1:] if kind.row_shape is not None else (kind.packed_topk + 1,)
        fits = kind.dtype in topk.UNITS and kind.row_ndim and width == (kind.packed_topk + 1,)
        expect(fits and kind.read_as == "float32", "packed_topk does not suit its field")
    return kind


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
        id=count(data["id"], "a column's id", 0, (1 << 32) - 1),
        dtype=among(data["dtype"], dtypes.NUMBERS),
        row_shape=_shape(data["row_shape"], 0),
        chunk_shape=_shape(data["chunk_shape"], 1),
        shard_rows=count(data["shard_rows"], "shard_rows", 1),
        compression=among(data["compression"], codec.COMPRESSIONS),
        codec=None if data["codec"] is None else _codec(*typed(data, "codec", list)),
        rows=count(data["rows"], "rows"),
        disk_nbytes=count(data["disk_nbytes"], "disk_nbytes", 0, 1 << 62),
        authors=_authors(data),
    )
    extents = [max(n, 1) for n in column.row_shape]
    expect(len(column.chunk_shape) == len(extents) + 1, "a chunk has the wrong number of axes")
    expect(all(c <= n for c, n in zip(column.chunk_shape[1:], extents, strict=True)), "a chunk is too wide")
    expect(max(column.rows, 1) * math.prod(extents) <= MAX_COUNT, "a column is too large")
    expect((column.codec is None) == (column.compression == "none"), "a codec contradicts its compression")
    cut = column.grid()
    expect(cut.chunk_nbytes <= grid.MAX_CHUNK_NBYTES, "a chunk is too large")
    expect(column.shard_rows % cut.chunk_rows == 0, "a shard does not hold whole chunks")
    expect(cut.shard_chunks <= grid.MAX_SHARD_CHUNKS, "a shard has too many chunks")
    return column


def _authors(data: dict[str, Any]) -> tuple[Author, ...]:
    tokens = typed(data, "tokens", dict) if "tokens" in data else {}
    expect(all(re.fullmatch("[0-9a-f]{16}", token) for token in tokens.values()), "a token is malformed")
    return tuple(
        Author(count(epoch, "an epoch"), count(first, "a row"), int(tokens.get(str(epoch), "0"), 16))
        for epoch, first in typed(data, "epochs", list)
    )


def _codec(cname: Any, clevel: Any, shuffle: Any, blocksize: Any) -> codec.Codec:
    return codec.Codec(
        among(cname, codec.COMPRESSORS),
        count(clevel, "clevel", 0, 9),
        among(shuffle, codec.SHUFFLES),
        count(blocksize, "blocksize", 0, grid.MAX_CHUNK_NBYTES),
    )


def _check_whole(commit: Commit) -> None:
    """Check that the counts, the tree and the columns tell one story."""
    listed = sorted(tuple(map(str, field.type.keys)) for field in commit.fields)
    in_tree = sorted(tuple(map(str, keys)) for keys, _ in tree.leaves(commit.tree))
    expect(listed == in_tree, "the tree and the fields differ")
    expect(len({"/".join(keys) for keys in listed}) == len(listed), "two fields have one path")
    expect(commit.slot == "0" or not commit.at_root, "only rank 0 can lie at the root")
    own = commit.columns
    expect(Role.BATCHES in own or not (commit.num_batches or commit.num_samples), "it lacks its batches")
    expect(
        all((own[r].dtype, own[r].row_shape) == PART_COLUMNS[r] for r in own), "a column has the wrong type"
    )
    _check_integers(own.get(Role.BATCHES), commit.num_batches)
    _check_integers(own.get(Role.INDEX), commit.num_samples)
    _check_integers(own.get(Role.NAME_ENDS), commit.num_names)
    strings = commit.named == STRINGS and Role.DIGESTS in own
    expect(strings == (Role.NAMES in own) == (Role.NAME_ENDS in own), "its names lack a column")
    expect(commit.named or Role.DIGESTS not in own, "it has names of no kind")
    if commit.runs is not None:
        counted = sum(map(len, commit.runs)) == commit.num_samples * commit.indexed
        expect(counted and len(commit.runs) <= MAX_RUNS, "its runs are not its index")
    for field in commit.fields:
        _check_field(field, commit)
    ids = [place.column.id for place in commit.places()]
    expect(len(set(ids)) == len(ids), "two columns have one id")


def _check_field(field: FieldRecord, commit: Commit) -> None:
    kind, columns = field.type, field.columns
    problem = f"the columns of {tree.field_path(kind.keys)!r} do not match its type"
    dense, values, shapes = map(columns.get, (Role.DENSE, Role.VALUES, Role.SHAPES))
    text = kind.dtype in dtypes.TEXT
    roles = {Role.ENDS} if kind.scope == Scope.OWN else set()
    if kind.row_shape is not None or dense:
        roles.add(Role.DENSE)
    if kind.row_shape is None and kind.row_ndim is not None:
        roles |= {Role.OFFSETS, Role.SHAPES} | ({Role.VALUES} if kind.dtype else set())
    expect(roles == set(columns) and (kind.row_ndim is not None or not columns), problem)
    expect(not text or (kind.row_ndim == 1 and not dense), problem)
    if dense:
        expect(dense.dtype == kind.dtype and len(dense.row_shape) == kind.row_ndim, problem)
        expect(kind.row_shape in (None, dense.row_shape) and not (kind.optional and not shapes), problem)
    if values:
        expect((values.dtype, values.row_shape) == ("uint8" if text else kind.dtype, ()), problem)
    if shapes:
        expect((shapes.dtype, shapes.row_shape) == ("int64", (kind.shape_width,)), problem)
        _check_integers(columns[Role.OFFSETS], shapes.rows + 1)
    _check_integers(columns.get(Role.ENDS), commit.num_batches)
    if kind.scope != Scope.OWN and columns:
        rows = sum(column.rows for column in (dense, shapes) if column)
        expect(rows == (commit.num_samples if kind.scope == Scope.SAMPLE else commit.num_batches), problem)


def _check_integers(column: ColumnRecord | None, rows: int) -> None:
    if column:
        found = (column.dtype, column.row_shape, column.rows)
        expect(found == ("int64", (), rows), f"column {column.id} is not {rows} integers")


def _shape(value: Any, least: int) -> Shape:
    expect(type(value) is list and len(value) <= MAX_ROW_NDIM + least, "a shape is not a short list")
    return tuple(count(length, "an axis", least) for length in value)
