"""ActivityNet-QA: open questions, with their answers in a second file."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.file_search import get_series_key, require_companion_file
from reelqa.datasets.question import SPLITS, Question
from reelqa.datasets.rows import Record

_QUESTION_TYPES = ("motion", "spatial relation", "temporal relation")
_FREE_ANSWER_TYPES = ("yes/no", "colour", "object", "location", "number", "other")
_GROUPS = (
    *((name,) for name in _QUESTION_TYPES),
    *(("free", f"free: {name}") for name in _FREE_ANSWER_TYPES),
)


class ActivityNetQA(FileDataset):
    files: ClassVar[FileNames] = {split: (f"{split}_q.json",) for split in SPLITS}
    family = "activitynet"
    reads_shards = True

    def read_file(self, path: Path, split: str = "") -> Iterator[Question]:
        answers_path = path  # the Hub's release has each answer in its question's row
        if not get_series_key(path):
            name = path.name.lower().removesuffix(".gz").replace("_q.json", "_a.json")
            answers_path = require_companion_file(path, name)
        answers = self._read_answers(answers_path)
        for record in self.records(path):
            question_id = record.text("question_id")
            if question_id not in answers:
                raise record.error("question_id", f"{question_id} has no answer")
            video = record.text("video_name")
            yield Question(
                id=question_id,
                clip=f"v_{video}",  # the name in ActivityNet's video download
                text=record.text("question"),
                answer=answers[question_id].text("answer"),
                groups=_GROUPS[answers[question_id].integer("type", below=len(_GROUPS))],
                aliases=(video,),
            )

    def _read_answers(self, file: Path) -> dict[str, Record]:
        answers = {}
        for record in self.records(file):
            if record.text("question_id") in answers:
                raise record.error("question_id", "a previous item answers the same question")
            answers[record.text("question_id")] = record
        return answers

    def answer_key(self, text: str) -> str:
        return text  # the official script requires an exact match
