"""Write one part: stream clips into hidden shards, then publish them atomically."""

import os
import shutil
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

from reelqa.store.catalog import Entry, Source, add_integrity_hash, combine_checksums, to_table
from reelqa.store.layout import Column, Layout, Rows, cast_rows
from reelqa.store.lease import LeaseToken
from reelqa.store.object_backend import upload_part
from reelqa.store.zarr_format import (
    METADATA_FILE,
    PART_PREFIX,
    build_array_metadata,
    build_shard_footer,
    get_shard_name,
    serialize_group,
    write_group,
)
from reelqa.util.errors import ClipError, add_path_to_os_error
from reelqa.util.files import (
    create_temporary_directory,
    fsync_path,
    generate_unique_name,
    write_json,
)
from reelqa.util.object_storage import Location, ObjectPath

NO_SOURCE = Source()


@dataclass(frozen=True)
class Destination:
    """All that a process needs in order to add parts to a feature."""

    directory: Location
    scratch_directory: Path | None
    """None for object storage, where each process stages its parts in its own TMPDIR."""
    layout: Layout
    settings_hash: str
    generation: int
    lease_token: LeaseToken | None = None


class _ShardWriter:
    """An append-only file of elements that can roll back to its last commit."""

    def __init__(self, path: Path, column: Column) -> None:
        path.parent.mkdir()
        self.path = path
        self.column = column
        # Unbuffered, so that a full disk fails the clip being written and not an earlier one.
        self.file = path.open("xb", buffering=0)
        self.length = self.committed = self.checksum = 0

    def append(self, elements: np.ndarray) -> None:
        data = elements.reshape(-1).view(np.uint8).data
        self._write(data)
        self.checksum = zlib_ng.crc32(data, self.checksum)
        self.length += len(elements)

    def _write(self, data: memoryview) -> None:
        with add_path_to_os_error(self.path):
            while data:
                data = data[self.file.write(data) :]

    def commit(self) -> None:
        self.committed = self.length
        self.checksum = 0

    def roll_back(self) -> None:
        self.file.seek(self.committed * self.column.nbytes)
        self.file.truncate()
        self.length = self.committed
        self.checksum = 0

    def finish(self) -> None:
        self._write(memoryview(build_shard_footer(self.column, self.length)))
        with add_path_to_os_error(self.path):
            os.fsync(self.file.fileno())
        write_json(
            self.path.with_name(METADATA_FILE), build_array_metadata(self.column, self.length)
        )


class PartWriter:
    """A writer of one part. For each clip, call `append`, and then `commit` or `roll_back`.

    Leaving the `with` block publishes the committed clips, even on an error.
    """

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self.name = PART_PREFIX + generate_unique_name()
        self.entries: dict[str, Entry] = {}
        self._stack = ExitStack()
        scratch = destination.scratch_directory
        self._staging = (
            scratch or self._stack.enter_context(create_temporary_directory())
        ) / self.name
        self._staging.mkdir()
        self._shards = {
            name: _ShardWriter(self._staging / get_shard_name(name, column), column)
            for name, column in destination.layout.arrays.items()
        }

    @property
    def nbytes(self) -> int:
        return sum(shard.length * shard.column.nbytes for shard in self._shards.values())

    def append(self, rows: Rows) -> None:
        destination = self.destination
        for name, elements in cast_rows(
            rows, destination.layout, destination.directory.name
        ).items():
            self.append_array(name, elements)

    def append_array(self, name: str, elements: np.ndarray) -> None:
        """Add elements that already have the array's type and shape."""
        self._shards[name].append(elements)

    def checksum(self) -> int:
        """Return the checksum of what has been appended since the last commit."""
        return combine_checksums(shard.checksum for shard in self._shards.values())

    def _get_uncommitted_extent(self, *, items: bool) -> tuple[int, int]:
        """The extent of the rows, or of the items, that were appended since the last commit."""
        extents = {
            (shard.committed, shard.length)
            for name, shard in self._shards.items()
            if self.destination.layout.is_item_array(name) == items
        }
        if len(extents) > 1:
            raise ClipError(f"the arrays of {self.destination.directory.name} differ in length")
        return extents.pop() if extents else (0, 0)

    def commit(
        self,
        clip: str,
        source: Source = NO_SOURCE,
        generation: int | None = None,
        *,
        note: str = "",
        duration_seconds: float = 0.0,
    ) -> Entry:
        """Make what was appended, which may be nothing, the rows of `clip`.

        `note` is kept with the clip, and `reelqa info` shows it.
        """
        start, stop = self._get_uncommitted_extent(items=False)
        item_start, item_stop = self._get_uncommitted_extent(items=True)
        if generation is None:
            generation = self.destination.generation
        checksum = self.checksum()
        extents = start, stop, item_start, item_stop
        entry = Entry(self.name, *extents, checksum, generation, *source, note, duration_seconds)
        for shard in self._shards.values():
            shard.commit()
        self.entries[clip] = entry
        return entry

    def roll_back(self) -> None:
        for shard in self._shards.values():
            shard.roll_back()

    def publish(self) -> None:
        self.roll_back()
        for shard in self._shards.values():
            shard.finish()
        table = {"settings_hash": self.destination.settings_hash, **to_table(self.entries)}
        table = add_integrity_hash(table)
        part = self.destination.directory / self.name
        if isinstance(part, ObjectPath):
            assert self.destination.lease_token
            upload_part(self._staging, part, serialize_group(table), self.destination.lease_token)
            return
        write_group(self._staging, table)
        for shard in self._shards.values():
            shard.path.stat()  # fails if a later run has removed this run's scratch directory
        self._staging.rename(part)
        fsync_path(part.parent)

    def __enter__(self) -> "PartWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            if self.entries:
                self.publish()
        finally:
            for shard in self._shards.values():
                with suppress(OSError):
                    shard.file.close()
            shutil.rmtree(self._staging, ignore_errors=True)
            self._stack.close()
