"""Decode only the segments from a key frame to each sampled frame, in parallel."""

import math
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from queue import Empty, SimpleQueue

import av
from av.video.frame import PictureType

from reelqa.decode.decoder import Decoder, copy_codec_context
from reelqa.decode.frames import FastPathError, Frame
from reelqa.decode.index import MAX_REORDER_DISTANCE, VideoIndex, get_pts
from reelqa.decode.sampling_rules import SampleTimes
from reelqa.decode.timestamps import TimedVideoFrame
from reelqa.decode.video import require_intact_frame
from reelqa.util.prefetch import map_with_prefetch

MIN_SEEK_FRAME_COUNT = 512
"""Shorter clips are decoded in full, which is fast and detects all damage."""
MIN_SEEK_GAP_SECONDS = 2
"""The minimum interval between rows at which seeking saves work."""
_MAX_READ_AHEAD_SECONDS = 5  # within this distance, demuxing is cheaper than seeking
_MAX_BUFFER_BYTES = 2**28  # seeking does not help if key frames are further apart
_MAX_BUFFER_LENGTH = 10_000
_MAX_PREFETCH_PIXELS = 2**25  # per segment


def should_seek(index: VideoIndex, sample_times: SampleTimes, context_frames: int) -> bool:
    """Whether decoding from the key frame before each row is substantially cheaper."""
    rows = range(sample_times.rows.start, sample_times.find_first_row(index.duration_seconds))
    if index.estimated_frame_count < MIN_SEEK_FRAME_COUNT:
        return False
    if len(rows) < 2:
        return True
    key_frame_interval = index.duration_seconds / index.key_frame_count
    first, last = sample_times.get_time(rows[0]), sample_times.get_time(rows[-1])
    if first - key_frame_interval > (last - first) / 2:  # a span that starts late in the video
        return True
    context_seconds = 2 * context_frames * index.duration_seconds / index.estimated_frame_count
    row_interval = (last - first) / (len(rows) - 1) - context_seconds
    return row_interval >= MIN_SEEK_GAP_SECONDS and row_interval >= key_frame_interval / 2


def decode_frames_by_seeking(
    index: VideoIndex, sample_times: SampleTimes, context_frames: int, core_count: int
) -> Generator[Frame, None, None]:
    """Yield the frame of each row, and `context_frames` on each side of it, in order.

    The final frame is included if playback continues after it.
    """
    decoders = _DecoderPool(index)
    segments = _iter_segments(index, sample_times, context_frames)
    if core_count == 1:
        results: Iterable[Iterable[TimedVideoFrame]] = map(decoders.decode, segments)
    else:
        # Segments vary in length, so a short queue would leave cores idle behind a long one.
        prefetch_count = 2 * core_count if context_frames else 4 * core_count
        results = map_with_prefetch(decoders.decode_eagerly, segments, core_count, prefetch_count)
    for frames in results:
        yield from map(index.to_frame, frames)


@dataclass
class _Segment:
    """Packets starting at a key frame, and the frames to decode from them."""

    packets: list[av.Packet]
    end_ticks: dict[int, int] = field(default_factory=dict)
    """Maps the start tick of each required frame to its end tick."""


def _iter_segments(
    index: VideoIndex, sample_times: SampleTimes, context_frames: int
) -> Iterator[_Segment]:
    window = _PacketWindow(index, context_frames)
    segment = None
    last_tick = index.first_frame_tick - 1  # the last frame assigned to a segment
    target = _find_next_target(index, sample_times, index.first_frame_tick)
    while target is not None:
        packets, ticks = window.read_around(target)
        if segment and segment.packets[0].pts != packets[0].pts:
            yield segment
            segment = None
        segment = segment or _Segment(packets)
        segment.packets = packets
        centre = bisect_right(ticks, target) - 1
        for offset in range(max(0, centre - context_frames), centre + context_frames + 1):
            if offset < len(ticks) - 1 and ticks[offset] > last_tick:
                last_tick = ticks[offset]
                segment.end_ticks[last_tick] = ticks[offset + 1]
        if not 0 <= centre < len(ticks) - 1:
            raise FastPathError
        target = _find_next_target(index, sample_times, ticks[centre + 1])
    if segment:
        yield segment


