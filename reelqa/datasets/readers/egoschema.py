"""EgoSchema: five-way choice on three-minute egocentric clips. Its val split is the 500 of the
5,031 test questions whose answers are public."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.protocols import BenchmarkProtocol
from reelqa.datasets.question import Question
from reelqa.datasets.rows import Record
from reelqa.datasets.submissions import JsonSubmission
from reelqa.util.errors import ReelqaError, format_truncated_list


class EgoSchema(FileDataset):
    files: ClassVar[FileNames] = {"val": ("subset_answers.json",), "test": ("questions.json",)}
    submission = JsonSubmission(range(5))

    def get_protocol(self) -> BenchmarkProtocol:
        instruction = "Answer with the option's letter from the given choices directly."
        return BenchmarkProtocol(
            name="EgoSchema", prompt=f"{{question}}\n{{choices}}\n{instruction}"
        )

    def parse(self, record: Record) -> Question:
        clip = record.text("q_uid")
        choices = tuple(record.text(f"option_{index}") for index in range(5))
        return Question(clip, clip, record.text("question"), choices)

    def read(self, split: str) -> Iterable[Question]:
        if split == "test":
            return super().read(split)
        answers = Record.from_file(self.get_file("val"), self.options.encoding)
        questions = {question.id: question for question in self.own_questions("test")}
        if unknown_ids := sorted(answers.fields.keys() - questions.keys()):
            listed = format_truncated_list(unknown_ids)
            raise ReelqaError(f"{answers.path} names questions that questions.json lacks: {listed}")
        return [replace(questions[key], answer=answers.integer(key, 5)) for key in answers.fields]
