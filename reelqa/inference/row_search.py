"""Rank the moments of a feature's image-text rows against query vectors.

The clips that hold the best rows are shortlisted, by a scan or from a compressed index. Their
moments are then found and scored on the stored rows.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from reelqa.features.deferred import torch
from reelqa.inference.joint_space import normalize_vectors
from reelqa.inference.moments import Moment
from reelqa.store import Feature
from reelqa.util.progress import show_progress

if TYPE_CHECKING:
    import faiss

_MIN_SPAN_MARGIN = 0.025
"""Cosines that differ by less than this never separate two moments."""
_MAX_BRIDGED_SECONDS = 2.5
_CONTEXT_ROW_COUNT = 3
_POOLING_TEMPERATURE = 0.05
_BLOCK_ROW_COUNT = 1024
"""A block is converted, normalised and scored while it is still in the processor's cache."""
_TRAINING_ROW_COUNT = 4096
_INDEX_ROWS_PER_CLIP = 64


class RowSearch:
    def __init__(self, feature: Feature, clips: Sequence[str]) -> None:
        self.feature = feature
        self._clips = [clip for clip in clips if feature.get_row_count(clip)]
        row_counts = [feature.get_row_count(clip) for clip in self._clips]
        self.row_count = sum(row_counts)
        self._clip_stops = np.cumsum(row_counts)
        self._index: faiss.Index | None = None

    def build_index(self) -> None:
        """Hold the rows in memory, product-quantised to two bits for each dimension."""
        import faiss

        width = self.feature.width
        quantizer_count = width // 2 if width % 2 == 0 else width
        index = faiss.IndexPQFastScan(width, quantizer_count, 4, faiss.METRIC_INNER_PRODUCT)
        index.train(self._sample_rows())
        for rows in self._iterate_blocks("Indexing"):
            index.add(rows.numpy())
        self._index = index

    def find_moments(self, vectors: np.ndarray, top_k: int) -> list[list[Moment]]:
        """The best moments for each of the (queries, width) unit `vectors`."""
        clip_count = 32 + 2 * top_k  # pooling reorders the clips a little
        if clip_count >= len(self._clips):
            shortlists = [np.arange(len(self._clips))] * len(vectors)
        elif self._index is None:
            shortlists = self._scan_clips(vectors, clip_count)
        else:
            shortlists = self._look_up_clips(vectors, 2 * clip_count)

        @lru_cache(maxsize=1)
        def read_clip(clip: str) -> tuple[np.ndarray, np.ndarray]:
            return self.feature.times(clip), normalize_vectors(self.feature.values(clip))

        rankings: list[list[Moment]] = [[] for _ in vectors]
        pairs = [(clip, query) for query, clips in enumerate(shortlists) for clip in clips.tolist()]
        for clip_index, query_index in sorted(pairs):
            clip = self._clips[clip_index]
            moments = self._iterate_moments(clip, *read_clip(clip), vectors[query_index])
            ranking = rankings[query_index]
            ranking += islice(moments, 2 * top_k)
            ranking.sort(key=lambda moment: -moment.score)
            del ranking[top_k:]
        return rankings

    def _scan_clips(self, vectors: np.ndarray, clip_count: int) -> list[np.ndarray]:
        """For each query, the indices of the clips with the most similar rows."""
        best_scores = np.full((len(self._clips), len(vectors)), -np.inf, np.float32)
        offset = 0
        for rows in self._iterate_blocks("Searching"):
            scores = (rows @ torch.from_numpy(vectors).T).numpy()
            row_clips = self._clip_stops.searchsorted(offset + np.arange(len(rows)), "right")
            clips, starts = np.unique(row_clips, return_index=True)
            best_scores[clips] = np.maximum(best_scores[clips], np.maximum.reduceat(scores, starts))
            offset += len(rows)
        return [np.argsort(-scores, kind="stable")[:clip_count] for scores in best_scores.T]

    def _look_up_clips(self, vectors: np.ndarray, clip_count: int) -> list[np.ndarray]:
        assert self._index
        row_count = min(self.row_count, _INDEX_ROWS_PER_CLIP * clip_count)
        _, rows = self._index.search(vectors, row_count)
        clip_lists = [self._clip_stops.searchsorted(each[each >= 0], "right") for each in rows]
        return [np.array(list(dict.fromkeys(clips.tolist()))[:clip_count]) for clips in clip_lists]

    def _sample_rows(self) -> np.ndarray:
        rows = np.linspace(0, self.row_count - 1, _TRAINING_ROW_COUNT).astype(int)
        sample = []
        for row, index in zip(rows, self._clip_stops.searchsorted(rows, "right"), strict=True):
            clip = self._clips[index]
            start = int(row - self._clip_stops[index]) + self.feature.get_row_count(clip)
            sample.append(self.feature.values(clip, start, start + 1))
        return normalize_vectors(np.concatenate(sample))

    def _iterate_blocks(self, title: str) -> Iterator["torch.Tensor"]:
        """Yield all rows in order as float32 unit vectors, in blocks of bounded size."""
        pending: list[np.ndarray] = []
        pending_count = done_count = 0
        with show_progress(title, "rows") as update:
            for clip in self.feature.iterate_prefetched(self._clips):
                for values in self.feature.blocks(clip, "values"):
                    pending.append(values)
                    pending_count += len(values)
                    is_last = done_count + pending_count == self.row_count
                    if pending_count < _BLOCK_ROW_COUNT and not is_last:
                        continue
                    rows = torch.from_numpy(np.concatenate(pending)).float()
                    yield torch.nn.functional.normalize(rows, out=rows)
                    done_count += pending_count
                    pending, pending_count = [], 0
                    note = f"{done_count:,} of {self.row_count:,}"
                    update(done_count / self.row_count, done_count, note)

    def _iterate_moments(
        self, clip: str, times: np.ndarray, rows: np.ndarray, vector: np.ndarray
    ) -> Iterator[Moment]:
        """Yield the clip's moments, in the order of their best rows."""
        scores = rows @ vector
        mean_gap = (times[-1] - times[0]) / max(1, len(times) - 1)
        duration_seconds = self.feature.entry(clip).duration_seconds
        ends = np.append(times[1:], max(times[-1], duration_seconds or times[-1] + mean_gap))
        for peak, first, last in iterate_spans(times, scores):
            context = slice(max(0, peak - _CONTEXT_ROW_COUNT), peak + _CONTEXT_ROW_COUNT + 1)
            weights = np.exp((scores[context] - scores[context].max()) / _POOLING_TEMPERATURE)
            score = float(normalize_vectors(weights @ rows[context]) @ vector)
            start, end = float(times[first]), float(ends[last])
            yield Moment(clip, start, end, score, float(times[peak]), {self.feature.name: score})


def iterate_spans(times: np.ndarray, scores: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield the best, first and last row of each distinct peak, best first. Spans are disjoint.

    A span is the run of rows that score nearer to its peak than to the clip's median, across
    brief dips. A run that reaches a better row is that row's slope, and is not yielded.
    """
    thresholds = np.minimum((scores + np.median(scores)) / 2, scores - _MIN_SPAN_MARGIN)
    is_visited = np.zeros(len(scores), bool)
    for peak in np.argsort(-scores, kind="stable").tolist():
        if is_visited[peak]:
            continue
        rows = np.flatnonzero(scores >= thresholds[peak])
        is_break = (np.diff(rows) > 1) & (np.diff(times[rows]) > _MAX_BRIDGED_SECONDS)
        run_ids = np.concatenate([[0], is_break.cumsum()])
        run = rows[run_ids == run_ids[rows.searchsorted(peak)]]
        first, last = int(run[0]), int(run[-1])
        if not is_visited[first : last + 1].any():
            yield peak, first, last
        is_visited[first : last + 1] = True
