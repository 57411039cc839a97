"""Find the published experiment nearest to a row, and describe each difference from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reelqa.experiments.report.groups import RunGroup
from reelqa.experiments.report.labels import describe_options
from reelqa.experiments.report.published_results import BENCHMARKS, Benchmark, Experiment
from reelqa.streams.kinds import STANDARD_STREAM_NAMES, SUBTITLES, normalize_stream_names

_RECIPES = {"tgif": "tgif-qa", "msvd": "msvd-qa"}
_GENERIC_IMPORT_LAYOUTS = ("npy", "hdf5")  # every other layout is that of a paper's own files
_STATIC_TEXTS = ("glove", "learned")
_DATASETS_WITH_GOLD_SPANS = ("tvqa",)
# Options that are reported under another heading, or that do not alter the experiment.
_UNLISTED_OPTIONS = {"fold", "no_timestamps", "skip_missing", "thinning"}


@dataclass(frozen=True)
class PublishedComparison:
    benchmark: Benchmark
    experiment: Experiment
    differences: dict[str, str]
    """What the row did otherwise, by aspect, such as {"text": "learned, not glove"}."""
    alternatives: list[Experiment]
    """The same experiment with its other text embeddings, if none of them is the row's."""

    def describe_differences(self) -> str:
        return "; ".join(f"{aspect}: {detail}" for aspect, detail in self.differences.items())

    def describe_experiment(self) -> str:
        alternatives = [f"{other.score:.2f} with {other.text}" for other in self.alternatives]
        return "; ".join([f'{self.experiment.label}, in "{self.experiment.source}"', *alternatives])


def compare_with_published(group: RunGroup) -> PublishedComparison | None:
    """Return None unless a score was published for the row's dataset, split and streams."""
    benchmark = next((each for each in BENCHMARKS if _is_scored_on(group, each)), None)
    has_known_inputs = "streams" in group.options or "weights" in group.record.identity
    if benchmark is None or group.options.get("blind") or not has_known_inputs:
        return None
    streams = _get_streams(group)
    candidates = [
        experiment
        for experiment in benchmark.experiments
        if streams in (experiment.streams, _remove_motion(experiment.streams))
    ]
    if not candidates:
        return None
    nearest = min(candidates, key=lambda experiment: _measure_distance(group, experiment))
    differences = {
        **_compare_models(group, nearest),
        **_compare_inputs(group, nearest),
        **_compare_data(group, benchmark),
    }
    alternatives = [
        other
        for other in candidates
        if "text" in differences
        and other is not nearest
        and (other.model, other.fusion) == (nearest.model, nearest.fusion)
    ]
    return PublishedComparison(benchmark, nearest, differences, alternatives)


def _is_scored_on(group: RunGroup, benchmark: Benchmark) -> bool:
    scored_on = group.options["dataset"], group.split, group.options.get("fold", 0)
    if group.fold_count or scored_on != (benchmark.dataset, benchmark.split, benchmark.fold):
        return False
    scores = group.members[0].scores
    if benchmark.dataset == "custom":
        data = group.record.data
        counts = [int(data.get(split, {}).get("count", 0)) for split in ("train", "val")]
        is_same_size = scores["questions"] == benchmark.question_count
        return is_same_size and benchmark.training_question_count in (counts[0], sum(counts))
    is_held_out = any(name.startswith("held out") for name in scores.get("adjustments", {}))
    return not is_held_out or benchmark.question_count is None


def _get_streams(group: RunGroup) -> tuple[str, ...]:
    """The row's streams, with stored vectors of any other name counted as frames."""
    if "streams" not in group.options:
        speech = group.options.get("speech")
        return normalize_stream_names(
            ["frames", *([speech] if speech not in (None, "none") else [])]
        )
    configs = group.record.model["streams"]
    names = []
    for name in group.options["streams"]:
        is_appearance = name == "grid" or (
            name not in STANDARD_STREAM_NAMES and configs[name]["kind"] in ("rows", "grid")
        )
        names.append("frames" if is_appearance else name)
    return normalize_stream_names(names)


def _remove_motion(streams: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in streams if name != "motion")


def _measure_distance(group: RunGroup, experiment: Experiment) -> tuple[bool, ...]:
    """A sort key. Another model is compared with concat, whatever its own operator."""
    options = group.options
    is_same_model = experiment.model == options.get("model")
    return (
        not is_same_model,
        not (is_same_model and experiment.fusion == options.get("fusion")),
        experiment.fusion != "concat",
        experiment.text != options.get("text"),
        (experiment.text in _STATIC_TEXTS) != (options.get("text") in _STATIC_TEXTS),
    )


def _compare_models(group: RunGroup, experiment: Experiment) -> dict[str, str]:
    options = group.options
    if "fusion" not in options:
        kind = "fine-tuned" if group.record.is_fine_tuned else group.record.kind
        return {"model": f"{kind}, not {experiment.model}"}
    differences = {}
    if options["model"] != experiment.model:
        differences["model"] = f"{options['model']}, not {experiment.model}"
        return differences
    if options["fusion"] != experiment.fusion:
        differences["fusion"] = f"{options['fusion']}, not {experiment.fusion}"
    overrides = {name: options[name] for name in group.overrides - _UNLISTED_OPTIONS}
    if descriptions := describe_options(overrides, shorten=True):
        differences["options"] = ", ".join(descriptions)
    return differences


def _compare_inputs(group: RunGroup, experiment: Experiment) -> dict[str, str]:
    options = group.options
    differences = {}
    if _get_streams(group) != experiment.streams:
        differences["streams"] = "no motion"
    if options["dataset"] in _DATASETS_WITH_GOLD_SPANS and not group.has_gold_spans:
        differences["spans"] = "whole clips, not gold spans"
    if "streams" not in options:
        return differences
    if experiment.text and options["text"] != experiment.text:
        differences["text"] = f"{options['text']}, not {experiment.text}"
    features = group.record.features
    other_features = [
        name
        for name in options["streams"]
        if name != SUBTITLES and not _is_paper_feature(features[name], options["dataset"])
    ]
    if other_features:
        names = " and ".join(other_features)
        differences["features"] = f"{names} not from the paper's recipe or files"
    return differences


def _compare_data(group: RunGroup, benchmark: Benchmark) -> dict[str, str]:
    differences = {}
    question_count = group.members[0].scores["questions"]
    if benchmark.question_count is None:
        differences["questions"] = "another held-out tenth of the training split"
    elif question_count != benchmark.question_count:
        differences["questions"] = f"{question_count:,}, not {benchmark.question_count:,}"
    if group.record.model and benchmark.training_question_count:
        training_count = group.record.data["train"]["count"]
        if training_count != benchmark.training_question_count:
            differences["training"] = (
                f"{training_count:,} questions, not {benchmark.training_question_count:,}"
            )
    return differences


def _is_paper_feature(feature: Mapping[str, Any], dataset: str) -> bool:
    if layout := feature["settings"].get("imported"):
        return layout not in _GENERIC_IMPORT_LAYOUTS
    recipe = _RECIPES.get(dataset.split("-")[0], dataset)
    return feature["provenance"].get("as_in_recipe") == recipe
