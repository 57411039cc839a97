"""The checksums of a checkpoint's files, which are cached until a file changes.

Hashing runs at about 1 GB/s, so a large model would otherwise delay every command by minutes.
"""

import re
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from reelqa.util.cache_directory import get_cache_directory
from reelqa.util.files import atomic_write, hash_file, hash_json
from reelqa.util.process_resources import get_core_count

_MIN_CACHED_BYTES = 2**26
_TIMESTAMP_RESOLUTION_SECONDS = 2
"""On the coarsest file systems, a second write within this time leaves the timestamps unchanged."""
_SHA256 = re.compile(r"[0-9a-f]{64}")


def hash_weight_files(paths: Collection[Path]) -> dict[Path, str]:
    """Return the SHA-256 of each file."""
    with ThreadPoolExecutor(get_core_count()) as executor:
        return dict(zip(paths, executor.map(_hash_with_cache, paths), strict=True))


def _hash_with_cache(path: Path) -> str:
    stat = path.stat()
    is_recent = time.time() - stat.st_ctime < _TIMESTAMP_RESOLUTION_SECONDS
    if stat.st_size < _MIN_CACHED_BYTES or is_recent:
        return hash_file(path)
    # Every write changes st_ctime, which `cp -p`, rsync and `touch` cannot restore.
    key = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    entry = get_cache_directory() / "checksums" / hash_json(key)
    with suppress(OSError, UnicodeError):
        if _SHA256.fullmatch(checksum := entry.read_text()):
            return checksum
    checksum = hash_file(path)
    with suppress(OSError), atomic_write(entry) as temporary:  # the cache may be read-only
        temporary.write_text(checksum)
    return checksum
