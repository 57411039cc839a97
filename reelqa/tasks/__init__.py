"""Answer types, with their targets, loss, decoding and metric. A dataset selects its task."""

from collections.abc import Sequence

from reelqa.datasets import Dataset, Question
from reelqa.tasks.base import AnswerValue, Task
from reelqa.tasks.box import BoxChoice
from reelqa.tasks.choice import Choice
from reelqa.tasks.count import Count
from reelqa.tasks.word import Word
from reelqa.util.registry import Registry

TASKS: Registry[type[Task]] = Registry(
    "task", {task.name: task for task in (Choice, Word, Count, BoxChoice)}, "reelqa.tasks:Task"
)

__all__ = ["TASKS", "AnswerValue", "Task", "open_task"]


def open_task(dataset: Dataset, question: Question, classes: Sequence[str] = ()) -> Task:
    """Create the task of `question`. All the questions of a split have the same task."""
    return TASKS[dataset.task(question)](dataset, classes)
