"""What a user can set for a training run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from reelqa.datasets import DatasetOptions
from reelqa.models import MODELS, is_pretrained_name
from reelqa.runs.options import CODE_ROLES, ComponentSpec, parse_component
from reelqa.runs.zero_shot_options import to_absolute_input
from reelqa.streams.kinds import normalize_stream_names
from reelqa.tasks.metrics import SelectionMetric
from reelqa.util.component_options import format_pairs, option, parse_pairs
from reelqa.util.errors import ReelqaError, require_positive
from reelqa.util.object_storage import Location, parse_location
from reelqa.util.registry import to_absolute_name

MODEL_SHORTHANDS = ("width", "slots", "glimpses", "hidden_scorer", "dcca_weight")
"""Flags that set the model's option of the same name, if it has one."""

_POSITIVE = (
    *("epochs", "patience", "validate_every", "batch_size", "accumulate", "learning_rate"),
    *("width", "fusion_dim", "slots", "max_rows", "max_regions", "max_tokens"),
    *("frame_count", "frame_size", "folder_fps", "max_new_tokens"),
)
_NON_NEGATIVE = (
    *("seed", "weight_decay", "warmup_epochs", "clip_norm", "label_smoothing", "average_epochs"),
    *("glimpses", "dcca_weight", "checkpoint_seconds"),
)
_PAPER_MODELS = {
    **dict.fromkeys(("tvqa", "tvqa-plus"), "tvqa"),
    **dict.fromkeys(("tgif-action", "tgif-transition", "tgif-count", "tgif-frameqa"), "hme"),
    **dict.fromkeys(("msvd-qa", "msrvtt-qa", "youtube2text-qa", "egovqa"), "hme"),
    **dict.fromkeys(("vqa-v1", "vqa-v2", "visual-genome", "visual7w"), "image-qa"),
    "flickr30k-entities": "grounding",
}


def get_default_model(dataset: str) -> str:
    """The model that the papers trained on `dataset`, or else the transformer."""
    return _PAPER_MODELS.get(dataset, "transformer")


def _to_absolute_model(name: str) -> str:
    directory = Path(name).expanduser()
    if is_pretrained_name(name) and directory.is_dir():
        return str(directory.absolute())
    return to_absolute_name(name)


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """How the model's inputs are read and truncated."""

    word_vectors: str | None = None
    """A transformers text encoder whose input embeddings give the transformer frozen word vectors,
    or none. Default: sentence-transformers/all-MiniLM-L6-v2 where the model gains from it."""
    joint_text: bool | None = None
    """Give the model the image-text embeddings of the answers. Default: if it can use them."""
    no_timestamps: bool = False
    """Ignore the questions' spans, and use whole clips."""
    extra_data: Path | None = option(None, is_input_path=True)
    """A directory with Visual Genome's questions, to add to VQA's for training."""
    rename: tuple[str, ...] = option((), affects_identity=False)
    """Read features stored under other names, such as frames=frames-vit."""
    max_rows: int | None = None
    """Longer spans are thinned to this many rows."""
    max_regions: int | None = None
    """Regions for each question, by falling score; for grounding, proposals."""
    max_tokens: int | None = None
    """Longer texts are cut to this many tokens."""
    thinning: Literal["even", "first", "egovqa"] | None = None
    """Which rows of a long span to keep. The original TVQA code keeps the first."""
    unit_rows: bool | None = None
    """Scale each feature row to length 1."""


