"""Create a store, maintain its list of features, and lock a feature for writing."""

from contextlib import AbstractContextManager

from reelqa.store.backend import StorageBackend, open_local_backend
from reelqa.store.object_backend import open_object_backend
from reelqa.store.store import (
    Store,
    find_missing_features,
    is_root_metadata_missing,
    list_feature_names,
    resolve_store_location,
)
from reelqa.store.zarr_format import (
    FORMAT_VERSION,
    METADATA_FILE,
    WORK_DIRECTORY,
    read_group_if_valid,
    write_group,
)
from reelqa.util.errors import ReelqaError
from reelqa.util.files import check_output_directory
from reelqa.util.object_storage import Location, ObjectPath


def is_store(path: Location) -> bool:
    """False if a store could be made at `path`. Anything else that is there is refused."""
    path = resolve_store_location(path)
    exists = is_root_metadata_missing(path) or check_output_directory(path, METADATA_FILE, "store")
    if exists:
        Store(path)  # raises if it is corrupt or of another format version
    return exists


def create_store(path: Location) -> None:
    """Make a store at `path`, unless there is one."""
    try:
        if not is_store(path):
            write_group(path, {"reelqa_format": FORMAT_VERSION})
        if not (path / WORK_DIRECTORY / METADATA_FILE).is_file():
            write_group(path / WORK_DIRECTORY, {})
    except OSError as error:
        raise ReelqaError(f"cannot write a store at {path}: {error.strerror}") from error


def update_feature_list(store: Location, *, forget_lost: bool = False) -> None:
    """Record in the store's root which features it holds, so that a lost one is noticed."""
    # Two runs may write the list at once. Each rereads it, so the last write has every feature.
    while True:
        missing = [] if forget_lost else find_missing_features(store)
        root = read_group_if_valid(store)
        listed = {
            "reelqa_format": FORMAT_VERSION,
            "features": sorted(list_feature_names(store) + missing),
        }
        if root == root | listed:
            return
        write_group(store, root | listed)


def lock_feature(store: Location, name: str) -> AbstractContextManager[StorageBackend]:
    """Lock a feature against other writers, and recover from a kill of the previous one."""
    if isinstance(store, ObjectPath):
        return open_object_backend(store, name)
    return open_local_backend(store, name)
