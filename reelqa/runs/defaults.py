"""The defaults of a trained run's options, which depend on its model and data. Imports torch."""

import logging
import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from reelqa import fusion
from reelqa.models import MODELS, is_pretrained_name
from reelqa.models.base import TRAINING_DEFAULTS
from reelqa.models.config import DataSummary
from reelqa.runs.record import flatten_options
from reelqa.runs.train_options import FineTuningOptions, TrainOptions
from reelqa.util.component_options import format_pairs, get_option_traits, validate_options
from reelqa.util.errors import ReelqaError
from reelqa.util.registry import to_short_name

logger = logging.getLogger(__name__)

_RADAM_WARMUP_STEPS = 300
_RECORDABLE_TYPES = (type(None), bool, int, float, str, tuple)
# The options from which the defaults of all others are derived.
_PRIMARY_OPTIONS = (
    *("dataset", "annotations", "model", "fusion"),
    *("streams", "text", "joint_text", "blind"),
)
_STREAM_OPTIONS = (
    *("streams", "text", "joint_text", "word_vectors", "extra_data", "rename"),
    *("max_rows", "max_regions", "max_tokens", "thinning", "unit_rows"),
)


def drop_inapplicable_options(options: TrainOptions) -> TrainOptions:
    """Reset the options of the other kind of model. A sweep gives the same flags to both kinds."""
    is_pretrained = is_pretrained_name(options.model)
    names = _STREAM_OPTIONS if is_pretrained else tuple(get_option_traits(FineTuningOptions))
    defaults = {name: getattr(TrainOptions, name) for name in names}
    for name, default in defaults.items():
        if getattr(options, name) != default:
            flag = f"--{name.replace('_', '-')}"
            logger.warning("The %s model does not use %s", to_short_name(options.model), flag)
    return replace(options, **defaults)


def apply_defaults(options: TrainOptions, data: DataSummary) -> TrainOptions:
    """Validate the options of the model and the operator, and fill in every unset option."""
    model = MODELS[options.model]
    owner = f"the {to_short_name(options.model)} model"
    model_values = {
        **_select_recordable({field.name: field.default for field in fields(model.Options)}),
        **model.default_options(data),
        **validate_options(model.Options, options.model_spec.options, owner),
    }
    fusion_values = options.fusion_spec.options
    if has_operator(options):
        fusion_values = {
            **_select_recordable(fusion.default_options(options.fusion)),
            **model.default_operator(options.fusion, model_values),
            **fusion_values,
        }
        fusion.full_options(options.fusion, **fusion_values)  # validates them
    elif fusion_values:
        raise ReelqaError(f"{options.fusion} is not an operator, so it takes no --fusion-options")

    if options.word_vectors not in (None, "none") and not model.takes_word_vectors:
        raise ReelqaError(f"{owner} takes no --word-vectors, got {options.word_vectors}")

    training = {**TRAINING_DEFAULTS, **model.default_training(data)}
    if unknown := training.keys() - vars(options).keys():
        raise ReelqaError(f"{owner} has defaults for {', '.join(unknown)}, which are not options")
    if (options.optimizer or training["optimizer"]) == "radam":
        # RAdam's first steps are tiny. On a small dataset, early stopping would end it before.
        steps_per_epoch = math.ceil(data.questions / (options.batch_size or training["batch_size"]))
        warmup_epochs = math.ceil(_RADAM_WARMUP_STEPS / steps_per_epoch)
        training["patience"] = max(training["patience"], warmup_epochs)
    return replace(
        options.filled(training),
        model_options=format_pairs(model_values),
        fusion_options=format_pairs(fusion_values),
    )


def get_overrides(resolved: TrainOptions, data: DataSummary) -> list[str]:
    """Return the flattened names of the options that are not at their defaults."""
    primary = TrainOptions(**{name: getattr(resolved, name) for name in _PRIMARY_OPTIONS})
    defaults = flatten_options(apply_defaults(primary, data))
    # The default of `patience` follows from the optimizer and the batch size.
    defaults["patience"] = apply_defaults(replace(resolved, patience=None), data).patience
    settings = flatten_options(resolved)
    return sorted(name for name, value in settings.items() if value != defaults.get(name))


def has_operator(options: TrainOptions) -> bool:
    """False for a fusion that the model implements itself."""
    return options.fusion not in MODELS[options.model].plain_fusions


def _select_recordable(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A default such as a torch class cannot be stored, and is left to the component."""
    return {name: value for name, value in defaults.items() if isinstance(value, _RECORDABLE_TYPES)}