@dataclass(frozen=True, kw_only=True)
class FineTuningOptions:
    """What a pretrained --model is shown. They mean the same as in zero-shot."""

    clips: tuple[Location, ...] = option((), affects_identity=False, is_input_path=True)
    """Videos, images, frame directories, trees of those, or @LIST_FILE. Default: the store's."""
    relative_names: bool = option(False, affects_identity=False)
    """Name the clips by their paths below each input, as extract's flag does."""
    frame_count: int | None = None
    """Frames to show. Default: 8."""
    frame_selection: str = "uniform"
    """uniform, query, or a selector of your own as FILE.py:Class."""
    feature: str = option("frames", affects_identity=False)
    """Which of the store's features holds the image-text rows for --frame-selection."""
    frames_as: Literal["video", "images"] | None = None
    """How the model gets the frames. Default: video, if it takes video."""
    frame_size: int | None = None
    """First shrink each frame until its longer side has at most this many pixels."""
    folder_fps: float | None = None
    """The frame rate of a frame directory. Default: the rate that --store records, or 3."""
    processor_options: tuple[str, ...] = ()
    """For the model's processor, as NAME=VALUE, such as do_image_splitting=false."""
    speech: Literal["subtitles", "transcript", "none"] | None = None
    """What the model reads of the speech. Default: the subtitles, if there are any."""
    prompt: str | None = None
    """A custom template, with {question} and {choices}."""
    max_new_tokens: int | None = None
    """The longest reply. Default: 16, or more if a training answer needs it."""


@dataclass(frozen=True, kw_only=True)
class OptimizationOptions:
    """How the weights are initialized, updated and selected."""

    patience: int | None = option(None, resumable=True)
    """Stop after this many epochs without a new best validation score."""
    keep: Literal["best", "last"] | None = None
    """Which weights to keep: those with the best validation score, or those of the last epoch."""
    select_metric: SelectionMetric = "accuracy"
    """The validation score that selects checkpoints, learning rates and the probe's penalties."""
    balance_classes: bool = False
    """Weight each question's loss so that every class of answer has the same total weight."""
    validate_every: int | None = None
    """Questions between validations. Each epoch also ends with one."""
    batch_size: int | None = None
    """Questions for each update, over all processes."""
    optimizer: Literal["adamw", "adam", "radam"] | None = None
    learning_rate: float | None = None
    """The peak rate, reached after the warm-up."""
    weight_decay: float | None = None
    """Decoupled from the gradient in adamw and radam, and added to it in adam."""
    schedule: Literal["constant", "cosine", "linear"] | None = None
    """How the learning rate falls after the warm-up. cosine and linear reach 0 at --epochs."""
    warmup_epochs: float | None = None
    """Raise the learning rate from 0 over this many epochs, such as 0.5."""
    clip_norm: float | None = None
    """Scale down any gradient whose norm is larger than this. 0 does not clip."""
    label_smoothing: float | None = None
    """The fraction of each target that is spread over all candidates, such as 0.1."""
    average_epochs: float | None = None
    """Score and keep a moving average of the weights over about this many epochs. 0 does not."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 on a GPU that has it, fp16 on other GPUs, and fp32 on a CPU."""
    init_from: Path | None = option(None, is_input_path=True)
    """Start from the kept weights of another run."""


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """Memory, logging and checkpoints. These may change when a run resumes."""

    accumulate: int = option(1, affects_identity=False)
    """Split each batch into this many micro-batches, to save memory."""
    trackers: tuple[str, ...] = option(("tensorboard",), affects_identity=False)
    """Where to log: any of accelerate's trackers, such as wandb or mlflow, or none."""
    checkpoint_seconds: float = option(300, affects_identity=False)
    """The maximum time between checkpoints."""


