"""MSVD-QA, MSRVTT-QA, and YouTube2Text-QA, which asks about MSVD's videos."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.file_search import find_file
from reelqa.datasets.question import SPLITS, Question, shuffle_choices
from reelqa.datasets.rows import Record
from reelqa.datasets.text_files import read_text
from reelqa.util.errors import ReelqaError


class MSRVTTQA(FileDataset):
    files: ClassVar[FileNames] = {split: (f"{split}_qa.json",) for split in SPLITS}
    fields = ("id", "video_id", "question", "answer")
    family = "msrvtt"
    reads_shards = True
    max_words = 4000
    clip_prefix = "video"

    def parse(self, record: Record) -> Question:
        text = record.text("question")
        return Question(
            id=str(record.integer("id")),
            clip=f"{self.clip_prefix}{record.integer('video_id')}",
            text=text,
            answer=record.text("answer").lower(),
            groups=(text.split()[0].lower(),),
        )

    def answer_key(self, text: str) -> str:
        return text.strip().lower()


class MSVDQA(MSRVTTQA):
    family = "msvd"
    clip_prefix = "vid"

    def read_file(self, path: Path, split: str = "") -> Iterable[Question]:
        questions = super().read_file(path, split)
        mapping = find_file(path.parent, ["youtube_mapping.txt"])
        if not mapping:
            return questions
        names = self._read_youtube_names(mapping)
        return [replace(question, aliases=names.get(question.clip, ())) for question in questions]

    def _read_youtube_names(self, mapping: Path) -> dict[str, tuple[str, ...]]:
        """Map each clip to its name in MSVD's video download, which uses YouTube ids."""
        names: dict[str, tuple[str, ...]] = {}
        for number, line in enumerate(read_text(mapping, self.options.encoding).splitlines(), 1):
            match line.split():
                case [youtube_name, clip]:
                    names[clip] = (youtube_name,)
                case [_, *_]:
                    expected = "a YouTube name and vid<id>"
                    raise ReelqaError(f"{mapping}, line {number}: expected {expected}")
        return names


class YouTube2TextQA(FileDataset):
    files: ClassVar[FileNames] = {
        "train": ("train.json",),
        "val": ("valid.json",),
        "test": ("test.json",),
    }
    fields = ("video_id", "question", "candidates", "answer")
    family = "youtube2text"
    max_words = 4000

    def parse(self, record: Record) -> Question:
        choices = shuffle_choices(record.get_texts("candidates"), record.index)
        answer = record.text("answer")
        if answer not in choices:
            raise record.error("answer", f"{answer!r} is not among the candidates")
        return Question(
            id="",  # the files' own ids repeat
            clip=f"vid{record.integer('video_id')}",
            text=record.text("question"),
            choices=choices,
            answer=choices.index(answer),
            groups=(record.text("type").lower(),),
            aliases=(record.text("videoid"),),
            row_id=str(record.index),
        )
