"""`glove`: a vector for each word, from GloVe's text files."""

import bz2
import gzip
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from reelqa.features.extractor import Extractor, Resolved
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.store import Layout
from reelqa.util.errors import ReelqaError

_REPOSITORY = "stanfordnlp/glove"
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}


class WordVectors(Extractor):
    """A word that is not in the file gets zero rows."""

    source = "text"
    reads = "words"
    outputs = ("glove",)
    published: ClassVar = {
        "glove-6b": Checkpoint(_REPOSITORY, "glove.6B.zip", "PDDL-1.0"),
        "glove-42b": Checkpoint(_REPOSITORY, "glove.42B.300d.zip", "PDDL-1.0"),
        "glove-840b": Checkpoint(_REPOSITORY, "glove.840B.300d.zip", "PDDL-1.0"),
    }
    checkpoint = published["glove-6b"]

    @classmethod
    def resolve(cls, *, weights: str = "glove-6b") -> Resolved:
        checkpoint = cls.checkpoint_named(weights)
        if Path(checkpoint.source).expanduser().is_dir():
            checkpoint = Checkpoint(checkpoint.source, "glove.6B.300d.txt")
        return Resolved(fetch_weights(checkpoint, "--glove-weights"), {})

    @classmethod
    def identity(cls, output: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The identity of stored GloVe features has no output name and no options."""
        return {key: value for key, value in super().identity("", settings).items() if value}

    def __init__(self, weights: Path) -> None:
        self.path = weights
        with _open_vectors(weights) as file:
            self.width = _parse_width(_read_first_vector(file))
        self.layouts = {"glove": Layout.dense(self.width, dtype="float32", timed=False)}

    def compute(self, words: Sequence[str]) -> dict[str, list[np.ndarray]]:
        vectors, _ = read_vectors(self.path, set(words))
        no_rows = np.zeros((0, self.width))
        return {"glove": [vectors[word][None] if word in vectors else no_rows for word in words]}


def read_vectors(path: Path, words: Set[str]) -> tuple[dict[str, np.ndarray], int]:
    """Return the vectors of the `words` that are in the file, and the vector width.

    Only matching lines are parsed, since the largest file has 2.2 million. A line with too many
    fields has a token that contains spaces, and is skipped.
    """
    encoded_words = {word.encode() for word in words}
    vectors: dict[str, np.ndarray] = {}
    with _open_vectors(path) as file:
        first_line = _read_first_vector(file)
        width = _parse_width(first_line)
        for line_number, line in enumerate(chain([first_line], file), 1):
            word = line.partition(b" ")[0]
            if word not in encoded_words and line_number > 1:
                continue
            values = line.split()[1:]
            if len(values) < width:
                raise ValueError(f"vector {line_number} has {len(values)} values, expected {width}")
            if len(values) == width:
                vectors.setdefault(word.decode(), np.array(values, np.float32))
    return {word: vectors[word] for word in vectors.keys() & words}, width


def _read_first_vector(file: IO[bytes]) -> bytes:
    line = file.readline().removeprefix(b"\xef\xbb\xbf")
    is_word2vec_header = re.fullmatch(rb"\d+ \d+\s*", line)
    return file.readline() if is_word2vec_header else line


def _parse_width(line: bytes) -> int:
    width = len(line.split()) - 1
    if width < 1:
        raise ValueError("the first line is not a word followed by numbers")
    return width


@contextmanager
def _open_vectors(path: Path) -> Iterator[IO[bytes]]:
    """Open a plain or compressed file, and wrap read and parse errors in `ReelqaError`."""
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                widest = max(archive.infolist(), key=lambda member: member.file_size)  # 300-d
                with archive.open(widest) as file:
                    yield file
        else:
            with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
                yield file
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise ReelqaError(f"{path} is not a GloVe text file: {error}") from error