@dataclass(frozen=True, kw_only=True)
class ShorthandOptions:
    """Flags that set an option of the model or the operator, if it has that option."""

    width: int | None = None
    """Short for --model-options width=N."""
    fusion_dim: int | None = None
    """Short for --fusion-options hidden_dim=N."""
    slots: int | None = None
    """Short for hme's option: the slots in each of its memories."""
    glimpses: int | None = None
    """Short for image-qa's option: its attention maps over the grid. With 0 it reads frames."""
    hidden_scorer: bool = False
    """Short for tvqa's option: score through a hidden layer of 500."""
    dcca_weight: float | None = None
    """Short for tvqa's option: the weight of dcca's correlation loss."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions(
    InputOptions,
    FineTuningOptions,
    OptimizationOptions,
    RuntimeOptions,
    ShorthandOptions,
    DatasetOptions,
):
    """The options of `reelqa train`. One that is None takes the model's default for the data."""

    store: Location | None = option(None, affects_identity=False, is_input_path=True)
    """The feature store. Only blind runs with learned text can do without."""
    model: str = ""
    """transformer, linear, tvqa, dual-stream, hme, image-qa, grounding, or your FILE.py:Class.
    An image-text-to-text model's Hugging Face name or directory fine-tunes it with LoRA.
    Default: the model of the dataset's paper, or else transformer."""
    model_options: tuple[str, ...] = ()
    """The model's own options, as NAME=VALUE."""
    fusion: str = "concat"
    """concat, mcb, mlb, mfb, mfh, tucker, mutan, blocktucker, block, linearsum, concatmlp, or your
    own as FILE.py:Class. tvqa also has no-question and dcca, and image models sum and product."""
    fusion_options: tuple[str, ...] = ()
    """The operator's own options, as NAME=VALUE, such as rank=5."""
    streams: tuple[str, ...] = ()
    """Any stored features, and subtitles. The letters S, T, V, I, R, M and G stand for subtitles,
    transcript, concepts, frames, regions, motion and grid. Default: the model's choice."""
    text: str | None = None
    """glove, bert, another stored text feature, or learned. Default: glove or bert if stored."""
    blind: bool = False
    """Show the model the question and its choices only."""
    skip_missing: bool = False
    """Skip questions whose clip has no features. Their count is reported with every score."""
    seed: int = 0
    """Fixes the starting weights, the order of the batches and every random draw."""
    epochs: int | None = option(None, resumable=True)
    """The maximum number of passes over the training questions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model:
            MODELS.require_known(self.model)
        require_positive(**{name: getattr(self, name) for name in _POSITIVE})
        for name in _NON_NEGATIVE:
            value = getattr(self, name)
            if value is not None and not 0 <= value < float("inf"):
                raise ReelqaError(f"{name} must be 0 or more, not {value}")
        if (self.label_smoothing or 0) >= 1:
            raise ReelqaError(f"label_smoothing must be below 1, not {self.label_smoothing}")
        for name, value in self._get_canonical_values().items():
            object.__setattr__(self, name, value)

    def _get_canonical_values(self) -> dict[str, object]:
        """One spelling for each value, so that equal options compare equal."""
        paths = {"init_from": self.init_from, "extra_data": self.extra_data}
        return {
            **{name: Path(path).absolute() for name, path in paths.items() if path is not None},
            "store": self.store and parse_location(self.store).absolute(),
            "model": _to_absolute_model(self.model),
            "clips": tuple(map(to_absolute_input, self.clips)),
            "frame_selection": to_absolute_name(self.frame_selection),
            "processor_options": format_pairs(
                parse_pairs(self.processor_options, "--processor-options")
            ),
            "fusion": to_absolute_name(self.fusion),
            "model_options": format_pairs(self.model_spec.options),
            "fusion_options": format_pairs(self.fusion_spec.options),
            "streams": normalize_stream_names(self.streams),
            "rename": tuple(self.rename),
            "trackers": tuple(name for name in self.trackers if name != "none"),
        }

    @property
    def model_spec(self) -> ComponentSpec:
        return parse_component("model", self.model, tuple(self.model_options))

    @property
    def fusion_spec(self) -> ComponentSpec:
        return parse_component("fusion", self.fusion, tuple(self.fusion_options))

    @property
    def component_names(self) -> dict[str, str]:
        return {role: getattr(self, role) for role in CODE_ROLES}

    def filled(self, values: Mapping[str, Any]) -> "TrainOptions":
        """Take `values` for the options that are unset. No trackers is a choice, and stays."""
        unset = {name for name, value in vars(self).items() if value in (None, (), "")}
        unset.discard("trackers")
        return replace(self, **{name: value for name, value in values.items() if name in unset})
