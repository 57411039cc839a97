"""Thumbnails of a question's clip, from the file that a store or a run records."""

import io
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from reelqa.datasets import DATASETS, Question
from reelqa.datasets.clip_names import find_stored_name, is_path_suffix_match, normalize_clip_name
from reelqa.decode import Sampling
from reelqa.decode.clip_path import to_clip_path
from reelqa.experiments.report.groups import RunGroup
from reelqa.extract.clips import has_source_changed
from reelqa.features.segments import VideoSegment
from reelqa.runs.results import load_result
from reelqa.store import Feature, Source, open_store
from reelqa.streams.contexts import Contexts
from reelqa.streams.fingerprints import compute_fingerprints
from reelqa.util.component_options import parse_string_pairs
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import Location, ObjectPath, parse_location

_FRAMES_PER_CLIP = 4
_MAX_THUMBNAIL_COUNT = 16
_MAX_SIDE = 256
_JPEG_QUALITY = 70
_PAGE_TIMEOUT_SECONDS = 30
_MAX_HASHED_BYTES = 500 * 10**6
_DECODED_CLIPS = "clips"

Span = tuple[float, float]


@dataclass(frozen=True)
class Thumbnails:
    jpegs: dict[float, bytes] = field(default_factory=dict)
    """By their time in seconds."""
    error: str = ""
    """Why there are none."""


@dataclass(frozen=True)
class _Clip:
    source: Source
    span: Span | None
    """In seconds: the part that the run was shown."""
    folder_fps: float


class ThumbnailLoader:
    """Loads the thumbnails of one page, until their total decoding time exceeds a timeout."""

    def __init__(self, store_override: Location | None = None) -> None:
        self._store_override = store_override
        self._stores: dict[RunGroup, Location | None] = {}
        self._seconds_left: float = _PAGE_TIMEOUT_SECONDS
        self._features: dict[Location, list[Feature]] = {}

    def load(
        self, clip: str, span: Span | None, times: Sequence[float], groups: Sequence[RunGroup]
    ) -> Thumbnails:
        """Decode the frames that `groups[0]` was shown, from a path that any group records.

        Without the `times` of those frames, a few are taken evenly from `span`.
        """
        if self._seconds_left <= 0:
            return Thumbnails(
                error=f"decoding the others took over {_PAGE_TIMEOUT_SECONDS} seconds"
            )
        start_time = time.monotonic()
        question = Question("", clip, "", span=span)
        try:
            located = _find_decoded_clip(question, groups[0])
            return _decode_thumbnails(located or self._find_stored_clip(question, groups), times)
        except (ReelqaError, OSError) as error:  # the page is still useful without these frames
            return Thumbnails(error=str(error))
        finally:
            self._seconds_left -= time.monotonic() - start_time

    def _find_stored_clip(self, question: Question, groups: Sequence[RunGroup]) -> _Clip:
        for store in self._iter_stores(groups):
            for feature in self._load_extracted_features(store):
                name = find_stored_name(question, feature)
                if name and feature.entry(name).path:
                    span = _to_seconds(question.span, groups[0], feature.times(name))
                    rate = feature.settings["sampling"].get("folder_fps", Sampling.folder_fps)
                    source = _locate_source(feature.entry(name).source, store)
                    return _Clip(source, span, rate)
        raise ReelqaError("these runs do not record its file")

    def _iter_stores(self, groups: Sequence[RunGroup]) -> Iterator[Location]:
        """Yield each group's store. If none is located, raise with the first one's cause."""
        stores = []
        causes = []
        for group in groups:
            if group not in self._stores:
                self._stores[group] = _locate_store(group, self._store_override)
            if store := self._stores[group]:
                stores.append(store)
                yield store
            elif recorded := group.record.settings.get("store"):
                causes.append(f"the store is no longer at {recorded}; name it with --store")
        if causes and not stores:
            raise ReelqaError(
                f"{self._store_override} does not hold the rows that these runs were scored on"
                if self._store_override
                else causes[0]
            )

    def _load_extracted_features(self, path: Location) -> list[Feature]:
        if path not in self._features:
            store = open_store(path)
            features = [store[name] for name in store.features()]
            self._features[path] = [each for each in features if "sampling" in each.settings]
        return self._features[path]


