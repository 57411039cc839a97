"""NExT-QA's multiple-choice task, and IntentQA, which shares its videos and its metric."""

from typing import ClassVar

from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.question import SPLITS, Question
from reelqa.datasets.rows import Record

_CHOICES = ("a0", "a1", "a2", "a3", "a4")
_TYPES = ("CW", "CH", "TN", "TP", "TC", "DC", "DL", "DO")
_FAMILIES = {"C": "causal", "T": "temporal", "D": "descriptive"}


class NExTQA(FileDataset):
    files: ClassVar[FileNames] = {split: (f"{split}.csv",) for split in SPLITS}
    fields = ("video", "question", "answer", "qid", "type", *_CHOICES)
    family = "nextqa"
    reads_shards = True
    video_field = "video"

    def parse(self, record: Record) -> Question:
        video = record.integer(self.video_field)
        question_type = record.text("type").upper()
        if question_type not in _TYPES:
            raise record.error("type", f"expected one of {_TYPES}, found {question_type!r}")
        return Question(
            id=f"{video}_{record.integer('qid')}",
            clip=str(video),
            text=record.text("question"),
            choices=tuple(map(record.text, _CHOICES)),
            answer=record.integer("answer", below=5),
            groups=(_FAMILIES[question_type[0]], "TN" if question_type == "TP" else question_type),
        )


class IntentQA(NExTQA):
    """Its columns `action` and `lemma` mark the question's verb, and are not read."""

    fields = ("video_id", "question", "answer", "qid", "type", *_CHOICES)
    video_field = "video_id"
