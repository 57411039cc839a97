"""Parse GIF files, and decode selected frames of a small GIF in parallel.

Each frame is drawn over the previous one, which normally forces sequential decoding. Here each
batch of frames is decoded onto a transparent canvas and then composited over the preceding batch's
result. Frames that a later frame fully overwrites are skipped.
"""

import struct
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple, cast

import av
import numpy as np

from reelqa.decode.clip_path import ClipPath
from reelqa.decode.colour import RgbConverter
from reelqa.decode.decoder import Decoder
from reelqa.decode.frames import (
    FastPathError,
    Frame,
    check_duration,
    check_size,
    normalize_frame_delay,
)
from reelqa.decode.sampling_rules import SampleTimes, get_row_range
from reelqa.util.errors import ClipError

_EXTENSION, _IMAGE, _TRAILER = 0x21, 0x2C, 0x3B
_CONTROL = 0xF9
_SCREEN_DESCRIPTOR_END = 13
_MAX_BYTES = 2**27  # limit on both the file and the decoded frames
_MIN_BYTES_PER_CORE = 2**16  # smaller batches do not repay starting a thread
_TRANSPARENT_FRAME = bytes.fromhex(
    "21f9 04 01 0000 00 00"  # colour 0 is transparent
    "2c 0000 0000 0100 0100 80 000000 000000"  # one pixel, with a local palette
    "02 02 4401 00"  # of colour 0
)


class _GraphicControl(NamedTuple):
    centiseconds: int
    is_transparent: bool
    is_retained: bool
    """Whether the disposal method leaves the frame on the canvas."""


class _GifImage(NamedTuple):
    stop: int
    """The offset after the image. Its blocks start at the previous image's `stop`."""
    area: tuple[int, ...]
    """Left, top, width and height."""
    control: _GraphicControl | None


class GifLayout(NamedTuple):
    size: tuple[int, int]
    header_bytes: int
    images: list[_GifImage]


def parse_gif_layout(data: bytes) -> GifLayout:
    """Parse the blocks (GIF89a, sections 17 to 27), since FFmpeg does not report truncation.

    Raises `ClipError` for an incomplete block. The trailer is optional: some encoders omit it.
    """
    images: list[_GifImage] = []
    try:
        width, height, flags = struct.unpack_from("<HHB", data, 6)
        offset = header_bytes = _SCREEN_DESCRIPTOR_END + _get_palette_bytes(flags)
        control = None
        while offset < len(data) and data[offset] != _TRAILER:
            if data[offset] == _EXTENSION:
                if data[offset + 1] == _CONTROL:
                    control = _parse_control(data, offset)
                offset = _skip_sub_blocks(data, offset + 2)
            elif data[offset] == _IMAGE:
                *area, flags = struct.unpack_from("<4HB", data, offset + 1)
                offset = _skip_sub_blocks(data, offset + 11 + _get_palette_bytes(flags))
                images.append(_GifImage(offset, tuple(area), control))
                control = None
            elif data[offset] == 0:  # padding
                offset += 1
            else:
                raise ClipError(f"the data after frame {len(images)} is damaged")
    except (IndexError, struct.error) as error:
        raise ClipError(f"frame {len(images) + 1} is truncated") from error
    if offset > len(data) or (offset == len(data) and control):
        raise ClipError(f"frame {len(images) + 1} is truncated")
    return GifLayout((width, height), header_bytes, images)


def _get_palette_bytes(flags: int) -> int:
    return 3 * 2 ** ((flags & 7) + 1) if flags & 0x80 else 0


def _parse_control(data: bytes, offset: int) -> _GraphicControl:
    flags, centiseconds = struct.unpack_from("<BH", data, offset + 3)
    disposal = flags >> 2 & 7
    return _GraphicControl(centiseconds, is_transparent=bool(flags & 1), is_retained=disposal <= 1)


def _skip_sub_blocks(data: bytes, offset: int) -> int:
    while data[offset]:
        offset += 1 + data[offset]
    return offset + 1


