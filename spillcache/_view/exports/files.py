"""`export`: a Parquet or `.npy` file, which takes its name only once it is whole."""

import contextlib
import errno
import functools
import math
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spillcache._base import checks, progress
from spillcache._base.errors import WriteError
from spillcache._base.extras import require
from spillcache._lazy.passes import iteration
from spillcache._store.files.store import Location, is_url
from spillcache._store.format import field_types
from spillcache._view.exports import arrow
from spillcache._view.fields.table import Table


def export(
    table: Table, dest: Location, keys: Iterable[str] | None, overwrite: bool, show_progress: bool
) -> None:
    path = Path(dest).expanduser().absolute()
    write = {".parquet": _parquet, ".npy": _npy}.get(path.suffix.lower())
    if not write or is_url(dest):
        raise ValueError(f"export needs a local file whose name ends in .parquet or .npy, got {str(dest)!r}")
    _require_free(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    working = path.with_name(f".spillcache-{os.urandom(8).hex()}.partial")
    try:
        with _created(working, like=path) as file, progress.bar("exporting", show_progress) as report:
            write(table, keys, file, report)
            file.flush()
            os.fsync(file.fileno())
        _require_free(path, overwrite)
        working.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise WriteError(
            error.errno,
            f"there is no room for {path}: {error.strerror}. Nothing was changed, or left behind.",
        ) from error
    finally:
        working.unlink(missing_ok=True)


def _created(working: Path, like: Path) -> BinaryIO:
    """A new file that nobody can read who cannot read `like`, the file that it will replace."""
    if not like.exists():
        return working.open("xb")
    old = like.stat()
    file = open(working, "xb", opener=functools.partial(os.open, mode=0o600))  # noqa: SIM115
    mode = stat.S_IMODE(old.st_mode) & 0o777
    if working.stat().st_gid != old.st_gid:
        try:
            os.chown(working, -1, old.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG
    with contextlib.suppress(PermissionError):  # as on FAT, which has no modes
        working.chmod(mode)
    return file


def _require_free(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Choose another name.")
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(f"{path} exists. Choose another name, or replace it with overwrite.")


def _parquet(table: Table, keys: Iterable[str] | None, file: BinaryIO, report: progress.Report) -> None:
    parquet = require("pyarrow.parquet", "arrow")
    if not (paths := table.matching(keys)):
        raise ValueError("Parquet needs a field with a row for each sample, and there is none")
    batches, done, rows = arrow.reader(table, paths), 0, 0
    # A dictionary only slows the writing of vectors, whose values seldom repeat.
    with parquet.ParquetWriter(file, batches.schema, use_dictionary=paths) as writer:
        for batch in batches:
            writer.write_batch(batch)
            done, rows = done + batch.nbytes, rows + len(batch)
            report(batch.nbytes, done / rows * table.num_samples)


def _npy(table: Table, keys: Iterable[str] | None, file: BinaryIO, report: progress.Report) -> None:
    paths = table.matching(keys, per_sample=False)
    if len(paths) != 1:
        raise ValueError(f"a .npy file holds one field, got {checks.listed(paths)}. Choose it with keys.")
    source = table.source(paths[0])
    if source.dtype == object:
        raise ValueError(
            f"field {paths[0]!r}: a .npy file needs numbers in rows of one shape, got "
            f"{field_types.describe(table.types[paths[0]])}. Export to .parquet, or assign it padded."
        )
    header = {"descr": source.dtype.str, "fortran_order": False, "shape": tuple(map(int, source.shape))}
    np.lib.format.write_array_header_1_0(file, header)
    for block in iteration.values(source):
        file.write(np.ascontiguousarray(block).reshape(-1).data)
        report(block.nbytes, math.prod(source.shape) * source.dtype.itemsize)
