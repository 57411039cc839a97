"""How a benchmark's published scores were obtained: its prompt, frames and use of speech."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reelqa.datasets.question import Question
from reelqa.util.cue_text import Cue


class Timeline(NamedTuple):
    """A clip as evaluation scripts see it, which count frames at an average rate."""

    frame_count: int
    fps: float
    is_directory: bool = False


FrameRule = Callable[[Timeline, Question, int], list[int]]
"""Returns the indices, in order, of at most the given number of frames."""
CueRule = Callable[[Sequence[Cue], Sequence[int], float], list[list[Cue]]]
"""Given the cues, the frames' indices and their rate, returns the cues to show. One list follows
all the frames. One list more than there are frames is interleaved with them."""


def select_endpoint_frames(timeline: Timeline, question: Question, count: int) -> list[int]:
    """Evenly spaced from the first frame to the last, as lmms-eval samples by default."""
    count = min(count, timeline.frame_count)
    return np.linspace(0, timeline.frame_count - 1, count, dtype=int).tolist()


def select_midpoint_frames(timeline: Timeline, question: Question, count: int) -> list[int]:
    """The middle of each equal part of the span, with MVBench's rounding."""
    first_number = int(timeline.is_directory)  # its script numbers a directory's files from 1
    start, end = first_number, timeline.frame_count - 1 + first_number
    if question.span:
        start = max(start, round(question.span[0] * timeline.fps))
        end = min(end, round(question.span[1] * timeline.fps))
    step = (end - start) / count
    return [int(start + step / 2 + round(step * part)) - first_number for part in range(count)]


@dataclass(frozen=True, kw_only=True)
class BenchmarkProtocol:
    """Every protocol decodes greedily and reads the answer from the model's reply."""

    name: str
    prompt: str
    """A template, as for --prompt."""
    select_frames: FrameRule = select_endpoint_frames
    select_cues: CueRule | None = None
    """None if the benchmark has no setting with speech."""
    requires_subtitles: bool = False
    """Whether the main setting shows the subtitles. Otherwise they are shown on request."""
    speech_prompt: str | None = None
    """Replaces `prompt` when speech is shown."""
    speech_template: str = "{}\n"
    """The speech with its heading, unless it is interleaved."""
    read_subtitles: Callable[[str], Sequence[Cue]] | None = None
    """Reads the cues of a subtitled clip, if `select_cues` needs other ones than the dataset's."""

    def get_prompt(self, *, has_speech: bool) -> str:
        return self.speech_prompt if has_speech and self.speech_prompt else self.prompt
