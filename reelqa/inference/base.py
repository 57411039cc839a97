"""The interface between a predictor, the data that it reads and the code that scores it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from reelqa.datasets import Question
from reelqa.features.segments import FrameBatch, VideoSegment
from reelqa.inference.video_input import VideoInput
from reelqa.runs.record import Fingerprint, RunOptions
from reelqa.runs.results import SplitResult
from reelqa.runs.zero_shot_options import ServerOptions
from reelqa.store import Feature
from reelqa.streams.contexts import Contexts
from reelqa.tasks import AnswerValue, Task
from reelqa.tasks.ranking import select_candidate
from reelqa.util.errors import ReelqaError

PREDICTOR_ROLE = "predictor"
"""The key of an outside predictor among a run's `sources`, and in --code."""
MIN_LETTER_PROBABILITY = 0.1
_MAX_PRINTED_TIME_COUNT = 64
_JSON_FIELDS = ("answer", "options", "probabilities", "scores", "votes", "attention", "frame_times")


@dataclass(frozen=True)
class Prediction:
    """The output for one question. Only `value`, or the `text` of an open question, is scored."""

    value: AnswerValue | None = None
    """A choice's index, a word, a count or a box. None if the reply is still to be parsed."""
    text: str = ""
    """The reply, as the model wrote it."""
    confidence: float | None = None
    stream_values: Mapping[str, AnswerValue] = field(default_factory=dict)
    """What each stream's scores alone would predict."""

    # Counted beside a score.
    is_tied: bool = False
    is_only_reasoning: bool = False
    is_span_outside: bool = False
    is_truncated: bool = False
    """Whether the reply reached the token limit."""
    is_speech_thinned: bool = False
    """Whether only the cues near the frames were shown, because all did not fit."""
    token_usage: Mapping[str, int] = field(default_factory=dict)
    """A server's `prompt_tokens`, `completion_tokens` and `cached_tokens`."""
    letter_probability: float | None = None
    """The probability that the reply's first token is one of the choices' letters."""
    fallback_reason: str = ""
    """Why the question was answered without the prefix cache."""

    # Displayed by `ask`.
    answer: Any = None
    """The best choice, word or box, or the count."""
    options: list[Any] = field(default_factory=list)
    """The choices in their order, or the most probable words or boxes."""
    probabilities: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    votes: dict[str, list[float]] = field(default_factory=dict)
    """The probabilities from each stream's scores alone."""
    attention: list[list[list[float]]] = field(default_factory=list)
    """An image model's (glimpses, rows, columns) weights."""

    frame_times: tuple[float, ...] = ()
    """The times, in seconds, of the frames or stored rows that the model read."""

    @classmethod
    def from_scores(cls, scores: ArrayLike, question: Question) -> "Prediction":
        """Select among `question.choices` by their logits. A tie ignores their order."""
        logits = np.asarray(scores, dtype=np.float64)
        if logits.shape != (len(question.choices),):
            raise ValueError(f"scores has shape {logits.shape} for {len(question.choices)} choices")
        index, is_tied = select_candidate(logits, question, question.choices.__getitem__)
        odds = np.exp(logits - logits.max())
        probabilities = (odds / odds.sum()).tolist()
        return cls(
            index,
            question.choices[index],
            max(probabilities),
            is_tied=is_tied,
            options=list(question.choices),
            probabilities=probabilities,
        )

    @property
    def has_improbable_letters(self) -> bool:
        probability = self.letter_probability
        return probability is not None and probability < MIN_LETTER_PROBABILITY

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _JSON_FIELDS}

    def __str__(self) -> str:
        lines = [f"Answer: {self.answer}"]
        if self.options:
            columns = {"model": self.probabilities, **self.votes}
            lines.append("".join(f"{name:>11}" for name in columns))
            for row, option in enumerate(self.options):
                cells = "".join(f"{column[row]:>11.1%}" for column in columns.values())
                lines.append(f"{cells}  {option}")
        times = [f"{time:.1f}" for time in self.frame_times]
        if len(times) > _MAX_PRINTED_TIME_COUNT:
            lines.append(f"Frames: {len(times):,}, from {times[0]} to {times[-1]} s")
        elif times:
            lines.append(f"Frames at: {', '.join(times)} s")
        return "\n".join(lines)


