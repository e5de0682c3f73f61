"""A table as a read-only Zarr store. A chunk is made when it is asked for, and nothing is kept."""

import asyncio
import functools
import itertools
import json
import re
from collections.abc import AsyncIterator, Iterable

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from spillcache._store.format import filenames
from spillcache._view.exports.zarr_nodes import ArrayNode, Nodes, nodes_of
from spillcache._view.fields.table import Table

_CHUNK = re.compile(r"c(\.(0|[1-9][0-9]*))+")


def group(table: Table) -> zarr.Group:
    return zarr.open_group(ViewStore(table), mode="r", zarr_format=3, use_consolidated=False)


class ViewStore(Store):
    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, table: Table) -> None:
        super().__init__(read_only=True)
        self._table = table

    def __reduce__(self) -> tuple[object, ...]:
        return ViewStore, (self._table,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ViewStore) and other._table is self._table

    def __str__(self) -> str:
        return f"spillcache://{self._table.subset.snapshot.root}"

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if not await self.exists(key):
            return None
        data = await asyncio.to_thread(self._read, key)
        if isinstance(byte_range, RangeByteRequest):
            data = data[byte_range.start : byte_range.end]
        elif isinstance(byte_range, OffsetByteRequest):
            data = data[byte_range.offset :]
        elif byte_range is not None:
            data = data[max(0, len(data) - byte_range.suffix) :]
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        directory, _, name = key.rpartition("/")
        node = self._nodes.get(directory)
        if not (isinstance(node, ArrayNode) and _CHUNK.fullmatch(name)):
            return node is not None and name == filenames.METADATA
        cell = _cell(name)
        return len(cell) == len(node.grid) and all(map(range.__contains__, node.grid, cell))

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        directory = prefix.strip("/")
        for name in self._files(directory) if directory in self._nodes else ():
            yield name
        for child in self._nodes:
            if child and child.rpartition("/")[0] == directory:
                yield child.rpartition("/")[2]

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for directory in self._nodes:
            above = f"{directory}/".lstrip("/")
            for name in self._files(directory) if above[: len(prefix)] == prefix[: len(above)] else ():
                if (above + name).startswith(prefix):
                    yield above + name

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    @functools.cached_property
    def _nodes(self) -> Nodes:
        return nodes_of(self._table)

    def _files(self, directory: str) -> Iterable[str]:
        yield filenames.METADATA
        if isinstance(node := self._nodes[directory], ArrayNode):
            yield from (".".join(map(str, ("c", *cell))) for cell in itertools.product(*node.grid))

    def _read(self, key: str) -> bytes | memoryview:
        directory, _, name = key.rpartition("/")
        node = self._nodes[directory]
        if not isinstance(node, ArrayNode):
            return json.dumps(node).encode()
        return json.dumps(node.document()).encode() if name == filenames.METADATA else node.chunk(_cell(name))


def _cell(name: str) -> tuple[int, ...]:
    return tuple(map(int, name.split(".")[1:]))
