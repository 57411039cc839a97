"""Subtitle markup and rolling captions, handled alike for sidecar files and embedded tracks."""

import html
import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_MARKUP_CHARACTERS = re.compile(r"[<{\\]")
_VOICE = re.compile(r"<v(?:\.[\w.-]+)?[ \t]+([^<>\n]+)>")
_LINE_BREAK = re.compile(r"<(?:br|BR) ?/?>|\\N")
_WORD_TIME = r"<[0-9:.]{9,12}>"
_STYLING = re.compile(
    rf"{_WORD_TIME}|</?[A-Za-z][\w.-]*(?:\s+[\w-]+\s?=[^<>\n]*)?\s?/?>|<lang [\w-]+>|< ?/? ?i ?>"
    r"|\{\\[^{}]*\}|\{[A-Za-z]:[^{}]*\}"
)
_MAX_ROLLING_GAP_SECONDS = 0.1


class Cue(NamedTuple):
    start_seconds: float
    end_seconds: float
    text: str


def to_plain_texts(bodies: Sequence[str], *, is_vtt: bool) -> list[str]:
    """Remove the markup, entities and redundant whitespace from SRT or WebVTT cue bodies."""
    joined = "\n".join(bodies)  # one search is far faster than one for each cue
    if _MARKUP_CHARACTERS.search(joined):
        bodies = list(map(_remove_markup, bodies))
    if is_vtt and "&" in joined:
        bodies = [normalize_unicode(html.unescape(body)) for body in bodies]
    return list(map(normalize_whitespace, bodies))


def contains_word_times(webvtt: str) -> bool:
    return bool(re.search(_WORD_TIME, webvtt))


def merge_rolling_cues(cues: list[Cue], *, has_word_times: bool) -> list[Cue]:
    """Keep each line of rolling captions once. Other cues, sorted by start, are unchanged."""
    return _remove_repeats(cues) if _is_rolling(cues, has_word_times) else cues


def normalize_unicode(text: str) -> str:
    """Compose accents, which macOS decomposes, and replace no-break spaces."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def _remove_markup(text: str) -> str:
    """A WebVTT voice becomes "(Name:)", which is how TVQA names a speaker."""
    text = _VOICE.sub(lambda voice: f"({voice[1].strip()}:) ", text)
    return _STYLING.sub("", _LINE_BREAK.sub("\n", text)).replace("\\h", " ")


def normalize_whitespace(text: str) -> str:
    """Remove empty lines and repeated spaces."""
    text = text.strip()
    if text.isprintable() and "  " not in text:
        return text
    return "\n".join([" ".join(line) for line in map(str.split, text.splitlines()) if line])


def _count_repeated_characters(previous: Cue, cue: Cue) -> int:
    """The length of the prefix of `cue` that repeats the last lines of `previous`."""
    if cue.start_seconds - previous.end_seconds > _MAX_ROLLING_GAP_SECONDS:
        return 0
    lines = previous.text
    while lines:
        if cue.text.startswith(lines) and cue.text[len(lines) : len(lines) + 1] in ("", " ", "\n"):
            return len(lines)
        lines = lines.partition("\n")[2]
    return 0


def _is_rolling(cues: Sequence[Cue], has_word_times: bool) -> bool:
    """Whether the repeats are those of automatic captions, and not a speaker's repetition."""
    repeating_count = 0
    growing_count = 0
    for previous, cue in pairwise(cues):
        if repeated_length := _count_repeated_characters(previous, cue):
            repeating_count += 1
            growing_count += repeated_length < len(cue.text)
    return repeating_count > 0 and (
        has_word_times or (growing_count > 1 and 3 * repeating_count > len(cues))
    )


def _remove_repeats(cues: Sequence[Cue]) -> list[Cue]:
    merged = [cues[0]]
    for previous, cue in pairwise(cues):
        new_text = cue.text[_count_repeated_characters(previous, cue) :]
        if new_text[:1] in ("", " "):  # the same line, perhaps with more words
            merged[-1] = Cue(merged[-1].start_seconds, cue.end_seconds, merged[-1].text + new_text)
        else:
            merged.append(cue._replace(text=new_text.lstrip()))
    return merged
