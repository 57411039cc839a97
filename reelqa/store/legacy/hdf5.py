"""HDF5 files of dense features."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path

import h5py
import numpy as np

from reelqa.store.feature import BLOCK_BYTES, Feature
from reelqa.store.hdf5_writer import Hdf5Writer, create_hdf5
from reelqa.store.importer import ImportedClip, ImportOptions
from reelqa.store.layout import Rows
from reelqa.store.legacy.common import (
    LegacyFormat,
    compute_tvqa_times,
    get_export_metadata,
    select_tvqa_rows,
    to_export_dtype,
)
from reelqa.util.errors import ReelqaError, format_truncated_list

_DOUBLED_SHOW_PREFIX = re.compile(r"^([a-z]+_)\1")


def _read_blocks(dataset: h5py.Dataset, times: np.ndarray | None) -> Iterator[Rows]:
    step = max(1, BLOCK_BYTES // (math.prod(dataset.shape[1:]) * dataset.dtype.itemsize))
    for start in range(0, max(1, len(dataset)), step):
        timed = {} if times is None else {"times": times[start : start + step]}
        yield {**timed, "values": dataset[start : start + step]}


def _read_per_clip(
    feature: str, tvqa: bool, path: Path, options: ImportOptions
) -> Iterator[ImportedClip]:
    with h5py.File(path) as file:
        for key in file:
            dataset = file[key]
            if not isinstance(dataset, h5py.Dataset):
                raise ValueError(f"{key} is a group, where one dataset for each clip was expected")
            name = _DOUBLED_SHOW_PREFIX.sub(r"\1", key) if tvqa else key
            is_flat = dataset.ndim == 1  # TGIF's shortest GIFs have one row, without its axis
            metadata: dict[str, str | bool] = {}
            if key != name:
                metadata["key"] = key
            if is_flat:
                metadata["flat"] = True
            rows = dataset[()][None] if is_flat else dataset
            times = compute_tvqa_times(name, len(rows), options) if tvqa else None
            yield ImportedClip(feature, name, _read_blocks(rows, times), metadata or None)


def _write_clip(file: Hdf5Writer, key: str, feature: Feature, clip: str, rows: np.ndarray) -> None:
    column = feature.layout.columns["values"]
    metadata = get_export_metadata(feature, clip) or {}
    key = metadata.get("key", key)
    if metadata.get("flat"):
        file.write_array(key, feature.values(clip)[0])
        return
    dtype = to_export_dtype(feature, np.empty(0, column.dtype)).dtype
    file.write_blocks(key, (len(rows), *column.shape), dtype, _select_rows(feature, clip, rows))


def _select_rows(feature: Feature, clip: str, rows: np.ndarray) -> Iterator[np.ndarray]:
    start = 0
    for block in feature.blocks(clip, "values"):
        low, high = np.searchsorted(rows, [start, start + len(block)])
        yield to_export_dtype(feature, block[rows[low:high] - start])
        start += len(block)


def _write_tvqa(path: Path, feature: Feature) -> None:
    with create_hdf5(path) as file:
        for clip in feature.clips():
            _write_clip(file, clip, feature, clip, select_tvqa_rows(feature, clip))


def _write_tgif(path: Path, feature: Feature, keys: Mapping[str, str]) -> None:
    with create_hdf5(path) as file:
        for clip, key in keys.items():
            _write_clip(file, key, feature, clip, np.arange(feature.get_row_count(clip)))


def create_per_clip_format(feature: str, *, tvqa: bool) -> LegacyFormat:
    """One dataset for each clip."""
    read = partial(_read_per_clip, feature, tvqa)
    if tvqa:
        return LegacyFormat((feature,), "dense", read, _write_tvqa, is_subsampled=True)
    return LegacyFormat((feature,), "dense", read, _write_tgif, is_keyed=True)


def _read_by_id(
    prefix: str, first: int, path: Path, options: ImportOptions
) -> Iterator[ImportedClip]:
    with h5py.File(path) as file:
        for feature, key in (("frames", "vgg"), ("motion", "c3d")):
            for row, values in enumerate(_get_video_dataset(file, key), first):
                yield ImportedClip(feature, f"{prefix}{row}", [{"values": values}])


def _get_video_dataset(file: h5py.File, key: str) -> h5py.Dataset:
    if key not in file or file[key].ndim != 3:
        raise ValueError(f"it has no (videos, steps, width) dataset {key!r}")
    return file[key]


def _write_videos(file: Hdf5Writer, key: str, clips: list[str], *features: Feature) -> None:
    """One (videos, steps, width) dataset, with the features side by side."""

    def read_video(clip: str) -> np.ndarray:
        return np.concatenate([to_export_dtype(f, f.values(clip)) for f in features], 1)

    row_count = features[0].get_row_count(clips[0])
    for feature, clip in product(features, clips):
        if feature.get_row_count(clip) != row_count:
            raise ReelqaError(
                f"{clip} has {feature.get_row_count(clip)} rows and {clips[0]} has "
                f"{row_count}; this layout needs one count for all, as from "
                "`reelqa extract --frame-count`"
            )
    first = read_video(clips[0])
    blocks = (read_video(clip)[None] for clip in clips)
    file.write_blocks(key, (len(clips), *first.shape), first.dtype, blocks)


def _write_by_id(prefix: str, first: int, path: Path, frames: Feature, motion: Feature) -> None:
    clips = [f"{prefix}{row}" for row in range(first, first + len(frames.clips()))]
    missing = [clip for clip in clips if clip not in frames]
    if missing:
        raise ReelqaError(
            f"rows stand for numbered clips here, and {format_truncated_list(missing)} are absent"
        )
    with create_hdf5(path) as file:
        _write_videos(file, "vgg", clips, frames)
        _write_videos(file, "c3d", clips, motion)


def create_video_id_format(prefix: str, *, first: int) -> LegacyFormat:
    """video_feature_20.h5, whose rows are the videos in the order of their ids."""
    read = partial(_read_by_id, prefix, first)
    write = partial(_write_by_id, prefix, first)
    return LegacyFormat(("frames", "motion"), "dense", read, write, is_paired=True)


def _read_nextqa(path: Path, options: ImportOptions) -> Iterator[ImportedClip]:
    with h5py.File(path) as file:
        ids = file["ids"][()]
        for row, (video, values) in enumerate(
            zip(ids, _get_video_dataset(file, "feat"), strict=True)
        ):
            name = video.decode() if isinstance(video, bytes) else str(video)
            metadata = {"file": path.name, "row": row, "ids": ids.dtype.str}
            for feature, half in zip(("frames", "motion"), np.split(values, 2, 1), strict=True):
                yield ImportedClip(feature, name, [{"values": half}], metadata)


def _write_nextqa(path: Path, frames: Feature, motion: Feature) -> None:
    if frames.width != motion.width:
        raise ReelqaError(
            f"this layout is read as two equal halves, but frames are {frames.width} wide and "
            f"motion is {motion.width}"
        )
    metadata_by_clip = {
        clip: get_export_metadata(frames, clip) or {"ids": "<i8"} for clip in frames.clips()
    }
    clips = sorted(
        metadata_by_clip,
        key=lambda c: (metadata_by_clip[c].get("file", ""), metadata_by_clip[c].get("row", 0)),
    )
    try:
        ids = np.array([clip.encode() for clip in clips]).astype(metadata_by_clip[clips[0]]["ids"])
    except ValueError as error:
        raise ReelqaError(f"NExT-QA's clips are named by numbers: {error}") from error
    with create_hdf5(path) as file:
        file.write_array("ids", ids)
        _write_videos(file, "feat", clips, frames, motion)


NEXTQA = LegacyFormat(("frames", "motion"), "dense", _read_nextqa, _write_nextqa, is_paired=True)
