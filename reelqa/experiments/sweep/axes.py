"""Parse a grid's axes from a TOML file or from flags, and define the presets."""

import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import Any

from reelqa.datasets.records import read_text
from reelqa.runs.options import COMPONENT_ROLES
from reelqa.runs.train_options import MODEL_SHORTHANDS, TrainOptions
from reelqa.util.component_options import get_option_traits, parse_pairs, parse_value
from reelqa.util.errors import ReelqaError, get_by_name
from reelqa.util.object_storage import parse_location
from reelqa.util.registry import to_absolute_name

Axes = Mapping[str, Sequence[Any]]
"""Values by `TrainOptions` field or component option ("fusion.rank"). Every combination is run."""

RATE_SEARCH = "pick_learning_rate"
"""An axis of learning rates, of which a report shows the best on validation."""

_ROLE_BY_FIELD = {f"{role}_options": role for role in COMPONENT_ROLES}
_LIST_FIELDS = ("rename", "columns", "trackers")  # a single value of these is itself a list
_RATE_KEYS = {"learning_rate", RATE_SEARCH}
_SYNONYMS = (
    _RATE_KEYS,
    {"fusion_dim", "fusion.hidden_dim"},
    *({name, f"model.{name}"} for name in MODEL_SHORTHANDS),
)
_KEYS = {name: name for name in (*(field.name for field in fields(TrainOptions)), RATE_SEARCH)}

_OPERATORS = ("concat", "no-question", "mcb", "mlb", "mfb", "mfh", "blocktucker", "block")
_TEXTS = ("glove", "bert")
PRESETS: dict[str, list[Axes]] = {
    "operators": [
        {"model": ["tvqa"], "fusion": _OPERATORS, "streams": ["V,I"], "text": ["glove"]},
        {"model": ["tvqa"], "fusion": _OPERATORS, "streams": ["S,V,I"], "text": _TEXTS},
    ],
    "dual-stream": [
        {"model": ["tvqa"], "fusion": ["concat"], "streams": ["S,I"], "text": _TEXTS},
        {"model": ["dual-stream"], "fusion": ["mcb", "mfh"], "streams": ["S,I"], "text": _TEXTS},
    ],
    "dcca": [
        {
            "model": ["tvqa"],
            "fusion": ["concat", "dcca"],
            "streams": ["V,I", "S,V,I"],
            "text": _TEXTS,
        }
    ],
    "hme": [{"model": ["hme"], "fusion": ["concat", "mcb"], "text": ["glove"]}],
}
"""The four experiments of "Trying Bilinear Pooling in Video-QA", each with its baseline."""
PRESET_AXES_BY_DATASET: dict[str, Axes] = {
    "egovqa": {"fold": [0, 1, 2]},
    "tvqa": {"thinning": ["first"]},
}


class FlatList(tuple):
    """A flat list for a component's option. It is an axis, unless that option takes a list."""


def merge_axes(*layers: Axes) -> dict[str, Sequence[Any]]:
    """Each layer overrides the axes of the layers before it, and their synonyms."""
    axes: dict[str, Sequence[Any]] = {}
    for layer in layers:
        if layer.keys() >= _RATE_KEYS:
            raise ReelqaError("give learning-rate or pick-learning-rate, not both")
        for names in _SYNONYMS:
            if names & layer.keys():
                axes = {key: values for key, values in axes.items() if key not in names}
        axes |= layer
    return axes


def parse_flag_axes(flags: Mapping[str, Any]) -> Axes:
    """Parse fields of `TrainOptions`. A component's option may list values, as in rank=5,10."""
    axes: dict[str, Sequence[Any]] = {}
    for key, value in flags.items():
        if key in _ROLE_BY_FIELD:
            axes |= _parse_pair_axes(_ROLE_BY_FIELD[key], value)
        else:
            axes[key] = [value]
    return axes


