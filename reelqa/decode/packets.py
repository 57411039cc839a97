"""Demux a video and detect missing packets, which demuxers do not report."""

from collections.abc import Iterator

import av
import numpy as np
from av.container import InputContainer

from reelqa.decode.clip_path import ClipPath, to_clip_path
from reelqa.decode.container import get_format_name, get_time_base
from reelqa.decode.gif import parse_gif_layout
from reelqa.decode.h264 import is_idr_packet
from reelqa.util.errors import ClipError

DURATION_TOLERANCE_SECONDS = 0.5  # headers round their durations, and some count trailing silence
_BLOCK_OVERHEAD_BYTES = 256  # between two blocks: block, group and cluster headers
# These formats store one duration for all streams, so detecting truncation needs all of them.
_SINGLE_DURATION_FORMATS = ("matroska", "flv")


def read_video_packets(container: InputContainer, video: av.VideoStream) -> Iterator[av.Packet]:
    """Yield all of the video's packets from its first key frame on, in decoding order."""
    end_ticks: dict[int, int] = {}
    packet_count = 0
    has_started = False
    for packet in _demux(container, video, end_ticks):
        packet_count += 1
        # A cut or a capture may start with frames whose references are missing.
        has_started = has_started or packet.is_keyframe or is_idr_packet(packet, video)
        if not has_started:
            continue
        if packet.is_corrupt:
            raise ClipError(f"frame {packet_count} is damaged or truncated")
        yield packet
    _check_complete(container, video, packet_count, end_ticks)
    if packet_count and not has_started:
        raise ClipError("the video has no key frame, so it cannot be decoded")


def read_packets_after_seek(
    container: InputContainer, video: av.VideoStream
) -> Iterator[av.Packet]:
    """Yield packets from the current position, without checking for truncation."""
    for packet in _demux(container, video, {}):
        if packet.is_corrupt:
            raise ClipError("a frame is damaged or truncated")
        yield packet


def _demux(
    container: InputContainer, video: av.VideoStream, end_ticks: dict[int, int]
) -> Iterator[av.Packet]:
    """Yield the video's packets, and record each stream's highest end tick in `end_ticks`."""
    format_name = get_format_name(container)
    gap_detector: _BlockGapDetector | _TransportGapDetector | None = None
    if format_name in _SINGLE_DURATION_FORMATS:
        gap_detector = _BlockGapDetector()
    elif format_name == "mpegts":
        gap_detector = _TransportGapDetector(_get_clip_path(container), video.id)
    video_index = video.index
    needs_all_streams = format_name in _SINGLE_DURATION_FORMATS
    for packet in container.demux() if needs_all_streams else container.demux(video):
        if not packet.size:
            continue
        index = packet.stream_index
        timestamp = packet.dts if format_name == "avi" else packet.pts
        if timestamp is not None:
            end_ticks[index] = max(end_ticks.get(index, 0), timestamp + (packet.duration or 1))
        if gap_detector:
            gap_detector.check(packet)
        if index == video_index:
            yield packet


def _check_complete(
    container: InputContainer, video: av.VideoStream, packet_count: int, end_ticks: dict[int, int]
) -> None:
    """Raise if fewer frames or seconds were read than the header declares."""
    format_name = get_format_name(container)
    if format_name == "mov" and packet_count < len(video.index_entries):
        expected_count = sum(entry.size > 0 for entry in video.index_entries)
        if packet_count < expected_count:
            raise ClipError(f"truncated: {packet_count} of {expected_count} frames are present")
    if format_name == "gif":
        expected_count = len(parse_gif_layout(_get_clip_path(container).read_bytes()).images)
        if packet_count < expected_count:
            raise ClipError(f"damaged: {packet_count} of {expected_count} frames can be read")
    if format_name == "avi":
        expected_seconds = float(video.frames * get_time_base(video))
    elif format_name in _SINGLE_DURATION_FORMATS:
        expected_seconds = (container.duration or 0) / av.time_base
    else:
        return
    seconds = (end * get_time_base(container.streams[index]) for index, end in end_ticks.items())
    actual_seconds = float(max(seconds, default=0))
    if actual_seconds < expected_seconds - DURATION_TOLERANCE_SECONDS:
        raise ClipError(f"truncated: {actual_seconds:.1f} of {expected_seconds:.1f} s are present")


def _get_clip_path(container: InputContainer) -> ClipPath:
    return to_clip_path(container.name.removeprefix("file:"))


class _BlockGapDetector:
    """Detects skipped Matroska or FLV blocks: both the byte offset and the timestamp jump."""

    def __init__(self) -> None:
        self.offset = 0
        self.end_offset = 0
        self.seconds = 0.0

    def check(self, packet: av.Packet) -> None:
        if packet.pos is None:
            return
        skipped_bytes = 0
        if packet.pos != self.offset:  # laced packets share a position
            skipped_bytes = packet.pos - self.end_offset if self.end_offset else 0
            self.offset = self.end_offset = packet.pos
        # A packet without a timestamp still advances the byte offset.
        self.end_offset += packet.size + sum(side.data_size for side in packet.iter_sidedata())
        if packet.pts is None:
            return
        time_base = float(packet.time_base)
        seconds = packet.pts * time_base
        # Padding between clusters is legal, so a byte gap alone is not damage.
        if skipped_bytes > _BLOCK_OVERHEAD_BYTES and seconds > self.seconds:
            raise ClipError(f"the data before {seconds:.1f} s is damaged")
        self.seconds = max(self.seconds, seconds + 1.5 * (packet.duration or 0) * time_base)


class _TransportGapDetector:
    """Detects lost MPEG-TS packets: both the timestamp and the continuity counter jump."""

    def __init__(self, path: ClipPath, stream_id: int) -> None:
        self.path = path
        self.stream_id = stream_id
        self.offset = 0
        self.dts: int | None = None

    def check(self, packet: av.Packet) -> None:
        if self.dts is not None and packet.dts is not None:
            has_gap = packet.dts - self.dts > 1.5 * (packet.duration or 0)
            if has_gap and not self._is_continuous(packet.pos or 0):
                raise ClipError(f"frames are lost before byte {packet.pos}")
        self.offset = packet.pos or self.offset
        self.dts = packet.dts

    def _is_continuous(self, stop: int) -> bool:
        length = max(0, stop - self.offset) + 192
        with self.path.open("rb") as file:
            file.seek(self.offset)
            data = np.frombuffer(file.read(length), np.uint8)
        for size in (188, 192):  # M2TS puts a 4-byte timestamp before each packet
            ts_packets = data[: len(data) // size * size].reshape(-1, size)
            headers = ts_packets[:, size - 188 :][:, :4].astype(int)
            stream_ids = (headers[:, 1] & 0x1F) << 8 | headers[:, 2]
            has_payload = headers[:, 3] & 0x10 > 0
            counters = headers[(stream_ids == self.stream_id) & has_payload, 3] & 0x0F
            if (headers[:, 0] == 0x47).all() and (np.diff(counters) % 16 <= 1).all():
                return True
        return False
