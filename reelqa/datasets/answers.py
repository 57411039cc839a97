"""Normalize answers for comparison, and resolve an answer to the index of a choice."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

_ARTICLES = ("a", "an", "the")
_END_PUNCTUATION = ".,;:!?\N{HORIZONTAL ELLIPSIS}\N{IDEOGRAPHIC FULL STOP} "
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_ZERO_DECIMALS = re.compile(r"([+-]?[0-9]+)(?:\.0+|,00?)")
_LETTER = re.compile(r"(?:(?:option|choice)[ _]?)?[(\[]?([a-z])[)\].:]{0,2}", re.I | re.ASCII)
_LABELLED_TEXT = re.compile(r"[(\[]?([A-Za-z])[)\].:]\s+(.+)", re.DOTALL)
_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_VALUES = {
    **{word: value for value, word in enumerate(_BELOW_TWENTY.split())},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), 2)},
}
_BELOW_HUNDRED = (
    rf"(?:(?:{'|'.join(_TENS.split())})(?:[ -](?:{'|'.join(_BELOW_TWENTY.split()[1:10])}))?"
    rf"|{'|'.join(_BELOW_TWENTY.split())})\b"
)
_BELOW_THOUSAND = (
    rf"(?:(?:{_BELOW_HUNDRED} )?hundred\b(?: (?:and )?{_BELOW_HUNDRED})?|{_BELOW_HUNDRED})"
)
_NUMBER_IN_WORDS = re.compile(
    rf"\b{_BELOW_THOUSAND}(?: thousand\b(?:,? (?:and )?{_BELOW_THOUSAND})?)?"
)


@lru_cache(2**16)
def normalize_spelling(text: str) -> str:
    """Remove case, articles and end punctuation: "The Dog." is "dog", and "2.0" is "2"."""
    folded = unicodedata.normalize("NFC", text).casefold()
    folded = folded.replace("_", " ").strip().translate(_STRAIGHT_QUOTES)
    words = (folded.rstrip(_END_PUNCTUATION) or folded).split()
    # The last word is never an article: in "vitamin A" and in "A", the letter is the answer.
    content_words = [word for word in words[:-1] if word not in _ARTICLES]
    normalized = " ".join(content_words + words[-1:])
    number = _ZERO_DECIMALS.fullmatch(normalized)
    return number[1] if number else normalized


@lru_cache(2**16)
def normalize_answer(text: str) -> str:
    """`normalize_spelling` with numbers in digits: "Two dogs." is "2 dogs"."""
    return replace_number_words(normalize_spelling(text))


def replace_number_words(text: str) -> str:
    """Write the numbers below a million in lower-case `text` as digits."""
    return _NUMBER_IN_WORDS.sub(_convert_to_digits, text)


def _convert_to_digits(match: re.Match[str]) -> str:
    value = 0
    for word in re.findall("[a-z]+", match[0]):
        if word == "thousand":
            value *= 1000
        elif word == "hundred":
            thousands, remainder = divmod(value, 1000)
            value = 1000 * thousands + 100 * (remainder or 1)
        else:
            value += _NUMBER_VALUES.get(word, 0)
    return str(value)


def remove_choice_labels(choices: Sequence[str]) -> tuple[str, ...]:
    """Convert ("A. Red", "B. Blue") to ("Red", "Blue"), if every choice has its letter."""
    texts = []
    for index, choice in enumerate(choices):
        match = _LABELLED_TEXT.fullmatch(choice)
        if not match or _get_letter_index(match[1]) != index:
            return tuple(choices)
        texts.append(match[2])
    return tuple(texts)


def _find_choice_by_text(answer: str, choices: Sequence[str]) -> int | None:
    """Match exactly, then ignoring case, and then under `normalize_spelling`."""
    if answer in choices:
        return choices.index(answer)
    folded = [choice.casefold() for choice in choices]
    if answer.casefold() in folded:
        return folded.index(answer.casefold())
    normalized = [normalize_spelling(choice) for choice in remove_choice_labels(choices)]
    if normalized.count(normalize_spelling(answer)) == 1:
        return normalized.index(normalize_spelling(answer))
    return None


def find_choice_by_letter(answer: str, choices: Sequence[str]) -> int | None:
    """Return the index that "B", "(b)" or "B. its text" refers to."""
    match = _LETTER.fullmatch(answer) or _LABELLED_TEXT.fullmatch(answer)
    if not match or _get_letter_index(match[1]) >= len(choices):
        return None
    index = _get_letter_index(match[1])
    if match.re is _LABELLED_TEXT:
        choice = remove_choice_labels(choices)[index]
        return index if normalize_spelling(match[2]) == normalize_spelling(choice) else None
    return index


def _get_letter_index(letter: str) -> int:
    return ord(letter.lower()) - ord("a")


def has_mostly_text_answers(answers: Sequence[tuple[str, Sequence[str]]]) -> bool:
    """Whether at least half of a file's (answer, choices) pairs give a choice's text.

    One row is ambiguous: "A" may be a letter or a vitamin, and "2" an index or a count.
    """
    threshold = len(answers) / 2
    text_count = 0
    for row_count, (answer, choices) in enumerate(answers, 1):
        text_count += _find_choice_by_text(answer, choices) is not None
        if text_count >= threshold or row_count - text_count > threshold:
            break
    return text_count >= threshold


def find_choice_index(answer: str, choices: Sequence[str], *, text_first: bool) -> int | None:
    """Return the index of the choice that `answer` gives by its text or by its letter."""
    matchers = (_find_choice_by_text, find_choice_by_letter)
    for matcher in matchers if text_first else reversed(matchers):
        if (index := matcher(answer, choices)) is not None:
            return index
    return None


def has_duplicates(choices: Sequence[str]) -> bool:
    return len({*map(str.casefold, choices)}) < len(choices)
