"""The ways to store batches of rows that are compared, each set up as well as trials could find.

Every compressed peer takes its codec from what spillcache chose for the same data. Its chunks are either
spillcache's or of 256 KB: `chunk_nbytes` has whichever trials found better, or both if neither always is.
"""

import itertools
import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import SLICE_NBYTES, Outputs
from benchmarks.harness import sync

Reader = Callable[[Any], Any]  # takes a row number or a slice, and gives memory that the caller owns
BUDGET_GB = 0.25
LARGE_CHUNK_NBYTES = 1 << 18


def spill(path: Path, batches: Iterable[Any], **options: Any) -> None:
    import spillcache

    with spillcache.SpillCache(path, **{"budget_gb": BUDGET_GB, **options}) as cache:
        for batch in batches:
            cache.append(batch)


def warm_up(folder: Path) -> None:
    """Makes spillcache import what it loads on first use, so that no meter counts it."""
    import spillcache

    spill(folder / "warm-up", [np.ones((2, 2))])
    spillcache.open(folder / "warm-up")["output"][:]
    spillcache.remove(folder / "warm-up")


def native(outputs: Outputs) -> Iterator[np.ndarray]:
    """The batches, with bfloat16 as itself and not as bits."""
    import ml_dtypes

    return (batch.view(ml_dtypes.bfloat16) if batch.dtype == np.uint16 else batch for batch in outputs)


