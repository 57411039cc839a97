"""Add the missing visual tokens of a set of segments to a store, in this process or on a pool."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from reelqa import accel
from reelqa.cluster import CancelledError, ClusterOptions, TaskMonitor, open_pool
from reelqa.decode.sampling_rules import OutsideClipError
from reelqa.features.segments import VideoSegment
from reelqa.inference.cache_strategy import CacheStrategy
from reelqa.inference.cached import resolve_cluster
from reelqa.inference.generative import GenerativePredictor, load_generative_worker
from reelqa.inference.segment_sources import read_segment_frames
from reelqa.inference.zero_shot import PredictorSpec, release_worker_predictor
from reelqa.store import Destination
from reelqa.util.errors import ClipError, Failure
from reelqa.util.object_storage import Location
from reelqa.util.progress import show_progress


@dataclass
class TokenExtraction:
    """The segments that could not be stored as they were given."""

    failures: dict[VideoSegment, Failure] = field(default_factory=dict)
    whole_clips: dict[VideoSegment, VideoSegment] = field(default_factory=dict)
    """For each segment whose span is outside its clip: the segment that was stored instead."""


def extract_visual_tokens(
    spec: PredictorSpec,
    segments: Collection[VideoSegment],
    store: Location,
    cluster: ClusterOptions,
) -> TokenExtraction:
    """Store the tokens that `store` lacks, in the features that a zero-shot run of `spec` uses.

    Read them with `GenerativePredictor(spec).open_token_store(store).read(segment)`. Raise
    UnsupportedPrefixError if the model takes no precomputed visual tokens.
    """
    token_store = GenerativePredictor(spec).open_token_store(store)
    assert token_store, "a blind model has no visual tokens"
    missing = sorted((s for s in set(segments) if s not in token_store), key=lambda s: s.key)
    extraction = TokenExtraction()
    trial = next((s for s in missing if _is_decodable(spec, s, extraction)), None)
    pending = [segment for segment in missing if segment not in extraction.failures]
    if trial is None:
        return extraction
    trial = extraction.whole_clips.get(trial, trial)
    with ExitStack() as stack:
        stack.callback(release_worker_predictor)
        cluster = resolve_cluster(cluster, spec)
        pool = stack.enter_context(open_pool(cluster, len(pending)))
        token_shape, *_ = pool.run_on_all_workers(partial(_measure_tokens, spec, store, trial))
        destinations = stack.enter_context(token_store.lock_features(token_shape, pending))
        job = partial(_store_segments, spec, store, destinations)
        update = stack.enter_context(show_progress("Encoding", "segments"))
        finished_count = 0

        def report_progress(running_indices: list[int], _: float) -> None:
            count = finished_count + len(running_indices)
            update(count / len(pending), count, f"{count:,} of {len(pending):,}")

        for index, outcome in pool.map(job, pending, progress=report_progress):
            finished_count += 1
            if isinstance(outcome, Failure):
                extraction.failures[pending[index]] = outcome
            elif outcome != pending[index]:
                extraction.whole_clips[pending[index]] = outcome
    return extraction


def _is_decodable(spec: PredictorSpec, segment: VideoSegment, extraction: TokenExtraction) -> bool:
    try:
        read_segment_frames(segment, spec.options)
    except OutsideClipError:
        extraction.whole_clips[segment] = replace(segment, span=None)
    except ClipError as error:
        extraction.failures[segment] = Failure.from_exception(error)
        return False
    return True


def _load_tokens(predictor: GenerativePredictor, segment: VideoSegment) -> tuple[int, int]:
    """Return the (count, width) of the segment's tokens."""
    read_frames = partial(read_segment_frames, segment, predictor.options)
    return predictor.prefix_loader.load_tokens(segment, read_frames).token_shape


def _measure_tokens(spec: PredictorSpec, store: Location, segment: VideoSegment) -> tuple[int, int]:
    with accel.tuned_process():
        predictor = load_generative_worker(spec)
        with predictor.use_strategy(None, store):
            return _load_tokens(predictor, segment)


def _store_segments(
    spec: PredictorSpec,
    store: Location,
    destinations: Sequence[Destination],
    segments: Sequence[VideoSegment],
    monitor: TaskMonitor,
) -> list[VideoSegment | Failure]:
    outcomes = []
    with accel.tuned_process():
        predictor = load_generative_worker(spec)
        with (
            predictor.use_strategy(CacheStrategy("tokens"), store, destinations),
            predictor.prefetch(segments),
            suppress(CancelledError),
        ):
            for segment in monitor.iterate_items(segments):
                outcomes.append(_store_segment(predictor, segment))
    return outcomes


def _store_segment(predictor: GenerativePredictor, segment: VideoSegment) -> VideoSegment | Failure:
    """Return the segment that was stored."""
    try:
        try:
            _load_tokens(predictor, segment)
        except OutsideClipError:
            segment = replace(segment, span=None)
            _load_tokens(predictor, segment)
    except ClipError as error:
        return Failure.from_exception(error)
    return segment
