"""What a user can set for an extraction, and for embedding text.

A flag named FEATURE_OPTION, such as `frames_size`, sets that option of whichever extractor gives
the feature. Its default, None, leaves the extractor's own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from reelqa.cluster import ClusterOptions
from reelqa.decode import Sampling
from reelqa.extract.extractor_config import (
    ExtractorConfig,
    apply_options,
    find_extractors,
    list_outputs,
    resolve_extractor_configs,
    select_extractor_configs,
)
from reelqa.extract.extractor_spec import ExtractorSpec
from reelqa.extract.recipes import RECIPES
from reelqa.store import renamed
from reelqa.util.errors import ReelqaError, get_by_name, require_declared_types, require_positive


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """Which frames of a clip become rows."""

    stills: bool = False
    """Take each image as a clip of one row, and not as a frame of its folder."""
    fps: float | None = None
    """Rows a second, in place of the recipe's sampling."""
    frame_count: int | None = None
    """This many evenly spaced rows a clip, in place of the recipe's sampling."""
    folder_fps: float | None = None
    """The rate at which the frames in folders were taken."""
    folder_pattern: str = "*"
    """Which images in a frame folder are its frames, such as 'img_*'."""
    folder_numbering: Literal["consecutive", "any"] = "consecutive"
    """With `any`, a folder's frames may start at any number and skip numbers."""
    keep_damaged: bool = False
    """Store a damaged clip up to its damage, and record that with it."""


@dataclass(frozen=True, kw_only=True)
class FramesOptions:
    """The image encoder of `frames` and `grid`."""

    frames_weights: str | None = None
    """A timm or transformers image encoder's name or folder, or a file of timm weights."""
    frames_model: str | None = None
    """The timm architecture of a file of weights, or architecture.tag, if not the recipe's."""
    frames_resize: Literal["checkpoint", "squash", "crop"] | None = None
    """How frames reach the encoder's size. Default: as the checkpoint says, but the papers'
    own networks squash."""
    frames_size: int | None = None
    """The side of the square that the encoder gets, if not the checkpoint's."""
    frames_layer: int | None = None
    """Store this layer's output, counted from 1 or back from -1, and not the final one."""
    frames_pooling: Literal["checkpoint", "cls", "mean", "max"] | None = None
    """How an encoder's tokens become one row. Default: as the checkpoint does it."""


@dataclass(frozen=True, kw_only=True)
class MotionOptions:
    """The video encoder of `motion`."""

    motion_weights: str | None = None
    """A local C3D checkpoint, or a transformers video encoder's name or folder."""
    motion_layer: Literal["fc6", "fc7"] | None = None
    """Which C3D layer to store."""


@dataclass(frozen=True, kw_only=True)
class RegionsOptions:
    """The detector of `regions` and `concepts`."""

    detector: Literal["frcnn", "detr", "detectron2"] | None = None
    """Which detector gives regions and concepts."""
    regions_weights: str | None = None
    """The detector's Hugging Face name, or a local checkpoint."""
    regions_labels: str | None = None
    """A folder with objects_vocab.txt and, for frcnn, attributes_vocab.txt."""
    regions_config: str | None = None
    """The config file of a detectron2 model."""
    regions_count: int | None = None
    """Regions to keep for each frame. Default: 20."""
    regions_selection: Literal["ranked", "caffe"] | None = None
    """How frcnn picks boxes: ranked (the default) as its PyTorch port does, or as Caffe's."""
    regions_short_side: int | None = None
    """The short side that frames are resized to, for frcnn and detr. Default: 600."""
    proposals: Path | None = None
    """A JSON Lines file of boxes for each image. Regions are then the frames network's on those."""


@dataclass(frozen=True, kw_only=True)
class TranscriptOptions:
    """The speech recogniser of `transcript`."""

    transcript_weights: str | None = None
    """A Whisper model's name or folder. Default: openai/whisper-small."""
    transcript_language: str | None = None
    """The spoken language, such as en or de. Default: Whisper detects it."""


