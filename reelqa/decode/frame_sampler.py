"""Read a clip and pair its frames with rows, using the fastest applicable strategy."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import av
import numpy as np

from reelqa.decode.clip_kinds import ClipKind
from reelqa.decode.clip_path import ClipPath
from reelqa.decode.container import open_container, select_video_stream
from reelqa.decode.frames import FastPathError, Frame
from reelqa.decode.gif import InMemoryGif
from reelqa.decode.images import read_animation_frames, read_image, read_image_frames
from reelqa.decode.index import VideoIndex
from reelqa.decode.sampling_rules import (
    ExplicitSampleTimes,
    OutsideClipError,
    RegularSampleTimes,
    SampleTimes,
    SamplingRule,
    get_row_range,
    to_fraction,
)
from reelqa.decode.seeking import (
    MIN_SEEK_FRAME_COUNT,
    MIN_SEEK_GAP_SECONDS,
    decode_frames_by_seeking,
    should_seek,
)
from reelqa.decode.timestamps import get_playback_end
from reelqa.decode.video import read_video_frames
from reelqa.util.errors import ClipError

TimedFrames = Generator[tuple[Frame, list[float]], None, None]
"""Frames, each with the times of its rows."""

_MAX_CACHED_BYTES = 2**27  # frames cached while counting, to avoid a second decode


@dataclass
class ClipReader:
    """Reads a clip of any kind sequentially."""

    path: ClipPath
    kind: ClipKind
    frame_files: list[ClipPath]
    """Empty unless the clip is a frame directory."""
    image_fps: Fraction
    """The frame rate of a frame directory. A still image lasts for one frame at this rate."""
    core_count: int
    heartbeat: Callable[[], None]
    salvage: bool
    """Whether damage after the first frame ends the clip and sets `damage` instead of raising."""
    damage: str | None = None

    def read_frames(self, sample_times: SampleTimes | None = None) -> Generator[Frame, None, None]:
        """Yield frames in order. Given `sample_times`, frames that cover no row may be omitted."""
        has_started = False
        try:
            with closing(self._decode_frames(sample_times)) as frames:
                for frame in frames:
                    if self.salvage and self.frame_files:  # damage shows only on decoding
                        rgb = frame.rgb()
                        frame = replace(frame, rgb=partial(np.asarray, rgb), nbytes=rgb.nbytes)
                    self.heartbeat()
                    has_started = True
                    yield frame
        except ClipError as error:
            if not (self.salvage and has_started):
                raise
            self.damage = str(error)

    def _decode_frames(self, sample_times: SampleTimes | None) -> Generator[Frame, None, None]:
        if self.kind is ClipKind.DIRECTORY:
            yield from read_image_frames(self.frame_files, self.image_fps)
        elif self.kind is ClipKind.STILL:
            yield Frame(Fraction(0), 1 / self.image_fps, partial(read_image, self.path))
        elif self.kind is ClipKind.ANIMATION:
            yield from read_animation_frames(self.path)
        else:
            yield from read_video_frames(self.path, sample_times, self.core_count, self.salvage)


class FrameSampler:
    """Tries seeking, then skipping, then sequential decoding, resuming where the last failed."""

    def __init__(self, rule: SamplingRule, clip: ClipReader, context_frames: int) -> None:
        self._rule = rule
        self._clip = clip
        self._context_frames = context_frames
        self._frame_count_hint = 0
        self._yielded_times: list[float] = []
        self._last_yielded_start: Fraction | None = None

    def read_timed_frames(self) -> TimedFrames:
        for fast_path in self._iter_fast_paths():
            with suppress(FastPathError):
                yield from self._resume(fast_path())
                return
        yield from self._resume(self._sample_sequentially())

    def _iter_fast_paths(self) -> Iterator[Callable[[], TimedFrames]]:
        rule = self._rule
        # Salvaging must find the first damage, so it decodes every frame.
        if self._clip.salvage or rule.rule == "every":
            return
        if self._clip.kind is ClipKind.GIF and not self._context_frames:
            yield self._sample_gif
        if self._clip.kind is not ClipKind.VIDEO:
            return
        if rule.rule != "rate" or rule.between or 1 / rule.fps >= MIN_SEEK_GAP_SECONDS:
            yield self._sample_with_index
        if rule.rule in ("rate", "at") and not self._context_frames:
            yield self._sample_with_skipping

    def _resume(self, timed_frames: TimedFrames) -> TimedFrames:
        """Skip the frames that a previous strategy yielded, and verify their row times."""
        previous_times = self._yielded_times.copy()
        resume_after = self._last_yielded_start
        repeated_times: list[float] = []
        with closing(timed_frames):
            for frame, times in timed_frames:
                if resume_after is not None and frame.start <= resume_after:
                    repeated_times += times
                    continue
                if previous_times:
                    _require_same_times(previous_times, repeated_times)
                    previous_times = repeated_times = []
                self._yielded_times += times
                self._last_yielded_start = frame.start
                yield frame, times
        _require_same_times(previous_times, repeated_times)

    def _sample_with_index(self) -> TimedFrames:
        clip = self._clip
        with _wrap_fast_path_errors(), open_container(clip.path) as container:
            self._frame_count_hint = select_video_stream(container).frames
            has_few_frames = 0 < self._frame_count_hint < MIN_SEEK_FRAME_COUNT
            # The header's frame count excludes fragments, so check the duration too.
            is_short = (container.duration or 0) < MIN_SEEK_FRAME_COUNT / 10 * av.time_base
            if has_few_frames and is_short and self._rule.rule != "even":
                raise FastPathError
            yield from self._sample_indexed(VideoIndex(clip.path, container, clip.heartbeat))

    def _sample_indexed(self, index: VideoIndex) -> TimedFrames:
        rule = self._rule
        sample_times: SampleTimes
        if rule.selects_by_frame_index:
            self._frame_count_hint = index.count_frames()
            indices = rule.select_frame_indices(self._frame_count_hint)
            sample_times = ExplicitSampleTimes(index.get_frame_start_times(indices))
        elif rule.rule == "even":
            sample_times = rule.get_even_sample_times(self._get_indexed_duration(index))
        else:
            sample_times = rule.get_fixed_sample_times()
        if should_seek(index, sample_times, self._context_frames):
            frames = decode_frames_by_seeking(
                index, sample_times, self._context_frames, self._clip.core_count
            )
        elif rule.rule == "even":
            frames = self._clip.read_frames(None if self._context_frames else sample_times)
            frames = _verify_duration(index.duration_seconds, frames)
        else:
            raise FastPathError
        with closing(frames):
            yield from self._assign_rows(sample_times, frames)

    def _get_indexed_duration(self, index: VideoIndex) -> Fraction:
        """Like `_get_duration`, but avoids counting frames, which may scan every packet."""
        if self._rule.between or index.playback_end == index.duration_seconds:
            return index.playback_end
        frame_count = index.count_frames()
        (final_start,) = index.get_frame_start_times([frame_count - 1])
        is_extended = _is_sparse(frame_count, final_start, index.duration_seconds)
        return index.playback_end if is_extended else index.duration_seconds

    def _get_duration(self, frame_count: int, final: Frame) -> Fraction:
        """Return the duration that `even` samples. Dense video excludes trailing audio."""
        is_extended = self._rule.between or _is_sparse(frame_count, final.start, final.end)
        return self._get_playback_end(final) if is_extended else final.end

    def _get_playback_end(self, final: Frame) -> Fraction:
        """Playback of a salvaged clip ends at its last decoded frame."""
        return final.end if self._clip.damage else get_playback_end(final.end, final.file_end)

    def _sample_gif(self) -> TimedFrames:
        rule = self._rule
        sample_times: SampleTimes
        with _wrap_fast_path_errors():
            gif = InMemoryGif(self._clip.path)
            if rule.selects_by_frame_index:
                indices = rule.select_frame_indices(len(gif.times) - 1)
                sample_times = ExplicitSampleTimes([gif.times[index] for index in indices])
            elif rule.rule == "even":
                sample_times = rule.get_even_sample_times(gif.times[-1])
            else:
                sample_times = rule.get_fixed_sample_times()
            frames = gif.decode_frames(sample_times, self._clip.core_count)
            yield from self._assign_rows(sample_times, frames)

    def _sample_with_skipping(self) -> TimedFrames:
        sample_times = self._rule.get_fixed_sample_times()
        with closing(self._clip.read_frames(sample_times)) as frames:
            yield from self._assign_rows(sample_times, frames)

    def _sample_sequentially(self) -> TimedFrames:
        rule = self._rule
        # The generator is lazy, so it costs nothing if the cached frames suffice.
        with closing(self._clip.read_frames()) as frames:
            if rule.rule == "every":
                yield from ((frame, [float(frame.start)]) for frame in frames)
            elif rule.rule in ("rate", "at"):
                yield from self._assign_rows(rule.get_fixed_sample_times(), frames)
            elif rule.rule == "even":
                frame_count, final_frame, cached = self._count_frames(None)
                times = rule.get_even_sample_times(self._get_duration(frame_count, final_frame))
                yield from self._assign_rows(times, cached.values() or frames)
            else:
                yield from self._sample_by_frame_index(frames)

    def _sample_by_frame_index(self, frames: Iterable[Frame]) -> TimedFrames:
        """Count the frames first: the indices depend on the count, and headers are unreliable."""
        hint = self._frame_count_hint
        indices_to_cache = self._get_required_indices(hint) if hint else None
        frame_count, _, cached = self._count_frames(indices_to_cache)
        row_counts = Counter(self._rule.select_frame_indices(frame_count))
        is_cached = self._get_required_indices(frame_count) <= cached.keys()
        for index, frame in cached.items() if is_cached else enumerate(frames):
            yield frame, [float(frame.start)] * row_counts[index]

    def _get_required_indices(self, frame_count: int) -> set[int]:
        """Return the indices of the sampled frames and of their context frames."""
        radius = self._context_frames
        required: set[int] = set()
        for index in set(self._rule.select_frame_indices(frame_count)):
            required.update(range(max(0, index - radius), min(frame_count, index + radius + 1)))
        return required

    def _count_frames(self, indices: set[int] | None) -> tuple[int, Frame, dict[int, Frame]]:
        """Return the frame count, the final frame, and the frames cached by index.

        The cache has the frames at `indices`, or all for None. It is empty if they do not fit.
        """
        cached: dict[int, Frame] = {}
        cached_bytes = 0
        frame_count = 0
        for frame in self._clip.read_frames():
            if indices is None or frame_count in indices:
                cached[frame_count] = frame
                cached_bytes += frame.nbytes
            if cached_bytes > _MAX_CACHED_BYTES:
                cached.clear()
            frame_count += 1
        return frame_count, frame, cached

    def _assign_rows(self, sample_times: SampleTimes, frames: Iterable[Frame]) -> TimedFrames:
        """Without a span, read to the end to detect damage after the last row."""
        trailing_count = 0
        for frame in self._apply_playback_end(sample_times, frames):
            rows = get_row_range(sample_times, frame.start, frame.end)
            yield frame, [self._get_row_time(sample_times, row) for row in rows]
            if self._rule.is_partial and rows.stop == sample_times.rows.stop:
                trailing_count += 1
                if trailing_count > self._context_frames:
                    return

    def _apply_playback_end(
        self, sample_times: SampleTimes, frames: Iterable[Frame]
    ) -> Iterable[Frame]:
        """Stored rows end with the video, whereas a span may extend into trailing audio."""
        if self._clip.kind is not ClipKind.VIDEO:
            return frames
        if self._rule.rule == "rate" and not self._rule.fills_span:
            return self._move_final_frame_to_last_row(frames)
        return self._extend_final_frame(sample_times, frames)

    def _extend_final_frame(
        self, sample_times: SampleTimes, frames: Iterable[Frame]
    ) -> Iterator[Frame]:
        """Yield `frames`, repeating the final one if rows remain before playback ends."""
        frame = None
        for frame in frames:
            yield frame
        if frame and get_row_range(sample_times, frame.end, self._get_playback_end(frame)):
            yield replace(frame, start=frame.end, end=self._get_playback_end(frame))

    def _move_final_frame_to_last_row(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Assign the last row to a final frame that starts after it and stays displayed.

        A screen recording stores a frame only when the screen changes, and a span after the
        video's end reads the last stored row. The row is reassigned only if it repeats the
        previous row, so no frame loses its only row.
        """
        grid = RegularSampleTimes(1 / to_fraction(self._rule.fps))
        pending: list[Frame] = []  # a frame with several rows, and then frames with none
        for frame in frames:
            row_count = len(get_row_range(grid, frame.start, frame.end))
            if row_count:
                yield from pending
                pending = []
            if row_count > 1 or pending:
                pending.append(frame)
            else:
                yield frame
            if len(pending) > 2 * self._context_frames + 2:
                del pending[self._context_frames + 1]  # it is in no row's context
        if len(pending) > 1:
            repeated, final = pending[0], pending[-1]
            rows = get_row_range(grid, repeated.start, repeated.end)
            is_last_row = grid.find_first_row(final.end) == rows.stop  # seeking may skip rows
            if is_last_row and self._get_playback_end(final) > final.end:
                pending[0] = replace(repeated, end=grid.get_time(rows[-1]))
                pending[-1] = replace(final, start=grid.get_time(rows[-1]))
        yield from pending

    def _get_row_time(self, sample_times: SampleTimes, row: int) -> float:
        return (
            row / self._rule.fps if self._rule.rule == "rate" else float(sample_times.get_time(row))
        )


@contextmanager
def _wrap_fast_path_errors() -> Iterator[None]:
    """Convert decoding errors to `FastPathError`, so that sequential decoding diagnoses them."""
    try:
        yield
    except OutsideClipError:
        raise
    except (av.FFmpegError, ClipError) as error:
        raise FastPathError from error


def _verify_duration(
    seconds: Fraction, frames: Generator[Frame, None, None]
) -> Generator[Frame, None, None]:
    end_seconds = Fraction(0)
    with closing(frames):
        for frame in frames:
            end_seconds = frame.end
            yield frame
    if end_seconds != seconds:
        raise FastPathError


def _require_same_times(actual: list[float], expected: list[float]) -> None:
    if actual != expected:
        raise ClipError(
            "the container index does not match the decoded frames; re-encode the video"
        )


def _is_sparse(frame_count: int, final_start: Fraction, video_end: Fraction) -> bool:
    """Whether frames last far longer on average than the final frame's nominal duration."""
    return video_end / frame_count > 2 * (video_end - final_start)
