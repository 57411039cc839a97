"""Declare options, and parse and validate those that are given as NAME=VALUE."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, get_type_hints

from reelqa.util.errors import ReelqaError, describe_type, matches_type

T = TypeVar("T")

_LITERALS = {"true": True, "false": False, "none": None, "null": None}


class OptionTraits(NamedTuple):
    """How an option relates to the run that records it."""

    affects_identity: bool = True
    """Whether two runs that differ in this option are different experiments."""
    is_input_path: bool = False
    """Whether the value names a file or directory that the run reads."""
    resumable: bool = False
    """Whether a run may be resumed with another value, although it affects identity."""


def option(
    default: T,
    *,
    affects_identity: bool = True,
    is_input_path: bool = False,
    resumable: bool = False,
) -> T:
    """A dataclass field with `OptionTraits`. A `default` of `dataclasses.MISSING` requires it."""
    traits = OptionTraits(affects_identity, is_input_path, resumable)
    return dataclasses.field(default=default, metadata={OptionTraits: traits})


def get_option_traits(options: Any) -> dict[str, OptionTraits]:
    """The traits of each field of a dataclass or an instance. A plain field has the defaults."""
    fields = dataclasses.fields(options)
    return {field.name: field.metadata.get(OptionTraits, OptionTraits()) for field in fields}


def split_pair(
    pair: str, flag: str, usage: str = "NAME=VALUE", *, allow_empty_value: bool = False
) -> tuple[str, str]:
    """Split at the first "=", and strip both sides. `flag` and `usage` appear in the error."""
    name, separator, value = map(str.strip, pair.partition("="))
    if not (name and separator and (value or allow_empty_value)):
        raise ReelqaError(f"{flag} takes {usage}, got {pair!r}")
    return name, value


def parse_string_pairs(
    pairs: Iterable[str], flag: str, usage: str = "NAME=VALUE"
) -> dict[str, str]:
    """["frames=vit-b"] -> {"frames": "vit-b"}. Names and values keep their spelling."""
    return _to_unique_dict((split_pair(pair, flag, usage) for pair in pairs), flag)


def parse_pairs(pairs: Iterable[str], flag: str) -> dict[str, Any]:
    """["rank=5", "drop-out=0.1"] -> {"rank": 5, "drop_out": 0.1}."""
    usage = "NAME=VALUE, such as dropout=0.1"
    items = (split_pair(pair, flag, usage, allow_empty_value=True) for pair in pairs)
    parsed = ((name.replace("-", "_"), parse_value(text)) for name, text in items)
    return _to_unique_dict(parsed, flag)


def _to_unique_dict(items: Iterable[tuple[str, T]], flag: str) -> dict[str, T]:
    values: dict[str, T] = {}
    for name, value in items:
        if name in values:
            raise ReelqaError(f"{flag} gives {name} twice")
        values[name] = value
    return values


def format_pairs(values: Mapping[str, Any]) -> tuple[str, ...]:
    """The inverse of `parse_pairs`, normalized so that equal options give equal strings."""
    return tuple(f"{name}={_format_value(values[name])}" for name in sorted(values))


def get_keyword_defaults(component: Callable[..., Any]) -> dict[str, Any]:
    """The keyword-only arguments of a class or a `kw_only` dataclass, with their defaults."""
    parameters = inspect.signature(component).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def validate_options(
    component: Callable[..., Any], values: Mapping[str, Any], owner: str
) -> dict[str, Any]:
    """Refuse options that `component` does not declare, or of the wrong type.

    An option without an annotation takes the type of its default. `owner` names the component in
    errors, as in "the block operator".
    """
    defaults = get_keyword_defaults(component)
    if unknown := [name for name in values if name not in defaults]:
        valid = ", ".join(defaults) or "no options"
        raise ReelqaError(f"{owner} has no option {', '.join(unknown)}; it has {valid}")
    types = _get_declared_types(component, defaults)
    checked = {}
    for name, value in values.items():
        if name in types and not matches_type(value, types[name]):
            expected = describe_type(types[name])
            raise ReelqaError(f"{name} of {owner} cannot be {value!r}; it takes {expected}")
        checked[name] = tuple(value) if isinstance(value, list) else value
    return checked


def _get_declared_types(
    component: Callable[..., Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    scalar_types = (bool, int, float, str)
    types = {name: type(value) for name, value in defaults.items() if type(value) in scalar_types}
    if isinstance(component, type):
        types |= get_type_hints(component)  # a dataclass's fields
        component = inspect.getattr_static(component, "__init__")
    return types | (get_type_hints(component) if inspect.isfunction(component) else {})


def parse_value(text: str) -> Any:
    """A boolean, None, number or JSON value if `text` is one, else `text`. A list is a tuple."""
    if text.lower() in _LITERALS:
        return _LITERALS[text.lower()]
    for parse in (int, float, json.loads):
        try:
            value = parse(text)
        except ValueError:
            continue
        return tuple(value) if isinstance(value, list) else value
    return text


def _format_value(value: Any) -> str:
    if isinstance(value, str) and parse_value(value) == value:
        return value
    return json.dumps(value, default=str)
