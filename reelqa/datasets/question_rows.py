"""Parse the rows of a custom table into questions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reelqa.datasets.answers import find_choice_index, has_mostly_text_answers, normalize_spelling
from reelqa.datasets.choice_cells import ChoiceList, read_choice_cell, split_labels, split_question
from reelqa.datasets.clip_names import is_path_suffix_match, normalize_clip_name
from reelqa.datasets.columns import ColumnMapping
from reelqa.datasets.question import Question
from reelqa.datasets.rows import (
    Record,
    RowErrorCollector,
    UnreadableCell,
    parse_cell,
    parse_integer,
)
from reelqa.datasets.span_cells import SpanReader
from reelqa.datasets.text_files import get_stem
from reelqa.datasets.workbooks import UnformattedNumber
from reelqa.util.errors import ReelqaError

_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NAME\?|(?:REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!)")


@dataclass(frozen=True)
class _Row:
    record: Record
    text: str
    choices: ChoiceList
    answer: str


@dataclass(frozen=True)
class _AnswerFormat:
    """How a file's answer column identifies the correct choice."""

    is_text: bool
    first_number: int | None = None
    """The number of the first choice, if answers are indices."""
    by_label: bool = False
    """Whether answers are the letters or ids that the file gives its choices."""


class QuestionRowParser:
    """Parses one file, whose rows must share a format for choices, answers and times."""

    def __init__(
        self, columns: ColumnMapping, first_index: int | None, fps: float | None, verbatim: bool
    ) -> None:
        self._columns = columns
        self._fields = columns.fields
        self._first_index = first_index
        self._fps = fps
        self._verbatim = verbatim

    def parse(
        self, records: Sequence[Record], errors: RowErrorCollector
    ) -> list[tuple[Record, Question]]:
        rows = list(errors.map(self._parse_cells, records))
        if not rows:
            return []
        if not self._verbatim:
            rows = _extract_question_choices(list(map(_remove_labels, rows)))
        _require_one_task(rows)
        spans = SpanReader(self._fields, records, self._fps, self._verbatim)
        answer_format = self._infer_answer_format(rows)
        has_nested_questions = len({record.index for record in records}) < len(records)
        id_field = self._select_id_field(records, has_nested_questions)
        has_row_ids = id_field != "id" and not has_nested_questions
        row_prefix = get_stem(records[0].path)

        def create_question(row: _Row) -> tuple[Record, Question]:
            record = row.record
            question_type = self._get_text(record, "type")
            return record, Question(
                id=record.text(id_field) if id_field else "",
                clip=self._parse_clip(record),
                text=row.text,
                choices=row.choices.texts,
                answer=self._parse_answer(row, answer_format),
                span=spans.read(record),
                groups=(question_type,) if question_type else (),
                row_id=f"{row_prefix}-{record.index}" if has_row_ids else "",
                split_group=self._get_text(record, "group").casefold(),
                frame_times=self._parse_frame_times(record),
            )

        return list(errors.map(create_question, rows))

    def _parse_cells(self, record: Record) -> _Row:
        text = record.text(self._fields["question"])  # rejects a row of totals or units
        if not self._verbatim:
            self._reject_unreadable_cells(record)
        return _Row(record, text, self._parse_choices(record), self._get_text(record, "answer"))

    def _reject_unreadable_cells(self, record: Record) -> None:
        """Reject a spreadsheet error that was saved as text, and a number of unknown format."""
        for column in (*self._fields.values(), *self._columns.choices):
            value = record.fields.get(column)
            if type(value) is str and _SPREADSHEET_ERROR.fullmatch(value):
                raise record.error(column, UnreadableCell.from_error(value).cause)
            if isinstance(value, UnformattedNumber) and (
                column in self._columns.choices or column == self._fields.get("answer")
            ):
                cause = (
                    f"{value} may be displayed as a percentage, a fraction or an amount of money"
                )
                raise record.error(column, f"{cause}; save the workbook as .xlsx or .ods")

    def _get_text(self, record: Record, field: str) -> str:
        return record.optional_text(self._fields[field]) if field in self._fields else ""

    def _select_id_field(self, records: Sequence[Record], has_nested_questions: bool) -> str | None:
        """A column such as qid may restart for each clip. It is the id only if it is unique."""
        field = self._fields.get("id")
        if field is None or (field == "id" and not has_nested_questions):
            return field
        ids = {str(record.fields[field]).strip() for record in records if record.has(field)}
        return field if len(ids) == len(records) else None

    def _parse_clip(self, record: Record) -> str:
        clip = record.text(self._fields["clip"])
        for field in self._columns.other_clip_columns:
            other = record.optional_text(field)
            if other and not is_path_suffix_match(*map(normalize_clip_name, (clip, other))):
                advice = "choose the clip's column with --columns clip=COLUMN"
                raise record.error(field, f"the row names both {clip!r} and {other!r}; {advice}")
        return clip

    def _parse_frame_times(self, record: Record) -> tuple[float, ...]:
        field = self._fields.get("frame_times")
        if field is None or not record.has(field):
            return ()
        cell = parse_cell(record.value(field))
        if not isinstance(cell, list | tuple):
            cell = re.findall(r"[^\s,;]+", record.text(field))
        return tuple(record.to_seconds(field, value) for value in cell)

    def _parse_choices(self, record: Record) -> ChoiceList:
        columns = self._columns.choices
        if "choices" in self._fields:
            cell = read_choice_cell(record, self._fields["choices"])
            columns = [self._fields["choices"]] * len(cell.texts)
        else:
            cell = ChoiceList(tuple(map(record.optional_text, columns)))
        choices = list(cell.texts)
        while choices and not choices[-1]:  # a row may have fewer choices than the others
            choices.pop()
        if "" in choices:
            raise record.error(columns[choices.index("")], "it is empty, but a later choice is not")
        if len(choices) == 1:
            advice = "; write a JSON list, or split them by |" if "choices" in self._fields else ""
            raise record.error(columns[0], f"expected two or more choices{advice}")
        return ChoiceList(tuple(choices), cell.labels, cell.correct_index)

    def _infer_answer_format(self, rows: Sequence[_Row]) -> _AnswerFormat:
        answered_rows = [row for row in rows if row.choices.texts and row.answer]
        answered = [(row.answer, row.choices.texts) for row in answered_rows]
        is_text = has_mostly_text_answers(answered)
        all_labels = all(row.answer.lower() in row.choices.labels for row in answered_rows)
        # Letters name choices even where the choices' texts are letters too.
        may_be_text = is_text and any(answer.isdecimal() for answer, _ in answered)
        if answered and all_labels and not may_be_text and self._first_index is None:
            return _AnswerFormat(False, by_label=True)
        are_declared_indices = self._first_index is not None and "answer_index" not in self._fields
        if is_text and not are_declared_indices:
            return _AnswerFormat(is_text)
        numbers = [(parse_integer(answer), len(choices)) for answer, choices in answered]
        if 2 * sum(number is not None for number, _ in numbers) <= len(numbers):
            return _AnswerFormat(is_text)
        if self._first_index is not None:
            return _AnswerFormat(False, self._first_index)
        has_zero = any(number == 0 for number, _ in numbers)
        reaches_count = any(number == count for number, count in numbers)
        if has_zero != reaches_count and len(numbers) > 1:
            return _AnswerFormat(False, 0 if has_zero else 1)
        record, answer = answered_rows[0].record, answered_rows[0].answer
        raise record.error(
            self._fields["answer"],
            f"{answer!r} is not among the choices. If the answers are indices, their base is "
            "ambiguous; give --dataset-options first_index=0 or first_index=1",
        )

    def _parse_answer(self, row: _Row, answer_format: _AnswerFormat) -> int | str | None:
        record, answer, choices = row.record, row.answer, row.choices.texts
        index = self._parse_answer_index(record, choices)
        if not choices:
            return answer.lower() or None
        if not answer:
            return row.choices.correct_index if index is None else index
        answer_index = _find_answer_index(answer, row.choices, answer_format)
        if answer_index is None:
            advice = "give the correct choice's text or its letter"
            raise record.error(
                self._fields["answer"], f"{answer!r} is not among the choices; {advice}"
            )
        if index is not None and choices[index] != choices[answer_index]:
            counted = f"counted from {self._first_index or 0}"
            cause = f"{counted}, it gives {choices[index]!r}, but the row's answer is {answer!r}"
            raise record.error(self._fields["answer_index"], cause)
        return answer_index if index is None else index

    def _parse_answer_index(self, record: Record, choices: tuple[str, ...]) -> int | None:
        field = self._fields.get("answer_index")
        if field is None or not record.has(field):
            return None
        if not choices:
            raise record.error(field, "the question has no choices")
        first = self._first_index or 0
        number = record.integer(field)
        if not 0 <= number - first < len(choices):
            advice = "" if first else "; to count from 1, give --dataset-options first_index=1"
            expected = f"{first} to {first + len(choices) - 1}"
            raise record.error(field, f"expected {expected}, found {number}{advice}")
        return number - first


