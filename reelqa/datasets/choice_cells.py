"""Parse a row's choices from a list, from objects, from labelled texts or from the question."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from reelqa.datasets.rows import Record, normalize_field_name, parse_cell

_LABELLED_CHOICE = re.compile(
    r"(?:[-*] )?(?:(?:option|choice) )?[(\[]?(?P<label>[a-z]|[0-9]{1,2}(?=[)\]]|[.:]\s))"
    r"(?:[)\]][.:]?|[.:\uff1a\uff0e\u3001]| -(?= ))\s*(?P<text>\S.*)",
    re.IGNORECASE | re.DOTALL,
)
_INLINE_LABEL = re.compile(r"[,;]?[ \t]+(?=(?:\([A-Za-z]\)|[A-Z][.):])\s)")
_CHOICES_HEADING = re.compile(
    r"\s*\b(?:(?:possible|candidate|answer) )?(?:options|choices|candidates|answers) ?:\s*\Z",
    re.IGNORECASE,
)
_REPLY_INSTRUCTION = re.compile(
    r"(?:please |only )*(?:answer|respond|reply|select|choose|give|provide|output)\b"
    r".*\b(?:letter|option|choice)s?\b.*"
    r"|(?:the )?(?:best |correct )?(?:answer|option)(?: is)?:? ?\(?",
    re.IGNORECASE,
)
_TEXT_KEYS = ("text", "choice", "option", "choice_text", "option_text", "content", "answer")
_AMBIGUOUS_KEYS = ("label", "value")
_LABEL_KEYS = ("choice_id", "option_id", "id", "index", "idx", "letter", "key", "number")
_CORRECT_KEYS = ("correct", "is_correct", "iscorrect", "answer")


@dataclass(frozen=True)
class ChoiceList:
    texts: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    """The letter or id of each choice in lower case, if the file gives them."""
    correct_index: int | None = None
    """The index of the choice that the file flags as correct."""

    def strip_answer_text(self, answer: str) -> str:
        """Reduce an answer that repeats a label and its text, such as "B.blue", to a letter."""
        match = _LABELLED_CHOICE.fullmatch(answer)
        labelled_texts = list(zip(self.labels, self.texts, strict=False))
        if not match or (pair := (match["label"].lower(), match["text"])) not in labelled_texts:
            return answer
        # A number could also be a choice's text.
        return pair[0] if pair[0].isalpha() else chr(ord("a") + labelled_texts.index(pair))


def read_choice_cell(record: Record, field: str) -> ChoiceList:
    """Parse a cell that contains all the choices."""
    if not record.has(field):
        return ChoiceList()
    value = parse_cell(record.fields[field])
    if isinstance(value, dict):
        value = _convert_to_list(record, field, value)
    if not isinstance(value, list | tuple):
        return ChoiceList(tuple(choice.strip() for choice in record.text(field).split("|")))
    if value and all(isinstance(item, dict) for item in value):
        return _read_choice_objects(record, field, value)
    return ChoiceList(tuple("" if item is None else record.to_text(field, item) for item in value))


def _convert_to_list(record: Record, field: str, value: dict[Any, Any]) -> list[Any]:
    """Convert {"A": ..., "B": ...} or {"label": [...], "text": [...]} to a list."""
    if value and all(isinstance(column, list) for column in value.values()):
        if len({len(column) for column in value.values()}) > 1:
            raise record.error(field, f"expected lists of one length, found {value!r:.60}")
        return [dict(zip(value, item, strict=True)) for item in zip(*value.values(), strict=True)]
    labels = sorted(value, key=lambda label: str(label).lower())
    if "".join(map(str, labels)).lower() != ascii_lowercase[: len(labels)]:
        raise record.error(field, "expected a list, or an object with the keys A, B and so on")
    return [value[label] for label in labels]


def _read_choice_objects(record: Record, field: str, items: Sequence[dict[Any, Any]]) -> ChoiceList:
    objects = [
        {normalize_field_name(str(key)): value for key, value in item.items()} for item in items
    ]
    shared_keys = set(objects[0]).intersection(*objects)
    text_keys = [key for key in _TEXT_KEYS if key in shared_keys][:1]
    text_keys = text_keys or [key for key in _AMBIGUOUS_KEYS if key in shared_keys]
    if len(text_keys) != 1:
        cause = f"cannot tell which key of {items[0]!r:.60} is the choice's text"
        raise record.error(field, f"{cause}; name it with --columns choices={field}.KEY")
    [text_key] = text_keys
    texts = tuple(record.to_text(field, item[text_key]) for item in objects)
    shared_keys.remove(text_key)

    label_key = next((key for key in (*_LABEL_KEYS, *_AMBIGUOUS_KEYS) if key in shared_keys), None)
    labels = tuple(str(item[label_key]).lower() for item in objects) if label_key else ()
    correct_indices = [
        index
        for index, item in enumerate(objects)
        for key in _CORRECT_KEYS
        if key != text_key and str(item.get(key)).lower() in ("true", "1", "correct")
    ]
    if len(set(correct_indices)) > 1:
        raise record.error(field, f"expected one correct choice, found {len(correct_indices)}")
    return ChoiceList(texts, labels, correct_indices[0] if correct_indices else None)


def split_labels(texts: Sequence[str]) -> ChoiceList | None:
    """Split "A. red" and "B. blue" into labels and texts, or return None if not labelled."""
    labels = []
    unlabelled_texts = []
    for text in texts:
        match = _LABELLED_CHOICE.fullmatch(text)
        if not match:
            return None
        labels.append(match["label"].lower())
        unlabelled_texts.append(match["text"])
    count = len(labels)
    series = (ascii_lowercase[:count], map(str, range(count)), map(str, range(1, count + 1)))
    if count < 2 or all(set(labels) != set(expected) for expected in series):
        return None
    return ChoiceList(tuple(unlabelled_texts), tuple(labels))


def split_question(text: str) -> tuple[str, ChoiceList] | None:
    """Split `text` into a question and its labelled choices, or return None if it has none."""
    for candidate in dict.fromkeys((text, _INLINE_LABEL.sub("\n", text))):
        if "\n" not in candidate:
            continue
        lines = [line.strip() for line in candidate.split("\n") if line.strip()]
        stop = len(lines)
        while stop > 1 and not _LABELLED_CHOICE.fullmatch(lines[stop - 1]):
            stop -= 1
        for start in range(1, stop - 1):
            if choices := split_labels(lines[start:stop]):
                stem = _CHOICES_HEADING.sub("", "\n".join(lines[:start]))
                trailing_lines = [
                    line for line in lines[stop:] if not _REPLY_INSTRUCTION.fullmatch(line)
                ]
                return "\n".join([stem, *trailing_lines]).strip(), choices
    return None
