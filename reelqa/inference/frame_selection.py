"""Choose, for each question, the frames that a pretrained model is shown."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from reelqa.datasets import Question
from reelqa.datasets.clip_names import find_stored_name
from reelqa.features.segments import FrameBatch, VideoSegment
from reelqa.inference.joint_space import (
    QueryEncoder,
    describe_missing_rows,
    normalize_vectors,
)
from reelqa.runs.zero_shot_options import DEFAULT_FRAME_COUNT, AnswerOptions
from reelqa.store import Feature, Store
from reelqa.util.errors import ClipError, ReelqaError, format_truncated_list
from reelqa.util.files import hash_json
from reelqa.util.registry import Registry, hash_source_code, is_external, wrap_plugin_errors

SELECTOR_ROLE = "frame_selection"
"""The key of an outside selector among a run's `sources`, and in --code."""
_SMOOTHING_SECONDS = 1.5
_MIN_GAP_SECONDS = 4.5


class TimedRows(NamedTuple):
    times: np.ndarray
    """In seconds, ascending."""
    values: np.ndarray


class SelectionInputs:
    """What a selector may read about any clip."""

    def __init__(
        self, store: Store | None, stored_rows: Feature | None, moved_weights: str | None = None
    ) -> None:
        """`stored_rows` is the feature of `store` that holds the image-text rows, if any does."""
        self.store = store
        self.stored_rows = stored_rows
        self.moved_weights = moved_weights

    @cached_property
    def joint_feature(self) -> Feature:
        if self.stored_rows is None:
            raise ReelqaError(describe_missing_rows(self.store.path if self.store else None))
        return self.stored_rows

    @cached_property
    def timed_features(self) -> dict[str, Feature]:
        store = self.store
        features = {name: store[name] for name in store.features()} if store else {}
        return {name: feature for name, feature in features.items() if feature.layout.timed}

    @cached_property
    def encoder(self) -> QueryEncoder:
        return QueryEncoder(self.joint_feature.record, self.moved_weights)


class SelectorSource:
    """One clip, as a selector reads it. All times are in seconds from the clip's start."""

    def __init__(
        self,
        question: Question,
        segment: VideoSegment,
        inputs: SelectionInputs,
        options: AnswerOptions,
    ) -> None:
        """`segment.span` limits the selection, as with `ask --span`."""
        self._question = question
        self._segment = segment
        self._inputs = inputs
        self._options = options
        self.start_seconds = segment.span[0] if segment.span else 0.0

    @cached_property
    def end_seconds(self) -> float:
        segment = self._segment
        if segment.has_file:
            seconds = segment.read_duration_seconds(self._options.effective_folder_fps)
            return min(seconds, segment.span[1]) if segment.span else seconds
        times = self.read_rows().times
        return float(times[-1] + (times[-1] - times[0]) / max(1, len(times) - 1))

    def read_rows(self, feature_name: str | None = None) -> TimedRows:
        """The clip's rows of a stored feature. The default is the image-text rows."""
        features = self._inputs.timed_features
        if feature_name is not None and feature_name not in features:
            listed = format_truncated_list(sorted(features)) or "none"
            raise ReelqaError(f"--store has no timed feature {feature_name!r}; it has: {listed}")
        feature = features[feature_name] if feature_name else self._inputs.joint_feature
        clip = _find_clip_name(feature, self._question, self._segment)
        if clip is None:
            raise ClipError(f"{feature.directory} has no rows for {self._question.clip!r}")
        entry = feature.entry(clip)
        source = self._segment.source
        if source and source.content and entry.content not in ("", source.content):
            raise ClipError(f"{feature.directory} has rows of {entry.path}, not of {source.path}")
        span_start, span_end = self._segment.span or (-math.inf, math.inf)
        start, stop = feature.rows_between(clip, span_start, math.nextafter(span_end, math.inf))
        return TimedRows(feature.times(clip)[start:stop], feature.values(clip, start, stop))

    def score_rows(self, text: str) -> TimedRows:
        """The cosine similarity of `text` with each of the clip's image-text rows."""
        times, values = self.read_rows()
        (vector,) = self._inputs.encoder.embed_texts([text])
        return TimedRows(times, normalize_vectors(values) @ vector)

    def read_frames(self, times: Sequence[float]) -> FrameBatch:
        """Decode the frames at `times`, in ascending order."""
        if self._segment.source is None:
            raise ReelqaError("read_frames needs the clips' files; give --clips without --store")
        segment = replace(self._segment, frame_times=tuple(sorted(map(float, times))))
        return segment.read_frames(len(times), None, self._options.effective_folder_fps)


def _find_clip_name(feature: Feature, question: Question, segment: VideoSegment) -> str | None:
    return segment.clip if segment.clip in feature else find_stored_name(question, feature)


class FrameSelector:
    """A rule for --frame-selection FILE.py:Class. Subclass it and write `select_times`."""

    def select_times(
        self, question: Question, source: SelectorSource, frame_count: int
    ) -> Sequence[float] | None:
        """Return at most `frame_count` times in seconds, or None for evenly spaced frames.

        `question` has its text and choices, and neither its answer nor its annotated span.
        """
        raise NotImplementedError