def read_file_axes(file: Path) -> list[Axes]:
    """Return the axes of each [[grid]] table of a sweep file, merged over the file's top level."""
    try:
        top_level = tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise ReelqaError(f"{file} is not valid TOML: {error}") from None
    tables = _to_list(top_level.pop("grid", {}))
    if not all(isinstance(table, dict) for table in tables):
        raise ReelqaError(f"{file}: grid must be tables, each headed [[grid]]")
    shared_axes = _parse_table(top_level, file)
    table_axes = [axes for table in tables for axes in _parse_table(table, file)]
    return [merge_axes(*pair) for pair in product(shared_axes, table_axes)]


def parse_stream_set(value: str | Iterable[str]) -> tuple[str, ...]:
    """Parse "S,I", or a list of names."""
    text = value if isinstance(value, str) else ",".join(map(str, value))
    return tuple(re.findall(r"[^\s,+]+", text))


def _parse_table(table: Mapping[str, Any], file: Path) -> list[Axes]:
    """The result has several items if a component's options are a list of sets."""
    axes: dict[str, Sequence[Any]] = {}
    option_sets = []
    parsed_keys = set()
    for spelling, value in table.items():
        key = get_by_name(_KEYS, spelling.replace("-", "_"), f"option in {file}")
        if key in parsed_keys:
            raise ReelqaError(f"{file} gives {spelling} twice")
        parsed_keys.add(key)
        if key in _ROLE_BY_FIELD:
            option_sets.append(_parse_option_sets(_ROLE_BY_FIELD[key], value, file))
        else:
            axes[key] = _parse_axis(key, value, file)
    return [merge_axes(axes, *sets) for sets in product(*option_sets)]


def _parse_axis(key: str, value: Any, file: Path) -> list[Any]:
    items = _to_list(value)
    if key in _LIST_FIELDS and not (items and isinstance(items[0], list)):
        return [items]
    if not items:
        raise ReelqaError(f"{file}: {key} has an empty list of values, so nothing would be run")
    if key == "streams" and not all(isinstance(item, str | list) for item in items):
        raise ReelqaError(f'{file}: streams cannot be {value!r}; write it as ["S,I", "V,I"]')
    if key != RATE_SEARCH and get_option_traits(TrainOptions)[key].is_input_path:
        locations = [parse_location(str(item)) for item in items]
        return [
            file.parent / location.expanduser() if isinstance(location, Path) else location
            for location in locations
        ]
    if key in COMPONENT_ROLES:
        return [to_absolute_name(str(item), file.parent) for item in items]
    return items


def _parse_option_sets(role: str, value: Any, file: Path) -> list[Axes]:
    """Parse a table, NAME=VALUE strings, or a list of either."""
    if isinstance(value, dict):
        return [{f"{role}.{name.replace('-', '_')}": _to_axis(v) for name, v in value.items()}]
    items = _to_list(value)
    if all(isinstance(item, str) for item in items):
        return [_parse_pair_axes(role, items)]
    if all(isinstance(item, dict | list) for item in items):
        return [axes for item in items for axes in _parse_option_sets(role, item, file)]
    raise ReelqaError(
        f"{file}: {role}-options cannot be {value!r}; give a table, such as {{dropout = [0, 0.2]}}"
    )


def _parse_pair_axes(role: str, pairs: Iterable[str]) -> Axes:
    """Commas separate the values of an axis. Repeating an option appends to its axis."""
    axes: dict[str, Sequence[Any]] = {}
    for pair in pairs:
        ((name, value),) = parse_pairs([pair], f"--{role}-options").items()
        values = _to_axis(value)
        if isinstance(value, str) and "," in value:
            values = [parse_value(word.strip()) for word in value.strip("[]").split(",") if word]
        key = f"{role}.{name}"
        axes[key] = [*axes[key], *values] if key in axes else values
    return axes


def _to_axis(value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value]
    is_nested = any(isinstance(item, list) for item in value)
    return list(value) if is_nested else FlatList(value)


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
