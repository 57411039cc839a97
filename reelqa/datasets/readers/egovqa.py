"""EgoVQA: one file of questions, and three ways (folds) to split its recordings."""

import logging
from pathlib import Path
from typing import ClassVar

from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.file_search import require_companion_file
from reelqa.datasets.question import SPLITS, Question
from reelqa.datasets.rows import Record
from reelqa.datasets.text_files import read_json
from reelqa.util.errors import ReelqaError, format_truncated_list

logger = logging.getLogger(__name__)

_CHOICES = ("a1", "a2", "a3", "a4", "a5")


class EgoVQA(FileDataset):
    files: ClassVar[FileNames] = dict.fromkeys(SPLITS, ("qa_data.json", "qa.csv"))
    fields = ("video", "cam", "start", "end", "question", "label", *_CHOICES)
    family = "egovqa"
    folds = 3
    span_in_rows = True
    max_words = 4000

    def parse(self, record: Record) -> Question:
        start = record.integer("start")
        end = record.integer("end")
        if end < start:
            raise record.error("end", f"{end} is before the start, {start}")
        return Question(
            id="",
            clip=f"{record.integer('video')}_{record.text('cam').upper()}",
            text=record.text("question"),
            choices=tuple(map(record.text, _CHOICES)),
            answer=record.integer("label", below=5),
            span=(start, end),
            row_id=str(record.index),
        )

    def read_file(self, path: Path, split: str = "") -> list[Question]:
        questions = list(super().read_file(path))
        if not split:
            return questions
        recordings = self._read_recording_splits(path)
        assigned_clips = set().union(*recordings.values())
        unused = [question.clip for question in questions if question.clip not in assigned_clips]
        if unused and split == "train":
            clips = format_truncated_list(sorted(set(unused)))
            logger.info(f"{len(unused)} questions on {clips} are in no split")
        return [question for question in questions if question.clip in recordings[split]]

    def _read_recording_splits(self, questions_file: Path) -> dict[str, set[str]]:
        file = require_companion_file(questions_file, "data_split.json")
        fold = self.options.fold
        try:
            lists = read_json(file, self.options.encoding)[fold]
            return dict(zip(SPLITS, map(set, lists), strict=True))
        except (LookupError, TypeError, ValueError):
            raise ReelqaError(f"{file} has no [train, val, test] lists for fold {fold}") from None
