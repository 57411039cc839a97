"""Parse SRT, WebVTT and ASS files into cues, and select the cues for a span."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from pathlib import Path

from reelqa.datasets.text_files import get_suffix, read_text
from reelqa.util.cue_text import (
    Cue,
    contains_word_times,
    merge_rolling_cues,
    normalize_unicode,
    normalize_whitespace,
    to_plain_texts,
)
from reelqa.util.errors import ReelqaError

SUBTITLE_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")

# SRT and WebVTT are split here, because pysubs2 loses words such as "a < b and c > d" and a last
# line that is a number, and takes six times as long.
_TIMESTAMP = r"(-?\d{1,9}:-?\d\d?(?::-?\d\d?(?:[.,:]-?\d{1,9})?|[.,]\d{1,9}))"
_TIMES = (
    rf"[ \t]*{_TIMESTAMP}[ \t]*(?:[-\u2013\u2014]+ ?>|\u2192)[ \t]*{_TIMESTAMP}(?![\d:.,])[^\n]*"
)
_BLANK = r"[ \t]*\n"
_NUMBER = rf"[ \t]*\d+{_BLANK}"
_SRT_HEADING = re.compile(rf"\n(?:{_NUMBER}|{_BLANK}{_NUMBER}(?:{_BLANK}){{0,3}})?{_TIMES}")
_VTT_HEADING = re.compile(rf"\n(?:{_BLANK}[^\n]+\n|{_NUMBER})?{_TIMES}")
_VTT_NOTE = re.compile(rf"\n{_BLANK}(?:NOTE|STYLE|REGION)\b[^\n]*(?:\n[ \t]*\S[^\n]*)*")
_TIMESTAMP_FRAGMENT = re.compile(r"[0-9][:.;]\w")  # a fast filter for the next pattern
_MALFORMED_TIMES = re.compile(
    r"^[^\w\n]*\w{0,8}\d[:.;]\w\S{0,20}(?:\s?-->| \S{0,4} ?\d+:\d+:\d+[.,]).*", re.M
)

# TVQA's code decodes UTF-8 as ISO-8859-1, and then drops the characters that this garbles.
_UPPER_LATIN_1 = re.compile(r"[\x80-\xff]+")


class TVQACue(Cue):
    """A cue that trained models read as TVQA's preprocessing leaves it."""

    __slots__ = ()


class UnknownSpeakerCue(TVQACue):
    """A cue that TVQA's preprocessing attributes to the speaker UNKNAME."""

    __slots__ = ()


def format_cue(cue: Cue, *, tag_all: bool = False) -> str:
    """Format a cue as one line of a model's context. See `DatasetOptions.tag_all_cues`."""
    line = cue.text.replace("\n", " ")
    if isinstance(cue, TVQACue) and not tag_all and not line.isascii():
        line = _UPPER_LATIN_1.sub(" ", line).strip()
    may_need_tag = tag_all or isinstance(cue, UnknownSpeakerCue)
    has_speaker = line.startswith(("(", "UNKNAME"))
    return f"UNKNAME : {line}" if may_need_tag and not has_speaker else line


_get_start = attrgetter("start_seconds")


def sort_cues(cues: Iterable[Cue]) -> list[Cue]:
    """Sort the cues by start time, and drop those without text."""
    return sorted([cue for cue in cues if cue.text], key=_get_start)


def read_cues(path: Path, encoding: str | None = None) -> list[Cue]:
    """Read the cues of one file, sorted by start time and without styling."""
    suffix = get_suffix(path.name)
    if suffix not in SUBTITLE_SUFFIXES:
        raise ReelqaError(f"{path} is not a subtitle file; use {', '.join(SUBTITLE_SUFFIXES)}")
    text = normalize_unicode(read_text(path, encoding)).replace("\N{BYTE ORDER MARK}", "")
    is_vtt = text.lstrip().startswith("WEBVTT")
    if suffix in (".ass", ".ssa") and not is_vtt:
        return sort_cues(_parse_substation(text, suffix[1:], path))
    cues = sort_cues(_parse_timed_blocks(text, is_vtt or suffix == ".vtt", path))
    has_word_times = is_vtt and contains_word_times(text)
    return merge_rolling_cues(cues, has_word_times=has_word_times)


