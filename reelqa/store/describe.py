"""Summarize a store for `reelqa info`. File sizes are checked, but no row is read."""

from functools import cache, partial
from pathlib import Path
from typing import Any

from reelqa.store.catalog import Catalog, CatalogSummary, list_parts
from reelqa.store.feature import Feature, read_record
from reelqa.store.merge import compute_stored_bytes
from reelqa.store.replacement import get_feature_directory, list_replacement_directories
from reelqa.store.shard_validation import has_json_terminator, is_part_complete
from reelqa.store.store import Store, find_missing_features, read_run_logs
from reelqa.store.zarr_format import (
    INDEX_GROUP,
    METADATA_FILE,
    QUARANTINE_DIRECTORY,
    CorruptStoreError,
    map_reads,
)
from reelqa.util.errors import AbortedError, ReelqaError
from reelqa.util.progress import format_bytes

_MAX_LISTED_NOTES = 10


def describe_store(store: Store) -> dict[str, Any]:
    features = {}
    incomplete = dict.fromkeys(find_missing_features(store.path), "the whole feature is missing")
    for name in store.features():
        if read_record(get_feature_directory(store.path, name)) is None:
            incomplete[name] = "its settings are lost or altered"
            continue
        features[name], problems = _describe_feature(store[name])
        if problems:
            incomplete[name] = "; ".join(problems)
    replacements = {
        str(directory): _describe_feature(Feature(directory))[0]
        for directory in list_replacement_directories(store.path)
        if read_record(directory)
    }
    return {
        "path": str(store.path),
        "features": features,
        "incomplete": incomplete,
        "replacements": replacements,
        "set_aside": sorted(map(str, (store.path / QUARANTINE_DIRECTORY).glob("*"))),
        "failed": _find_unresolved_failures(store),
    }


def _describe_feature(feature: Feature) -> tuple[dict[str, Any], list[str]]:
    """A feature's record with the counts of what is on disk, and a list of its problems."""
    parts = list_parts(feature.directory)
    problems = []
    if not has_json_terminator(feature.directory / INDEX_GROUP / METADATA_FILE):
        problems.append("its index is missing or cut short")
    complete_count = sum(map_reads(feature.directory, partial(is_part_complete, feature), parts))
    if complete_count < len(parts):
        problems.append(f"{len(parts) - complete_count:,} of its parts have missing or short files")

    summary = None if problems else CatalogSummary.load_if_current(feature.directory)
    absent: dict[str, str] = {}
    if summary is None:
        entries = _load_readable_catalog(feature, parts).entries
        absent = feature.absent(entries)
        summary = CatalogSummary.from_entries(
            {clip: entries[clip] for clip in entries if clip not in absent}
        )
    if absent:
        problems.append(f"the rows of {len(absent):,} more entries are missing")
    counts = {
        "entries": summary.totals.entries,
        "missing": len(absent),
        "rows": summary.totals.rows,
        "bytes": compute_stored_bytes(feature, summary.totals),
        "parts": len(parts),
        "notes": summary.notes,
    }
    return {**counts, **feature.record}, problems


def _load_readable_catalog(feature: Feature, parts: set[str]) -> Catalog:
    """The feature's catalog, without the tables that cannot be read."""
    try:
        return feature.catalog
    except CorruptStoreError:
        catalog = Catalog.from_index(feature.directory, feature.settings_hash)
    for part in sorted(parts):
        try:
            catalog.merge_entries(catalog.read_part(part), parts)
        except (FileNotFoundError, CorruptStoreError):
            continue
    return catalog


def _find_unresolved_failures(store: Store) -> dict[str, str]:
    """The cause for each file that failed in some run, and that no later run has stored."""

    @cache
    def get_modification_times(name: str) -> dict[str, int]:
        try:
            entries = store[name].catalog.entries.values()
        except AbortedError:
            raise
        except ReelqaError:  # the feature was never made, or is reported as incomplete
            return {}
        return {entry.path: entry.modified_ns for entry in entries}

    failed: dict[str, str] = {}
    for run in read_run_logs(store.path):
        for path, cause in run["failed"].items():
            unresolved_times = (None, *run.get("outdated", {}).get(path, ()))
            if any(
                get_modification_times(name).get(path) in unresolved_times
                for name in run["features"]
            ):
                failed[path] = cause
    return failed


def format_description(record: dict[str, Any]) -> str:
    lines = [record["path"]]
    for name, feature in record["features"].items():
        lines += _format_feature(name, feature)
    for directory, feature in record["replacements"].items():
        lines += _format_feature(f"Unfinished replacement of {Path(directory).name}", feature)
        lines.append(f"  --replace-feature resumes it; to give it up, delete {directory}")
    lines += [f"Set aside by a repair: {directory}" for directory in record["set_aside"]]
    lines += [f"Failed: {path}: {cause}" for path, cause in record["failed"].items()]
    lines += [f"Incomplete: {name}: {cause}" for name, cause in record["incomplete"].items()]
    if record["incomplete"]:
        lines.append("If this store is a copy, finish copying it. Otherwise run `reelqa verify`.")
    return "\n".join(lines)


def _format_feature(name: str, feature: dict[str, Any]) -> list[str]:
    layout = feature["layout"]
    values = layout["columns"]["values"]
    shape = f"{'x'.join(map(str, values['shape']))} {values['dtype']}"
    kind = {"strings": "strings", "ragged": f"items of {shape}", "dense": shape}[layout["kind"]]
    unit = "clips" if layout["timed"] else "entries"
    lines = [
        f"{name}: {feature['entries']:,} {unit}, {feature['rows']:,} rows, {kind}, "
        f"{format_bytes(feature['bytes'])} in {feature['parts']:,} parts"
    ]
    sampling = feature["settings"].get("sampling")
    if sampling:
        lines.append("  sampling: " + ", ".join(f"{k} {v}" for k, v in sampling.items()))
    weights = feature.get("provenance", {}).get("weights")
    if weights:
        lines.append(f"  weights: {weights['source']} ({weights['sha256'][:12]})")
    notes = sorted(feature["notes"].items())
    lines += [f"  note on {clip}: {note}" for clip, note in notes[:_MAX_LISTED_NOTES]]
    if len(notes) > _MAX_LISTED_NOTES:
        lines.append(
            f"  {len(notes) - _MAX_LISTED_NOTES:,} more clips have notes; --json lists all"
        )
    return lines
