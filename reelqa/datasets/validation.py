"""Validate the questions that a dataset returns."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain

from reelqa.datasets.question import TASK_NAMES, Question
from reelqa.util.errors import ReelqaError, format_truncated_list


def validate_questions(
    questions: Sequence[Question], get_task: Callable[[Question], str], description: str
) -> None:
    """`description` identifies the split in error messages."""
    tasks = set()
    for number, question in enumerate(questions, 1):
        if not isinstance(question, Question):
            raise ReelqaError(
                f"{description}: read() must yield Question objects, got {question!r:.60}"
            )
        task = get_task(question)
        tasks.add(task)
        if error := _find_type_error(question) or _find_answer_error(question, task):
            raise ReelqaError(f"{description}, question {number}: {error}")
    texts = chain.from_iterable(q.choices + q.groups + q.aliases for q in questions)
    if not all(issubclass(value_type, str) for value_type in set(map(type, texts))):
        raise ReelqaError(f"{description}: choices, groups and aliases must contain only strings")
    if len(tasks) > 1:
        raise ReelqaError(f"{description} mixes the tasks {', '.join(sorted(tasks))}; use one")


def require_unique_ids(questions: Sequence[Question], description: str) -> None:
    id_counts = Counter(question.id for question in questions)
    if len(id_counts) < len(questions):
        repeated = [name for name, count in id_counts.items() if count > 1]
        raise ReelqaError(f"{description} repeats the ids {format_truncated_list(repeated)}")


def _find_type_error(question: Question) -> str | None:
    for value in (question.id, question.clip, question.text, question.split_group):
        if not isinstance(value, str):
            return f"its id, clip, text and split_group must be strings, got {value!r:.60}"
    for values in (question.choices, question.groups, question.aliases):
        if not isinstance(values, tuple):
            return f"its choices, groups and aliases must be tuples, got {values!r:.60}"
    if question.span is not None and not _is_number_tuple(question.span, 2):
        return f"its span must be None or a tuple of a start and an end, got {question.span!r:.60}"
    return None if question.clip else "its clip is empty"


def _find_answer_error(question: Question, task: str) -> str | None:
    if task not in TASK_NAMES:  # a custom task has its own answer type
        return None
    count = len(question.choices)
    if task == "choice" and count < 2:
        return "it needs two or more choices"
    if task != "choice" and count:
        return f"it has choices, but the dataset's task is {task}"
    answer = question.answer
    if answer is None:
        return None
    if task == "choice":
        is_valid = type(answer) is int and 0 <= answer < count
        expected = "the index of the correct choice, from 0"
    elif task == "count":
        is_valid = type(answer) is int and answer >= 0
        expected = "an int of 0 or more"
    elif task == "box":
        is_valid = _is_number_tuple(answer, 4)
        expected = "a tuple of x1, y1, x2, y2"
    else:
        is_valid = isinstance(answer, str)
        expected = "a string, unless the dataset sets fixed_task"
    return None if is_valid else f"its answer must be {expected}, got {answer!r:.60}"


def _is_number_tuple(values: object, count: int) -> bool:
    if not isinstance(values, tuple) or len(values) != count:
        return False
    try:
        return math.isfinite(sum(values))
    except TypeError:
        return False