class InMemoryGif:
    """A GIF loaded into memory. Unsupported files raise `FastPathError`."""

    def __init__(self, path: ClipPath) -> None:
        if path.stat().st_size > _MAX_BYTES:
            raise FastPathError
        data = path.read_bytes()
        self._size, header_bytes, images = parse_gif_layout(data)
        check_size(*self._size)
        controls = [
            image.control for image in images if image.control and image.control.is_retained
        ]
        # FFmpeg would also decode a second GIF concatenated to the first.
        if not images or len(controls) < len(images) or b"GIF8" in data[images[-1].stop :]:
            raise FastPathError
        self._header = data[:header_bytes]
        stops = [image.stop for image in images]
        self._packets = [data[start:stop] for start, stop in pairwise([0, *stops])]
        self._overwrites_canvas = [
            image.area == (0, 0, *self._size) and not control.is_transparent
            for image, control in zip(images, controls, strict=True)
        ]
        delays = (
            normalize_frame_delay(Fraction(control.centiseconds, 100)) for control in controls
        )
        self.times = list(accumulate(delays, initial=Fraction(0)))
        """Each frame's start time, followed by the final frame's end time."""
        check_duration(self.times[-1])

    def decode_frames(
        self, sample_times: SampleTimes, core_count: int
    ) -> Generator[Frame, None, None]:
        """Yield the frames that cover a row."""
        spans = list(pairwise(self.times))
        selected = {index for index, span in enumerate(spans) if get_row_range(sample_times, *span)}
        if not selected or 4 * self._size[0] * self._size[1] * len(selected) > _MAX_BYTES:
            raise FastPathError
        first_batch, *batches = self._split_batches(self._find_dependencies(selected), core_count)
        with ThreadPoolExecutor(core_count) as pool:
            futures = [pool.submit(self._decode, batch, selected) for batch in batches]
            frames = self._decode(first_batch, selected)
            for future in futures:
                background = frames[max(frames)]
                for index, layer in future.result().items():
                    frames[index] = _compose_layer(layer, background)
        convert = RgbConverter(frames[max(frames)])
        for index in sorted(selected):
            yield Frame(*spans[index], partial(convert, frames[index]))

    def _find_dependencies(self, selected: set[int]) -> list[int]:
        """Return the indices of the frames that contribute pixels to a selected frame."""
        indices = []
        is_visible = False
        for index in reversed(range(len(self._packets))):
            is_visible = is_visible or index in selected
            if is_visible:
                indices.append(index)
            is_visible = is_visible and not self._overwrites_canvas[index]
        return indices[::-1]

    def _split_batches(self, indices: Sequence[int], core_count: int) -> list[list[int]]:
        """Split the frames into consecutive batches of similar byte size."""
        sizes = [len(self._packets[index]) for index in indices]
        total = sum(sizes)
        batch_count = max(1, min(core_count, total // _MIN_BYTES_PER_CORE))
        batches: list[list[int]] = [[] for _ in range(batch_count)]
        for index, size, end_offset in zip(indices, sizes, accumulate(sizes), strict=True):
            batches[(2 * end_offset - size) * batch_count // (2 * total)].append(index)
        return [batch for batch in batches if batch]

    def _decode(self, batch: Sequence[int], selected: set[int]) -> dict[int, av.VideoFrame]:
        """Return the selected frames of `batch`, and its last frame."""
        codec = cast(av.VideoCodecContext, av.CodecContext.create("gif", "r"))
        decoder = Decoder(codec, threads=1, midstream=False)
        if batch[0] > 0:
            decoder.decode(av.Packet(self._header + _TRANSPARENT_FRAME))
        frames = {}
        for index in batch:
            decoded = decoder.decode(av.Packet(self._packets[index]))
            if len(decoded) != 1:
                raise FastPathError
            if index in selected or index == batch[-1]:
                frames[index] = decoded[0]
            del decoded  # a live reference forces the decoder to copy the canvas
        return frames


def _compose_layer(layer: av.VideoFrame, background: av.VideoFrame) -> av.VideoFrame:
    foreground = layer.to_ndarray()  # (height, width, 4) BGRA, with alpha 0 or 255
    merged = np.where(
        foreground[..., 3:], foreground.view(np.uint32), background.to_ndarray().view(np.uint32)
    )
    return av.VideoFrame.from_numpy_buffer(merged.view(np.uint8), "bgra")
