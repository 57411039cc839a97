"""The answer of each question as a class label, for stratification and class weights."""

from collections import Counter
from collections.abc import Callable, Sequence

from reelqa.datasets.question import Question

MAX_CLASS_COUNT = 30
"""Answers with more distinct values than this are not treated as classes."""


def get_answer_labels(questions: Sequence[Question], answer_key: Callable[[str], str]) -> list[str]:
    """A choice is labelled by its text, since its index may differ between questions."""
    labels = []
    for question in questions:
        if question.choices and isinstance(question.answer, int):
            labels.append(question.choices[question.answer].casefold())
        else:
            labels.append(answer_key(str(question.answer)))
    return labels


def compute_class_weights(labels: Sequence[str]) -> list[float]:
    """Return a weight for each label, with a mean of 1 and an equal total for every class."""
    counts = Counter(labels)
    return [len(labels) / (len(counts) * counts[label]) for label in labels]
