"""Reading the first rows of a column, from a writer's RAM, its working files or the published shards."""

import contextlib
import errno
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from spillcache._base import machine, threads
from spillcache._base.budget import Budget
from spillcache._base.recent import Recent
from spillcache._base.selections import Box, Selection, everything
from spillcache._store.columns import pieces
from spillcache._store.columns.pieces import CHUNK, COUNT, START, Pieces
from spillcache._store.columns.planning import ALL_CHUNKS, Copy, Planner, chunks_within, consecutive_rows
from spillcache._store.columns.shard_reader import ColumnFiles, OpenShard
from spillcache._store.columns.writer import ColumnWriter
from spillcache._store.files.store import ReplacedError
from spillcache._store.format import FormatError
from spillcache._store.format.record import ColumnRecord

Task = Callable[[], None]

# A thread takes this much at a time. In an object store, it is also the most that one request fetches.
_TASK_NBYTES = 2 << 20
_SMALL_NBYTES = 1 << 20  # too little for a second thread
_MANY_CHUNKS = 32  # beside these, it costs little to read the chunk at a scan's edge a second time
# One call of the kernel takes on no further shard past either. Ctrl-C waits for it, and it holds their files.
_CALL_NBYTES, _CALL_SHARDS = 64 << 20, 16
_MAX_BEGUN = 16
# One bound for all views, on both open files and the indices that go with them.
_INDICES_NBYTES = 8 << 20
_MAX_OPEN_SHARDS = 512  # `select` cannot take descriptors past 1,023
_open_shards: Recent[tuple[int, int, int], OpenShard] = Recent(_INDICES_NBYTES)
_numbers = itertools.count()


