"""Zarr groups and arrays as files on disk, or as objects with the same names.

Every array is one uncompressed shard whose chunks lie in order. Its rows are therefore one run
of bytes: a writer can stream them and roll back a failed clip, and a reader needs one system call.
"""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import google_crc32c
import numpy as np

from reelqa.store.layout import Column
from reelqa.util.errors import ReelqaError
from reelqa.util.files import generate_unique_name, write_bytes_atomically
from reelqa.util.object_storage import Location, ObjectPath, map_concurrently

T = TypeVar("T")
Item = TypeVar("Item")

FORMAT_VERSION = 1
METADATA_FILE = "zarr.json"
INDEX_GROUP = "index"
PART_PREFIX = "part-"
WORK_DIRECTORY = "_work"
QUARANTINE_DIRECTORY = f"{WORK_DIRECTORY}/_set-aside"
RUN_LOG_DIRECTORY = f"{WORK_DIRECTORY}/_runs"
CHUNK_BYTES = 128 * 1024


class CorruptStoreError(ReelqaError):
    """Something that the store should hold is missing or altered."""

    def __init__(self, path: str | Location, cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        path, cause = self.args
        return f"{path} {cause}; run `reelqa verify STORE --repair`, then extract again"


def serialize_group(attributes: dict[str, Any]) -> bytes:
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    return json.dumps(group, default=str).encode()


# In object storage, these stand for the table of a part that is being uploaded or deleted. They
# have the same size, which no real table has, so a listing identifies them.
PENDING_TABLE = serialize_group({"unpublished": "pending"})
REVOKED_TABLE = serialize_group({"unpublished": "revoked"})


def write_group(directory: Location, attributes: dict[str, Any]) -> None:
    write_bytes_atomically(directory / METADATA_FILE, serialize_group(attributes))


def map_reads(location: Location, read: Callable[[Item], T], items: Iterable[Item]) -> Iterable[T]:
    """Like `map`, but concurrent if `location` is remote."""
    return map_concurrently(read, items) if isinstance(location, ObjectPath) else map(read, items)


def get_file_size(path: str | Location) -> int:
    """Return the size in bytes, or -1 if there is no such file."""
    if isinstance(path, ObjectPath):
        info = path.find_info()
        return info.size if info else -1
    try:
        return os.path.getsize(path)  # noqa: PTH202 (a Path for each part slows opening a store)
    except (FileNotFoundError, NotADirectoryError):
        return -1


def read_file_range(path: Location, start: int, stop: int) -> bytes:
    """Return bytes [start, stop), or fewer if the file ends before `stop`."""
    if isinstance(path, ObjectPath):
        return bytes(path.read_range(start, stop))
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def parse_group(content: bytes, directory: Location) -> dict[str, Any]:
    try:
        return dict(json.loads(content)["attributes"])
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptStoreError(directory / METADATA_FILE, "is not valid Zarr metadata") from error


def read_group_if_valid(directory: Location) -> dict[str, Any]:
    """A group's attributes, or none if its metadata is missing or unreadable."""
    try:
        return parse_group((directory / METADATA_FILE).read_bytes(), directory)
    except (FileNotFoundError, CorruptStoreError):
        return {}


def remove_directory_atomically(directory: Path, scratch: Path) -> None:
    """Rename a directory into `scratch` before deleting it, so that no reader sees part of it."""
    hidden = scratch / generate_unique_name()
    try:
        directory.rename(hidden)
    except FileNotFoundError:
        return
    shutil.rmtree(hidden, ignore_errors=True)


def get_shard_name(array: str, column: Column) -> str:
    return f"{array}/c.0{'.0' * len(column.shape)}"


def _compute_chunking(column: Column, length: int) -> tuple[int, int]:
    """Return the elements in a chunk and the chunks in the shard."""
    chunk_length = max(1, min(length, CHUNK_BYTES // column.nbytes))
    return chunk_length, math.ceil(length / chunk_length)


def build_array_metadata(column: Column, length: int) -> dict[str, Any]:
    import zarr  # readers do without it, which halves the time `reelqa info` takes

    chunk_length, chunk_count = _compute_chunking(column, length)
    documents: dict[str, Any] = {}
    zarr.create_array(
        zarr.storage.MemoryStore(documents),
        shape=(length, *column.shape),
        dtype=column.dtype,
        chunks=(chunk_length, *column.shape),
        shards=(chunk_length * max(1, chunk_count), *column.shape),
        compressors=None,
        chunk_key_encoding={"name": "default", "separator": "."},
    )
    return dict(json.loads(documents[METADATA_FILE].to_bytes()))


def compute_shard_bytes(column: Column, length: int) -> int:
    """The size of a whole shard: its chunks, 16 bytes of index for each, and a checksum."""
    chunk_length, chunk_count = _compute_chunking(column, length)
    return chunk_length * chunk_count * column.nbytes + 16 * max(1, chunk_count) + 4


def build_shard_footer(column: Column, length: int) -> bytes:
    """What follows the rows in a shard: padding to a whole chunk, then Zarr's chunk index."""
    chunk_length, chunk_count = _compute_chunking(column, length)
    if not chunk_count:
        index = b"\xff" * 16  # Zarr's mark for an absent chunk
    else:
        size = chunk_length * column.nbytes
        index = np.array([(i * size, size) for i in range(chunk_count)], "<u8").tobytes()
    padding = bytes((chunk_length * chunk_count - length) * column.nbytes)
    return padding + index + google_crc32c.value(index).to_bytes(4, "little")


def read_elements(shard: str, column: Column, start: int, stop: int) -> np.ndarray:
    out: Any = np.empty((stop - start, *column.shape), column.dtype)
    descriptor = os.open(shard, os.O_RDONLY)
    try:
        offset = start * column.nbytes
        read_bytes = os.preadv(descriptor, [out], offset)
        while read_bytes < out.nbytes:  # one call reads 2 GiB at most
            extra_bytes = os.preadv(
                descriptor, [out.reshape(-1).view(np.uint8)[read_bytes:]], offset + read_bytes
            )
            if not extra_bytes:
                raise CorruptStoreError(shard, "is cut short")
            read_bytes += extra_bytes
    finally:
        os.close(descriptor)
    return out
