"""The errors that a user can cause, and helpers that validate values and format messages."""

import os
import re
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import islice
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

T = TypeVar("T")

DEBUG_VARIABLE = "REELQA_DEBUG"
_URL_SCHEME = re.compile(r"(\w+::)*[a-z][a-z0-9+.-]+:", re.IGNORECASE)


class ReelqaError(Exception):
    """Bad input or settings. The message names the cause and, where there is one, the remedy."""


class ClipError(ReelqaError):
    """One clip cannot be used; the others can."""


class LockHeldError(ReelqaError):
    """Another process holds the lock on this output."""


class AbortedError(ReelqaError):
    """Work started and could not continue. Completed results are kept."""


@dataclass(frozen=True)
class Failure:
    """An exception in a form that can be stored or sent from a worker."""

    cause: str
    """A one-line message."""
    traceback: str = ""
    """Empty for a ReelqaError, unless --debug is given."""

    @classmethod
    def from_exception(cls, error: BaseException) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        if isinstance(error, ReelqaError):
            return cls(str(error), trace if is_debug_enabled() else "")
        if isinstance(error, OSError) and error.strerror:
            return cls(describe_os_error(error), trace)
        first_line = str(error).strip().partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
        if frames := traceback.extract_tb(error.__traceback__):
            cause += f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
        return cls(cause, trace)

    def __str__(self) -> str:
        """The cause, and with --debug the traceback."""
        if is_debug_enabled() and self.traceback:
            return f"{self.cause}\n{self.traceback.rstrip()}"
        return self.cause


def is_debug_enabled() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "") not in ("", "0")


def describe_os_error(error: OSError) -> str:
    """Format as "runs/a/last.safetensors: No space left on device"."""
    paths = [str(path) for path in (error.filename, error.filename2) if path is not None]
    if not (paths and error.strerror):
        return error.strerror or str(error)
    return f"{' -> '.join(paths)}: {error.strerror}"


@contextmanager
def add_path_to_os_error(path: str | Path) -> Iterator[None]:
    """Set `filename` on an OSError that lacks it, such as ENOSPC from an open file."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = str(path)
        raise


def get_by_name(table: Mapping[str, T], name: str, description: str) -> T:
    """Return `table[name]`, or raise an error that lists the valid names."""
    if name not in table:
        raise ReelqaError(f"unknown {description} {name!r}; choose from {', '.join(table)}")
    return table[name]


def format_truncated_list(names: Collection[Any], max_count: int = 5) -> str:
    listed = ", ".join(map(str, islice(names, max_count)))
    return listed if len(names) <= max_count else f"{listed} and {len(names) - max_count:,} more"


def require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < float("inf"):
            raise ReelqaError(f"{name} must be above 0, not {value}")


def require_local_path(path: str | PathLike[str]) -> None:
    """Refuse a URL, also after `Path` has made it `s3:/bucket` or joined it to a directory."""
    absolute = Path(path).absolute()
    for ancestor in (absolute, *absolute.parents):
        if not _URL_SCHEME.fullmatch(ancestor.name):
            continue
        if ancestor.parent == Path.cwd() or not ancestor.exists():
            url = f"{ancestor.name}//{'/'.join(absolute.relative_to(ancestor).parts)}"
            raise ReelqaError(f"{url} is a URL; use a local path or a mounted file system")


def require_declared_types(options: Any) -> None:
    """Check each dataclass field against its annotation, for values from Python or TOML."""
    for field in fields(options):
        value = getattr(options, field.name)
        if not matches_type(value, field.type):
            expected = describe_type(field.type)
            raise ReelqaError(f"{field.name} cannot be {value!r}; it takes {expected}")
        if value is not None and field.type in (Path, Path | None, tuple[Path, ...]):
            for path in value if isinstance(value, tuple | list) else [value]:
                require_local_path(path)


def describe_type(annotation: Any) -> str:
    return (
        annotation.__name__
        if isinstance(annotation, type)
        else str(annotation).replace("typing.", "")
    )


def matches_type(value: Any, annotation: Any) -> bool:
    """Like `isinstance`, but an int matches float, a list tuple, and a str or Path either."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return value in members
    if origin in (Union, UnionType):
        return any(matches_type(value, member) for member in members)
    if origin in (tuple, list, Sequence):
        is_sequence = isinstance(value, tuple | list)
        return is_sequence and all(matches_type(item, members[0]) for item in value)
    if annotation is Any or not isinstance(origin or annotation, type):
        return True
    if isinstance(value, bool) and annotation in (int, float):
        return False
    accepted_types: dict[type, Any] = {
        int: Integral,
        float: Real,
        str: str | PathLike,
        Path: str | PathLike,
    }
    return isinstance(value, accepted_types.get(annotation, origin or annotation))


def describe_differences(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = ""
) -> list[str]:
    """Describe each setting that differs between two nested records."""
    differences = []
    for key in {**old, **new}:
        old_value, new_value = old.get(key), new.get(key)
        if isinstance(old_value, Mapping) and isinstance(new_value, Mapping):
            differences += describe_differences(old_value, new_value, f"{prefix}{key}.")
        elif old_value != new_value:
            differences.append(f"{prefix}{key} was {old_value!r:.80} and is now {new_value!r:.80}")
    return differences
