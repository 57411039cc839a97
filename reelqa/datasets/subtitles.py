"""Each clip's subtitles, from a directory with a file for each clip or from one JSONL file."""

import logging
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from reelqa.datasets.clip_names import remove_extension
from reelqa.datasets.cues import SUBTITLE_SUFFIXES, Cue, read_cues, select_cues_in_span, sort_cues
from reelqa.datasets.file_search import find_file, is_broken_link, list_visible_entries
from reelqa.datasets.records import read_records
from reelqa.datasets.rows import Record
from reelqa.datasets.text_files import get_suffix, require_symlink_target
from reelqa.util.cue_text import normalize_unicode
from reelqa.util.errors import ReelqaError, format_truncated_list
from reelqa.util.process_resources import disable_gc

logger = logging.getLogger(__name__)

__all__ = ["SUBTITLE_SOURCE_NAMES", "Cue", "Subtitles", "read_cues", "select_cues_in_span"]

SUBTITLE_SOURCE_NAMES = (
    "tvqa_preprocessed_subtitles.jsonl",
    "subtitles.jsonl",
    "tvqa_subtitles",
    "subtitles",
    "subtitle",
)
_LANGUAGE = re.compile(
    r"\.((?:[a-z]{2}|eng|spa|fre|fra|ger|deu|ita|por|rus|chi|zho|jpn|kor|ara|hin|dut|nld|english)"
    r"(?:[-_][a-z0-9]+)*)(?:\.(?:sdh|cc|auto|default))?$",
    re.IGNORECASE,
)


class Subtitles:
    """A lazy mapping from clip names to cues."""

    def __init__(
        self, annotations: Path, encoding: str | None = None, language: str | None = None
    ) -> None:
        self.source_path = find_file(annotations, SUBTITLE_SOURCE_NAMES)
        """None if the dataset has no subtitles at all."""
        self.encoding = encoding
        self._language = language
        self._cues: dict[str, list[Cue]] = {}

    def __contains__(self, clip: object) -> bool:
        return clip in self._files or clip in self._jsonl_cues

    def __iter__(self) -> Iterator[str]:
        return iter(self._files or self._jsonl_cues)

    def __getitem__(self, clip: str) -> list[Cue]:
        if clip not in self._cues:
            self._cues[clip] = self.read(clip)
        return self._cues[clip]

    def read(self, clip: str) -> list[Cue]:
        if clip in self._jsonl_cues:
            return self._jsonl_cues[clip]
        first, *others = self._files[clip]
        if others:
            raise ReelqaError(
                f"{first} and {others[0]} are both subtitles of {clip}; keep one, or choose among "
                "languages with --dataset-options subtitle_language=en"
            )
        return self.read_file(Path(first))

    def read_file(self, path: Path) -> list[Cue]:
        return read_cues(path, self.encoding)

    def create_cue(self, start_seconds: float, end_seconds: float, raw_text: str) -> Cue:
        """Build a cue from one item of a JSONL row."""
        return Cue(start_seconds, end_seconds, normalize_unicode(raw_text.strip()))

    @cached_property
    @disable_gc()
    def _jsonl_cues(self) -> dict[str, list[Cue]]:
        cues: dict[str, list[Cue]] = {}
        if self.source_path is None or self.source_path.is_dir():
            return cues
        for record in read_records(self.source_path, (), self.encoding):
            clip = record.text("vid_name")
            if clip in cues:
                raise record.error("vid_name", f"{clip} has subtitles on a previous line")
            cues[clip] = _parse_jsonl_cues(record, self.create_cue)
        return cues

    @cached_property
    def _files(self) -> dict[str, list[str]]:
        """Map each clip to its files: `ID.srt`, or else `ID.en.srt` or `ID.mp4.srt`."""
        if self.source_path is None or self.source_path.is_file():
            return {}
        require_symlink_target(self.source_path)
        exact = defaultdict(list)
        derived = defaultdict(list)
        for file in _list_subtitle_files(self.source_path):
            relative = unicodedata.normalize("NFC", file[len(str(self.source_path)) + 1 :])
            name = re.sub(r"(?i)\.\w+(\.gz)?$", "", relative)
            exact[name].append(file)
            language = _LANGUAGE.search(name)
            if language and not self._accepts_language(language[1]):
                continue
            clip = remove_extension(name[: language.start()] if language else name)
            if clip != name:
                derived[clip].append(file)
        return {**exact, **derived} if self._language else {**derived, **exact}

    def _accepts_language(self, language: str) -> bool:
        return self._language is None or language.lower() == self._language.lower()


def _list_subtitle_files(directory: Path) -> list[str]:
    """List recursively, following links, and log the files that have another type."""
    files = []
    skipped = []
    pending = [directory]
    visited = {directory.resolve()}
    while pending:
        for entry in list_visible_entries(pending.pop()):
            if get_suffix(entry.name) in SUBTITLE_SUFFIXES:
                files.append(entry.path)
            elif is_broken_link(entry):
                require_symlink_target(Path(entry.path))
            elif not entry.is_dir():
                skipped.append(entry.name)
            elif (target := Path(entry.path).resolve()) not in visited:
                visited.add(target)
                pending.append(Path(entry.path))
    if skipped:
        names = format_truncated_list(sorted(skipped))
        logger.warning(f"Not reading {names} in {directory}: use {', '.join(SUBTITLE_SUFFIXES)}")
    return sorted(files)


def _parse_jsonl_cues(record: Record, create_cue: Callable[[float, float, str], Cue]) -> list[Cue]:
    try:
        cues = [
            create_cue(float(cue["start"]), float(cue["end"]), cue["text"])
            for cue in record.value("sub")
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise record.error("sub", "expected a list of objects with text, start and end") from None
    if not all(math.isfinite(cue.start_seconds + cue.end_seconds) for cue in cues):
        raise record.error("sub", "a start or an end is not a finite number")
    return sort_cues(cues)
