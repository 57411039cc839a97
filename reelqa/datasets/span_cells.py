"""Parse a row's span into seconds, using the unit or clock layout in its column headings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import time, timedelta
from operator import mul

from reelqa.datasets.columns import normalize_heading
from reelqa.datasets.rows import Record, normalize_field_names, parse_cell

_MISSING_VALUES = {"", "none", "null", "nan", "na", "n/a", "-", "[]", "nan-nan"}
_RANGE_SEPARATOR = re.compile("(?<![eE])-+>?|\N{EN DASH}|\N{EM DASH}| to ")
_IN_MILLISECONDS = re.compile(r"(?<!h)(ms|milliseconds)$")
_UNITS_PER_SECOND = {
    r"s|secs?|seconds?": 1.0,
    r"ms|msecs?|millis|milli ?seconds?": 1e3,
    r"us|\u00b5s|\u03bcs|usecs?|micros|micro ?seconds?": 1e6,
    r"ns|nanos|nano ?seconds?": 1e9,
    r"m|mins?|minutes?": 1 / 60,
    r"h|hrs?|hours?": 1 / 3600,
}
_CLOCK_LAYOUT = re.compile(
    r"(?<![a-z])(?:(?P<hours>hh?)(?P<first>[:._ -]?))?(?:mm|m(?!s\b|sec)|(?<=h)m|min(?!s\b))"
    r"(?:(?P<second>[:._ -]?)(?P<seconds>ss?|sec))?(?:[.,](?:s+|f+|0+|ms|mmm))?(?![a-z:])"
)
_BOUNDARY_WORDS = re.compile(r"start|begin|from|onset|end|stop|\bto\b|until|finish|span|range")
_UNITLESS_ANNOTATION = re.compile(r"(?:in |time|optional|approx\w*|start|end|[ .,-])*")
_AMBIGUOUS_CLOCK_SECONDS = 600


@dataclass(frozen=True)
class _TimeUnit:
    """Either a scale, or a clock layout such as mm.ss."""

    per_second: float = 1.0
    is_stated: bool = True
    clock_weights: tuple[int, ...] = ()
    """The seconds in one of each part: (60, 1) for mm.ss."""
    separator: str = ":"


class SpanReader:
    def __init__(
        self,
        fields: Mapping[str, str],
        records: Sequence[Record],
        fps: float | None,
        verbatim: bool,
    ) -> None:
        """`fields` gives the column of `span`, or those of `start` and `end`, or none."""
        self._columns = [fields[name] for name in ("start", "end", "span") if name in fields]
        self._fps = fps
        self._verbatim = verbatim
        self._units = {column: self._read_unit(records, column) for column in self._columns}
        if not verbatim:
            self._require_both_units(records[0])
        self._reject_ambiguous_clock_cells(records)

    def read(self, record: Record) -> tuple[float, float] | None:
        cells = (str(record.fields.get(column)).strip().lower() for column in self._columns)
        if all(cell in _MISSING_VALUES for cell in cells):
            return None
        first = self._columns[0]
        last = self._columns[-1]
        if len(self._columns) == 1:
            start_value, end_value = _split_span(record, first)
        else:
            start_value, end_value = record.value(first), record.value(last)
        start = _convert_to_seconds(record, first, start_value, self._units[first])
        end = _convert_to_seconds(record, last, end_value, self._units[last])
        if end < start:
            raise record.error(last, f"{end:g} s is before the start, {start:g} s")
        return start, end

    def _read_unit(self, records: Sequence[Record], column: str) -> _TimeUnit:
        """Parse the unit in the heading of `column`. With `fps`, spans are frame numbers."""
        record = next(row for row in records if column in normalize_field_names(row.columns))
        heading = record.get_heading(column)
        if "frame" in normalize_heading(heading):
            if not self._fps:
                advice = "give their rate as --dataset-options fps=30, or write seconds"
                raise record.error(column, f"the span is in frames; {advice}")
            return _TimeUnit(self._fps)
        if self._verbatim:
            in_milliseconds = _IN_MILLISECONDS.search(normalize_heading(column))
            return _TimeUnit(self._fps or (1000.0 if in_milliseconds else 1.0), is_stated=False)
        unit = _parse_unit(heading)
        if unit is None:
            advice = "write s, ms, min, h, frames, or a layout such as mm.ss or hhmmss"
            raise record.error(column, f"the heading's unit is unknown; {advice}")
        if self._fps and unit.is_stated:
            raise record.error(column, "the span is not in frames, so remove the option fps")
        return _TimeUnit(self._fps) if self._fps else unit

    def _require_both_units(self, record: Record) -> None:
        unstated = [column for column, unit in self._units.items() if not unit.is_stated]
        for column, unit in self._units.items():
            is_seconds = unit.per_second == 1 and unit.separator == ":"
            if unstated and not is_seconds:
                cause = f"{record.get_heading(column)!r} has a unit, and this heading has none"
                raise record.error(unstated[0], f"{cause}; write the unit in both")

    def _reject_ambiguous_clock_cells(self, records: Sequence[Record]) -> None:
        """A spreadsheet stores a typed 1:02 as 1:02:00, even if it means 62 seconds.

        Such a cell is rejected unless other cells, which do have seconds, are of a similar size.
        """
        cells = [
            (_get_total_seconds(value), record, column)
            for column in reversed(self._columns)
            if len(self._units[column].clock_weights) < 3
            for record in records
            if isinstance(value := record.fields.get(column), time | timedelta)
        ]
        exact_times = [seconds for seconds, _, _ in cells if seconds % 60]
        if exact_times and self._verbatim:
            return
        limit = max(_AMBIGUOUS_CLOCK_SECONDS, 2 * max(exact_times)) if exact_times else 0
        for seconds, record, column in cells:
            if seconds > limit:
                raise record.error(
                    column,
                    f"the cell holds {record.fields[column]} (h:mm:ss), but minutes and seconds "
                    "may have been meant; write seconds, or add (h:mm:ss) to the heading",
                )


def _get_total_seconds(value: time | timedelta) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6


def _parse_unit(heading: str) -> _TimeUnit | None:
    """Return None if `heading` states an unknown unit, as "Start (%)" does."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower()
    spaced = re.sub(r"^((?:start|begin|end|stop)(?:time)?)(?=[hms])", r"\1 ", spaced)
    for layout in _CLOCK_LAYOUT.finditer(spaced):
        if layout["hours"] or layout["seconds"]:
            weights = (3600,) * bool(layout["hours"]) + (60,) + (1,) * bool(layout["seconds"])
            separator = layout["first"] or layout["second"] or ""
            return _TimeUnit(clock_weights=weights, separator=separator)
    annotation = re.search(r"[(\[](.*)[)\]]", spaced)
    words = normalize_heading(annotation[1] if annotation else spaced)
    if not annotation and not _BOUNDARY_WORDS.search(words):
        words = re.sub(r"\bmin\b", "", words)  # t_min is a minimum
    for pattern, per_second in _UNITS_PER_SECOND.items():
        prefix = "^(?:time )?(?:in )?" if annotation else r"\b"
        if re.search(rf"{prefix}(?:{pattern})\b(?! [0-9])", words):
            return _TimeUnit(per_second)
    is_unknown = annotation and not _UNITLESS_ANNOTATION.fullmatch(annotation[1])
    if is_unknown or re.search(r"%|percent|\bpct\b|ticks|samples", spaced):
        return None
    return _TimeUnit(is_stated=False)


