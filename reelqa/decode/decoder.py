"""Configure video decoders, and skip non-reference frames that cover no row."""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from operator import attrgetter
from typing import cast

import av

from reelqa.decode.frames import MAX_PIXELS, MAX_REORDER_FRAMES, FastPathError
from reelqa.decode.h264 import is_disposable
from reelqa.decode.sampling_rules import SampleTimes

# These decoders honour `skip_frame` packet by packet, with no effect on other frames.
_SKIPPING_CODECS = ("h264", "hevc", "mpeg2video")
_COLOUR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")
_CODEC_SETTINGS = (
    *("extradata", "width", "height", "pix_fmt", "bits_per_coded_sample", "reorder_depth"),
    *_COLOUR_TAGS,
)
_get_colour_tags = attrgetter(*_COLOUR_TAGS)


def copy_codec_context(original: av.VideoCodecContext, decoder_name: str) -> av.VideoCodecContext:
    """Create an unopened context of `decoder_name` with the stream settings of `original`."""
    codec = cast(av.VideoCodecContext, av.CodecContext.create(decoder_name, "r"))
    for name in _CODEC_SETTINGS:
        setattr(codec, name, getattr(original, name))
    if original.codec.intra_only:  # ProRes, for one, takes its variant from the tag
        codec.codec_tag = original.codec_tag
    return codec


class Decoder:
    """A codec context that reports damage and can skip non-reference frames.

    With `midstream`, decoding starts at a key frame that is not the stream's first.
    """

    def __init__(self, codec: av.VideoCodecContext, threads: int, midstream: bool) -> None:
        self.codec = codec
        # By default FFmpeg conceals errors, which `explode` prevents. But H.264 then also fails on
        # harmless commands to release reference frames from before the start. In that case, rely on
        # its corrupt-frame flag and its error for empty packets.
        self._is_lenient = midstream and codec.name == "h264"
        codec.options = {"max_pixels": str(MAX_PIXELS)}
        if not self._is_lenient:
            codec.options["err_detect"] = "explode"
        codec.thread_type = "AUTO"
        codec.thread_count = threads
        self._is_intra_only = codec.codec.intra_only
        self.can_skip = self._is_intra_only or codec.name in _SKIPPING_CODECS
        self._key_frame_tags: tuple[int, ...] | None = None

    def decode(self, packet: av.Packet, is_required: bool = True) -> Sequence[av.VideoFrame]:
        should_skip = self.can_skip and not is_required
        if should_skip and self._is_intra_only:
            return []
        if should_skip and self._is_lenient:
            # `skip_frame` would silence the error for a packet that has no readable slice.
            should_skip = is_disposable(packet, self.codec)
        self.codec.skip_frame = "NONREF" if should_skip else "DEFAULT"
        return self._restore_colour_tags(self.codec.decode(packet))

    def flush(self) -> Sequence[av.VideoFrame]:
        """Return the buffered frames, and reset the decoder to start at a key frame."""
        frames = self._restore_colour_tags(self.codec.decode(None))
        self.codec.flush_buffers()
        self._key_frame_tags = None
        return frames

    def _restore_colour_tags(self, frames: Sequence[av.VideoFrame]) -> Sequence[av.VideoFrame]:
        """Give each frame the colour tags of its key frame, since they change only there.

        FFmpeg fills in unspecified tags from the last header that it parsed, which for a frame
        delayed by reordering may already be that of the next sequence.
        """
        for frame in frames:
            tags = _get_colour_tags(frame)
            if frame.key_frame:
                self._key_frame_tags = tags
            elif self._key_frame_tags and tags != self._key_frame_tags:
                for name, value in zip(_COLOUR_TAGS, self._key_frame_tags, strict=True):
                    setattr(frame, name, value)
        return frames


class FrameSkipper:
    """Determines from packet timestamps which frames cover no row."""

    def __init__(self, sample_times: SampleTimes, time_base: Fraction) -> None:
        self.origin_tick: int | None = None
        """The tick at 0 s. No frame is skipped until it is set."""
        self._sample_times = sample_times
        self._time_base = time_base.as_integer_ratio()
        self._skipped_ticks: list[int] = []
        self._recent_ticks: list[int] = []

    def mark_required_packets(
        self, packets: Iterable[av.Packet]
    ) -> Iterator[tuple[av.Packet, bool]]:
        """Pair each packet with whether its frame is required."""
        lookahead: deque[av.Packet] = deque()
        for packet in packets:
            lookahead.append(packet)
            if packet.pts is not None:
                insort(self._recent_ticks, packet.pts)
                del self._recent_ticks[: -4 * MAX_REORDER_FRAMES]
            if len(lookahead) > MAX_REORDER_FRAMES:
                yield self._mark_packet(lookahead.popleft())
        yield from map(self._mark_packet, lookahead)

    def verify_skipped_frames(self, start: int, end: int) -> None:
        """Raise `FastPathError` if a frame skipped between two decoded frames covered a row."""
        count = bisect_left(self._skipped_ticks, end)
        ticks = self._skipped_ticks[:count]
        del self._skipped_ticks[:count]
        if any(tick > start and self._contains_row(tick, end) for tick in ticks):
            raise FastPathError

    def _mark_packet(self, packet: av.Packet) -> tuple[av.Packet, bool]:
        if self.origin_tick is None or packet.pts is None:
            return packet, True
        # Any later PTS is an upper bound on this frame's end, so the estimate is conservative.
        ticks = self._recent_ticks
        next_index = bisect_right(ticks, packet.pts)
        if next_index == len(ticks) or self._contains_row(packet.pts, ticks[next_index]):
            return packet, True
        insort(self._skipped_ticks, packet.pts)
        return packet, False

    def _contains_row(self, start: int, end: int) -> bool:
        return self._find_next_row(start) < self._find_next_row(end)

    def _find_next_row(self, tick: int) -> int:
        assert self.origin_tick is not None
        numerator, denominator = self._time_base
        return self._sample_times.find_first_row((tick - self.origin_tick) * numerator, denominator)
