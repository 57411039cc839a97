"""Open a media container safely, select its video stream and read its header."""

from fractions import Fraction
from math import prod
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition, Stream

from reelqa.decode.clip_path import ClipPath
from reelqa.decode.frames import MAX_REORDER_FRAMES, check_duration, check_size
from reelqa.util.errors import ClipError

# Self-contained formats only. Playlists and scripts (HLS, DASH, concat) can reference other files
# and URLs, and FFmpeg detects the format by content, not by file name.
_ALLOWED_FORMATS = (
    *("mov", "matroska", "avi", "gif", "mpegts", "mpeg", "flv", "asf", "ogg", "mxf", "nut", "dv"),
    *("mpegvideo", "m4v", "h264", "hevc", "obu", "ivf", "yuv4mpegpipe"),
)
# Before version 19, PyAV rejects a file whose metadata is not UTF-8.
_OPEN_OPTIONS: Any = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_KEY_FRAME_FLAG, _HIDDEN_FLAG = 1, 2


def open_container(path: ClipPath) -> InputContainer:
    if not path.stat().st_size:
        raise ClipError("the file is empty")
    options = {"format_whitelist": ",".join(_ALLOWED_FORMATS), "protocol_whitelist": "file"}
    try:
        source = f"file:{path}" if isinstance(path, Path) else path.open("rb")
        return av.open(source, "r", container_options=options, **_OPEN_OPTIONS)
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise ClipError("not a video in a supported format, or its header is missing") from error


def select_video_stream(container: InputContainer) -> av.VideoStream:
    """Return the default video stream, or else the largest, as a player would."""
    streams = _list_video_streams(container)
    if not streams:
        raise ClipError("the file has no video stream")
    streams = [stream for stream in streams if stream.codec_context]
    if not streams:
        raise ClipError("the video's codec is not supported")
    stream = max(streams, key=lambda s: (Disposition.default in s.disposition, prod(_get_size(s))))
    check_size(*_get_size(stream))
    if stream.duration and stream.time_base:
        check_duration(stream.duration * get_time_base(stream))
    return stream


def _get_size(stream: av.VideoStream) -> tuple[int, int]:
    return stream.codec_context.width, stream.codec_context.height


def _list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """Return the video streams, excluding cover art."""
    return [s for s in container.streams.video if Disposition.attached_pic not in s.disposition]


def has_video(path: ClipPath) -> bool:
    """Return False only for a readable file without video, such as an Ogg audio file."""
    try:
        with open_container(path) as container:
            return bool(_list_video_streams(container))
    except (ClipError, OSError):
        return True


def get_format_name(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def get_time_base(stream: Stream) -> Fraction:
    """Return the seconds per tick of the stream's timestamps."""
    if not stream.time_base:
        return Fraction(1, 25)
    return Fraction(stream.time_base.numerator, stream.time_base.denominator)


class Mp4FrameIndex:
    """The frames listed in an MP4 header, in decoding order. Empty for other formats."""

    def __init__(self, container: InputContainer, video: av.VideoStream) -> None:
        flags = np.zeros(0, np.int64)
        if get_format_name(container) == "mov":
            flags = np.array([entry.flags for entry in video.index_entries], np.int64)
        self.entry_count = len(flags)
        self.key_frame_count = int(np.count_nonzero(flags & _KEY_FRAME_FLAG))
        self.displayed_indices = np.flatnonzero(flags & _HIDDEN_FLAG == 0)
        """The indices of the entries that are not hidden."""
        self.has_joins = len(self.displayed_indices) > 0 and self._has_joins(flags, video)
        """Whether the edit list concatenates several segments rather than only trimming."""

    def _has_joins(self, flags: np.ndarray, video: av.VideoStream) -> bool:
        first, last = self.displayed_indices[0], self.displayed_indices[-1]
        hidden = first + np.flatnonzero(flags[first:last] & _HIDDEN_FLAG)
        # At a trimmed end, frame reordering interleaves hidden and displayed frames.
        if (np.minimum(hidden - first, last - hidden) > MAX_REORDER_FRAMES).any():
            return True
        entries = video.index_entries
        boundaries = {boundary for index in hidden.tolist() for boundary in (index, index + 1)}
        return any(entries[index].timestamp <= entries[index - 1].timestamp for index in boundaries)


def is_edit_start(packet: av.Packet, previous: av.Packet | None) -> bool:
    """Whether a new edit starts at `packet`. Hidden frames at a join overlap in time."""
    if previous is None or packet.dts is None or previous.dts is None:
        return False
    return packet.is_keyframe and packet.dts <= previous.dts
