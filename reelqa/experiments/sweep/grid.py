"""Expand a sweep's axes into the options of each run, and name each run's directory."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import Any, Literal

from reelqa.datasets import DATASETS
from reelqa.experiments.sweep.axes import (
    PRESET_AXES_BY_DATASET,
    PRESETS,
    RATE_SEARCH,
    Axes,
    FlatList,
    merge_axes,
    parse_flag_axes,
    parse_stream_set,
    read_file_axes,
)
from reelqa.runs.options import COMPONENT_ROLES
from reelqa.runs.train_options import TrainOptions, get_default_model
from reelqa.util.component_options import format_pairs, get_keyword_defaults, validate_options
from reelqa.util.errors import ReelqaError, get_by_name
from reelqa.util.files import hash_json
from reelqa.util.registry import to_short_name

MAX_RUNS = 10_000
UNSET = TrainOptions(dataset="custom", annotations=Path())
"""Common options that override nothing in a sweep file."""

_NAMED_OPTIONS = ("model", "fusion", "streams", "text", "blind", "seed")  # in every directory name
_DEFAULT_SEED_COUNT = 3
_SHORT_VALUE = re.compile(r"[A-Za-z0-9.+-]{1,20}")
_MAX_NAME_BYTES = 200  # file systems allow 255


@dataclass(frozen=True)
class GridPoint:
    options: TrainOptions
    varied: Mapping[str, Any]
    """Its value on each axis that has several values."""
    picks_rate: bool = False

    @property
    def directory_name(self) -> str:
        """It does not change when more values of `_NAMED_OPTIONS` are added to the grid."""
        options = self.options
        words = [to_short_name(options.model), to_short_name(options.fusion)]
        words += ["+".join(options.streams), options.text or "", "blind" if options.blind else ""]
        for key, value in self.varied.items():
            if key not in _NAMED_OPTIONS:
                text = str(value)
                words.append(f"{key}={text if _SHORT_VALUE.fullmatch(text) else hash_json(text)}")
        name = re.sub(r"[^\w.+=-]", "-", "_".join(filter(None, words))).lstrip(".")
        if len(name.encode()) > _MAX_NAME_BYTES:
            name = f"{name[:40]}_{hash_json(name)}"
        return f"{name}_seed{options.seed}"


@dataclass(frozen=True, kw_only=True)
class Grid:
    """Flags replace the same axis of a preset or a file."""

    preset: Literal["operators", "dual-stream", "dcca", "hme"] | None = None
    """One of the paper's experiments."""
    config: Path | None = None
    """A TOML file of training options, in which a list is an axis."""
    models: tuple[str, ...] = ()
    """The models to compare, each named as for --model, such as transformer tvqa mine.py:Mine."""
    fusions: tuple[str, ...] = ()
    """The fusions to compare, each named as for --fusion, such as concat block gated.py:Gated."""
    stream_sets: tuple[str, ...] = ()
    """The sets of streams to compare, each with commas, such as S,I or subtitles,frames."""
    texts: tuple[str, ...] = ()
    """The text embeddings to compare, such as glove bert learned."""
    seeds: tuple[int, ...] = ()
    """Default: 0 1 2, counting from --seed. With --folds, only --seed."""
    pick_learning_rate: tuple[float, ...] = ()
    """Train each row at these learning rates, and report the one that is best on validation."""
    modalities: bool = False
    """Add the blind and single-stream runs that the report's modality section compares."""
    probe: bool = True
    """Add a linear probe for each set of inputs, as a baseline."""

    def expand(
        self, common: TrainOptions, default_model: str = ""
    ) -> tuple[list[GridPoint], list[str]]:
        """Return the points, and why each unsupported combination is excluded. No data is read."""
        expander = _Expander()
        subgrids = self._iter_subgrids(common, default_model)
        expanded = (values for axes in subgrids for values in expander.expand(axes))
        combinations = list(islice(expanded, MAX_RUNS + 1))
        if len(combinations) > MAX_RUNS:
            raise ReelqaError(f"the grid has more than {MAX_RUNS:,} runs")
        if not combinations:
            raise make_empty_grid_error(expander.exclusions)
        expander.require_every_option_used()
        return _create_points(combinations, common), expander.exclusions

    def _iter_subgrids(self, common: TrainOptions, default_model: str) -> Iterator[Axes]:
        defaults: Axes = {"dataset": [common.dataset], "fusion": [common.fusion], "folds": [None]}
        flags = self._get_flag_axes(common)
        presets = get_by_name(PRESETS, self.preset, "preset") if self.preset else [{}]
        files = read_file_axes(self.config) if self.config else [{}]
        for preset, file in product(presets, files):
            axes = merge_axes(defaults, preset, file, flags)
            for dataset, fold_count in product(axes["dataset"], axes["folds"]):
                dataset_axes = PRESET_AXES_BY_DATASET.get(dataset, {}) if self.preset else {}
                model = default_model or get_default_model(dataset)
                repetitions = _get_repetition_axes(replace(common, folds=fold_count))
                fixed: Axes = {"dataset": [dataset], "folds": [fold_count]}
                yield merge_axes({"model": [model]}, repetitions, dataset_axes, axes, fixed)

    def _get_flag_axes(self, common: TrainOptions) -> Axes:
        unset = replace(UNSET, annotations=Path())  # relative to the current working directory
        flags = {key: value for key, value in vars(common).items() if value != getattr(unset, key)}
        lists: Axes = {
            "model": self.models,
            "fusion": self.fusions,
            "streams": self.stream_sets,
            "text": self.texts,
            "seed": self.seeds or (_get_repetition_axes(common)["seed"] if "seed" in flags else ()),
            RATE_SEARCH: self.pick_learning_rate,
        }
        return {**parse_flag_axes(flags), **{key: axis for key, axis in lists.items() if axis}}


