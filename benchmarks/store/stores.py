"""The ways to store batches of rows that are compared, each set up as well as trials could find.

The Zarr and HDF5 peers take their codec from what spillcache chose for the same data, and the others have
their own. Where no one setting is best on every measure, a store has several `settings`, and runs with each.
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
from benchmarks.harness import CORES, sync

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
    dtype: np.dtype
    row_nbytes: int

    @classmethod
    def of(cls, name: str, folder: Path) -> "Layout":
        outputs = Outputs(name, 0.02)
        spill(folder / "probe", native(outputs))
        sharding = json.loads((folder / "probe/output/zarr.json").read_text())["codecs"][0]["configuration"]
        blosc = next(codec["configuration"] for codec in sharding["codecs"] if codec["name"] == "blosc")
        rows = sharding["chunk_shape"][0]
        shard = (SLICE_NBYTES // outputs.row_nbytes // rows * rows, *outputs.shape[1:])
        return cls(tuple(sharding["chunk_shape"]), blosc, shard, outputs.dtype, outputs.row_nbytes)

    def enlarged(self, chunk_nbytes: int) -> "Layout":
        """With as many rows in a chunk as fit in `chunk_nbytes`, if that is more."""
        rows = max(self.chunk[0], chunk_nbytes // self.row_nbytes)
        shard = (SLICE_NBYTES // self.row_nbytes // rows * rows, *self.shard[1:])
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

    settings: tuple[dict[str, Any], ...] = ({},)  # keywords for the constructor

    def __init__(self, folder: Path, layout: Layout, chunk_nbytes: int = 0) -> None:
        """Chunks are spillcache's, unless `chunk_nbytes` asks for larger ones."""
        folder.mkdir(exist_ok=True)
        self.folder, self.path, self.layout = folder, folder / "data", layout.enlarged(chunk_nbytes)

    def write(self, outputs: Outputs) -> None:
        raise NotImplementedError

    def open(self) -> Reader:
        raise NotImplementedError

    def tune_for_rows(self) -> None:
        """Called between the scans and the random reads."""

    def take(self, read: Reader, rows: np.ndarray) -> Any:
        return read(rows)


class Spillcache(Store):
    compression = "fast"

    def write(self, outputs: Outputs) -> None:
        spill(self.path, native(outputs), compression=self.compression)

    def open(self) -> Reader:
        import spillcache

        view = spillcache.open(self.path)
        # NumPy would get bfloat16 as float32, which is twice the bytes that the peers give.
        return (view.torch() if self.layout.dtype == np.uint16 else view)["output"].__getitem__


class SpillcacheRaw(Spillcache):
    compression = "none"


class SpillcacheWithoutKernel(Spillcache):
    def __init__(self, folder: Path, layout: Layout) -> None:
        super().__init__(folder, layout)
        os.environ["SPILLCACHE_NO_KERNEL"] = "1"
        from spillcache._base import kernel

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


class Zarrs(Store):
    """zarr with its Rust pipeline, without which it is far behind. `direct_io` wrote no faster."""

    settings = ({"chunk_nbytes": LARGE_CHUNK_NBYTES},)
    pipeline = "zarrs.ZarrsCodecPipeline"

    def _zarr(self) -> Any:
        import zarr

        zarr.config.set(
            {
                "codec_pipeline.path": self.pipeline,
                "codec_pipeline.batch_size": 64,  # fewer trips through the event loop than the default of 1
                "array.write_empty_chunks": True,  # skips comparing each chunk with the fill value
            }
        )
        return zarr

    def write(self, outputs: Outputs) -> None:
        zarr = self._zarr()
        array = zarr.create_array(
            self.path,
            shape=outputs.shape,
            dtype=outputs.dtype,
            chunks=self.layout.chunk,
            shards=self.layout.shard,
            compressors=[zarr.codecs.BloscCodec(**self.layout.blosc), zarr.codecs.Crc32cCodec()],
        )
        for rows, shard in _regroup(outputs, self.layout.shard[0]):
            array[rows] = shard
        sync(self.folder)

    def open(self) -> Reader:
        return self._zarr().open_array(self.path, mode="r").__getitem__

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
    settings = ({}, {"chunk_nbytes": LARGE_CHUNK_NBYTES})  # for random rows, and for scans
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


