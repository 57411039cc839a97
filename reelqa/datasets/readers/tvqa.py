"""TVQA and TVQA+."""

import json
import math
import zipfile
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from reelqa.datasets.cues import Cue, TVQACue, UnknownSpeakerCue
from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.question import SPLITS, Question
from reelqa.datasets.rows import Record
from reelqa.datasets.submissions import Submission, SubmissionContent
from reelqa.datasets.subtitles import Subtitles

_CHOICES = ("a0", "a1", "a2", "a3", "a4")


class _ZipSubmission(Submission):
    splits = ("val", "test")
    required_fields = ("model_name", "author")

    def write(self, path: Path, content: SubmissionContent) -> None:
        meta = {**asdict(content.metadata), "is_ensemble": False, "with_ts": content.used_spans}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("meta.json", json.dumps(meta))
            archive.writestr("prediction_val.json", json.dumps(content.predictions["val"]))
            archive.writestr("prediction_test_public.json", json.dumps(content.predictions["test"]))

    def is_submission_file(self, path: Path) -> bool:
        with zipfile.ZipFile(path) as archive:
            return len(archive.namelist()) == 3 and "prediction_val.json" in archive.namelist()


class _TVQASubtitles(Subtitles):
    """The authors' code gives the speaker UNKNAME to each SRT cue that does not start with "("."""

    def read_file(self, path: Path) -> list[Cue]:
        cues = super().read_file(path)
        return [_convert_cue(cue, has_speaker=cue.text.startswith("(")) for cue in cues]

    def create_cue(self, start_seconds: float, end_seconds: float, raw_text: str) -> Cue:
        # The released JSONL has a space for each parenthesis: "(Ann:)Hi" is " Ann : Hi".
        cue = super().create_cue(start_seconds, end_seconds, raw_text)
        return _convert_cue(cue, has_speaker=raw_text.startswith((" ", "(")))


def _convert_cue(cue: Cue, *, has_speaker: bool) -> Cue:
    return TVQACue(*cue) if has_speaker else UnknownSpeakerCue(*cue)


class TVQAPlus(FileDataset):
    files: ClassVar[FileNames] = {split: (f"tvqa_plus_{split}.json",) for split in SPLITS}
    fields = ("qid", "vid_name", "q", *_CHOICES)
    family = "tvqa"
    reads_shards = True
    min_word_count = 2

    @cached_property
    def subtitles(self) -> Subtitles:
        return _TVQASubtitles(self.folder, self.options.encoding)

    def parse(self, record: Record) -> Question:
        return Question(
            id=str(record.integer("qid")),
            clip=record.text("vid_name"),
            text=record.text("q"),
            choices=tuple([record.text(field, blank=True) for field in _CHOICES]),
            answer=record.integer("answer_idx", below=5) if record.has("answer_idx") else None,
            span=_parse_span(record) if record.has("ts") else None,
            groups=(record.text("show_name"),) if record.has("show_name") else (),
        )


class TVQA(TVQAPlus):
    files: ClassVar[FileNames] = {
        "train": ("tvqa_train.jsonl",),
        "val": ("tvqa_val.jsonl",),
        "test": ("tvqa_test_public.jsonl",),
    }
    submission = _ZipSubmission()


def _parse_span(record: Record) -> tuple[float, float] | None:
    """TVQA writes "26.2-34.4" or "NaN-NaN", and TVQA+ writes two numbers."""
    value = record.value("ts")
    bounds = value.replace("\N{EN DASH}", "-").split("-") if isinstance(value, str) else value
    try:
        start, end = map(float, bounds)
    except (TypeError, ValueError):
        raise record.error("ts", f"expected seconds such as 26.2-34.4, found {value!r}") from None
    return (start, end) if math.isfinite(start + end) else None
