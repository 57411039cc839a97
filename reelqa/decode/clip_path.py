"""The path of a clip: a local path, or a URL whose object is read by byte ranges."""

import errno
import io
import os
import re
import threading
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Literal, NamedTuple

from reelqa.util.files import PathLike
from reelqa.util.object_storage import (
    MAX_CONCURRENT_REQUESTS,
    ObjectInfo,
    ObjectPath,
    VersionConflictError,
    map_concurrently,
    parse_location,
)
from reelqa.util.prefetch import map_with_prefetch

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK_BYTES = 2**18
_MAX_READ_AHEAD_BLOCKS = 32
_CACHED_BLOCK_COUNT = 64
_DOWNLOAD_THREAD_COUNT = 16
_MIN_LISTED_CLIPS = 100  # from this many clips under one prefix, a listing replaces their HEADs
_NANOSECONDS = 10**9
_URL_PATTERN = re.compile(r"((?:s3|gs|az):/+[^/]*)(.*)", re.IGNORECASE | re.DOTALL)


class ObjectStatus(NamedTuple):
    """The fields of `os.stat_result` that an object has."""

    st_size: int
    st_mtime_ns: int


class _BlockCache:
    """The most recently used blocks of a clip's objects, by key and block index."""

    def __init__(self) -> None:
        self.capacity = _CACHED_BLOCK_COUNT
        self._blocks: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def find_block(self, key: str, index: int) -> bytes | None:
        with self._lock:
            if (key, index) in self._blocks:
                self._blocks.move_to_end((key, index))
            return self._blocks.get((key, index))

    def add_blocks(self, key: str, first_index: int, content: memoryview) -> None:
        with self._lock:
            for index, offset in enumerate(range(0, len(content), BLOCK_BYTES), first_index):
                self._blocks[key, index] = bytes(content[offset : offset + BLOCK_BYTES])
            while len(self._blocks) > self.capacity:
                self._blocks.popitem(last=False)