def _get_repetition_axes(options: TrainOptions) -> Axes:
    """Each row is repeated over its folds, or else over seeds."""
    if options.folds:
        return {"seed": [options.seed], "fold": range(options.folds)}
    return {"seed": range(options.seed, options.seed + _DEFAULT_SEED_COUNT)}


def make_empty_grid_error(causes: Sequence[str]) -> ReelqaError:
    first_causes = list(dict.fromkeys(causes))[:3]
    return ReelqaError(f"the grid has no run that can be made: {'; '.join(first_causes)}")


class _Expander:
    """Takes the product of axes. A component's option is an axis only for those that declare it."""

    def __init__(self) -> None:
        self.exclusions: list[str] = []
        self._requested_keys: dict[str, None] = {}
        self._declared_options: dict[str, dict[str, list[str]]] = defaultdict(dict)
        """By role and component name."""

    def expand(self, axes: Axes) -> Iterator[dict[str, Any]]:
        self._requested_keys |= dict.fromkeys(key for key in axes if "." in key)
        for model, fusion in product(axes["model"], axes["fusion"]):
            names = {"dataset": axes["dataset"][0], "model": model, "fusion": fusion}
            declarations = _load_declarations(**names)
            if not declarations:
                cause = f"{to_short_name(model)} has no fusion {to_short_name(fusion)}"
                self.exclusions.append(cause)
                continue
            applicable = {key: axis for key, axis in axes.items() if "." not in key}
            for role, name in names.items():
                applicable[role] = [name]
                applicable |= self._select_axes(axes, role, to_short_name(name), declarations[role])
            for values in product(*applicable.values()):
                yield dict(zip(applicable, values, strict=True))

    def require_every_option_used(self) -> None:
        for key in self._requested_keys:
            role, _, option = key.partition(".")
            declared = self._declared_options[role]
            if not any(option in names for names in declared.values()):
                valid = [
                    f"{owner} has {', '.join(declared[owner]) or 'none'}" for owner in declared
                ]
                raise ReelqaError(
                    f"no {role} in the grid has the option {option}: {'; '.join(valid)}"
                )

    def _select_axes(
        self, axes: Axes, role: str, name: str, declaration: Callable[..., Any]
    ) -> Axes:
        """Return the axes of the options that the component `name` declares, validated."""
        defaults = get_keyword_defaults(declaration)
        self._declared_options[role][name] = list(defaults)
        selected = {}
        for option, default in defaults.items():
            values = axes.get(f"{role}.{option}")
            if values is None:
                continue
            if isinstance(values, FlatList) and isinstance(default, tuple | list):
                values = [tuple(values)]
            if not values:
                raise ReelqaError(f"{option} has an empty list of values, so nothing would be run")
            for value in values:
                validate_options(declaration, {option: value}, f"the {name} {role}")
            selected[f"{role}.{option}"] = values
        return selected


def _load_declarations(dataset: str, model: str, fusion: str) -> dict[str, Callable[..., Any]]:
    """Return what declares each role's options, or nothing if only other models have `fusion`."""
    from reelqa.fusion import OPERATORS  # these import torch, which --help must not
    from reelqa.models import MODELS
    from reelqa.models.factory import IncompatibleConfigError, require_fusion

    try:
        require_fusion(model, fusion)
    except IncompatibleConfigError:
        return {}
    has_options = fusion not in MODELS[model].plain_fusions
    return {
        "dataset": DATASETS[dataset],
        "model": MODELS[model].Options,
        "fusion": OPERATORS[fusion] if has_options else lambda: None,
    }


def _create_points(combinations: Sequence[dict[str, Any]], common: TrainOptions) -> list[GridPoint]:
    rate_searches = [RATE_SEARCH in values for values in combinations]
    for values in combinations:
        if RATE_SEARCH in values:
            values["learning_rate"] = values.pop(RATE_SEARCH)
    all_options = [_create_options(values, common) for values in combinations]
    settings = [v | vars(options) for v, options in zip(combinations, all_options, strict=True)]
    varied_keys = []
    for key in sorted({key for values in combinations for key in values}):
        axis = [values[key] for values in settings if key in values]
        if any(value != axis[0] for value in axis):
            varied_keys.append(key)
    points: dict[TrainOptions, GridPoint] = {}
    for values, options, picks_rate in zip(settings, all_options, rate_searches, strict=True):
        varied = {key: values[key] for key in varied_keys if key in values}
        points.setdefault(options, GridPoint(options, varied, picks_rate))
    return list(points.values())


def _create_options(values: Mapping[str, Any], common: TrainOptions) -> TrainOptions:
    changes = {key: value for key, value in values.items() if "." not in key}
    changes["streams"] = parse_stream_set(changes.get("streams", ()))
    for role in COMPONENT_ROLES:
        prefix = f"{role}."
        pairs = {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
        changes[f"{role}_options"] = format_pairs(pairs)
    return replace(common, **changes)
