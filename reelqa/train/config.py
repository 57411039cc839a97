"""Resolve a run's options: fill in each unset one from the model's defaults and the data."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from reelqa import fusion
from reelqa.datasets import Dataset, Question
from reelqa.datasets.splitting import get_training_share
from reelqa.inference.trained.inputs import BERT, GLOVE, JOINT, LEARNED, Sources
from reelqa.models import MODELS
from reelqa.models.base import TRAINING_DEFAULTS
from reelqa.models.config import DataSummary
from reelqa.models.factory import IncompatibleConfigError, require_fusion, require_task
from reelqa.runs.defaults import (
    apply_defaults,
    drop_inapplicable_options,
    get_overrides,
    has_operator,
)
from reelqa.runs.record import RunRecord, ValidationPoint
from reelqa.runs.train_options import (
    MODEL_SHORTHANDS,
    OptimizationOptions,
    ShorthandOptions,
    TrainOptions,
    get_default_model,
)
from reelqa.streams.kinds import normalize_stream_names
from reelqa.tasks.metrics import get_signed_score
from reelqa.util.component_options import format_pairs, get_keyword_defaults
from reelqa.util.errors import ReelqaError
from reelqa.util.registry import to_short_name

logger = logging.getLogger(__name__)

_SOLVED_MODEL_OPTIONS: dict[str, Any] = {
    **{
        name: TRAINING_DEFAULTS[name]
        for name in vars(OptimizationOptions())
        if name in TRAINING_DEFAULTS
    },
    "epochs": 1,
    "init_from": None,
    "seed": 0,
}
"""The fixed values of the options that only gradient descent reads."""


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """The resolved options that the training loop reads, and the schedules that they define."""

    seed: int
    epochs: int
    patience: int
    keep: str
    validate_every: int
    batch_size: int
    accumulate: int
    optimizer: str
    learning_rate: float
    weight_decay: float
    schedule: str
    warmup_epochs: float
    clip_norm: float
    average_epochs: float
    checkpoint_seconds: float
    select_metric: str

    @classmethod
    def from_options(cls, options: TrainOptions) -> "TrainingPlan":
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})

    def is_finished(self, completed_epochs: int, best: ValidationPoint | None) -> bool:
        if completed_epochs >= self.epochs:
            return True
        if best is None or self.keep == "last":
            return False
        return completed_epochs - math.ceil(best["epoch"]) >= self.patience

    def is_improvement(self, point: ValidationPoint, best: ValidationPoint | None) -> bool:
        metric = self.select_metric
        return best is None or get_signed_score(point, metric) > get_signed_score(best, metric)

    def get_learning_rate(self, step: int, steps_per_epoch: int) -> float:
        """The rate for the update that has `step` updates before it."""
        warmup_steps = round(self.warmup_epochs * steps_per_epoch)
        if step < warmup_steps:
            return self.learning_rate * (step + 1) / warmup_steps
        progress = (step - warmup_steps) / max(1, self.epochs * steps_per_epoch - warmup_steps)
        if self.schedule == "cosine":
            return self.learning_rate * (1 + math.cos(math.pi * progress)) / 2
        if self.schedule == "linear":
            return self.learning_rate * (1 - progress)
        return self.learning_rate

    def get_average_decay(self, step: int, steps_per_epoch: int) -> float:
        """The weight of the previous average. Early steps use a plain mean of all updates."""
        horizon = max(1.0, self.average_epochs * steps_per_epoch)
        return 1 - 1 / min(step + 1, horizon)


def resolve_config(options: TrainOptions, sources: Sources) -> tuple[TrainOptions, DataSummary]:
    """Return the options with every value filled in, and the summary that chose the defaults."""
    options = options.filled({"model": get_default_model(options.dataset)})
    require_fusion(options.model, options.fusion)
    options = drop_inapplicable_options(expand_shorthands(options))
    questions = sources.dataset.load("train")
    task = sources.dataset.task(questions[0])
    require_task(options.model, task)
    clip_questions = list({question.clip: question for question in questions}.values())

    streams = options.streams or _select_default_streams(options, sources, clip_questions)
    options = options.filled({"streams": streams, "text": _select_text(options, sources)})
    options = options.filled({"joint_text": _has_joint_text(options, sources)})
    visible_streams = [] if options.blind else options.streams
    question_count, clip_count = count_training_data(sources.dataset)
    summary = DataSummary(
        family=sources.dataset.family,
        task=task,
        questions=question_count,
        clips=clip_count,
        streams={name: sources.get_stream(name) for name in visible_streams},
        text=str(options.text),
    )
    _log_unused_optimization_options(options)
    options = clear_unused_options(options, [stream.kind for stream in summary.streams.values()])
    return apply_defaults(options, summary), summary


def count_training_data(dataset: Dataset) -> tuple[int, int]:
    """Count questions and clips. Folds get nominal counts, so that their defaults are equal."""
    fold_count = dataset.options.folds
    splits = dataset.splits() if fold_count else ["train"]
    share = get_training_share(fold_count) if fold_count else 1
    clips = [question.clip for split in splits for question in dataset.load(split)]
    return round(share * len(clips)), round(share * len(set(clips)))


def _select_text(options: TrainOptions, sources: Sources) -> str:
    if MODELS[options.model].takes_text_features:
        return next((name for name in (GLOVE, BERT) if sources.has_feature(name)), LEARNED)
    if options.text not in (None, LEARNED):
        raise IncompatibleConfigError(
            f"the {to_short_name(options.model)} model needs --text learned, got {options.text}"
        )
    return LEARNED


def _log_unused_optimization_options(options: TrainOptions) -> None:
    if not MODELS[options.model].is_solved:
        return
    for name, value in _SOLVED_MODEL_OPTIONS.items():
        if name != "seed" and getattr(options, name) not in (None, value):
            flag = f"--{name.replace('_', '-')}"
            logger.warning("The %s model does not use %s", to_short_name(options.model), flag)


def plan_record(resolved: TrainOptions, summary: DataSummary) -> RunRecord:
    """Return the record of a run whose data has not been read: no `features` and no `data`."""
    return RunRecord.create(
        resolved,
        departures=get_overrides(resolved, summary),
        identity_overrides=get_identity_overrides(resolved),
    )


def get_identity_overrides(options: TrainOptions) -> dict[str, bool]:
    return {"accumulate": MODELS[options.model].mixes_questions(options.fusion)}


def clear_unused_options(options: TrainOptions, stream_kinds: Sequence[str]) -> TrainOptions:
    """An option that cannot affect a run must not distinguish it from an equal one."""
    if "cues" not in stream_kinds:
        options = replace(options, tag_all_cues=None)
    if options.dataset != "custom":
        options = replace(options, verbatim_cells=None)
    if MODELS[options.model].is_solved:
        options = replace(options, **_SOLVED_MODEL_OPTIONS)
    return options


def expand_shorthands(options: TrainOptions) -> TrainOptions:
    """Move flags such as --width into the options of the model or operator that has them."""
    unset = vars(ShorthandOptions())
    model_values = dict(options.model_spec.options)
    declared = get_keyword_defaults(MODELS[options.model].Options)
    owner = f"{to_short_name(options.model)} model"
    for name in MODEL_SHORTHANDS:
        if (value := getattr(options, name)) is not unset[name]:
            _set_if_declared(model_values, name, value, declared, owner)
    fusion_values = dict(options.fusion_spec.options)
    if options.fusion_dim and has_operator(options):
        declared = fusion.default_options(options.fusion)
        owner = f"{to_short_name(options.fusion)} operator"
        _set_if_declared(fusion_values, "hidden_dim", options.fusion_dim, declared, owner)
    return replace(
        options,
        model_options=format_pairs(model_values),
        fusion_options=format_pairs(fusion_values),
        **unset,
    )


def _set_if_declared(
    values: dict[str, Any], name: str, value: object, declared: Mapping[str, Any], owner: str
) -> None:
    if name not in declared:  # not an error: a sweep gives the same flags to all its models
        logger.warning("The %s has no option %s, so that flag is not used", owner, name)
    elif values.setdefault(name, value) != value:
        raise ReelqaError(f"{name} is given twice, as {value} and as {values[name]}")


def _select_default_streams(
    options: TrainOptions, sources: Sources, clip_questions: Sequence[Question]
) -> tuple[str, ...]:
    """`clip_questions` holds one training question for each clip."""
    model = MODELS[options.model]
    if options.blind:
        return model.default_streams({}, options.model_spec.options)
    available = sources.find_streams()
    while True:
        selected = model.default_streams(available, options.model_spec.options)
        clip_counts = {
            name: sources.count_covered_clips(name, clip_questions)
            for name in selected
            if name in available
        }
        max_count = max(clip_counts.values(), default=0)
        sparse = [name for name, count in clip_counts.items() if 2 * count < max_count]
        if not sparse:
            break
        for name in sparse:  # such as a trial of the detector on a few clips
            del available[name]
            logger.warning(
                f"Not using {name}, which covers only {clip_counts[name]:,} of the "
                f"{len(clip_questions):,} training clips"
            )
    if not selected:
        raise ReelqaError(
            f"the {to_short_name(options.model)} model finds nothing to read "
            f"({', '.join(available) or 'no stream'}); give --store and --streams, or use --blind"
        )
    return normalize_stream_names(selected)


def _has_joint_text(options: TrainOptions, sources: Sources) -> bool:
    if options.blind or not MODELS[options.model].takes_joint_text:
        return False
    spaces = set(filter(None, map(sources.get_joint_space, options.streams)))
    if spaces and not sources.has_feature(JOINT):
        logger.info(
            "These features have a matching text encoder, which may help. To use it: %s",
            sources.format_embed_command(JOINT, options),
        )
    return sources.get_joint_space(JOINT) in spaces
