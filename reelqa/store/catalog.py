"""The location of each clip's rows: the entry table of each part, and the index of all parts."""

import errno
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, repeat
from pathlib import Path
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from reelqa.store.zarr_format import (
    INDEX_GROUP,
    METADATA_FILE,
    PART_PREFIX,
    PENDING_TABLE,
    REVOKED_TABLE,
    CorruptStoreError,
    get_file_size,
    map_reads,
    parse_group,
)
from reelqa.util.files import hash_bytes, hash_json
from reelqa.util.object_storage import Location
from reelqa.util.process_resources import disable_gc

_TOTALS_GROUP = "totals"
_ATTRIBUTES_PREFIX = b'"attributes": '
_HASH_SUFFIX = b', "seal": "0123456789abcdef"}}'


class Source(NamedTuple):
    """The file or frame directory that a clip's rows came from."""

    content: str = ""
    path: str = ""
    size: int = 0
    modified_ns: int = 0


class Entry(NamedTuple):
    """One clip in one part. Offsets are half-open, along the part's arrays."""

    part: str
    start: int
    stop: int
    item_start: int
    item_stop: int
    checksum: int
    generation: int
    content: str
    path: str
    size: int
    modified_ns: int
    note: str = ""
    """What a user should know about these rows, such as that the clip ends at some damage."""
    duration_seconds: float = 0.0
    """The source file's playback duration, or 0 if not recorded."""

    @property
    def source(self) -> Source:
        return Source(self.content, self.path, self.size, self.modified_ns)

    def get_extent(self, items: bool) -> tuple[int, int]:
        return (self.item_start, self.item_stop) if items else (self.start, self.stop)


# Columns that hold nothing but these are left out: a text table has a million entries.
_COLUMN_DEFAULTS = {
    "item_start": 0,
    "item_stop": 0,
    "note": "",
    "duration_seconds": 0.0,
    **Source()._asdict(),
}


def combine_checksums(array_checksums: Iterable[int]) -> int:
    """Join the CRC-32 of each of a clip's arrays. zlib-ng gives the same sums as zlib, faster."""
    return zlib_ng.crc32(b"".join(value.to_bytes(4, "little") for value in array_checksums))


def to_table(entries: Mapping[str, Entry]) -> dict[str, Any]:
    columns = zip(Entry._fields, zip(*entries.values(), strict=True), strict=False)
    stored_columns = {
        name: column for name, column in columns if name not in _COLUMN_DEFAULTS or any(column)
    }
    return {"clip": list(entries), **stored_columns}


@disable_gc()
def from_table(table: Mapping[str, Any]) -> dict[str, Entry]:
    if not table["clip"]:
        return {}
    columns = [
        table[name] if name in table else repeat(_COLUMN_DEFAULTS[name]) for name in Entry._fields
    ]
    # Entry._make without its Python frame, since a text table has a million entries.
    entries = map(partial(tuple.__new__, Entry), zip(*columns, strict=False))
    return dict(zip(table["clip"], entries, strict=True))


def add_integrity_hash(attributes: dict[str, Any]) -> dict[str, Any]:
    """Add the hash by which `read_verified_group` detects an altered table."""
    return {**dict(sorted(attributes.items())), "seal": hash_json(attributes)}


def read_verified_group(directory: Location) -> dict[str, Any]:
    content = (directory / METADATA_FILE).read_bytes()
    if content in (PENDING_TABLE, REVOKED_TABLE):
        raise FileNotFoundError(errno.ENOENT, "the part is not published", str(directory))
    attributes = parse_group(content, directory)
    stored_hash = attributes.pop("seal", None)
    if stored_hash != _hash_serialized_attributes(content) and stored_hash != hash_json(attributes):
        raise CorruptStoreError(directory, "has a table of clips that was altered")
    return attributes


def _hash_serialized_attributes(content: bytes) -> str:
    """The integrity hash if the keys are sorted, without serializing a million entries again."""
    start = content.find(_ATTRIBUTES_PREFIX) + len(_ATTRIBUTES_PREFIX)
    return hash_bytes(content[start : -len(_HASH_SUFFIX)] + b"}")


class Totals(NamedTuple):
    entries: int
    rows: int
    items: int

    @classmethod
    def from_entries(cls, entries: Mapping[str, Entry]) -> "Totals":
        rows = sum(entry.stop - entry.start for entry in entries.values())
        items = sum(entry.item_stop - entry.item_start for entry in entries.values())
        return cls(len(entries), rows, items)


class CatalogSummary(NamedTuple):
    """What `info` shows of a feature's entries."""

    totals: Totals
    notes: dict[str, str]

    @classmethod
    def from_entries(cls, entries: Mapping[str, Entry]) -> "CatalogSummary":
        notes = {clip: entry.note for clip, entry in entries.items() if entry.note}
        return cls(Totals.from_entries(entries), notes)

    @classmethod
    def load_if_current(cls, directory: Location) -> "CatalogSummary | None":
        """The stored summary, if it is current. A text index takes seconds to read."""
        try:
            record = read_verified_group(directory / INDEX_GROUP / _TOTALS_GROUP)
        except (FileNotFoundError, CorruptStoreError):
            return None
        if set(record["parts"]) != list_parts(directory):
            return None
        totals = Totals(record["entries"], record["rows"], record["items"])
        return cls(totals, record.get("notes", {}))


