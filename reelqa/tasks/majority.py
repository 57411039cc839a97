"""The majority baseline: the score of the best constant answer to the scored questions.

It needs no training split, so trained runs, zero-shot runs and files of predictions share it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from reelqa.datasets import DATASETS, DatasetOptions, Question
from reelqa.tasks.base import Task
from reelqa.tasks.choice import Choice
from reelqa.tasks.count import Count
from reelqa.tasks.word import Word

_TASKS_BY_NAME = {task.name: task for task in (Choice, Word, Count)}
_CONSENSUS_DATASETS = ("vqa-v1", "vqa-v2")  # a result does not hold each annotator's answer


class MajorityAnswer(NamedTuple):
    description: str
    marks: list[float]
    """The expected mark on each question."""
    metric_name: str = "accuracy"

    def to_score(self) -> dict[str, Any]:
        value = round(fmean(self.marks), 12)  # 0.2, not 0.20000000000000004
        return {self.metric_name: value, "description": self.description}


def score_majority_baseline(task: Task, questions: Sequence[Question]) -> dict[str, Any]:
    """Return the `majority_baseline` entry of a score: its metric and a `description`."""
    majority = _find_majority_answer(task, questions)
    return {"majority_baseline": majority.to_score()} if majority else {}


def restore_majority_answer(
    columns: Mapping[str, Any], dataset_name: str, task_name: str
) -> MajorityAnswer | None:
    """Find the majority answer from a result's `columns`, without reading data or outside code."""
    if "answer" not in columns or dataset_name in _CONSENSUS_DATASETS:
        return None
    if task_name == "choice" or (dataset_name not in DATASETS and "answer_class" in columns):
        dataset_name = "custom"  # choices and classes are marked alike in every dataset
    if dataset_name not in DATASETS or task_name not in _TASKS_BY_NAME:
        return None
    dataset = DATASETS[dataset_name](DatasetOptions(dataset=dataset_name, annotations=Path()))
    questions = []
    for choices, answer in zip(columns["choices"], columns["answer"], strict=True):
        if choices:
            answer = choices.index(answer) if answer in choices else None
        questions.append(Question("", "", "", tuple(choices), answer))
    return _find_majority_answer(_TASKS_BY_NAME[task_name](dataset), questions)


def _find_majority_answer(task: Task, questions: Sequence[Question]) -> MajorityAnswer | None:
    """Return None if an answer is not public, or if the task has no constant answer."""
    if any(question.answer is None for question in questions):
        return None
    if isinstance(task, Choice):
        return _find_constant_choice(questions)
    if isinstance(task, Word):
        answer = task.classes_of(questions)[0]
        return MajorityAnswer(f"always {answer!r}", [task.mark(q, answer) for q in questions])
    if isinstance(task, Count):
        mean_count = task.compute_mean_label(questions)
        marks = [task.mark(question, mean_count) for question in questions]
        return MajorityAnswer("always the mean count", marks, "mse")
    return None


def _find_constant_choice(questions: Sequence[Question]) -> MajorityAnswer:
    """Select one text wherever it is a choice, and otherwise a choice at random."""
    marks = [1 / len(question.choices) for question in questions]
    marks_by_text: dict[str, dict[int, float]] = defaultdict(dict)
    for index, question in enumerate(questions):
        assert isinstance(question.answer, int)
        texts = [choice.casefold() for choice in question.choices]
        for text in texts:
            marks_by_text[text][index] = (text == texts[question.answer]) / texts.count(text)

    # Selecting a text that occurs in only one question would leak that question's answer.
    gains = {
        text: round(sum(mark - marks[index] for index, mark in text_marks.items()), 9)
        for text, text_marks in sorted(marks_by_text.items())
        if len(text_marks) > 1
    }
    best_text = max(gains, key=gains.__getitem__, default=None)
    if best_text is None or gains[best_text] < 0:
        return MajorityAnswer("a random choice", marks)
    text_marks = marks_by_text[best_text]
    description = f"always {best_text!r}"
    if len(text_marks) < len(questions):
        description = f"{best_text!r} where offered, otherwise a random choice"
    return MajorityAnswer(description, [text_marks.get(i, mark) for i, mark in enumerate(marks)])
