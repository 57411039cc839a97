"""A segment of a clip, and the frames that a pretrained model reads of it."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from reelqa.datasets import Question
from reelqa.decode import Sample, Sampling, sample_frames
from reelqa.decode.clip_kinds import ClipKind, detect_clip_kind
from reelqa.decode.clip_path import ClipPath, to_clip_path
from reelqa.decode.frame_directories import Numbering
from reelqa.decode.sampling_rules import OutsideClipError
from reelqa.decode.tracks import read_duration_seconds
from reelqa.store import Source
from reelqa.util.cue_text import Cue
from reelqa.util.errors import ClipError
from reelqa.util.files import hash_json
from reelqa.util.process_resources import get_core_count

VISUAL_TOKENS = "visual tokens"
"""The `output` setting of the features whose keys are segments, not clips."""
SPAN_SEPARATOR = " #t="
"""Separates the clip name from the span or the frame times in `VideoSegment.key`."""


@dataclass(frozen=True)
class FrameBatch:
    frames: list[np.ndarray]
    """Each is (height, width, 3) uint8 RGB, and all have the same size."""
    interval_seconds: float = 0.0
    """The mean gap between the frames."""
    times: tuple[float, ...] = ()
    """Each frame's time in the clip, in seconds. Empty for a still image."""
    is_uniform: bool = True
    """False if the times were selected, in which case `interval_seconds` does not describe them."""
    texts: tuple[str, ...] = ()
    """Interleaved speech: the text before each frame, and after the last. Usually empty."""
    duration_seconds: float = 0.0
    """The whole clip's duration if the times were selected, and otherwise 0."""


@dataclass(frozen=True)
class VideoSegment:
    """A clip or a span of it, with its speech. Questions about one segment share its encoding."""

    clip: str
    source: Source | None = None
    """The clip's file. None for a blind predictor, and if stored rows are read instead."""
    span: tuple[float, float] | None = None
    """In seconds."""
    speech: str = ""
    rows: tuple[int, int] | None = None
    """The half-open range of stored rows."""
    folder_pattern: str = "*"
    folder_numbering: Numbering = "consecutive"
    frame_times: tuple[float, ...] | None = None
    """The frames to read, in seconds and in order. None spaces them evenly over `span`."""
    frame_texts: tuple[str, ...] = ()
    """The `texts` of the FrameBatch for `frame_times`. With them, `speech` is empty."""
    speech_template: str = "What is said in the video:\n{}\n\n"
    cues: tuple[Cue, ...] = field(default=(), compare=False, repr=False)
    """The lines of `speech` with their times, by which speech that does not fit is thinned."""

    @property
    def speech_prefix(self) -> str:
        """The text between the frames and each question, which the questions share."""
        return self.speech_template.format(self.speech) if self.speech else ""

    @property
    def has_file(self) -> bool:
        return self.source is not None and to_clip_path(self.source.path).exists()

    @property
    def is_still_image(self) -> bool:
        try:
            return bool(
                self.source and detect_clip_kind(to_clip_path(self.source.path)) is ClipKind.STILL
            )
        except (ClipError, OSError):
            return False  # read_frames reports the file and the cause

    @property
    def key(self) -> str:
        """The name under which a store holds the segment."""
        if self.frame_times is not None:
            times_hash = hash_json([*map(float, self.frame_times), *self.frame_texts])
            return f"{self.clip}{SPAN_SEPARATOR}{times_hash}"
        if self.span is None:
            return self.clip
        return f"{self.clip}{SPAN_SEPARATOR}{float(self.span[0])},{float(self.span[1])}"

    def to_question(self, text: str, choices: tuple[str, ...]) -> Question:
        return Question("", self.clip, text, choices, span=self.span)

    def read_frames(
        self, frame_count: int, max_side: int | None, directory_fps: float
    ) -> FrameBatch:
        """Decode `frame_times`, or else the centres of `frame_count` equal intervals.

        A still image gives one frame. A span outside the clip raises OutsideClipError.
        """
        if self.source is None:
            return FrameBatch([])
        if not self.has_file:
            raise ClipError(f"{self.source.path} does not exist; pass the clips with --clips")
        path = to_clip_path(self.source.path)
        is_still_image = self.is_still_image
        is_uniform = self.frame_times is None or is_still_image
        if is_uniform:
            samples = sample_frames(
                path,
                count=1 if is_still_image else frame_count,
                between=self.span,
                folder_fps=directory_fps,
                folder_pattern=self.folder_pattern,
                folder_numbering=self.folder_numbering,
            )
        else:
            samples = self._decode_frame_times(path, directory_fps)
        try:
            resized = list(_resize_uniformly(samples, max_side))
        except ClipError as error:
            if isinstance(error.__cause__, OutsideClipError):
                raise OutsideClipError(str(error)) from None
            raise
        seconds = resized[-1].time_seconds - resized[0].time_seconds
        return FrameBatch(
            [sample.rgb for sample in resized],
            seconds / max(1, len(resized) - 1),
            () if is_still_image else tuple(sample.time_seconds for sample in resized),
            is_uniform,
            self.frame_texts,
            0.0 if is_uniform else self.read_duration_seconds(directory_fps),
        )

    def read_duration_seconds(self, directory_fps: float) -> float:
        """The whole clip's. Without a video header, it is twice the time of the middle frame."""
        assert self.source
        if duration_seconds := read_duration_seconds(to_clip_path(self.source.path)):
            return duration_seconds
        whole_clip = replace(self, span=None, frame_times=None)
        return 2 * sum(whole_clip.read_frames(1, None, directory_fps).times)

    def _decode_frame_times(self, path: ClipPath, directory_fps: float) -> Iterator[Sample]:
        assert self.frame_times
        sampling = Sampling(
            "at",
            times=self.frame_times,
            folder_fps=directory_fps,
            folder_pattern=self.folder_pattern,
            folder_numbering=self.folder_numbering,
        )
        remaining_times = iter(self.frame_times)
        try:
            with closing(sampling.read_timed_frames(path, threads=get_core_count())) as frames:
                for frame, rows in frames:
                    yield from (Sample(next(remaining_times), frame.rgb()) for _ in rows)
        except ClipError as error:
            raise ClipError(f"{path}: {error}") from error
        if (time := next(remaining_times, None)) is not None:
            raise ClipError(f"{path}: the frame time {time:g} s is after the end of the clip")


def _resize_uniformly(samples: Iterable[Sample], max_side: int | None) -> Iterator[Sample]:
    """A video may change its resolution midway, and a model takes frames of one size."""
    size = None
    for sample in samples:
        height, width, _ = sample.rgb.shape
        if size is None:
            scale = min(1, max_side / max(height, width)) if max_side else 1
            size = max(1, round(width * scale)), max(1, round(height * scale))
        if size == (width, height):
            yield sample
        else:
            resized = Image.fromarray(sample.rgb).resize(size, Image.Resampling.BICUBIC)
            yield Sample(sample.time_seconds, np.array(resized))
