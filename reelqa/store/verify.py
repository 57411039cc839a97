"""Check every stored byte. A repair keeps the valid clips, and quarantines the other data."""

import errno
import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field

from reelqa.store.backend import StorageBackend
from reelqa.store.catalog import Catalog, Entry, list_parts
from reelqa.store.feature import BACKUP_RECORD, Feature, read_record
from reelqa.store.locking import lock_feature, update_feature_list
from reelqa.store.merge import copy_to_new_part, create_next_destination
from reelqa.store.replacement import get_feature_directory, list_replacement_directories
from reelqa.store.shard_validation import find_array_error
from reelqa.store.store import (
    Store,
    find_missing_features,
    is_root_metadata_missing,
    list_feature_names,
    resolve_store_location,
)
from reelqa.store.writing import save_index
from reelqa.store.zarr_format import (
    INDEX_GROUP,
    METADATA_FILE,
    QUARANTINE_DIRECTORY,
    CorruptStoreError,
)
from reelqa.util.files import PathLike, generate_unique_name, write_json
from reelqa.util.object_storage import Location, ObjectPath


@dataclass
class VerificationResult:
    feature: str
    valid_count: int = 0
    corrupt_clips: dict[str, str] = field(default_factory=dict)
    """The cause for each clip that cannot be trusted."""
    file_errors: dict[str, str] = field(default_factory=dict)
    """The cause for each damaged file or part. Its clips may still be valid."""
    superseded_count: int = 0
    """Older copies of clips: harmless, but they take space."""
    quarantine_directory: Location | None = None
    """Where a repair moved the parts that it could not verify."""
    is_repairable: bool = True

    @property
    def is_valid(self) -> bool:
        return not self.corrupt_clips and not self.file_errors


def verify_store(
    store: Store | PathLike | ObjectPath, *, repair: bool = False
) -> list[VerificationResult]:
    """What each feature held when it was checked, which is before any repair."""
    path = store.path if isinstance(store, Store) else resolve_store_location(store)
    results = []
    if is_root_metadata_missing(path):
        errors = {METADATA_FILE: "it is missing or damaged"}
        results.append(VerificationResult(path.name, file_errors=errors))
    else:
        Store(path)  # raises for any other directory
    for name in find_missing_features(path):
        errors = {f"{name}/": "the whole feature is missing"}
        results.append(VerificationResult(name, file_errors=errors))
    if repair and results:
        update_feature_list(path, forget_lost=True)

    unfinished = {directory.name for directory in list_replacement_directories(path)}
    for name in sorted({*list_feature_names(path), *unfinished}):
        with lock_feature(path, name) if repair else nullcontext() as backend:
            directory = get_feature_directory(path, name)
            if directory.exists():
                results.append(_verify_feature(path, directory, name, backend))
            for directory in list_replacement_directories(path, name):
                label = f"{name} (unfinished replacement)"
                results.append(_verify_feature(path, directory, label, backend))
    return results


def _verify_feature(
    store: Location, directory: Location, label: str, backend: StorageBackend | None
) -> VerificationResult:
    result = VerificationResult(label)
    record = read_record(directory)
    if record is None:
        record = read_record(directory / BACKUP_RECORD)
        result.file_errors[METADATA_FILE] = "the feature's settings are lost or altered"
    if record is None:
        result.file_errors[METADATA_FILE] += ", and there is no copy of them; restore this file"
        result.is_repairable = False
        return result
    feature = Feature(directory, record)
    with feature.bypass_cache():
        verifier = _FeatureVerifier(feature, result)
    if backend:
        name = f"{directory.name}-{time.strftime('%Y%m%d')}-{generate_unique_name()}"
        verifier.repair(backend, store / QUARANTINE_DIRECTORY / name)
    return result


