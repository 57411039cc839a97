"""The kinds of input stream. A stream's kind depends on its feature's layout, not its name."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from reelqa.store import Feature
from reelqa.util.errors import ReelqaError

StreamKind = Literal["rows", "grid", "items", "cues", "labels"]
"""`rows`: a vector for each time. `grid`: a map of vectors for each time. `items`: any number of
vectors for each time, such as regions. `cues`: timed lines of speech. `labels`: a list of phrases
for each time, such as concepts."""

TEXT_KINDS = ("cues", "labels")
SUBTITLES = "subtitles"
"""The one stream that comes from the annotations and not from the store."""

_NAMES_BY_LETTER = {
    "S": SUBTITLES,
    "T": "transcript",
    "V": "concepts",
    "I": "frames",
    "R": "regions",
    "M": "motion",
    "G": "grid",
}
STANDARD_STREAM_NAMES = tuple(_NAMES_BY_LETTER.values())


@dataclass(frozen=True)
class Stream:
    kind: StreamKind
    width: int = 0
    """The size of each vector; 0 for a text stream, which is embedded like the questions."""
    cells: int = 1
    """The number of vectors in each row of a grid."""
    joint: bool = False
    """Whether its vectors lie in the same space as the batch's `joint` text embeddings."""

    @property
    def is_text(self) -> bool:
        return self.kind in TEXT_KINDS


def infer_stream(feature: Feature) -> Stream | None:
    """Return the stream for `feature`, or None if its layout matches no kind."""
    layout = feature.layout
    shape = layout.columns["values"].shape
    if layout.kind == "strings":
        return Stream("cues" if layout.intervals else "labels")
    if len(shape) == 1:
        return Stream("items" if layout.kind == "ragged" else "rows", shape[0])
    if len(shape) == 3 and layout.kind == "dense":
        return Stream("grid", shape[2], cells=shape[0] * shape[1])
    return None


def require_stream(feature: Feature) -> Stream:
    stream = infer_stream(feature)
    if stream is None:
        raise ReelqaError(
            f"{feature.directory} does not fit any stream: its layout is "
            f"{feature.layout}, and a stream needs vectors, grids of vectors or strings"
        )
    return stream


def normalize_stream_names(raw_names: Iterable[str]) -> tuple[str, ...]:
    """Expand letters such as S and I, and sort, so that equal sets give equal tuples."""
    names = set()
    for name in raw_names:
        if name.upper() in _NAMES_BY_LETTER:
            name = _NAMES_BY_LETTER[name.upper()]
        elif name.lower() in STANDARD_STREAM_NAMES:
            name = name.lower()
        names.add(name)
    standard_names = [name for name in STANDARD_STREAM_NAMES if name in names]
    return (*standard_names, *sorted(names.difference(standard_names)))
