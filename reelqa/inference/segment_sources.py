"""The sources of a zero-shot predictor: the segments of a dataset, or of one raw clip."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from reelqa.datasets import Question
from reelqa.datasets.subtitles import Cue
from reelqa.extract import compute_features
from reelqa.extract.from_metadata import extract_clip_from_metadata
from reelqa.features.segments import FrameBatch, VideoSegment
from reelqa.inference.base import FeatureSource
from reelqa.inference.clip_rows import ClipSelectionInputs
from reelqa.inference.frame_selection import FrameSelection
from reelqa.inference.speech import add_speech
from reelqa.inference.video_input import VideoInput
from reelqa.runs.zero_shot_options import DEFAULT_FRAME_COUNT, AnswerOptions
from reelqa.store import Feature, Source
from reelqa.streams.contexts import Contexts
from reelqa.util.errors import ClipError, ReelqaError
from reelqa.util.object_storage import Location

logger = logging.getLogger(__name__)

TRANSCRIPT = "transcript"


def read_segment_frames(segment: VideoSegment, options: AnswerOptions) -> FrameBatch:
    frame_count = options.frame_count or DEFAULT_FRAME_COUNT
    return segment.read_frames(frame_count, options.frame_size, options.effective_folder_fps)


@dataclass
class _SegmentSource(FeatureSource):
    has_segments = True

    options: AnswerOptions
    _last_frames: tuple[VideoSegment, FrameBatch] | None = field(default=None, init=False)
    _read_times: dict[VideoSegment, tuple[float, ...]] = field(default_factory=dict, init=False)

    def _get_rows_feature(self) -> Feature:
        raise NotImplementedError

    def read_frames(self, question: Question) -> FrameBatch:
        segment = self.get_segment(question)
        if self._last_frames is None or self._last_frames[0] != segment:
            self._last_frames = segment, read_segment_frames(segment, self.options)
            self._read_times[segment] = self._last_frames[1].times
        return self._last_frames[1]

    def read_rows(self, question: Question) -> np.ndarray:
        segment = self.get_segment(question)
        if segment.rows is None:
            raise ReelqaError("read_rows needs a predictor with reads_rows = True, and no --blind")
        feature = self._get_rows_feature()
        indices = self._select_row_indices(feature, segment)
        if feature.layout.timed and not segment.is_still_image:
            self._read_times[segment] = tuple(feature.times(segment.clip)[indices].tolist())
        rows = feature.values(segment.clip, indices[0], indices[-1] + 1)
        return rows[indices - indices[0]]

    def _select_row_indices(self, feature: Feature, segment: VideoSegment) -> np.ndarray:
        assert segment.rows
        if segment.frame_times:
            indices = np.array(feature.rows_on_screen(segment.clip, segment.frame_times))
            last_index = feature.get_row_count(segment.clip) - 1
            duration_seconds = feature.entry(segment.clip).duration_seconds
            if indices[-1] > last_index and segment.frame_times[-1] >= duration_seconds:
                raise ClipError(
                    f"the frame time {segment.frame_times[-1]:g} s is after the end of "
                    f"{segment.clip!r} in {feature.directory}"
                )
            return indices.clip(max=last_index)
        start, stop = segment.rows
        count = min(stop - start, self.options.frame_count or stop - start)
        return start + (2 * np.arange(count) + 1) * (stop - start) // (2 * count)

    def get_frame_times(self, question: Question) -> tuple[float, ...]:
        return self._read_times.get(self.get_segment(question), ())


@dataclass
class DatasetSource(_SegmentSource):
    """Reads files and stored rows. Until it has read any, it can be sent to a worker."""

    segments: Mapping[str, VideoSegment] = field(default_factory=dict)
    """By question id."""
    task_name: str = "choice"
    candidates: tuple[str, ...] = ()
    rows_directory: Location | None = None
    _rows_feature: Feature | None = field(default=None, init=False)

    def get_segment(self, question: Question) -> VideoSegment:
        return self.segments[question.id]

    def _get_rows_feature(self) -> Feature:
        assert self.rows_directory
        self._rows_feature = self._rows_feature or Feature(self.rows_directory)
        return self._rows_feature


@dataclass
class ClipSource(_SegmentSource):
    """Computes one raw clip's transcript and rows in memory, for the first question."""

    video: VideoInput
    subtitles: Sequence[Cue] = ()
    feature_records: Mapping[str, Any] = field(default_factory=dict)
    """The store's records of the features to compute: the transcript, and `rows_name`."""
    rows_name: str | None = None
    _selected_segments: dict[Question, VideoSegment] = field(default_factory=dict, init=False)

    def get_segment(self, question: Question) -> VideoSegment:
        if self.video.selection.selector == "uniform":
            return self._segment
        if question not in self._selected_segments:
            times = self._selection.select_times(question, self._segment)
            if times is None and not self._segment.is_still_image:
                logger.info("The selector chose no frames, so they are evenly spaced")
            self._selected_segments[question] = replace(self._segment, frame_times=times)
        return self._selected_segments[question]

    @cached_property
    def _selection(self) -> FrameSelection:
        inputs = ClipSelectionInputs(self.video, self.options)
        return FrameSelection(self.video.selection.selector, inputs, self.options)

    def _get_rows_feature(self) -> Feature:
        assert self.rows_name
        return self._features[self.rows_name]

    @cached_property
    def _features(self) -> dict[str, Feature]:
        video = self.video
        return extract_clip_from_metadata(
            video.video,
            self.feature_records,
            moved=video.moved_extractors,
            trust_code=video.trust_code,
        )

    @cached_property
    def _segment(self) -> VideoSegment:
        video = self.video
        clip = video.get_clip_name()
        if self.options.blind:
            return VideoSegment(clip)
        row_range = None
        if self.rows_name:
            contexts = Contexts({"rows": self._get_rows_feature()}, None)
            rows = contexts.get_row_range("rows", Question("", clip, "", span=video.span))
            row_range = rows.start, rows.stop
        segment = VideoSegment(clip, Source(path=video.get_clip_path()), video.span, rows=row_range)
        return add_speech(segment, self._read_cues(clip), video.span)

    def _read_cues(self, clip: str) -> Sequence[Cue]:
        if TRANSCRIPT in self.feature_records:
            return [Cue(*cue) for cue in self._features[TRANSCRIPT].cues(clip)]
        if not self.video.transcribe:
            return self.subtitles
        weights = self.video.moved_extractors.get(TRANSCRIPT)
        features = compute_features(
            self.video.video, features=(TRANSCRIPT,), transcript_weights=weights
        )
        transcript = features[TRANSCRIPT]
        return list(map(Cue, transcript.times, transcript.arrays["ends"], transcript.values))