class QuerySelector(FrameSelector):
    """Balances the rows' similarity to the question with coverage of the clip."""

    def select_times(
        self, question: Question, source: SelectorSource, frame_count: int
    ) -> Sequence[float] | None:
        times, scores = source.score_rows(question.text)
        if len(times) <= frame_count:
            return None
        return times[select_relevant_rows(times, scores, frame_count)].tolist()


SELECTORS: Registry[type[FrameSelector]] = Registry(
    "frame selector", {"query": QuerySelector}, base="reelqa.inference:FrameSelector"
)


def select_relevant_rows(times: np.ndarray, scores: np.ndarray, count: int) -> list[int]:
    """Return the indices, in order, of `count` high-scoring rows that cover the clip.

    Rows are taken best first, under two constraints. Each of ceil(count / 2) equal intervals of
    the clip gets a row, and no two rows are so close that they repeat one moment.
    """
    scores = _smooth_scores(times, scores)
    seconds = max(float(times[-1] - times[0]), 1e-9)
    interval_count = math.ceil(count / 2)
    positions = (times - times[0]) / seconds
    intervals = np.minimum(positions * interval_count, interval_count - 1).astype(int)
    min_gap_seconds = min(_MIN_GAP_SECONDS, seconds / count / 2)
    gaps = np.full(len(times), np.inf)  # to the nearest selected row, and -1 for a selected row
    is_uncovered = np.ones(len(times), bool)
    indices = []
    for remaining_count in range(min(count, len(times)), 0, -1):
        must_cover = len(np.unique(intervals[is_uncovered])) >= remaining_count
        is_allowed = is_uncovered if must_cover else gaps >= 0
        is_distinct = is_allowed & (gaps >= min_gap_seconds)
        if is_distinct.any():
            index = int(np.where(is_distinct, scores, -np.inf).argmax())
        else:
            index = int(np.where(is_allowed, gaps, -np.inf).argmax())
        indices.append(index)
        is_uncovered = is_uncovered & (intervals != intervals[index])
        gaps = np.minimum(gaps, np.abs(times - times[index]))
        gaps[index] = -1
    return sorted(indices)


def _smooth_scores(times: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Average each score with its neighbourhood's mean, since one frame's score is noisy."""
    sums = np.concatenate([[0], np.cumsum(scores, dtype=np.float64)])
    starts = times.searchsorted(times - _SMOOTHING_SECONDS)
    stops = times.searchsorted(times + _SMOOTHING_SECONDS, "right")
    return (scores + (sums[stops] - sums[starts]) / (stops - starts)) / 2


class FrameSelection:
    """Runs the selector that --frame-selection names, and validates what it returns."""

    def __init__(self, name: str, inputs: SelectionInputs, options: AnswerOptions) -> None:
        self.name = name
        self.frame_count = options.frame_count or DEFAULT_FRAME_COUNT
        self._inputs = inputs
        self._options = options

    @cached_property
    def _selector(self) -> FrameSelector:
        selector_class = SELECTORS[self.name]
        with wrap_plugin_errors(f"cannot create the frame selector {self.name}"):
            return selector_class()

    @cached_property
    def _source_hash(self) -> str:
        return hash_source_code(self.name)

    def hash_inputs(self, question: Question, segment: VideoSegment) -> str:
        """Hash all that the selector can read, except the settings in a run's identity."""
        if is_external(self.name):
            features = list(self._inputs.timed_features.values())
        else:
            features = [self._inputs.joint_feature]
        checksums = [
            feature.entry(clip).checksum
            for feature in features
            if (clip := _find_clip_name(feature, question, segment))
        ]
        content = segment.source.content if segment.source else ""
        inputs = [question.id, question.clip, question.text, question.choices, segment.span]
        return hash_json([self._source_hash, self.frame_count, content, checksums, *inputs])

    def embed_questions(self, questions: Sequence[Question]) -> None:
        """Encode the questions in batches, which is faster than one at a time."""
        if questions and not is_external(self.name):
            self._inputs.encoder.embed_texts([question.text for question in questions])

    def select_times(self, question: Question, segment: VideoSegment) -> tuple[float, ...] | None:
        """Return sorted times within `segment`, or None for evenly spaced frames."""
        if segment.is_still_image:
            return None
        visible = Question(question.id, question.clip, question.text, question.choices)
        source = SelectorSource(question, segment, self._inputs, self._options)
        description = f"the frame selector {self.name} on {question.clip!r}"
        with wrap_plugin_errors(f"{description} failed"):
            selected = self._selector.select_times(visible, source, self.frame_count)
        if selected is None:
            return None
        with wrap_plugin_errors(f"{description} must return a list of seconds"):
            times = sorted({float(time) for time in np.asarray(selected).tolist()})
        start, end = segment.span or (0, math.inf)
        is_inside = all(math.isfinite(time) and start <= time <= end for time in times)
        if not (is_inside and 0 < len(times) <= self.frame_count):
            raise ReelqaError(
                f"{description} must return 1 to {self.frame_count} times between {start:g} s and "
                f"the end of the clip or span, got {selected!r:.100}"
            )
        return tuple(times)