def _locate_store(group: RunGroup, override: Location | None) -> Location | None:
    """Return `override`, the recorded store, or one that has moved together with the run.

    A store at any path but the recorded one must hold the rows that the run was scored on.
    """
    if override and _has_scored_rows(override, group) is not False:
        return override
    recorded = group.record.settings.get("store")
    if not recorded:
        return None
    location = parse_location(recorded)
    if isinstance(location, ObjectPath) or location.exists():
        return location
    candidates = _iter_relocations(location, group.runs[0].path)
    return next((path for path in candidates if _has_scored_rows(path, group)), None)


def _has_scored_rows(path: Location, group: RunGroup) -> bool | None:
    """Compare a store with the result's fingerprint. None means that the run read no rows."""
    result = load_result(group.runs[0], group.split)
    assert result is not None
    fingerprint = result.data
    streams = [name for name in group.record.features if name in fingerprint]
    if not streams:
        return None
    stored_names = parse_string_pairs(group.record.settings.get("rename", ()), "--rename")
    questions = [Question("", clip, "") for clip in result.columns["clip"]]
    try:
        store = open_store(path)
        features = {name: store[stored_names.get(name, name)] for name in streams}
        actual = compute_fingerprints(Contexts(features, None), questions)
    except ReelqaError:
        return False
    return all(actual[name] == fingerprint[name] for name in streams)


def _locate_source(recorded: Source, anchor: Location) -> Source:
    """Return the clip's source, at its new path if it has moved together with `anchor`."""
    if isinstance(anchor, ObjectPath) or to_clip_path(recorded.path).exists():
        return recorded
    for path in _iter_relocations(Path(recorded.path), anchor):
        with suppress(ReelqaError, OSError):
            relocated = recorded._replace(path=str(path))
            if not has_source_changed(relocated, max_hashed_bytes=_MAX_HASHED_BYTES):
                return relocated
    return recorded


def _iter_relocations(recorded: Path, anchor: Path) -> Iterator[Path]:
    """Yield the existing paths that join a parent of `anchor` with a suffix of `recorded`."""
    for first_part in range(1, len(recorded.parts)):
        for parent in anchor.absolute().parents:
            candidate = parent.joinpath(*recorded.parts[first_part:])
            with suppress(PermissionError):
                if candidate.exists():
                    yield candidate


def _find_decoded_clip(question: Question, group: RunGroup) -> _Clip | None:
    """Look in clips.json, where a run lists the files that it decoded itself."""
    clip_name = normalize_clip_name(question.clip)
    for run in group.members[0].runs:
        sources = run.read_json(_DECODED_CLIPS) if run.has_json(_DECODED_CLIPS) else {}
        paths = [p for p in sources if is_path_suffix_match(normalize_clip_name(p), clip_name)]
        if len(paths) == 1:
            span = _to_seconds(question.span, group, row_times=np.zeros(0))
            source = _locate_source(Source(*sources[paths[0]]), run.path)
            return _Clip(source, span, group.options.get("folder_fps") or Sampling.folder_fps)
    return None


def _to_seconds(span: Span | None, group: RunGroup, row_times: np.ndarray) -> Span | None:
    dataset = group.options["dataset"]
    is_built_in = dataset in DATASETS  # any other must not be imported
    if span and is_built_in and DATASETS[dataset].span_in_rows:
        times = row_times[int(span[0]) : int(span[1]) + 1]
        return (float(times[0]), float(times[-1])) if len(times) else None
    return None if group.options.get("no_timestamps") else span


def _decode_thumbnails(clip: _Clip, times: Sequence[float]) -> Thumbnails:
    path = clip.source.path
    if not to_clip_path(path).exists():
        raise ReelqaError(f"the clip is no longer at {path}")
    if has_source_changed(clip.source, max_hashed_bytes=_MAX_HASHED_BYTES):
        raise ReelqaError(f"{path}: it is not the file that the run was shown")
    stride = math.ceil(len(times) / _MAX_THUMBNAIL_COUNT)
    thumbnail_times = tuple(sorted(times)[::stride]) if times else None
    segment = VideoSegment(
        "", clip.source, clip.span, folder_numbering="any", frame_times=thumbnail_times
    )
    batch = segment.read_frames(_FRAMES_PER_CLIP, _MAX_SIDE, clip.folder_fps)
    jpegs: dict[float, bytes] = {}
    for seconds, frame in zip(batch.times or [0.0], batch.frames, strict=True):
        jpeg = _encode_jpeg(Image.fromarray(frame))
        if times or jpeg not in jpegs.values():  # a short span gives one frame many times
            jpegs[seconds] = jpeg
    return Thumbnails(jpegs)


def _encode_jpeg(image: Image.Image) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=_JPEG_QUALITY)
    return encoded.getvalue()
