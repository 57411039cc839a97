"""Find annotation files, and the shards of a Hugging Face Hub split, below a directory."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from reelqa.util.errors import ReelqaError, format_truncated_list

logger = logging.getLogger(__name__)

_MAX_DEPTH = 3
_MAX_DIRECTORY_COUNT = 100  # a level with more is assumed to contain clips, and is skipped

# For example train-00000-of-00002.parquet.
_SHARD_NAME = re.compile(
    r"(?P<split>[^.]+)-(?P<index>[0-9]{5})-of-(?P<count>[0-9]{5})(?:-[0-9a-f]+)?"
    r"(?P<suffix>\.(?:parquet|jsonl?|csv)(?:\.gz)?)",
    re.IGNORECASE,
)
SHARD_SPLIT_NAMES = {
    "train": ("train",),
    "val": ("validation", "val", "valid", "dev"),
    "test": ("test",),
}


def get_series_key(path: Path) -> tuple[object, ...] | None:
    """Return a key that the shards of one split share, or None if `path` is not a shard."""
    match = _SHARD_NAME.fullmatch(path.name)
    return (path.parent, *match.group("split", "count", "suffix")) if match else None


def list_shards(path: Path) -> list[Path]:
    """Return all shards in the series of `path`, in order, or `[path]` if it is not a shard."""
    match = _SHARD_NAME.fullmatch(path.name)
    if not match:
        return [path]
    key = get_series_key(path)
    shards = sorted(other for other in path.parent.iterdir() if get_series_key(other) == key)
    indices = [int(shard.name[slice(*match.span("index"))]) for shard in shards]
    count = int(match["count"])
    if indices not in (list(range(count)), list(range(1, count + 1))):
        raise ReelqaError(
            f"{path} is one of {count} shards, but its directory has the shard numbers "
            f"{format_truncated_list(list(map(str, indices)))}; it must have each shard once"
        )
    return shards


class FileIndex:
    """A case-insensitive index of file names, which lists each depth on first use."""

    def __init__(self, directory: Path) -> None:
        self._levels: list[dict[str, list[str]]] = []
        """For each depth, the paths of each name, in lower case and without .gz."""
        self._pending_directories = [str(directory)]
        self._listing_errors: list[str] = []

    def find_all_files(self, names: Sequence[str]) -> list[Path]:
        """Return the shallowest files with one of `names`, gzipped or not, ordered as `names`."""
        for level in self._iter_levels():
            paths = [Path(path) for name in names for path in sorted(level.get(name.lower(), ()))]
            if paths:
                return paths
        return []

    def find_file(self, names: Sequence[str]) -> Path | None:
        """Return the first match, and log any gzipped copy or alternative name that it hides."""
        paths = self.find_all_files(names)
        if not paths:
            return None
        best, *others = paths
        for other in others:
            if other.name.lower() == best.name.lower():
                raise ReelqaError(f"both {best} and {other} exist; give the directory of one")
            logger.warning(f"Reading {best}, and not {other}")
        return best

    def find_shards(self, split_names: Sequence[str]) -> list[Path]:
        """Return the first shard of each shallowest series that has one of `split_names`."""
        for level in self._iter_levels():
            paths = [
                Path(path)
                for name, named_paths in level.items()
                if (match := _SHARD_NAME.fullmatch(name)) and match["split"] in split_names
                for path in named_paths
            ]
            if paths:
                first_shards = {get_series_key(path): path for path in sorted(paths, reverse=True)}
                return sorted(first_shards.values())
        return []

    def log_unreadable_directories(self) -> None:
        """Log, once, the directories that could not be searched for a missing file."""
        for message in self._listing_errors:
            logger.warning(f"Cannot look for annotations in {message}")
        self._listing_errors.clear()

    def _iter_levels(self) -> Iterator[dict[str, list[str]]]:
        for depth in range(_MAX_DEPTH):
            if depth == len(self._levels):
                self._list_next_level()
            yield self._levels[depth]

    def _list_next_level(self) -> None:
        level: dict[str, list[str]] = {}
        directories = []
        for parent in self._pending_directories:
            for entry in self._list_entries(parent):
                level.setdefault(entry.name.lower().removesuffix(".gz"), []).append(entry.path)
                if is_broken_link(entry):
                    if "." not in entry.name:
                        self._listing_errors.append(f"{entry.path}: it is a broken link")
                elif entry.is_dir():
                    directories.append(entry.path)
        self._levels.append(level)
        self._pending_directories = directories if len(directories) <= _MAX_DIRECTORY_COUNT else []

    def _list_entries(self, directory: str) -> list[os.DirEntry[str]]:
        try:
            return list_visible_entries(directory)
        except OSError as error:
            self._listing_errors.append(f"{directory}: {error.strerror}")
            return []


def find_file(directory: Path, names: Sequence[str]) -> Path | None:
    return FileIndex(directory).find_file(names)


def require_companion_file(path: Path, name: str) -> Path:
    """Return the file `name` in or below the directory of `path`, which requires it."""
    companion = find_file(path.parent, [name])
    if companion is None:
        raise ReelqaError(f"{path} needs {name} in the same directory")
    return companion


def list_visible_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """List `directory` without hidden files, workbook lock files and macOS archive metadata."""
    with os.scandir(directory) as entries:
        return [entry for entry in entries if not entry.name.startswith((".", "~$", "__MACOSX"))]


def is_broken_link(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not os.path.exists(entry.path)  # noqa: PTH110 - loops are False