class FeatureSource:
    """What a predictor may read about a question's clip: from a store, a file or memory."""

    task_name: str = "free"
    """The task of the questions without choices. "free" is a reply that no metric reads."""
    candidates: tuple[str, ...] = ()
    """The training answers, for a predictor that ranks them to answer an open question."""
    has_segments = False
    """Whether `get_segment` is implemented. Otherwise `get_contexts` is."""

    def get_segment(self, question: Question) -> VideoSegment:
        raise NotImplementedError

    def read_frames(self, question: Question) -> FrameBatch:
        """Return the --frame-count frames selected for the question, or none with --blind."""
        raise NotImplementedError

    def read_rows(self, question: Question) -> np.ndarray:
        """Return the rows of --feature in the question's span."""
        raise NotImplementedError

    def read_speech(self, question: Question) -> str:
        """Return one line for each subtitle or transcript cue in the question's span."""
        return self.get_segment(question).speech

    def get_frame_times(self, question: Question) -> tuple[float, ...]:
        """Return the times of the frames or rows that have been read for `question`, in seconds."""
        return ()

    def add_frame_times(
        self, questions: Sequence[Question], predictions: Sequence[Prediction]
    ) -> list[Prediction]:
        """Fill `frame_times` in the predictions whose predictor did not set it."""
        return [
            replace(
                prediction, frame_times=prediction.frame_times or self.get_frame_times(question)
            )
            for question, prediction in zip(questions, predictions, strict=True)
        ]

    def get_contexts(self) -> Contexts:
        """Return every stream of every clip."""
        raise NotImplementedError

    def embed_texts(self, feature_name: str, texts: Collection[str]) -> Feature:
        """Return a text feature that contains `texts`."""
        raise NotImplementedError


@dataclass
class SplitPlan:
    """The questions of one split that will be scored, and where their inputs come from."""

    split: str
    task: Task
    questions: list[Question]
    source: FeatureSource
    fingerprint: Fingerprint
    """Hashes of all that the predictor reads, with the `count` and `skipped` question counts."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """Reported beside the score. Each key completes "12 ..."."""
    protocol: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The `name` of the benchmark's published protocol, and the run's `departures` from it."""
    uses_spans: bool = False
    """Whether the inputs are cut to each question's annotated span."""
    marked_spans: Mapping[str, Sequence[tuple[float, float]]] = field(default_factory=dict)
    """By question id: the intervals, in seconds, that hold the answer. No predictor reads them."""


def require_spans_inside(outside_count: int, span_count: int, split: str) -> None:
    """A few spans outside their clips are counted. Most of them indicate another unit."""
    if 2 * outside_count > span_count:
        raise ReelqaError(
            f"{outside_count:,} of {span_count:,} checked spans of the {split} questions start "
            "after their clip has ended. Spans are in seconds from the clip's start, not in "
            "frames or milliseconds; correct them, or use whole clips with --no-timestamps"
        )


class Predictor:
    """A model that answers questions. `ask`, `evaluate`, `zero-shot` and validation all use one.

    A model that reelqa does not train subclasses `ZeroShotPredictor` and writes only `predict`.
    """

    fitted_splits: tuple[str, ...] = ()
    """The splits that the weights were trained or selected on."""

    def predict(self, questions: Sequence[Question], source: FeatureSource) -> list[Prediction]:
        """Return one prediction for each question, in order."""
        raise NotImplementedError

    def check_question(self, question: Question) -> None:
        """Raise ReelqaError for a question that the model cannot take, without reading a clip."""

    def use_server(self, server: ServerOptions) -> None:
        """Name the server of a run's served model. The run itself never does."""
        raise ReelqaError("this run's model is not served, so it takes no --base-url")

    def open_clip(self, video: VideoInput) -> FeatureSource:
        """Validate the arguments of `ask`, and return a source that reads the clip lazily."""
        raise NotImplementedError

    def plan_split(self, options: RunOptions, split: str) -> SplitPlan:
        """Locate and fingerprint a split's inputs. Raise if they do not suit the model."""
        raise NotImplementedError

    def predict_split(self, plan: SplitPlan) -> list[Prediction]:
        """Answer a whole split. Questions that are skipped are removed from `plan`."""
        return self.predict(plan.questions, plan.source)

    def count_adjustments(self, plan: SplitPlan) -> Mapping[str, int]:
        """Count the questions whose inputs were truncated or otherwise changed."""
        return {}

    def is_archived(self, result: SplitResult, options: RunOptions, split: str) -> bool:
        """Return whether `result` must stand, because the run was copied without its data."""
        return False

    def save_result(self, plan: SplitPlan, result: SplitResult, *, is_run_data: bool) -> None:
        """Store `result` in the predictor's run. Reports show it only if `is_run_data`."""
        raise NotImplementedError

    def close(self) -> None:
        """Release loading processes and locks."""
