"""Parsed views of options, for runs of every kind."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import Any, TypeVar

from reelqa.util.component_options import get_option_traits, parse_pairs

Group = TypeVar("Group")

COMPONENT_ROLES = ("dataset", "model", "fusion")
CODE_ROLES = (*COMPONENT_ROLES, "frame_selection")
"""The options that may name code from outside reelqa."""


@dataclass(frozen=True)
class ComponentSpec:
    """A dataset, model or fusion operator, with its own options."""

    name: str
    options: Mapping[str, Any]


@lru_cache(maxsize=1024)
def parse_component(role: str, name: str, pairs: tuple[str, ...]) -> ComponentSpec:
    """Parse the NAME=VALUE `pairs` of `--ROLE-options`. Equal arguments share one result."""
    return ComponentSpec(name, MappingProxyType(parse_pairs(pairs, f"--{role}-options")))


def get_option_group(options: object, group: type[Group]) -> Group:
    """Return an instance of the dataclass `group` with the values that `options` has."""
    return group(**{name: getattr(options, name) for name in get_option_traits(group)})
