"""Batch inputs across clips, and write the resulting rows clip by clip."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter

from reelqa.cluster import TaskMonitor
from reelqa.extract.extractor_spec import ExtractorSpec
from reelqa.extract.plan import PendingClip
from reelqa.extract.rows import compute_batch, slice_rows, to_rows
from reelqa.extract.streaming import ExtractorInput, get_batch_size
from reelqa.extract.summary import ItemResult
from reelqa.features import Extractor
from reelqa.store import PartWriter, Rows, Source
from reelqa.util.errors import ClipError

_MAX_BUFFERED_ROWS = 512


@dataclass(eq=False)
class ClipInProgress:
    """A clip of which some rows are not yet in a part."""

    index: int
    pending: PendingClip
    source: Source
    damage: list[str] = field(default_factory=list)
    result: ItemResult = field(default_factory=ItemResult)
    duration_seconds: float = 0.0
    is_read: bool = False
    queued_input_count: int = 0
    """The number of its inputs that wait for a batch to fill."""
    buffered_rows: list[tuple[str, Rows]] = field(default_factory=list)
    """A part takes one clip at a time, so these wait for the preceding clips."""
    rows_by_network: dict[int, int] = field(default_factory=dict)


_Batch = list[tuple[ClipInProgress, ExtractorInput]]


@dataclass
class Batcher:
    """A clip is committed to all its features or to none, and a failure affects no other clip."""

    specs: Sequence[ExtractorSpec]
    networks: Sequence[Extractor]
    parts: Mapping[str, PartWriter]
    monitor: TaskMonitor

    def __post_init__(self) -> None:
        self.results: list[ItemResult] = []
        """One for each clip that was committed or rolled back, in order."""
        self._clips: deque[ClipInProgress] = deque()
        self._queues: list[_Batch] = [[] for _ in self.networks]
        self._buffered_row_count = 0

    def open_clip(self, clip: ClipInProgress) -> None:
        self._clips.append(clip)

    def add_input(self, clip: ClipInProgress, item: ExtractorInput) -> None:
        queue = self._queues[item.network]
        queue.append((clip, item))
        clip.queued_input_count += 1
        if len(queue) >= get_batch_size(self.networks[item.network]):
            self._run_queue(item.network)
            self._write_ready_clips()
        if self._buffered_row_count > _MAX_BUFFERED_ROWS:
            self.flush()

    def close_clip(self, clip: ClipInProgress) -> None:
        """The clip has been read to its end, or has failed."""
        clip.is_read = True
        self._write_ready_clips()

    def flush(self) -> None:
        """Compute the batches that are not full."""
        for network_index in range(len(self._queues)):
            self._run_queue(network_index)
        self._write_ready_clips()

    def _run_queue(self, network_index: int) -> None:
        batch = [
            (clip, item) for clip, item in self._queues[network_index] if not clip.result.failure
        ]
        self._queues[network_index] = []
        if batch:
            self._compute_isolating_failures(network_index, batch)

    def _compute_isolating_failures(self, network_index: int, batch: _Batch) -> None:
        """If a batch of several clips fails, compute each clip's share alone."""
        clip_batches = [(clip, list(pairs)) for clip, pairs in groupby(batch, itemgetter(0))]
        is_shared = len(clip_batches) > 1
        computed = None
        try:
            computed = self._compute(network_index, batch)
        except Exception as error:  # reported as this clip's failure, with its traceback
            if not is_shared:
                batch[0][0].result.record_failure(error)
                return
        if computed is None:  # outside `except`, so that the traceback's tensors are freed
            for _, clip_batch in clip_batches:
                self._compute_isolating_failures(network_index, clip_batch)
            return
        start = 0
        for clip, clip_batch in clip_batches:
            stop = start + len(clip_batch)
            self._buffer_rows(clip, network_index, computed, (start, stop) if is_shared else None)
            clip.queued_input_count -= len(clip_batch)
            start = stop

    def _compute(self, network_index: int, batch: _Batch) -> dict[str, Rows]:
        """The rows of each feature, by its name."""
        extractor = self.networks[network_index]
        outputs = self.specs[network_index].outputs
        with batch[0][0].result.measure_time(" and ".join(outputs.values())):
            computed = compute_batch(extractor, [item.prepared for _, item in batch])
        times = [item.time for _, item in batch]
        return {
            feature: to_rows(computed, output, extractor.layouts[output], times)
            for output, feature in outputs.items()
        }

    def _buffer_rows(
        self,
        clip: ClipInProgress,
        network_index: int,
        computed: Mapping[str, Rows],
        extent: tuple[int, int] | None,
    ) -> None:
        row_count = 0
        for feature in computed.keys() & set(clip.pending.features):
            rows = computed[feature]
            if extent:
                rows = slice_rows(rows, self.parts[feature].destination.layout, *extent)
            clip.buffered_rows.append((feature, rows))
            row_count = len(rows["times"])
            self._buffered_row_count += row_count
        # Features share a timeline, so a clip has as many rows as its longest feature.
        clip.rows_by_network[network_index] = clip.rows_by_network.get(network_index, 0) + row_count
        added_row_count = max(clip.rows_by_network.values()) - clip.result.rows
        clip.result.rows += added_row_count
        self.monitor.send_heartbeat(added_row_count)

    def _write_ready_clips(self) -> None:
        while self._clips:
            clip = self._clips[0]
            is_complete = clip.is_read and not clip.queued_input_count
            try:
                with clip.result.measure_time("writing"):
                    self._append_buffered_rows(clip)
                    if is_complete and not clip.result.failure:
                        self._commit(clip)
            except ClipError as error:
                clip.result.record_failure(error)
            if clip.result.failure and clip.is_read:
                clip.result.rows = 0
                for part in self.parts.values():
                    part.roll_back()
            elif not is_complete:
                return
            self._clips.popleft()
            self.results.append(clip.result)
            self.monitor.end_item(clip.index)

    def _append_buffered_rows(self, clip: ClipInProgress) -> None:
        buffered, clip.buffered_rows = clip.buffered_rows, []
        self._buffered_row_count -= sum(len(rows["times"]) for _, rows in buffered)
        if not clip.result.failure:
            for feature, rows in buffered:
                self.parts[feature].append(rows)

    def _commit(self, clip: ClipInProgress) -> None:
        clip.result.damage = "; ".join(dict.fromkeys(clip.damage))
        for feature in clip.pending.features:
            self.parts[feature].commit(
                clip.pending.name,
                clip.source,
                note=clip.result.damage,
                duration_seconds=clip.duration_seconds,
            )
