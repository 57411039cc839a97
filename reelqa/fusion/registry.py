"""Find an operator by name, check its options, and build it.

An operator is a module that takes (x_dim, y_dim, out_dim) and keyword-only options. It may declare
`paper_preset`, the options that the video models pass to it by default.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from reelqa.accel import speed_up
from reelqa.fusion.compact import MCB
from reelqa.fusion.controls import ConcatMLP, LinearSum
from reelqa.fusion.factorised import MFB, MFH, MLB
from reelqa.fusion.tensor import Block, BlockTucker, Mutan, Tucker
from reelqa.util.component_options import get_keyword_defaults, validate_options
from reelqa.util.errors import ReelqaError, require_positive
from reelqa.util.registry import Registry, describe_failure, to_short_name

Constructor = Callable[..., nn.Module]
Widths = tuple[int, int, int]
"""(x_dim, y_dim, out_dim)."""

_BUILT_IN: dict[str, Constructor] = {
    "mcb": MCB,
    "mlb": MLB,
    "mfb": MFB,
    "mfh": MFH,
    "tucker": Tucker,
    "mutan": Mutan,
    "blocktucker": BlockTucker,
    "block": Block,
    "linearsum": LinearSum,
    "concatmlp": ConcatMLP,
}
OPERATORS: Registry[Constructor] = Registry("fusion operator", _BUILT_IN, base="torch.nn:Module")
MAX_PARAMETERS = 10**9  # 16 GB with gradients and Adam's two moments
_PAPER_HIDDEN_DIM = 1600


def create(name: str, x_dim: int, y_dim: int, out_dim: int, **options: Any) -> nn.Module:
    """Build an operator, given as a built-in name, FILE.py:Class or package.module:Class."""
    widths = (x_dim, y_dim, out_dim)
    return build_operator(OPERATORS[name], describe_operator(name), widths, options)


def parameter_count(name: str, x_dim: int, y_dim: int, out_dim: int, **options: Any) -> int:
    """Count an operator's parameters without allocating them."""
    label = describe_operator(name)
    checked = validate_options(OPERATORS[name], options, label)
    return _count_parameters(OPERATORS[name], label, (x_dim, y_dim, out_dim), checked)


def default_options(name: str) -> dict[str, Any]:
    """Return the default value of each option that has one."""
    declared = get_keyword_defaults(OPERATORS[name])
    return {key: value for key, value in declared.items() if value is not inspect.Parameter.empty}


def full_options(name: str, **options: Any) -> dict[str, Any]:
    """Validate `options` and add the defaults, so that equivalent options compare equal."""
    operator = OPERATORS[name]
    values = default_options(name) | validate_options(operator, options, describe_operator(name))
    return _normalize_dropout_options(values) if operator in _BUILT_IN.values() else values


def usual_hidden_dim(name: str, preferred: int = _PAPER_HIDDEN_DIM) -> int | None:
    """Return the `hidden_dim` of the operator's preset, or else the model's `preferred` one.

    Return None for an operator that declares no preset, and therefore keeps its default.
    """
    preset = _get_preset(name)
    if not preset or "hidden_dim" not in get_keyword_defaults(OPERATORS[name]):
        return None
    return preset.get("hidden_dim", preferred)


def paper_options(name: str, hidden_dim: int | None = None) -> dict[str, Any]:
    """Return the options of "Trying Bilinear Pooling in Video-QA", for `create`.

    An operator that declares no preset gets only `hidden_dim`.
    """
    options = dict(_get_preset(name))
    hidden_dim = usual_hidden_dim(name) if hidden_dim is None else hidden_dim
    if hidden_dim is not None:
        options["hidden_dim"] = hidden_dim
    declared = get_keyword_defaults(OPERATORS[name])
    return {key: value for key, value in options.items() if key in declared}


def describe_operator(name: str) -> str:
    return f"the {to_short_name(name)} operator"


def build_operator(
    operator: Constructor, label: str, widths: Widths, options: Mapping[str, Any]
) -> nn.Module:
    """Validate `options` and the parameter count before allocating, then build the operator."""
    options = validate_options(operator, options, label)
    count = 0
    with suppress(ReelqaError):  # some constructors fail on meta; a real error recurs below
        count = _count_parameters(operator, label, widths, options)
    if count > MAX_PARAMETERS:
        raise ReelqaError(
            f"{label} would have {count:,} parameters and need {16 * count / 1e9:,.0f} GB to "
            f"train; the limit is {MAX_PARAMETERS:,}, so lower its hidden size"
        )
    return speed_up(_call_constructor(operator, label, widths, options))


def _count_parameters(
    operator: Constructor, label: str, widths: Widths, options: Mapping[str, Any]
) -> int:
    with torch.device("meta"):
        module = _call_constructor(operator, label, widths, options)
    return sum(parameter.numel() for parameter in module.parameters())


def _call_constructor(
    operator: Constructor, label: str, widths: Widths, options: Mapping[str, Any]
) -> nn.Module:
    x_dim, y_dim, out_dim = widths
    require_positive(x_dim=x_dim, y_dim=y_dim, out_dim=out_dim)
    try:
        return operator(x_dim, y_dim, out_dim, **options)
    except ReelqaError as error:
        raise ReelqaError(f"{label}: {error}") from error
    except Exception as error:  # the user's code can raise anything
        raise ReelqaError(
            f"{label} cannot be built from (x_dim, y_dim, out_dim) = {widths}: "
            f"{describe_failure(error)}"
        ) from error


def _get_preset(name: str) -> Mapping[str, Any]:
    return getattr(OPERATORS[name], "paper_preset", {})


def _normalize_dropout_options(options: dict[str, Any]) -> dict[str, Any]:
    """Set `dropout` to the most common rate, and each `*_dropout` that equals it to None."""
    keys = [key for key in options if key.endswith("_dropout")]
    rates = [options["dropout"] if options[key] is None else options[key] for key in keys]
    modal_rate = max(rates, key=rates.count)
    normalized = options | {"dropout": modal_rate}
    for key, rate in zip(keys, rates, strict=True):
        normalized[key] = None if rate == modal_rate else rate
    return normalized
