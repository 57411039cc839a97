"""A conformance check for built-in and custom datasets."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from reelqa.datasets import leakage
from reelqa.datasets.dataset import Dataset, create_dataset
from reelqa.datasets.options import DatasetOptions
from reelqa.datasets.question import Question
from reelqa.datasets.readers import DATASETS
from reelqa.datasets.validation import validate_questions
from reelqa.util.component_options import format_pairs
from reelqa.util.errors import ReelqaError
from reelqa.util.files import PathLike


def check_dataset(
    dataset: str | type[Dataset], annotations: PathLike, **dataset_options: Any
) -> dict[str, int]:
    """Read every split of every fold twice, and raise a `ReelqaError` at the first violation.

    In addition to the checks on loading, both readings must agree, all splits must have one task,
    no split may repeat most of another, spans must not be reversed, and correct answers must score.

    Returns:
        The number of questions in each split of the first fold.
    """
    if isinstance(dataset, str):
        name, dataset_class = dataset, DATASETS[dataset]
    else:
        name, dataset_class = f"{dataset.__module__}:{dataset.__qualname__}", dataset
    if not issubclass(dataset_class, Dataset):
        raise ReelqaError(f"{name} must be a subclass of reelqa.datasets.Dataset")
    sizes = []
    for fold in range(dataset_class.folds):
        options = DatasetOptions(
            dataset=name,
            annotations=Path(annotations),
            fold=fold,
            dataset_options=format_pairs(dataset_options),
        )
        sizes.append(_check_fold(dataset_class, options))
    return sizes[0]


def _check_fold(dataset_class: type[Dataset], options: DatasetOptions) -> dict[str, int]:
    dataset = create_dataset(dataset_class, options)
    reopened = create_dataset(dataset_class, options)
    splits = {split: dataset.load(split) for split in dataset.splits()}
    for split, questions in splits.items():
        description = f"the {split} split of {dataset.name}"
        if questions != reopened.load(split):
            raise ReelqaError(f"{description} differs between two readings; seed any randomness")
        validate_questions(questions, dataset.task, description)
        if split == "train" and any(question.answer is None for question in questions):
            raise ReelqaError(f"{description} has questions without answers")
        _check_questions(dataset, questions, description)
    tasks = {dataset.task(questions[0]) for questions in splits.values()}
    if len(tasks) > 1:
        raise ReelqaError(
            f"the splits of {dataset.name} differ in task: {', '.join(sorted(tasks))}"
        )
    for first, second in combinations(splits, 2):
        keys = map(leakage.compute_question_key, splits[first])
        description = f"the {second} split of {dataset.name}"
        remedy = "read() must give each split its own questions"
        leakage.check_split_overlap(splits[second], keys, description, f"its {first} split", remedy)
    return {split: len(questions) for split, questions in splits.items()}


def _check_questions(dataset: Dataset, questions: Sequence[Question], description: str) -> None:
    for question in questions:
        if question.span and question.span[1] < question.span[0]:
            raise ReelqaError(f"{description}, id {question.id}: its span ends before it starts")
        if isinstance(question.answer, str):
            credit = dataset.credit(question, question.answer)
            if not 0 < credit <= 1:
                raise ReelqaError(
                    f"{description}, id {question.id}: credit() of the correct answer must be "
                    f"above 0 and at most 1, got {credit!r}"
                )
