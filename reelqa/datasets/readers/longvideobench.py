"""LongVideoBench: three to five choices, on videos of up to an hour with subtitles."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from string import ascii_uppercase
from typing import ClassVar, NamedTuple

from reelqa.datasets.clip_names import remove_extension
from reelqa.datasets.cues import Cue, sort_cues
from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.protocols import BenchmarkProtocol, Timeline
from reelqa.datasets.question import Question
from reelqa.datasets.rows import Record
from reelqa.datasets.submissions import JsonSubmission
from reelqa.datasets.subtitles import Subtitles
from reelqa.datasets.text_files import read_json, require_symlink_target
from reelqa.util.cue_text import normalize_whitespace
from reelqa.util.errors import ReelqaError

_GROUPS = {"duration_group": "duration", "question_category": "category", "level": "level"}
_PROMPT = (
    "Question: {question}\n{choices}\n"
    "Answer with the option's letter from the given choices directly."
)
_MIN_CUE_SECONDS = 1


class _Excerpt(NamedTuple):
    """A clip may be cut from a longer video, whose whole subtitles are in the file."""

    file: str
    start_seconds: float
    duration_seconds: float


class _ExcerptSubtitles(Subtitles):
    def __init__(self, annotations: Path, encoding: str, excerpts: Mapping[str, _Excerpt]) -> None:
        super().__init__(annotations, encoding)
        self._excerpts = {}
        if self.source_path:
            require_symlink_target(self.source_path)
            self._directory = self.source_path
            self._excerpts = {
                clip: excerpt
                for clip, excerpt in excerpts.items()
                if (self._directory / excerpt.file).exists()
            }

    def __contains__(self, clip: object) -> bool:
        return clip in self._excerpts

    def __iter__(self) -> Iterator[str]:
        return iter(self._excerpts)

    def read(self, clip: str) -> list[Cue]:
        _, offset, duration = self._excerpts[clip]
        return sort_cues(
            Cue(max(start, 0.0), max(end, 0.0), text)
            for start, end, text in self._read_shifted(clip, offset + duration)
            if max(start, end) > 0 and start < duration
        )

    def read_unclipped(self, clip: str) -> list[Cue]:
        """As the authors' loader reads them: in the file's order, and not cut to the clip."""
        return self._read_shifted(clip, self._excerpts[clip].duration_seconds)

    def _read_shifted(self, clip: str, default_end: float) -> list[Cue]:
        file, offset, _ = self._excerpts[clip]
        path = self._directory / file
        items = read_json(path, self.encoding)
        if not isinstance(items, list):
            raise ReelqaError(f"{path} must be a list of subtitles")
        cues = []
        for number, item in enumerate(items, 1):
            record = Record.from_object(item, path, f"item {number}")
            start, end, text = _parse_cue(record, default_end)
            cues.append(Cue(start - offset, end - offset, text))
        return cues


def _parse_cue(record: Record, last_second: float) -> Cue:
    """The release has two layouts. In the one with `timestamp`, an end may be null."""
    if "timestamp" not in record.fields:
        text = normalize_whitespace(record.optional_text("line"))
        return Cue(record.seconds("start"), record.seconds("end"), text)
    times = record.value("timestamp")
    if not isinstance(times, list) or len(times) != 2:
        raise record.error("timestamp", f"expected a start and an end, found {times!r:.60}")
    start = record.to_seconds("timestamp", times[0])
    end = last_second if times[1] is None else record.to_seconds("timestamp", times[1])
    return Cue(start, end, normalize_whitespace(record.optional_text("text")))


def _interleave_cues(
    cues: Sequence[Cue], frame_indices: Sequence[int], fps: float
) -> list[list[Cue]]:
    """Keep each cue that covers a frame, after the frames that precede its midpoint."""
    times = [index / fps for index in frame_indices]
    groups: list[list[Cue]] = [[] for _ in range(len(times) + 1)]
    position = 0
    for cue in cues:
        start, end, _ = cue
        midpoint = (start + end) / 2
        position = max(position, bisect_right(times, midpoint))
        if end - start < _MIN_CUE_SECONDS:
            start, end = midpoint - _MIN_CUE_SECONDS / 2, midpoint + _MIN_CUE_SECONDS / 2
        if any(start < time < end for time in times):
            groups[position].append(cue)
    return groups


class LongVideoBench(FileDataset):
    files: ClassVar[FileNames] = {"val": ("lvb_val.json",), "test": ("lvb_test_wo_gt.json",)}
    family = "longvideobench"
    reads_shards = True
    submission = JsonSubmission(ascii_uppercase)

    def get_protocol(self) -> BenchmarkProtocol:
        return BenchmarkProtocol(
            name="LongVideoBench",
            prompt=_PROMPT,
            select_frames=self._select_frames,
            select_cues=_interleave_cues,
            requires_subtitles=True,
            read_subtitles=lambda clip: self.subtitles.read_unclipped(clip),
        )

    def _select_frames(self, timeline: Timeline, question: Question, count: int) -> list[int]:
        """A whole stride from the first frame over the annotated duration, at most one a second."""
        duration = self._excerpts[question.clip].duration_seconds
        count = max(1, min(count, int(duration)))
        stride = int(duration * timeline.fps) // count
        return [stride * part for part in range(count)]

    def parse(self, record: Record) -> Question:
        choices = _read_choices(record)
        answer = None
        if record.optional_text("correct_choice") not in ("", "-1"):
            answer = record.integer("correct_choice", below=len(choices))
        groups = [f"{name}: {record.text(key)}" for key, name in _GROUPS.items() if record.has(key)]
        return Question(
            id=record.text("id"),
            clip=_get_clip_name(record),
            text=record.text("question"),
            choices=choices,
            answer=answer,
            groups=tuple(groups),
            marked_frames=tuple(map(int, record.fields.get("position") or ())),
        )

    @cached_property
    def subtitles(self) -> _ExcerptSubtitles:
        return _ExcerptSubtitles(self.folder, self.options.encoding, self._excerpts)

    @cached_property
    def _excerpts(self) -> dict[str, _Excerpt]:
        excerpts = {}
        for split in self.own_splits():
            for record in self.records(self.get_file(split)):
                excerpts[_get_clip_name(record)] = _Excerpt(
                    file=record.text("subtitle_path"),
                    start_seconds=record.seconds("starting_timestamp_for_subtitles"),
                    duration_seconds=record.seconds("duration"),
                )
        return excerpts


def _read_choices(record: Record) -> tuple[str, ...]:
    """The Hub's release has five columns, and writes N/A in those that a question does not use."""
    if "option0" not in record.fields:
        return record.get_texts("candidates")
    choices = [record.optional_text(f"option{index}") for index in range(5)]
    while choices and choices[-1] in ("", "N/A"):
        choices.pop()
    return tuple(choices)


def _get_clip_name(record: Record) -> str:
    return remove_extension(record.text("video_path"))
