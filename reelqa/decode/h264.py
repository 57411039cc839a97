"""Read the NAL unit headers of H.264 packets (ITU-T H.264, section 7.3.1)."""

from collections.abc import Iterator

import av

_SLICE, _IDR_SLICE = 1, 5
_START_CODE = b"\0\0\1"


def is_idr_packet(packet: av.Packet, video: av.VideoStream) -> bool:
    """Whether `packet` is an IDR frame. After other key frames, earlier references remain."""
    codec = video.codec_context
    return codec.name == "h264" and _find_slice_header(packet, codec) & 0x1F == _IDR_SLICE


def is_disposable(packet: av.Packet, codec: av.VideoCodecContext) -> bool:
    """Whether `packet` is a non-reference frame, whose header has 0 above the type bits."""
    return _find_slice_header(packet, codec) == _SLICE


def _find_slice_header(packet: av.Packet, codec: av.VideoCodecContext) -> int:
    """Return the NAL header byte of the packet's first slice, or 0."""
    for header in _iter_nal_headers(bytes(packet), codec.extradata or b""):
        if header & 0x1F in (_SLICE, _IDR_SLICE):
            return header
    return 0


def _iter_nal_headers(data: bytes, extradata: bytes) -> Iterator[int]:
    if len(extradata) > 4 and extradata[0] == 1:  # length-prefixed units, as in MP4
        prefix_bytes = (extradata[4] & 3) + 1
        offset = 0
        while offset + prefix_bytes < len(data):
            yield data[offset + prefix_bytes]
            offset += prefix_bytes + int.from_bytes(data[offset : offset + prefix_bytes], "big")
    else:
        offset = data.find(_START_CODE)
        while 0 <= offset < len(data) - len(_START_CODE):
            yield data[offset + len(_START_CODE)]
            offset = data.find(_START_CODE, offset + 1)
