"""A store: a Zarr group that holds one group per feature."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import compress
from operator import itemgetter
from typing import Any

from reelqa.store.feature import Feature
from reelqa.store.replacement import get_feature_directory, list_outgoing_directories
from reelqa.store.zarr_format import (
    FORMAT_VERSION,
    INDEX_GROUP,
    METADATA_FILE,
    RUN_LOG_DIRECTORY,
    CorruptStoreError,
    map_reads,
    read_group_if_valid,
)
from reelqa.util.component_options import split_pair
from reelqa.util.errors import ReelqaError
from reelqa.util.files import PathLike, generate_unique_name, write_json
from reelqa.util.object_storage import Location, ObjectPath, parse_location

FEATURE_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")


def resolve_store_location(store: PathLike | ObjectPath) -> Location:
    """Return the absolute path or URL. Raise if a URL's bucket is missing or inaccessible."""
    location = parse_location(store).absolute()
    if isinstance(location, ObjectPath):
        location.require_bucket()
    return location


def log_run(store: Location, record: Mapping[str, Any]) -> None:
    """Keep a run's options, timings and failures beside the features."""
    name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{generate_unique_name()}.json"
    # On a full disk or in an outage, the error worth showing is the run's own.
    with suppress(OSError, ReelqaError):
        write_json(store / RUN_LOG_DIRECTORY / name, record, indent=1)


def read_run_logs(store: Location) -> Iterator[dict[str, Any]]:
    """The records, oldest first. No row depends on one, so a corrupt one is skipped."""
    directory = store / RUN_LOG_DIRECTORY
    names = sorted(log.name for log in directory.glob("[0-9]*.json"))
    for content in map_reads(store, lambda name: (directory / name).read_bytes(), names):
        try:
            record = json.loads(content)
        except ValueError:
            continue
        if isinstance(record, dict) and {"features", "failed"} <= record.keys():
            yield record


def is_root_metadata_missing(path: Location) -> bool:
    """Whether `path` holds features, but not the record that makes it a store."""
    if not path.is_dir() or "reelqa_format" in read_group_if_valid(path):
        return False
    groups = (metadata.parent for metadata in path.glob(f"*/{METADATA_FILE}"))
    return any({"settings_hash", "layout"} <= read_group_if_valid(group).keys() for group in groups)


def _is_feature(directory: Location) -> bool:
    """A feature that has lost its settings still counts, so that nobody overlooks it."""
    if not FEATURE_NAME_PATTERN.fullmatch(directory.name) or not directory.is_dir():
        return False
    return (
        (directory / METADATA_FILE).is_file()
        or (directory / INDEX_GROUP).exists()
        or any(directory.glob("part-*"))
    )


def list_feature_names(store: Location) -> list[str]:
    directories = [*store.iterdir(), *list_outgoing_directories(store)]
    is_feature = map_reads(store, _is_feature, directories)
    return sorted({directory.name for directory in compress(directories, is_feature)})


def find_missing_features(store: Location) -> list[str]:
    """The features that the store once held, and of which nothing is left."""
    listed = read_group_if_valid(store).get("features")
    if listed is None:  # the store is older than that list
        runs = (run for run in read_run_logs(store) if run.get("stored"))
        listed = [name for run in runs for name in run["features"]]
    return sorted(set(listed) - set(list_feature_names(store)))


class Store:
    """A directory of features. Indexing it by a name gives that `Feature`."""

    def __init__(self, path: PathLike | ObjectPath) -> None:
        self.path = path = resolve_store_location(path)
        self._features: dict[str, Feature] = {}
        version = read_group_if_valid(path).get("reelqa_format") if path.is_dir() else None
        if version is None:
            if is_root_metadata_missing(path):
                raise CorruptStoreError(path / METADATA_FILE, "is missing or damaged")
            state = "is not a reelqa store" if path.exists() else "does not exist"
            raise ReelqaError(f"{path} {state}; `reelqa extract` makes one")
        if version != FORMAT_VERSION:
            raise ReelqaError(
                f"{path} has format version {version} and this reelqa reads {FORMAT_VERSION}; "
                "upgrade reelqa"
            )

    def features(self) -> list[str]:
        return list_feature_names(self.path)

    def __contains__(self, feature: str) -> bool:
        return feature in self.features()

    def __getitem__(self, feature: str) -> Feature:
        if feature not in self._features:
            if feature not in self:
                available = ", ".join(self.features()) or "nothing"
                raise ReelqaError(f"{self.path} has no feature {feature!r}; it holds {available}")
            self._features[feature] = Feature(get_feature_directory(self.path, feature))
        return self._features[feature]

    def clips(self, feature: str) -> list[str]:
        return self[feature].clips()

    def read(
        self,
        feature: str,
        clip: str,
        start_seconds: float | None = None,
        stop_seconds: float | None = None,
    ) -> Any:
        """Return the rows with start_seconds <= time < stop_seconds.

        A dense feature gives a (rows, width) array, `regions` a list of (items, width) arrays and
        `concepts` a list of strings. `transcript` gives the lines that overlap the span.
        """
        source = self[feature]
        if source.layout.intervals:
            return [text for _, _, text in source.cues(clip, start_seconds, stop_seconds)]
        return source.values(clip, *source.rows_between(clip, start_seconds, stop_seconds))

    def read_many(
        self, feature: str, spans: Iterable[tuple[str, float | None, float | None]]
    ) -> list[Any]:
        """Call `read` for each (clip, start_seconds, stop_seconds), with concurrent downloads."""
        prefetched = self[feature].iterate_prefetched(spans, get_clip=itemgetter(0))
        return [self.read(feature, *span) for span in prefetched]


def open_store(path: PathLike | ObjectPath) -> Store:
    """Open a store, at a path or an s3://, gs:// or az:// URL. A run may be writing it."""
    return Store(path)


def renamed(usual: Iterable[str], pairs: Iterable[str]) -> dict[str, str]:
    """Map each default feature name to its name in a store, given pairs such as frames=vit."""
    names = {name: name for name in usual}
    usage = f"{' or '.join(names)}=NAME"
    for pair in pairs:
        name, stored = split_pair(pair, "--rename", usage)
        if name not in names:
            raise ReelqaError(f"--rename takes {usage}, got {pair!r}")
        names[name] = stored
    if len(set(names.values())) < len(names):
        raise ReelqaError("--rename gives two features one name")
    return names
