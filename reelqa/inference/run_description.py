"""Describe what a zero-shot predictor reads: as a run's record, and as a label for reports."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from reelqa.inference.base import PREDICTOR_ROLE
from reelqa.inference.frame_selection import SELECTOR_ROLE
from reelqa.inference.input_streams import InputStreams
from reelqa.inference.planning import LISTED_TIMES, SegmentPlan
from reelqa.inference.protocol import OTHER_PROMPT
from reelqa.inference.segment_sources import TRANSCRIPT
from reelqa.runs.record import RunRecord
from reelqa.runs.zero_shot_options import (
    DEFAULT_FRAME_COUNT,
)
from reelqa.util.files import hash_json
from reelqa.util.registry import is_external, to_short_name

_LABELLED_OPTIONS = (
    "blind",
    "frame_count",
    SELECTOR_ROLE,
    "scoring",
    "rotate",
    "prompt",
    "captions",
)


def create_zero_shot_record(streams: InputStreams, split: str) -> RunRecord:
    """The record of a new run. It needs no clip to be located or hashed."""
    options = streams.options
    weights = streams.spec.weights
    task, candidates = streams.open_task(split)
    sources = RunRecord.create(options).sources
    if is_external(streams.spec.name):
        sources[PREDICTOR_ROLE] = weights.sha256
    identity: dict[str, Any] = {
        "weights": weights.sha256,
        "dataset": streams.dataset.name,
        "dataset_options": streams.dataset.settings(),
        "fold": options.fold,
        "sources": sources,
        "task": task.name,
        "speech": streams.speech,
        "no_timestamps": options.no_timestamps,
        **options.get_overrides(),
        "prompt": streams.predictor.get_prompt(task.name),
    }
    features = {}
    if streams.rows is not None:
        features[options.feature] = streams.rows.record
        identity["rows"] = streams.rows.settings
    elif not options.blind:
        identity["frame_count"] = options.frame_count or DEFAULT_FRAME_COUNT
    if streams.has_selector:
        identity[SELECTOR_ROLE] = to_short_name(options.frame_selection)
        identity["frame_count"] = options.frame_count or DEFAULT_FRAME_COUNT
    if streams.selection_rows is not None:
        features[streams.selection_rows.name] = streams.selection_rows.record
        identity["selection_rows"] = streams.selection_rows.settings
    if streams.speech == TRANSCRIPT:
        features[TRANSCRIPT] = streams.contexts.features[TRANSCRIPT].record
    if candidates:
        identity["candidates"] = {"count": len(candidates), "hash": hash_json(candidates)}
    resolved_options = {
        "weights": weights.source,
        "speech": streams.speech,
        "frame_count": identity.get("frame_count"),
        "sample": None,  # it belongs to one split's result, and is recorded in "samples"
    }
    return RunRecord.create(
        options,
        status="answering",
        is_folder_fps_inferred=options.folder_fps is None,
        refuses_unusable_replies=True,
        identity=identity,
        input_conventions=streams.spec.input_conventions,
        weights=weights.to_record(),
        sources=sources,
        features=features,
        data={},
        samples={},
        best={"step": 0},
        versions={name: version(name) for name in ("reelqa", "torch", "transformers")},
    ).replace(options=asdict(options) | resolved_options)


def describe_inputs(streams: InputStreams, record: RunRecord, plan: SegmentPlan) -> list[str]:
    """What the predictor is shown, as words for a label."""
    options = streams.options
    identity = record.identity
    frame_count = identity.get("frame_count")
    if options.blind:
        words = ["blind"]
    elif all(segment.is_still_image for segment in plan.source.segments.values()):
        words = ["images"]
    elif "rows" in identity:
        words = [f"{frame_count} stored rows" if frame_count else "stored rows"]
    else:
        words = ["1 frame" if frame_count == 1 else f"{frame_count} frames"]
    if streams.has_selector:
        words.append(f"selected by {identity[SELECTOR_ROLE]}")
    elif plan.counts.get(LISTED_TIMES):
        words = ["listed frames"]
    if streams.speech != "none":
        words.append(streams.speech)
    if options.no_timestamps:
        words.append("whole clips")
    return words


def create_label(streams: InputStreams, record: RunRecord, plan: SegmentPlan) -> str:
    """The heading of the run's row in a report."""
    options = streams.options
    identity = record.identity
    words = describe_inputs(streams, record, plan)
    if plan.source.candidates:
        words.append(f"ranking {len(plan.source.candidates):,} training answers")
    elif scoring := streams.predictor.describe_scoring(plan.task.name):
        words.append(scoring)
    if options.rotate:
        words.append("rotated")
    has_custom_prompt = bool(options.prompt or options.captions)
    if options.protocol == "published":
        departures = plan.protocol["departures"]
        words.append("modified protocol" if departures else "published protocol")
        has_custom_prompt = OTHER_PROMPT in departures
    if has_custom_prompt:
        words.append(f"prompt {hash_json([identity['prompt'], options.captions])[:4]}")
    for name, value in options.get_overrides().items():
        if name not in _LABELLED_OPTIONS:
            words += value if isinstance(value, tuple) else [f"{name} {value}"]
    return f"{streams.predictor.name} zero-shot ({', '.join(words)})"