@dataclass(frozen=True, kw_only=True)
class ReplacementOptions:
    """What to do with clips and features that are stored already."""

    overwrite: bool = False
    """Replace stored clips of the same name that came from other files."""
    recompute: bool = False
    """Compute the given clips again, even those that are stored and unchanged."""
    replace_feature: tuple[str, ...] = ()
    """Make these features anew. The old ones stay in use until the new ones are complete."""
    drop_missing: bool = False
    """Let --replace-feature give up the old clips that the new feature lacks."""


@dataclass(frozen=True, kw_only=True)
class ExtractOptions(
    SamplingOptions,
    FramesOptions,
    MotionOptions,
    RegionsOptions,
    TranscriptOptions,
    ReplacementOptions,
    ClusterOptions,
):
    """The options of `reelqa extract`."""

    recipe: str = "tvqa"
    """Sampling and networks: modern, light, tvqa, tgif-qa, msvd-qa, egovqa, or mcb for stills."""
    features: tuple[str, ...] = ()
    """What to store: frames, grid, motion, regions, concepts, transcript, or the outputs of your
    own FILE.py:Class. Default: all that the recipe has."""
    feature_options: tuple[str, ...] = ()
    """An extractor's own options, as NAME=VALUE or FEATURE.NAME=VALUE."""
    encoding: str = "utf-8"
    """The text encoding of a list of clips, and in a pipeline of the annotations."""
    rename: tuple[str, ...] = ()
    """Store features under other names, such as frames=frames-vit."""
    relative_names: bool = False
    """Name clips by their path below the input folder, not by their stem."""
    timeout_seconds: float = 600
    """Give up on a clip that makes no progress for this long."""
    dry_run: bool = False
    """Estimate rows, disk and time from a short sample, and change nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(
            regions_count=self.regions_count,
            regions_short_side=self.regions_short_side,
            frames_size=self.frames_size,
            timeout_seconds=self.timeout_seconds,
        )
        self.get_sampling()
        if self.proposals and not self.takes_stills:
            raise ReelqaError("--proposals is for still images; use --recipe mcb")
        if self.proposals and "concepts" in self.features:
            raise ReelqaError("given proposals have no labels, so they make no concepts")

    @property
    def takes_stills(self) -> bool:
        return self.stills or get_by_name(RECIPES, self.recipe, "recipe").stills

    def get_sampling(self) -> Sampling:
        sampling = get_by_name(RECIPES, self.recipe, "recipe").sampling
        if self.stills:
            sampling = Sampling("every")
        if self.fps is not None and self.frame_count is not None:
            raise ReelqaError("give --fps or --frame-count, not both")
        if self.fps is not None:
            sampling = replace(sampling, rule="rate", fps=self.fps, count=0)
        if self.frame_count is not None:
            sampling = replace(sampling, rule="inner", count=self.frame_count)
        if self.folder_fps is not None:
            sampling = replace(sampling, folder_fps=self.folder_fps)
        return replace(
            sampling,
            folder_pattern=self.folder_pattern,
            folder_numbering=self.folder_numbering,
            stills=self.takes_stills,
        )

    def steps(self) -> list[ExtractorConfig]:
        """Return the extractors to run. This imports those from outside the package."""
        available = list(RECIPES[self.recipe].extractors)
        flags = _group_flags_by_feature(self)
        if self.takes_stills:
            available = [item for item in available if item.extractor_class.source == "frames"]
        if self.proposals:
            available = [item for item in available if item.option_prefix != "regions"]
            available.append(ExtractorConfig("proposals", ("regions",)))
            flags["regions"] = {**flags.get("frames", {}), "file": self.proposals}
        features = self.features or list_outputs(available)
        extractor_names = [config.extractor for config in available]
        if self.detector and not self.proposals and self.detector not in extractor_names:
            available.insert(0, ExtractorConfig(self.detector, ()))
        configs = select_extractor_configs(features, available, text=False)
        if not self.features:
            self._require_flags_used(flags, configs)
        return apply_options(configs, flags, self.feature_options, "--feature-options")

    def _require_flags_used(
        self, flags: Mapping[str, Mapping[str, Any]], configs: Sequence[ExtractorConfig]
    ) -> None:
        flag_names = {feature: f"--{feature}-{min(values)}" for feature, values in flags.items()}
        if self.detector:
            flag_names["regions"] = "--detector"
        for feature in flag_names.keys() - {config.option_prefix for config in configs}:
            raise ReelqaError(
                f"{flag_names[feature].replace('_', '-')} is for {feature}, which the "
                f"{self.recipe} recipe lacks; list what to store with --features"
            )

    def resolve(self) -> list[ExtractorSpec]:
        """Find every extractor's weights, or list all that is missing."""
        configs = self.steps()
        names = renamed(list_outputs(configs), self.rename)
        remedy = "Or choose among the features with --features, or try --recipe modern or light."
        return resolve_extractor_configs(configs, names, remedy)

    def unaltered_recipe(self) -> str | None:
        """Return the recipe's name, unless options change its sampling or its networks."""
        recipe = RECIPES[self.recipe]
        sampling = replace(self.get_sampling(), folder_fps=recipe.sampling.folder_fps)
        if sampling.get_settings() != recipe.sampling.get_settings():
            return None
        originals = {config.option_prefix: config for config in recipe.extractors}
        for config in self.steps():
            original = originals.get(config.option_prefix)
            if original and not config.matches_recipe(original):
                return None
        return self.recipe


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """The choice of text embeddings that `reelqa embed` stores, and of their weights."""

    text: tuple[str, ...] = ()
    """Which embeddings to store: bert, joint, glove or your own FILE.py:Class. Default: bert, with
    joint if the store's frames are in a joint space; in a pipeline, those of the recipe."""
    text_options: tuple[str, ...] = ()
    """A text extractor's own options, as NAME=VALUE or FEATURE.NAME=VALUE."""
    bert_weights: str | None = None
    """A transformers text encoder's name or folder. Default: google-bert/bert-base-uncased."""
    joint_weights: str | None = None
    """An image-text model's name or folder. Default: the one that made the store's frames."""
    glove_weights: str | None = None
    """glove-6b (the default), glove-42b, glove-840b, or a local text or zip file."""
    no_timestamps: bool = False
    """Embed whole clips' subtitles, transcripts and concepts, for training without spans."""
    extra_data: Path | None = None
    """A folder with Visual Genome's questions, to embed as well."""

    def __post_init__(self) -> None:
        require_declared_types(self)

    def steps(self, offered: Sequence[ExtractorConfig] = ()) -> list[ExtractorConfig]:
        """Return the text extractors to run. `offered` are a recipe's, which are the default."""
        flags = _group_flags_by_feature(self)
        default_features = list_outputs(offered) if offered else ["bert", *flags]
        configs = select_extractor_configs(self.text or default_features, offered, text=True)
        return apply_options(configs, flags, self.text_options, "--text-options")

    def resolve(self, offered: Sequence[ExtractorConfig] = ()) -> list[ExtractorSpec]:
        """Find the weights of each embedding, or list all that is missing."""
        configs = self.steps(offered)
        names = {output: output for output in list_outputs(configs)}
        remedy = "Or choose among the embeddings with --text."
        return resolve_extractor_configs(configs, names, remedy)


def _group_flags_by_feature(options: ExtractOptions | TextOptions) -> dict[str, dict[str, Any]]:
    """frames_size=32 -> {"frames": {"size": 32}}, for each such field that is set."""
    flags: dict[str, dict[str, Any]] = {}
    for field in fields(options):
        feature, _, option = field.name.partition("_")
        value = getattr(options, field.name)
        if option and value is not None and find_extractors(feature):
            flags.setdefault(feature, {})[option] = value
    return flags
