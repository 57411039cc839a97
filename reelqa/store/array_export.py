"""Write features as NumPy files or as one HDF5 file, with every row and its time.

Both have one shape. `<feature>/<clip>` holds the values, in their stored type, and
`<feature>.<array>/<clip>` holds each other array, such as `frames.times/kitchen`. No feature has
a dot in its name, so the two cannot collide.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np

from reelqa.store.feature import Feature
from reelqa.store.hdf5_writer import create_hdf5
from reelqa.store.layout import Layout, text_key

_MAX_NAME_BYTES = 250


def write_npy(directory: Path, features: Sequence[Feature]) -> None:
    for feature in features:
        keys = _assign_keys(feature.clips(), reserved=())
        (directory / feature.name).mkdir()
        (directory / f"{feature.name}.json").write_text(
            json.dumps(_build_record(feature, keys), indent=1)
        )
        for clip, array, relative_path in _iterate_arrays(feature, keys):
            path = directory / f"{relative_path}.npy"
            path.parent.mkdir(parents=True, exist_ok=True)
            # Exclusive, since a file system that ignores case would let two clips share a file.
            with path.open("xb") as file:
                if _is_text(feature, array):
                    np.save(file, np.array(feature.values(clip), np.str_))
                    continue
                dtype = np.dtype(feature.layout.arrays[array].dtype)
                shape = _get_shape(feature, clip, array)
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                for block in feature.blocks(clip, array):
                    file.write(block.data)


def write_hdf5(path: Path, features: Sequence[Feature]) -> None:
    with create_hdf5(path) as file:
        for feature in features:
            clips = feature.clips()
            groups = {str(group) for clip in clips for group in PurePosixPath(clip).parents}
            keys = _assign_keys(clips, reserved=groups)
            file.write_attribute(feature.name, "reelqa", json.dumps(_build_record(feature, keys)))
            for clip, array, key in _iterate_arrays(feature, keys):
                if _is_text(feature, array):
                    file.write_array(key, feature.values(clip), h5py.string_dtype())
                    continue
                dtype = feature.layout.arrays[array].dtype
                shape = _get_shape(feature, clip, array)
                file.write_blocks(key, shape, dtype, feature.blocks(clip, array))


def _iterate_arrays(feature: Feature, keys: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    """Each clip's arrays, with the relative path of each in the export."""
    for clip in feature.iterate_prefetched(keys):
        for array in list_exported_arrays(feature.layout):
            yield clip, array, f"{get_group_name(feature.name, array)}/{keys[clip]}"


def list_exported_arrays(layout: Layout) -> list[str]:
    """Strings are exported whole, so their byte counts are left out."""
    return [array for array in layout.arrays if array != "counts" or layout.kind != "strings"]


def get_group_name(feature_name: str, array: str) -> str:
    return feature_name if array == "values" else f"{feature_name}.{array}"


def _is_text(feature: Feature, array: str) -> bool:
    return feature.layout.kind == "strings" and array == "values"


def _get_shape(feature: Feature, clip: str, array: str) -> tuple[int, ...]:
    return feature.length(clip, array), *feature.layout.arrays[array].shape


def _assign_keys(clips: Sequence[str], reserved: Collection[str]) -> dict[str, str]:
    """Each clip's name in the export: its own, unless that is no usable relative path."""
    return {
        clip: clip if _is_usable(clip) and clip not in reserved else f"_{text_key(clip)}"
        for clip in clips
    }


def _is_usable(clip: str) -> bool:
    if "\0" in clip or any("\ud800" <= character <= "\udfff" for character in clip):
        return False
    return all(
        part not in ("", ".", "..") and len(part.encode()) <= _MAX_NAME_BYTES
        for part in clip.split("/")
    )


def _build_record(feature: Feature, keys: dict[str, str]) -> dict[str, Any]:
    """How the feature was made, its clips' notes and durations, and the renamed clips."""
    renamed = {clip: key for clip, key in keys.items() if key != clip}
    entries = {clip: feature.entry(clip) for clip in keys}
    notes = {clip: entry.note for clip, entry in entries.items() if entry.note}
    durations = {clip: e.duration_seconds for clip, e in entries.items() if e.duration_seconds}
    return {**feature.record, "notes": notes, "durations": durations, "renamed": renamed}
