"""The directories in which replacements are built, and where a feature is during a swap."""

from collections.abc import Mapping
from typing import Any

from reelqa.store.lease import read_lease_record
from reelqa.store.zarr_format import WORK_DIRECTORY
from reelqa.util.files import generate_unique_name, hash_json
from reelqa.util.object_storage import Location

_REPLACEMENTS_DIRECTORY = f"{WORK_DIRECTORY}/_replacements"
_OUTGOING_DIRECTORY = f"{WORK_DIRECTORY}/_outgoing"


def select_replacement_directory(
    store: Location, name: str, settings: Mapping[str, Any]
) -> Location:
    """One for each choice of settings, so that a mistyped flag harms no earlier attempt.

    An unfinished attempt is resumed. A new one never reuses a name, since a writer that stalled
    while deleting the previous attempt's objects may still delete them.
    """
    prefix = f"{name}.{hash_json(settings)}"
    for directory in list_replacement_directories(store, name):
        if directory.parent.name.startswith(prefix):
            return directory
    return store / _REPLACEMENTS_DIRECTORY / f"{prefix}-{generate_unique_name()}" / name


def list_replacement_directories(store: Location, name: str = "*") -> list[Location]:
    directories = (store / _REPLACEMENTS_DIRECTORY).glob(f"{name}.*/{name}")
    return sorted((directory for directory in directories if directory.is_dir()), key=str)


def list_attempt_directories(store: Location, name: str) -> list[Location]:
    """The parents of a feature's replacements."""
    return list((store / _REPLACEMENTS_DIRECTORY).glob(f"{name}.*"))


def get_outgoing_directory(store: Location, name: str) -> Location:
    """Where the old feature is between the two renames of a local swap."""
    return store / _OUTGOING_DIRECTORY / name


def list_outgoing_directories(store: Location) -> list[Location]:
    return list((store / _OUTGOING_DIRECTORY).glob("*"))


def get_feature_directory(store: Location, name: str) -> Location:
    """Where a feature is now, even if a swap was killed halfway."""
    incoming = read_lease_record(store, name).incoming
    if incoming and (store / incoming).is_dir():
        return store / incoming
    outgoing = get_outgoing_directory(store, name)
    if outgoing.is_dir() and not (store / name).is_dir():
        return outgoing
    return store / name
