"""Read remote shards through a bounded cache of blocks on the local disk.

A part never changes and its name is random, so a cached block needs no revalidation. Every
process of a user shares the cache, and the least recently used blocks are evicted.
"""

import fcntl
import logging
import os
import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from reelqa.store.layout import Column
from reelqa.store.zarr_format import CorruptStoreError
from reelqa.util.files import generate_unique_name, hash_bytes
from reelqa.util.object_storage import (
    MAX_CONCURRENT_REQUESTS,
    ObjectPath,
    get_positive_variable,
    parse_location,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")

DIRECTORY_VARIABLE = "REELQA_CACHE_DIR"
SIZE_VARIABLE = "REELQA_CACHE_GB"
CACHE_BLOCK_BYTES = 2**20
_DEFAULT_SIZE_GB = 50
_EVICTION_TARGET = 0.9  # of the limit, so that the directory is not scanned for every block
_MAX_READ_AHEAD_BYTES = 2**30
_USAGE_FILE = "usage"
_BLOCK_SUFFIX = ".block"


class Block(NamedTuple):
    cache: "BlockCache"
    shard: str
    """The shard's URL."""
    number: int

    @property
    def path(self) -> str:
        return f"{self.cache.directory}/{_hash_url(self.shard)}-{self.number}{_BLOCK_SUFFIX}"


@dataclass(frozen=True)
class BlockCache:
    directory: str
    max_bytes: int

    @classmethod
    def from_environment(cls) -> "BlockCache":
        user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        root = Path(os.environ.get(DIRECTORY_VARIABLE) or Path(user_cache, "reelqa"))
        size_gb = get_positive_variable(SIZE_VARIABLE, _DEFAULT_SIZE_GB)
        return cls(str(root.absolute() / "blocks"), int(size_gb * 1e9))

    @property
    def read_ahead_block_count(self) -> int:
        """Few enough that no block is evicted before it is read."""
        return max(1, min(self.max_bytes // 4, _MAX_READ_AHEAD_BYTES) // CACHE_BLOCK_BYTES)

    def list_blocks(self, shard: str, start: int, stop: int) -> list[Block]:
        """The blocks that hold the bytes [start, stop) of a shard."""
        numbers = range(start // CACHE_BLOCK_BYTES, (stop - 1) // CACHE_BLOCK_BYTES + 1)
        return [Block(self, shard, number) for number in numbers] if stop > start else []

    def read_elements(self, shard: str, column: Column, start: int, stop: int) -> np.ndarray:
        """Read as `zarr_format.read_elements` does. The missing blocks download concurrently."""
        elements = np.empty((stop - start, *column.shape), column.dtype)
        remaining = elements.reshape(-1).view(np.uint8).data
        offset = start * column.nbytes % CACHE_BLOCK_BYTES
        misses = []
        for block in self.list_blocks(shard, start * column.nbytes, stop * column.nbytes):
            target = remaining[: CACHE_BLOCK_BYTES - offset]
            if not _read_cached_block(block, offset, target):
                misses.append((block, _downloads.submit(block), offset, target))
            remaining = remaining[len(target) :]
            offset = 0
        for block, download, offset, target in misses:
            try:
                content = download.result()
            except CancelledError:  # by a read-ahead that has ended
                content = _download_block(block)
            if len(content) < offset + len(target):
                evict_blocks([block])
                raise CorruptStoreError(shard, "is cut short")
            target[:] = content[offset : offset + len(target)]
        return elements

    def add_block(self, block: Block, content: memoryview) -> None:
        """Cache `content`. The usage file is a lock, and counts the bytes of all processes."""
        Path(self.directory).mkdir(mode=0o700, parents=True, exist_ok=True)
        usage_path = Path(self.directory, _USAGE_FILE)
        with os.fdopen(os.open(usage_path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as usage_file:
            with suppress(OSError):  # without locks the count is approximate until an eviction
                fcntl.flock(usage_file, fcntl.LOCK_EX)
            try:
                used_bytes = int.from_bytes(usage_file.read(8), "little")
                # Leave half of the free space to checkpoints and other programs.
                free_bytes = shutil.disk_usage(self.directory).free
                limit = min(self.max_bytes, (used_bytes + free_bytes) // 2)
                if used_bytes + len(content) > limit:
                    used_bytes = self._evict_oldest_blocks(
                        int(limit * _EVICTION_TARGET) - len(content)
                    )
                if used_bytes + len(content) > limit:
                    return
                usage_file.seek(0)
                usage_file.write((used_bytes + len(content)).to_bytes(8, "little"))
                temporary = Path(self.directory, generate_unique_name() + _BLOCK_SUFFIX)
                temporary.write_bytes(content)
                temporary.replace(block.path)
            finally:
                with suppress(OSError):  # closing is not enough if a forked child shares the file
                    fcntl.flock(usage_file, fcntl.LOCK_UN)

    def _evict_oldest_blocks(self, target_bytes: int) -> int:
        """Delete blocks until at most `target_bytes` remain, and return how many bytes do."""
        with os.scandir(self.directory) as entries:
            stats = {e.path: e.stat() for e in entries if e.name.endswith(_BLOCK_SUFFIX)}
        used_bytes = sum(stat.st_size for stat in stats.values())
        for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns):
            if used_bytes <= target_bytes:
                break
            Path(path).unlink(missing_ok=True)
            used_bytes -= stats[path].st_size
        return used_bytes


class _Downloads:
    """This process's downloads. Concurrent readers of one block share one request."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._executor = ThreadPoolExecutor(2 * MAX_CONCURRENT_REQUESTS)
        self._pending: dict[Block, Future[memoryview]] = {}
        self._lock = threading.Lock()

    def submit(self, block: Block) -> Future[memoryview]:
        with self._lock:
            download = self._pending.get(block)
            if download is None:
                download = self._pending[block] = self._executor.submit(_download_block, block)
                download.add_done_callback(lambda _: self._pending.pop(block, None))
            return download

    def find_pending(self, block: Block) -> Future[memoryview] | None:
        return self._pending.get(block)


_downloads = _Downloads()
_hash_url = lru_cache(2**16)(lambda url: hash_bytes(url.encode()))


def _read_cached_block(block: Block, offset: int, target: memoryview) -> bool:
    """Fill `target`. Return False if the block is not cached, or a crash has truncated it."""
    try:
        descriptor = os.open(block.path, os.O_RDONLY)
    except OSError:
        return False
    try:
        is_complete = os.preadv(descriptor, [target], offset) == len(target)
    finally:
        os.close(descriptor)
    if not is_complete:
        evict_blocks([block])
    return is_complete


def _download_block(block: Block) -> memoryview:
    with suppress(OSError):  # it may have arrived while this download was queued
        return memoryview(Path(block.path).read_bytes())
    shard = parse_location(block.shard)
    assert isinstance(shard, ObjectPath)
    start = block.number * CACHE_BLOCK_BYTES
    content = shard.read_range(start, start + CACHE_BLOCK_BYTES)
    try:
        block.cache.add_block(block, content)
    except OSError as error:  # such as a full disk, which need not stop the read
        _warn_of_unusable_cache(block.cache.directory, error.strerror)
    return content


@cache
def _warn_of_unusable_cache(directory: str, cause: str | None) -> None:
    logger.warning("Warning: cannot cache in %s: %s; set %s", directory, cause, DIRECTORY_VARIABLE)


def evict_blocks(blocks: Iterable[Block]) -> None:
    for block in blocks:
        with suppress(OSError):
            Path(block.path).unlink()


def start_downloads(blocks: Iterable[Block]) -> set[Block]:
    """Mark the cached blocks as recently used. Start to download the others, and return them."""
    missing = set()
    for block in blocks:
        try:
            os.utime(block.path)
        except OSError:
            missing.add(block)
            _downloads.submit(block)
    return missing


def read_ahead(
    items: Iterable[T],
    list_blocks: Callable[[T], Iterable[Block]],
    max_block_count: int,
    max_item_count: int = 4096,
) -> Iterator[T]:
    """Yield each item once its blocks are cached, while those of later items download.

    The window ahead of the consumer holds at most `max_item_count` items, and stops growing once
    it has `max_block_count` blocks that were not cached.
    """
    window: deque[tuple[T, set[Block]]] = deque()
    requested: set[Block] = set()

    def wait_for_first_item() -> T:
        item, blocks = window.popleft()
        for download in filter(None, map(_downloads.find_pending, blocks)):
            with suppress(FileNotFoundError, CancelledError):  # the read follows a merged part
                download.result()
        requested.difference_update(blocks)
        return item

    try:
        for item in items:
            blocks = dict.fromkeys(block for block in list_blocks(item) if block not in requested)
            missing = start_downloads(islice(blocks, max_block_count))
            requested.update(missing)
            window.append((item, missing))
            while len(window) > max_item_count or len(requested) >= max_block_count:
                yield wait_for_first_item()
        while window:
            yield wait_for_first_item()
    finally:
        for download in filter(None, map(_downloads.find_pending, requested)):
            download.cancel()
