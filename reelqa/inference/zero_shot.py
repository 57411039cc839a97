"""The base class of predictors that reelqa does not train, and how one is found by name."""

import gc
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, ClassVar, NamedTuple

from reelqa.cluster import Pool
from reelqa.datasets import Question
from reelqa.extract.worker_files import localize_weights
from reelqa.features.deferred import transformers
from reelqa.features.hub import Repository
from reelqa.features.input_conventions import match_recorded_conventions
from reelqa.features.segments import VideoSegment
from reelqa.features.weights import UNKNOWN_LICENCE, Weights, is_joint
from reelqa.inference.base import MIN_LETTER_PROBABILITY, PREDICTOR_ROLE, Prediction, Predictor
from reelqa.inference.segment_sources import TRANSCRIPT, ClipSource, DatasetSource
from reelqa.inference.video_input import VideoInput
from reelqa.runs.run import Run
from reelqa.runs.zero_shot_options import (
    AnswerOptions,
    Precision,
    Scoring,
    ServerOptions,
    ZeroShotOptions,
)
from reelqa.store import Feature, Source, Store, open_store
from reelqa.streams.kinds import SUBTITLES
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import Location
from reelqa.util.registry import (
    Registry,
    hash_source_code,
    is_external,
    require_unchanged_code,
    to_absolute_name,
)

WEIGHTS_HINT = "its directory's path"
SERVED = "served"
"""The name of the served predictor, and the input convention by which a record names it."""

WorkerSetup = Callable[[Any], AbstractContextManager[None]]
"""Configures a worker's predictor for the duration of one task."""


class UnusableRepliesError(ReelqaError):
    """Most replies hold no answer under the scoring options."""


@dataclass(frozen=True)
class PredictorSpec:
    """All that a worker needs in order to build a predictor."""

    name: str
    """A key of PREDICTORS, or FILE.py:Class."""
    weights: Weights
    """For an outside predictor, its name and the hash of its source."""
    options: AnswerOptions
    input_conventions: tuple[str, ...] = ()
    """Model-specific changes to the inputs, such as lower case. Cached replies depend on them."""
    server: ServerOptions = field(default_factory=ServerOptions)

    def for_run(self, run: Run) -> "PredictorSpec":
        """Keep the inputs that `run` began with, where their default has since changed."""
        conventions = match_recorded_conventions(
            self.input_conventions, run.record.input_conventions
        )
        return replace(self, input_conventions=conventions)

    def build(self) -> "ZeroShotPredictor":
        return PREDICTORS[self.name](self)


class SegmentBatch(NamedTuple):
    segment: VideoSegment
    questions: Sequence[Question]


@dataclass(frozen=True)
class Workload:
    """The questions of a split that are about to be sent to the workers."""

    pending: Sequence[SegmentBatch]
    all_batches: Sequence[SegmentBatch]
    """Also those whose predictions are cached."""
    source: DatasetSource
    store: Location | None
    name_conflicts: Mapping[str, Source]
    """By clip name: a different file that `store` records under that name."""
    is_new_run: bool


