"""The counting task, scored by the squared error of the rounded prediction."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from reelqa.datasets import Question
from reelqa.datasets.question import Seed
from reelqa.tasks.base import Task, mask_padded_scores

if TYPE_CHECKING:
    from torch import Tensor

    from reelqa.streams.batch import Batch


class Count(Task):
    name = "count"
    ranks = False

    def target(self, question: Question, boxes: np.ndarray | None, seed: Seed) -> int:
        return -1 if question.answer is None else self._get_label(question)

    def prediction(self, output: float, boxes: np.ndarray | None) -> float:
        return output

    def shown(self, question: Question, prediction: Any) -> int:
        min_count, max_count = self.dataset.count_range or (0, math.inf)
        return int(min(max_count, max(min_count, round(prediction))))

    def mark(self, question: Question, prediction: Any) -> float:
        return (self.shown(question, prediction) - self._get_label(question)) ** 2

    def _get_label(self, question: Question) -> int:
        """TGIF-QA's protocol raises a label of 0 to 1, and leaves large labels as they are."""
        assert isinstance(question.answer, int)
        min_count, _ = self.dataset.count_range or (0, math.inf)
        return max(question.answer, min_count)

    def compute_mean_label(self, questions: Sequence[Question]) -> float:
        return fmean(map(self._get_label, questions))

    def trivial_guesses(
        self, training: Sequence[Question], questions: Sequence[Question]
    ) -> dict[str, float]:
        predictions = [self.compute_mean_label(training)] * len(questions)
        return {"the mean training count": fmean(self.score_each_question(questions, predictions))}

    @staticmethod
    def losses(scores: "Tensor", batch: "Batch", label_smoothing: float = 0.0) -> "Tensor":
        return (mask_padded_scores(scores, batch) - batch.target).square()

    def compute_metrics(
        self, questions: Sequence[Question], predictions: Sequence[Any]
    ) -> dict[str, Any]:
        unrounded_errors = []
        raw_label_errors = []
        for question, prediction in zip(questions, predictions, strict=True):
            assert isinstance(question.answer, int)
            unrounded_errors.append((prediction - self._get_label(question)) ** 2)
            raw_label_errors.append((self.shown(question, prediction) - question.answer) ** 2)
        return {
            "mse": fmean(self.score_each_question(questions, predictions)),
            "mse_unrounded": fmean(unrounded_errors),
            "mse_raw_labels": fmean(raw_label_errors),
        }
