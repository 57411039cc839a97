"""Read a question's vectors from one feature, subsampled to a model's limits."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from reelqa.datasets.question import Seed
from reelqa.store import Feature
from reelqa.streams.batch import InputSequence
from reelqa.streams.contexts import RowRange

Thinning = Literal["even", "first", "egovqa"]
_MAX_READ_AMPLIFICATION = 8  # rows read for each row returned; sparser rows are read singly


@dataclass(frozen=True, kw_only=True)
class RowSelection:
    """The limits and the subsampling rule for a question's rows."""

    max_rows: int
    max_regions: int = 20
    thinning: Thinning = "even"
    unit_rows: bool = True
    aligned: bool = False
    """Whether all vector streams must have the same number of rows."""
    stills_only: bool = False
    as_proposals: bool = False
    """Whether items are box proposals, which keep their stored order."""

    def read_rows(
        self,
        feature: Feature,
        rows: RowRange,
        origin_seconds: float,
        seed: Seed,
    ) -> InputSequence:
        """Times are relative to `origin_seconds`."""
        if feature.layout.kind == "ragged":
            return InputSequence(self.read_items(feature, rows), unit=self.unit_rows)
        row_indices = rows.start + self._subsample_rows(rows.size, seed)
        values = _read_rows(feature, rows.clip, row_indices)
        vectors = values.reshape(-1, feature.width)
        times = _get_row_times(feature, rows.clip, row_indices) - origin_seconds
        times = times.astype(np.float32).repeat(len(vectors) // len(row_indices))
        return InputSequence(vectors, times, unit=self.unit_rows)

    def read_items(self, feature: Feature, rows: RowRange, array: str = "values") -> np.ndarray:
        """A range with no items gives one item of zeros, which as a box matches no answer."""
        if "scores" in feature.layout.columns and not self.as_proposals:
            items = feature.top(rows.clip, rows.start, rows.stop, self.max_regions)
        else:
            items = feature.rows(rows.clip, rows.start, rows.stop, [array])[array]
            items = items[: self.max_regions] if self.as_proposals else self._subsample_items(items)
        return items if len(items) else np.zeros((1, *items.shape[1:]), items.dtype)

    def _subsample_items(self, items: np.ndarray) -> np.ndarray:
        """Select evenly spaced items, for a feature that has no scores to rank them by."""
        count = min(len(items), self.max_regions)
        return items[np.arange(count) * len(items) // max(1, count)]

    def _subsample_rows(self, count: int, seed: Seed) -> np.ndarray:
        max_rows = self.max_rows
        if count <= max_rows or self.thinning == "first":
            return np.arange(min(count, max_rows))
        if self.thinning == "even":
            return np.arange(max_rows) * count // max_rows
        # EgoVQA's code strides over a long span, and takes a window of a shorter one.
        if count >= 2 * max_rows:
            return np.arange(0, count, count // max_rows)
        slack = count - max_rows
        offset = np.random.default_rng(seed).integers(slack + 1) if seed else slack // 2
        return offset + np.arange(max_rows)


def _read_rows(feature: Feature, clip: str, rows: np.ndarray) -> np.ndarray:
    first, last = int(rows[0]), int(rows[-1])
    if last - first > _MAX_READ_AMPLIFICATION * len(rows):
        return np.concatenate([feature.values(clip, row, row + 1) for row in rows.tolist()])
    block = feature.values(clip, first, last + 1)
    return block if len(block) == len(rows) else block[rows - first]


def _get_row_times(feature: Feature, clip: str, rows: np.ndarray) -> np.ndarray:
    """Imported rows may have no times; each then counts as one second."""
    if feature.layout.timed and not feature.layout.fps:
        return feature.times(clip)[rows]
    return rows / (feature.layout.fps or 1)
