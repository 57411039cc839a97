"""Write to a locked feature: check its settings, create destinations, merge parts and swap."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from reelqa.store.backend import LocalBackend, StorageBackend
from reelqa.store.catalog import Catalog, Entry, Source, read_recorded_entries
from reelqa.store.feature import BACKUP_RECORD, Feature, hash_settings, read_record
from reelqa.store.layout import Layout
from reelqa.store.locking import create_store, is_store, lock_feature, update_feature_list
from reelqa.store.merge import create_next_destination, merge_small_parts, remove_clips
from reelqa.store.part import Destination
from reelqa.store.replacement import (
    get_feature_directory,
    list_replacement_directories,
    select_replacement_directory,
)
from reelqa.store.store import FEATURE_NAME_PATTERN, resolve_store_location
from reelqa.store.zarr_format import FORMAT_VERSION, INDEX_GROUP
from reelqa.util.errors import (
    AbortedError,
    ReelqaError,
    describe_differences,
    format_truncated_list,
)
from reelqa.util.files import (
    PathLike,
    create_staging_directory,
    create_temporary_directory,
    normalize_json,
)
from reelqa.util.object_storage import Location, ObjectPath


class IncompleteError(AbortedError):
    """The error for a replacement that lacks clips of the old feature, which therefore stays."""


class FeatureWriter:
    """What a feature holds already, and where new parts go. `write_feature` makes one."""

    def __init__(
        self,
        store: Location,
        name: str,
        backend: StorageBackend,
        settings: Mapping[str, Any],
        *,
        replace: bool,
        dry_run: bool,
    ) -> None:
        self.store = store
        self.name = name
        self._backend = backend
        self.scratch_directory = backend.scratch_directory
        self.settings = normalize_json(settings)
        self.dry_run = dry_run
        self.directory = get_feature_directory(store, name)
        self.is_replacement = False
        """Whether this run builds beside an old feature, and `swap_in` has yet to swap them."""
        if replace:
            replacement_directory = select_replacement_directory(store, name, self.settings)
            if _has_content(self.directory) or replacement_directory.is_dir():
                self.is_replacement = True
                self.directory = replacement_directory
        self.entries: dict[str, Entry] = {}
        """The clips that were stored when the run began. A lost or stale clip is not among them."""
        self._sources_moved = False
        self._feature = Feature(self.directory) if _has_content(self.directory) else None
        if self._feature:
            self._require_same_settings(self._feature)
            catalog = self._feature.catalog
            for entries in catalog.group_by_part().values():
                self.entries.update(entries)
            for clip in self._find_stale_clips():
                self.entries.pop(clip, None)

    @cached_property
    def _old_entries(self) -> dict[str, Entry]:
        return read_recorded_entries(get_feature_directory(self.store, self.name))

    def _find_stale_clips(self) -> set[str]:
        """The replacement's clips that the old feature has since stored from another source."""
        if not self.is_replacement or self._feature is None:
            return set()
        stale = set()
        for clip, entry in self._feature.catalog.entries.items():
            old = self._old_entries.get(clip)
            if old is None or old.generation <= entry.generation:
                continue
            if not entry.content or entry.content != old.content:  # an import has no content hash
                stale.add(clip)
        return stale

    def _find_peer_generation(self) -> int:
        """A feature and its replacements count generations together, which orders their writes."""
        if self.is_replacement:
            tables = [self._old_entries]
        else:
            directories = list_replacement_directories(self.store, self.name)
            tables = list(map(read_recorded_entries, directories))
        return max((entry.generation for table in tables for entry in table.values()), default=0)

    @property
    def layout(self) -> Layout | None:
        """None until the feature exists."""
        return self._feature.layout if self._feature else None

    def _require_same_settings(self, feature: Feature) -> None:
        changes = describe_differences(feature.settings, self.settings)
        if changes:
            raise ReelqaError(
                f"{self.directory} was made with other settings: {'; '.join(changes)}. Use those "
                f"settings, or another feature name (--rename). To make all of it again with the "
                f"new ones, add --replace-feature {self.name}"
            )

    def note_move(self, clip: str, source: Source) -> None:
        """Remember a clip's new path or date, so that the next run need not hash it."""
        assert self._feature
        self.entries[clip] = self.entries[clip]._replace(**source._asdict())
        self._feature.catalog.entries[clip] = self.entries[clip]
        self._sources_moved = True

    def destination(self, layout: Layout, provenance: Mapping[str, Any]) -> Destination:
        """Create the feature if it is new. `provenance` is recorded but never compared."""
        if self.dry_run:
            raise RuntimeError("a dry run has no destination")
        if self._feature is None:
            self._feature = self._create(layout, provenance)
        elif self._feature.layout != layout:
            raise ReelqaError(f"{self.directory} holds {self._feature.layout}, not {layout}")
        return create_next_destination(self._feature, self._backend, self._find_peer_generation())

    def _create(self, layout: Layout, provenance: Mapping[str, Any]) -> Feature:
        record = normalize_json({"settings": self.settings, "layout": layout.to_json()})
        record["settings_hash"] = hash_settings(record)
        record["format"] = FORMAT_VERSION
        record["provenance"] = normalize_json({**provenance, "reelqa": version("reelqa")})
        with self._backend.stage_feature(self.directory) as staged:
            self._backend.write_groups({staged: record})
            # With an index from the start, a feature that has none is known to have lost it.
            catalog = Catalog(staged, record["settings_hash"])
            save_index(Feature(staged, record), catalog, self._backend)
        if not self.is_replacement:
            update_feature_list(self.store)
        return Feature(self.directory, record)

    def would_lose(self, planned: Iterable[str] = ()) -> list[str]:
        """Return the old feature's clips that its replacement lacks, even once it has `planned`."""
        if not self.is_replacement:
            return []
        return sorted(self._old_entries.keys() - self._find_readable_clips() - set(planned))

    def _find_readable_clips(self) -> set[str]:
        """The clips that can be read from the feature being written, and are not stale."""
        if self._feature is None:
            return set()
        catalog = self._feature.catalog
        catalog.refresh()
        absent = self._feature.absent(catalog.entries)
        return catalog.entries.keys() - absent.keys() - self._find_stale_clips()

    def tidy(self) -> None:
        """Merge small parts and write the index."""
        if self._feature is None or self.dry_run:
            return
        catalog = self._feature.catalog
        catalog.refresh()
        merge_small_parts(self._feature, self._backend)
        if self._sources_moved or catalog.parts != catalog.saved_parts:
            save_index(self._feature, catalog, self._backend)
            self._sources_moved = False

    def _require_complete(self, drop_missing: bool) -> None:
        missing = self.would_lose()
        if not self._find_readable_clips():
            raise IncompleteError(f"the new {self.name} holds nothing, so the old one is kept")
        if missing and not drop_missing:
            raise IncompleteError(
                f"the new {self.name} lacks {len(missing):,} entries that the old one holds "
                f"({format_truncated_list(missing)}) or has outdated rows for them, so the old one "
                "is still in use. What was made is kept: run the command again with their inputs, "
                "or add --drop-missing to give them up"
            )

    def _verify_checksums(self) -> None:
        """Read the replacement back, since the only other copy is about to be deleted."""
        assert self._feature
        with self._feature.bypass_cache():
            for clip in self._feature.iterate_prefetched(sorted(self._find_readable_clips())):
                self._feature.check(clip)

    def _swap(self) -> None:
        assert self._feature
        if stale := self._find_stale_clips():
            remove_clips(self._feature, self._backend, stale)
            save_index(self._feature, self._feature.catalog, self._backend)
        self._backend.swap_feature(self.directory)
        update_feature_list(self.store)
        self.is_replacement = False
        self.directory = self.store / self.name
        self._feature = Feature(self.directory)