def _parse_timed_blocks(text: str, is_vtt: bool, path: Path) -> Iterable[Cue]:
    heading = _VTT_HEADING if is_vtt else _SRT_HEADING
    preamble, *parts = heading.split("\n" + (_VTT_NOTE.sub("", text) if is_vtt else text))
    bodies = parts[2::3]
    untimed = "\n".join([preamble, *bodies])
    unreadable = _TIMESTAMP_FRAGMENT.search(untimed) and _MALFORMED_TIMES.search(untimed)
    if unreadable:
        line = text.count("\n", 0, f"{text}\n".find(f"{unreadable[0]}\n")) + 1
        raise ReelqaError(
            f"{path}, line {line}: cannot read the times in {unreadable[0].strip()!r}"
        )
    if not bodies and text.strip() and not text.lstrip().startswith("WEBVTT"):
        raise ReelqaError(f"{path} contains no {'WebVTT' if is_vtt else 'SRT'} cues")
    if bodies:  # some writers end the file with the number of a cue that is absent
        bodies[-1] = bodies[-1].rstrip().removesuffix(f"\n\n{len(bodies) + 1}")
    starts = map(_parse_timestamp, parts[0::3])
    ends = map(_parse_timestamp, parts[1::3])
    return map(Cue, starts, ends, to_plain_texts(bodies, is_vtt=is_vtt))


def _parse_timestamp(timestamp: str) -> float:
    if "-" in timestamp:  # a negative time, which writers format in many ways
        return 0.0
    clock, _, fraction = timestamp.partition(",")
    if len(fraction) != 3:  # not the standard 01:02:03,456
        clock, _, fraction = timestamp.replace(",", ".").partition(".")
        if clock.count(":") == 3:
            clock, _, fraction = clock.rpartition(":")
        fraction = fraction.ljust(3, "0")[:3]
    return (_parse_clock_milliseconds(clock) + int(fraction)) / 1000


@lru_cache(2**14)
def _parse_clock_milliseconds(clock: str) -> int:
    parts = reversed(clock.split(":"))
    return 1000 * sum(int(part) * 60**power for power, part in enumerate(parts))


def _parse_substation(text: str, format_name: str, path: Path) -> Iterable[Cue]:
    import pysubs2

    try:
        events = pysubs2.SSAFile.from_string(text, format_name).events
    except (ValueError, LookupError, pysubs2.Pysubs2Error) as error:
        raise ReelqaError(f"{path} is not valid {format_name.upper()}: {error}") from None
    if len(events) != len(re.findall(r"(?im)^[ \t]*(dialogue|comment)\s*:", text)):
        raise ReelqaError(f"{path} has Dialogue lines that cannot be read")
    if not events and text.strip() and "[events]" not in text.lower():
        raise ReelqaError(f"{path} contains no {format_name.upper()} cues")
    for event in events:
        is_drawing = "\\p" in event.text and event.is_drawing
        if not event.is_comment and not is_drawing:
            start = max(event.start, 0) / 1000
            yield Cue(start, max(event.end, 0) / 1000, normalize_whitespace(event.plaintext))


def select_cues_in_span(cues: Sequence[Cue], span: tuple[float, float] | None) -> Sequence[Cue]:
    """Apply TVQA's rule: the cues that start in `span`, or else the nearest, and the previous."""
    if span is None or not cues:
        return cues
    start, end = span
    low = bisect_right(cues, start, key=_get_start)
    high = bisect_left(cues, end, key=_get_start)
    if low >= high:
        neighbours = map(_get_start, cues[max(0, low - 1) : low + 1])
        nearest_start = min(neighbours, key=lambda seconds: abs(seconds - start))
        nearest = bisect_left(cues, nearest_start, key=_get_start)
        low = max(0, nearest - 1)
        high = nearest + 2
    return cues[max(0, low - 1) : high]
