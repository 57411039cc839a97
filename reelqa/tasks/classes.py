"""Metrics for answers that are a few classes, as scikit-learn defines them.

The classes are the right answers of the scored questions. Any other prediction is an error, and
adds no class. Every metric is a function of counts, so that a jackknife can subtract a cluster's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from reelqa.tasks.intervals import Clusters, Jackknife


def _compute_balanced_accuracy(counts: np.ndarray) -> np.ndarray:
    correct, actual, *_ = np.moveaxis(counts, -2, 0)
    return _average_present_classes(_divide_or_zero(correct, actual), actual)


def _compute_macro_f1(counts: np.ndarray) -> np.ndarray:
    correct, actual, predicted = np.moveaxis(counts, -2, 0)
    return _average_present_classes(_divide_or_zero(2 * correct, actual + predicted), actual)


def _divide_or_zero(numerators: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return numerators / np.maximum(counts, 1)


def _average_present_classes(values: np.ndarray, actual_counts: np.ndarray) -> np.ndarray:
    return values.sum(-1) / np.count_nonzero(actual_counts, axis=-1)


CLASS_METRICS = {"balanced_accuracy": _compute_balanced_accuracy, "macro_f1": _compute_macro_f1}
"""Each maps (..., 3, classes) counts of correct, actual and predicted answers to (...)."""


@dataclass(frozen=True)
class ClassLabels:
    names: list[str]
    actual: np.ndarray
    """(questions,) Indices into `names`."""
    predicted: np.ndarray
    """(seeds, questions) Indices into `names`, or `len(names)` for any other prediction."""

    @classmethod
    def from_keys(
        cls, actual: Sequence[str], predicted: Sequence[Sequence[str]], spellings: Sequence[object]
    ) -> "ClassLabels":
        """Equal keys are one class. `spellings` has each question's right answer as written."""
        names_by_key = dict(sorted(zip(actual, map(str, spellings), strict=True)))
        indices = {key: index for index, key in enumerate(names_by_key)}
        return cls(
            list(names_by_key.values()),
            np.array([indices[key] for key in actual]),
            np.array([[indices.get(key, len(indices)) for key in keys] for keys in predicted]),
        )

    def count_confusions(self) -> np.ndarray:
        """(classes, classes + 1) counts over all seeds, by right answer and then by prediction."""
        matrix = np.zeros((len(self.names), len(self.names) + 1), int)
        np.add.at(matrix, (self.actual, self.predicted), 1)
        return matrix

    def describe_classes(self) -> dict[str, dict[str, Any]]:
        """Return each class's question count, and its precision, recall and F1 over all seeds."""
        matrix = self.count_confusions()
        correct = matrix.diagonal()
        actual = matrix.sum(1)
        predicted = matrix.sum(0)[:-1]
        columns = {
            "precision": _divide_or_zero(correct, predicted),
            "recall": correct / actual,
            "f1": 2 * correct / (actual + predicted),
            "questions": np.bincount(self.actual),
        }
        return {
            name: {key: values[index].item() for key, values in columns.items()}
            for index, name in enumerate(self.names)
        }

    def resample_metrics(self, clusters: Clusters) -> dict[str, Jackknife]:
        """Return a jackknife for each of `CLASS_METRICS`."""
        seed_count = len(self.predicted)
        counts = np.zeros((seed_count, clusters.count, 3, len(self.names) + 1), np.int32)
        for seed_counts, predicted in zip(counts, self.predicted, strict=True):
            correct_counts, actual_counts, predicted_counts = np.moveaxis(seed_counts, 1, 0)
            np.add.at(correct_counts, (clusters.indices, self.actual), predicted == self.actual)
            np.add.at(actual_counts, (clusters.indices, self.actual), 1)
            np.add.at(predicted_counts, (clusters.indices, predicted), 1)
        weights = 1 / np.bincount(self.actual)[self.actual]
        return {
            key: Jackknife.from_sums(counts[..., :-1], compute_metric, clusters, weights)
            for key, compute_metric in CLASS_METRICS.items()
        }


def resample_type_mean(
    marks: ArrayLike, types: Sequence[Sequence[str]], clusters: Clusters
) -> Jackknife:
    """The mean of each question type's accuracy: balanced accuracy, with types as the classes.

    `marks` is (seeds, questions), and `types` has the types of each question.
    """
    names = sorted({name for question_types in types for name in question_types})
    masks = np.array([[name in question_types for question_types in types] for name in names])
    sizes = [clusters.sum_values(mask) for mask in masks]
    sums = np.array(
        [[[clusters.sum_values(row * mask) for mask in masks], sizes] for row in np.asarray(marks)]
    )
    weights = (masks / masks.sum(1, keepdims=True)).sum(0)
    counts = np.moveaxis(sums, -1, 1)
    return Jackknife.from_sums(counts, _compute_balanced_accuracy, clusters, weights)
