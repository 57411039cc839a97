"""The metrics in a score dictionary, and how to compare and format them."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from reelqa.datasets.classes import MAX_CLASS_COUNT
from reelqa.tasks.intervals import Estimate, Jackknife
from reelqa.util.errors import ReelqaError

SelectionMetric = Literal["accuracy", "balanced_accuracy", "macro_f1"]


class Metric(NamedTuple):
    key: str
    """Its name in a score dictionary."""
    name: str
    is_error: bool = False
    """Whether lower is better. Every other metric is a proportion."""

    @property
    def scale(self) -> int:
        """Reports give proportions in percent."""
        return 1 if self.is_error else 100

    @property
    def sign(self) -> int:
        return -1 if self.is_error else 1

    def estimate(self, jackknife: Jackknife) -> Estimate:
        return jackknife.estimate_error() if self.is_error else jackknife.estimate_proportion()

    def format_value(self, value: float) -> str:
        return f"{value:.3f}" if self.is_error else f"{value:.2%}"


ACCURACY = Metric("accuracy", "accuracy")
SQUARED_ERROR = Metric("mse", "squared error", is_error=True)
BALANCED_ACCURACY = Metric("balanced_accuracy", "balanced accuracy")
MACRO_F1 = Metric("macro_f1", "macro F1")
METRICS = {metric.key: metric for metric in (ACCURACY, SQUARED_ERROR, BALANCED_ACCURACY, MACRO_F1)}
"""Those of a task. The others are reported beside them, and nothing is selected on them."""
GROUP_MEAN_ACCURACY = Metric("group_mean_accuracy", "mean accuracy over types")
FRAME_HIT_RATE = Metric("frame_hit_rate", "frame hit rate")
JUDGED_ACCURACY = Metric("judged_accuracy", "model-judged accuracy")


def get_metric_name(scores: Mapping[str, Any]) -> str:
    """Return the key of the main metric: the first of `METRICS` that `scores` has."""
    return next((key for key in METRICS if key in scores), SQUARED_ERROR.key)


def get_validation_metrics(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return the values on which a checkpoint or a setting can be selected."""
    return {key: scores[key] for key in METRICS if key in scores}


def resolve_metric_name(scores: Mapping[str, Any], metric: str | None) -> str:
    """Return the key of `metric`. None and "accuracy" stand for the task's main metric."""
    key = get_metric_name(scores) if metric in (None, ACCURACY.key) else str(metric)
    if key not in scores:
        raise ReelqaError(
            f"cannot select on {key}: it needs answers that are at most {MAX_CLASS_COUNT} classes"
        )
    return key


def get_signed_score(scores: Mapping[str, Any], metric: str | None = None) -> float:
    """Return `metric`, or else the task's main metric, signed so that higher is better."""
    key = resolve_metric_name(scores, metric)
    return METRICS[key].sign * scores[key]


def format_score_line(scores: Mapping[str, Any]) -> str:
    counts = f"{scores['questions']:,} questions"
    if scores.get("skipped"):
        counts += f", {scores['skipped']:,} more skipped for missing features"
    if "without_answers" in scores:
        return f"no score: {scores['without_answers']:,} of {counts} have no public answer"
    metric = METRICS[get_metric_name(scores)]
    metric_name = f"mean {metric.name}" if metric.is_error else metric.name
    text = f"{metric_name} {metric.format_value(scores[metric.key])} ({counts})"
    if scores.get("gold_spans"):
        text += " with gold spans"
    if baseline := scores.get("majority_baseline"):
        value = metric.format_value(baseline[metric.key])
        text += f"; majority baseline {value} ({baseline['description']})"
    return text


def format_scores(scores: Mapping[str, Any]) -> str:
    lines = [format_score_line(scores)]
    lines += [f"  {line}" for line in _iter_detail_lines(scores)]
    lines += scores.get("warnings", [])
    return "\n".join(lines)


def _iter_detail_lines(scores: Mapping[str, Any]) -> Iterator[str]:
    if "resampling" in scores:
        interval = _format_interval(scores, METRICS[get_metric_name(scores)])
        resampling = scores["resampling"]
        yield f"95% interval {interval}, over {resampling['count']:,} {resampling['unit']}s"
    if JUDGED_ACCURACY.key in scores:
        yield f"{_format_metric(scores, JUDGED_ACCURACY)}, judged by {scores['judge']}"
    if GROUP_MEAN_ACCURACY.key in scores:
        yield f"{_format_metric(scores, GROUP_MEAN_ACCURACY)}, which is the published metric"
    if "mse_unrounded" in scores:
        yield f"unrounded outputs, as HME published: {scores['mse_unrounded']:.3f}"
        yield f"raw labels, with 0 not raised to 1: {scores['mse_raw_labels']:.3f}"
    if len(scores.get("classes", ())) > 1:
        for metric in (BALANCED_ACCURACY, MACRO_F1):
            yield _format_metric(scores, metric)
        for name, values in scores["classes"].items():
            rates = f"precision {values['precision']:.2%}, recall {values['recall']:.2%}"
            yield f"class {name!r}: {rates} ({values['questions']:,})"
    if FRAME_HIT_RATE.key in scores:
        question_count = scores[f"{FRAME_HIT_RATE.key}_questions"]
        text = _format_metric(scores, FRAME_HIT_RATE)
        yield f"{text}, of the {question_count:,} questions with a span or marked frames"
    for name, group in scores.get("groups", {}).items():
        yield f"{name:<28}{group['accuracy']:>8.2%} ({group['questions']:,})"
    for description, count in scores.get("adjustments", {}).items():
        yield f"{count:,} {description}"
    if "token_usage" in scores:
        yield describe_token_usage(scores["token_usage"])
    if "protocol" in scores:
        yield describe_protocol(scores["protocol"])


def describe_token_usage(usage: Mapping[str, int]) -> str:
    return (
        f"{usage.get('prompt_tokens', 0):,} prompt tokens, {usage.get('cached_tokens', 0):,} of "
        f"them cached by the server, and {usage.get('completion_tokens', 0):,} completion tokens"
    )


def describe_protocol(protocol: Mapping[str, Any]) -> str:
    if departures := protocol["departures"]:
        return f"departs from the published protocol ({protocol['name']}): {'; '.join(departures)}"
    return f"follows the published protocol ({protocol['name']})"


def _format_metric(scores: Mapping[str, Any], metric: Metric) -> str:
    text = f"{metric.name} {metric.format_value(scores[metric.key])}"
    has_interval = metric.key in scores.get("intervals", ())
    return f"{text} ({_format_interval(scores, metric)})" if has_interval else text


def _format_interval(scores: Mapping[str, Any], metric: Metric) -> str:
    return " to ".join(map(metric.format_value, scores["intervals"][metric.key]))
