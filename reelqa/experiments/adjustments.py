"""The counts that sweeps and reports print beside a score."""

from collections.abc import Mapping
from typing import Any

from reelqa.runs.record import RunRecord


def describe_adjustments(scores: Mapping[str, Any], record: RunRecord) -> list[str]:
    """Describe the questions that were skipped, truncated or otherwise changed."""
    counts = dict(scores.get("adjustments", {}))
    counts["more questions skipped for missing features"] = scores.get("skipped", 0)
    phrases = [f"{count:,} {cause}" for cause, count in counts.items() if count]
    training_counts = record.adjustments.items()
    return phrases + [f"in training, {n:,} {cause}" for cause, n in training_counts if n]