def _find_next_target(index: VideoIndex, sample_times: SampleTimes, start_tick: int) -> int | None:
    """Return the first tick from `start_tick` on whose frame must be decoded, if any."""
    row = sample_times.find_first_row(index.clock.to_seconds(start_tick))
    if row < sample_times.rows.stop and sample_times.get_time(row) < index.duration_seconds:
        return index.clock.to_tick(sample_times.get_time(row))
    if start_tick < index.end_tick and index.playback_end > index.duration_seconds:
        return index.end_tick - 1
    return None


class _PacketWindow:
    """A sliding window over a video's packets that advances by seeking or demuxing."""

    def __init__(self, index: VideoIndex, context_frames: int) -> None:
        self._index = index
        self._context_frames = context_frames
        self._packets: Iterator[av.Packet] = (
            iter(()) if index.is_seekable else index.read_all_packets()
        )
        self._buffer: list[av.Packet] = []
        self._buffer_bytes = 0
        self._is_at_end = False

    def read_around(self, target: int) -> tuple[list[av.Packet], list[int]]:
        """Return the packets from the key frame that `target` needs to beyond it, with ticks.

        The ticks are those of the displayed frames in order, then the video's end if reached.
        """
        index = self._index
        ticks_per_second = math.ceil(1 / index.clock.time_base)
        max_distance = _MAX_READ_AHEAD_SECONDS * ticks_per_second
        is_near = self._buffer and target - get_pts(self._buffer[-1]) < max_distance
        if is_near or not index.is_seekable:
            self._read_past(target)
        else:
            self._seek(target, ticks_per_second)
        if not self._can_decode_target(target):
            raise FastPathError
        ticks = sorted(map(get_pts, filter(index.is_displayed, self._buffer)))
        if len(set(ticks)) < len(ticks):
            raise FastPathError
        return list(self._buffer), [*ticks, index.end_tick] if self._is_at_end else ticks

    def _seek(self, target: int, ticks_per_second: int) -> None:
        """Seeking uses DTS and can overshoot, so retry with an exponentially larger margin."""
        margin = 0
        while target - margin >= self._index.first_frame_tick - ticks_per_second:
            self._restart(self._index.seek(target - margin), target)
            if self._can_decode_target(target):
                return
            margin = max(ticks_per_second // 2, 2 * margin, 1)
        self._restart(self._index.read_all_packets(), target)

    def _restart(self, packets: Iterator[av.Packet], target: int) -> None:
        self._packets = packets
        self._set_buffer([])
        self._is_at_end = False
        self._read_past(target)

    def _read_past(self, target: int) -> None:
        """Read until no later packet can be displayed near `target`, and trim the buffer."""
        min_count = MAX_REORDER_DISTANCE + self._context_frames + 1
        count_after_target = sum(get_pts(packet) > target for packet in self._buffer)
        while count_after_target < min_count:
            packet = next(self._packets, None)
            if packet is None:
                self._is_at_end = True
                break
            if packet.is_keyframe:
                self._drop_unused_packets(target)
            if self._buffer or packet.is_keyframe:
                self._buffer.append(packet)
                self._buffer_bytes += packet.size
                count_after_target += get_pts(packet) > target
            if self._buffer_bytes > _MAX_BUFFER_BYTES or len(self._buffer) > _MAX_BUFFER_LENGTH:
                raise FastPathError
        self._drop_unused_packets(target)

    def _drop_unused_packets(self, target: int) -> None:
        for offset in range(len(self._buffer) - 1, 0, -1):
            if self._buffer[offset].is_keyframe and self._can_decode_from(offset, target):
                self._set_buffer(self._buffer[offset:])
                return

    def _set_buffer(self, packets: list[av.Packet]) -> None:
        self._buffer = packets
        self._buffer_bytes = sum(packet.size for packet in packets)

    def _can_decode_target(self, target: int) -> bool:
        if not self._buffer:
            return False
        is_at_start = self._buffer[0].pts == self._index.first_packet.pts
        return is_at_start or self._can_decode_from(0, target)

    def _can_decode_from(self, offset: int, target: int) -> bool:
        """Whether decoding from this key frame yields the target frame and its context.

        In an open GOP, the frames displayed just before a key frame depend on the previous GOP.
        """
        key_tick = get_pts(self._buffer[offset])
        if key_tick > target:
            return False
        ticks = (tick for tick in map(get_pts, self._buffer[offset:]) if key_tick <= tick <= target)
        return len(list(islice(ticks, self._context_frames + 1))) > self._context_frames


class _DecoderPool:
    """A pool of single-threaded decoders for one video, which grows on demand."""

    def __init__(self, index: VideoIndex) -> None:
        self._index = index
        self._idle: SimpleQueue[Decoder] = SimpleQueue()

    def decode_eagerly(self, segment: _Segment) -> Iterable[TimedVideoFrame]:
        """Decode eagerly, unless the frames would take too much memory."""
        frame_pixels = self._index.first_frame.width * self._index.first_frame.height
        fits_in_memory = len(segment.end_ticks) * frame_pixels <= _MAX_PREFETCH_PIXELS
        frames = self.decode(segment)
        return list(frames) if fits_in_memory or len(segment.end_ticks) == 1 else frames

    def decode(self, segment: _Segment) -> Iterator[TimedVideoFrame]:
        if not segment.end_ticks:
            return
        try:
            decoder = self._idle.get_nowait()
        except Empty:
            decoder = self._create_decoder()
        pending = iter(segment.end_ticks.items())
        for frame in self._decode_verified(decoder, segment):
            if frame.pts in segment.end_ticks:
                start, end = next(pending, (None, 0))
                if start is None or frame.pts != start:
                    raise FastPathError
                yield TimedVideoFrame(frame, start, end)
        if next(pending, None):
            raise FastPathError
        self._idle.put(decoder)

    def _decode_verified(self, decoder: Decoder, segment: _Segment) -> Iterator[av.VideoFrame]:
        key_packet = segment.packets[0]
        # Containers can mislabel key frames, so verify with the decoder. It never outputs a key
        # frame that an edit list hides, but those occur only at the start of the video.
        is_unverified = key_packet.pts != self._index.first_packet.pts and not key_packet.is_discard
        for frame in self._decode_packets(decoder, segment):
            if is_unverified and frame.pts == key_packet.pts:
                is_unverified = not (frame.key_frame and frame.pict_type == PictureType.I)
            elif is_unverified and frame.pts in segment.end_ticks:
                break
            if not is_unverified:
                yield require_intact_frame(frame)
        if is_unverified:
            raise FastPathError

    def _decode_packets(self, decoder: Decoder, segment: _Segment) -> Iterator[av.VideoFrame]:
        is_required = [packet.pts in segment.end_ticks for packet in segment.packets]
        stop = len(is_required) - is_required[::-1].index(True)
        for offset, packet in enumerate(segment.packets[:stop]):
            yield from decoder.decode(packet, offset == 0 or is_required[offset])
        yield from decoder.flush()

    def _create_decoder(self) -> Decoder:
        """Copy the codec settings, since reopening the file would parse its index again."""
        original = self._index.stream.codec_context
        codec = copy_codec_context(original, original.name)
        decoder = Decoder(codec, threads=1, midstream=True)
        # The first packet may identify the encoder, which enables the decoder's bug workarounds.
        decoder.decode(self._index.first_packet)
        decoder.flush()
        return decoder