def swap_in(writers: Collection[FeatureWriter], *, drop_missing: bool = False) -> None:
    """Finish a run by swapping each replacement for its old feature.

    If any of them lacks a clip that its old feature holds, none is swapped and IncompleteError is
    raised, unless `drop_missing` is set. Writers that replace nothing are only tidied.
    """
    replacements = [writer for writer in writers if writer.is_replacement and not writer.dry_run]
    for writer in writers:
        writer.tidy()
    for writer in replacements:
        writer._require_complete(drop_missing)
    for writer in replacements:
        writer._verify_checksums()
    for writer in replacements:
        writer._swap()


@contextmanager
def write_feature(
    store: PathLike | ObjectPath,
    name: str,
    settings: Mapping[str, Any],
    *,
    replace: bool = False,
    dry_run: bool = False,
) -> Iterator[FeatureWriter]:
    """Lock a feature for one run, and yield its writer.

    Args:
        settings: Everything that the values depend on. A feature with other settings is refused.
        replace: Build the feature anew beside the old one, which readers see until `swap_in`.
            A later call with the same settings resumes the work.
        dry_run: Read only. No byte of the store changes, and a missing store is not made.
    """
    if not FEATURE_NAME_PATTERN.fullmatch(name):
        raise ReelqaError(f"{name!r} cannot name a feature; use letters, digits, - and _")
    store = resolve_store_location(store)
    with ExitStack() as stack:
        backend: StorageBackend
        if dry_run:
            is_store(store)  # refuses what a real run would
            scratch = stack.enter_context(_create_external_scratch(store))
            backend = LocalBackend(scratch, name, scratch)  # it cannot reach the store
        else:
            create_store(store)
            backend = stack.enter_context(lock_feature(store, name))
        writer = FeatureWriter(store, name, backend, settings, replace=replace, dry_run=dry_run)
        yield writer
        writer.tidy()


@contextmanager
def _create_external_scratch(store: Location) -> Iterator[Path]:
    """Beside the store if possible, where workers can see it and the free space is the same."""
    with ExitStack() as stack:
        scratch = None
        if isinstance(store, Path):
            resolved = store.resolve()
            outermost = next(path for path in (resolved, *resolved.parents) if path.parent.exists())
            with suppress(OSError):
                scratch = stack.enter_context(create_staging_directory(outermost))
        yield scratch or stack.enter_context(create_temporary_directory())


def save_index(feature: Feature, catalog: Catalog, backend: StorageBackend) -> None:
    groups = catalog.to_groups()
    if read_record(feature.directory / BACKUP_RECORD) != feature.record:
        groups[feature.directory / BACKUP_RECORD] = feature.record
    backend.write_groups(groups)
    catalog.saved_parts = frozenset(groups[catalog.directory / INDEX_GROUP]["parts"])


def _has_content(directory: Location) -> bool:
    if isinstance(directory, ObjectPath):
        return directory.is_dir()
    return any(path.is_file() for path in directory.rglob("*"))