class Blosc2(Store):
    """LZ4 at level 1, read through a mapping. A chunk is one slice of a scan, and a block is whole rows."""

    settings = (
        {"shuffle": "SHUFFLE", "block_nbytes": 48 << 10},  # for scans
        {"shuffle": "BITSHUFFLE", "block_nbytes": 48 << 10},  # for size, one row, and scans of bfloat16
        {"shuffle": "BITSHUFFLE", "block_nbytes": 16 << 10},  # for many random rows
    )

    def __init__(self, folder: Path, layout: Layout, shuffle: str, block_nbytes: int) -> None:
        super().__init__(folder, layout)
        self.shuffle, self.block_rows = shuffle, max(1, block_nbytes // layout.row_nbytes)
        rows = SLICE_NBYTES // layout.row_nbytes // self.block_rows * self.block_rows
        self.layout = replace(layout, shard=(rows, *layout.shard[1:]))

    def write(self, outputs: Outputs) -> None:
        import blosc2

        array = blosc2.uninit(
            outputs.shape,
            outputs.dtype,
            urlpath=str(self.path),
            chunks=self.layout.shard,
            blocks=(self.block_rows, *outputs.shape[1:]),
            cparams=blosc2.CParams(codec=blosc2.Codec.LZ4, clevel=1, filters=[blosc2.Filter[self.shuffle]]),
        )
        for rows, chunk in _regroup(outputs, self.layout.shard[0]):
            array[rows] = chunk
        sync(self.folder)

    def open(self) -> Reader:
        import blosc2

        array, unthreaded = (
            blosc2.open(str(self.path), "r", mmap_mode="r", dparams=blosc2.DParams(nthreads=threads))
            for threads in (CORES, 1)
        )
        get_slice, (_, width), dtype = unthreaded.schunk.get_slice, array.shape, array.dtype

        def read(key: Any) -> np.ndarray:
            if isinstance(key, int):  # the flat interface takes half the time of indexing
                get_slice(key * width, (key + 1) * width, row := np.empty(width, dtype))
                return row
            if isinstance(key, slice):
                return array[key]
            if self.block_rows > 1:
                return unthreaded[key]
            rows = np.empty((len(key), width), dtype)  # an index array is far slower on wide rows
            for at, row in zip(key.tolist(), rows, strict=True):
                get_slice(at * width, (at + 1) * width, row)
            return rows

        return read


class ArrowStore(Store):
    """One Arrow column. It comes back in parts, each of which is copied while it is in the CPU's cache."""

    def gather(self, parts: Iterable[Any], rows: int) -> np.ndarray:
        result = np.empty((rows, *self.layout.shard[1:]), self.layout.dtype)
        rest = result.reshape(-1)
        for part in parts:
            rest[: len(part)] = part.to_numpy()
            rest = rest[len(part) :]
        return result

    def open(self) -> Reader:
        read_run = self.open_runs()
        return lambda key: (
            read_run(key, key + 1)[0] if isinstance(key, int) else read_run(key.start, key.stop)
        )

    def open_runs(self) -> Callable[[int, int], np.ndarray]:
        raise NotImplementedError


class Vortex(ArrowStore):
    """Rows are fixed-size lists, read through a mapping. Its `compact` setting is smaller, and far slower."""

    def write(self, outputs: Outputs) -> None:
        import pyarrow as pa
        import vortex

        width = outputs.shape[1]
        schema = pa.schema([pa.field("x", pa.list_(pa.from_numpy_dtype(outputs.dtype), width), False)])
        lists = (pa.FixedSizeListArray.from_arrays(batch.reshape(-1), width) for batch in outputs)
        batches = (pa.record_batch([rows], schema=schema) for rows in lists)
        vortex.io.write(pa.RecordBatchReader.from_batches(schema, batches), str(self.path))
        sync(self.folder)

    def _rows(self, found: Any, rows: int) -> np.ndarray:
        return self.gather((batch["x"].flatten() for batch in found.to_arrow()), rows)

    def open_runs(self) -> Callable[[int, int], np.ndarray]:
        import vortex

        self._file = vortex.open(str(self.path), memory_map=True)
        scan = self._file.to_repeated_scan()
        return lambda start, stop: self._rows(scan.execute(row_range=(start, stop)), stop - start)

    def tune_for_rows(self) -> None:
        import vortex

        vortex.set_worker_threads(0)  # handing a row to another thread takes longer than reading it

    def take(self, read: Reader, rows: np.ndarray) -> Any:
        import pyarrow as pa
        import vortex

        if self.layout.chunk[0] == 1:  # wide rows
            return _one_by_one(read, rows)
        wanted, places = np.unique(rows.astype(np.uint64), return_inverse=True)
        return self._rows(self._file.scan(indices=vortex.array(pa.array(wanted))), len(wanted))[places]


class Lance(ArrowStore):
    """A file with one flat column, byte-split and LZ4.

    Fixed-size lists of floats would stay uncompressed. bfloat16 does even so, as only wider items are split.
    """

    def write(self, outputs: Outputs) -> None:
        import pyarrow as pa
        from lance.file import LanceFileWriter

        encoding = {"lance-encoding:compression": "lz4", "lance-encoding:bss": "on"}
        schema = pa.schema([pa.field("x", pa.from_numpy_dtype(outputs.dtype), False, encoding)])
        with LanceFileWriter(str(self.path), schema, version="2.2") as file:
            for batch in outputs:
                file.write_batch(pa.record_batch([batch.reshape(-1)], schema=schema))
        sync(self.folder)

    def open_runs(self) -> Callable[[int, int], np.ndarray]:
        from lance.file import LanceFileReader

        file, width = LanceFileReader(str(self.path)), self.layout.shard[1]

        def read_run(start: int, stop: int) -> np.ndarray:
            found = file.read_range(start * width, (stop - start) * width, batch_size=LARGE_CHUNK_NBYTES)
            return self.gather((batch["x"] for batch in found.to_batches()), stop - start)

        return read_run

    def take(self, read: Reader, rows: np.ndarray) -> Any:
        return _one_by_one(read, rows)