def _convert_to_seconds(record: Record, column: str, value: object, unit: _TimeUnit) -> float:
    text = record.to_text(column, value)
    if unit.clock_weights and ":" not in text:
        return _parse_clock_digits(record, column, value, unit)
    number, _, suffix = text.rpartition(" ")
    if number and unit.is_stated and _parse_unit(f"({suffix})") == unit:  # "2 min" under (min)
        value = text = number
    seconds = record.to_seconds(column, value)
    if ":" not in text:
        if unit.is_stated and unit.per_second != 1 and text[-1].isalpha():
            raise record.error(column, f"{text!r} is not in the heading's unit")
        return seconds / unit.per_second
    if unit.per_second not in (1, 1 / 60, 1 / 3600):
        raise record.error(column, "expected frames or milliseconds, and found a clock time")
    starts_with_hours = unit.per_second == 1 / 3600 or unit.clock_weights == (3600, 60)
    return 60 * seconds if starts_with_hours and text.count(":") == 1 else seconds


def _parse_clock_digits(record: Record, column: str, value: object, unit: _TimeUnit) -> float:
    """Read 1.02 under mm.ss, or 000102 under hhmmss."""
    text = record.to_text(column, value)
    later_part_count = len(unit.clock_weights) - 1
    if unit.separator == "." and later_part_count == 1:
        # A cell that is stored as a number has lost its final zeros: 1.5 was typed as 1.50.
        if isinstance(value, float) or text.isdecimal():
            text = f"{float(text):.2f}" if round(float(text), 2) == float(text) else text
        text = text.replace(",", ".")
    elif not unit.separator:
        whole, point, decimals = text.partition(".")
        text = whole.zfill(2 * later_part_count + 1) + point + decimals
    separator = "[._ -]" if unit.separator in ("_", " ", "-") else re.escape(unit.separator)
    pattern = "([0-9]{1,9})" + f"{separator}([0-5][0-9])" * later_part_count + r"(\.[0-9]+)?"
    match = re.fullmatch(pattern, text)
    if not match:
        if text == "0":
            return 0.0
        raise record.error(column, f"expected a time in the heading's layout, found {value!r:.60}")
    *parts, fraction = match.groups("0")
    whole_seconds = sum(map(mul, map(int, parts), unit.clock_weights))
    return whole_seconds + float(fraction) * unit.clock_weights[-1]


def _split_span(record: Record, column: str) -> tuple[object, object]:
    value = parse_cell(record.value(column))
    times = _RANGE_SEPARATOR.split(value) if isinstance(value, str) else value
    if not isinstance(times, list | tuple) or len(times) != 2:
        advice = "if it is not a span, give --columns ignore=COLUMN"
        raise record.error(column, f"expected a span such as 1.5-4, found {value!r:.60}; {advice}")
    return times[0], times[1]
