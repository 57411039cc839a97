"""Video-MME: four-way choice on short, medium and long videos. It has only a test split."""

from collections.abc import Sequence
from typing import ClassVar

from reelqa.datasets.answers import find_choice_by_letter, remove_choice_labels
from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.protocols import BenchmarkProtocol
from reelqa.datasets.question import Question
from reelqa.datasets.rows import Record
from reelqa.util.cue_text import Cue

_GROUPS = {
    "duration": "duration",
    "domain": "domain",
    "sub_category": "subject",
    "task_type": "task",
}
_PROMPT = (
    "Select the best answer to the following multiple-choice question based on the video. Respond "
    "with only the letter (A, B, C, or D) of the correct option.\n{question}\n{choices}\n"
    "The best answer is:"
)


def _select_displayed_cues(
    cues: Sequence[Cue], frame_indices: Sequence[int], fps: float
) -> list[list[Cue]]:
    """The cues that are on screen in each sampled frame, once each."""
    displayed = [
        cue
        for index in frame_indices
        for cue in cues
        if int(cue.start_seconds * fps) <= index < int(cue.end_seconds * fps)
    ]
    return [list(dict.fromkeys(displayed))]


class VideoMME(FileDataset):
    files: ClassVar[FileNames] = {
        "test": ("test-00000-of-00001.parquet", "videomme.parquet", "videomme.json")
    }
    family = "video-mme"
    reads_shards = True

    def get_protocol(self) -> BenchmarkProtocol:
        return BenchmarkProtocol(
            name="Video-MME",
            prompt=_PROMPT,
            select_cues=_select_displayed_cues,
            speech_prompt=_PROMPT.replace("the video.", "the video and the subtitles."),
            speech_template="This video's subtitles are listed below: \n{}\n",
        )

    def parse(self, record: Record) -> Question:
        choices = remove_choice_labels(record.get_texts("options"))
        letter = record.text("answer")
        answer = find_choice_by_letter(letter, choices)
        if answer is None:
            raise record.error("answer", f"expected the letter of an option, found {letter!r:.60}")
        return Question(
            id=record.text("question_id"),
            clip=record.text("videoid"),  # YouTube's id, which names the video and subtitle files
            text=record.text("question"),
            choices=choices,
            answer=answer,
            groups=tuple(f"{name}: {record.text(field)}" for field, name in _GROUPS.items()),
        )
