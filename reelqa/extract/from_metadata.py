"""Compute features of a new clip or text in memory, as a store's metadata describes them."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelqa import accel
from reelqa.decode import Sampling
from reelqa.decode.clip_path import ClipLike, to_clip_path
from reelqa.decode.tracks import read_duration_seconds
from reelqa.extract.clip_extraction import is_short_clip, skip_tuning_for_few_rows
from reelqa.extract.clips import find_clips, identify_source
from reelqa.extract.extractor_spec import (
    ExtractorSpec,
    load_extractor_class,
    load_networks,
    release_networks,
)
from reelqa.extract.in_process import compute_clip_rows
from reelqa.extract.rows import compute_batch, to_array
from reelqa.extract.text import Corpus, split_text_batches
from reelqa.features import Extractor
from reelqa.features.weights import Checkpoint, Weights, fetch_weights
from reelqa.store import Feature, MemoryFeature, Source
from reelqa.util.errors import ClipError, ReelqaError
from reelqa.util.files import hash_file, write_json
from reelqa.util.registry import require_trust, require_unchanged_code, to_absolute_name

__all__ = [
    "embed_texts_from_metadata",
    "extract_clip_from_metadata",
    "load_recorded_specs",
    "release_networks",
]


def extract_clip_from_metadata(
    video: ClipLike,
    records: Mapping[str, Any],
    *,
    span: tuple[float, float] | None = None,
    boxes: Sequence[Sequence[float]] = (),
    moved: Mapping[str, str],
    trust_code: bool = False,
) -> dict[str, Feature]:
    """Compute in memory the feature of each record, for the clip named as `find_clips` names it.

    Args:
        span: In seconds. Rows outside it may be omitted.
        boxes: The proposals for a feature that was made with --proposals.
        moved: The current location of a feature's weights, or of its extractor's FILE.py:Class.
    """
    ((clip, path),) = find_clips([video]).items()
    specs = load_recorded_specs(records, moved, trust_code=trust_code)
    features: dict[str, Feature] = {}
    with tempfile.TemporaryDirectory() as directory:
        specs_by_sampling = defaultdict(list)
        for spec in _add_boxes(specs, clip, boxes, Path(directory)):
            settings = records[next(iter(spec.outputs.values()))]["settings"]
            specs_by_sampling[Sampling(**settings.get("sampling", {}))].append(spec)
        for sampling, group in specs_by_sampling.items():
            features |= _compute_span(clip, path, group, sampling, span, records)
    return {name: features[name] for name in records}


def _compute_span(
    clip: str,
    path: str,
    specs: Sequence[ExtractorSpec],
    sampling: Sampling,
    span: tuple[float, float] | None,
    records: Mapping[str, Any],
) -> dict[str, Feature]:
    """Decode only around `span` where possible, and the whole clip if the span has no rows."""
    try:
        source = identify_source(path, sampling.folder_pattern)
    except ClipError as error:
        raise ClipError(f"{path}: {error}") from error
    if span and sampling.rule == "rate" and all(spec.reads_frames for spec in specs):
        margin = 2 / sampling.fps
        partial_sampling = replace(sampling, between=(span[0] - margin, span[1] + margin))
        with suppress(ClipError):  # decoding the whole clip reports the cause
            features = _compute_clip(clip, source, specs, partial_sampling, records)
            if any(feature.get_row_count(clip) for feature in features.values()):
                return features
    return _compute_clip(clip, source, specs, sampling, records)


def _compute_clip(
    clip: str,
    source: Source,
    specs: Sequence[ExtractorSpec],
    sampling: Sampling,
    records: Mapping[str, Any],
) -> dict[str, Feature]:
    if is_short_clip(source):
        specs = skip_tuning_for_few_rows(specs, to_clip_path(source.path), sampling)
    computed = compute_clip_rows(source.path, specs, sampling, clip)
    duration_seconds = read_duration_seconds(to_clip_path(source.path))
    features: dict[str, Feature] = {}
    for spec in specs:
        for name in spec.outputs.values():
            rows, layout = computed[name]
            if spec.reads_frames:
                layout = replace(layout, fps=sampling.row_fps)
            feature = features[name] = MemoryFeature(name, layout, records[name])
            feature.add_clip(clip, rows, source, duration_seconds)
    return features


def embed_texts_from_metadata(
    texts: Collection[str],
    name: str,
    record: Mapping[str, Any],
    *,
    moved: Mapping[str, str],
    trust_code: bool = False,
) -> Feature:
    """Compute in memory the embeddings of `texts`, under the keys that a store would use."""
    (spec,) = load_recorded_specs({name: record}, moved, trust_code=trust_code)
    (output,) = spec.outputs
    reads = spec.extractor_class.reads
    entries = Corpus(passages=set(texts), phrases=set(texts)).get_entries(reads)
    with accel.tuned_process():
        (network,) = load_networks([spec])
        feature = MemoryFeature(name, network.layouts[output], record)
        for batch in split_text_batches(entries, reads):
            embeddings = compute_batch(network, list(batch.values()))[output]
            for key, values in zip(batch, embeddings, strict=True):
                feature.add_clip(key, {"values": to_array(values)})
    return feature


def load_recorded_specs(
    records: Mapping[str, Any], moved: Mapping[str, str], *, trust_code: bool = False
) -> list[ExtractorSpec]:
    """Rebuild the specs that made the features, with identical weights and code."""
    specs: dict[str, ExtractorSpec] = {}
    for name, record in records.items():
        settings = record["settings"]
        if "network" not in settings:
            raise ReelqaError(
                f"the {name} were imported, so there is no recipe to repeat for a new clip"
            )
        key = json.dumps({**settings, "output": None}, sort_keys=True)
        spec = specs.get(key) or _load_recorded_spec(name, record, moved.get(name), trust_code)
        output = settings.get("output", spec.extractor_class.outputs[0])
        specs[key] = replace(spec, outputs={**spec.outputs, output: name})
    return list(specs.values())


def _load_recorded_spec(
    name: str, record: Any, moved: str | None, trust_code: bool
) -> ExtractorSpec:
    settings = record["settings"]
    network = record["provenance"].get("extractor", settings["network"])
    if moved and ".py:" in moved:
        network = to_absolute_name(moved)
        moved = None
    require_trust([network], f"the feature {name}", trust_code)
    code = settings.get("code", "")
    remedy = f"name the original with --weights {name}=FILE.py:Class"
    require_unchanged_code(network, code, since=f"it made the {name}", remedy=remedy)
    extractor = load_extractor_class(network)
    if extractor.version != settings.get("version", 1):
        raise ReelqaError(
            f"the {name} were made by version {settings.get('version', 1)} of the {network} "
            f"extractor, and this is version {extractor.version}, which gives other values"
        )
    weights = None
    if "weights" in settings:
        recorded = Weights.from_record(record["provenance"]["weights"])
        weights = _fetch_recorded_weights(extractor, recorded, name, moved)
        if weights.sha256 != settings["weights"]:
            raise ReelqaError(
                f"{weights.path} is not what made the {name}; name that with --weights {name}=PATH"
            )
    fingerprint = record["provenance"].get("fingerprint") if code else None
    options = settings.get("options", {})
    return ExtractorSpec(network, weights, options, {}, code=code, fingerprint=fingerprint)


def _fetch_recorded_weights(
    extractor: type[Extractor], recorded: Weights, name: str, moved: str | None
) -> Weights:
    source = moved or (recorded.path if Path(recorded.path).exists() else recorded.source)
    checkpoint = extractor.checkpoint_named(source) if extractor.checkpoint else Checkpoint(source)
    if not checkpoint.parts and checkpoint.source == source:
        checkpoint = replace(checkpoint, file=Path(recorded.path).name)
    return fetch_weights(checkpoint, f"--weights {name}=PATH", "" if moved else recorded.revision)


def _add_boxes(
    specs: list[ExtractorSpec], clip: str, boxes: Sequence[Sequence[float]], directory: Path
) -> list[ExtractorSpec]:
    """Write `boxes` to a file for the extractor that read its proposals from one."""
    takes_boxes = [
        "file" in spec.extractor_class.default_options() and not spec.code for spec in specs
    ]
    if any(takes_boxes) != bool(boxes):
        raise ReelqaError(
            f"this run takes {'no proposals' if boxes else 'proposals; give --boxes'}"
        )
    if not boxes:
        return specs
    file = directory / "--boxes"
    write_json(file, {"image": clip, "boxes": [list(box) for box in boxes]})
    index = takes_boxes.index(True)
    options = {**specs[index].options, "proposals": hash_file(file)}
    updated = replace(specs[index], options=options, files={"file": str(file)})
    return [*specs[:index], updated, *specs[index + 1 :]]
