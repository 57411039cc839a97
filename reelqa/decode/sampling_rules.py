"""Sampling rules, and the sample times or frame indices that they select."""

import math
import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from reelqa.util.errors import ClipError, ReelqaError, require_positive

_NANOSECOND = Fraction(1, 10**9)


class RegularSampleTimes:
    """Row k is at `offset + k * step`."""

    def __init__(
        self, step: Fraction, offset: Fraction = Fraction(0), rows: range = range(sys.maxsize)
    ) -> None:
        self.step = step
        self.offset = offset
        self.rows = rows
        # `find_first_row` runs for every packet, and integers are much faster than fractions.
        self._scale = step.denominator * offset.denominator
        self._scaled_step = int(step * self._scale)
        self._scaled_offset = int(offset * self._scale)

    def get_time(self, row: int) -> Fraction:
        return self.offset + row * self.step

    def find_first_row(self, time: Fraction | int, per_second: int = 1) -> int:
        """Return the first row at or after `time / per_second` seconds, or else `rows.stop`."""
        numerator, denominator = time.as_integer_ratio()
        denominator *= per_second
        elapsed = numerator * self._scale - self._scaled_offset * denominator
        row = -(-elapsed // (self._scaled_step * denominator))
        if row < self.rows.start:
            return self.rows.start
        return row if row < self.rows.stop else self.rows.stop


class ExplicitSampleTimes:
    """Row k is at `times[k]`. The times are in order, and may repeat."""

    def __init__(self, times: Sequence[Fraction]) -> None:
        self.times = times
        self.rows = range(len(times))

    def get_time(self, row: int) -> Fraction:
        return self.times[row]

    def find_first_row(self, time: Fraction | int, per_second: int = 1) -> int:
        return bisect_left(self.times, Fraction(time, per_second))


SampleTimes = RegularSampleTimes | ExplicitSampleTimes
"""The times at which rows are sampled, in exact seconds on the player clock."""


def get_row_range(sample_times: SampleTimes, start: Fraction, end: Fraction) -> range:
    """Return the rows sampled in the half-open interval from `start` to `end`."""
    return range(sample_times.find_first_row(start), sample_times.find_first_row(end))


class OutsideClipError(ClipError):
    """A span that does not overlap its clip."""


@dataclass(frozen=True)
class SamplingRule:
    """Which frames become rows.

    - `rate`: the frame displayed at each k / fps seconds.
    - `even`: the frames displayed at the midpoints of `count` equal parts of the clip.
    - `at`: the frames displayed at those of `times` that are inside the clip.
    - `every`: each frame.
    - `at-most`: each frame, subsampled evenly to at most `count`.
    - `inner`: exactly `count` frames, evenly spaced by index, excluding both ends.
    """

    rule: Literal["rate", "even", "at", "every", "at-most", "inner"] = "rate"
    fps: float = 3
    count: int = 0
    folder_fps: float = 3
    """The frame rate of frame directories."""
    between: tuple[float, float] | None = None
    """A span in seconds. `rate` keeps only the rows inside it; `even` spaces its rows over it."""
    times: tuple[float, ...] = ()
    fills_span: bool = False
    """Whether `rate` repeats the final frame for the part of `between` that has only audio."""

    def __post_init__(self) -> None:
        require_positive(fps=self.fps, folder_fps=self.folder_fps)
        if self.rule == "even" or self.selects_by_frame_index:
            require_positive(count=self.count)
        if self.between and not self.between[0] <= self.between[1]:
            raise ReelqaError(f"a span must have start <= end, got {self.between}")

    @property
    def selects_by_frame_index(self) -> bool:
        return self.rule in ("at-most", "inner")

    def select_frame_indices(self, frame_count: int) -> list[int]:
        """For `at-most` and `inner`, return each row's frame index."""
        if self.rule == "inner":
            return [i * frame_count // (self.count + 1) for i in range(1, self.count + 1)]
        row_count = min(self.count, frame_count)
        return [i * frame_count // row_count for i in range(row_count)]

    @property
    def is_partial(self) -> bool:
        """Whether decoding can stop after the last row."""
        return self.between is not None or self.rule == "at"

    def get_fixed_sample_times(self) -> SampleTimes:
        """For `rate` and `at`, whose times do not depend on the clip."""
        if self.rule == "at":
            # Compensate for float rounding, which can put a frame's start time before the frame.
            return ExplicitSampleTimes(
                [Fraction(time) + _NANOSECOND for time in sorted(self.times)]
            )
        fps = to_fraction(self.fps)
        span_start, span_end = self.between or (0, math.inf)
        first = math.ceil(to_fraction(max(0, span_start)) * fps)
        stop = sys.maxsize if span_end == math.inf else math.floor(to_fraction(span_end) * fps) + 1
        return RegularSampleTimes(1 / fps, rows=range(first, max(first, stop)))

    def get_even_sample_times(self, seconds: Fraction) -> RegularSampleTimes:
        """For `even`, in a clip that lasts `seconds`. A span is clamped to the clip."""
        span_start, span_end = self.between or (0, math.inf)
        if span_start >= seconds or span_end < 0:
            raise OutsideClipError(
                f"the span from {span_start:g} to {span_end:g} s lies outside the clip, "
                f"which lasts {float(seconds):.1f} s"
            )
        start = to_fraction(max(0, span_start))
        end = seconds if span_end >= seconds else to_fraction(span_end)
        step = max(end - start, _NANOSECOND) / self.count
        return RegularSampleTimes(step, start + step / 2, range(self.count))


def to_fraction(number: float) -> Fraction:
    """Return the simple fraction that `number` approximates, such as 30000/1001 or 1/10."""
    return Fraction(number).limit_denominator(100_000) or Fraction(number)
