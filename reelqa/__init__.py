"""Video question answering: raw clips to Zarr feature stores to trained models."""

import importlib
from typing import TYPE_CHECKING, Any

from reelqa.util.errors import ReelqaError

if TYPE_CHECKING:
    from reelqa.inference.search import SearchIndex, search
    from reelqa.store import open_store
    from reelqa.workflows.ask import ask, asking

__all__ = ["ReelqaError", "SearchIndex", "ask", "asking", "open_store", "search"]

_MODULES_BY_NAME = {
    "SearchIndex": "reelqa.inference.search",
    "ask": "reelqa.workflows.ask",
    "asking": "reelqa.workflows.ask",
    "open_store": "reelqa.store",
    "search": "reelqa.inference.search",
}
_PACKAGES = (
    *("accel", "cluster", "datasets", "decode", "experiments", "extract", "features", "fusion"),
    *("models", "store", "streams", "tasks", "train", "workflows"),
)


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `reelqa --help` loads neither NumPy nor torch.
    if name in _MODULES_BY_NAME:
        return getattr(importlib.import_module(_MODULES_BY_NAME[name]), name)
    if name in _PACKAGES:
        return importlib.import_module(f"reelqa.{name}")
    raise AttributeError(f"module 'reelqa' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
