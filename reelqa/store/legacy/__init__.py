"""Import and export the feature files of the original research code, bit for bit."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from reelqa.store.feature import Feature
from reelqa.store.importer import ImportCounts, Importer, ImportOptions, require_paths
from reelqa.store.legacy import hdf5, pickled, tsv, tvqa_regions
from reelqa.store.legacy.common import TVQA_MAX_ROWS, LegacyFormat, select_tvqa_rows
from reelqa.store.store import Store, renamed
from reelqa.util.errors import ReelqaError, format_truncated_list, get_by_name
from reelqa.util.object_storage import Location

FORMATS: dict[str, LegacyFormat] = {
    "tvqa-frames": hdf5.create_per_clip_format("frames", tvqa=True),
    "tvqa-motion": hdf5.create_per_clip_format("motion", tvqa=True),
    "tvqa-concepts": pickled.CONCEPTS,
    "tvqa-regions": tvqa_regions.GROUPED_BY_ARRAY,
    "tvqa-regions-raw": tvqa_regions.GROUPED_BY_FRAME,
    "tgif-frames": hdf5.create_per_clip_format("frames", tvqa=False),
    "tgif-motion": hdf5.create_per_clip_format("motion", tvqa=False),
    "msvd": hdf5.create_video_id_format("vid", first=1),
    "msrvtt": hdf5.create_video_id_format("video", first=0),
    "egovqa": pickled.EGOVQA,
    "nextqa": hdf5.NEXTQA,
    "bottom-up": tsv.BOTTOM_UP,
}


def import_features(
    paths: Sequence[Path], store: Location, layout: str, options: ImportOptions | None = None
) -> dict[str, ImportCounts]:
    """Return, for each feature, how many clips were stored and how many were there already."""
    format_ = get_by_name(FORMATS, layout, "layout")
    options = options or ImportOptions()
    names = renamed(format_.features, options.rename)
    if options.feature is not None or options.fps is not None:
        raise ReelqaError(f"--feature and --fps apply to the layouts npy and hdf5, not {layout}")
    require_paths(paths)
    with ExitStack() as stack:
        importer = Importer(stack, store, layout, names, options)
        for path in paths:
            try:
                for clip in format_.read(path, options):
                    importer.add(clip, path)
            except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
                raise ReelqaError(f"{path} cannot be read as {layout}: {error}") from error
        counts = importer.finish()
    if not counts:
        raise ReelqaError(f"{paths[0]} holds no features in the layout {layout}")
    return counts


class PlannedExport(NamedTuple):
    features: list[Feature]
    write: Callable[[Path], None]
    notes: list[str]
    """A message for each thing in the features that the layout cannot hold."""


def plan_export(
    store: Store, layout: str, rename: Sequence[str], keys: Mapping[str, str] | None
) -> PlannedExport:
    """Check that the store fits a layout. `keys` gives TGIF-QA's key for each GIF's name."""
    format_ = FORMATS[layout]
    features = [store[name] for name in renamed(format_.features, rename).values()]
    for feature in features:
        if feature.layout.kind != format_.kind:
            raise ReelqaError(
                f"{feature.directory} is {feature.layout.kind}; {layout} is {format_.kind}"
            )
        if not feature.clips():
            raise ReelqaError(f"{feature.directory} holds no clips")
    if format_.is_paired:
        _require_same_clips(*features)
    first = features[0]
    clips = first.clips()
    notes = []
    if format_.is_subsampled:
        subsampled = [
            clip for clip in clips if len(select_tvqa_rows(first, clip)) < first.get_row_count(clip)
        ]
        if subsampled:
            notes.append(
                f"Thinned {len(subsampled):,} clips to {TVQA_MAX_ROWS} rows, as TVQA's loaders "
                f"expect: {format_truncated_list(subsampled)}. The layouts npy and hdf5 keep "
                "every row"
            )
    arguments: list[object] = [*features]
    if format_.is_keyed:
        keyed = _assign_gif_keys(clips, keys)
        arguments.append(keyed)
        omitted = [clip for clip in clips if clip not in keyed]
        if omitted:
            notes.append(
                f"Left out {len(omitted):,} clips that no question is about: "
                f"{format_truncated_list(omitted)}"
            )
    return PlannedExport(features, lambda path: format_.write(path, *arguments), notes)


def _require_same_clips(first: Feature, second: Feature) -> None:
    unpaired = sorted(set(first.clips()) ^ set(second.clips()))
    if unpaired:
        raise ReelqaError(
            f"this layout holds {first.name} and {second.name} of the same clips, "
            f"and {format_truncated_list(unpaired)} have only one of them"
        )


def _assign_gif_keys(clips: Sequence[str], keys: Mapping[str, str] | None) -> dict[str, str]:
    numbered = {clip: clip for clip in clips if clip.isdecimal()}
    keyed = numbered | {clip: keys[clip] for clip in clips if keys and clip in keys}
    if not keyed or (keys is None and len(keyed) < len(clips)):
        raise ReelqaError(
            "TGIF-QA's loaders look a GIF up by its key, and "
            f"{format_truncated_list(set(clips) - {*keyed})} "
            "have none; give the folder of their questions with --annotations"
        )
    return keyed
