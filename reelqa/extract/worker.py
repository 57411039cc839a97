"""The worker's side of an extraction: compute and write a task's clips or texts."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from reelqa import accel
from reelqa.cluster import CancelledError, TaskMonitor
from reelqa.decode import Sampling
from reelqa.decode.clip_path import RemoteClip, is_clip_url, to_clip_path
from reelqa.decode.tracks import read_duration_seconds
from reelqa.extract.batching import Batcher, ClipInProgress
from reelqa.extract.clips import add_content_hash, is_same_file, read_source_metadata
from reelqa.extract.content_hash import download_if_small
from reelqa.extract.extractor_spec import ExtractorSpec, load_networks
from reelqa.extract.plan import PendingClip
from reelqa.extract.prefetch import ClipPrefetcher, PrefetchTask
from reelqa.extract.rows import compute_batch, to_array
from reelqa.extract.streaming import ExtractorInput, read_extractor_inputs
from reelqa.extract.summary import ItemResult
from reelqa.extract.worker_files import require_visible_path
from reelqa.features import Extractor
from reelqa.store import Destination, Layout, PartWriter, Source
from reelqa.util.errors import AbortedError, ClipError, describe_os_error
from reelqa.util.object_storage import StorageUnavailableError
from reelqa.util.process_resources import get_core_count

_MAX_READER_COUNT = 32
_MIN_REMOTE_READER_COUNT = 3  # so that requests overlap with the networks, even on one core
_MAX_THREADS_PER_CLIP = 8
_LONG_CLIP_BYTES = 4 * 2**20
_PREFETCH_BYTES_PER_CORE = 256 * 2**20
_MAX_PREFETCH_BYTES = 2 * 2**30
_PREFETCH_CLIPS_PER_CORE = 16  # enough stills to keep every core busy while a batch is computed


class FeatureDescription(NamedTuple):
    """The properties of a feature that are known only once its network is loaded."""

    layout: Layout
    row_bytes: int
    provenance: dict[str, Any]


def prepare_worker(
    specs: Sequence[ExtractorSpec], paths: Sequence[str]
) -> dict[str, FeatureDescription]:
    """Check that this worker can see `paths`, and load its networks."""
    for path in paths:
        require_visible_path(path)
    with accel.tuned_process():
        networks = load_networks(specs)
    descriptions = {}
    for spec, network in zip(specs, networks, strict=True):
        for output, feature in spec.outputs.items():
            layout = network.layouts[output]
            dense_bytes = sum(column.nbytes for column in layout.arrays.values())
            row_bytes = network.row_bytes.get(output, dense_bytes)
            provenance = {**spec.get_provenance(), **network.details}
            descriptions[feature] = FeatureDescription(layout, row_bytes, provenance)
    return descriptions


@contextmanager
def _open_parts(destinations: Mapping[str, Destination]) -> Iterator[dict[str, PartWriter]]:
    """One part for each feature. A cancelled task still publishes what it finished."""
    try:
        with ExitStack() as stack, suppress(CancelledError):
            yield {name: stack.enter_context(PartWriter(d)) for name, d in destinations.items()}
    except OSError as error:
        store = next(iter(destinations.values())).directory.parent
        raise AbortedError(f"cannot write to {store}: {describe_os_error(error)}") from error


def select_clip_extractors(
    clip: PendingClip, specs: Sequence[ExtractorSpec], networks: Sequence[Extractor]
) -> dict[int, Extractor]:
    """The networks that a clip needs, by their index."""
    return {
        index: networks[index].for_clip(clip.name)
        for index, spec in enumerate(specs)
        if not set(spec.outputs.values()).isdisjoint(clip.features)
    }


@dataclass(frozen=True)
class ClipJob:
    sampling: Sampling
    keep_damaged: bool
    specs: Sequence[ExtractorSpec]
    destinations: Mapping[str, Destination]

    def __call__(self, clips: Sequence[PendingClip], monitor: TaskMonitor) -> list[ItemResult]:
        results: list[ItemResult] = []
        with accel.tuned_process():
            networks = load_networks(self.specs)  # before the watchdog starts
            with _open_parts(self.destinations) as parts:
                batcher = Batcher(self.specs, networks, parts, monitor)
                results = batcher.results
                self._process_clips(clips, batcher)
        return results

    def _process_clips(self, clips: Sequence[PendingClip], batcher: Batcher) -> None:
        monitor = batcher.monitor
        core_count = get_core_count()
        reader_count = min(core_count, _MAX_READER_COUNT) if core_count > 1 else 0
        if any(is_clip_url(clip.source.path) for clip in clips):
            reader_count = max(reader_count, _MIN_REMOTE_READER_COUNT)
        budget = min(core_count * _PREFETCH_BYTES_PER_CORE, _MAX_PREFETCH_BYTES)
        submitted: deque[tuple[ClipInProgress, PrefetchTask]] = deque()
        with closing(ClipPrefetcher(reader_count, budget)) as prefetcher:
            for index in range(len(clips)):
                stop_index = min(len(clips), index + 1 + reader_count * _PREFETCH_CLIPS_PER_CORE)
                for next_index in range(index + len(submitted), stop_index):
                    monitor.begin_item(next_index)
                    clip = ClipInProgress(next_index, clips[next_index], clips[next_index].source)
                    threads = _get_decode_thread_count(clip.source, len(clips), core_count)
                    read = partial(self._read_clip, clip, batcher.networks, threads)
                    submitted.append((clip, prefetcher.submit_read(read)))
                clip, task = submitted.popleft()
                batcher.open_clip(clip)
                with closing(prefetcher.iterate_items(task, monitor.send_heartbeat)) as stream:
                    while item := _read_next_input(clip, stream):
                        batcher.add_input(clip, item)
                batcher.close_clip(clip)
                if monitor.should_return:
                    break
        batcher.flush()

    def _read_clip(
        self,
        clip: ClipInProgress,
        networks: Sequence[Extractor],
        threads: int,
        heartbeat: Callable[[], None],
    ) -> Generator[ExtractorInput, None, None]:
        pattern = self.sampling.folder_pattern
        path = to_clip_path(clip.source.path)
        if not clip.source.content:
            clip.source = add_content_hash(clip.source, pattern, clip=path)
        elif isinstance(path, RemoteClip):
            download_if_small(path, clip.source.size, pattern)
        yield from read_extractor_inputs(
            path,
            self.sampling,
            select_clip_extractors(clip.pending, self.specs, networks),
            threads=threads,
            heartbeat=heartbeat,
            on_damage=clip.damage.append if self.keep_damaged else None,
        )
        if not clip.damage:
            clip.duration_seconds = read_duration_seconds(path)
        if not is_same_file(read_source_metadata(path, pattern), clip.source):
            raise ClipError("it changed during the run")


def _get_decode_thread_count(source: Source, clip_count: int, core_count: int) -> int:
    """Short clips are decoded in parallel, but long ones soon fill the memory budget."""
    share = core_count if source.size > _LONG_CLIP_BYTES else core_count // clip_count
    return max(1, min(share, _MAX_THREADS_PER_CLIP))


def _read_next_input(
    clip: ClipInProgress, stream: Iterator[ExtractorInput]
) -> ExtractorInput | None:
    if clip.result.failure:
        return None
    try:
        with clip.result.measure_time("reading"):
            return next(stream, None)
    except (CancelledError, StorageUnavailableError):
        raise
    except Exception as error:  # reported as this clip's failure, with its traceback
        clip.result.record_failure(error)
        return None


def encode_text(specs: Sequence[ExtractorSpec], text: str) -> dict[str, Any]:
    with accel.tuned_process():
        (network,) = load_networks(specs)
        return {
            output: to_array(rows[0]) for output, rows in compute_batch(network, [text]).items()
        }


@dataclass(frozen=True)
class TextJob:
    specs: Sequence[ExtractorSpec]
    destinations: Mapping[str, Destination]

    def __call__(
        self, batches: Sequence[Mapping[str, str]], monitor: TaskMonitor
    ) -> list[ItemResult]:
        """A batch maps each store key to its text."""
        results = []
        with accel.tuned_process():
            (network,) = load_networks(self.specs)
            with _open_parts(self.destinations) as parts:
                for batch in monitor.iterate_items(batches):
                    results.append(self._store_batch(batch, network, parts))
                    monitor.send_heartbeat(results[-1].rows)
        return results

    def _store_batch(
        self, batch: Mapping[str, str], network: Extractor, parts: Mapping[str, PartWriter]
    ) -> ItemResult:
        result = ItemResult()
        try:
            with result.measure_time("encoding"):
                computed = compute_batch(network, list(batch.values()))
            with result.measure_time("writing"):
                for output, feature in self.specs[0].outputs.items():
                    for name, rows in zip(batch, computed[output], strict=True):
                        parts[feature].append({"values": to_array(rows)})
                        parts[feature].commit(name)
                        result.rows += len(rows)
        except OSError:
            raise
        except Exception as error:  # reported as this batch's failure, with its traceback
            result.record_failure(error)
            for part in parts.values():
                part.roll_back()
        return result
