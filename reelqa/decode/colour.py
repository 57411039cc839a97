"""Convert decoded frames to upright, opaque, standard dynamic range 8-bit RGB."""

import threading
from functools import cache

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from reelqa.decode.frames import check_size
from reelqa.util.errors import ClipError

# Code points of ITU-T H.273.
_PQ, _HLG = 16, 18
_BT709_PRIMARIES, _P3_PRIMARIES = 1, 12
_UNCONVERTIBLE_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 constant luminance",
    11: "SMPTE 2085",
    12: "chroma-derived",
    13: "chroma-derived constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}

# Matrices from linear RGB in other primaries to BT.709. The first is from ITU-R BT.2407.
_FROM_BT2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
_FROM_P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]
_TO_BT709 = {_BT709_PRIMARIES: np.eye(3).tolist(), _P3_PRIMARIES: _FROM_P3}

_WHITE_NITS = 203  # HDR reference white (ITU-R BT.2408)
_KNEE = 0.7  # luminance relative to white above which highlights are compressed
_MAX_LUMINANCE = 16  # relative to white; the tone curve is flat beyond it
_LEVEL_COUNT = 4096  # lookup table size, indexed by the square root of luminance
_CHUNK_PIXELS = 16_384  # small enough for intermediate arrays to stay in the CPU cache
_GREY_LEVEL = 128  # both black and white content contrast with it
_WHITE_LEVEL = 255
_MIN_CONTRAST = 40


class RgbConverter:
    """Converts the frames of one video and applies its display matrix, which PyAV ignores."""

    def __init__(self, first_frame: av.VideoFrame) -> None:
        a, b, c, d = 1, 0, 0, 1
        matrix = first_frame.side_data.get("DISPLAYMATRIX")
        if matrix is not None:
            a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        self._is_transposed = abs(b) > abs(a)
        vertical, horizontal = (b, c) if self._is_transposed else (d, a)
        self._flips = np.s_[:: -1 if vertical < 0 else 1, :: -1 if horizontal < 0 else 1]
        self._thread_local = threading.local()

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        check_size(frame.width, frame.height)
        if frame.color_trc in (_PQ, _HLG):
            signal = self._convert_frame(frame, "rgb48le")
            rgb = apply_tone_mapping(signal, frame.color_trc, frame.color_primaries)
        elif _has_alpha(frame.format):
            rgb = flatten_alpha(self._convert_frame(frame, "rgba"))
        else:
            rgb = self._convert_frame(frame, "rgb24")
        if self._is_transposed:
            rgb = rgb.swapaxes(0, 1)
        return np.ascontiguousarray(rgb[self._flips])

    def _convert_frame(self, frame: av.VideoFrame, pixel_format: str) -> np.ndarray:
        if not hasattr(self._thread_local, "reformatter"):
            self._thread_local.reformatter = VideoReformatter()
        try:
            converted = self._thread_local.reformatter.reformat(
                frame, format=pixel_format, threads=1
            )
        except av.FFmpegError as error:
            matrix = _UNCONVERTIBLE_MATRICES.get(frame.colorspace)
            subject = f"the {matrix} colour matrix" if matrix else f"format {frame.format.name}"
            raise ClipError(f"cannot convert {subject} to RGB; re-encode the video") from error
        return converted.to_ndarray()


def _has_alpha(pixel_format: av.VideoFormat) -> bool:
    return pixel_format.has_palette or any(
        component.is_alpha for component in pixel_format.components
    )


def apply_tone_mapping(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Map (height, width, 3) uint16 HLG or PQ to uint8 for a BT.709 display of gamma 2.4.

    The tone curve is fixed, so a frame's colours do not depend on other frames.
    """
    to_luminance = _build_luminance_table(transfer)
    to_bt709 = np.array(_TO_BT709.get(primaries, _FROM_BT2020), np.float32).T
    to_bt709 *= (_LEVEL_COUNT - 1) ** 2 / _MAX_LUMINANCE
    pixels = signal.reshape(-1, 3)
    rgb = np.empty(pixels.shape, np.uint8)
    for start in range(0, len(pixels), _CHUNK_PIXELS):
        chunk = slice(start, start + _CHUNK_PIXELS)
        luminance = to_luminance.take(pixels[chunk]) @ to_bt709
        levels = np.sqrt(luminance.clip(0, (_LEVEL_COUNT - 1) ** 2)) + 0.5
        rgb[chunk] = _build_tone_curve_table().take(levels.astype(np.intp))
    return rgb.reshape(signal.shape)


@cache
def _build_luminance_table(transfer: int) -> np.ndarray:
    """Map each 16-bit code to luminance relative to white (ITU-R BT.2100, tables 4 and 5)."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == _PQ:
        power = signal ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
        nits = 10_000 * ratio ** (8192 / 1305)
    else:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene_light = np.where(signal <= 0.5, signal**2 / 3, upper)
        nits = 1000 * scene_light**1.2  # the reference display's gamma, on each channel
    return (nits / _WHITE_NITS).astype(np.float32)


@cache
def _build_tone_curve_table() -> np.ndarray:
    luminance = np.linspace(0, 1, _LEVEL_COUNT) ** 2 * _MAX_LUMINANCE
    excess = np.maximum(luminance - _KNEE, 0) / (1 - _KNEE)
    compressed = np.minimum(luminance, _KNEE) + (1 - _KNEE) * excess / (1 + excess)
    return np.round(255 * compressed ** (1 / 2.4)).astype(np.uint8)


def flatten_alpha(rgba: np.ndarray) -> np.ndarray:
    """Composite (height, width, 4) uint8 over mid-grey, or over white if it is mostly mid-grey."""
    rgb, alpha = rgba[..., :3], rgba[..., 3]
    # Some 32-bit RGB formats leave the fourth byte at 0.
    is_alpha_unused = not alpha.any() and (rgb != rgb[0, 0]).any()
    if is_alpha_unused or alpha.min() == 255:
        return np.ascontiguousarray(rgb)
    level = _select_background_level(rgb, alpha)
    image = Image.fromarray(rgba)
    flattened = Image.new("RGB", image.size, (level,) * 3)
    flattened.paste(image, mask=image)
    return np.array(flattened)


def _select_background_level(rgb: np.ndarray, alpha: np.ndarray) -> int:
    is_near_grey = (rgb > _GREY_LEVEL - _MIN_CONTRAST) & (rgb < _GREY_LEVEL + _MIN_CONTRAST)
    grey_coverage = alpha[is_near_grey.all(axis=2)].sum()
    return _WHITE_LEVEL if 2 * grey_coverage > alpha.sum() else _GREY_LEVEL
