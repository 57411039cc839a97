"""Decode a video or GIF sequentially."""

import errno
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import partial
from itertools import chain, islice, repeat
from typing import TypeVar

import av
from av.container import InputContainer

from reelqa.decode.clip_path import ClipPath
from reelqa.decode.colour import RgbConverter
from reelqa.decode.container import (
    Mp4FrameIndex,
    is_edit_start,
    open_container,
    select_video_stream,
)
from reelqa.decode.decoder import Decoder, FrameSkipper, copy_codec_context
from reelqa.decode.frames import FastPathError, Frame, check_duration
from reelqa.decode.h264 import is_idr_packet
from reelqa.decode.packets import read_video_packets
from reelqa.decode.sampling_rules import SampleTimes
from reelqa.decode.timestamps import (
    PROBE_PACKET_COUNT,
    PlayerClock,
    TimedVideoFrame,
    TimestampResolver,
)
from reelqa.util.errors import ClipError

T = TypeVar("T")
_DecodeError = av.FFmpegError | ClipError
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class VideoReader:
    """A single-use decoder for the selected video stream of an open container.

    With `salvage`, all frames before the damage are yielded before the error is raised.
    """

    def __init__(
        self, container: InputContainer, core_count: int = 1, salvage: bool = False
    ) -> None:
        self.stream = select_video_stream(container)
        self.mp4_index = Mp4FrameIndex(container, self.stream)
        self._salvage = salvage
        self._deferred_error: _DecodeError | None = None
        packets = self._stop_at_damage(read_video_packets(container, self.stream))
        self.head = list(islice(packets, PROBE_PACKET_COUNT))
        if not self.head:
            raise self._deferred_error or ClipError("no frame could be decoded")
        self.packets = chain(self.head, packets)
        has_joins = self.mp4_index.has_joins
        self.timestamps = TimestampResolver(container, self.stream, self.head, has_joins)
        # A skipped packet still occupies a frame thread, so saturating the cores takes extra
        # threads. Only single-threaded decoding attributes an error to the packet that caused it.
        threads = 1 if core_count == 1 or salvage else min(16, 4 * core_count)
        midstream = has_joins or not is_idr_packet(self.head[0], self.stream)
        self.decoder = Decoder(_select_codec_context(self.stream), threads, midstream)

    def decode_timed_frames(self, skipper: FrameSkipper | None = None) -> Iterator[TimedVideoFrame]:
        """Yield each frame with its ticks, omitting some that `skipper` marks as not required."""
        frames = self._stop_at_damage(self._decode_frames(skipper))
        yield from self.timestamps.assign_timestamps(frames)
        if self._deferred_error:
            raise self._deferred_error

    def _decode_frames(self, skipper: FrameSkipper | None) -> Iterator[av.VideoFrame]:
        marked: Iterable[tuple[av.Packet, bool]] = zip(self.packets, repeat(True))
        if skipper:
            marked = skipper.mark_required_packets(self.packets)
        previous = None
        for packet, is_required in marked:
            if self.mp4_index.has_joins and is_edit_start(packet, previous):
                yield from map(require_intact_frame, self.decoder.flush())
            previous = packet
            try:
                frames = self.decoder.decode(packet, is_required)
            except av.FFmpegError:
                if self._salvage:
                    yield from self._flush_before(packet.pts)
                raise
            yield from map(require_intact_frame, frames)
        yield from map(require_intact_frame, self.decoder.flush())

    def _flush_before(self, failed_pts: int | None) -> Iterator[av.VideoFrame]:
        """Yield the buffered frames that are displayed before the frame at `failed_pts`."""
        with suppress(av.FFmpegError):
            for frame in self.decoder.flush():
                if failed_pts is None or frame.pts is None or frame.pts >= failed_pts:
                    break
                yield require_intact_frame(frame)

    def _stop_at_damage(self, items: Iterable[T]) -> Iterator[T]:
        """With `salvage`, defer an error so that later stages can flush their buffers."""
        try:
            yield from items
        except (av.FFmpegError, ClipError) as error:
            if not self._salvage:
                raise
            self._deferred_error = error


