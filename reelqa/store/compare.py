"""The cosine similarity of two features, clip by clip."""

from dataclasses import dataclass, field

import numpy as np

from reelqa.store.feature import Feature
from reelqa.util.errors import ReelqaError

_BLOCK_ROWS = 1024


@dataclass
class Comparison:
    cosines: dict[str, float] = field(default_factory=dict)
    """The mean over a clip's rows."""
    unequal_rows: list[str] = field(default_factory=list)
    """Clips compared by time, or by position in the clip, because their rows differ."""
    only_in_one: list[str] = field(default_factory=list)


def compare_features(first: Feature, second: Feature) -> Comparison:
    shapes = [feature.layout.columns["values"].shape for feature in (first, second)]
    if {first.layout.kind, second.layout.kind} != {"dense"} or shapes[0] != shapes[1]:
        raise ReelqaError(
            f"only dense features of one shape compare, not {shapes[0]} and {shapes[1]}"
        )
    result = Comparison(only_in_one=sorted({*first.clips()} ^ {*second.clips()}))
    common_clips = [clip for clip in first.clips() if clip in second]
    for clip in first.iterate_prefetched(second.iterate_prefetched(common_clips)):
        if first.get_row_count(clip) and second.get_row_count(clip):
            is_aligned = _is_aligned(first, second, clip)
            if not is_aligned:
                result.unequal_rows.append(clip)
            result.cosines[clip] = _compute_mean_cosine(first, second, clip, is_aligned)
    if not result.cosines:
        raise ReelqaError(f"{first.directory} and {second.directory} have no clip in common")
    return result


def _is_aligned(first: Feature, second: Feature, clip: str) -> bool:
    timed = first.layout.timed and second.layout.timed
    return first.get_row_count(clip) == second.get_row_count(clip) and (
        not timed or np.allclose(first.times(clip), second.times(clip), 0, 1e-3)
    )


def _compute_mean_cosine(first: Feature, second: Feature, clip: str, is_aligned: bool) -> float:
    shorter, longer = sorted((first, second), key=lambda feature: feature.get_row_count(clip))
    count = shorter.get_row_count(clip)
    longer_count = longer.get_row_count(clip)
    paired_indices = np.arange(count) * longer_count // count
    if not is_aligned and shorter.layout.timed and longer.layout.timed:
        paired_indices = np.minimum(
            longer.rows_on_screen(clip, shorter.times(clip)), longer_count - 1
        )
    total = 0.0
    for start in range(0, count, _BLOCK_ROWS):
        rows = paired_indices[start : start + _BLOCK_ROWS]
        values = shorter.values(clip, start, start + len(rows))
        paired = longer.values(clip, rows[0], rows[-1] + 1)[rows - rows[0]]
        total += _compute_row_cosines(values, paired).sum()
    return total / count


def _compute_row_cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first = first.reshape(len(first), -1).astype(np.float64)
    second = second.reshape(len(second), -1).astype(np.float64)
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    equal = (first == second).all(1).astype(np.float64)  # what two zero rows score
    return np.divide(np.vecdot(first, second), norms, out=equal, where=norms > 0)
