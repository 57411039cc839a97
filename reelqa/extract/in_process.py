"""The features of one file or one array of frames, in this process and with no store."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from reelqa import accel
from reelqa.decode import Sampling
from reelqa.decode.clip_path import ClipLike, ClipPath, to_clip_path
from reelqa.extract.extractor_spec import ExtractorSpec, load_networks
from reelqa.extract.options import ExtractOptions
from reelqa.extract.rows import compute_batch, to_rows
from reelqa.extract.streaming import (
    ExtractorInput,
    iterate_input_batches,
    prepare_frame_inputs,
    read_extractor_inputs,
)
from reelqa.features import Extractor
from reelqa.store import Layout, Rows
from reelqa.store.layout import concatenate_rows, split_values
from reelqa.util.errors import ClipError, ReelqaError
from reelqa.util.object_storage import ObjectPath
from reelqa.util.process_resources import get_core_count


@dataclass(frozen=True)
class Extracted:
    """One feature of one clip."""

    values: Any
    """As `Store.read` gives them, but in float32: an array, or a list of arrays or of strings."""
    times: np.ndarray
    """Return each row's time in seconds."""
    arrays: Rows
    """Every array of the feature's layout, such as `boxes` or `ends`."""


def compute_features(
    clip: ClipLike | np.ndarray | Iterable[np.ndarray], **options: Any
) -> dict[str, Extracted]:
    """Compute the features of a video, GIF, frame directory, image or array of frames.

    The keywords are those of `ExtractOptions`, and the default is the `modern` recipe's `frames`.
    An array is (n, height, width, 3) uint8 RGB, and each of its frames becomes one row, at `fps`.
    The networks stay loaded for the next call.
    """
    if "recipe" not in options:
        options = {"recipe": "modern", "features": ("frames",), **options}
    extract_options = ExtractOptions(**options)
    computed = compute_clip_rows(clip, extract_options.resolve(), extract_options.get_sampling())
    return {feature: _to_extracted(rows, layout) for feature, (rows, layout) in computed.items()}


def compute_clip_rows(
    clip: ClipLike | Iterable[np.ndarray],
    specs: Sequence[ExtractorSpec],
    sampling: Sampling,
    clip_name: str | None = None,
) -> dict[str, tuple[Rows, Layout]]:
    """Each feature's rows and layout. `clip_name` defaults to the stem of the path."""
    with accel.tuned_process():
        networks = load_networks(specs)
        if isinstance(clip, str | os.PathLike | ObjectPath):
            path = to_clip_path(clip)
            inputs = _read_file_inputs(path, clip_name or path.stem, sampling, networks)
        else:
            inputs = _prepare_array_inputs(clip, sampling.fps, networks)
        batches = _compute_batches(inputs, networks)
    computed = {}
    for index, spec in enumerate(specs):
        for output, feature in spec.outputs.items():
            layout = networks[index].layouts[output]
            computed[feature] = concatenate_rows(batches[index, output], layout), layout
    return computed


def _read_file_inputs(
    path: ClipPath, clip_name: str, sampling: Sampling, networks: Sequence[Extractor]
) -> Iterator[ExtractorInput]:
    try:
        bound = {index: network.for_clip(clip_name) for index, network in enumerate(networks)}
        yield from read_extractor_inputs(path, sampling, bound, threads=get_core_count())
    except ClipError as error:
        raise ClipError(f"{path}: {error}") from error


def _prepare_array_inputs(
    frames: Iterable[np.ndarray], fps: float, networks: Sequence[Extractor]
) -> Iterator[ExtractorInput]:
    if any(network.source == "sound" for network in networks):
        raise ReelqaError("frames have no sound; give a file, or choose with features=")
    timeline = ((partial(_copy_rgb_frame, frame), [row / fps]) for row, frame in enumerate(frames))
    return prepare_frame_inputs(timeline, dict(enumerate(networks)))


def _copy_rgb_frame(frame: Any) -> np.ndarray:
    rgb = np.array(frame, order="C")  # a copy, which torch may take as writable
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3:
        raise ReelqaError(
            f"frames must be (n, height, width, 3) uint8, but one is {rgb.shape} {rgb.dtype}"
        )
    return rgb


def _compute_batches(
    inputs: Iterable[ExtractorInput], networks: Sequence[Extractor]
) -> dict[tuple[int, str], list[Rows]]:
    """The batches of rows for each (network index, output)."""
    batches = defaultdict(list)
    for index, batch in iterate_input_batches(inputs, dict(enumerate(networks))):
        network = networks[index]
        computed = compute_batch(network, [item.prepared for item in batch])
        times = [item.time for item in batch]
        for output in network.requested_outputs:
            batches[index, output].append(to_rows(computed, output, network.layouts[output], times))
    return batches


def _to_extracted(rows: Rows, layout: Layout) -> Extracted:
    arrays = {
        name: rows[name].astype("float32" if column.dtype == "float16" else column.dtype)
        for name, column in layout.arrays.items()
    }
    return Extracted(split_values(arrays, layout), arrays["times"], arrays)