class ZeroShotPredictor(Predictor):
    """A pretrained model. Subclass it, write `predict`, and name it as FILE.py:Class.

    Instances are also built only to plan a run, so load a network in a cached property.
    """

    reads_speech: ClassVar[bool] = False
    """Whether `source.read_speech` gives subtitles or a transcript."""
    reads_rows: ClassVar[bool] = False
    """Whether `source.read_rows` gives a stored feature, in which case no clip is decoded."""
    ranks_training_answers: ClassVar[bool] = False
    """Whether an open question is answered from `source.candidates`."""
    follows_protocol: ClassVar[bool] = False
    """Whether a benchmark's published protocol sets the prompt, frames, speech and scoring."""
    default_scoring: ClassVar[Scoring] = "letters"
    batch_size: ClassVar[int] = 100
    """The maximum number of questions in a call of `predict`. All are about one segment."""

    def __init__(self, spec: PredictorSpec) -> None:
        self.spec = spec
        self.options = replace(spec.options, scoring=spec.options.scoring or self.default_scoring)
        self.name = Path(spec.weights.source).name

    @classmethod
    def select_precision(cls, source: str, revision: str, has_remote_gpu: bool) -> Precision:
        """Return the value of --precision auto."""
        return "float32"

    @classmethod
    def fetch_checkpoint(
        cls, source: str, revision: str, options: AnswerOptions, local_copy_count: int
    ) -> tuple[Weights, tuple[str, ...]]:
        """Validate `options`, and return the weights and their input conventions."""
        return Weights(source, source, hash_source_code(source), UNKNOWN_LICENCE), ()

    def load_model(self) -> None:
        """Load the model before a worker's first question, so that a failure stops the run."""

    def get_max_segment_count(self) -> int:
        """Return how many segments' questions a worker may pass to one call of `predict`."""
        return 1

    def needs_several_gpus(self) -> bool:
        """Return whether one copy of the model must be spread over this machine's GPUs."""
        return False

    def prefetch(self, segments: Sequence[VideoSegment]) -> AbstractContextManager[None]:
        """Return a context for a worker's task, which asks about `segments` in this order."""
        return nullcontext()

    def get_prompt(self, task_name: str) -> str | None:
        """Return the prompt template, a part of a run's identity. Raise for an unsuited task."""
        return self.options.prompt

    def describe_scoring(self, task_name: str) -> str | None:
        """Return a word for the run's label."""
        return None

    def select_rows(self, options: ZeroShotOptions, store: Store | None) -> Feature | None:
        """Return the stored feature that is read instead of the clips, if any."""
        if not self.reads_rows:
            return None
        if store is None:
            raise ReelqaError(f"{self.name} reads stored rows; give --store")
        return store[options.feature]

    def check_workload(self, workload: Workload) -> None:
        """Raise for what would fail during the run, without loading the weights."""

    def start_workers(
        self, workload: Workload, pool: Pool, stack: ExitStack
    ) -> tuple[WorkerSetup | None, dict[str, Any]]:
        """Return the workers' setup and new fields for the run's record. `stack` spans the run."""
        return None, {}

    def open_clip(self, video: VideoInput, run: Run | None = None) -> ClipSource:
        """Open a clip. With `run`, its speech and rows are computed as the run's store's were."""
        if video.boxes:
            raise ReelqaError(f"{self.name} cannot select a box, so it takes no --boxes")
        if (video.subtitles or video.transcribe) and (self.options.blind or not self.reads_speech):
            reader = "a blind model" if self.options.blind else self.name
            raise ReelqaError(f"{reader} reads neither subtitles nor a transcript")
        if video.subtitles and video.transcribe:
            raise ReelqaError("give --subtitles or --transcribe, not both")
        video.require_span_inside(self.options.effective_folder_fps)

        recorded_options = run.record.option_values if run else {}
        speech = recorded_options.get("speech")
        subtitles = []
        if video.subtitles or speech == SUBTITLES:
            subtitles = video.read_subtitles(run.path if run else self.name)
        records = {}
        if run and speech == TRANSCRIPT and not video.subtitles:
            # A released run has no copy of the record.
            records[TRANSCRIPT] = (
                run.record.features.get(TRANSCRIPT)
                or open_store(recorded_options["store"])[TRANSCRIPT].record
            )
        rows_name = None
        if self.reads_rows and not self.options.blind:
            if run is None:
                raise ReelqaError(f"{self.name} reads stored rows, so ask a zero-shot run of it")
            rows_name = recorded_options["feature"]
            records[rows_name] = run.record.features[rows_name]
        if unknown_names := video.moved_extractors.keys() - {TRANSCRIPT, *records}:
            raise ReelqaError(
                f"--weights names {', '.join(sorted(unknown_names))}, which {self.name} does not "
                "read; it takes transcript=WHISPER"
            )
        return ClipSource(self.options, video, subtitles, records, rows_name)


PREDICTORS: Registry[type[ZeroShotPredictor]] = Registry(
    PREDICTOR_ROLE,
    {
        "generative": "reelqa.inference.generative:GenerativePredictor",
        "dual-encoder": "reelqa.inference.dual_encoder:DualEncoderPredictor",
        SERVED: "reelqa.inference.served:ServedPredictor",
    },
    base="reelqa.inference:ZeroShotPredictor",
)


