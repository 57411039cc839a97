"""Validate a `ModelConfig` against its model class, and build the model."""

from collections.abc import Mapping
from contextlib import nullcontext

from torch import nn

from reelqa import accel
from reelqa.fusion import OPERATORS
from reelqa.models import MODELS
from reelqa.models.base import Model
from reelqa.models.config import ModelConfig
from reelqa.streams.kinds import Stream
from reelqa.util.component_options import validate_options
from reelqa.util.errors import ReelqaError
from reelqa.util.registry import is_external, to_short_name, wrap_plugin_errors


class IncompatibleConfigError(ReelqaError):
    """The fusion or a stream is valid for other models, but not for this one."""


def build(config: ModelConfig) -> Model:
    """Create a model with random weights."""
    model_class = MODELS[config.model]
    require_compatible_config(config)
    description = f"the model {config.model} cannot be built"
    with wrap_plugin_errors(description) if is_external(config.model) else nullcontext():
        model = model_class(config)
    accel.speed_up(model)
    return model


def require_compatible_config(config: ModelConfig) -> None:
    model_class = MODELS[config.model]
    validate_options(
        model_class.Options, config.options, f"the {to_short_name(config.model)} model"
    )
    require_task(config.model, config.task)
    require_fusion(config.model, config.fusion)
    require_streams(config.model, config.streams)
    model_class.check(config)


def require_task(model: str, task: str) -> None:
    if task not in MODELS[model].tasks:
        alternatives = " or ".join(
            name for name, model_class in MODELS.items() if task in model_class.tasks
        )
        name = to_short_name(model)
        raise ReelqaError(f"the {name} model cannot give a {task}; use --model {alternatives}")


def require_fusion(model: str, fusion: str) -> None:
    """Reject an unknown `fusion`, so that a model is never built without its operator."""
    model_class = MODELS[model]
    operators = list(OPERATORS) if model_class.takes_operators else []
    if fusion in (*model_class.plain_fusions, *operators) or (operators and is_external(fusion)):
        return
    known = ", ".join([*model_class.plain_fusions, *operators])
    plugin_hint = ", or name your own as FILE.py:Class" if operators else ""
    description = f"fusion of the {to_short_name(model)} model"
    message = f"unknown {description} {fusion!r}; choose from {known}{plugin_hint}"
    plain_fusions = {name for other in MODELS.values() for name in other.plain_fusions}
    if fusion in plain_fusions or fusion in OPERATORS or is_external(fusion):
        raise IncompatibleConfigError(message)
    raise ReelqaError(message)


def require_streams(model: str, streams: Mapping[str, Stream]) -> None:
    kinds = MODELS[model].stream_kinds
    for name, stream in streams.items():
        if stream.kind not in kinds:
            raise IncompatibleConfigError(
                f"{name} does not fit the {to_short_name(model)} model: it is a stream of "
                f"{stream.kind}, and the model takes {' and '.join(kinds)}"
            )
        if hasattr(nn.ModuleDict(), name):
            raise ReelqaError(
                f"torch reserves the name {name!r}; use --streams own --rename own={name}"
            )