class RemoteClip(ObjectPath):
    """One version of an object, or of a prefix of frames, with the reading methods of `Path`.

    Metadata is requested once. Each read then requires that ETag, so that an object that is
    replaced meanwhile fails, and never gives a mixture of two versions.
    """

    def __init__(self, path: ObjectPath, cache: _BlockCache | None = None) -> None:
        super().__init__(path.scheme, path.bucket, path.key)
        self._cache = cache or _BlockCache()
        self._info: ObjectInfo | None = None
        self._is_info_loaded = False
        self._entries: dict[str, ObjectInfo | None] | None = None

    def __truediv__(self, name: str | PurePosixPath) -> "RemoteClip":
        child = RemoteClip(super().__truediv__(name), self._cache)
        if self._entries is not None:
            child.set_info(self._entries.get(str(name)))
        return child

    def set_info(self, info: ObjectInfo | None) -> None:
        """Take the metadata from a listing. None means that there is no object of this name."""
        self._info = info
        self._is_info_loaded = True

    def find_info(self) -> ObjectInfo | None:
        if not self._is_info_loaded:
            self.set_info(super().find_info())
        return self._info

    def list_entries(self) -> dict[str, ObjectInfo | None]:
        """Return the names directly under this prefix. Those of prefixes map to None."""
        if self._entries is None:
            prefixes, objects = self.list_children()
            entries: dict[str, ObjectInfo | None] = {path.name: objects[path] for path in objects}
            self._entries = entries | dict.fromkeys(prefix.name for prefix in prefixes)
        return self._entries

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_dir(self) -> bool:
        info = self.find_info()  # some servers have an empty object for each directory
        return not (info and info.size) and bool(self.list_entries())

    def get_etag(self) -> str:
        """Azure quotes an ETag in a header, but not in a listing."""
        return (self._require_info().version.etag or "").strip('"')

    def _require_info(self) -> ObjectInfo:
        info = self.find_info()
        if info is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return info

    def stat(self) -> ObjectStatus:
        """Dates have whole seconds, so the nanoseconds are a checksum of the name and the ETag."""
        info = self._require_info()
        nanoseconds = zlib.crc32(f"{self.name} {self.get_etag()}".encode()) % _NANOSECONDS
        return ObjectStatus(info.size, int(info.modified_seconds) * _NANOSECONDS + nanoseconds)

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(_RangeReader(self))

    def read_bytes(self) -> bytes:
        block_count = self._count_blocks()
        return b"".join(self.read_block(index, block_count) for index in range(block_count))

    def _count_blocks(self) -> int:
        return -(-self._require_info().size // BLOCK_BYTES)

    def download(self, files: list["RemoteClip"]) -> None:
        """Fetch `files`, which are this object or its frames, and keep them in memory."""
        self._cache.capacity += sum(file._count_blocks() for file in files)
        for _ in map_with_prefetch(RemoteClip.read_bytes, files, _DOWNLOAD_THREAD_COUNT):
            pass

    def read_block(self, index: int, block_count: int) -> bytes:
        """Return a block. If it is not cached, fetch up to `block_count` blocks from it on."""
        if block := self._cache.find_block(self.key, index):
            return block
        info = self._require_info()
        start = index * BLOCK_BYTES
        stop = min(info.size, start + min(block_count, self._cache.capacity) * BLOCK_BYTES)
        try:
            content = self.read_range(start, stop, etag=info.version.etag)
        except VersionConflictError:
            content = memoryview(b"")
        if len(content) != stop - start:
            raise OSError(errno.ESTALE, "it changed during the run")
        self._cache.add_blocks(self.key, index, content)
        return bytes(content[:BLOCK_BYTES])


class _RangeReader(io.RawIOBase):
    """Requests grow while reading is sequential, and shrink to one block after a seek."""

    def __init__(self, clip: RemoteClip) -> None:
        self.name = str(clip)
        self._clip = clip
        self._size = clip.stat().st_size
        self._offset = 0
        self._sequential_bytes = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._size}[whence]
        offset = max(0, origin + offset)
        if abs(offset - self._offset) > BLOCK_BYTES:
            self._sequential_bytes = 0
        self._offset = offset
        return offset

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._offset >= self._size:
            return 0
        index, start = divmod(self._offset, BLOCK_BYTES)
        block_count = min(1 + self._sequential_bytes // (2 * BLOCK_BYTES), _MAX_READ_AHEAD_BLOCKS)
        # After an error FFmpeg reads again, and must not wait out a second retry timeout.
        size, self._size = self._size, 0
        block = self._clip.read_block(index, block_count)
        self._size = size
        target = memoryview(buffer)
        content = block[start : start + len(target)]
        target[: len(content)] = content
        self._offset += len(content)
        self._sequential_bytes += len(content)
        return len(content)


ClipPath = Path | RemoteClip
ClipLike = PathLike | ObjectPath


def to_clip_path(clip: ClipLike) -> ClipPath:
    """Return a `RemoteClip` for an s3://, gs:// or az:// URL, and otherwise a `Path`."""
    if isinstance(clip, RemoteClip):
        return clip
    if isinstance(clip, ObjectPath):
        return RemoteClip(clip)
    match = _URL_PATTERN.fullmatch(os.fspath(clip))
    if not match:
        return Path(clip)
    # The key is not validated as a user's URL is: a listed name may resemble a query.
    bucket = parse_location(match[1])
    assert isinstance(bucket, ObjectPath)
    return RemoteClip(bucket / match[2])


def is_clip_url(clip: str) -> bool:
    return bool(_URL_PATTERN.fullmatch(clip))


def iterate_clip_paths(clips: Iterable[ClipLike]) -> Iterator[ClipPath]:
    """Like mapping `to_clip_path`, but load the objects' metadata in few, concurrent requests."""
    paths = list(map(to_clip_path, clips))
    clips_by_parent = defaultdict(list)
    for path in paths:
        if isinstance(path, RemoteClip):
            clips_by_parent[path.parent].append(path)
    listed_parents = [p for p, group in clips_by_parent.items() if len(group) >= _MIN_LISTED_CLIPS]
    for parent in listed_parents:
        entries = RemoteClip(parent).list_entries()
        for clip in clips_by_parent.pop(parent):
            clip.set_info(entries.get(clip.name))
    unlisted_clips = [clip for group in clips_by_parent.values() for clip in group]
    map_concurrently(RemoteClip.find_info, unlisted_clips)
    if not listed_parents and not unlisted_clips:
        return iter(paths)
    # The listings of millions of frames do not fit in memory, so no yielded path is retained.
    paths.reverse()
    pending = (paths.pop() for _ in range(len(paths)))
    return map_with_prefetch(_load_listing, pending, MAX_CONCURRENT_REQUESTS)


def _load_listing(path: ClipPath) -> ClipPath:
    path.is_dir()
    return path


def list_names(directory: ClipPath) -> Iterable[str]:
    if isinstance(directory, RemoteClip):
        return directory.list_entries()
    return os.listdir(directory)  # noqa: PTH208 - names, not Path objects