def list_parts(directory: Location) -> set[str]:
    """The published parts, including any that has lost its table."""
    table_sizes = _list_table_sizes(directory)

    def is_unpublished(part: str) -> bool:
        try:
            return (directory / part / METADATA_FILE).read_bytes() in (PENDING_TABLE, REVOKED_TABLE)
        except FileNotFoundError:
            return True

    candidates = [part for part, size in table_sizes.items() if size == len(PENDING_TABLE)]
    unpublished = compress(candidates, map_reads(directory, is_unpublished, candidates))
    return table_sizes.keys() - unpublished


def _list_table_sizes(directory: Location) -> dict[str, int]:
    """The size of each part's table, or -1 if it has none."""
    if isinstance(directory, Path):
        with os.scandir(directory) as children:
            parts = [child for child in children if child.name.startswith(PART_PREFIX)]
        return {part.name: get_file_size(f"{part.path}/{METADATA_FILE}") for part in parts}
    sizes: dict[str, int] = {}
    for path, info in directory.list_objects().items():
        part, _, name = path.key.removeprefix(f"{directory.key}/").partition("/")
        if part.startswith(PART_PREFIX):
            sizes[part] = info.size if name == METADATA_FILE else sizes.get(part, -1)
    return sizes


@dataclass
class Catalog:
    """The current entry of every clip of one feature."""

    directory: Location
    settings_hash: str
    parts: set[str] = field(default_factory=set)
    entries: dict[str, Entry] = field(default_factory=dict)
    saved_parts: frozenset[str] | None = None
    """The parts that the index on disk covers."""

    @classmethod
    def load(cls, directory: Location, settings_hash: str) -> "Catalog":
        """Read the index and any part published since it was written."""
        catalog = cls.from_index(directory, settings_hash)
        catalog.refresh()
        return catalog

    @classmethod
    def from_index(cls, directory: Location, settings_hash: str) -> "Catalog":
        try:
            index = read_verified_group(directory / INDEX_GROUP)
        except (FileNotFoundError, CorruptStoreError):
            return cls(directory, settings_hash)  # the parts hold all that the index did
        parts = frozenset(index["parts"])
        return cls(directory, settings_hash, set(parts), from_table(index), parts)

    def refresh(self) -> None:
        """Catch up with parts that were published or merged away.

        A clip whose part is gone and that no other part holds keeps its entry, so that reading
        it reports damage.
        """
        while (present := list_parts(self.directory)) != self.parts:
            removed = self.parts - present
            self.parts -= removed
            # A merged part may be known already, its entries having lost a tie with the old ones.
            if self._add_parts(present if removed else present - self.parts, present):
                break

    def _add_parts(self, parts: Iterable[str], present: set[str]) -> bool:
        """Merge the entries of `parts`; return False if one was merged away meanwhile."""
        names = sorted(parts)
        tables = map_reads(self.directory, self._read_part_if_present, names)
        for part, entries in zip(names, tables, strict=True):
            if entries is None:
                if part in list_parts(self.directory):
                    raise CorruptStoreError(self.directory / part, "has lost its table of clips")
                self.parts.add(part)  # seen as gone on the next round, which rereads every part
                return False
            self.parts.add(part)
            self.merge_entries(entries, present)
        return True

    def _read_part_if_present(self, part: str) -> dict[str, Entry] | None:
        try:
            return self.read_part(part)
        except FileNotFoundError:
            return None

    def merge_entries(self, entries: Mapping[str, Entry], present: set[str]) -> None:
        """Keep each entry that is of a later generation, or that replaces a removed part."""
        for clip, entry in entries.items():
            known = self.entries.get(clip)
            if (
                known is None
                or entry.generation > known.generation
                or (entry.generation == known.generation and known.part not in present)
            ):
                self.entries[clip] = entry

    def read_part(self, part: str) -> dict[str, Entry]:
        """A part's entries. One that was made with other settings has none for this feature."""
        table = read_verified_group(self.directory / part)
        return from_table(table) if table["settings_hash"] == self.settings_hash else {}

    def group_by_part(self) -> dict[str, dict[str, Entry]]:
        """The current entries of each part that is present."""
        grouped: dict[str, dict[str, Entry]] = {part: {} for part in self.parts}
        for clip, entry in self.entries.items():
            if entry.part in grouped:
                grouped[entry.part][clip] = entry
        return grouped

    def to_groups(self) -> dict[Location, dict[str, Any]]:
        """The attributes of the index and of its totals, by directory."""
        # A lost part stays listed while a clip needs it, so that its loss is never forgotten.
        parts = sorted(self.parts | {entry.part for entry in self.entries.values()})
        index = {"parts": parts, **to_table(self.entries)}
        summary = CatalogSummary.from_entries(self.entries)
        totals = {"parts": parts, **summary.totals._asdict()}
        if summary.notes:
            totals["notes"] = summary.notes
        return {
            self.directory / INDEX_GROUP: add_integrity_hash(index),
            self.directory / INDEX_GROUP / _TOTALS_GROUP: add_integrity_hash(totals),
        }


def read_recorded_entries(directory: Location) -> dict[str, Entry]:
    """Each clip's newest entry in any valid table, even if the rest of the feature is corrupt."""
    catalog = Catalog(directory, settings_hash="")
    parts = list_parts(directory) if directory.is_dir() else set()
    for group in [INDEX_GROUP, *parts]:
        with suppress(FileNotFoundError, CorruptStoreError):
            catalog.merge_entries(from_table(read_verified_group(directory / group)), parts)
    return catalog.entries
