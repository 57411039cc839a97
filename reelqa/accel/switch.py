"""The switch that disables fast paths, and the check that each passes before its first use."""

import importlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from reelqa.util.errors import ReelqaError
from reelqa.util.process_resources import override_environment

logger = logging.getLogger(__name__)

SWITCH_VARIABLE = "REELQA_NO_FAST_PATHS"
"""1 disables every path. A comma-separated list of names disables those paths."""

PATHS = {
    "products": "matmul",
    "lstm": "lstm",
    "dropout": "dropout",
    "signed_root": "signed_root",
    "nuclear_norm": "nuclear_norm",
    "cache_pieces": None,
    "folding": "tuning",
    "fused_convolutions": "fused_convolutions",
    "winograd": "winograd",
    "allocator": "allocator",
}
"""Each path's module, whose `check()` raises if the path is unusable. None needs no check."""


class MismatchError(Exception):
    """A fast path's result differs from that of its reference implementation."""


class UnsupportedPlatformError(Exception):
    """A path does not apply to this machine. Unlike a failed check, this gives no warning."""


def is_on(path: str) -> bool:
    """Return whether the fast path `path` is enabled and has passed its check on this machine."""
    return _get_disabled_reason(path) is None


def status() -> dict[str, str]:
    """Map each path to "on", or to "off: " and the reason. Most paths apply only to a CPU."""
    reasons = {path: _get_disabled_reason(path) for path in PATHS}
    return {path: f"off: {reason}" if reason else "on" for path, reason in reasons.items()}


@contextmanager
def no_fast_paths(*paths: str) -> Iterator[None]:
    """Disable `paths`, or all paths, in this process and in tasks submitted within the context.

    A network that `tune` has already rewritten is unaffected.
    """
    disabled = _parse_path_names(",".join(paths)) if paths else frozenset(PATHS)
    with override_environment({SWITCH_VARIABLE: ",".join(sorted(disabled | get_disabled_paths()))}):
        yield


def get_disabled_paths() -> frozenset[str]:
    return _parse_path_names(os.environ.get(SWITCH_VARIABLE, ""))


@cache
def _parse_path_names(setting: str) -> frozenset[str]:
    if setting.lower() in ("", "0", "false"):
        return frozenset()
    if setting.lower() in ("1", "true"):
        return frozenset(PATHS)
    names = frozenset(name.strip() for name in setting.split(","))
    if not names <= PATHS.keys():
        raise ReelqaError(
            f"{SWITCH_VARIABLE} cannot be {setting!r}; it takes 1, or any of {','.join(PATHS)}"
        )
    return names


def _get_disabled_reason(path: str) -> str | None:
    if path in get_disabled_paths():
        return "switched off"
    return _run_check(path)


@cache
def _run_check(path: str) -> str | None:
    """Run the path's check, and return the reason if the path is unusable."""
    # Imported here because every command imports this module, including `reelqa --help`.
    from concurrent.futures import ThreadPoolExecutor

    if PATHS[path] is None:
        return None
    module = importlib.import_module(f"reelqa.accel.{PATHS[path]}")
    try:
        # A new thread has none of the caller's modes: autocast, inference, or fake tensors.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(module.check).result()
    except UnsupportedPlatformError as reason:
        return str(reason)
    except (MismatchError, AttributeError, RuntimeError) as error:
        # torch.ops raises AttributeError for a removed operator and RuntimeError for a changed one.
        first_line = str(error).partition("\n")[0]
        cause = f"it failed its check ({type(error).__name__}: {first_line})"
        logger.warning(f"The {path} fast path is off, and plain torch is used instead: {cause}")
        return cause
    return None
