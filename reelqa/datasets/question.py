"""The `Question` type, content-based ids, and a reproducible shuffle of choices."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Literal

TASK_NAMES = ("choice", "word", "count", "box")
Box = tuple[float, float, float, float]
"""x1, y1, x2, y2 in pixels."""
Seed = tuple[int, int] | None
"""The seed for one question's random draws in training, and None in evaluation."""
Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


@dataclass(frozen=True, slots=True)
class Question:
    """One question about one clip, with its answer if that is known."""

    id: str
    """Unique in its split. A reader may leave it empty, and it is then made from the content."""
    clip: str
    text: str
    choices: tuple[str, ...] = ()
    answer: int | str | Box | None = None
    """An index into `choices`, a word, a count, a box, or None where answers are not public."""
    span: tuple[float, float] | None = None
    """In seconds, or for EgoVQA the first and last row. None is the whole clip."""
    groups: tuple[str, ...] = ()
    """The breakdowns of the official metric that this question counts towards."""
    aliases: tuple[str, ...] = ()
    """Other names for the clip, as in other downloads and in legacy feature files."""
    answers: tuple[str, ...] = ()
    """For VQA, the answers of all ten annotators."""
    row_id: str = field(default="", compare=False)
    """The row's number, such as val-0, where runs of format 1 used that as the id."""
    split_group: str = ""
    """The source video, subject or speaker. No automatic split separates equal values."""
    frame_times: tuple[float, ...] = ()
    """The times, in seconds, of the frames to show a pretrained model."""
    marked_frames: tuple[int, ...] = ()
    """The indices of the video frames that the question is about, if the dataset marks them."""


# Used in place of dataclasses.replace, which is slow.
_get_fields_after_id = attrgetter(*(declared.name for declared in fields(Question)[1:]))


def assign_content_ids(questions: Sequence[Question]) -> list[Question]:
    """Give each question that has no id one that does not depend on the order of the rows."""
    indices_by_id = defaultdict(list)
    for index, question in enumerate(questions):
        if not question.id:
            indices_by_id[_compute_content_id(question)].append(index)
    result = list(questions)
    for content_id, indices in indices_by_id.items():
        if len(indices) > 1:  # the same question, perhaps with another answer
            indices.sort(key=lambda p: repr((questions[p].answer, questions[p].groups)))
        for occurrence, index in enumerate(indices, 1):
            unique_id = content_id if occurrence == 1 else f"{content_id}-{occurrence}"
            result[index] = Question(unique_id, *_get_fields_after_id(questions[index]))
    return result


def _compute_content_id(question: Question) -> str:
    """The answer is excluded, so that ids stay valid when test answers are released."""
    content = "\0".join((question.clip, question.text, str(question.span), *question.choices))
    digest = hashlib.sha256(content.encode(errors="surrogatepass")).hexdigest()
    return f"q{digest[:14]}"  # the letter keeps spreadsheets from reading it as a number


def shuffle_choices(choices: Iterable[str], seed: int) -> tuple[str, ...]:
    """For files that list the answer first. `random.shuffle` may differ between Python versions."""
    rng = random.Random(seed)
    return tuple(sorted(choices, key=lambda _: rng.random()))