def is_outside_predictor(source: str) -> bool:
    """A model's directory may have a colon in its path too."""
    return is_external(source) and not Path(source).expanduser().exists()


def resolve_model(source: str, revision: str, server: ServerOptions) -> tuple[str, str]:
    """Return the predictor's name, and `source` with any path made absolute."""
    if server.base_url:
        return SERVED, source
    if is_outside_predictor(source):
        source = to_absolute_name(source)
        return source, source
    repository = Repository(source, WEIGHTS_HINT, revision)
    if not repository.on_hub:
        if repository.is_one_file:
            raise ReelqaError(f"{source} is neither a model's directory nor a Hugging Face name")
        source = str(Path(source).expanduser().absolute())
    return _select_predictor_name(source, repository.load_config()), source


def find_predictor(
    source: str,
    options: AnswerOptions,
    revision: str = "",
    local_copy_count: int = 1,
    *,
    has_remote_gpu: bool = False,
    server: ServerOptions | None = None,
) -> PredictorSpec:
    """Resolve a hub name, a directory or FILE.py:Class, and download the weights if needed.

    `local_copy_count` is the number of processes on this machine that will load them. With a
    `server`, `source` is the name by which that knows the model.
    """
    server = server or ServerOptions()
    name, source = resolve_model(source, revision, server)
    if options.precision == "auto":
        precision = PREDICTORS[name].select_precision(source, revision, has_remote_gpu)
        options = replace(options, precision=precision)
    weights, conventions = PREDICTORS[name].fetch_checkpoint(
        source, revision, options, local_copy_count
    )
    return PredictorSpec(name, weights, options, conventions, server)


def _select_predictor_name(source: str, config: Mapping[str, Any]) -> str:
    model_type = config.get("model_type", "")
    if model_type not in transformers.CONFIG_MAPPING:
        raise ReelqaError(
            f"{source} is not a model that transformers {transformers.__version__} holds, and "
            "reelqa never runs code from a model's own repository"
        )
    if transformers.CONFIG_MAPPING[model_type] in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return "generative"
    if is_joint(config):
        return "dual-encoder"
    raise ReelqaError(
        f"{source} is a {model_type} model; name an image-text-to-text model such as SmolVLM, "
        "or a joint encoder such as SigLIP"
    )


def reject_options(options: AnswerOptions, names: Collection[str], model_description: str) -> None:
    """Raise if any of the options in `names` is not at its default."""
    flags = [f"--{name.replace('_', '-')}" for name in options.get_overrides() if name in names]
    if flags:
        raise ReelqaError(f"{model_description}, which takes no {' or '.join(flags)}")


def require_usable_replies(model_name: str, predictions: Collection[Prediction]) -> None:
    """Raise if a score would come from tokens that are not the model's answer."""
    if 2 * sum(prediction.has_improbable_letters for prediction in predictions) > len(predictions):
        probability = median(prediction.letter_probability or 0.0 for prediction in predictions)
        raise UnusableRepliesError(
            f"{model_name} gives the choices' letters only {probability:.1%} of the first token's "
            f"probability, and --scoring letters needs {MIN_LETTER_PROBABILITY:.0%}; use "
            "--scoring reply, with --max-new-tokens large enough for any reasoning"
        )
    if 2 * sum(prediction.is_only_reasoning for prediction in predictions) > len(predictions):
        raise UnusableRepliesError(
            f"{model_name} is still reasoning when its reply reaches the token limit; increase "
            "--max-new-tokens"
        )


_worker_predictors: dict[PredictorSpec, ZeroShotPredictor] = {}


def load_worker_predictor(spec: PredictorSpec) -> ZeroShotPredictor:
    """Load a predictor once for each process, after releasing any other."""
    if spec not in _worker_predictors:
        release_worker_predictor()
        if is_external(spec.name):
            require_unchanged_code(spec.name, spec.weights.sha256, since="this run began")
            predictor = spec.build()
        else:
            predictor = replace(spec, weights=localize_weights(spec.weights)).build()
        predictor.load_model()
        _worker_predictors[spec] = predictor
    return _worker_predictors[spec]


def release_worker_predictor() -> None:
    _worker_predictors.clear()
    gc.collect()
