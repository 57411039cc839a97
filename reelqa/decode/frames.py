"""The frame type that all readers yield, and the size and duration limits."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from reelqa.util.errors import ClipError

MAX_PIXELS = 8192 * 8192
MAX_HOURS = 24
MAX_REORDER_FRAMES = 16
"""The maximum distance in H.264 and HEVC between a frame's decoding and display positions."""


@dataclass(frozen=True, slots=True)
class Frame:
    """A frame displayed from `start` up to `end`, in seconds on the player clock."""

    start: Fraction
    end: Fraction
    rgb: Callable[[], np.ndarray]
    """Converts lazily to (height, width, 3) uint8. Thread-safe."""
    nbytes: int = 0
    """The approximate memory that the frame retains."""
    file_end: Fraction = Fraction(0)
    """`PlayerClock.file_end` of the frame's video."""


class FastPathError(Exception):
    """A fast path does not apply or has failed, so the caller must decode sequentially."""


def normalize_frame_delay(seconds: Fraction) -> Fraction:
    """Apply the browsers' rule that an animation delay of 10 ms or less means 100 ms."""
    return Fraction(1, 10) if seconds * 100 <= 1 else seconds


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ClipError(f"frame size {width}x{height} exceeds the limit of 8192x8192 pixels")


def check_duration(seconds: float | Fraction) -> None:
    if seconds > MAX_HOURS * 3600:
        raise ClipError(
            f"duration {float(seconds) / 3600:,.1f} h exceeds the limit of {MAX_HOURS} h"
        )
