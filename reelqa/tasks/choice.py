"""The multiple-choice task."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from reelqa.datasets import Question
from reelqa.datasets.classes import MAX_CLASS_COUNT
from reelqa.datasets.question import Seed
from reelqa.tasks.base import Task


class Choice(Task):
    name = "choice"

    def target(self, question: Question, boxes: np.ndarray | None, seed: Seed) -> int:
        return question.answer if isinstance(question.answer, int) else -1

    def shown(self, question: Question, prediction: Any) -> str:
        return "(no answer)" if prediction == -1 else question.choices[prediction]

    def format_answer(self, question: Question) -> str | None:
        return None if question.answer is None else self.shown(question, question.answer)

    def get_class_key(self, question: Question, value: Any) -> str | None:
        return None if value is None or value < 0 else question.choices[value]

    def has_few_candidates(self, questions: Sequence[Question]) -> bool:
        texts = {choice for question in questions for choice in question.choices}
        is_shared = all(len(question.choices) == len(texts) for question in questions)
        return is_shared and len(texts) <= MAX_CLASS_COUNT

    def trivial_guesses(
        self, training: Sequence[Question], questions: Sequence[Question]
    ) -> dict[str, float]:
        answer_counts = Counter(map(self.format_answer, training))
        expected_scores = []
        for question in questions:
            counts = [answer_counts[choice] for choice in question.choices]
            tied_indices = [index for index, count in enumerate(counts) if count == max(counts)]
            expected_scores.append(fmean(self.mark(question, index) for index in tied_indices))
        return {
            "chance": fmean(1 / len(question.choices) for question in questions),
            "the commonest training answer": fmean(expected_scores),
        }
