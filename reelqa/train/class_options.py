"""Apply --balance-classes and --select-metric, which need answers that are a few classes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reelqa.datasets import Question
from reelqa.datasets.classes import MAX_CLASS_COUNT, compute_class_weights, get_answer_labels
from reelqa.runs.train_options import TrainOptions
from reelqa.tasks import Task
from reelqa.util.errors import ReelqaError


def require_class_answers(
    options: TrainOptions, task: Task, training: Sequence[Question], validation: Sequence[Question]
) -> None:
    """Raise if an option needs classes, and the split that it applies to has none."""
    if options.balance_classes:
        _require_classes(task, training, "--balance-classes", "train")
    if options.select_metric != "accuracy":
        flag = f"--select-metric {options.select_metric}"
        _require_classes(task, training, flag, "train")
        _require_classes(task, validation, flag, "val")


def _require_classes(task: Task, questions: Sequence[Question], flag: str, split: str) -> None:
    if task.list_class_keys(questions, [question.answer for question in questions]) is None:
        raise ReelqaError(
            f"{flag} needs answers that are at most {MAX_CLASS_COUNT} recurring classes, and "
            f"those of the {len(questions):,} {split} questions are not"
        )


def compute_question_weights(
    options: TrainOptions, task: Task, questions: Sequence[Question]
) -> Tensor:
    """Return the factor of each training question's loss. The mean is 1."""
    if not options.balance_classes:
        return torch.ones(len(questions))
    return torch.tensor(
        compute_class_weights(get_answer_labels(questions, task.dataset.answer_key))
    )
