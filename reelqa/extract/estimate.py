"""Estimate an extraction's rows, disk usage and duration from a sample of its clips."""

import logging
import random
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path

from reelqa import accel
from reelqa.cluster import CancelledError, Pool, TaskMonitor, WorkerFailure
from reelqa.decode import Sampling
from reelqa.decode.clip_path import ClipPath, to_clip_path
from reelqa.extract.extractor_spec import ExtractorSpec, load_networks
from reelqa.extract.plan import PendingClip
from reelqa.extract.rows import compute_batch
from reelqa.extract.streaming import ExtractorInput, iterate_input_batches, read_extractor_inputs
from reelqa.extract.summary import Estimate
from reelqa.extract.worker import select_clip_extractors
from reelqa.features import Extractor
from reelqa.util.object_storage import StorageUnavailableError

logger = logging.getLogger(__name__)

_TIMED_SECONDS = 3
_ROUGH_SAMPLE_SIZE = 8
_THOROUGH_SAMPLE_SIZE = 1000
_SAFE_MARGIN = 20  # free space this many times a rough estimate needs no better one


def get_free_bytes(directory: Path | None) -> int | None:
    """None stands for a bucket, which has no limit."""
    return shutil.disk_usage(directory).free if directory else None


@dataclass(frozen=True)
class CostEstimator:
    pool: Pool
    pending: Sequence[PendingClip]
    sampling: Sampling
    timeout_seconds: float

    def estimate_disk_usage(
        self, row_bytes: Mapping[str, int], directory: Path | None, thorough: bool
    ) -> Estimate:
        """Read a few headers, and many more if `thorough` or if free space is tight."""
        free_bytes = get_free_bytes(directory)
        if not thorough:
            if free_bytes is None:  # a bucket needs no estimate, which would download headers
                return Estimate(len(self.pending), 0, 0, None)
            rough = self._estimate_from_headers(_ROUGH_SAMPLE_SIZE, row_bytes, free_bytes)
            if _SAFE_MARGIN * rough.nbytes < free_bytes:
                return rough
        return self._estimate_from_headers(_THOROUGH_SAMPLE_SIZE, row_bytes, free_bytes)

    def _estimate_from_headers(
        self, count: int, row_bytes: Mapping[str, int], free_bytes: int | None
    ) -> Estimate:
        sample = random.Random(0).sample(self.pending, min(count, len(self.pending)))
        work = partial(_count_rows, self.sampling)
        rows = 0
        nbytes = 0
        for index, row_count in self.pool.map(work, sample, timeout_seconds=self.timeout_seconds):
            if not isinstance(row_count, WorkerFailure):
                rows += row_count
                nbytes += row_count * sum(row_bytes[feature] for feature in sample[index].features)
        scale = len(self.pending) / len(sample)
        return Estimate(len(self.pending), round(rows * scale), round(nbytes * scale), free_bytes)

    def measure_seconds_per_row(self, specs: Sequence[ExtractorSpec]) -> float | None:
        """Time the first seconds of a few clips, with every worker busy as in the real run."""
        worker_count = len(self.pool.list_workers())
        sample = random.Random(1).sample(
            self.pending, min(len(self.pending), max(4, 2 * worker_count))
        )
        work = partial(_measure_row_seconds, self.sampling, specs)
        results = self.pool.map(work, sample, timeout_seconds=self.timeout_seconds, singly=True)
        timings = [result for _, result in results if isinstance(result, float)]
        if not timings:
            return None
        return sum(timings) / len(timings) / min(worker_count, len(self.pending))


def _count_rows(
    sampling: Sampling, clips: Sequence[PendingClip], monitor: TaskMonitor
) -> list[int]:
    counts = []
    with suppress(CancelledError):
        for clip in monitor.iterate_items(clips):
            counts.append(0)
            with _skip_failing_clip(clip):
                counts[-1] = sampling.estimate_row_count(to_clip_path(clip.source.path))
    return counts


@contextmanager
def _skip_failing_clip(clip: PendingClip) -> Iterator[None]:
    """Leave the clip out of the estimate. The extraction reports its failure with a traceback."""
    try:
        yield
    except StorageUnavailableError:
        raise
    except Exception:
        logger.debug("%s is left out of the estimate", clip.source.path, exc_info=True)


def _measure_row_seconds(
    sampling: Sampling,
    specs: Sequence[ExtractorSpec],
    clips: Sequence[PendingClip],
    monitor: TaskMonitor,
) -> list[float | None]:
    """The seconds that one row of the clip takes, or None if the clip fails."""
    (clip,) = clips
    path = to_clip_path(clip.source.path)
    with accel.tuned_process(), _skip_failing_clip(clip):
        networks = select_clip_extractors(clip, specs, load_networks(specs))
        monitor.begin_item(0)
        visual = {index: networks[index] for index in networks if specs[index].reads_frames}
        seconds, _ = _measure_input_seconds(path, sampling, visual, monitor)
        for index in networks.keys() - visual.keys():
            chunk_seconds, interval = _measure_input_seconds(
                path, sampling, {index: networks[index]}, monitor
            )
            if chunk_seconds:
                duration_seconds = Sampling(fps=1).estimate_row_count(path)
                chunk_count = max(1, duration_seconds / interval) if interval else 1
                seconds += chunk_seconds * chunk_count / sampling.estimate_row_count(path)
        return [seconds]
    return [None]


def _measure_input_seconds(
    path: ClipPath, sampling: Sampling, networks: Mapping[int, Extractor], monitor: TaskMonitor
) -> tuple[float, float]:
    """The seconds that one input of each network takes, and the clip time between two inputs."""
    input_counts = dict.fromkeys(networks, 0)
    compute_seconds = dict.fromkeys(networks, 0.0)
    interval = 0.0
    start_time = time.perf_counter()

    def needs_more(item: ExtractorInput) -> bool:
        nonlocal interval
        if input_counts[item.network]:
            interval = item.time / input_counts[item.network]
        return not all(input_counts.values()) or time.perf_counter() - start_time <= _TIMED_SECONDS

    inputs = read_extractor_inputs(path, sampling, networks, heartbeat=monitor.send_heartbeat)
    with closing(inputs):
        for index, batch in iterate_input_batches(takewhile(needs_more, inputs), networks):
            batch_start_time = time.perf_counter()
            compute_batch(networks[index], [item.prepared for item in batch])
            compute_seconds[index] += time.perf_counter() - batch_start_time
            input_counts[index] += len(batch)
            monitor.send_heartbeat()
    if not any(input_counts.values()):
        return 0.0, 0.0
    read_seconds = time.perf_counter() - start_time - sum(compute_seconds.values())
    network_seconds = sum(compute_seconds[index] / input_counts[index] for index in networks)
    return read_seconds / max(input_counts.values()) + network_seconds, interval