class ReadContext:
    """What all the columns of one view share: threads, open shards, and chunks that were read in part."""

    def __init__(self, budget: int, *, remote: bool) -> None:
        useful = threads.MAX_THREADS if remote else threads.usable_cores()
        self.budget = Budget(budget, min(useful, 2 + budget // (8 * _TASK_NBYTES)))
        self.chunks: Recent[tuple[int, int], np.ndarray] = Recent(max(budget // 4, 2 * _TASK_NBYTES))
        self.number = next(_numbers)
        weakref.finalize(self, _close_shards, self.number)

    def width(self, chunk_nbytes: int) -> int:
        """How many threads may read chunks of this size at once."""
        if chunk_nbytes <= _TASK_NBYTES:
            return self.budget.threads
        # Each thread holds a chunk twice: stored, and decoded.
        return max(1, min(self.budget.threads, self.budget.nbytes // (4 * chunk_nbytes)))

    def run(self, tasks: Iterable[Task], chunk_nbytes: int) -> None:
        threads.run_all(operator.call, tasks, self.width(chunk_nbytes))


def _close_shards(number: int) -> None:
    _open_shards.discard(lambda key: key[0] == number)


def _weight(shard: OpenShard) -> int:
    """Its index's bytes, or more, so that a quarter at most of the files that may be open are shards."""
    allowed = max(1, min(machine.open_file_limit() // 4, _MAX_OPEN_SHARDS))
    return min(max(shard.entries.nbytes, _INDICES_NBYTES // allowed), _INDICES_NBYTES)


class ColumnReader:
    """The rows that one commit counts of a column. Any thread may read, and none takes a lock.

    A result has the stored dtype, or a wider one that holds each value: float32 for a narrow float.
    """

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
        self._planner = Planner(self.grid, max(1, _TASK_NBYTES // self.grid.chunk_nbytes), files.store.remote)
        self._decoder = pieces.Decoder(self.grid, column, context.budget)
        self._last_chunk = -1
        self._begun: tuple[int, ...] = ()  # the first chunks of the latest reads that took part of one

    @property
    def on_disk(self) -> bool:
        return self._writer is None or self.rows <= self._writer.committed_rows

    def read(self, rows: Selection, inner: Box, out: np.ndarray, at: Selection) -> None:
        self.run(self.begin(rows, inner, out, at))

    def begin(self, rows: Selection, inner: Box, out: np.ndarray, at: Selection) -> Iterable[Task]:
        """Start to copy ascending `rows`, and `inner` within each, to the rows `at` of `out`.

        The kernel does what it can at once, on threads of its own. The tasks that are returned do the rest.
        """
        if not out.size:
            return ()
        copy = self._planner.straight(rows, inner, out, at)
        return self._begin(copy) if copy else self._tasks(self._planner.picked(rows, inner, out, at))

    def read_row(self, row: int, out: np.ndarray) -> None:
        """One whole row. Planning it as any other read would take as long as reading it."""
        grid = self.grid
        if grid.band_chunks > 1 or not grid.row_size:
            self.read(range(row, row + 1), everything(grid.row_shape), out[None], range(1))
        else:
            chunk, within = divmod(row, grid.chunk_rows)
            self._fill(pieces.single(chunk, within * grid.row_size, grid.row_size), out.reshape(-1))

    def read_run(self, first: int, out: np.ndarray) -> None:
        """The same for consecutive rows, as many as contiguous `out` has."""
        grid, stop = self.grid, first + len(out)
        if grid.band_chunks > 1:
            self.read(range(first, stop), everything(grid.row_shape), out, range(len(out)))
            return
        wanted = consecutive_rows(grid, first, stop, 0)
        used_up = chunks_within(grid, first, stop) if len(out) > 1 else ALL_CHUNKS
        if out.nbytes <= _SMALL_NBYTES and first // grid.shard_rows == (stop - 1) // grid.shard_rows:
            self._fill(wanted, out.reshape(-1), used_up)
        elif tasks := self._begin(Copy(wanted, out.reshape(-1), (), used_up)):
            self.run(tasks)

    def take(self, rows: Selection) -> np.ndarray:
        """These ascending rows, whole."""
        out = np.empty((len(rows), *self.grid.row_shape), self.grid.dtype)
        self.read(rows, everything(self.grid.row_shape), out, range(len(rows)))
        return out

    def begin_runs(
        self, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray, at: np.ndarray
    ) -> Iterable[Task]:
        """Like `begin`, for non-empty runs of positions, bound for the offsets `at` of flat `out`."""
        return self._begin(self._planner.runs(starts, lengths, out, at))

    def check(self, chunks: range) -> None:
        """Decode chunks of one shard, only to see that they can be."""
        if chunks:
            wanted = pieces.table(np.arange(chunks.start, chunks.stop), 0, self.grid.chunk_size, 0)
            ignored = np.empty(self.grid.chunk_size, self.grid.dtype)
            self.run(self._tasks(self._planner.cut(wanted, ignored)))

    def run(self, tasks: Iterable[Task]) -> None:
        self._context.run(tasks, self.grid.chunk_nbytes)

    def _begin(self, copy: Copy) -> Iterable[Task]:
        wanted, out, _, used_up = copy
        first, last = wanted.item(0, CHUNK), wanted.item(-1, CHUNK)
        nothing_to_keep = last - first >= _MANY_CHUNKS or (
            first < last and first in used_up and last in used_up
        )
        if nothing_to_keep and self._decoder.compiled and not self.files.store.remote and not self._live():
            with contextlib.suppress(OSError, FormatError):  # a task will meet it again, and explain it
                while done := self._by_kernel(wanted, out):
                    if not len(wanted := wanted[done:]):
                        return ()
        return self._tasks(self._planner.cut(wanted, out, used_up))

    def _by_kernel(self, wanted: Pieces, out: np.ndarray) -> int:
        """Read the pieces of the first few shards in one call, and return how many are done."""
        grid, shards, count = self.grid, list[OpenShard](), 0
        while count < len(wanted) and count * grid.chunk_nbytes < _CALL_NBYTES and len(shards) < _CALL_SHARDS:
            number = wanted.item(count, CHUNK) // grid.shard_chunks
            shards.append(self._shard(number, None))
            count = pieces.before(wanted, (number + 1) * grid.shard_chunks)
        width = threads.spare(self._context.width(grid.chunk_nbytes))
        return self._decoder.by_kernel(shards, wanted[:count], out, width)

    def _live(self) -> ColumnWriter | None:
        """The writer, if the published files do not hold all the rows."""
        return self._writer if self._writer and self._writer.serves(self.rows) else None

    def _tasks(self, copies: Iterable[Copy]) -> Iterator[Task]:
        if self.files.store.remote:
            copies = self._with_indices(copies)
        return (functools.partial(self._perform, copy) for copy in copies)

    def _with_indices(self, copies: Iterable[Copy]) -> Iterator[Copy]:
        """Fetch the index of a shard that has several copies, or each of their tasks would."""
        for number, group in itertools.groupby(copies, lambda copy: self._shard_of(copy.pieces)):
            if len(of_shard := list(group)) > 1:
                with contextlib.suppress(OSError, FormatError):  # a task will meet it again, and explain it
                    self._shard(number, None)
            yield from of_shard

    def _shard_of(self, wanted: Pieces) -> int:
        chunk: int = wanted.item(0, CHUNK)
        return chunk // self.grid.shard_chunks

    def _perform(self, copy: Copy) -> None:
        target = np.empty(copy.picks[-1].stop, copy.out.dtype) if copy.picks else copy.out
        self._fill(copy.pieces, target, copy.used_up)
        for pick in copy.picks:
            copy.out[pick.put] = target[pick.start : pick.stop].reshape(pick.shape)[pick.take]

    def _fill(self, wanted: Pieces, out: np.ndarray, used_up: range = ALL_CHUNKS) -> None:
        """Put pieces of one shard in flat `out`."""
        number = self._shard_of(wanted)
        writer = self._live()
        if writer and not len(wanted := self._from_ram(writer, wanted, out)):
            return
        for last_try in (False, False, True):
            try:
                self._from_shard(self._shard(number, writer), wanted, out, used_up)
                return
            except (OSError, FormatError) as error:
                crowded = getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)
                _open_shards.discard(lambda key: key[1:] == (self._number, number))
                if crowded:
                    _open_shards.discard(lambda _: True)
                # A commit may have replaced or moved the file under us; the new one has the same rows.
                if last_try or not (crowded or isinstance(error, ReplacedError | FileNotFoundError)):
                    raise self.files.explain(error, self.grid, number, self.rows) from None

    def _from_ram(self, writer: ColumnWriter, wanted: Pieces, out: np.ndarray) -> Pieces:
        """Copy the pieces that are in the writer's blocks, and return the others."""
        grid, missing, done = self.grid, [], 0
        while done < len(wanted):
            chunk = wanted.item(done, CHUNK)
            of_block = writer.block_chunks(chunk)
            # Where chunks hold whole rows, a block is its chunks end to end, and is copied from as one.
            chunks = of_block if grid.band_chunks == 1 else range(chunk, chunk + 1)
            some = wanted[done : pieces.before(wanted, chunks.stop)]
            if block := writer.blocks.get(of_block.start):
                data = block.data if grid.band_chunks == 1 else grid.extract(block.data, block.start, chunk)
                self._decoder.copy(data, chunks.start, some, out)
            if block is None or writer.blocks.get(of_block.start) is not block:  # evicted during the copy
                missing.append(some)
            done += len(some)
        return np.concatenate(missing) if missing else wanted[:0]

    def _shard(self, number: int, writer: ColumnWriter | None) -> OpenShard:
        if writer and writer.is_writing(number):
            shard = writer.open_working(number) or self.files.open(self.column, self.grid, number, 0)
        else:
            key = (self._context.number, self._number, number)
            known = _open_shards.get(key)
            if known and not known.file.replaced():
                return known
            shard = self.files.open(self.column, self.grid, number, self.rows)
            _open_shards.put(key, shard, _weight(shard))
        if writer and self.files.is_later(shard) and self.rows > writer.committed_rows:
            raise self.files.stale()  # the writer failed, and a later one has put other rows there
        return shard

    def _from_shard(self, shard: OpenShard, wanted: Pieces, out: np.ndarray, used_up: range) -> None:
        """Chunks at either end that will be wanted again are decoded whole, and kept."""
        grid, kept = self.grid, self._context.chunks
        first, last = wanted.item(0, CHUNK), wanted.item(-1, CHUNK)
        again = first == self._last_chunk and wanted.item(0, COUNT) < grid.chunk_size
        chunk = kept.get((self._number, first))
        if chunk is not None and first == last:
            self._decoder.copy(chunk, first, wanted, out)
            return
        if again or chunk is not None:
            used_up = range(max(used_up.start, first + 1), min(used_up.stop, last + 1))
        self._last_chunk = last
        if grid.band_chunks > 1 and wanted.item(0, COUNT) < grid.chunk_size:
            # The tiles of a wide row each take a strip of the same few chunks.
            used_up = range(0) if first in self._begun else used_up
            self._begun = (first, *self._begun[:_MAX_BEGUN])
        if first in used_up and last in used_up:
            self._decoder.decode(shard, [(wanted, out)])
            return
        a = pieces.before(wanted, used_up.start)
        b = max(a, pieces.before(wanted, used_up.stop))
        jobs, fresh = [(wanted[a:b], out)] if a < b else [], []
        for number, some in (*pieces.by_chunk(wanted[:a]), *pieces.by_chunk(wanted[b:])):
            chunk = kept.get((self._number, number))
            if chunk is None:
                fresh.append((number, some, chunk := np.empty(grid.chunk_size, grid.dtype)))
                jobs.append((pieces.single(number, 0, grid.chunk_size), chunk))
            else:
                self._decoder.copy(chunk, number, some, out)
                if some.item(-1, START) + some.item(-1, COUNT) == grid.chunk_size:  # a scan is done with it
                    kept.drop((self._number, number))
        if jobs:
            self._decoder.decode(shard, sorted(jobs, key=lambda job: job[0].item(0, CHUNK)))
        for number, some, chunk in fresh:
            kept.put((self._number, number), chunk, grid.chunk_nbytes + 256)
            self._decoder.copy(chunk, number, some, out)