def _find_answer_index(
    answer: str, choices: ChoiceList, answer_format: _AnswerFormat
) -> int | None:
    if answer_format.by_label:
        return choices.labels.index(answer.lower())
    if answer_format.first_number is None or (number := parse_integer(answer)) is None:
        return find_choice_index(answer, choices.texts, text_first=answer_format.is_text)
    answer_index = number - answer_format.first_number
    return answer_index if 0 <= answer_index < len(choices.texts) else None


def _remove_labels(row: _Row) -> _Row:
    """Remove the labels from choices such as "A. red"."""
    unlabelled = split_labels(row.choices.texts)
    if unlabelled is None:
        return row
    choices = replace(
        row.choices, texts=unlabelled.texts, labels=row.choices.labels or unlabelled.labels
    )
    return replace(row, choices=choices, answer=choices.strip_answer_text(row.answer))


def _extract_question_choices(rows: Sequence[_Row]) -> list[_Row]:
    """Move choices that are written in the question text into the row's choices.

    A list in an open question, such as events to order, is kept, since no answer is in it.
    """
    extracted = []
    has_choice_answer = False
    for row in rows:
        text, choices = split_question(row.text) or (row.text, row.choices)
        if not row.choices.texts and choices.texts:
            answer = choices.strip_answer_text(row.answer)
            extracted.append(replace(row, text=text, choices=choices, answer=answer))
            has_choice_answer |= _can_name_choice(answer, choices.texts)
        elif text != row.text and _has_same_texts(choices.texts, row.choices.texts):
            extracted.append(replace(row, text=text))
        else:
            extracted.append(row)
    return extracted if has_choice_answer or rows[0].choices.texts else list(rows)


def _can_name_choice(answer: str, choices: Sequence[str]) -> bool:
    if not answer or parse_integer(answer) in range(len(choices) + 1):
        return True
    return find_choice_index(answer, choices, text_first=False) is not None


def _has_same_texts(first: Sequence[str], second: Sequence[str]) -> bool:
    return list(map(normalize_spelling, first)) == list(map(normalize_spelling, second))


def _require_one_task(rows: Sequence[_Row]) -> None:
    with_choices = next((row.record for row in rows if row.choices.texts), None)
    without_choices = next((row.record for row in rows if not row.choices.texts), None)
    if with_choices and without_choices:
        raise ReelqaError(
            f"{with_choices.path} mixes open and multiple-choice questions: "
            f"{with_choices.location} has choices, and {without_choices.location} has none. "
            "A run has one task, so put each kind in its own annotations directory"
        )
