"""The operations by which a feature's one writer changes it, and their form on a file system."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from reelqa.store.lease import LeaseToken, get_lease_path, read_lease_record
from reelqa.store.replacement import get_outgoing_directory, list_attempt_directories
from reelqa.store.zarr_format import WORK_DIRECTORY, remove_directory_atomically, write_group
from reelqa.util.files import acquire_lock, fsync_path, generate_unique_name
from reelqa.util.object_storage import Location


class StorageBackend(Protocol):
    """Exclusive write access to one feature. A kill in any operation leaves it readable."""

    @property
    def scratch_directory(self) -> Path:
        """An empty local directory, which is removed when the access ends."""

    @property
    def lease_token(self) -> LeaseToken | None:
        """What a worker needs to publish parts in object storage."""

    def stage_feature(self, directory: Location) -> AbstractContextManager[Location]:
        """Yield the directory in which to write the first groups of a new feature."""

    def write_groups(self, groups: Mapping[Location, dict[str, Any]]) -> None:
        """Replace the attributes of each group."""

    def remove_parts(self, parts: Collection[Location]) -> None: ...

    def move_part(self, part: Location, target: Location) -> None: ...

    def swap_feature(self, replacement: Location) -> None:
        """Make `replacement` the feature, and delete the old one and all other replacements."""


@dataclass(frozen=True)
class LocalBackend:
    """Each operation takes effect by a rename."""

    store: Path
    name: str
    scratch_directory: Path
    lease_token: None = None

    @contextmanager
    def stage_feature(self, directory: Location) -> Iterator[Path]:
        target = _require_path(directory)
        staged = self.scratch_directory / generate_unique_name()
        yield staged
        target.parent.mkdir(parents=True, exist_ok=True)
        self._remove_directory(target)  # it has no files
        self.move_part(staged, target)

    def write_groups(self, groups: Mapping[Location, dict[str, Any]]) -> None:
        for directory, attributes in groups.items():
            write_group(directory, attributes)

    def remove_parts(self, parts: Collection[Location]) -> None:
        for part in parts:
            self._remove_directory(part)

    def move_part(self, part: Location, target: Location) -> None:
        renamed = _require_path(part).rename(_require_path(target))
        fsync_path(renamed.parent)

    def swap_feature(self, replacement: Location) -> None:
        """No portable system call exchanges two directories, so a swap is two renames."""
        current = self.store / self.name
        outgoing = _require_path(get_outgoing_directory(self.store, self.name))
        outgoing.parent.mkdir(exist_ok=True)
        if current.exists():
            self.move_part(current, outgoing)
        self.move_part(replacement, current)
        for directory in [outgoing, *list_attempt_directories(self.store, self.name)]:
            self._remove_directory(directory)

    def recover_from_kill(self) -> None:
        """Undo a swap that was killed between its renames, or clean up after a later kill."""
        current = self.store / self.name
        outgoing = get_outgoing_directory(self.store, self.name)
        if outgoing.exists() and not current.exists():
            self.move_part(outgoing, current)
        self._remove_directory(outgoing)
        # A store that was copied from a bucket has the unfinished operation of its last writer.
        record = read_lease_record(self.store, self.name)
        if record.incoming and (self.store / record.incoming).exists():
            self.swap_feature(self.store / record.incoming)
        self.remove_parts([self.store / directory for directory in record.removing])
        _require_path(get_lease_path(self.store, self.name)).unlink(missing_ok=True)

    def _remove_directory(self, directory: Location) -> None:
        remove_directory_atomically(_require_path(directory), self.scratch_directory)


@contextmanager
def open_local_backend(store: Path, name: str) -> Iterator[LocalBackend]:
    with acquire_lock(store / WORK_DIRECTORY / f"{name}.lock", f"{name!r} in {store}"):
        work_directory = store / WORK_DIRECTORY / name
        work_directory.mkdir(exist_ok=True)
        for leftover in list(work_directory.iterdir()):
            remove_directory_atomically(leftover, work_directory)
        backend = LocalBackend(store, name, work_directory / generate_unique_name())
        backend.scratch_directory.mkdir()
        try:
            backend.recover_from_kill()
            yield backend
        finally:
            remove_directory_atomically(backend.scratch_directory, work_directory)


def _require_path(location: Location) -> Path:
    assert isinstance(location, Path), location
    return location
