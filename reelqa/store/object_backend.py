"""Change a feature in object storage, which has conditional writes but no rename and no lock.

A writer may stall at any point and resume after another has taken its lease. Three rules fence it:

- A part's table is created as a placeholder, the lease is checked, and the table then replaces
  the placeholder conditionally. A new holder first revokes every placeholder that it finds.
- Any other metadata is replaced conditionally, on a version that was read before a renewal.
- A deletion or a swap is first recorded in the lease, and a new holder completes it.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from reelqa.store.lease import Lease, LeaseLostError, LeaseToken, acquire_lease
from reelqa.store.replacement import (
    get_feature_directory,
    list_attempt_directories,
    list_replacement_directories,
)
from reelqa.store.zarr_format import (
    METADATA_FILE,
    PART_PREFIX,
    PENDING_TABLE,
    REVOKED_TABLE,
    serialize_group,
)
from reelqa.util.files import create_temporary_directory
from reelqa.util.object_storage import (
    Location,
    ObjectInfo,
    ObjectPath,
    VersionConflictError,
    map_concurrently,
)

_REVOKED_TABLE_RETENTION_SECONDS = 7 * 24 * 3600


def upload_part(staging: Path, part: ObjectPath, table: bytes, token: LeaseToken) -> None:
    """Upload the arrays in `staging`, and make the part visible by writing its `table`."""
    table_path = part / METADATA_FILE
    placeholder_version = table_path.write_conditionally(PENDING_TABLE, None)

    def upload_file(path: Path) -> None:
        (part / path.relative_to(staging).as_posix()).upload_file(path)

    def require_lease() -> None:
        if info := table_path.find_info():
            token.require_valid(info.modified_seconds)
        else:
            raise LeaseLostError(token.path)

    steps: list[Callable[[], None]] = [require_lease]
    steps += [partial(upload_file, path) for path in staging.glob("*/*")]
    map_concurrently(lambda step: step(), steps)
    try:
        table_path.write_conditionally(table, placeholder_version)
    except VersionConflictError:
        raise LeaseLostError(token.path) from None


@dataclass(frozen=True)
class ObjectBackend:
    store: ObjectPath
    name: str
    scratch_directory: Path
    lease: Lease

    @property
    def lease_token(self) -> LeaseToken:
        return self.lease.token

    @contextmanager
    def stage_feature(self, directory: Location) -> Iterator[Location]:
        """A feature that has its record but no index yet is valid, so it is written in place."""
        yield directory

    def write_groups(self, groups: Mapping[Location, dict[str, Any]]) -> None:
        contents = {}
        for directory, attributes in groups.items():
            contents[_require_object_path(directory) / METADATA_FILE] = serialize_group(attributes)
        self._write_objects(contents)

    def _write_objects(self, contents: Mapping[ObjectPath, bytes]) -> None:
        def write_object(item: tuple[ObjectPath, ObjectInfo | None]) -> None:
            path, info = item
            path.write_conditionally(contents[path], info.version if info else None)

        while True:
            infos = map_concurrently(ObjectPath.find_info, contents)
            self.lease.renew()
            with suppress(VersionConflictError):  # with the last write of the previous holder
                map_concurrently(write_object, zip(contents, infos, strict=True))
                return

    def remove_parts(self, parts: Collection[Location]) -> None:
        if parts:
            self.lease.record_intent(removing=tuple(map(self._get_relative_path, parts)))
            self._complete_removal()

    def move_part(self, part: Location, target: Location) -> None:
        source = _require_object_path(part)
        _copy_objects(source.list_objects(), source, _require_object_path(target))
        self.remove_parts([part])

    def swap_feature(self, replacement: Location) -> None:
        self._revoke_unpublished_parts(_require_object_path(replacement))
        self.lease.record_intent(incoming=self._get_relative_path(replacement))
        self._complete_swap()

    def recover_from_kill(self) -> None:
        """Fence the previous holder's workers, and complete its unfinished operation."""
        replacements = list_replacement_directories(self.store, self.name)
        for directory in [self.store / self.name, *replacements]:
            self._revoke_unpublished_parts(_require_object_path(directory))
        if self.lease.record.removing:
            self._complete_removal()
        # This also finds the old feature of a local store that was copied in the middle of a swap.
        current = get_feature_directory(self.store, self.name)
        if current != self.store / self.name:
            self.swap_feature(current)
        elif self.lease.record.incoming:  # its directory is gone, and the name may be used again
            self.lease.record_intent()

    def _revoke_unpublished_parts(self, directory: ObjectPath) -> None:
        parts = _group_by_part(directory)
        placeholders = {}
        for part, objects in parts.items():
            info = objects.get(part / METADATA_FILE)
            if info and info.size == len(PENDING_TABLE):
                placeholders[part] = objects
        if placeholders:
            self.lease.renew()  # so that no placeholder belongs to a later holder
            map_concurrently(lambda part: _revoke_part(part, placeholders[part]), placeholders)

    def _complete_removal(self) -> None:
        directories = [self.store / directory for directory in self.lease.record.removing]
        listings = map_concurrently(ObjectPath.list_objects, directories)
        self.lease.renew()  # so that no listed object was written by a later holder
        _delete_objects([path for listing in listings for path in listing])
        self.lease.record_intent()

    def _complete_swap(self) -> None:
        source = self.store / self.lease.record.incoming
        target = self.store / self.name
        new_parts = _group_by_part(source)
        old_parts = _group_by_part(target)
        metadata_paths = source.list_objects().keys() - _join_objects(new_parts).keys()
        metadata = {
            _relocate_path(path, source, target): path.read_bytes() for path in metadata_paths
        }
        self.lease.renew()
        for part in new_parts:  # which an interrupted swap may have copied already
            old_parts.pop(target / part.name, None)
        _copy_objects(_join_objects(new_parts), source, target)
        _delete_objects(_join_objects(old_parts))
        self._write_objects(metadata)
        self.remove_parts({source, *list_attempt_directories(self.store, self.name)})

    def _get_relative_path(self, directory: Location) -> str:
        return str(directory).removeprefix(f"{self.store}/")


