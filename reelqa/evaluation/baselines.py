"""Add to a trained run's score its leakage counts, and a warning if a baseline matches it."""

import math
from collections.abc import Mapping
from statistics import pstdev

from reelqa.runs.results import SplitResult
from reelqa.runs.run import Run
from reelqa.tasks.metrics import METRICS, get_metric_name

_STANDARD_ERRORS = 2  # the best of many validations beats a baseline by more than one by chance
_ADVICE = (
    "Look at its errors with `reelqa evaluate RUN --answers answers.csv`, and check that the "
    "streams show what is asked. Then try more questions, or features from a stronger "
    "encoder. Of the models, --model transformer has the defaults that suit small data best."
)


def annotate_result(
    result: SplitResult, run: Run, overlaps: Mapping[str, int], baselines: Mapping[str, float]
) -> None:
    """`baselines` holds the metric of each baseline besides the majority baseline."""
    counts = result.scores["adjustments"]
    counts |= overlaps
    if skipped_count := run.record.data["train"]["skipped"]:
        counts["training questions were skipped for missing features"] = skipped_count
    if warning := _compare_with_baselines(result, baselines):
        result.scores["warnings"] = [warning]


def _compare_with_baselines(result: SplitResult, baselines: Mapping[str, float]) -> str | None:
    scores = result.scores
    if majority := scores.get("majority_baseline"):
        baselines = {**baselines, "the majority baseline": majority[get_metric_name(majority)]}
    if not baselines or "without_answers" in scores:
        return None
    metric = METRICS[get_metric_name(scores)]
    name, baseline = max(baselines.items(), key=lambda item: metric.sign * item[1])
    margin = metric.sign * (scores[metric.key] - baseline)
    if metric.is_error:
        deviation = pstdev(result.columns["marks"][""])
        formatted_score = f"{baseline:.3f}"
    else:
        deviation = math.sqrt(baseline * (1 - baseline))
        formatted_score = f"{baseline:.1%}"
    is_clear = margin > _STANDARD_ERRORS * deviation / math.sqrt(scores["questions"])
    if scores.get("resampling", {}).get("unit") == "group":  # their errors are not independent
        low, high = scores["intervals"][metric.key]
        is_clear &= not low <= baseline <= high
    if is_clear:
        return None
    if margin > 0:
        verdict = f"On so few questions, this is not clearly better than {name}"
    else:
        verdict = f"This run has not beaten {name}"
    return f"{verdict}, which scores {formatted_score}. {_ADVICE}"
