"""An open writer's life: one caller at a time, and an end that keeps the whole batches whatever happens."""

import contextlib
import os
import threading
import warnings
import weakref
from typing import Any

from spillcache._base import checks
from spillcache._base.budget import VIEW_NBYTES
from spillcache._base.errors import IncompleteCacheError, SchemaError, WriteError
from spillcache._base.index import Index
from spillcache._base.selections import Selection
from spillcache._batch.staging import Staging
from spillcache._cache.indexing import Indexer
from spillcache._store.columns.workers import on_worker
from spillcache._store.read.snapshot import Snapshot
from spillcache._store.write.failures import failing_to
from spillcache._store.write.writer import PartWriter

_open: "weakref.WeakValueDictionary[tuple[str, str], Session]" = weakref.WeakValueDictionary()


def end_unused(root: str, slot: str) -> None:
    """End this process's writer of a part if it never got a batch, as when a notebook's cell is run again."""
    session = _open.get((root, slot))
    if session and not (session.writer.begun or session.staging.busy):
        session.abandon()


class Session:
    """A writer, the batches on their way to it, and what it found. Callers take `turn`s."""

    def __init__(self, writer: PartWriter, listed: Index | None) -> None:
        self.writer = writer
        self.staging = Staging(writer)
        writer.warden = self.indexer = Indexer(writer, listed)
        self._found: Snapshot | None = None
        self._lock: Any = threading.RLock()
        if not writer.temporary:
            _open[writer.folder.root, writer.start.slot] = self

    @property
    def listed(self) -> Selection | None:
        """The position of each listed name, once the list is on record."""
        return self.indexer.places

    def as_found(self) -> Snapshot | None:
        """Every part's last commit from before this writer."""
        found = self.writer.claim.found
        if found.commits and self._found is None:
            self._found = Snapshot(found, min(VIEW_NBYTES, self.writer.pool.budget) // 8)
        return self._found

    def agree(self, name: str, facts: dict[str, Any]) -> dict[str, Any]:
        """The facts that the first writer to get here published under this name, which may be these."""
        with failing_to(
            f"write to {self.writer.folder.root}", "Anything that was committed there is as it was."
        ):
            return self.writer.claim.clerk.agree(name, checks.plain_json(name, facts))

    def turn(self) -> contextlib.AbstractContextManager[Any]:
        """The lock that every call holds."""
        if self._lock._is_owned():
            raise RuntimeError(
                "the cache was used while one of its own calls was running, as by a signal handler. "
                "Have the handler raise SystemExit: the with block then commits the whole batches."
            )
        if os.getpid() != self.writer.pid:
            raise RuntimeError(
                "a SpillCache belongs to the process that made it, and this is a fork. "
                "Give each process a cache of its own, with rank= and world_size=."
            )
        return self._lock  # type: ignore[no-any-return]

    def require_open(self, action: str) -> None:
        if self.writer.ended:
            if self.writer.fatal:
                raise WriteError(*self.writer.fatal.args)
            raise ValueError(
                f"cannot {action}: the cache is closed. To add to a named one, open it with mode='a'."
            )

    def close(self, *, finished: bool) -> None:
        if os.getpid() == self.writer.pid:
            with self.turn():
                if not self.writer.ended:
                    try:
                        self.staging.drain()
                    except SchemaError:  # a queued batch was refused, so the cache lacks its last ones
                        self.writer.close(finished=False)
                        self.staging.release()
                        raise
                    self.writer.amend(paused=not finished)
                    self.writer.close(finished=finished)
                    self.staging.release()
                self.writer.claim.release()  # if Ctrl-C stopped an earlier call just short of it

    def abandon(self) -> Exception | None:
        """Commit what can be committed, and end unfinished. What went wrong is returned, and not raised."""
        if os.getpid() != self.writer.pid:
            return None
        problem = None
        with self.turn():
            # The first try may only report an earlier failure, or one of the GPU.
            for _ in range(2):
                if self.writer.ended:
                    break
                try:
                    self.staging.drain()
                    self.writer.close(finished=False)
                    problem = None if isinstance(problem, WriteError) else problem
                except Exception as error:
                    problem = error
                    if not isinstance(error, WriteError):
                        self.staging.release()
            if not self.writer.ended:
                self.writer.end()
            self.staging.release()
        return problem

    def abandon_for(self, error: BaseException) -> None:
        """End because of an error, which is told what became of the cache."""
        if problem := self.abandon():
            error.add_note(f"spillcache could not commit the last batches either: {problem}")
        if isinstance(error, WriteError) and not self.writer.temporary:
            error.add_note("The writer has now ended. To go on from its last commit, use mode='a'.")

    def finalize(self) -> None:
        """The cache was dropped, or the interpreter is exiting."""
        if on_worker():  # the garbage collector runs on any thread, and a worker cannot wait for itself
            threading.Thread(target=self.finalize, name="spillcache-finalize").start()
        elif problem := self.abandon():
            warnings.warn(
                f"the last batches of an unclosed cache are lost: {problem}", RuntimeWarning, stacklevel=1
            )

    def make_shareable(self, num_batches: int) -> None:
        """See to it that another process can read the first `num_batches` batches."""
        writer = self.writer
        if (writer.committed_batches or 0) < num_batches:
            if not (writer.ended and writer.temporary):
                raise IncompleteCacheError(
                    "this view holds rows that its writer has not committed, so it cannot be pickled. "
                    "Call cache.flush() or cache.close() first."
                )
            with self.turn():
                writer.write_out()