@dataclass(frozen=True)
class Layout:
    chunk: tuple[int, ...]
    blosc: dict[str, Any]
    # Peers hold a whole shard to write it. At one slice of a scan (16 MB), they write and read as fast as
    # at spillcache's 64 MB or faster, and need a quarter of the memory.
    shard: tuple[int, ...]

    @classmethod
    def of(cls, name: str, folder: Path) -> "Layout":
        outputs = Outputs(name, 0.02)
        spill(folder / "probe", native(outputs))
        sharding = json.loads((folder / "probe/output/zarr.json").read_text())["codecs"][0]["configuration"]
        blosc = next(codec["configuration"] for codec in sharding["codecs"] if codec["name"] == "blosc")
        rows = sharding["chunk_shape"][0]
        shard = (SLICE_NBYTES // outputs.row_nbytes // rows * rows, *outputs.shape[1:])
        return cls(tuple(sharding["chunk_shape"]), blosc, shard)

    def enlarged(self, chunk_nbytes: int, row_nbytes: int) -> "Layout":
        """With as many rows in a chunk as fit in `chunk_nbytes`, if that is more."""
        rows = max(self.chunk[0], chunk_nbytes // row_nbytes)
        shard = (SLICE_NBYTES // row_nbytes // rows * rows, *self.shard[1:])
        return replace(self, chunk=(rows, *self.chunk[1:]), shard=shard)

    def compress(self, rows: np.ndarray) -> Iterator[bytes]:
        from numcodecs import blosc

        blosc.use_threads = False
        shuffle = getattr(blosc, self.blosc["shuffle"].upper())
        settings = self.blosc["cname"].encode(), self.blosc["clevel"], shuffle, self.blosc["blocksize"]
        for start in range(0, len(rows), self.chunk[0]):
            yield blosc.compress(rows[start : start + self.chunk[0]], *settings)


def _regroup(outputs: Outputs, rows: int, buffers: int = 1) -> Iterator[tuple[slice, np.ndarray]]:
    """Gathers batches into runs of that many rows, in buffers that are reused in turn.

    A writer with one buffer is done with a run before the next batch, so a whole run is not copied for it.
    """
    ring = itertools.cycle(np.empty((buffers, rows, *outputs.shape[1:]), outputs.dtype))
    buffer, start, filled = next(ring), 0, 0
    for batch in outputs:
        while len(batch):
            head, batch = batch[: rows - filled], batch[rows - filled :]
            if buffers == 1 and len(head) == rows:
                yield slice(start, start + rows), head
                start += rows
                continue
            buffer[filled : filled + len(head)] = head
            filled += len(head)
            if filled == rows or start + filled == outputs.rows:
                yield slice(start, start + filled), buffer[:filled]
                buffer, start, filled = next(ring), start + filled, 0


def _one_by_one(read: Reader, rows: np.ndarray) -> np.ndarray:
    result = None
    for position, row in enumerate(map(read, rows.tolist())):
        if result is None:
            result = np.empty((len(rows), *row.shape), row.dtype)
        result[position] = row
    return result


class Store:
    """Writes outputs under a folder, durably, and reads them back."""

    chunk_nbytes: tuple[int, ...] = (0,)  # 0 stands for spillcache's

    def __init__(self, folder: Path, layout: Layout) -> None:
        folder.mkdir()
        self.folder, self.path, self.layout = folder, folder / "data", layout

    def write(self, outputs: Outputs) -> None:
        raise NotImplementedError

    def open(self) -> Reader:
        raise NotImplementedError

    def take(self, read: Reader, rows: np.ndarray) -> Any:
        return read(rows)


class Spillcache(Store):
    compression = "fast"

    def write(self, outputs: Outputs) -> None:
        spill(self.path, native(outputs), compression=self.compression)

    def open(self) -> Reader:
        import spillcache

        return spillcache.open(self.path)["output"].__getitem__


class SpillcacheRaw(Spillcache):
    compression = "none"


class SpillcacheWithoutKernel(Spillcache):
    def __init__(self, folder: Path, layout: Layout) -> None:
        super().__init__(folder, layout)
        os.environ["SPILLCACHE_NO_KERNEL"] = "1"
        from spillcache._store import kernel

        if kernel.IN_USE:
            raise AssertionError("spillcache was imported before its kernel could be turned off")


class ListAndCat(Store):
    def write(self, outputs: Outputs) -> None:
        import torch

        # The clone stands for .cpu(), or for the memory that a model's next output cannot reuse.
        self.array = torch.cat([torch.from_numpy(batch).clone() for batch in outputs]).numpy()

    def open(self) -> Reader:
        return lambda key: np.require(self.array[key], requirements="O")


class Memmap(Store):
    def write(self, outputs: Outputs) -> None:
        array = np.lib.format.open_memmap(self.path, "w+", outputs.dtype, outputs.shape)
        for start, batch in zip(itertools.count(0, outputs.batch_rows), outputs):
            array[start : start + len(batch)] = batch
        array.flush()
        sync(self.folder)

    def open(self) -> Reader:
        array = np.asarray(np.load(self.path, mmap_mode="r"))  # the memmap subclass slows indexing
        return lambda key: np.require(array[key], requirements="O")


class ZarrShards(Store):
    chunk_nbytes = (LARGE_CHUNK_NBYTES,)
    pipeline = "zarr.core.codec_pipeline.BatchedCodecPipeline"

    def create(self, outputs: Outputs, rows: int, shards: tuple[int, ...] | None) -> Any:
        import zarr

        zarr.config.set(
            {
                "codec_pipeline.path": self.pipeline,
                "codec_pipeline.batch_size": 64,  # fewer trips through the event loop than the default of 1
                "array.write_empty_chunks": True,  # skips comparing each chunk with the fill value
            }
        )
        return zarr.create_array(
            self.path,
            shape=(rows, *outputs.shape[1:]),
            dtype=outputs.dtype,
            chunks=self.layout.chunk,
            shards=shards,
            compressors=[zarr.codecs.BloscCodec(**self.layout.blosc), zarr.codecs.Crc32cCodec()],
        )

    def write(self, outputs: Outputs) -> None:
        array = self.create(outputs, outputs.rows, self.layout.shard)
        for rows, shard in _regroup(outputs, self.layout.shard[0]):
            array[rows] = shard
        sync(self.folder)

    def open(self) -> Reader:
        import zarr

        return zarr.open_array(self.path, mode="r").__getitem__


class ZarrAppend(ZarrShards):
    def write(self, outputs: Outputs) -> None:
        array = self.create(outputs, 0, None)  # with shards, each append would rewrite one
        for batch in outputs:
            array.append(batch)
        sync(self.folder)


class Zarrs(ZarrShards):
    pipeline = "zarrs.ZarrsCodecPipeline"  # its direct_io option wrote no faster, and read slower

    def take(self, read: Reader, rows: np.ndarray) -> Any:
        return _one_by_one(read, rows)  # an index array leaves the Rust path


class H5py(Store):
    """Runs with no checksum: HDF5 has no CRC32C, and its Fletcher-32 nearly halves the read speed."""

    def write(self, outputs: Outputs) -> None:
        import h5py
        import hdf5plugin

        blosc, chunk_rows = self.layout.blosc, self.layout.chunk[0]
        # The filter has no such option. BLOSC_NTHREADS stays at 1: two threads were slower at everything.
        os.environ["BLOSC_BLOCKSIZE"] = str(blosc["blocksize"])
        shuffle = getattr(hdf5plugin.Blosc, blosc["shuffle"].upper())
        codec = hdf5plugin.Blosc(blosc["cname"], blosc["clevel"], shuffle)
        with h5py.File(self.path, "w", libver="latest") as file:
            array = file.create_dataset(
                "data", outputs.shape, outputs.dtype, chunks=self.layout.chunk, **codec
            )
            run_rows = self.layout.shard[0] // 2 // chunk_rows * chunk_rows  # beats a call for each batch
            for rows, run in _regroup(outputs, run_rows):
                array[rows] = run
        sync(self.folder)

    def open(self) -> Reader:
        import h5py

        # A small chunk cache keeps its buffers in the CPU's cache; the default and none were both slower.
        return h5py.File(self.path, rdcc_nbytes=1_000_000)["data"].__getitem__

    def take(self, read: Reader, rows: np.ndarray) -> Any:
        return _one_by_one(read, rows)  # beats one sorted index array


class TensorStore(Store):
    chunk_nbytes = (0, LARGE_CHUNK_NBYTES)  # small ones for random rows, large ones for scans
    in_flight = 3  # shards; enough to keep encoding while one syncs, and more only took memory

    def _open(self, spec: dict[str, Any], **options: Any) -> Any:
        import tensorstore

        store = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(self.path)}}
        return tensorstore.open(store | spec, **options).result()

    def write(self, outputs: Outputs) -> None:
        codecs = ["bytes", {"name": "blosc", "configuration": self.layout.blosc}, "crc32c"]
        sharding = {"chunk_shape": self.layout.chunk, "codecs": codecs}
        metadata = {
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.layout.shard}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
        # It syncs each file itself. Its direct mode was no faster.
        spec = {"metadata": metadata, "store_data_equal_to_fill_value": True}
        array = self._open(spec, create=True, shape=outputs.shape, dtype=outputs.dtype)
        writes: deque[Any] = deque()
        for rows, shard in _regroup(outputs, self.layout.shard[0], self.in_flight):
            writes.append(array[rows].write(shard, can_reference_source_data_indefinitely=True))  # no copy
            if len(writes) == self.in_flight:
                writes.popleft().result()
        for write in writes:
            write.result()

    def open(self) -> Reader:
        # The pool keeps shard indexes, and a larger one slows scans. Mapping the files saves a copy.
        context = {"cache_pool": {"total_bytes_limit": 32_000_000}, "file_io_mode": {"mode": "memmap"}}
        array = self._open({"context": context, "recheck_cached_data": False}, read=True)
        return lambda key: array[key].read().result()
