"""Which arrays make up a feature, and rows in that shape."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from reelqa.util.errors import ClipError

Rows = dict[str, np.ndarray]
"""Consecutive rows of one clip, as one array for each name in `Layout.arrays`."""


@dataclass(frozen=True)
class Column:
    """The type and shape of one element along an array's first axis."""

    dtype: str
    shape: tuple[int, ...] = ()

    @cached_property
    def nbytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """A feature's columns. A dense row is one element of each, and a ragged row any number.

    Strings are ragged rows of UTF-8 bytes. The main column is always called `values`.
    """

    kind: Literal["dense", "ragged", "strings"]
    columns: Mapping[str, Column]
    timed: bool = True
    fps: float | None = None
    """Set when row k of every clip lies at exactly k / fps seconds."""
    intervals: bool = False
    """Whether each row lasts from its entry in `times` to its entry in `ends`."""

    def __post_init__(self) -> None:
        if self.intervals and (self.fps or not self.timed):
            raise ValueError("rows with intervals have times of their own, and no frame rate")

    @classmethod
    def dense(cls, *shape: int, dtype: str = "float16", timed: bool = True) -> "Layout":
        return cls("dense", {"values": Column(dtype, shape)}, timed)

    @classmethod
    def strings(cls) -> "Layout":
        return cls("strings", {"values": Column("uint8")})

    @classmethod
    def cues(cls) -> "Layout":
        """Return the layout of timed strings, in order of their start. A clip may have none."""
        return cls("strings", {"values": Column("uint8")}, intervals=True)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Layout":
        columns = {
            name: Column(column["dtype"], tuple(column["shape"]))
            for name, column in record["columns"].items()
        }
        intervals = record.get("intervals", False)
        return cls(record["kind"], columns, record["timed"], record["fps"], intervals)

    def to_json(self) -> dict[str, Any]:
        record = asdict(self)
        if not self.intervals:  # so that equal features have equal hashes, whenever they were made
            del record["intervals"]
        return record

    def __str__(self) -> str:
        columns = (f"{name} {c.dtype}{list(c.shape) or ''}" for name, c in self.columns.items())
        text = f"{self.kind} rows of {', '.join(columns)}"
        if self.fps:
            return f"{text} at {self.fps:g} FPS"
        if self.intervals:
            return f"{text} with intervals"
        return text if self.timed else f"{text} without times"

    @cached_property
    def arrays(self) -> dict[str, Column]:
        """Every stored array, in the order in which a clip's checksum takes them."""
        per_row = {}
        if self.timed:
            per_row["times"] = Column("float64")
        if self.intervals:
            per_row["ends"] = Column("float64")
        if self.kind != "dense":
            per_row["counts"] = Column("int32")
        return {**per_row, **self.columns}

    def is_item_array(self, array: str) -> bool:
        return self.kind != "dense" and array in self.columns


def cast_rows(rows: Rows, layout: Layout, feature_name: str) -> Rows:
    """Convert each array to its stored type. Raise ClipError for a wrong shape or value."""
    converted = {}
    for name, column in layout.arrays.items():
        elements = rows[name]
        label = f"{feature_name} {name}"
        if elements.shape[1:] != column.shape:
            raise ClipError(f"{label} have shape {elements.shape[1:]}, not {column.shape}")
        with np.errstate(over="ignore"):
            cast = np.ascontiguousarray(elements, column.dtype)
        if cast.dtype.kind == "f" and not np.isfinite(cast).all():
            cause = f"overflow {column.dtype}" if np.isfinite(elements).all() else "are not finite"
            raise ClipError(f"{label} {cause}")
        converted[name] = cast
    return converted


def concatenate_rows(batches: Sequence[Rows], layout: Layout) -> Rows:
    """Join consecutive batches of one clip. No batches give empty arrays."""
    joined = {}
    for name, column in layout.arrays.items():
        empty = np.zeros((0, *column.shape), column.dtype)
        joined[name] = np.concatenate([empty, *(rows[name] for rows in batches)])
    return joined


def split_values(rows: Rows, layout: Layout) -> Any:
    """The main column: an array if dense, else a list with one array or string for each row."""
    if layout.kind == "dense":
        return rows["values"]
    bounds = pairwise([0, *np.cumsum(rows["counts"]).tolist()])
    if layout.kind == "ragged":
        return [rows["values"][start:stop] for start, stop in bounds]
    encoded = rows["values"].tobytes()
    return [encoded[start:stop].decode() for start, stop in bounds]


def ragged_rows(rows: Sequence[Mapping[str, np.ndarray]]) -> Rows:
    """Join rows that each hold their own number of items."""
    joined = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    return {"counts": np.array([len(row["values"]) for row in rows]), **joined}


def string_rows(strings: Sequence[str]) -> Rows:
    """Return one row for each string, for a feature with the layout `Layout.strings()`."""
    encoded = [string.encode() for string in strings]
    return {
        "counts": np.array([len(row) for row in encoded], np.int32),
        "values": np.frombuffer(b"".join(encoded), np.uint8),
    }


def cue_rows(cues: Iterable[tuple[float, float, str]]) -> Rows:
    """Return rows for `Layout.cues`, from (start_seconds, end_seconds, text) in any order."""
    ordered = sorted(cues, key=lambda cue: cue[0])
    return {
        "times": np.array([start for start, _, _ in ordered], np.float64),
        "ends": np.array([end for _, end, _ in ordered], np.float64),
        **string_rows([text for _, _, text in ordered]),
    }


def text_key(text: str) -> str:
    """Return the name under which a text's token embeddings are stored."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]
