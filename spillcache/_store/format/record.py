"""The commit record, which alone says what a part holds, and where its columns lie."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from spillcache._base import dtypes
from spillcache._base.selections import Shape
from spillcache._store.format import names
from spillcache._store.format.codec import Codec
from spillcache._store.format.grid import Grid
from spillcache._store.format.names import Keys
from spillcache._store.format.tree import Tree


class Scope(enum.StrEnum):
    """What a field has one row for."""

    SAMPLE = "sample"
    BATCH = "batch"
    OWN = "own"  # neither: each batch brings any number of rows, such as the nodes of its graphs


class Role(enum.StrEnum):
    """What a column holds. A field that turned ragged has DENSE for its first rows, and the next three."""

    DENSE = "dense"
    VALUES = "values"
    OFFSETS = "offsets"
    SHAPES = "shapes"
    ENDS = "ends"
    BATCHES = "batches"  # this and INDEX belong to the part, and to no field
    INDEX = "index"


class Origin(NamedTuple):
    """The writer that a column's rows came from, starting at the row `first`.

    Two copies of a cache count their generations alike, so each reopening also draws a random token.
    """

    generation: int = 0
    first: int = 0
    token: int = 0  # none in generation 0, which the part's id names, and none from release 0.1


def origin_of(origins: Iterable[Origin], row: int) -> Origin:
    return max((origin for origin in origins if origin.first <= row), default=Origin())


@dataclass(frozen=True)
class ColumnRecord:
    id: int
    dtype: str
    row_shape: Shape
    chunk_shape: Shape
    shard_rows: int
    compression: str
    codec: Codec | None
    rows: int = 0
    disk_nbytes: int = 0
    origins: tuple[Origin, ...] = ()  # enough of them to tell who wrote the last row of each shard

    def grid(self) -> Grid:
        return Grid(dtypes.stored(self.dtype), self.row_shape, self.chunk_shape, self.shard_rows)


@dataclass(frozen=True)
class FieldType:
    """What the batches so far have settled about a field. Empty lists settle no dtype, and no axes."""

    keys: Keys
    scope: Scope
    dtype: str | None
    row_ndim: int | None
    row_shape: Shape | None  # None if it is ragged
    optional: bool = False
    stacked: bool = False  # each batch came as one array, though not all need have had one shape
    read_dtype: str | None = None  # if it is other than `dtypes.safe(dtype)`
    packed_topk: int = 0  # if set, each run of this many values is stored as one more: see `format.topk`

    @property
    def read_as(self) -> str:
        """The dtype that NumPy is given. With no dtype yet it is float64, as for an empty list."""
        return self.read_dtype or dtypes.safe(self.dtype or "float64")

    @property
    def shape_width(self) -> int:
        """The numbers that record a ragged row's shape. A scalar's is [1], to tell it from a missing [-1]."""
        return self.row_ndim or 1


@dataclass(frozen=True)
class FieldRecord:
    type: FieldType
    columns: dict[Role, ColumnRecord]


class Place(NamedTuple):
    """A column, and where it lies."""

    path: str | None  # of its field
    role: Role
    directory: str
    directories: tuple[str, ...]  # where its files may be found, in the order that they move
    column: ColumnRecord


@dataclass(frozen=True)
class Commit:
    id: str
    rank: int
    world_size: int
    at_root: bool
    attrs: dict[str, Any]
    fingerprint: Any
    expected_samples: int | None
    provenance: dict[str, Any] | None = None  # what `predict` knows of the model and the data
    generation: int = 0  # how often the part has been resumed
    closed: bool = False
    paused: bool = False  # its writer was told to stop early, and did so cleanly
    reordered: bool = False  # a merge moved samples, so batches have sizes but no samples of their own
    unsorted: bool = False  # it reads as stored, and its index may have any order, and repeats
    added: bool = False  # it holds fields that were added to another cache, and lies within that one
    num_samples: int = 0
    num_batches: int = 0
    tree: Tree = None
    fields: tuple[FieldRecord, ...] = ()
    batches: ColumnRecord | None = None
    index: ColumnRecord | None = None

    @property
    def prefix(self) -> str:
        return names.part_prefix(self.rank, self.at_root)

    def places(self) -> Iterator[Place]:
        for role, column in ((Role.BATCHES, self.batches), (Role.INDEX, self.index)):
            if column:
                directories = column_directories(self.prefix, role)
                yield Place(None, role, directories[0], directories, column)
        homes = names.field_directories(field.type.keys for field in self.fields)
        for number, (field, home) in enumerate(zip(self.fields, homes, strict=True)):
            for role, column in field.columns.items():
                directories = column_directories(self.prefix, role, home, number)
                directory = directories[-1 if field.type.row_shape is None else 0]
                yield Place(names.field_path(field.type.keys), role, directory, directories, column)


def column_directories(prefix: str, role: Role, home: str = "", number: int = 0) -> tuple[str, ...]:
    """Where a column lies, given its part's prefix and its field's directory and number.

    A dense column is the field's directory itself, and moves one level down if the field turns ragged.
    """
    if role in (Role.BATCHES, Role.INDEX):
        return (f"{prefix}{names.HIDDEN}/{role}",)
    if role == Role.ENDS:
        return (f"{prefix}{names.HIDDEN}/ends-{number}",)
    inside = f"{prefix}{home}/{role}"
    return (prefix + home, inside) if role == Role.DENSE else (inside,)
