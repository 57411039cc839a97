"""A run's predictions and scores on one split, and the results-SPLIT.json that stores them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reelqa.runs.migrations import migrate_result
from reelqa.runs.record import Fingerprint
from reelqa.runs.run import Run
from reelqa.tasks import AnswerValue
from reelqa.tasks.intervals import Clusters, Jackknife
from reelqa.tasks.metrics import Metric
from reelqa.util.errors import ReelqaError
from reelqa.util.files import hash_json

logger = logging.getLogger(__name__)


@dataclass
class SplitResult:
    scores: dict[str, Any]
    columns: dict[str, Any]
    """Lists with one item per question: id, clip, span, question, choices, groups, answer,
    prediction, shown (the formatted prediction) and confidence. `votes` has such a list for each
    stream, and `marks` too, with the whole model's under the name "". A result may also have
    group_key, answer_class, predicted_class, reply, frame_times and those of `add_proportion`."""
    data: Fingerprint = field(default_factory=dict)
    step: int = 0
    """The training step of the scored weights. It is set when the result is saved."""

    @property
    def predictions(self) -> dict[str, AnswerValue]:
        """By question id."""
        return dict(zip(self.columns["id"], self.columns["prediction"], strict=True))

    @property
    def group_keys(self) -> list[str]:
        """The unit in which each question is resampled. Results of format 2 had only clips."""
        return self.columns.get("group_key") or [f"clip {clip}" for clip in self.columns["clip"]]

    def add_proportion(self, metric: Metric, marks: Sequence[float | None]) -> None:
        """Store `marks` as a column, and their mean as a score. A mark of None is not counted."""
        question_count = sum(mark is not None for mark in marks)
        if not question_count:
            return
        clusters = Clusters.from_keys(self.group_keys)
        estimate = metric.estimate(Jackknife.from_partial_marks(np.array([marks], float), clusters))
        self.columns[metric.key] = list(marks)
        self.scores[metric.key] = estimate.value
        self.scores[f"{metric.key}_questions"] = question_count
        if estimate.bounds:
            self.scores.setdefault("intervals", {})[metric.key] = list(estimate.bounds)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "SplitResult":
        columns = dict(stored)
        scores, data, step = (columns.pop(key) for key in ("scores", "data", "step"))
        return cls(scores, columns, data, step)

    def to_json(self) -> dict[str, Any]:
        return {"scores": self.scores, "step": self.step, "data": self.data, **self.columns}


def load_result(run: Run, split: str) -> SplitResult | None:
    """Return the result on the run's own data, or None if its file is missing or corrupt."""
    try:
        stored = run.read_json(f"results-{split}")
    except ReelqaError:
        return None
    if not stored.keys() >= {"scores", "data", "step"}:
        return None
    return SplitResult.from_json(migrate_result(stored, run.record))


def save_result(run: Run, split: str, result: SplitResult, *, is_run_data: bool) -> None:
    """A result belongs to its fingerprint, `result.data`, and never replaces one on other data."""
    result.step = _get_best_step(run)
    try:
        if not is_run_data:
            run.write_json(_get_hashed_name(split, result), result.to_json())
            return
        previous = load_result(run, split)
        if previous and previous.data != result.data:
            name = _get_hashed_name(split, previous)
            run.write_json(name, previous.to_json())
            logger.info("The %s data changed; the earlier result is in %s.json", split, name)
        run.write_json(f"results-{split}", result.to_json())
    except OSError as error:  # a read-only run can still be scored
        logger.warning("The result is not saved for reports: %s", error)


def is_scored(run: Run, split: str, data: Fingerprint | None) -> bool:
    """Whether the kept weights have a result on the data with this fingerprint."""
    result = load_result(run, split)
    return result is not None and result.data == data and result.step == _get_best_step(run)


def find_staleness(run: Run, split: str, result: SplitResult | None) -> str | None:
    """Return why `result` is not the finished run's current result on `split`, if it is not."""
    record = run.record
    if record.status != "finished":
        return "diverged" if record.status == "diverged" else "not finished"
    remedy = f"run `reelqa evaluate --split {split}` on it"
    if result is None:
        return f"not scored yet; {remedy}"
    if result.data != record.data.get(split, result.data):
        return f"its result is on other data than its own; {remedy}"
    if result.step != _get_best_step(run):
        return f"scored before its training went on; {remedy}"
    return None


def _get_best_step(run: Run) -> int:
    return int(run.record.best["step"]) if run.record.best else 0


def _get_hashed_name(split: str, result: SplitResult) -> str:
    return f"results-{split}-{hash_json(result.data)[:8]}"
