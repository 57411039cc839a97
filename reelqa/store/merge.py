"""Rewrite parts: merge small ones, and drop superseded or corrupt clips."""

import logging
from collections.abc import Mapping, Set

from reelqa.store.backend import StorageBackend
from reelqa.store.catalog import Entry, Totals
from reelqa.store.feature import Feature
from reelqa.store.part import Destination, PartWriter
from reelqa.store.zarr_format import CorruptStoreError

logger = logging.getLogger(__name__)

SMALL_PART_BYTES = 32 * 2**20
MAX_PART_BYTES = 256 * 2**20


def compute_stored_bytes(feature: Feature, totals: Totals) -> int:
    layout = feature.layout
    return sum(
        column.nbytes * (totals.items if layout.is_item_array(name) else totals.rows)
        for name, column in layout.arrays.items()
    )


def create_next_destination(
    feature: Feature, backend: StorageBackend, peer_generation: int = 0
) -> Destination:
    generations = (entry.generation for entry in feature.catalog.entries.values())
    newest = max(peer_generation, max(generations, default=0))
    token = backend.lease_token
    scratch = None if token else backend.scratch_directory
    return Destination(
        feature.directory, scratch, feature.layout, feature.settings_hash, newest + 1, token
    )


def merge_small_parts(feature: Feature, backend: StorageBackend) -> None:
    catalog = feature.catalog
    destination = create_next_destination(feature, backend)
    groups: list[dict[str, dict[str, Entry]]] = [{}]
    total = 0
    for part, entries in sorted(catalog.group_by_part().items()):
        size = compute_stored_bytes(feature, Totals.from_entries(entries))
        has_other_settings = not entries and not catalog.read_part(part)
        if size >= SMALL_PART_BYTES or has_other_settings:
            continue
        if total + size > MAX_PART_BYTES:
            groups.append({})
            total = 0
        groups[-1][part] = entries
        total += size
    for group in groups:
        if len(group) > 1 or not all(group.values()):
            retained = {
                clip: entry for entries in group.values() for clip, entry in entries.items()
            }
            try:
                copy_to_new_part(feature, destination, retained)
            except CorruptStoreError as error:  # in older clips; this run's clips are valid
                logger.warning("Warning: %s", error)
                continue
            backend.remove_parts([feature.directory / part for part in group])
            catalog.parts.difference_update(group)


def remove_clips(feature: Feature, backend: StorageBackend, clips: Set[str]) -> None:
    """Rewrite each part that holds any version of `clips` without them."""
    catalog = feature.catalog
    destination = create_next_destination(feature, backend)
    for part, entries in catalog.group_by_part().items():
        if clips.isdisjoint(catalog.read_part(part)):
            continue
        retained = {clip: entry for clip, entry in entries.items() if clip not in clips}
        copy_to_new_part(feature, destination, retained)
        backend.remove_parts([feature.directory / part])
        catalog.parts.discard(part)
    for clip in clips:
        del catalog.entries[clip]


def copy_to_new_part(
    feature: Feature, destination: Destination, entries: Mapping[str, Entry]
) -> None:
    """Publish one part that holds just these entries, and point the catalog at it."""
    if not entries:
        return
    with feature.bypass_cache(), PartWriter(destination) as writer:
        try:
            for clip, entry in feature.iterate_entries(sorted(entries.items())):
                _copy_clip(feature, clip, entry, writer)
        except BaseException:
            writer.entries.clear()  # publish nothing; the old parts stay as they are
            raise
    feature.catalog.entries.update(writer.entries)
    feature.catalog.parts.add(writer.name)


def _copy_clip(feature: Feature, clip: str, entry: Entry, writer: PartWriter) -> None:
    try:
        for array in feature.layout.arrays:
            for block in feature.unchecked_blocks(entry, array):
                writer.append_array(array, block)
    except FileNotFoundError as error:
        raise CorruptStoreError(error.filename, "is missing") from None
    copied = writer.commit(
        clip,
        entry.source,
        entry.generation,
        note=entry.note,
        duration_seconds=entry.duration_seconds,
    )
    if copied.checksum != entry.checksum:
        raise CorruptStoreError(feature.directory / entry.part, f"holds altered rows for {clip!r}")
