"""Read one feature of a store."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
from zlib_ng import zlib_ng

from reelqa.store.block_cache import Block, BlockCache, evict_blocks, read_ahead, start_downloads
from reelqa.store.catalog import Catalog, Entry, combine_checksums
from reelqa.store.clip_aliases import find_clip_aliases
from reelqa.store.layout import Layout, Rows, split_values
from reelqa.store.zarr_format import (
    INDEX_GROUP,
    CorruptStoreError,
    get_file_size,
    get_shard_name,
    read_elements,
    read_group_if_valid,
)
from reelqa.util.errors import ReelqaError
from reelqa.util.files import create_temporary_directory, hash_json
from reelqa.util.object_storage import Location, ObjectPath

T = TypeVar("T")

BLOCK_BYTES = 8 * 2**20
BACKUP_RECORD = f"{INDEX_GROUP}/record"
"""A copy of the feature's own record, from which a repair restores it."""
_CHECK_BYTES = 2**19  # small enough to be still in the processor's cache when it is checksummed
_REMOTE_READ_BYTES = 32 * 2**20  # large enough for many concurrent requests
_TEMPORARY_CACHE_BYTES = 2**30


def hash_settings(record: dict[str, Any]) -> str:
    return hash_json([record["settings"], record["layout"]])


def read_record(directory: Location) -> dict[str, Any] | None:
    """A feature's settings, layout and provenance, unless they are lost or altered."""
    record = read_group_if_valid(directory)
    if not {"settings", "layout", "settings_hash"} <= record.keys():
        return None
    return record if hash_settings(record) == record["settings_hash"] else None


class _SharedFlags:
    """One flag for each clip, in memory that the processes started from this one share.

    Data loader workers restart for every epoch. Without this, each would check every clip again.
    """

    def __init__(self, clips: Iterable[str]) -> None:
        from multiprocessing.sharedctypes import RawArray

        self._indices = {clip: position for position, clip in enumerate(clips)}
        self._flags: MutableSequence[int] = RawArray("B", len(self._indices))

    def __contains__(self, clip: str) -> bool:
        return bool(self._flags[self._indices[clip]])

    def add(self, clip: str) -> None:
        self._flags[self._indices[clip]] = 1

    def __getstate__(self) -> dict[str, Any]:
        from multiprocessing.context import get_spawning_popen

        if get_spawning_popen():
            return vars(self)
        # Shared memory passes only to a child as it starts. Any other pickle gets a copy.
        return {**vars(self), "_flags": bytearray(self._flags)}


