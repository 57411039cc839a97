"""What the legacy formats share: their interface, TVQA's subsampling, and export types."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from reelqa.store.feature import Feature
from reelqa.store.importer import ImportedClip, ImportOptions
from reelqa.util.errors import ReelqaError

TVQA_FPS = 3
TVQA_MAX_ROWS = 300


@dataclass(frozen=True)
class LegacyFormat:
    features: tuple[str, ...]
    kind: Literal["dense", "ragged", "strings"]
    read: Callable[[Path, ImportOptions], Iterator[ImportedClip]]
    write: Callable[..., None]
    """Takes the file to make or the empty directory to fill, then each feature."""
    is_subsampled: bool = False
    """Whether `write` keeps only `select_tvqa_rows` of each clip."""
    is_paired: bool = False
    """Whether each clip must have both features."""
    is_keyed: bool = False
    """Whether `write` lastly takes the number that stands for each clip to write."""


def get_export_metadata(feature: Feature, clip: str) -> Any:
    """An imported clip has no source file, so its entry's path holds this metadata, as JSON."""
    entry = feature.entry(clip)
    return json.loads(entry.path) if entry.path and not entry.content else None


def compute_tvqa_times(clip: str, row_count: int, options: ImportOptions) -> np.ndarray:
    """A clip with exactly 300 rows may have been subsampled from any number of frames."""
    frame_count: float = row_count
    if row_count == TVQA_MAX_ROWS:
        if clip not in options.frame_count_by_clip:
            raise ReelqaError(
                f"{clip} has {row_count} rows, so it may be thinned and their times are unknown; "
                "give TVQA's frm_cnt_cache.json with --frame-counts"
            )
        count = options.frame_count_by_clip[clip]
        if not isinstance(count, int | float) or count % 1 != 0:
            raise ReelqaError(f"{options.frame_counts} gives {clip} {count!r} frames, not a count")
        frame_count = max(row_count, count)
    return np.arange(row_count) * frame_count / (max(row_count, 1) * TVQA_FPS)


def select_tvqa_rows(feature: Feature, clip: str) -> np.ndarray:
    """The rows to export. TVQA's loaders count 3 a second, and assume subsampled long clips."""
    count = feature.get_row_count(clip)
    if feature.settings.get("imported", "").startswith("tvqa"):
        return np.arange(count)
    if feature.layout.fps != TVQA_FPS:
        raise ReelqaError(f"TVQA's loaders need rows at 3 FPS, which {feature.directory} lacks")
    exported_count = min(count, TVQA_MAX_ROWS)
    return np.arange(exported_count) * count // max(exported_count, 1)


def to_export_dtype(feature: Feature, values: np.ndarray) -> np.ndarray:
    """Imports keep their type; extracted features widen to the float32 that old code expects."""
    widen = values.dtype == np.float16 and "imported" not in feature.settings
    return values.astype(np.float32) if widen else values
