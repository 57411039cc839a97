"""Detect evaluation questions and clips that also occur in another split."""

import struct
from collections.abc import Iterable, Sequence

from reelqa.datasets.clip_names import find_shortest_names, list_path_suffixes, normalize_clip_name
from reelqa.datasets.question import Question
from reelqa.util.errors import ReelqaError
from reelqa.util.files import hash_bytes


def compute_question_key(question: Question) -> str:
    """Return the key by which a run recognizes a training question in any other file.

    The key ignores the id, the answer, the order of the choices, and the text's case, spacing and
    end punctuation. It is a hash followed by the clip's directory, so compare keys with
    `find_repeated_questions`.
    """
    parent, _, name = normalize_clip_name(question.clip).rpartition("/")
    choices = sorted(map(_normalize_text, question.choices))
    content = "\0".join([name, _normalize_text(question.text), *choices]).encode(
        errors="surrogatepass"
    )
    span = struct.pack("<2d", *question.span) if question.span else b""
    digest = hash_bytes(content + span)
    return f"{digest}/{parent}" if parent else digest


def _normalize_text(text: str) -> str:
    words = text.casefold().rstrip("?!.: ")
    has_single_spaces = words.isprintable() and "  " not in words  # much faster than splitting
    return words.strip() if has_single_spaces else " ".join(words.split())


def find_repeated_questions(questions: Iterable[Question], keys: Iterable[str]) -> list[Question]:
    """Return the `questions` that match one of `keys`, however their clip paths are spelled."""
    known_keys = set(keys)
    shortened_keys = {
        short for key in known_keys if "/" in key for short in _list_key_suffixes(key)
    }
    repeated = []
    for question in questions:
        key = compute_question_key(question)
        if key in shortened_keys or not known_keys.isdisjoint(_list_key_suffixes(key)):
            repeated.append(question)
    return repeated


def _list_key_suffixes(key: str) -> list[str]:
    """Return the keys of the same question for each suffix of its clip's path."""
    digest, _, parent = key.partition("/")
    if not parent:
        return [key]
    return [digest, *(f"{digest}/{suffix}" for suffix in list_path_suffixes(parent))]


def find_shared_clips(
    questions: Sequence[Question], others: Sequence[Question]
) -> tuple[int, list[Question]]:
    """Return the number of clips that both lists use, and the `others` about those clips."""
    clips = {question.clip for question in questions}
    other_clips = {question.clip for question in others}
    names = find_shortest_names(clips | other_clips)
    shared = {names[clip] for clip in clips} & {names[clip] for clip in other_clips}
    return len(shared), [question for question in others if names[question.clip] in shared]


def check_split_overlap(
    questions: Sequence[Question],
    keys: Iterable[str],
    description: str,
    other_description: str,
    remedy: str,
) -> int:
    """Count the repeated questions. Published splits share a few; a majority is an error."""
    count = len(find_repeated_questions(questions, keys))
    if 2 * count > len(questions):
        raise ReelqaError(
            f"{count:,} of the {len(questions):,} questions in {description} are also in "
            f"{other_description}; {remedy}"
        )
    return count
