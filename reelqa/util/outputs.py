"""Write the output files that a user names, without overwriting inputs or unrelated files."""

import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from zipfile import BadZipFile

from reelqa.util.errors import ReelqaError, add_path_to_os_error, require_local_path
from reelqa.util.files import PathLike, atomic_write
from reelqa.util.object_storage import ObjectPath

OutputDetector = Callable[[Path], bool]
"""Returns whether an existing file is a previous output of the same kind."""

_RECORDS = ("run.json", "sweep.json")
_RUN_FILES = re.compile(r"(run|sweep|lexicon|questions|results-.*)\.json|.*\.safetensors|\.lock")
_PARSER_ERRORS = (OSError, ValueError, TypeError, AttributeError, BadZipFile)
_SPLIT_NAMES = ("train", "val", "valid", "validation", "dev", "test", "questions")
_HEAD_BYTES = 64 * 1024


def require_safe_output(
    path: PathLike,
    *,
    inputs: Iterable[PathLike | ObjectPath | None] = (),
    is_previous_output: OutputDetector | None = None,
) -> None:
    """Raise unless a file may be written at `path`. Call it before any long computation.

    A device or a pipe, such as /dev/stdout, is always accepted. A symlink is checked as its target.
    Always rejected are an input, a path in a store, a file name that runs and sweeps use, and a
    file in an input directory that would be read as a split, such as test.csv.

    Args:
        inputs: The files and directories that the command reads. None and URLs are ignored.
        is_previous_output: Recognizes a previous output by its content. A non-empty file is
            replaced only if this returns True. It may raise a parser's error on another format.
    """
    require_local_path(path)
    path = Path(path)
    if is_stream(path):
        return
    if cause := _check_location(path) or _check_file(path, inputs, is_previous_output):
        raise ReelqaError(f"will not write {path}: {cause}")


@contextmanager
def write_output_file(
    path: PathLike,
    *,
    inputs: Iterable[PathLike | ObjectPath | None] = (),
    is_previous_output: OutputDetector | None = None,
) -> Iterator[Path]:
    """Check `path` as `require_safe_output` does, and yield a temporary path to write to.

    On success the temporary file atomically replaces `path`, or is copied to it if `path` is a
    device or a pipe. Its suffix may differ from that of `path`.
    """
    path = Path(path)
    require_safe_output(path, inputs=inputs, is_previous_output=is_previous_output)
    if is_stream(path):
        with tempfile.TemporaryDirectory() as temporary_directory:
            temporary = Path(temporary_directory, path.name)
            with add_path_to_os_error(temporary_directory):
                yield temporary
            _copy_to_stream(temporary, path)
        return
    target = _resolve_path(path)
    with atomic_write(target, hidden=False) as temporary:
        yield temporary
        if target.exists():
            shutil.copymode(target, temporary)


@contextmanager
def write_output_directory(path: PathLike) -> Iterator[Path]:
    """Yield an empty directory that becomes `path`, which must be new or empty, on success."""
    require_local_path(path)
    target = _resolve_path(Path(path))
    cause = _check_location(Path(path))
    if not cause and target.exists() and (not target.is_dir() or any(target.iterdir())):
        cause = "it exists; name a new directory"
    if cause:
        raise ReelqaError(f"will not write {path}: {cause}")
    with atomic_write(target, hidden=False) as temporary:
        temporary.mkdir()
        yield temporary


def create_prefix_detector(prefix: bytes, *, pattern: bytes | None = None) -> OutputDetector:
    """Recognize an output that starts with `prefix`, or with a match of the regex `pattern`."""
    regex = re.compile(b"|".join(filter(None, [re.escape(prefix), pattern])))
    return lambda path: bool(regex.match(_read_head(path)))


def create_marker_detector(mark: bytes) -> OutputDetector:
    """Recognize an output by a mark in its first 64 KB, such as an image's metadata."""
    return lambda path: mark in _read_head(path)


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _resolve_path(path: PathLike) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a symlink loop


def _check_location(path: Path) -> str | None:
    """Return why nothing may be created at `path`, if so."""
    target = _resolve_path(path)
    if target.is_symlink():
        return "it is a symlink loop"
    parent = _resolve_path(path.parent)
    ancestors = {parent, *parent.parents, *target.parents}
    if stores := [directory for directory in ancestors if (directory / "zarr.json").is_file()]:
        return f"it is inside the store {min(stores)}; choose a path outside it"
    nearest = next((directory for directory in target.parents if directory.exists()), target)
    if not nearest.is_dir():
        return f"{nearest} is not a directory"
    if not os.access(nearest, os.W_OK):
        return f"the directory {nearest} is not writable"
    return None


def _check_file(
    path: Path,
    inputs: Iterable[PathLike | ObjectPath | None],
    is_previous_output: OutputDetector | None,
) -> str | None:
    """Return why the file `path` may not be created or replaced, if so."""
    target = _resolve_path(path)
    if target.exists() and not target.is_file():
        return "it is not a file; name a file"
    in_run_or_sweep = any((target.parent / record).exists() for record in _RECORDS)
    if target.name == "zarr.json" or (in_run_or_sweep and _RUN_FILES.fullmatch(target.name)):
        return "reelqa reserves that name for its records; choose another"

    sources = [_resolve_path(source) for source in inputs if isinstance(source, str | os.PathLike)]
    if target.exists() and any(source.exists() and source.samefile(target) for source in sources):
        return "it is an input of this command; choose another name"
    if _is_split_file(path, sources) or _is_split_file(target, sources):
        return "a file of that name is read as questions in that directory; choose another"
    if not target.exists() or target.stat().st_size == 0:
        return None

    advice = "choose another name, or delete it first"
    if not os.access(target, os.W_OK):
        return f"it is read-only; {advice}"
    with suppress(*_PARSER_ERRORS):
        if is_previous_output and is_previous_output(target):
            return None
    return f"it exists, and is not an earlier output of this kind; {advice}"


def _is_split_file(path: Path, sources: Collection[Path]) -> bool:
    directory = _resolve_path(path.parent)
    is_table = path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl")
    if not is_table or path.stem.lower() not in _SPLIT_NAMES or directory not in sources:
        return False
    # A run directory is an input too, but it holds no annotations.
    return any(
        other.stem.lower() in ("train", "questions") and other.is_file()
        for other in directory.iterdir()
    )


def _find_standard_descriptor(path: Path) -> int | None:
    """The descriptor of standard output or error, if `path` is where it goes."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe, or where this process's own output goes."""
    try:
        mode = path.stat().st_mode
    except OSError:
        return False
    return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode) or _find_standard_descriptor(path) is not None


def _copy_to_stream(source: Path, path: Path) -> None:
    # Reopening /dev/stdout would truncate a file that the shell has redirected it to.
    descriptor = _find_standard_descriptor(path)
    sys.stdout.flush()
    with (
        add_path_to_os_error(path),
        source.open("rb") as content,
        open(descriptor or path, "wb", closefd=descriptor is None) as stream,
    ):
        shutil.copyfileobj(content, stream)