@contextmanager
def open_object_backend(store: ObjectPath, name: str) -> Iterator[ObjectBackend]:
    with acquire_lease(store, name) as lease, create_temporary_directory() as scratch_directory:
        backend = ObjectBackend(store, name, scratch_directory, lease)
        backend.recover_from_kill()
        yield backend


def _group_by_part(directory: ObjectPath) -> dict[ObjectPath, dict[ObjectPath, ObjectInfo]]:
    """List the objects of each part of a feature, whether or not it is published."""
    parts: dict[ObjectPath, dict[ObjectPath, ObjectInfo]] = {}
    for path, info in directory.list_objects().items():
        child = path.key.removeprefix(f"{directory.key}/").partition("/")[0]
        if child.startswith(PART_PREFIX):
            parts.setdefault(directory / child, {})[path] = info
    return parts


def _join_objects(
    parts: Mapping[ObjectPath, Mapping[ObjectPath, ObjectInfo]],
) -> dict[ObjectPath, ObjectInfo]:
    return {path: info for objects in parts.values() for path, info in objects.items()}


def _revoke_part(part: ObjectPath, objects: Mapping[ObjectPath, ObjectInfo]) -> None:
    """Delete an unpublished part's arrays. Its table stays, to hide what a stalled worker adds."""
    table_path = part / METADATA_FILE
    with suppress(VersionConflictError, FileNotFoundError):  # it was published, or it is gone
        content, info = table_path.read_with_info()
        if content == PENDING_TABLE:
            table_path.write_conditionally(REVOKED_TABLE, info.version)
        elif content != REVOKED_TABLE:
            return
        for path in objects.keys() - {table_path}:
            path.delete_object()
        age_seconds = time.time() - info.modified_seconds
        if content == REVOKED_TABLE and age_seconds > _REVOKED_TABLE_RETENTION_SECONDS:
            table_path.delete_object()


def _delete_objects(paths: Collection[ObjectPath]) -> None:
    """Revoke each part's table first and delete it last, so that no reader sees half a part."""
    parts = {path.parent for path in paths if path.parent.name.startswith(PART_PREFIX)}
    tables = {part / METADATA_FILE for part in parts}
    map_concurrently(lambda table: table.write_bytes(REVOKED_TABLE), tables)
    map_concurrently(ObjectPath.delete_object, set(paths) - tables)
    map_concurrently(ObjectPath.delete_object, tables)


def _copy_objects(
    objects: Mapping[ObjectPath, ObjectInfo], source: ObjectPath, target: ObjectPath
) -> None:
    def copy_object(path: ObjectPath) -> None:
        path.copy_to(_relocate_path(path, source, target), objects[path].size)

    map_concurrently(copy_object, objects)


def _relocate_path(path: ObjectPath, source: ObjectPath, target: ObjectPath) -> ObjectPath:
    return target / path.key.removeprefix(source.key)


def _require_object_path(location: Location) -> ObjectPath:
    assert isinstance(location, ObjectPath), location
    return location
