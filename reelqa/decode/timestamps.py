"""Resolve the display interval of each decoded frame, and convert it to playback seconds."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice, pairwise
from typing import NamedTuple

import av
from av.container import InputContainer

from reelqa.decode.container import get_format_name, get_time_base
from reelqa.decode.frames import MAX_REORDER_FRAMES, normalize_frame_delay
from reelqa.util.errors import ClipError

# These containers store only decoding timestamps; FFmpeg guesses the presentation timestamps.
_DTS_ONLY_FORMATS = ("avi", "asf")
PROBE_PACKET_COUNT = 4 * MAX_REORDER_FRAMES
"""The number of initial packets used to classify a video's timestamps."""
_MAX_AUDIO_OFFSET_SECONDS = Fraction(1, 4)
"""The maximum by which encoder delay and padding offset audio from either end of the video."""


class TimedVideoFrame(NamedTuple):
    frame: av.VideoFrame
    start: int
    end: int


_TimedFrames = Iterator[TimedVideoFrame]


class TimestampResolver:
    """Assigns display intervals to the frames of one video.

    `head` is its first packets. `has_joins` means that an edit list concatenates segments, whose
    timestamps may overlap by a frame or two.
    """

    def __init__(
        self,
        container: InputContainer,
        video: av.VideoStream,
        head: Sequence[av.Packet],
        has_joins: bool,
    ) -> None:
        self.time_base = get_time_base(video)
        rate = video.guessed_rate or video.average_rate or 25
        self.nominal_ticks = max(1, round(rate.denominator / (rate.numerator * self.time_base)))
        self._format = get_format_name(container)
        self._has_joins = has_joins
        self._is_decoding_order = _has_decoding_order_timestamps(
            video.codec_context, head, self.nominal_ticks
        )

    @property
    def has_reliable_packet_timestamps(self) -> bool:
        """Whether each packet's PTS is that of its frame, and so is known before decoding."""
        is_special_format = self._format in (*_DTS_ONLY_FORMATS, "gif")
        return not (is_special_format or self._is_decoding_order or self._has_joins)

    def assign_timestamps(self, frames: Iterable[av.VideoFrame]) -> _TimedFrames:
        """Yield each frame with its start and end ticks."""
        if self._format == "gif":
            return self._assign_ticks_from_delays(frames)
        timed_frames = self._assign_ticks_from_timestamps(frames)
        if self._is_decoding_order and self._format not in _DTS_ONLY_FORMATS:
            timed_frames = _sort_timestamps(self._remove_initial_gap(timed_frames))
            timed_frames = self._split_duplicate_timestamps(timed_frames)
        elif self._has_joins:
            timed_frames = _sort_timestamps(timed_frames)
        return self._extend_to_next_frame(timed_frames)

    def _assign_ticks_from_delays(self, frames: Iterable[av.VideoFrame]) -> _TimedFrames:
        start = 0
        for frame in frames:
            delay = normalize_frame_delay((frame.duration or 0) * self.time_base)
            end = start + round(delay / self.time_base)
            yield TimedVideoFrame(frame, start, end)
            start = end

    def _assign_ticks_from_timestamps(self, frames: Iterable[av.VideoFrame]) -> _TimedFrames:
        """Time frames by their timestamps. A frame without one follows its predecessor."""
        frames = iter(frames)
        # Matroska drops the negative timestamps at the start of a cut, so extrapolate backwards.
        initial: list[av.VideoFrame] = []
        end = 0
        for frame in frames:
            initial.append(frame)
            timestamp = self._get_timestamp(frame)
            if timestamp is not None:
                end = timestamp - sum(map(self._get_duration, initial[:-1]))
            if timestamp is not None or len(initial) > MAX_REORDER_FRAMES:
                break
        for frame in chain(iter(initial), frames):
            timestamp = self._get_timestamp(frame)
            start = end if timestamp is None else timestamp
            end = start + self._get_duration(frame)
            yield TimedVideoFrame(frame, start, end)

    def _remove_initial_gap(self, timed_frames: _TimedFrames) -> _TimedFrames:
        """Remove the initial gap left by the empty frames that Xvid writes during lookahead."""
        initial = list(islice(timed_frames, MAX_REORDER_FRAMES))
        starts = [timed.start for timed in initial]
        sorted_starts = sorted(starts)
        if starts != sorted_starts and starts[0] == sorted_starts[0]:
            start = max(sorted_starts[0], sorted_starts[1] - self.nominal_ticks)
            initial[0] = TimedVideoFrame(initial[0].frame, start, sorted_starts[1])
        return chain(iter(initial), timed_frames)

    def _split_duplicate_timestamps(self, timed_frames: _TimedFrames) -> _TimedFrames:
        """Delay a frame by one frame duration if it shares a packed frame's timestamp."""
        previous_start = None
        shift = self.nominal_ticks
        for timed in timed_frames:
            if previous_start is not None and 0 <= previous_start - timed.start <= shift:
                timed = TimedVideoFrame(timed.frame, timed.start + shift, timed.end + shift)
            previous_start = timed.start
            yield timed

    def _get_timestamp(self, frame: av.VideoFrame) -> int | None:
        return frame.dts if self._format in _DTS_ONLY_FORMATS else frame.pts

    def _get_duration(self, frame: av.VideoFrame) -> int:
        if self._format in _DTS_ONLY_FORMATS:
            return self.nominal_ticks
        return frame.duration or self.nominal_ticks

    def _extend_to_next_frame(self, timed_frames: _TimedFrames) -> _TimedFrames:
        previous = None
        for timed in timed_frames:
            if previous and timed.start < previous.start:
                seconds = float(previous.start * self.time_base)
                raise ClipError(f"timestamps decrease at {seconds:.1f} s")
            if previous and timed.start > previous.start:
                yield TimedVideoFrame(previous.frame, previous.start, timed.start)
            previous = timed
        if previous:
            yield previous


