"""The open-ended task: classify over the most frequent training answers."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from reelqa.datasets import Dataset, Question
from reelqa.datasets.question import Seed
from reelqa.datasets.tokens import select_most_frequent
from reelqa.tasks.base import Task


class Word(Task):
    name = "word"
    unanswerable_description = "with an answer outside the classes"

    def __init__(self, dataset: Dataset, classes: Sequence[str] = ()) -> None:
        super().__init__(dataset, classes)
        self._indices = {answer: index for index, answer in enumerate(classes)}
        self._indices_by_key: dict[str, int] = {}
        for index, answer in enumerate(classes):
            self._indices_by_key.setdefault(dataset.answer_key(answer), index)

    def classes_of(self, training: Sequence[Question]) -> list[str]:
        """Spellings of one answer form one class, which is named by the most frequent."""
        spellings = Counter(str(question.answer) for question in training)
        canonical_spellings: dict[str, str] = {}
        answers = Counter[str]()
        for spelling in select_most_frequent(spellings, 1, None):
            answer = canonical_spellings.setdefault(self.dataset.answer_key(spelling), spelling)
            answers[answer] += spellings[spelling]
        return select_most_frequent(answers, 1, self.dataset.max_answers)

    def target(self, question: Question, boxes: np.ndarray | None, seed: Seed) -> int:
        """For a question with several annotators, training draws one of their answers."""
        candidates = [self._indices[word] for word in question.answers if word in self._indices]
        if candidates:
            return candidates[np.random.default_rng(seed).integers(len(candidates)) if seed else 0]
        if question.answer is None:
            return -1
        answer = str(question.answer)
        if answer in self._indices:
            return self._indices[answer]
        return self._indices_by_key.get(self.dataset.answer_key(answer), -1)

    def prediction(self, output: float, boxes: np.ndarray | None) -> str:
        return self.classes[int(output)]

    def mark(self, question: Question, prediction: Any) -> float:
        return self.dataset.credit(question, prediction)

    def get_class_key(self, question: Question, value: Any) -> str | None:
        if value is None or question.answers:  # annotators may disagree about the class
            return None
        return self.dataset.answer_key(str(value))

    def trivial_guesses(
        self, training: Sequence[Question], questions: Sequence[Question]
    ) -> dict[str, float]:
        answer = self.classes_of(training)[0]
        marks = self.score_each_question(questions, [answer] * len(questions))
        return {"the commonest training answer": fmean(marks)}
