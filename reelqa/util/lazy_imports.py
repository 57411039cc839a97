"""Export names from a package without importing their modules until they are used."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def create_lazy_getattr(package: str, modules_by_name: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` that imports each name from its module."""

    def get_attribute(name: str) -> Any:
        if name not in modules_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(modules_by_name[name]), name)

    return get_attribute
