"""The interface for writing a submission to a dataset's leaderboard."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from reelqa.datasets.question import Box


@dataclass(frozen=True, kw_only=True)
class SubmissionMetadata:
    """Details of the entry, for leaderboards that require them, such as TVQA's."""

    model_name: str = ""
    """The entry's name. TVQA requires it."""
    author: str = ""
    """The entry's author. TVQA requires it."""
    institution: str = ""
    """The author's institution."""
    description: str = ""
    """A short description of the method."""
    paper_link: str = ""
    """The URL of the paper."""
    code_link: str = ""
    """The URL of the code."""
    show_on_leaderboard: bool = False
    """Ask for the result to be made public."""


@dataclass(frozen=True)
class SubmissionContent:
    predictions: Mapping[str, Mapping[str, int | str | float | Box]]
    """By split, and then by question id."""
    metadata: SubmissionMetadata
    used_spans: bool


class Submission(ABC):
    splits: tuple[str, ...] = ("test",)
    required_fields: tuple[str, ...] = ()
    """The fields of `SubmissionMetadata` that must be given."""

    @abstractmethod
    def write(self, path: Path, content: SubmissionContent) -> None:
        """Write `content` to `path` in the leaderboard's format."""

    def is_submission_file(self, path: Path) -> bool:
        """Whether `path` is a submission that may be overwritten. Other files may raise."""
        return False


class JsonSubmission(Submission):
    """One object, from each test question's id to the label of its predicted choice."""

    def __init__(self, labels: Sequence[int | str]) -> None:
        self._labels: dict[object, int | str] = dict(enumerate(labels))

    def write(self, path: Path, content: SubmissionContent) -> None:
        indices = content.predictions["test"].items()
        path.write_text(json.dumps({name: self._labels[index] for name, index in indices}))

    def is_submission_file(self, path: Path) -> bool:
        return set(json.loads(path.read_bytes()).values()) <= set(self._labels.values())