class Feature:
    """The clips of one feature as they were when first looked up. Row ranges are half-open.

    The first read of any part of a clip checks the whole clip against its checksum.
    """

    def __init__(self, directory: Location, record: dict[str, Any] | None = None) -> None:
        self.directory = directory
        self._directory_string = str(directory)  # formatting a Path would slow every read
        self.name = directory.name
        record = record or read_record(directory)
        if record is None:
            raise ReelqaError(
                f"the settings in {directory}/zarr.json are lost or altered; run `reelqa verify "
                f"STORE --repair`, or make the feature again with --replace-feature {self.name}"
            )
        self.record = record
        self.cache = BlockCache.from_environment() if isinstance(directory, ObjectPath) else None
        """Holds the downloaded rows of a remote feature."""
        self._checked: set[str] = set()
        self._shared_checked: _SharedFlags | None = None
        self.settings: dict[str, Any] = record["settings"]
        self.settings_hash: str = record["settings_hash"]
        self.layout = Layout.from_json(record["layout"])
        self._shards = {name: get_shard_name(name, c) for name, c in self.layout.arrays.items()}

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog.load(self.directory, self.settings_hash)

    @property
    def width(self) -> int:
        return self.layout.columns["values"].shape[-1]

    def __contains__(self, clip: object) -> bool:
        """Whether exactly this name is stored. `stored_name` knows the other spellings."""
        return clip in self.catalog.entries

    def clips(self) -> list[str]:
        return sorted(self.catalog.entries)

    def stored_name(self, clip: str) -> str:
        """Return a clip's stored name, given a name with or without its file's extension."""
        if clip in self.catalog.entries:
            return clip
        names = find_clip_aliases(str(clip), self.catalog.entries)
        if len(names) > 1:
            raise ReelqaError(f"{clip!r} could be {' or '.join(names)} in {self.directory}")
        if not names:
            raise ReelqaError(f"{self.directory} holds no clip named {clip!r}")
        return names[0]

    def entry(self, clip: str) -> Entry:
        try:
            return self.catalog.entries[clip]
        except KeyError:
            pass
        return self.catalog.entries[self.stored_name(clip)]

    def get_row_count(self, clip: str) -> int:
        entry = self.entry(clip)
        return entry.stop - entry.start

    def times(self, clip: str) -> np.ndarray:
        """Return each row's time in seconds."""
        if not self.layout.timed:
            raise ReelqaError(f"the rows of {self.directory} have no times; read whole clips")
        return self._read(clip, "times", 0, self.get_row_count(clip))

    def rows_between(
        self, clip: str, start_seconds: float | None, stop_seconds: float | None
    ) -> tuple[int, int]:
        """Return the range of rows with start_seconds <= time < stop_seconds; None is no bound.

        For rows with intervals, it is the shortest range that holds all that overlap the span.
        """
        count = self.get_row_count(clip)
        if start_seconds is None and stop_seconds is None:
            return 0, count
        if start_seconds != start_seconds or stop_seconds != stop_seconds:
            raise ReelqaError(f"a time in the span of {clip!r} is NaN; use None for no bound")
        if self.layout.intervals:
            overlapping = self._find_overlapping_rows(clip, start_seconds, stop_seconds)
            return (overlapping[0], overlapping[-1] + 1) if overlapping else (0, 0)
        low = -math.inf if start_seconds is None else start_seconds
        high = math.inf if stop_seconds is None else stop_seconds
        if fps := self.layout.fps:
            start = _count_rows_before(low, fps, count)
            stop = _count_rows_before(high, fps, count)
        else:
            start, stop = self.times(clip).searchsorted([low, high]).tolist()
        return start, stop if stop > start else start

    def cues(
        self, clip: str, start_seconds: float | None = None, stop_seconds: float | None = None
    ) -> list[tuple[float, float, str]]:
        """Return (start_seconds, end_seconds, text) for each row that overlaps the span."""
        if not self.layout.intervals:
            raise ReelqaError(f"the rows of {self.directory} have no intervals")
        start, stop = self.rows_between(clip, start_seconds, stop_seconds)
        rows = self.rows(clip, start, stop, ["times", "ends"])
        texts = self.values(clip, start, stop)
        result = list(zip(rows["times"].tolist(), rows["ends"].tolist(), texts, strict=True))
        return [
            result[row - start]
            for row in self._find_overlapping_rows(clip, start_seconds, stop_seconds)
        ]

    def _find_overlapping_rows(
        self, clip: str, start_seconds: float | None, stop_seconds: float | None
    ) -> list[int]:
        low = -np.inf if start_seconds is None else start_seconds
        high = np.inf if stop_seconds is None else stop_seconds
        if high <= low:
            return []
        rows = self.rows(clip, arrays=["times", "ends"])
        # A row that lasts no time at all counts where it starts.
        has_not_ended = (rows["ends"] > low) | (rows["times"] >= low)
        return np.flatnonzero(has_not_ended & (rows["times"] < high)).tolist()

    def rows_on_screen(self, clip: str, seconds: Iterable[float]) -> list[int]:
        """Return the row at each time: 0 before the clip, and the row count after its end."""
        count = self.get_row_count(clip)
        fps = self.layout.fps
        if fps:
            # The nearest row, or the one before: rounding in the product then cannot matter.
            nearest = [(time, round(min(max(time * fps, 0), count))) for time in seconds]
            return [row - 1 if row and time < row / fps else row for time, row in nearest]
        times = self.times(clip)
        if not count:
            return [0 for _ in seconds]
        if self.layout.intervals:
            end = self._read(clip, "ends", 0, count).max()
        else:
            mean_gap = (times[-1] - times[0]) / max(1, count - 1)
            end = round(times[-1] + mean_gap, 9)
        return np.searchsorted(np.append(times[1:], end), list(seconds), "right").tolist()

    def values(self, clip: str, start: int = 0, stop: int | None = None) -> Any:
        """Return the main column: an array if dense, else a list of arrays or strings."""
        if self.layout.kind == "dense":
            return self._read(clip, "values", *self._clamp(clip, start, stop))
        return split_values(self.rows(clip, start, stop, ["values"]), self.layout)

    def rows(
        self,
        clip: str,
        start: int = 0,
        stop: int | None = None,
        arrays: Iterable[str] | None = None,
    ) -> Rows:
        """Return the named arrays, or all. Ragged rows come end to end, with their `counts`."""
        extent = items = self._clamp(clip, start, stop)
        result = {}
        if self.layout.kind != "dense":
            result["counts"], items = self._locate_items(clip, *extent)
        for name in self.layout.arrays if arrays is None else arrays:
            if name not in result:
                bounds = items if self.layout.is_item_array(name) else extent
                result[name] = self._read(clip, name, *bounds)
        return result

    def top(self, clip: str, start: int, stop: int | None, count: int) -> np.ndarray:
        """Return the values of the `count` best-scoring items in a row range, best first.

        Only the scores and the chosen items are read.
        """
        _, (low, high) = self._locate_items(clip, *self._clamp(clip, start, stop))
        scores = self._read(clip, "scores", low, high)
        best = (low + np.argsort(-scores, kind="stable")[:count]).tolist()
        selected = [self._read(clip, "values", item, item + 1) for item in best]
        return np.concatenate(selected) if selected else self._read(clip, "values", 0, 0)

    def blocks(self, clip: str, array: str) -> Iterator[np.ndarray]:
        """Yield all of a clip's elements in one array, in blocks of bounded size."""
        self.check(clip)
        count = self.length(clip, array)
        step = max(1, BLOCK_BYTES // self.layout.arrays[array].nbytes)
        for start in range(0, count, step):
            yield self._read(clip, array, start, min(start + step, count))

    def length(self, clip: str, array: str) -> int:
        """Return how many elements a clip has in one array: its rows, or its items."""
        start, stop = self.entry(clip).get_extent(self.layout.is_item_array(array))
        return stop - start

    def unchecked_blocks(
        self, entry: Entry, array: str, most_bytes: int = BLOCK_BYTES
    ) -> Iterator[np.ndarray]:
        """Yield one entry's elements as stored, for callers that verify the checksum."""
        column = self.layout.arrays[array]
        start, stop = entry.get_extent(self.layout.is_item_array(array))
        read = self.cache.read_elements if self.cache else read_elements
        step = max(1, (_REMOTE_READ_BYTES if self.cache else most_bytes) // column.nbytes)
        for low in range(start, stop, step):
            yield read(self.get_shard_path(entry.part, array), column, low, min(low + step, stop))

    def compute_checksum(self, entry: Entry) -> int:
        checksums = []
        for array in self.layout.arrays:
            checksum = 0
            for block in self.unchecked_blocks(entry, array, _CHECK_BYTES):
                checksum = zlib_ng.crc32(block.data, checksum)
            checksums.append(checksum)
        return combine_checksums(checksums)

    def _compute_checksum_with_retry(self, entry: Entry) -> int:
        """A mismatch in a remote clip may be the cache's fault, so it is downloaded again."""
        if self.cache:
            blocks = self._list_entry_blocks(entry)
            start_downloads(blocks[: self.cache.read_ahead_block_count])
            if self.compute_checksum(entry) == entry.checksum:
                return entry.checksum
            evict_blocks(blocks)
        return self.compute_checksum(entry)

    def check(self, clip: str) -> None:
        """Raise unless the clip matches its checksum. Only the first call for a clip reads it."""
        shared = self._shared_checked
        name = self.stored_name(clip)
        while clip not in self._checked and (shared is None or name not in shared):
            entry = self.entry(name)
            try:
                checksum = self._compute_checksum_with_retry(entry)
            except FileNotFoundError as error:
                self._follow_merges(name, error.filename)
                continue
            if checksum != entry.checksum:
                cause = f"holds rows for {name!r} that do not match their checksum"
                raise CorruptStoreError(self.directory / entry.part, cause)
            break
        self._checked.add(clip)
        if shared is not None:
            shared.add(name)

    def list_blocks(self, clip: str, start: int = 0, stop: int | None = None) -> list[Block]:
        """Return the remote blocks that these rows need, or all of an unchecked clip's."""
        entry = self.entry(clip)
        shared = self._shared_checked
        is_checked = clip in self._checked or (shared and self.stored_name(clip) in shared)
        return self._list_entry_blocks(entry, slice(start, stop) if is_checked else slice(None))

    def _list_entry_blocks(self, entry: Entry, rows: slice = slice(None)) -> list[Block]:
        """The extent of the items is estimated, as if every row had the same number."""
        row_count = entry.stop - entry.start
        if self.cache is None or not row_count:
            return []
        start, stop, _ = rows.indices(row_count)
        blocks = []
        for array, column in self.layout.arrays.items():
            first, last = entry.get_extent(self.layout.is_item_array(array))
            start_byte = (first + (last - first) * start // row_count) * column.nbytes
            stop_byte = (first + (last - first) * stop // row_count) * column.nbytes
            shard = self.get_shard_path(entry.part, array)
            blocks += self.cache.list_blocks(shard, start_byte, stop_byte)
        return blocks

    def iterate_prefetched(
        self, items: Iterable[T], get_clip: Callable[[T], str] = str
    ) -> Iterator[T]:
        """Yield `items`, which are clips by default, while a remote feature downloads ahead."""
        return self._read_ahead(items, lambda item: self.entry(get_clip(item)))

    def iterate_entries(self, entries: Iterable[tuple[str, Entry]]) -> Iterator[tuple[str, Entry]]:
        """Prefetch and yield (clip, entry) pairs, which the catalog need not hold."""
        return self._read_ahead(entries, itemgetter(1))

    def _read_ahead(self, items: Iterable[T], get_entry: Callable[[T], Entry]) -> Iterator[T]:
        if self.cache is None:
            return iter(items)
        block_count = self.cache.read_ahead_block_count
        return read_ahead(items, lambda item: self._list_entry_blocks(get_entry(item)), block_count)

    @contextmanager
    def bypass_cache(self) -> Iterator[None]:
        """Read a remote feature through an empty temporary cache, so from the server itself."""
        shared_cache = self.cache
        with ExitStack() as stack:
            if shared_cache:
                directory = stack.enter_context(create_temporary_directory())
                self.cache = BlockCache(str(directory), _TEMPORARY_CACHE_BYTES)
                stack.callback(setattr, self, "cache", shared_cache)
            yield

    def require_present(self, clips: Iterable[str]) -> None:
        """Prepare to read these clips: raise now if a shard that they need is missing or short.

        Processes that start after this call share what they have checked with this one.
        """
        for shard in self.absent({clip: self.entry(clip) for clip in clips}).values():
            raise CorruptStoreError(shard, "is missing or cut short")
        if self._shared_checked is None:
            self._shared_checked = _SharedFlags(self.catalog.entries)

    def absent(self, entries: Mapping[str, Entry]) -> dict[str, str]:
        """Return the clips whose rows are incomplete, each with a missing or short shard."""
        parts = {entry.part for entry in entries.values()}
        absent = {}
        get_size = self._create_size_lookup()
        for array, column in self.layout.arrays.items():
            stored_counts = {
                part: get_size(self.get_shard_path(part, array)) // column.nbytes for part in parts
            }
            items = self.layout.is_item_array(array)
            for clip, entry in entries.items():
                if (entry.item_stop if items else entry.stop) > stored_counts[entry.part]:
                    absent[clip] = self.get_shard_path(entry.part, array)
        return absent

    def _create_size_lookup(self) -> Callable[[str], int]:
        """A missing shard has size -1, which is too short even for a clip with no rows."""
        if not isinstance(self.directory, ObjectPath):
            return get_file_size
        sizes = {str(path): info.size for path, info in self.directory.list_objects().items()}
        return lambda shard: sizes.get(shard, -1)

    def get_shard_path(self, part: str, array: str) -> str:
        return f"{self._directory_string}/{part}/{self._shards[array]}"

    def _clamp(self, clip: str, start: int, stop: int | None) -> tuple[int, int]:
        start, stop, _ = slice(start, stop).indices(self.get_row_count(clip))
        return start, max(start, stop)

    def _locate_items(self, clip: str, start: int, stop: int) -> tuple[np.ndarray, tuple[int, int]]:
        counts = self._read(clip, "counts", 0, stop)
        return counts[start:], (int(counts[:start].sum()), int(counts.sum()))

    def _read(self, clip: str, array: str, start: int, stop: int) -> np.ndarray:
        """Read elements counted from the clip's first, following the clip through merges."""
        if clip not in self._checked:
            self.check(clip)
        read = self.cache.read_elements if self.cache else read_elements
        while True:
            entry = self.entry(clip)
            first = entry.item_start if self.layout.is_item_array(array) else entry.start
            shard = self.get_shard_path(entry.part, array)
            try:
                return read(shard, self.layout.arrays[array], first + start, first + stop)
            except FileNotFoundError:
                self._follow_merges(clip, shard)

    def _follow_merges(self, clip: str, missing_shard: str) -> None:
        """Find where clips have moved to, and raise if `clip` is nowhere."""
        record = read_record(self.directory)
        if record is None or record["settings_hash"] != self.settings_hash:
            raise ReelqaError(f"{self.directory} was replaced or removed while it was being read")
        before = self.entry(clip)
        # Only entries with the same rows are taken: a reader never sees a clip change under it.
        entries = self.catalog.entries
        for name, moved in Catalog.load(self.directory, self.settings_hash).entries.items():
            if name in entries and moved.checksum == entries[name].checksum:
                entries[name] = moved
        if self.entry(clip) == before:
            raise CorruptStoreError(
                missing_shard, f"is missing, so {clip!r} cannot be read"
            ) from None


def _count_rows_before(seconds: float, fps: float, count: int) -> int:
    position = seconds * fps
    if position <= 0:
        return 0
    if position >= count:
        return count
    nearest = round(position)  # it or the next, so that rounding in the product cannot matter
    return nearest + 1 if nearest < count and nearest / fps < seconds else nearest
