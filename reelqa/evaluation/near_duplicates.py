"""Find clips that closely resemble a training clip, from their stored rows."""

from collections.abc import Collection, Sequence

import numpy as np

from reelqa.store import Feature
from reelqa.streams.contexts import Contexts, RowRange
from reelqa.streams.rows import RowSelection

MIN_SIMILARITY = 0.85
"""On MSVD's VGG rows, 93% of the clips above it are cut from the same video as their match."""

_MIN_WIDTH = 64  # narrower vectors are similar by chance
_MIN_CLIP_COUNT = 10  # fewer clips do not give each column's mean and spread
_MIN_RELATIVE_STD = 0.1
_CHUNK_SIZE = 1024
_ROW_SELECTION = RowSelection(max_rows=8)


def select_comparable_stream(contexts: Contexts) -> str | None:
    """Return the first stream whose mean row can identify a clip."""
    for name, stream in contexts.streams.items():
        if stream.kind in ("rows", "grid") and stream.width >= _MIN_WIDTH:
            return name
    return None


def find_near_duplicates(
    feature: Feature, clips: Collection[str], training_clips: Collection[str]
) -> dict[str, str]:
    """Map each of `clips` that nearly duplicates another of `training_clips` to that clip.

    Similarity is the cosine of the clips' mean rows, after each column is standardized.
    """
    queries = sorted(set(clips) - set(training_clips))
    references = sorted(clip for clip in training_clips if clip in feature)
    if not queries or len(references) < _MIN_CLIP_COUNT:
        return {}
    vectors = _read_mean_rows(feature, [*queries, *references])
    spread = vectors.std(0)
    vectors -= vectors.mean(0)
    vectors /= spread + _MIN_RELATIVE_STD * spread.mean() + np.finfo(vectors.dtype).tiny
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + np.finfo(vectors.dtype).tiny
    query_vectors, reference_vectors = np.split(vectors, [len(queries)])

    matches = {}
    for start in range(0, len(queries), _CHUNK_SIZE):
        similarities = query_vectors[start : start + _CHUNK_SIZE] @ reference_vectors.T
        for index in np.flatnonzero(similarities.max(1) >= MIN_SIMILARITY):
            matches[queries[start + index]] = references[similarities[index].argmax()]
    return matches


def _read_mean_rows(feature: Feature, clips: Sequence[str]) -> np.ndarray:
    means = np.zeros((len(clips), feature.width), np.float32)
    for index, clip in enumerate(clips):
        rows = RowRange(clip, 0, feature.get_row_count(clip))
        if rows.size:
            vectors = _ROW_SELECTION.read_rows(feature, rows, 0, None).rows
            means[index] = vectors.mean(0, dtype=np.float32)
    return means
