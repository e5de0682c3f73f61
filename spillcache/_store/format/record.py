"""The commit record, which alone says what a part holds, and where its columns lie."""

import dataclasses
import enum
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from spillcache._base import dtypes
from spillcache._base.selections import Shape
from spillcache._store.format import filenames, tree
from spillcache._store.format.codec import Codec
from spillcache._store.format.grid import Grid
from spillcache._store.format.parsing import VERSION
from spillcache._store.format.tree import Keys, Tree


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
    BATCHES = "batches"  # this and the rest belong to the part, and to no field
    INDEX = "index"
    DIGESTS = "digests"  # of the names that the part brought itself
    NAMES = "names"  # their bytes, if they are strings
    NAME_ENDS = "name_ends"


# The dtype and row shape of each column that a part may have of its own.
PART_COLUMNS: dict[Role, tuple[str, Shape]] = {
    Role.BATCHES: ("int64", ()),
    Role.INDEX: ("int64", ()),
    Role.DIGESTS: ("int64", (2,)),
    Role.NAMES: ("uint8", ()),
    Role.NAME_ENDS: ("int64", ()),
}


class Author(NamedTuple):
    """The writer that a column's rows came from, starting at the row `first`.

    Two copies of a cache count their generations alike, so each reopening also draws a random token.
    """

    generation: int = 0
    first: int = 0
    token: int = 0  # none in generation 0, which the part's id names, and none from release 0.1


def author_of(authors: Iterable[Author], row: int) -> Author:
    return max((author for author in authors if author.first <= row), default=Author())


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
    authors: tuple[Author, ...] = ()  # enough of them to tell who wrote the last row of each shard

    def grid(self) -> Grid:
        return _grid(dtypes.stored(self.dtype), self.row_shape, self.chunk_shape, self.shard_rows)


_grid = functools.lru_cache(256)(Grid)  # the parts of a cache mostly have the same ones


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


class Mark(NamedTuple):
    """A part's first batches. Going on with the part leaves a mark true, and another history does not."""

    id: str
    num_batches: int
    num_samples: int | None  # format 1 does not say
    generation: int  # of the writer of the last of these batches, and its token
    token: int


class Forgotten(NamedTuple):
    """The stored rows that no longer count, since their files were damaged."""

    samples: tuple[range, ...] = ()
    batches: tuple[range, ...] = ()  # none, unless the samples are those of whole batches


class Activity(NamedTuple):
    """For people to read. Times are seconds since 1970."""

    started: float = 0.0
    updated: float = 0.0
    seconds: float = 0.0  # for which the part's writers were at work
    versions: dict[str, str] | None = None


@dataclass(frozen=True)
class Commit:
    id: str
    rank: int | None  # `None` for a writer among any number of others
    world_size: int
    at_root: bool
    attrs: dict[str, Any]
    fingerprint: Any
    expected_samples: int | None
    version: int = VERSION  # of the format
    sequel: int = 0  # how many parts of its rank it goes on from
    provenance: dict[str, Any] | None = None  # what `predict` knows of the model and the data
    generation: int = 0  # how often the part has been reopened
    round: int = 0  # how often the cache had been finished and taken up again when this writer joined
    grown: int = 0  # the round of its last batch
    closed: bool = False
    sealed: bool = False  # no writer may change it again
    paused: bool = False  # its writer was told to stop early, and did so cleanly
    reordered: bool = False  # a merge moved samples, so batches have sizes but no samples of their own
    unsorted: bool = False  # it reads as stored, and its index may have any order, and repeats
    nested_in: str = ""  # the folder of the addition or list that it belongs to, for the names of dimensions
    basis: tuple[Mark, ...] = ()  # of an addition: its index counts through the stored rows of these
    named: str | None = None  # the kind of its index, if that is of names
    table_size: int = 0  # how much of the ledger's table of names its index needs
    runs: tuple[range, ...] | None = None  # the values of its index column, if a few ranges give them
    forgotten: Forgotten = Forgotten()  # noqa: RUF009
    activity: Activity = Activity()  # noqa: RUF009
    num_samples: int = 0
    num_batches: int = 0
    tree: Tree = None
    fields: tuple[FieldRecord, ...] = ()
    columns: dict[Role, ColumnRecord] = dataclasses.field(default_factory=dict)  # the part's own

    @property
    def slot(self) -> str:
        """What the part's files are named by."""
        return self.id if self.rank is None else f"{self.rank}.{self.sequel}".removesuffix(".0")

    @property
    def label(self) -> str:
        """The part, for messages."""
        return f"part {self.id[:8]}" if self.rank is None else f"rank {self.rank}"

    @property
    def precedence(self) -> tuple[bool, float, int, str]:
        """Parts are stored in this order, and the first that has a sample gives it."""
        unranked = self.rank is None
        return unranked, self.activity.started if self.rank is None else self.rank, self.sequel, self.id

    @property
    def prefix(self) -> str:
        return filenames.part_prefix(self.slot, self.at_root)

    @property
    def is_open(self) -> bool:
        """Whether a writer may still be at work on the part."""
        return not (self.closed or self.sealed)

    @property
    def is_blank(self) -> bool:
        """Whether its writer has neither stored nor said anything yet."""
        return not (self.num_batches or self.closed)

    @property
    def indexed(self) -> bool:
        return Role.INDEX in self.columns

    @property
    def num_kept(self) -> int:
        return self.num_samples - sum(map(len, self.forgotten.samples))

    @property
    def num_kept_batches(self) -> int:
        return self.num_batches - sum(map(len, self.forgotten.batches))

    @property
    def num_names(self) -> int:
        """How many names the part brought itself."""
        return self.columns[Role.DIGESTS].rows if Role.DIGESTS in self.columns else 0

    def mark(self, num_batches: int | None = None) -> Mark:
        """That of its first batches, or of all."""
        count = self.num_batches if num_batches is None else num_batches
        last = author_of(self.columns[Role.BATCHES].authors if self.columns else (), count - 1)
        samples = self.num_samples if count == self.num_batches else None
        return Mark(self.id, count, samples, last.generation, last.token)

    def bears(self, mark: Mark) -> bool:
        own = self.mark(mark.num_batches)
        # Release 0.1 drops the tokens of a part that it reopens.
        same_writer = own.generation == mark.generation and (
            own.token == mark.token or not own.token * mark.token
        )
        return self.id == mark.id and mark.num_batches <= self.num_batches and same_writer

    def places(self) -> Iterator[Place]:
        prefix = self.prefix
        for role, column in self.columns.items():
            directories = column_directories(prefix, role)
            yield Place(None, role, directories[0], directories, column)
        homes = filenames.field_directories(field.type.keys for field in self.fields)
        for number, (field, home) in enumerate(zip(self.fields, homes, strict=True)):
            for role, column in field.columns.items():
                directories = column_directories(prefix, role, home, number)
                directory = directories[-1 if field.type.row_shape is None else 0]
                yield Place(tree.field_path(field.type.keys), role, directory, directories, column)


def column_directories(prefix: str, role: Role, home: str = "", number: int = 0) -> tuple[str, ...]:
    """Where a column lies, given its part's prefix and its field's directory and number.

    A dense column is the field's directory itself, and moves one level down if the field turns ragged.
    """
    if role in PART_COLUMNS:
        return (f"{prefix}{filenames.HIDDEN}/{role}",)
    if role == Role.ENDS:
        return (f"{prefix}{filenames.HIDDEN}/ends-{number}",)
    inside = f"{prefix}{home}/{role}"
    return (prefix + home, inside) if role == Role.DENSE else (inside,)
