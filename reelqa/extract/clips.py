"""Find the clips among the user's inputs, name them, and detect changes to their content."""

import io
import os
import stat
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from reelqa.decode.clip_path import (
    ClipLike,
    ClipPath,
    RemoteClip,
    is_clip_url,
    iterate_clip_paths,
    to_clip_path,
)
from reelqa.decode.images import is_image
from reelqa.extract.clip_search import ClipCandidate, ClipSearch
from reelqa.extract.content_hash import hash_clip
from reelqa.store import Source
from reelqa.util.errors import ClipError, ReelqaError, format_truncated_list
from reelqa.util.object_storage import Location, parse_location


def find_clips(
    inputs: Iterable[ClipLike],
    relative_names: bool = False,
    stills: bool = False,
    *,
    report: Callable[[str], None] | None = None,
    encoding: str = "utf-8",
) -> dict[str, str]:
    """Map each clip's name to its path or URL. An input `@FILE` stands for those listed in FILE.

    Args:
        stills: Take each image as a clip.
        report: Called with a message for each kind of file that was skipped.
        encoding: The text encoding of the lists.
    """
    clips: dict[str, str] = {}
    search = ClipSearch(stills)
    expanded = list(_expand_inputs(inputs, encoding))
    for input_path, prefix in expanded:
        root = str(input_path)
        if isinstance(input_path, Path):
            root = os.path.abspath(root)  # noqa: PTH100 - drops "..", but keeps a link's own name
        for path, has_extension in _find_candidates(input_path, root, search):
            name = os.path.basename(path)  # noqa: PTH119 - 10x quicker
            if relative_names:
                relative_path = path[len(root) + 1 :]
                name = "/".join(filter(None, (prefix, relative_path))) or name
            if has_extension:
                name = os.path.splitext(name)[0]  # noqa: PTH122 - 10x quicker
            # macOS decomposes accents, and annotation files compose them.
            name = unicodedata.normalize("NFC", name)
            other = clips.setdefault(name, path)
            if not is_same_location(other, path):
                remedy = "" if relative_names else ", or name clips by path with --relative-names"
                raise ReelqaError(
                    f"{other} and {path} would both be the clip {name!r}; rename one{remedy}"
                )
    if expanded and not clips:
        raise _make_no_clips_error(expanded[0][0], search)
    if report:
        for message in search.describe_skipped_paths():
            report(message)
    return clips


def _expand_inputs(inputs: Iterable[ClipLike], encoding: str) -> Iterator[tuple[ClipPath, str]]:
    """Yield each input with the prefix of its clips' relative names."""
    for value in inputs:
        text = str(value)
        if text.startswith("@") and not os.path.lexists(text):
            yield from _read_clip_list(_parse_input(text[1:]), encoding)
        else:
            yield _parse_input(value), ""


def _parse_input(value: ClipLike) -> ClipPath:
    path = to_clip_path(parse_location(value))
    if isinstance(path, RemoteClip):
        path.require_bucket()
    return path


def _read_clip_list(file: ClipPath, encoding: str) -> list[tuple[ClipPath, str]]:
    """Return each listed path or URL, and its name as a relative path.

    Relative paths start from the list's directory, unless the list is local and one of them exists
    in the working directory.
    """
    lines = _read_list_lines(file, encoding)
    if not lines:
        raise ReelqaError(f"{file} lists no clips; it takes one path on each line")
    relative = [line for line in lines.values() if _is_relative(line)]
    is_from_working_directory = isinstance(file, Path) and any(map(os.path.lexists, relative))
    base = Path() if is_from_working_directory else file.parent
    locations = [_join_path(base, line) if _is_relative(line) else line for line in lines.values()]
    paths = list(iterate_clip_paths(locations))
    missing = [
        f"{line} (line {number})"
        for (number, line), path in zip(lines.items(), paths, strict=True)
        if not (os.path.lexists(path) if isinstance(path, Path) else path.exists())
    ]
    if missing:
        raise ReelqaError(f"{file} lists paths that do not exist: {format_truncated_list(missing)}")
    names = [_to_relative_name(line, file) for line in lines.values()]
    return list(zip(paths, names, strict=True))


def _is_relative(line: str) -> bool:
    return not line.startswith("/") and not is_clip_url(line)


def _join_path(base: Location, line: str) -> Location:
    if isinstance(base, Path):
        return base / line
    return base.with_key(os.path.normpath(f"/{base.key}/{line}"))  # a key has no . or ..


def _read_list_lines(file: ClipPath, encoding: str) -> dict[int, str]:
    """The lines that are neither empty nor comments, by line number."""
    try:
        text = io.TextIOWrapper(io.BytesIO(file.read_bytes()), encoding).read()
    except OSError as error:
        raise ReelqaError(f"cannot read the list of clips {file}: {error.strerror}") from error
    except (UnicodeError, LookupError) as error:
        raise ReelqaError(
            f"cannot read {file} as {encoding} text; name its encoding with --encoding ({error})"
        ) from error
    if "\0" in text:
        raise ReelqaError(f"{file} is not {encoding} text; name its encoding with --encoding")
    lines = {}
    for number, line in enumerate(text.removeprefix("\ufeff").split("\n"), 1):
        line = line.strip()
        # A name may start with #, as in "#1 hit.mp4", so a comment needs a space after it.
        if line and line.split()[0] != "#":
            lines[number] = line
    return lines


def _to_relative_name(line: str, file: ClipPath) -> str:
    """The path as written, or a URL's key, made relative if it is inside the list's directory."""
    path = Path(line)
    directory = Path(str(file.absolute().parent))
    if path.is_relative_to(directory):
        path = path.relative_to(directory)
    elif is_clip_url(line):
        path = Path(*path.parts[2:])
    parts = Path(os.path.normpath(path)).parts
    return "/".join(part for part in parts if part not in ("..", path.anchor))


