"""Index a video's frames from container metadata and packets, without decoding."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import dropwhile, islice
from operator import attrgetter

import av
import numpy as np
from av.container import InputContainer

from reelqa.decode.clip_path import ClipPath
from reelqa.decode.container import (
    Mp4FrameIndex,
    get_format_name,
    open_container,
    select_video_stream,
)
from reelqa.decode.frames import MAX_REORDER_FRAMES, FastPathError, check_duration
from reelqa.decode.packets import (
    DURATION_TOLERANCE_SECONDS,
    read_packets_after_seek,
    read_video_packets,
)
from reelqa.decode.timestamps import PROBE_PACKET_COUNT, PlayerClock, get_playback_end
from reelqa.decode.video import VideoReader, create_frame_converter

# In these codecs each packet is one frame and key frames are independent. VP8 and MPEG-4 part 2
# have packets that produce no frame.
_INDEXED_CODECS = ("h264", "hevc", "vp9", "av1", "mpeg2video")
_SEEKABLE_FORMATS = ("mov", "matroska")
_MAX_SCANNED_FRAMES = 2000  # up to this count, scanning every packet is cheap
_PACKETS_PER_HEARTBEAT = 256
MAX_REORDER_DISTANCE = 2 * MAX_REORDER_FRAMES
"""Packets further apart than this have the same display order as decoding order."""
get_pts: Callable[[av.Packet], int] = attrgetter("pts")  # the index rejects packets without one


class VideoIndex:
    """The duration and frame timestamps of an open video.

    MP4 lists all frames in its header, and Matroska lists key frames. Anything else comes from
    scanning the packets. Unsupported or inconsistent files raise `FastPathError`.
    """

    def __init__(
        self, path: ClipPath, container: InputContainer, heartbeat: Callable[[], None]
    ) -> None:
        self.path = path
        self.container = container
        self._heartbeat = heartbeat
        video = VideoReader(container)
        self.stream = video.stream
        codec = self.stream.codec_context
        is_indexed_codec = codec.codec.canonical_name in _INDEXED_CODECS or codec.codec.intra_only
        is_supported = is_indexed_codec and video.decoder.codec is codec
        if not (is_supported and video.timestamps.has_reliable_packet_timestamps):
            raise FastPathError
        self.first_packet = video.head[0]
        self.first_frame = _decode_first_frame(video)
        # Interlaced H.264 may store each field in a separate packet.
        has_field_packets = codec.name == "h264" and self.first_frame.interlaced_frame
        if has_field_packets or self.first_frame.pts is None:
            raise FastPathError
        self.first_frame_tick: int = self.first_frame.pts
        self.clock = PlayerClock.from_container(container, self.stream, self.first_frame_tick)
        self.to_frame = create_frame_converter(self.first_frame, self.clock)
        self.is_seekable = get_format_name(container) in _SEEKABLE_FORMATS
        self._nominal_ticks = video.timestamps.nominal_ticks
        self._ticks: np.ndarray | None = None  # of every frame, set by `_scan_packets`
        self._displayed_entries: np.ndarray | None = None  # indices into the MP4 index
        self._undecodable_count = 0  # displayed entries before the first decodable frame
        self.end_tick = 0
        self.key_frame_count = 1
        if not self._read_header(video):
            self._scan_packets()
        check_duration(self.duration_seconds)

    @property
    def duration_seconds(self) -> Fraction:
        return self.clock.to_seconds(self.end_tick)

    @property
    def playback_end(self) -> Fraction:
        return get_playback_end(self.duration_seconds, self.clock.file_end)

    @property
    def estimated_frame_count(self) -> int:
        if self._ticks is None and self._displayed_entries is None:
            return (self.end_tick - self.first_frame_tick) // self._nominal_ticks
        return self.count_frames()

    def count_frames(self) -> int:
        if self._ticks is None and self._displayed_entries is not None:
            return len(self._displayed_entries) - self._undecodable_count
        return len(self._get_all_ticks())

    def get_frame_start_times(self, indices: Sequence[int]) -> list[Fraction]:
        """Return the start times of the frames at `indices`, all below `count_frames()`."""
        return [self.clock.to_seconds(tick) for tick in self._get_frame_ticks(indices)]

    def _get_frame_ticks(self, indices: Sequence[int]) -> list[int]:
        count = self.count_frames()
        is_sparse = len(indices) * PROBE_PACKET_COUNT < count
        if self._ticks is None and self._displayed_entries is not None and is_sparse:
            ranks = [index + self._undecodable_count for index in indices]
            with suppress(FastPathError):
                return [self._read_tick(self._displayed_entries, rank) for rank in ranks]
        ticks = self._get_all_ticks()
        if len(ticks) != count:
            raise FastPathError
        return ticks[list(indices)].tolist()

    def _get_all_ticks(self) -> np.ndarray:
        return self._scan_packets() if self._ticks is None else self._ticks

    def seek(self, tick: int) -> Iterator[av.Packet]:
        """Yield packets starting at a key frame, usually the last one before `tick`."""
        self.container.seek(max(tick, self.first_packet.pts or 0), stream=self.stream)
        return self._validate_packets(read_packets_after_seek(self.container, self.stream))

    def read_all_packets(self) -> Iterator[av.Packet]:
        with open_container(self.path) as container:
            packets = read_video_packets(container, select_video_stream(container))
            yield from self._validate_packets(packets)

    def _validate_packets(self, packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
        for count, packet in enumerate(packets):
            if count % _PACKETS_PER_HEARTBEAT == 0:
                self._heartbeat()
            if packet.pts is None and count < MAX_REORDER_DISTANCE and self._is_near_start(packet):
                packet.pts = self.first_frame_tick - 1  # undecodable first frames of a cut
            if packet.pts is None or packet.has_sidedata("new_extradata"):
                raise FastPathError
            yield packet

    def _is_near_start(self, packet: av.Packet) -> bool:
        return packet.dts is None or packet.dts <= self.first_frame_tick

    def is_displayed(self, packet: av.Packet) -> bool:
        pts = packet.pts
        return not packet.is_discard and pts is not None and pts >= self.first_frame_tick

    def _get_end_tick(self, packet: av.Packet) -> int:
        return get_pts(packet) + (packet.duration or self._nominal_ticks)

    def _scan_packets(self) -> np.ndarray:
        """Read every packet, and return the ticks of the frames in order."""
        ticks = []
        max_tick = self.first_frame_tick - 1
        key_frame_count = 0
        for packet in filter(self.is_displayed, self.read_all_packets()):
            ticks.append(get_pts(packet))
            key_frame_count += packet.is_keyframe
            if ticks[-1] > max_tick:
                max_tick = ticks[-1]
                self.end_tick = self._get_end_tick(packet)
        order = np.argsort(ticks, kind="stable")
        self._ticks = np.array(ticks, np.int64)[order]
        self.key_frame_count = max(1, key_frame_count)
        displacement = np.abs(order - np.arange(len(order)))
        if not ticks or displacement.max() > MAX_REORDER_DISTANCE or not np.diff(self._ticks).all():
            raise FastPathError
        return self._ticks

    def _read_header(self, video: VideoReader) -> bool:
        """Set the duration from the header and the last packets. Return whether they agree."""
        if not self.is_seekable:
            return False
        if get_format_name(self.container) == "mov":
            return self._read_mp4_index(video.mp4_index, video.head)
        header_ticks = Fraction(self.container.duration or 0, av.time_base) / self.clock.time_base
        if header_ticks < _MAX_SCANNED_FRAMES * self._nominal_ticks:
            return False
        tail = list(filter(self.is_displayed, self.seek(int(header_ticks))))
        self.end_tick = max(map(self._get_end_tick, tail), default=0)
        self.key_frame_count = max(1, len(self.stream.index_entries))
        difference_seconds = abs(self.end_tick - header_ticks) * self.clock.time_base
        return difference_seconds <= DURATION_TOLERANCE_SECONDS

    def _read_mp4_index(self, mp4_index: Mp4FrameIndex, head: Sequence[av.Packet]) -> bool:
        entries = self.stream.index_entries
        is_in_header = mp4_index.entry_count <= self.stream.frames  # false for fragmented MP4
        if len(mp4_index.displayed_indices) <= _MAX_SCANNED_FRAMES or not is_in_header:
            return False
        if entries[0].pos != self.first_packet.pos:
            return False
        tail_entry = entries[int(mp4_index.displayed_indices[-MAX_REORDER_DISTANCE])]
        tail = list(self.seek(tail_entry.timestamp))
        if len(entries) != mp4_index.entry_count or not tail:
            return False
        displayed = [packet for packet in tail if self.is_displayed(packet)]
        if not displayed or tail[-1].pos != entries[mp4_index.entry_count - 1].pos:
            return False
        self.end_tick = self._get_end_tick(max(displayed, key=get_pts))
        self.key_frame_count = max(1, mp4_index.key_frame_count)
        self._displayed_entries = mp4_index.displayed_indices
        self._undecodable_count = sum(not p.is_discard and not self.is_displayed(p) for p in head)
        return True

    def _read_tick(self, entry_indices: np.ndarray, rank: int) -> int:
        """Return the tick of the `rank`th displayed frame. The MP4 index has only DTS."""
        first_rank = max(0, rank - MAX_REORDER_DISTANCE)
        indices = entry_indices[first_rank : rank + MAX_REORDER_DISTANCE + 1].tolist()
        neighbours = [self.stream.index_entries[index] for index in indices]
        offsets = [entry.pos for entry in neighbours]
        packets = (packet for packet in self.seek(neighbours[0].timestamp) if not packet.is_discard)
        matches = list(islice(dropwhile(lambda p: p.pos != offsets[0], packets), len(offsets)))
        ticks = sorted(set(map(get_pts, matches)))
        if [packet.pos for packet in matches] != offsets or len(ticks) < len(matches):
            raise FastPathError
        return ticks[rank - first_rank]


def _decode_first_frame(video: VideoReader) -> av.VideoFrame:
    """Unlike `VideoReader.decode_timed_frames`, read no further and skip hidden frames."""
    for packet in video.packets:
        for frame in video.decoder.decode(packet, is_required=not packet.is_discard):
            return frame
    raise FastPathError
