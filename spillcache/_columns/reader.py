"""Reading the first rows of a column, from a writer's RAM, its working files or the published shards."""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from spillcache._base import threads
from spillcache._base.budget import Budget
from spillcache._base.recent import Recent
from spillcache._base.selections import Box, Selection, everything
from spillcache._columns import planning
from spillcache._columns.planning import Copy
from spillcache._columns.shard_reader import ColumnFiles, OpenShard
from spillcache._columns.writer import ColumnWriter
from spillcache._format import FormatError, codec
from spillcache._format.record import ColumnRecord
from spillcache._storage.store import ReplacedError

Task = Callable[[], None]

# A thread takes this much at a time. In an object store, it is also the most that one request fetches.
_TASK_NBYTES = 2 << 20
# One bound for all views, on both open files and the indices that go with them.
_open_shards: Recent[tuple[int, int, int], OpenShard] = Recent(128)
_numbers = itertools.count()


class ReadContext:
    """What all the columns of one view share: threads, open shards, and chunks that were read in part."""

    def __init__(self, budget: int, *, remote: bool) -> None:
        useful = threads.MAX_THREADS if remote else threads.usable_cores()
        self.budget = Budget(budget, min(useful, 2 + budget // (8 * _TASK_NBYTES)))
        self.chunks: Recent[tuple[int, int], np.ndarray] = Recent(max(budget // 4, 2 * _TASK_NBYTES))
        self.number = next(_numbers)
        weakref.finalize(self, _close_shards, self.number)

    def run(self, tasks: Iterable[Task], chunk_nbytes: int) -> None:
        width = self.budget.threads
        if chunk_nbytes > _TASK_NBYTES:  # each thread holds a chunk twice: stored, and decoded
            width = min(width, self.budget.nbytes // (4 * chunk_nbytes))
        threads.run_all(operator.call, tasks, max(width, 1))


def _close_shards(number: int) -> None:
    _open_shards.discard(lambda key: key[0] == number)


class ColumnReader:
    """The rows that one commit counts of a column. Any thread may read, and none takes a lock."""

    def __init__(
        self,
        column: ColumnRecord,
        files: ColumnFiles,
        context: ReadContext,
        writer: ColumnWriter | None = None,
    ) -> None:
        self.column = column
        self.rows = column.rows
        self.grid = writer.grid if writer else column.grid()
        self.files = files
        self._context = context
        self._writer = writer
        self._number = next(_numbers)
        self._task_chunks = max(1, _TASK_NBYTES // self.grid.chunk_nbytes)
        self._last_chunk = -1

    @property
    def on_disk(self) -> bool:
        return self._writer is None or self.rows <= self._writer.committed_rows

    def read(self, rows: Selection, inner: Box, out: np.ndarray, at: Selection) -> None:
        self.run(self.plan(rows, inner, out, at))

    def plan(self, rows: Selection, inner: Box, out: np.ndarray, at: Selection) -> Iterator[Task]:
        """The tasks that copy ascending `rows`, and `inner` within each, to the rows `at` of `out`."""
        return self._tasks(planning.plan_box(self.grid, rows, inner, out, at) if out.size else ())

    def read_row(self, row: int, out: np.ndarray) -> None:
        """One whole row. Planning it as any other read would take as long as reading it."""
        grid = self.grid
        if grid.band_chunks > 1 or not grid.row_size:
            self.read(range(row, row + 1), everything(grid.row_shape), out[None], range(1))
        else:
            chunk, within = divmod(row, grid.chunk_rows)
            self._perform([Copy(chunk, within * grid.row_size, (within + 1) * grid.row_size, out)])

    def take(self, rows: Selection) -> np.ndarray:
        """These ascending rows, whole."""
        out = np.empty((len(rows), *self.grid.row_shape), self.grid.dtype)
        self.read(rows, everything(self.grid.row_shape), out, range(len(rows)))
        return out

    def plan_runs(
        self, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray, at: np.ndarray
    ) -> Iterator[Task]:
        """The tasks that copy non-empty runs of consecutive positions to the offsets `at` of flat `out`."""
        return self._tasks(planning.plan_runs(self.grid, starts, lengths, out, at))

    def check(self, chunks: range) -> None:
        """Decode chunks of one shard, only to see that they can be."""
        self.run(self._tasks(Copy(chunk, 0, self.grid.chunk_size, None) for chunk in chunks))

    def run(self, tasks: Iterable[Task]) -> None:
        self._context.run(tasks, self.grid.chunk_nbytes)

    def _tasks(self, copies: Iterable[Copy]) -> Iterator[Task]:
        shard_chunks = self.grid.shard_chunks
        for number, group in itertools.groupby(copies, lambda copy: copy.chunk // shard_chunks):
            for run in self._runs(number, group):
                while some := list(itertools.islice(run, self._task_chunks)):
                    yield functools.partial(self._perform, some)

    def _runs(self, number: int, group: Iterator[Copy]) -> Iterator[Iterator[Copy]]:
        """A shard's copies. In an object store they are parted at gaps, to be fetched at the same time."""
        if not self.files.store.remote:
            yield group
            return
        copies = list(group)
        if copies[-1].chunk - copies[0].chunk >= min(len(copies), self._task_chunks):
            with contextlib.suppress(OSError, FormatError):  # a task will meet it again, and explain it
                self._shard(number, None)  # or each task would fetch the index
        for _, run in itertools.groupby(enumerate(copies), lambda pair: pair[1].chunk - pair[0]):
            yield (copy for _, copy in run)

    def _perform(self, copies: list[Copy]) -> None:
        """Make copies out of chunks of one shard."""
        number = copies[0].chunk // self.grid.shard_chunks
        writer = self._writer if self._writer and self._writer.serves(self.rows) else None
        if writer and not (copies := [copy for copy in copies if not self._from_ram(writer, copy)]):
            return
        for last_try in (False, False, True):
            try:
                self._from_shard(self._shard(number, writer), copies)
                return
            except (OSError, FormatError) as error:
                _open_shards.discard(lambda key: key[1:] == (self._number, number))
                # A commit may have replaced or moved the file under us; the new one has the same rows.
                if last_try or not isinstance(error, ReplacedError | FileNotFoundError):
                    raise self.files.explain(error, self.grid, number, self.rows) from None

    def _from_ram(self, writer: ColumnWriter, copy: Copy) -> bool:
        block = writer.block_of(copy.chunk)
        if block is None:
            return False
        copy.run(self.grid.extract(block.data, block.start, copy.chunk))
        return writer.block_of(copy.chunk) is block

    def _shard(self, number: int, writer: ColumnWriter | None) -> OpenShard:
        if writer and writer.is_writing(number):
            shard = writer.open_working(number) or self.files.open(self.column, self.grid, number, 0)
        else:
            key = (self._context.number, self._number, number)
            known = _open_shards.get(key)
            if known and not known.file.replaced():
                return known
            shard = self.files.open(self.column, self.grid, number, self.rows)
            _open_shards.put(key, shard, min(128, 1 + shard.entries.nbytes // 65536))
        if writer and self.files.is_later(shard) and self.rows > writer.committed_rows:
            raise self.files.stale()  # the writer failed, and a later one has put other rows there
        return shard

    def _from_shard(self, shard: OpenShard, copies: list[Copy]) -> None:
        grid, kept = self.grid, self._context.chunks
        missing = []
        for copy in copies:
            chunk = kept.get((self._number, copy.chunk))
            if chunk is None:
                missing.append(copy)
            else:
                copy.run(chunk)
        compressed, nbytes, itemsize = self.column.codec is not None, grid.chunk_nbytes, grid.dtype.itemsize
        for copy, stored in zip(missing, shard.fetch([copy.chunk for copy in missing], grid), strict=True):
            number, start, stop, target, edge = copy
            partial = stop - start < grid.chunk_size
            if edge or (partial and number == self._last_chunk):  # it will be wanted again
                chunk = np.empty(grid.chunk_size, grid.dtype)
                codec.decode(stored, compressed, nbytes, chunk)
                kept.put((self._number, number), chunk, nbytes + 256)
                copy.run(chunk)
            elif isinstance(target, np.ndarray):
                codec.decode(stored, compressed, nbytes, target, start * itemsize)
            else:
                chunk = np.empty(grid.chunk_size, grid.dtype)
                codec.decode(stored, compressed, nbytes, chunk[start:stop], start * itemsize)
                copy.run(chunk)
            self._last_chunk = number