def _find_candidates(input_path: ClipPath, root: str, search: ClipSearch) -> list[ClipCandidate]:
    if isinstance(input_path, RemoteClip):
        return _find_remote_candidates(input_path, search)
    if not os.path.exists(root):  # noqa: PTH110 - unlike Path's, never raises
        raise ReelqaError(f"{input_path} {_describe_missing_path(root)}")
    if not os.path.isdir(root):  # noqa: PTH112
        return [ClipCandidate(root, has_extension=True)]
    candidates = list(search.search_directory(root))
    if not candidates and not search.is_empty_directory(root):
        raise _make_no_clips_error(input_path, search)
    return candidates


def _find_remote_candidates(root: RemoteClip, search: ClipSearch) -> list[ClipCandidate]:
    if not root.exists():
        raise ReelqaError(f"{root} does not exist")
    if not root.is_dir():
        return [ClipCandidate(str(root), has_extension=True)]
    candidates = list(search.search_prefix(root))
    if not candidates:
        raise _make_no_clips_error(root, search)
    return candidates


def _make_no_clips_error(input_path: ClipPath, search: ClipSearch) -> ReelqaError:
    expected = "images" if search.stills else "videos, animations or numbered frames"
    return ReelqaError(
        "; ".join([f"{input_path} holds no {expected}", *search.describe_skipped_paths()])
    )


def _describe_missing_path(path: str) -> str:
    if os.path.islink(path):  # noqa: PTH114
        return f"is a link to {Path(path).readlink()}, which cannot be reached"
    return "does not exist"


def read_source_metadata(clip: str | ClipPath, folder_pattern: str = "*") -> Source:
    """The clip's size and modification time, without a content hash."""
    path = str(clip)
    if is_clip_url(path) and isinstance(remote := to_clip_path(clip), RemoteClip):
        return _read_remote_metadata(remote, folder_pattern)
    try:
        status = os.stat(path)  # noqa: PTH116 - called for every clip of every run
        is_directory = stat.S_ISDIR(status.st_mode)
        frames = _read_frame_statuses(path, folder_pattern) if is_directory else None
    except OSError as error:
        if os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114
            raise ClipError(f"it {_describe_missing_path(path)}") from error
        raise ClipError(f"cannot be read: {error.strerror}") from error
    if frames is None:
        if not stat.S_ISREG(status.st_mode):
            raise ClipError("it is not a regular file")
        return Source("", path, status.st_size, status.st_mtime_ns % 2**63)
    # The sum changes when any one frame is replaced, even by an older file.
    modified_ns = status.st_mtime_ns + sum(frame.st_mtime_ns for frame in frames)
    return Source("", path, sum(frame.st_size for frame in frames), modified_ns % 2**63)


def _read_frame_statuses(directory: str, pattern: str) -> list[os.stat_result]:
    with os.scandir(directory) as listing:
        images = [entry for entry in listing if is_image(entry.name)]
    return [image.stat() for image in images if fnmatchcase(image.name, pattern)]


def _read_remote_metadata(clip: RemoteClip, pattern: str) -> Source:
    if not clip.exists():
        raise ClipError("cannot be read: there is no such object")
    files = [clip]
    if clip.is_dir():
        entries = clip.list_entries()
        names = [name for name in entries if entries[name] and is_image(name)]
        files = [clip / name for name in names if fnmatchcase(name, pattern)]
    size = sum(file.stat().st_size for file in files)
    modified_ns = sum(file.stat().st_mtime_ns for file in files)
    return Source("", str(clip), size, modified_ns % 2**63)


def add_content_hash(
    source: Source,
    folder_pattern: str = "*",
    known_sources: Iterable[Source] = (),
    clip: ClipPath | None = None,
) -> Source:
    """Add the content hash, in a form that is comparable with those of `known_sources`.

    `clip` is the path of `source`, if the caller has it and will read it next.
    """
    try:
        clip = clip or to_clip_path(source.path)
        return source._replace(content=hash_clip(clip, source.size, folder_pattern, known_sources))
    except OSError as error:
        raise ClipError(f"cannot be read: {error.strerror}") from error


def is_same_file(first: Source, second: Source) -> bool:
    """Compare path, size and modification time, and ignore the content hash."""
    return first._replace(content="") == second._replace(content="")


def is_same_location(first: str, second: str) -> bool:
    """Whether two paths or URLs name one file, after resolving links."""
    return first == second or to_clip_path(first).resolve() == to_clip_path(second).resolve()


def identify_source(
    path: str | ClipPath, folder_pattern: str = "*", known_sources: Iterable[Source | None] = ()
) -> Source:
    """The clip's `Source` with its content hash, reused from a known source of the same file."""
    current = read_source_metadata(path, folder_pattern)
    hashed_sources = [known for known in known_sources if known and known.content]
    for known in hashed_sources:
        if is_same_file(known, current):
            return known
    return add_content_hash(current, folder_pattern, hashed_sources)


def has_source_changed(
    recorded: Source,
    path: str | None = None,
    folder_pattern: str = "*",
    *,
    max_hashed_bytes: int | None = None,
) -> bool:
    """Whether the clip at `path`, by default the recorded path, differs from `recorded`.

    A clip over `max_hashed_bytes` is compared by size only. Raise ClipError if it is unreadable.
    """
    current = read_source_metadata(path or recorded.path, folder_pattern)
    if is_same_file(current, recorded):
        return False
    if max_hashed_bytes is not None and current.size > max_hashed_bytes:
        return current.size != recorded.size
    return add_content_hash(current, folder_pattern, [recorded]).content != recorded.content
