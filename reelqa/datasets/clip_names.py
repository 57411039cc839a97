"""Resolve a question's clip to its name in a store or among subtitle files.

A table may give a clip's name, its file name or a path. All are accepted unless two different
clips would resolve to the same stored name.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import combinations
from typing import Protocol

from reelqa.datasets.question import Question
from reelqa.util.errors import ReelqaError, format_truncated_list
from reelqa.util.file_names import CLIP_EXTENSION, COMMON_EXTENSIONS

# Label Studio stores an uploaded file under eight random hexadecimal digits and a hyphen.
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-(?=.)")
_DATE_PREFIX = re.compile(r"(?:19|20)[0-9]{2}[01][0-9][0-3][0-9]-")
_NUMBER_AS_FLOAT = re.compile(r"([0-9]+)\.0")


class KnownClips(Protocol):
    """A container of clip names, such as a feature, a dataset's subtitles or a set."""

    def __contains__(self, clip: str, /) -> bool: ...


def remove_extension(clip: str) -> str:
    return CLIP_EXTENSION.sub("", clip)


@lru_cache(2**16)
def normalize_clip_name(clip: str) -> str:
    """Return the canonical name: `.\\day1\\cam.mp4` becomes `day1/cam`."""
    path = unicodedata.normalize("NFC", clip).replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".", "..")]
    return remove_extension("/".join(parts))


def list_path_suffixes(name: str) -> list[str]:
    """For a/b/cam, return a/b/cam, b/cam and cam."""
    parts = name.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]


def find_shortest_names(clips: Iterable[str]) -> dict[str, str]:
    """Map each clip to the shortest canonical name in `clips` that is a suffix of its path."""
    names = {clip: normalize_clip_name(clip) for clip in clips}
    known_names = set(names.values())
    return {
        clip: min(known_names.intersection(list_path_suffixes(name)), key=len)
        for clip, name in names.items()
    }


def is_path_suffix_match(first: str, second: str) -> bool:
    """Whether one canonical name is a path suffix of the other."""
    return f"/{first}".endswith(f"/{second}") or f"/{second}".endswith(f"/{first}")


def find_stored_name(question: Question, known: KnownClips) -> str | None:
    """Return the name of the question's clip in `known`. `resolve_clips` also finds conflicts."""
    if question.clip in known:
        return question.clip
    return next((name for name in _iter_candidate_names(question) if name in known), None)


def _iter_candidate_names(question: Question) -> Iterator[str]:
    """Yield other spellings of the question's clip, the most specific first."""
    names = list_path_suffixes(normalize_clip_name(question.clip))
    extension = _get_extension(question.clip)
    for name in names:
        yield name + extension
        yield name
    yield from question.aliases
    yield from _add_extensions([*names, *question.aliases], extension)
    if number := _NUMBER_AS_FLOAT.fullmatch(question.clip):
        yield number[1]
    prefix = _UPLOAD_PREFIX.match(names[-1])
    if prefix and not _DATE_PREFIX.match(names[-1]):
        original_name = names[-1][prefix.end() :]
        yield original_name + extension
        yield original_name
        yield from _add_extensions([original_name], extension)


def _add_extensions(names: Iterable[str], clip_extension: str) -> Iterator[str]:
    """Features that were imported from files such as clip.avi.npy have these names."""
    extensions = [clip_extension] if clip_extension else [f".{name}" for name in COMMON_EXTENSIONS]
    for name in names:
        for extension in extensions:
            yield name + extension.lower()
            yield name + extension.upper()


def _get_extension(clip: str) -> str:
    match = CLIP_EXTENSION.search(clip)
    return match[0] if match else ""


def resolve_clips(questions: Iterable[Question], known: KnownClips, source: str) -> dict[str, str]:
    """Map each `Question.clip` to its name in `known`, omitting the clips that it lacks.

    `source` describes `known` in the error for different clips that resolve to one name.
    """
    clip_questions = {question.clip: question for question in questions}
    names = {}
    clips_by_name = defaultdict(list)
    for clip, question in clip_questions.items():
        name = find_stored_name(question, known)
        if name is not None:
            names[clip] = name
            clips_by_name[name].append(clip)
    for name, clips in clips_by_name.items():
        if not all(_is_same_file(first, second) for first, second in combinations(clips, 2)):
            raise ReelqaError(
                f"the questions about {format_truncated_list(sorted(clips))} would all read "
                f"{name!r} in {source}. If they are different clips, store each under its own "
                "name with extract --relative-names; otherwise use one spelling"
            )
    return names


def _is_same_file(first: str, second: str) -> bool:
    extensions = {_get_extension(first).lower(), _get_extension(second).lower()} - {""}
    return len(extensions) < 2 and is_path_suffix_match(
        normalize_clip_name(first), normalize_clip_name(second)
    )
