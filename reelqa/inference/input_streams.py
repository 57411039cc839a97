"""Resolve the stored rows, speech and task that a zero-shot predictor reads from a dataset."""

from functools import cached_property

from reelqa.datasets import Dataset
from reelqa.inference.joint_space import describe_missing_rows, find_joint_feature
from reelqa.inference.segment_sources import TRANSCRIPT
from reelqa.inference.zero_shot import PredictorSpec
from reelqa.runs.zero_shot_options import (
    DEFAULT_FRAME_COUNT,
    ZeroShotOptions,
)
from reelqa.store import Feature, Store
from reelqa.streams.contexts import Contexts
from reelqa.streams.kinds import SUBTITLES
from reelqa.tasks import Task, open_task
from reelqa.util.errors import ReelqaError
from reelqa.util.registry import is_external

ROWS = "rows"
_SELECTION_ROWS = "image-text rows"


class InputStreams:
    """Each stream is opened on first use, and raises if the options or the store cannot give it."""

    def __init__(
        self, spec: PredictorSpec, options: ZeroShotOptions, dataset: Dataset, store: Store | None
    ) -> None:
        self.spec = spec
        self.predictor = spec.build()
        self.options = options
        self.dataset = dataset
        self.store = store
        self.has_selector = options.frame_selection != "uniform"

    @cached_property
    def rows(self) -> Feature | None:
        if self.options.blind:
            return None
        feature = self.predictor.select_rows(self.options, self.store)
        if feature is not None and self.options.frame_size:
            raise ReelqaError("--frame-size cannot change stored rows; give --clips, not --store")
        return feature

    @cached_property
    def selection_rows(self) -> Feature | None:
        """The image-text rows for the selector. An outside selector may need none."""
        if not self.has_selector:
            return None
        options = self.options
        frame_count = options.frame_count or DEFAULT_FRAME_COUNT
        feature = find_joint_feature(self.store, options.feature, frame_count)
        if feature is None and not is_external(options.frame_selection):
            raise ReelqaError(describe_missing_rows(options.store, options.clips))
        return feature

    @cached_property
    def speech(self) -> str:
        """The stream of speech that the predictor reads, or "none"."""
        requested = self.options.speech
        if self.options.blind or not self.predictor.reads_speech:
            if requested not in (None, "none"):
                reader = "a blind model" if self.options.blind else self.predictor.name
                raise ReelqaError(f"{reader} reads no {requested}; omit --speech")
            return "none"
        has_subtitles = bool(self.dataset.subtitles.source_path)
        if requested == SUBTITLES and not has_subtitles:
            raise ReelqaError(f"{self.dataset.folder} holds no subtitles; omit --speech")
        return requested or (SUBTITLES if has_subtitles else "none")

    @cached_property
    def contexts(self) -> Contexts:
        features = {}
        if self.rows is not None:
            features[ROWS] = self.rows
        elif self.dataset.span_in_rows and not self.options.blind:
            features[ROWS] = self._open_feature(self.options.feature, "spans that count rows need")
        if self.speech == TRANSCRIPT:
            features[TRANSCRIPT] = self._open_feature(TRANSCRIPT, "--speech transcript needs")
        if self.selection_rows is not None and not is_external(self.options.frame_selection):
            features[_SELECTION_ROWS] = self.selection_rows
        return Contexts(
            features,
            self.dataset.subtitles if self.speech == SUBTITLES else None,
            timestamps=not (self.options.no_timestamps or self.has_selector),
            span_in_rows=self.dataset.span_in_rows,
        )

    def _open_feature(self, name: str, requirement: str) -> Feature:
        if self.store is None:
            raise ReelqaError(f"{requirement} a --store that holds {name}")
        return self.store[name]

    def open_task(self, split: str) -> tuple[Task, tuple[str, ...]]:
        """Return the split's task, and the candidates for its open answers."""
        options = self.options
        task = open_task(self.dataset, self.dataset.load(split)[0])
        self.predictor.get_prompt(task.name)
        if task.name == "choice":
            return task, ()
        if options.rotate or options.scoring == "reply":
            raise ReelqaError("these questions have no choices, so omit --rotate and --scoring")
        if not self.predictor.ranks_training_answers:
            return task, ()
        if "train" not in self.dataset.splits():
            raise ReelqaError(
                f"{self.predictor.name} selects an open answer among the training answers, and "
                f"{self.dataset.folder} has no train split; use a generative model"
            )
        return task, tuple(task.classes_of(self.dataset.load("train")))
