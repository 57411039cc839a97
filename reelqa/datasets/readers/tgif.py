"""TGIF-QA's four tasks. `description` holds the answer, so it is never read."""

from pathlib import Path
from typing import ClassVar

from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.file_search import FileIndex
from reelqa.datasets.question import Question
from reelqa.datasets.records import read_records
from reelqa.datasets.rows import Record

_SHARED_FIELDS = ("gif_name", "question", "answer", "vid_id", "key")
_CHOICES = ("a1", "a2", "a3", "a4", "a5")
_FRAME_TYPES = ("object", "number", "colour", "location")


def _get_file_names(task: str) -> dict[str, tuple[str, ...]]:
    return {"train": (f"Train_{task}_question.csv",), "test": (f"Test_{task}_question.csv",)}


def _create_question(
    record: Record, answer: int | str, choices: tuple[str, ...] = (), groups: tuple[str, ...] = ()
) -> Question:
    return Question(
        id=record.text("vid_id"),  # it identifies the question, despite its name
        clip=record.text("gif_name"),
        text=record.text("question"),
        choices=choices,
        answer=answer,
        groups=groups,
        aliases=(str(record.integer("key")),),  # the GIF's name in legacy feature files
    )


class _TGIF(FileDataset):
    fields: ClassVar[tuple[str, ...]] = _SHARED_FIELDS
    family = "tgif"
    may_hold_out = True
    max_answers = None


class Action(_TGIF):
    files: ClassVar[FileNames] = _get_file_names("action")
    fields: ClassVar[tuple[str, ...]] = (*_SHARED_FIELDS, *_CHOICES)

    def parse(self, record: Record) -> Question:
        choices = tuple(map(record.text, _CHOICES))
        return _create_question(record, record.integer("answer", below=5), choices)


class Transition(Action):
    files: ClassVar[FileNames] = _get_file_names("transition")


class Count(_TGIF):
    files: ClassVar[FileNames] = _get_file_names("count")
    fixed_task = "count"
    count_range = (1, 10)

    def parse(self, record: Record) -> Question:
        return _create_question(record, record.integer("answer"))


class FrameQA(_TGIF):
    files: ClassVar[FileNames] = _get_file_names("frameqa")
    fields: ClassVar[tuple[str, ...]] = (*_SHARED_FIELDS, "type")

    def parse(self, record: Record) -> Question:
        question_type = _FRAME_TYPES[record.integer("type", below=4)]
        return _create_question(record, record.text("answer").lower(), groups=(question_type,))

    def answer_key(self, text: str) -> str:
        return text.strip().lower()


def read_gif_keys(directory: Path) -> dict[str, str]:
    """Map the name of each GIF in any task's files in `directory` to its numeric key."""
    keys = {}
    file_index = FileIndex(directory)
    for task in (Action, Transition, Count, FrameQA):
        for names in task.files.values():
            if file := file_index.find_file(names):
                for row in read_records(file, ("gif_name", "key")):
                    keys[row.text("gif_name")] = str(row.integer("key"))
    return keys