def _select_codec_context(stream: av.VideoStream) -> av.VideoCodecContext:
    """WebM stores alpha as side data, which FFmpeg's default VP8 and VP9 decoders ignore."""
    codec = stream.codec_context
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and codec.name in _ALPHA_DECODERS:
        return copy_codec_context(codec, _ALPHA_DECODERS[codec.name])
    return codec


def require_intact_frame(frame: av.VideoFrame) -> av.VideoFrame:
    if frame.is_corrupt:
        raise _CorruptFrameError("a frame is incomplete")
    return frame


class _CorruptFrameError(ClipError):
    """The decoder concealed an error in part of a frame."""


def read_video_frames(
    path: ClipPath, sample_times: SampleTimes | None, core_count: int, salvage: bool
) -> Generator[Frame, None, None]:
    """Yield frames in order. Given `sample_times`, frames that cover no row may be omitted."""
    skipper = None
    decoded_seconds = Fraction(0)
    try:
        with open_container(path) as container:
            video = VideoReader(container, core_count, salvage)
            can_skip = video.decoder.can_skip and video.timestamps.has_reliable_packet_timestamps
            if sample_times and can_skip:
                skipper = FrameSkipper(sample_times, video.timestamps.time_base)
            to_frame = None
            for timed in video.decode_timed_frames(skipper):
                if to_frame is None:
                    clock = PlayerClock.from_container(container, video.stream, timed.start)
                    to_frame = create_frame_converter(timed.frame, clock)
                if skipper:
                    skipper.origin_tick = clock.origin_tick
                    skipper.verify_skipped_frames(timed.start, timed.end)
                frame = to_frame(timed)
                decoded_seconds = frame.end
                yield frame
            if to_frame is None:
                raise ClipError("no frame could be decoded")
    except (av.FFmpegError, ClipError) as error:
        if skipper and skipper.origin_tick is not None:
            raise FastPathError from error
        cause = _describe_damage(error)
        if cause is None:
            raise
        raise ClipError(f"damaged after {float(decoded_seconds):.1f} s: {cause}") from error


def _describe_damage(error: _DecodeError) -> str | None:
    """Return the cause of a decoding error, or None if `error` should propagate unchanged."""
    if isinstance(error, ClipError):
        return str(error) if isinstance(error, _CorruptFrameError) else None
    if error.errno == errno.EPERM:  # older decoders return -1 for any error
        return "a frame cannot be decoded"
    return None if isinstance(error, OSError) else error.strerror


def create_frame_converter(
    first_frame: av.VideoFrame, clock: PlayerClock
) -> Callable[[TimedVideoFrame], Frame]:
    """Return a function that converts this video's decoded frames to `Frame`, using `clock`."""
    convert = RgbConverter(first_frame)
    nbytes = sum(plane.buffer_size for plane in first_frame.planes)

    def to_frame(timed: TimedVideoFrame) -> Frame:
        start = clock.to_seconds(timed.start)
        end = clock.to_seconds(timed.end)
        check_duration(end.numerator // end.denominator)
        return Frame(start, end, partial(convert, timed.frame), nbytes, clock.file_end)

    return to_frame


def read_origin_seconds(path: ClipPath) -> Fraction:
    """Return the container timestamp, in seconds, of 0 s on the player clock."""
    try:
        with open_container(path) as container:
            video = VideoReader(container, salvage=True)
            for timed in video.decode_timed_frames():
                clock = PlayerClock.from_container(container, video.stream, timed.start)
                return clock.origin_tick * clock.time_base
    except av.FFmpegError as error:
        raise ClipError(f"the first frame is damaged: {error.strerror}") from error
    raise ClipError("no frame could be decoded")
