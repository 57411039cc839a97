"""The base class of tasks."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from reelqa.datasets import Dataset, Question
from reelqa.datasets.classes import MAX_CLASS_COUNT
from reelqa.datasets.groups import compute_group_keys
from reelqa.datasets.question import Box, Seed
from reelqa.datasets.reply_parser import parse_reply
from reelqa.tasks.classes import ClassLabels, resample_type_mean
from reelqa.tasks.intervals import Clusters, Jackknife
from reelqa.tasks.metrics import GROUP_MEAN_ACCURACY, METRICS, get_metric_name

if TYPE_CHECKING:  # scoring a file of predictions needs no torch
    from torch import Tensor

    from reelqa.streams.batch import Batch

AnswerValue = int | str | float | Box
"""A choice's index, a word, an unrounded count, or a box."""


class ClassKeys(NamedTuple):
    """The class of each question's answer and prediction. Spellings of one class share a key."""

    actual: list[str]
    predicted: list[str]


class Task:
    """An answer type's targets, loss, decoding and metric. The defaults rank candidates."""

    name: ClassVar[str]
    ranks: ClassVar[bool] = True
    """Whether a model gives a score for each candidate, and not one number."""
    selects_region: ClassVar[bool] = False
    unanswerable_description: str = ""
    """Describes the questions whose answer is not a candidate; empty if that cannot happen."""

    def __init__(self, dataset: Dataset, classes: Sequence[str] = ()) -> None:
        self.dataset = dataset
        self.classes = classes

    def classes_of(self, training: Sequence[Question]) -> list[str]:
        """Return the answer classes for which a model needs an output."""
        return []

    def target(self, question: Question, boxes: np.ndarray | None, seed: Seed) -> int:
        """Return the training target, or -1 if there is none. `seed` enables a random draw."""
        raise NotImplementedError

    def prediction(self, output: float, boxes: np.ndarray | None) -> AnswerValue:
        """Decode the index of the highest score, or the model's scalar output."""
        return int(output)

    def parse_reply(self, question: Question, reply: str) -> AnswerValue | None:
        """Parse a generative model's reply, or return None if it contains no answer."""
        return parse_reply(reply, question, self.name)

    def shown(self, question: Question, prediction: Any) -> Any:
        """Convert a prediction to its display value."""
        return prediction

    def format_answer(self, question: Question) -> Any:
        return question.answer

    def mark(self, question: Question, prediction: Any) -> float:
        """Return the question's score: credit from 0 to 1, or the squared error of a count."""
        return int(prediction == question.answer)

    def trivial_guesses(
        self, training: Sequence[Question], questions: Sequence[Question]
    ) -> dict[str, float]:
        """Return the metric of each baseline that needs no model, by its description."""
        return {}

    @staticmethod
    def losses(scores: "Tensor", batch: "Batch", label_smoothing: float = 0.0) -> "Tensor":
        """Return each question's cross-entropy. A target of -1 gives 0."""
        scores = mask_padded_scores(scores, batch)
        log_probabilities = scores.log_softmax(1)
        losses = -log_probabilities.gather(1, batch.target.clamp_min(0)[:, None]).squeeze(1)
        if label_smoothing:
            is_valid = scores > PADDING_SCORE
            uniform_losses = -(log_probabilities * is_valid).sum(1) / is_valid.sum(1)
            losses = losses.lerp(uniform_losses, label_smoothing)
        return losses * (batch.target >= 0)

    def score_each_question(
        self, questions: Sequence[Question], predictions: Sequence[Any]
    ) -> list[float]:
        return [self.mark(*pair) for pair in zip(questions, predictions, strict=True)]

    def score(self, questions: Sequence[Question], predictions: Sequence[Any]) -> dict[str, Any]:
        """Return `accuracy` from 0 to 1 or `mse`, unless the answers are not public.

        Answers that are a few classes add `balanced_accuracy`, `macro_f1` and `classes`.
        `intervals` has each metric's 95% interval, and `resampling` says what was resampled.
        """
        unanswered_count = sum(question.answer is None for question in questions)
        if unanswered_count:
            return {"questions": len(questions), "without_answers": unanswered_count}
        scores = {"questions": len(questions), **self.compute_metrics(questions, predictions)}

        clusters = Clusters.from_keys(compute_group_keys(questions))
        marks = self.score_each_question(questions, predictions)
        jackknives = {METRICS[get_metric_name(scores)]: Jackknife.from_marks([marks], clusters)}
        if keys := self.list_class_keys(questions, predictions):
            spellings = list(map(self.format_answer, questions))
            labels = ClassLabels.from_keys(keys.actual, [keys.predicted], spellings)
            class_jackknives = labels.resample_metrics(clusters)
            scores["classes"] = labels.describe_classes()
            jackknives |= {METRICS[key]: each for key, each in class_jackknives.items()}
        types = [question.groups for question in questions]
        if self.dataset.averages_groups and any(types):
            jackknives[GROUP_MEAN_ACCURACY] = resample_type_mean([marks], types, clusters)
        for metric, jackknife in jackknives.items():
            scores.setdefault(metric.key, jackknife.values.item())
        estimates = {metric.key: metric.estimate(each) for metric, each in jackknives.items()}
        if intervals := {key: list(each.bounds) for key, each in estimates.items() if each.bounds}:
            scores["intervals"] = intervals
            scores["resampling"] = {"unit": clusters.unit, "count": clusters.count}
        return scores

    def get_class_key(self, question: Question, value: Any) -> str | None:
        """Return the class of an answer or a prediction, or None if answers are not classes."""
        return None

    def has_few_candidates(self, questions: Sequence[Question]) -> bool:
        """Return whether all `questions` share one set of at most `MAX_CLASS_COUNT` candidates."""
        return 0 < len(self.classes) <= MAX_CLASS_COUNT

    def list_class_keys(
        self, questions: Sequence[Question], predictions: Sequence[Any]
    ) -> ClassKeys | None:
        """Return the class of each answer and prediction, or None unless there are few classes."""
        actual = [self.get_class_key(question, question.answer) for question in questions]
        class_count = len(set(actual))
        # The answers of a small sample are few, whatever the dataset, but they do not repeat.
        has_few_answers = class_count <= min(MAX_CLASS_COUNT, len(questions) / 2)
        if None in actual or not (has_few_answers or self.has_few_candidates(questions)):
            return None
        predicted = map(self.get_class_key, questions, predictions)
        return ClassKeys(list(map(str, actual)), [key or "" for key in predicted])

    def compute_metrics(
        self, questions: Sequence[Question], predictions: Sequence[Any]
    ) -> dict[str, Any]:
        marks = self.score_each_question(questions, predictions)
        by_group = defaultdict(list)
        for question, mark in zip(questions, marks, strict=True):
            for group in question.groups:
                by_group[group].append(mark)
        groups = {
            group: {"accuracy": fmean(by_group[group]), "questions": len(by_group[group])}
            for group in sorted(by_group)
        }
        return {"accuracy": fmean(marks), "groups": groups}


PADDING_SCORE = -1e4
"""The score of a candidate that is only padding. It is finite in half precision."""


def mask_padded_scores(scores: "Tensor", batch: "Batch") -> "Tensor":
    """Return the scores in at least float32, with `PADDING_SCORE` for padded choices."""
    if scores.dtype.itemsize < 4:
        scores = scores.float()
    return scores if batch.offered is None else scores.masked_fill(~batch.offered, PADDING_SCORE)
