"""TVQA's region features, in the two HDF5 layouts of Jumperkables/tvqa_modality_bias."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from reelqa.store.feature import Feature
from reelqa.store.hdf5_writer import create_hdf5
from reelqa.store.importer import ImportedClip, ImportOptions
from reelqa.store.layout import Rows
from reelqa.store.legacy.common import (
    LegacyFormat,
    compute_tvqa_times,
    get_export_metadata,
    select_tvqa_rows,
    to_export_dtype,
)
from reelqa.util.errors import ReelqaError

_FRAME_FIELDS = ("num_boxes", "image_id", "image_h", "image_w")


def _list_frame_keys(group: h5py.Group) -> list[str]:
    keys = sorted(group, key=int)
    if not keys or int(keys[0]) > 1 or int(keys[-1]) - int(keys[0]) != len(keys) - 1:
        raise ValueError(f"the frames of {group.name} do not count from 0 or 1 without a gap")
    return keys


def _iterate_frames(
    keys: list[str], times: np.ndarray, read_frame: Callable[[str], Rows]
) -> Iterator[Rows]:
    for items, time in zip(map(read_frame, keys), times, strict=True):
        counts = np.array([len(items["values"])])
        yield {"times": np.array([time]), "counts": counts, **items}


def _read_array_grouped_frame(clip: h5py.Group, key: str) -> Rows:
    # The file counts the background as class 0; a store's classes are lines of the vocabulary.
    classes = clip["classes"][key][()]
    signed = classes.astype(np.int64) if classes.dtype.kind == "u" else classes
    return {
        "values": clip["features"][key][()],
        "scores": clip["scores"][key][()],
        "classes": signed - 1,
    }


def _read_array_grouped(path: Path, options: ImportOptions) -> Iterator[ImportedClip]:
    with h5py.File(path) as file:
        for name in file:
            clip = file[name]
            if "features" not in clip:
                raise ValueError(f"{name} has no features; try the layout tvqa-regions-raw")
            keys = _list_frame_keys(clip["features"])
            times = compute_tvqa_times(name, len(keys), options)
            blocks = _iterate_frames(keys, times, partial(_read_array_grouped_frame, clip))
            metadata = {"first": keys[0], "classes": clip["classes"][keys[0]].dtype.str}
            yield ImportedClip("regions", name, blocks, metadata)


def _iterate_exported_frames(
    feature: Feature, clip: str, *needed: str
) -> Iterator[tuple[str, Rows]]:
    missing = sorted(set(needed) - feature.layout.columns.keys())
    if missing:
        raise ReelqaError(
            f"this layout needs {' and '.join(missing)}, which {feature.directory} lacks"
        )
    first = (get_export_metadata(feature, clip) or {}).get("first", "1")
    for index, row in enumerate(select_tvqa_rows(feature, clip).tolist()):
        items = feature.rows(clip, row, row + 1)
        items["values"] = to_export_dtype(feature, items["values"])
        yield str(int(first) + index).zfill(len(first)), items


def _write_array_grouped(path: Path, feature: Feature) -> None:
    with create_hdf5(path) as file:
        for clip in feature.clips():
            dtype = (get_export_metadata(feature, clip) or {}).get("classes", "<i8")
            for key, items in _iterate_exported_frames(feature, clip, "scores", "classes"):
                file.write_array(f"{clip}/features/{key}", items["values"])
                file.write_array(f"{clip}/scores/{key}", items["scores"])
                file.write_array(f"{clip}/classes/{key}", (items["classes"] + 1).astype(dtype))


def _read_frame_grouped_frame(clip: h5py.Group, key: str) -> Rows:
    return {"values": clip[key]["features"][()], "boxes": clip[key]["boxes"][()]}


def _encode_progression(values: list) -> list:
    """Lists that are constant, or that count up, shrink to their first value and a step."""
    for step in (0, 1):
        if all(type(v) is int and v == values[0] + step * i for i, v in enumerate(values)):
            return [values[0], step, None]
    return values


def _decode_progression(encoded: list, index: int) -> int | str | bytes:
    if encoded[-1] is None:
        first, step, _ = encoded
        return first + step * index
    return encoded[index]


def _read_frame_grouped(path: Path, options: ImportOptions) -> Iterator[ImportedClip]:
    with h5py.File(path) as file:
        for name in file:
            clip = file[name]
            if "features" in clip:
                raise ValueError(f"{name} is grouped by array; try the layout tvqa-regions")
            keys = _list_frame_keys(clip)
            metadata = {}
            for field in _FRAME_FIELDS:
                values = np.concatenate([clip[key][field][()] for key in keys])
                listed = [
                    v.decode("latin1") if isinstance(v, bytes) else v for v in values.tolist()
                ]
                metadata[field] = [
                    values.dtype.str,
                    [] if field == "num_boxes" else _encode_progression(listed),
                ]
            times = compute_tvqa_times(name, len(keys), options)
            blocks = _iterate_frames(keys, times, partial(_read_frame_grouped_frame, clip))
            yield ImportedClip("regions", name, blocks, {"first": keys[0], **metadata})


def _write_frame_grouped(path: Path, feature: Feature) -> None:
    with create_hdf5(path) as file:
        for clip in feature.clips():
            metadata = get_export_metadata(feature, clip) or {}
            if "image_h" not in metadata:
                raise ReelqaError(
                    f"{feature.directory} records no frame sizes; export tvqa-regions"
                )
            for row, (key, items) in enumerate(_iterate_exported_frames(feature, clip, "boxes")):
                file.write_array(f"{clip}/{key}/features", items["values"])
                file.write_array(f"{clip}/{key}/boxes", items["boxes"])
                for field in _FRAME_FIELDS:
                    dtype, encoded = metadata[field]
                    value = (
                        len(items["values"])
                        if field == "num_boxes"
                        else _decode_progression(encoded, row)
                    )
                    if isinstance(value, str):
                        value = value.encode("latin1")
                    file.write_array(f"{clip}/{key}/{field}", np.array([value], dtype))


GROUPED_BY_ARRAY = LegacyFormat(
    ("regions",), "ragged", _read_array_grouped, _write_array_grouped, is_subsampled=True
)
GROUPED_BY_FRAME = LegacyFormat(
    ("regions",), "ragged", _read_frame_grouped, _write_frame_grouped, is_subsampled=True
)