class _FeatureVerifier:
    """Checks a feature's index and part tables against its stored bytes."""

    def __init__(self, feature: Feature, result: VerificationResult) -> None:
        self.feature = feature
        self.result = result
        self.parts = list_parts(feature.directory)
        self.copies: dict[str, dict[str, Entry]] = defaultdict(dict)
        """For each clip, its entry in each part that lists it."""
        self.valid_entries: dict[str, Entry] = {}
        self.superseded_parts: set[str] = set()
        """Parts that hold superseded copies."""
        self.unverified_parts: set[str] = set()
        """Parts that may hold rows of which there is no valid copy."""
        self._read_records()
        entries = ((clip, next(iter(copies.values()))) for clip, copies in self.copies.items())
        for clip, _ in feature.iterate_entries(entries):
            self._verify_clip(clip, list(self.copies[clip].values()))
        result.valid_count = len(self.valid_entries)

    def _read_records(self) -> None:
        index = Catalog.from_index(self.feature.directory, self.feature.settings_hash)
        if index.saved_parts is None:
            self.result.file_errors[f"{INDEX_GROUP}/{METADATA_FILE}"] = (
                "it is missing or altered, so whole parts could be missing unnoticed"
            )
        for part in sorted(self.parts):
            try:
                table = index.read_part(part)
            except (CorruptStoreError, FileNotFoundError):
                self.result.file_errors[part] = "its table of clips is missing or altered"
                if part not in index.parts:
                    self.unverified_parts.add(part)
                continue
            if not table:
                self.result.file_errors[part] = "it was made with other settings"
                self.unverified_parts.add(part)
                continue
            self._check_arrays(part, table)
            for clip, entry in table.items():
                self.copies[clip][part] = entry
        # The index comes last, because it knows where a clip's source has moved to.
        for clip, entry in index.entries.items():
            if entry.part not in self.unverified_parts:
                self.copies[clip][entry.part] = entry

    def _check_arrays(self, part: str, table: dict[str, Entry]) -> None:
        layout = self.feature.layout
        for array in layout.arrays:
            items = layout.is_item_array(array)
            length = max(entry.get_extent(items)[1] for entry in table.values())
            error_message = find_array_error(self.feature, part, array, length)
            if error_message:
                self.result.file_errors[part] = error_message

    def _verify_clip(self, clip: str, copies: list[Entry]) -> None:
        """Keep a copy of the newest rows. Older rows, of another source, are no substitute."""
        copies.sort(key=lambda entry: (entry.generation, entry.part in self.parts), reverse=True)
        newest = copies[0]
        causes = []
        for entry in copies:
            if entry.generation != newest.generation and entry.checksum != newest.checksum:
                continue
            cause = self._find_clip_error(entry)
            if cause is None:
                self.valid_entries[clip] = entry
                break
            causes.append((entry.part, cause))
        present = {entry.part for entry in copies} & self.parts
        if clip not in self.valid_entries:
            self.result.corrupt_clips[clip] = causes[0][1]
            self.unverified_parts |= present
            return
        for part, _ in causes:
            self.result.file_errors[part] = (
                "it is missing or damaged, but another part has its clips"
            )
        others = present - {self.valid_entries[clip].part}
        self.result.superseded_count += len(others)
        self.superseded_parts |= others

    def _find_clip_error(self, entry: Entry) -> str | None:
        if entry.part not in self.parts:
            return f"{entry.part} is missing"
        try:
            checksum = self.feature.compute_checksum(entry)
        except (FileNotFoundError, CorruptStoreError):
            return f"its rows in {entry.part} are missing"
        except OSError as error:
            if error.errno != errno.EIO:  # such as a lack of permission, which is no damage
                raise
            return f"the disk cannot read its rows in {entry.part}"
        if checksum != entry.checksum:
            return f"its rows in {entry.part} do not match their checksum"
        return None

    def repair(self, backend: StorageBackend, quarantine: Location) -> None:
        """Valid clips are copied before their part is touched, so a kill loses none."""
        feature = self.feature
        result = self.result
        if result.is_valid and not self.superseded_parts:
            return
        if METADATA_FILE in result.file_errors:
            backend.write_groups({feature.directory: feature.record})
        if result.corrupt_clips or self.unverified_parts:
            self._write_quarantine_record(quarantine)
        catalog = Catalog(
            feature.directory, feature.settings_hash, set(self.parts), dict(self.valid_entries)
        )
        feature.catalog = catalog
        destination = create_next_destination(feature, backend)
        for part, entries in catalog.group_by_part().items():
            if (
                part not in self.unverified_parts | self.superseded_parts
                and part not in result.file_errors
            ):
                continue
            copy_to_new_part(feature, destination, entries)
            if part in self.unverified_parts:
                backend.move_part(feature.directory / part, quarantine / part)
            else:
                backend.remove_parts([feature.directory / part])
            catalog.parts.remove(part)
        save_index(feature, catalog, backend)

    def _write_quarantine_record(self, quarantine: Location) -> None:
        """Keep what is needed to read the parts by hand, since the index is about to drop them."""
        entries = {
            clip: [entry._asdict() for entry in self.copies[clip].values()]
            for clip in self.result.corrupt_clips
        }
        record = {
            "feature": self.feature.record,
            "damaged": self.result.corrupt_clips,
            "faults": self.result.file_errors,
            "entries": entries,
        }
        write_json(quarantine / "findings.json", record, indent=1)
        self.result.quarantine_directory = quarantine