def _has_decoding_order_timestamps(
    codec: av.VideoCodecContext, head: Sequence[av.Packet], nominal_ticks: int
) -> bool:
    """Whether the timestamps may follow decoding order, as in a remuxed AVI.

    The codec then reorders frames while the timestamps only increase. MPEG-4 part 2 always
    qualifies: it can pack two frames into a packet, and FFmpeg guesses some of its timestamps.
    """
    if codec.name == "mpeg4":
        return True
    timestamps = [packet.pts for packet in head if packet.pts is not None]
    if len(timestamps) < 2 or not codec.has_b_frames:
        return False
    is_increasing = all(before <= after for before, after in pairwise(timestamps))
    # A muxer that cannot store the timestamps of a cut's first frames spaces them one tick apart.
    before_first = [timestamp for timestamp in timestamps if timestamp < timestamps[0]]
    is_renumbered = any(after - before == 1 for before, after in pairwise(before_first))
    return is_increasing or (is_renumbered and nominal_ticks > 1)


def _sort_timestamps(timed_frames: _TimedFrames) -> _TimedFrames:
    """Keep the decoder's frame order, and reassign the timestamps in ascending order."""
    frames: deque[av.VideoFrame] = deque()
    intervals: list[tuple[int, int]] = []
    for frame, start, end in timed_frames:
        frames.append(frame)
        heapq.heappush(intervals, (start, end))
        if len(frames) > MAX_REORDER_FRAMES:
            yield TimedVideoFrame(frames.popleft(), *heapq.heappop(intervals))
    while frames:
        yield TimedVideoFrame(frames.popleft(), *heapq.heappop(intervals))


@dataclass(frozen=True)
class PlayerClock:
    """Converts a video stream's ticks to playback seconds, as used by spans and subtitles."""

    time_base: Fraction
    origin_tick: int
    """The tick at 0 s: that of the first frame, or the start of audio that precedes it."""
    first_frame_tick: int
    file_end: Fraction
    """The second at which playback ends according to the header, or 0 if there is no audio."""

    @classmethod
    def from_container(
        cls, container: InputContainer, video: av.VideoStream, first_frame_tick: int
    ) -> "PlayerClock":
        tick_seconds = get_time_base(video)
        first_frame_seconds = first_frame_tick * tick_seconds
        origin_tick = first_frame_tick
        audio_start = _find_audio_start(container, first_frame_seconds)
        if first_frame_seconds - audio_start > _MAX_AUDIO_OFFSET_SECONDS:
            origin_tick = round(audio_start / tick_seconds)
        file_end = Fraction(0)
        if container.streams.audio:
            file_end = _get_end_timestamp(container) - origin_tick * tick_seconds
        return cls(tick_seconds, origin_tick, first_frame_tick, file_end)

    def to_seconds(self, tick: int) -> Fraction:
        """The first frame starts at 0 s, so it also covers any audio that precedes it."""
        if tick == self.first_frame_tick:
            return Fraction(0)
        numerator, denominator = self.time_base.as_integer_ratio()
        return Fraction((tick - self.origin_tick) * numerator, denominator)

    def to_tick(self, seconds: Fraction) -> int:
        return max(self.first_frame_tick, self.origin_tick + seconds // self.time_base)


def _find_audio_start(container: InputContainer, first_frame_seconds: Fraction) -> Fraction:
    """Return the earliest audio timestamp in seconds, capped at `first_frame_seconds`."""
    is_mpegts = get_format_name(container) == "mpegts"
    starts = [first_frame_seconds]
    for stream in container.streams.audio:
        if stream.start_time is None:
            continue
        start = stream.start_time * get_time_base(stream)
        end = start + (stream.duration or 0) * get_time_base(stream)
        # The programs of a transport stream may have unrelated clocks.
        is_other_program = is_mpegts and start < end < first_frame_seconds
        if not is_other_program:
            starts.append(max(start, Fraction(0)))  # a player skips the samples before 0 s
    return min(starts)


def _get_end_timestamp(container: InputContainer) -> Fraction:
    """Return seconds. Matroska measures its duration from 0, other formats from their start."""
    start = 0 if get_format_name(container) == "matroska" else container.start_time or 0
    return Fraction(start + (container.duration or 0), av.time_base)


def get_playback_end(video_end: Fraction, file_end: Fraction) -> Fraction:
    """A player displays the final frame for as long as the audio continues."""
    return file_end if file_end - video_end > _MAX_AUDIO_OFFSET_SECONDS else video_end
