"""Atomic and durable writes, file locks, and content hashes."""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from reelqa.util.errors import LockHeldError, ReelqaError, add_path_to_os_error, require_local_path
from reelqa.util.object_storage import Location, ObjectPath, StorageAccessError

PathLike = str | os.PathLike[str]

NO_LOCKS_VARIABLE = "REELQA_NO_LOCKS"
_LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_STAGING_PREFIX = "reelqa-partial-"
_STAGING_NAME = re.compile(rf"\.?{_STAGING_PREFIX}[0-9a-f]{{12}}")
_ABANDONED_SECONDS = 24 * 3600


def generate_unique_name() -> str:
    return uuid.uuid4().hex[-12:]


def check_output_directory(directory: Location, marker: str, kind: str) -> bool:
    """Return whether `directory` has the `marker` file of a `kind`. Raise if it has other files."""
    if isinstance(directory, Path):
        require_local_path(directory)
    for parent in directory.resolve().parents:
        with suppress(StorageAccessError):  # credentials may be valid only under a prefix
            if (parent / "zarr.json").is_file():
                raise ReelqaError(f"{directory} lies in the store {parent}; name a path outside it")
    # One listing answers both questions, since a concurrent run may be writing the marker.
    names = {child.name for child in directory.iterdir()} if directory.is_dir() else set()
    if marker not in names and (directory.is_file() or any(name[0] != "." for name in names)):
        raise ReelqaError(
            f"{directory} holds other files and is not a {kind}; name a new directory"
        )
    return marker in names


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with add_path_to_os_error(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path, *, hidden: bool = True) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block succeeds.

    The block creates a file or a directory there. The next write into the same directory removes
    what a killed process left. For a path that a user gave, use `outputs.write_output_file`.
    """
    with add_path_to_os_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with create_staging_directory(path, hidden=hidden) as staging:
            temporary = staging / f"content{path.suffix}"
            yield temporary
            fsync_path(temporary)
            temporary.replace(path)
        fsync_path(path.parent)


@contextmanager
def create_staging_directory(path: Path, *, hidden: bool = True) -> Iterator[Path]:
    """Yield a temporary sibling of `path`. A lock file in it marks it as in use."""
    _remove_abandoned_directories(path.parent)
    prefix = f".{_STAGING_PREFIX}" if hidden else _STAGING_PREFIX
    while True:
        directory = path.with_name(prefix + generate_unique_name())
        try:
            directory.mkdir()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        try:
            lock = (directory / "lock").open("ab")
        except FileNotFoundError:
            continue  # another writer removed it as abandoned before it was locked
        try:
            with suppress(OSError):  # without lock support, age identifies abandoned ones
                fcntl.flock(lock, fcntl.LOCK_EX)
            if (directory / "lock").exists():
                yield directory
                return
        finally:
            lock.close()  # first, because NFS cannot remove a directory with an open file
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield an empty directory in TMPDIR. A later call removes it if this process is killed."""
    with create_staging_directory(Path(tempfile.gettempdir(), "content")) as staging:
        (staging / "content").mkdir(mode=0o700)
        yield staging / "content"


def _remove_abandoned_directories(parent: Path) -> None:
    for directory in parent.glob(f"*{_STAGING_PREFIX}*"):
        if not _STAGING_NAME.fullmatch(directory.name) or directory.is_symlink():
            continue
        with suppress(OSError):  # locked, owned by another user, or already removed
            with (directory / "lock").open("ab") as lock:
                if (
                    not _try_to_lock(lock.fileno())
                    and _get_age_seconds(directory) < _ABANDONED_SECONDS
                ):
                    continue
                # Rename under the lock, so that a writer that just created it detects the loss.
                renamed = directory.rename(parent / f".{_STAGING_PREFIX}{generate_unique_name()}")
            shutil.rmtree(renamed)


def _get_age_seconds(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _try_to_lock(descriptor: int) -> bool:
    """Return False if the file system has no locks. Raise BlockingIOError if the lock is held."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _LOCKS_UNSUPPORTED:
            return False
        raise
    return True


def write_json(path: Location, content: Any, indent: int | None = None) -> None:
    write_bytes_atomically(path, json.dumps(content, indent=indent, default=str).encode())


def write_bytes_atomically(path: Location, content: bytes) -> None:
    if isinstance(path, ObjectPath):
        path.write_bytes(content)
        return
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def normalize_json(content: Any) -> Any:
    """Return `content` as it would read back from JSON, for comparison with what was stored."""
    return json.loads(json.dumps(content, default=str))


def hash_json(content: Any) -> str:
    return hash_bytes(json.dumps(content, sort_keys=True).encode())


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def acquire_lock(lock_file: Path, description: str) -> Iterator[None]:
    """Hold an exclusive flock, which the kernel releases even if this process is killed."""
    require_local_path(lock_file.parent)
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    with lock_file.open("ab") as lock:
        try:
            is_locked = _try_to_lock(lock.fileno())
        except BlockingIOError:
            raise LockHeldError(
                f"another run is writing {description}; wait for it, or stop it"
            ) from None
        if not is_locked and not os.environ.get(NO_LOCKS_VARIABLE):
            raise ReelqaError(
                f"the file system of {lock_file.parent} has no locks (flock), so two runs could "
                f"write {description} at once. Use another file system, or mount it with locks (on "
                f"Lustre, -o flock). If only one run will write, set {NO_LOCKS_VARIABLE}=1"
            )
        try:
            yield
        finally:
            if is_locked:  # closing is not enough, since a forked child may share the descriptor
                fcntl.flock(lock, fcntl.LOCK_UN)
