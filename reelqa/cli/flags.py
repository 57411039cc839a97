"""Parse a command's signature as flags.

tyro shows one --help panel for each dataclass, inherited fields included. An options class has a
flat constructor and inherits its groups, so each of its bases is passed to tyro separately.
"""

import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import MISSING
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

import tyro

from reelqa.util.errors import ReelqaError, require_local_path
from reelqa.util.object_storage import Location, ObjectPath, parse_location

T = TypeVar("T")

_CONFIG = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff)
_REGISTRY = tyro.constructors.ConstructorRegistry()


@_REGISTRY.primitive_rule
def _get_location_spec(
    type_info: tyro.constructors.PrimitiveTypeInfo,
) -> tyro.constructors.PrimitiveConstructorSpec[str] | None:
    """Parse a `Location` as a string, because tyro would print an invalid URL with its secrets."""
    if ObjectPath not in get_args(type_info.type):
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="PATH|URL",
        instance_from_str=lambda words: _LocationText(words[0]),
        is_instance=lambda value: value is None or isinstance(value, Location),
        str_from_instance=lambda value: [str(value)],
    )


class _LocationText(str):
    """The value of a `Location` flag, before it is parsed."""


def parse_arguments(
    command: Callable[..., Any], common: type[T], arguments: Sequence[str] | None, prog: str | None
) -> tuple[Callable[[], Any], T]:
    """Return `command` bound to its flags, and an instance of the `common` options."""
    signature = inspect.signature(command)
    types = get_type_hints(command, include_extras=True)
    flags = []
    panels: list[Parameter] = []
    for name, parameter in signature.parameters.items():
        if dataclasses.is_dataclass(types[name]):
            panels += _iter_panels(types[name], parameter.default)
        else:
            flags.append(parameter.replace(annotation=_annotate(types[name], parameter.default)))
    panels += _iter_panels(common, Parameter.empty)

    values = _parse_signature(inspect.Signature([*flags, *panels]), command, arguments, prog)
    for panel in panels:
        values |= _get_init_values(values.pop(panel.name))
    _reject_repeated_lists(values, sys.argv[1:] if arguments is None else arguments)
    values = {name: _parse_locations(value) for name, value in values.items()}

    def create_options(options_class: Any) -> Any:
        fields = dataclasses.fields(options_class)
        return options_class(**{field.name: values[field.name] for field in fields if field.init})

    def call_command() -> Any:
        bound = signature.bind_partial()
        for name in signature.parameters:
            is_options = dataclasses.is_dataclass(types[name])
            bound.arguments[name] = create_options(types[name]) if is_options else values[name]
        return command(*bound.args, **bound.kwargs)

    return call_command, create_options(common)


def _parse_signature(
    signature: inspect.Signature,
    command: Callable[..., Any],
    arguments: Sequence[str] | None,
    prog: str | None,
) -> dict[str, Any]:
    def collect_values(*positional: Any, **named: Any) -> dict[str, Any]:
        bound = signature.bind(*positional, **named)
        bound.apply_defaults()
        return bound.arguments

    collect_values.__doc__ = command.__doc__
    collect_values.__signature__ = signature  # type: ignore[attr-defined]
    collect_values.__annotations__ = {n: p.annotation for n, p in signature.parameters.items()}
    return tyro.cli(collect_values, args=arguments, prog=prog, config=_CONFIG, registry=_REGISTRY)


def _get_init_values(options: Any) -> dict[str, Any]:
    fields = dataclasses.fields(options)
    return {field.name: getattr(options, field.name) for field in fields if field.init}


def _reject_repeated_lists(values: Mapping[str, Any], arguments: Sequence[str]) -> None:
    """tyro would silently drop `a=1` from `--fusion-options a=1 --fusion-options b=2`."""
    flags = [word.partition("=")[0].replace("_", "-") for word in arguments]
    for name, value in values.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, tuple | list) and flags.count(flag) > 1:
            raise ReelqaError(f"{flag} is given more than once; list all of its values after one")


def _parse_locations(value: object) -> object:
    """Parse the value of a `Location` flag, and refuse a URL as the value of a `Path` flag."""
    if isinstance(value, tuple | list):
        return type(value)(map(_parse_locations, value))
    if isinstance(value, Path):
        require_local_path(value)
    return parse_location(value) if isinstance(value, _LocationText) else value


def _iter_panels(options_class: type, defaults: object) -> Iterator[Parameter]:
    """Yield a parameter for `options_class` and for each base that declares fields."""
    remaining = {field.name for field in dataclasses.fields(options_class) if field.init}
    for base in options_class.__mro__:
        names = remaining & inspect.get_annotations(base).keys()
        remaining -= names
        if not names:
            continue
        # tyro appends "options" to the title. `dataclass` uses the signature as a missing __doc__.
        title = " ".join(re.findall("[A-Z][^A-Z]*", base.__name__.removesuffix("Options"))).lower()
        summary = inspect.cleandoc(base.__doc__ or "").partition("\n")[0]
        if summary.startswith(f"{base.__name__}("):
            summary = ""
        view = _create_view(base, names, defaults)
        heading = tyro.conf.arg(name=title, help=summary)
        annotation = Annotated[view, heading]  # type: ignore[valid-type]
        yield Parameter(f"{base.__name__}_panel", Parameter.KEYWORD_ONLY, annotation=annotation)


def _create_view(options_class: type, names: set[str], defaults: object) -> type:
    """Return a subclass with only `names` as flags and no validation. It inherits their help."""
    types = get_type_hints(options_class, include_extras=True)
    fields: list[tuple[str, Any, Any]] = []
    for field in dataclasses.fields(options_class):
        if field.name not in names:
            fields.append((field.name, Any, dataclasses.field(default=None, init=False)))
            continue
        default = getattr(defaults, field.name, field.default)
        factory = field.default_factory if default is MISSING else partial(copy, default)
        annotation = _annotate(types[field.name], default)
        fields.append((field.name, annotation, dataclasses.field(default_factory=factory)))
    return dataclasses.make_dataclass(
        options_class.__name__,
        fields,
        bases=(options_class,),
        namespace={"__post_init__": lambda self: None},
        frozen=True,
        kw_only=True,
    )


def _annotate(annotation: Any, default: object) -> Any:
    """Hide an uninformative default from --help: None, an empty tuple, or a boolean."""
    if default is None:
        # As a switch without a value, `bool | None` could never be set to False.
        annotation = Annotated[annotation, tyro.conf.DisallowNone, tyro.conf.FlagConversionOff]
    if default is None or default == () or isinstance(default, bool):
        annotation = Annotated[annotation, tyro.conf.arg(help_behavior_hint="")]
    return annotation
