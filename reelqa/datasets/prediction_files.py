"""Read a predictions file from reelqa or another program, and match it to a split."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reelqa.datasets.answers import has_mostly_text_answers
from reelqa.datasets.question import TASK_NAMES, Box, Question
from reelqa.datasets.records import read_records
from reelqa.datasets.reply_parser import parse_choice, parse_reply
from reelqa.datasets.rows import RowErrorCollector
from reelqa.datasets.text_files import get_suffix, parse_json, read_text
from reelqa.util.errors import ReelqaError, format_truncated_list

_ID_KEYS = ("question_id", "id", "qid")
# A file with both a prediction and an answer has the reference under `answer`.
_PREDICTION_KEYS = ("prediction", "pred", "response")
_REPLY_TASKS = ("choice", "word", "count")  # a written reply to these may hold no answer
_MAX_LISTED_ID_COUNT = 20


class RawPrediction(NamedTuple):
    value: Any
    """As the file has it."""
    confidence: float | None = None


def read_predictions(path: Path) -> dict[str, RawPrediction]:
    """Map each id to its prediction, from any layout in docs/datasets.md."""
    if get_suffix(path.name) in (".jsonl", ".ndjson"):
        return _read_rows([record.fields for record in read_records(path, ())], path)
    text = read_text(path)
    content = parse_json(text, path)
    if isinstance(content, list):
        return _read_rows(content, path)
    if not isinstance(content, dict):
        raise ReelqaError(f"{path} must be one JSON object from question ids to predictions")
    # A dictionary keeps only the last value of a repeated key.
    _require_unique_ids([key for key, _ in json.loads(text, object_pairs_hook=list)], path)
    return {question_id: _unwrap_prediction(value) for question_id, value in content.items()}


def _read_rows(items: list[Any], path: Path) -> dict[str, RawPrediction]:
    rows = list(_iter_rows(items, path))
    key = next((k for k in _PREDICTION_KEYS if any(k in row for row in rows)), "answer")
    if key == "answer" and any(row.keys() - {*_ID_KEYS, "answer"} for row in rows):
        raise ReelqaError(
            f"{path} has no {' or '.join(_PREDICTION_KEYS)} field. A field named answer is taken "
            "only from items that hold nothing else but an id, since it may be the right answer"
        )
    ids = []
    for row in rows:
        question_id = next((str(row[k]) for k in _ID_KEYS if k in row), None)
        if question_id is None:
            raise ReelqaError(f"{path}: an item has no {' or '.join(_ID_KEYS)}: {row!r:.60}")
        ids.append(question_id)
    _require_unique_ids(ids, path)
    predictions = [RawPrediction(row.get(key), _get_confidence(row)) for row in rows]
    return dict(zip(ids, predictions, strict=True))


def _require_unique_ids(ids: Sequence[str], path: Path) -> None:
    if repeated := [f"id {name}" for name, count in Counter(ids).items() if count > 1]:
        listed = format_truncated_list(repeated, _MAX_LISTED_ID_COUNT)
        raise ReelqaError(f"{path} has more than one prediction for {listed}")


def _unwrap_prediction(item: Any) -> RawPrediction:
    if not isinstance(item, dict):
        return RawPrediction(item)
    value = next((item[key] for key in _PREDICTION_KEYS if key in item), None)
    return RawPrediction(value, _get_confidence(item))


def _get_confidence(item: Mapping[str, Any]) -> float | None:
    """Another program's field of this name may hold anything, and only a probability is taken."""
    value = item.get("confidence", math.nan)
    return value if _is_number(value) and 0 <= value <= 1 else None


def _iter_rows(items: list[Any], path: Path) -> Iterator[dict[str, Any]]:
    for item in items:
        if not isinstance(item, dict):
            raise ReelqaError(f"{path}: expected objects with an id, found {item!r:.60}")
        if isinstance(item.get("questions"), list):  # Video-MME groups them by video
            yield from _iter_rows(item["questions"], path)
        else:
            yield item


def match_predictions(
    predictions: Mapping[str, RawPrediction],
    questions: Sequence[Question],
    path: Path,
    *,
    row_ids: bool = False,
) -> list[RawPrediction]:
    """Return one prediction for each question. With `row_ids`, the ids are row numbers."""
    ids = [(row_ids and question.row_id) or question.id for question in questions]
    if missing := [name for name in ids if name not in predictions]:
        if not row_ids and all(question.row_id in predictions for question in questions):
            raise ReelqaError(
                f"{path} names questions by their row, as in {questions[0].row_id}, so its score "
                "would change if the rows were sorted. Write it again with `reelqa evaluate "
                "--predictions`, or give --row-ids if the rows are still in the same order"
            )
        raise ReelqaError(
            f"{path} lacks {len(missing):,} of the {len(ids):,} questions: "
            f"{format_truncated_list(missing, _MAX_LISTED_ID_COUNT)}"
        )
    return [predictions[name] for name in ids]


def parse_predictions(
    predictions: Sequence[RawPrediction], questions: Sequence[Question], task: str, path: Path
) -> list[int | str | float | Box | None]:
    """Validate each question's prediction. None stands for a written reply without an answer."""
    values = [prediction.value for prediction in predictions]
    pairs = zip(values, questions, strict=True)
    replies = [(value.strip(), q.choices) for value, q in pairs if isinstance(value, str)]
    text_first = task == "choice" and has_mostly_text_answers(replies)

    parsed = [
        _parse_prediction(value, question, task, text_first)
        for value, question in zip(values, questions, strict=True)
    ]
    # A few unparsed replies are normal. If half are unparsed, it is probably the wrong file.
    allows_unparsed = task in _REPLY_TASKS and 2 * parsed.count(None) < len(parsed)
    with RowErrorCollector(path) as errors:
        for value, question, prediction in zip(values, questions, parsed, strict=True):
            if prediction is None and not (allows_unparsed and isinstance(value, str)):
                cause = f"expected {_describe_expected(question, task)}, found {value!r:.60}"
                errors.add(ReelqaError(f"{path}, id {question.id}: {cause}"))
    return parsed


def _parse_prediction(
    value: Any, question: Question, task: str, text_first: bool
) -> int | str | float | Box | None:
    if task not in TASK_NAMES:  # a custom task receives the raw value
        return value
    if task == "box":
        is_box = isinstance(value, list) and len(value) == 4 and all(map(_is_number, value))
        return tuple(value) if is_box else None
    if task == "choice" and isinstance(value, str):
        return parse_choice(value, question.choices, text_first=text_first)
    if isinstance(value, str) or (task == "word" and _is_number(value)):
        return parse_reply(str(value), question, task)
    if task == "count":
        return float(value) if _is_number(value) else None
    # -1 stands for a reply that named no choice, and is always wrong.
    return int(value) if _is_number(value) and value in range(-1, len(question.choices)) else None


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf


def _describe_expected(question: Question, task: str) -> str:
    choice = f"an index from 0 to {len(question.choices) - 1}, a letter or a choice's text"
    expected = {"choice": choice, "word": "a word", "count": "a number", "box": "x1, y1, x2, y2"}
    return expected.get(task, "a prediction")
