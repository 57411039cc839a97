"""TempCompass: three forms of question on the temporal aspects of 410 short clips."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from reelqa.datasets.answers import find_choice_by_letter
from reelqa.datasets.choice_cells import split_question
from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.protocols import BenchmarkProtocol
from reelqa.datasets.question import Question
from reelqa.datasets.rows import Record


class _TempCompass(FileDataset):
    """A file maps each clip, and then each aspect, to a list of questions."""

    prompt: ClassVar[str]

    def get_protocol(self) -> BenchmarkProtocol:
        return BenchmarkProtocol(name="TempCompass", prompt=self.prompt)

    def read_file(self, path: Path, split: str = "") -> Iterator[Question]:
        clips = Record.from_file(path, self.options.encoding)
        for clip, content in zip(clips.columns, clips.fields.values(), strict=True):
            aspects = Record.from_object(content, path, f"clip {clip}")
            for aspect in aspects.fields:
                for record in aspects.iter_children(aspect):
                    question_id = f"{clip}_{aspect}_{record.index}"
                    yield replace(self.parse(record), id=question_id, clip=clip, groups=(aspect,))


class MultiChoice(_TempCompass):
    files: ClassVar[FileNames] = {"test": ("multi-choice.json",)}
    prompt = "{question}\n{choices}\nPlease directly give the best option:"

    def parse(self, record: Record) -> Question:
        parts = split_question(record.text("question"))
        if parts is None:
            raise record.error("question", "expected a question and then a line for each choice")
        text, choices = parts
        answer = find_choice_by_letter(record.text("answer"), choices.texts)
        if answer is None:
            raise record.error("answer", f"{record.text('answer')!r} is not among the choices")
        return Question("", "", text, choices.texts, answer)


class CaptionMatching(_TempCompass):
    """The choices keep their labels, which vary: "Option 1:", "Sentence A:" or "Caption A:"."""

    files: ClassVar[FileNames] = {"test": ("caption_matching.json",)}
    prompt = "{question}\n{unlettered_choices}\nPlease directly give the best option:"

    def parse(self, record: Record) -> Question:
        text, *choices = map(str.strip, record.text("question").split("\n"))
        if (answer := record.text("answer")) not in choices:
            raise record.error("answer", f"{answer!r} is not among the choices")
        return Question("", "", text, tuple(choices), choices.index(answer))


class YesNo(_TempCompass):
    files: ClassVar[FileNames] = {"test": ("yes_no.json",)}
    prompt = "{question}\nPlease answer yes or no:"

    def parse(self, record: Record) -> Question:
        return Question("", "", record.text("question"), answer=record.text("answer").lower())
