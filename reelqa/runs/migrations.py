"""Migrate the records and results of earlier run formats in memory. No outside code is imported.

Where a default has changed, the migration records the earlier value as an ordinary option, so the
run keeps the inputs and the architecture that it was trained with. Files change only on resume.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from reelqa.datasets import DATASETS
from reelqa.models import MODELS
from reelqa.runs.options import COMPONENT_ROLES
from reelqa.runs.record import RunRecord
from reelqa.runs.train_options import ShorthandOptions, TrainOptions
from reelqa.streams.kinds import Stream, StreamKind
from reelqa.tasks.majority import restore_majority_answer
from reelqa.util.component_options import format_pairs, get_keyword_defaults, get_option_traits
from reelqa.util.errors import ReelqaError
from reelqa.util.files import normalize_json
from reelqa.util.registry import is_external

if TYPE_CHECKING:
    from reelqa.models import ModelConfig

# Format 1 derived a stream's kind from its name, and trained without these options.
_FORMAT_1_STREAM_KINDS: dict[str, StreamKind] = {
    "subtitles": "cues",
    "concepts": "labels",
    "frames": "rows",
    "motion": "rows",
    "regions": "items",
    "grid": "grid",
}
_FORMAT_1_OPTIONS: dict[str, Any] = {
    "joint_text": False,
    "keep": "best",
    "schedule": "constant",
    "warmup_epochs": 0.0,
    "clip_norm": 0.0,
    "label_smoothing": 0.0,
    "average_epochs": 0.0,
    "word_vectors": "none",
}

FORMAT_2_DEFAULT_MODEL = "tvqa"
# Options whose default changed in format 3, with the values that earlier runs had.
_FORMAT_2_OPTIONS: dict[str, object] = {
    "tag_all_cues": True,
    "verbatim_cells": True,
    "word_vectors": "none",
}
_FORMAT_2_TRANSFORMER_OPTIONS: dict[str, object] = {"matching": False, "probe_weight": 0.0}

_DATASETS_WITH_SPANS = ("tvqa", "tvqa-plus", "egovqa")  # a format 1 result has no span column


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    if record.get("format") == 1:
        record = _migrate_format_1(record)
    if record.get("format") == 2:
        record = _migrate_format_2(record)
    if record.get("format") == 3:
        record = _add_probe_weight(record)
    if record.get("kind") == "zero-shot" and isinstance(record.get("options"), dict):
        # Before the option existed, no run followed a benchmark's protocol.
        record = record | {"options": {"protocol": "none"} | record["options"]}
    return record


def _add_probe_weight(record: dict[str, Any]) -> dict[str, Any]:
    """Before the option existed, no transformer included a linear probe."""
    model = record.get("model")
    if not isinstance(model, dict) or model.get("model") != "transformer":
        return record
    if "probe_weight" in model["options"]:
        return record
    model_values = model["options"] | {"probe_weight": 0.0}
    options = record["options"] | {"model_options": list(format_pairs(model_values))}
    return record | {"model": model | {"options": model_values}, "options": options}


def with_format_2_defaults(options: TrainOptions) -> TrainOptions:
    """Fill in the unset options whose defaults have changed, for a sweep that began in format 2.

    A repeated sweep command then finds its runs, and the runs that it adds are comparable.
    """
    options = options.filled(_FORMAT_2_OPTIONS)
    if options.model != "transformer":
        return options
    model_values = {**_FORMAT_2_TRANSFORMER_OPTIONS, **options.model_spec.options}
    return replace(options, model_options=format_pairs(model_values))


def _migrate_format_2(record: dict[str, Any]) -> dict[str, Any]:
    options = dict(record["options"])
    record = {**record, "format": 3, "migrated": True, "options": options}
    changed_names = ["verbatim_cells"] if options["dataset"] == "custom" else []
    if record.get("kind", "trained") != "trained":
        options |= {name: _FORMAT_2_OPTIONS[name] for name in changed_names}
        options["sample"] = None  # it belongs to one split's result, and is in "samples"
        return record

    model = record["model"] = dict(record["model"])
    if any(stream["kind"] == "cues" for stream in model["streams"].values()):
        changed_names.append("tag_all_cues")
    options |= {name: _FORMAT_2_OPTIONS[name] for name in (*changed_names, "word_vectors")}
    if options["model"] == "transformer":
        model["options"] = model["options"] | _FORMAT_2_TRANSFORMER_OPTIONS
        options["model_options"] = list(format_pairs(model["options"]))
        changed_names += [f"model.{name}" for name in _FORMAT_2_TRANSFORMER_OPTIONS]
    record["departures"] = sorted({*record["departures"], *changed_names})
    # dcca's loss depends on the micro-batch, and an outside model's may.
    mixes_questions = options["fusion"] == "dcca" or is_external(options["model"])
    record["identity_overrides"] = {"accumulate": mixes_questions}
    record["guesses"] = {}  # their ties were broken by index
    return record


def _migrate_format_1(record: dict[str, Any]) -> dict[str, Any]:
    for section in (record["options"], record["model"]):
        for role in COMPONENT_ROLES:
            if is_external(section.get(role, "")):  # a registry lookup would import it
                raise ReelqaError(f"a run of format 1 cannot name the {role} {section[role]}")
    config = _build_format_1_config(record)
    shorthands = get_option_traits(ShorthandOptions)
    values = {name: value for name, value in record["options"].items() if name not in shorthands}
    options = TrainOptions(
        **values,
        **_FORMAT_1_OPTIONS,
        model_options=format_pairs(config.options),
        fusion_options=format_pairs(config.fusion_options),
    )
    paths = {name: values[name] for name in ("annotations", "store")}  # they may be relative
    return {
        **record,
        "format": 2,
        "options": normalize_json(asdict(options)) | paths,
        "model": normalize_json(asdict(config)),
        "departures": _get_format_1_overrides(options, config, record["data"]["train"]["count"]),
        "sources": {},
    }


def _build_format_1_config(record: dict[str, Any]) -> "ModelConfig":
    from reelqa import fusion  # these import torch, which opening a later format does not need
    from reelqa.models import ModelConfig

    old = record["model"]
    streams = {}
    for name in old["streams"]:
        stream = Stream(_FORMAT_1_STREAM_KINDS[name], old["feature_widths"].get(name, 0))
        if stream.kind == "grid" and not old["blind"]:
            rows, columns, _ = record["features"][name]["layout"]["columns"]["values"]["shape"]
            stream = replace(stream, cells=rows * columns)
        streams[name] = stream
    fusion_options = old["fusion_options"]
    if old["fusion"] in fusion.OPERATORS:
        fusion_options = fusion.full_options(old["fusion"], **fusion_options)
    elif old["fusion"] in MODELS[old["model"]].plain_fusions:
        fusion_options = {}
    defaults = get_keyword_defaults(MODELS[old["model"]].Options)
    return ModelConfig(
        model=old["model"],
        options={name: old.get(name, default) for name, default in defaults.items()},
        fusion=old["fusion"],
        fusion_options=fusion_options,
        streams={} if old["blind"] else streams,
        withheld=tuple(streams) if old["blind"] else (),
        task=old["task"],
        classes=old["classes"],
        vocabulary_size=old["vocabulary_size"],
        text_width=old["text_width"],
        embedded_text=not old["vocabulary_size"],
        glove=old["glove"],
    )


def _get_format_1_overrides(
    options: TrainOptions, config: "ModelConfig", question_count: int
) -> list[str]:
    from reelqa import fusion
    from reelqa.models import DataSummary
    from reelqa.runs.defaults import get_overrides

    data = DataSummary(
        family=DATASETS[options.dataset].family,
        task=config.task,
        questions=question_count,
        clips=question_count,  # no model of format 1 reads it
        streams=config.streams,
        text=str(options.text),
    )
    if options.fusion not in (*fusion.OPERATORS, *MODELS[options.model].plain_fusions):
        options = replace(options, fusion="concat", fusion_options=())  # registered from Python
    return get_overrides(options, data)


def migrate_result(result: dict[str, Any], record: RunRecord) -> dict[str, Any]:
    """Add `gold_spans` and `majority_baseline` to the scores of a result that predates them."""
    if "gold_spans" in result["scores"]:
        return result
    scores = result["scores"] | _recompute_majority_baseline(result, record)
    scores["gold_spans"] = _infer_gold_spans(result, record.option_values)
    return result | {"scores": scores}


def _infer_gold_spans(result: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    dataset_name = options["dataset"]
    requires_spans = dataset_name in DATASETS and DATASETS[dataset_name].span_in_rows
    if options["blind"] or (options.get("no_timestamps") and not requires_spans):
        return False
    return any(result["span"]) if "span" in result else dataset_name in _DATASETS_WITH_SPANS


def _recompute_majority_baseline(result: Mapping[str, Any], record: RunRecord) -> dict[str, Any]:
    majority = restore_majority_answer(result, record.option_values["dataset"], record.task)
    return {"majority_baseline": majority.to_score()} if majority else {}
