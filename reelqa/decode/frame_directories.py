"""List and validate directories of numbered frames."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from reelqa.decode.clip_path import ClipPath, list_names
from reelqa.decode.images import is_image
from reelqa.util.errors import ClipError, format_truncated_list

Numbering = Literal["consecutive", "any"]

_NUMBERED_NAME = re.compile(r"(.*?)([0-9]+)([^0-9]*)\.[^.]+", re.DOTALL)
_NUMBERING_HINT = "pass --folder-numbering any to accept this numbering"


class NumberedImage(NamedTuple):
    number: int
    name: str
    sequence: str
    """A glob for the names that differ from this one only in number and extension."""


def find_numbered_images(names: Iterable[str], pattern: str = "*") -> list[NumberedImage]:
    """Return the images whose names contain a number and match `pattern`, in numeric order."""
    images = []
    for name in names:
        match = _NUMBERED_NAME.fullmatch(name) if is_image(name) else None
        if match and fnmatchcase(name, pattern):
            images.append(NumberedImage(int(match[2]), name, f"{match[1]}[0-9]*{match[3]}"))
    return sorted(images)


def list_frames(directory: ClipPath, pattern: str = "*") -> list[NumberedImage]:
    frames = find_numbered_images(list_names(directory), pattern)
    if not frames:
        matching = "" if pattern == "*" else f" that match --folder-pattern {pattern!r}"
        raise ClipError(f"the directory contains no numbered frames{matching}")
    return frames


def build_sequence_patterns(frames: list[NumberedImage]) -> list[str]:
    """Return one glob per sequence in `frames` that matches only that sequence."""
    names: dict[str, list[str]] = {}
    for frame in frames:
        names.setdefault(frame.sequence, []).append(frame.name)
    if len(names) == 1:  # the same frames in two formats
        return sorted({f"*{Path(frame.name).suffix}" for frame in frames})
    return [
        _build_pattern(sequence, sequence_names, frames)
        for sequence, sequence_names in names.items()
    ]


def _build_pattern(sequence: str, sequence_names: list[str], frames: list[NumberedImage]) -> str:
    prefix, _, suffix = sequence.partition("[0-9]*")
    # Only the digit before the dot distinguishes 1.jpg from 1_flow.jpg.
    candidates = (f"{prefix}*{suffix}.*", f"{prefix}[0-9]*{suffix}.*", f"{prefix}*[0-9]{suffix}.*")
    for candidate in candidates:
        if sum(fnmatchcase(frame.name, candidate) for frame in frames) == len(sequence_names):
            return candidate
    return candidates[0]


def list_frame_files(
    directory: ClipPath, pattern: str = "*", numbering: Numbering = "consecutive"
) -> list[ClipPath]:
    """Return the frame paths in order. They must form one sequence, by default from 0 or 1."""
    frames = list_frames(directory, pattern)
    for previous, current in pairwise(frames):
        if previous.sequence != current.sequence or previous.number == current.number:
            raise ClipError(
                f"{previous.name} and {current.name} are not frames of one sequence; "
                f"select one with --folder-pattern, such as {_format_example_patterns(frames)}"
            )
    if numbering == "consecutive":
        _require_consecutive(frames)
    return [directory / frame.name for frame in frames]


def _format_example_patterns(frames: list[NumberedImage]) -> str:
    # A directory of unrelated images has one sequence per file.
    sequences = list(dict.fromkeys(frame.sequence for frame in frames))[:4]
    patterns = build_sequence_patterns([frame for frame in frames if frame.sequence in sequences])
    return format_truncated_list([repr(pattern) for pattern in patterns])


def _require_consecutive(frames: list[NumberedImage]) -> None:
    if frames[0].number > 1:
        raise ClipError(f"the frames start at {frames[0].name}, not at 0 or 1; {_NUMBERING_HINT}")
    for previous, current in pairwise(frames):
        if current.number != previous.number + 1:
            raise ClipError(
                f"frames are missing between {previous.name} and {current.name}; {_NUMBERING_HINT}"
            )
