"""Compute each row's scores and offsets, with their 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from reelqa.experiments.report.groups import RunGroup
from reelqa.experiments.report.published import PublishedComparison, compare_with_published
from reelqa.tasks import metrics
from reelqa.tasks.classes import ClassLabels, resample_type_mean
from reelqa.tasks.intervals import Clusters, Estimate, Jackknife, compute_t_quantile
from reelqa.tasks.majority import restore_majority_answer
from reelqa.tasks.metrics import Metric

_MAX_PERCENT_MARGIN = 25  # a wider interval covers half of all possible scores


@dataclass
class Row:
    """One group's figures. Proportions are in percent."""

    group: RunGroup
    metric: Metric
    """The main one."""
    seeds: list[float]
    """The score of each seed."""
    scores: dict[Metric, Estimate]
    baseline: RunGroup | None
    offsets: dict[Metric, Estimate]
    published: PublishedComparison | None

    @property
    def score(self) -> Estimate:
        return self.scores[self.metric]

    @property
    def offset(self) -> Estimate | None:
        return self.offsets.get(self.metric)

    @property
    def seed_margin(self) -> float | None:
        """Half of Student's interval over the seeds, on these questions alone."""
        count = len(self.seeds)
        if count < 2:
            return None
        return compute_t_quantile(count - 1) * stdev(self.seeds) / math.sqrt(count)

    @property
    def parameters(self) -> int | None:
        return max(run.record.parameters or 0 for run in self.group.runs) or None

    @property
    def questions_per_second(self) -> float | None:
        speeds = list(filter(None, (run.record.questions_per_second for run in self.group.runs)))
        return fmean(speeds) if speeds else None

    @property
    def peak_bytes(self) -> int | None:
        return max(run.record.peak_bytes or 0 for run in self.group.runs) or None


class MajorityRow(NamedTuple):
    description: str
    scores: dict[Metric, Estimate]


class RowBuilder:
    """Resamples the same clusters for all groups, which answered the same questions."""

    def __init__(self, groups: Sequence[RunGroup]) -> None:
        self._groups = groups
        self.metric = groups[0].members[0].metric
        # A result that predates its table's group column has only clips, which are more numerous.
        all_keys = (group.load_columns()["group_key"] for group in groups)
        self.clusters = Clusters.from_keys(min(all_keys, key=lambda keys: len(set(keys))))
        self._jackknives = {group: self._resample_group(group) for group in groups}

    def build_row(self, group: RunGroup, baseline: RunGroup | None) -> Row:
        jackknives = self._jackknives[group]
        scores = _estimate_scores(jackknives)
        offsets = {}
        for metric in jackknives:
            if baseline and self._is_comparable(metric, group, baseline):
                offset = jackknives[metric].estimate_offset(self._jackknives[baseline][metric])
                max_margin = scores[metric].value if metric.is_error else _MAX_PERCENT_MARGIN
                offsets[metric] = _drop_wide_bounds(offset.scale(metric.scale), max_margin)
        seeds = (self.metric.scale * group.get_marks()).mean(1).tolist()
        published = compare_with_published(group)
        return Row(group, self.metric, seeds, scores, baseline, offsets, published)

    def build_majority_row(self) -> MajorityRow | None:
        """Score the best constant answer to all of the questions, across any folds."""
        metric = self.metric
        all_scores = (member.scores for group in self._groups for member in group.members)
        stored = next(
            filter(None, (scores.get("majority_baseline") for scores in all_scores)), None
        )
        group = max(self._groups, key=lambda group: len(group.load_columns()))  # the newest format
        majority = restore_majority_answer(
            group.load_columns(), group.record.option_values["dataset"], group.record.task
        )
        if stored and not (majority and math.isclose(fmean(majority.marks), stored[metric.key])):
            # The dataset's metric needs more than a result holds, so there are no marks.
            estimate = Estimate(stored[metric.key]).scale(metric.scale)
            return MajorityRow(stored["description"], {metric: estimate})
        if majority is None:
            return None
        scores = _estimate_scores({metric: Jackknife.from_marks([majority.marks], self.clusters)})
        if labels := group.class_labels:
            scores |= self._score_constant_class(labels, majority.marks)
        return MajorityRow(majority.description, scores)

    def _score_constant_class(
        self, labels: ClassLabels, marks: Sequence[float]
    ) -> dict[Metric, Estimate]:
        """Return nothing unless `marks` are those of one class for every question."""
        index = labels.actual[np.argmax(marks)]
        if not np.array_equal(labels.actual == index, marks):
            return {}
        constant = ClassLabels(labels.names, labels.actual, np.full((1, len(marks)), index))
        jackknives = constant.resample_metrics(self.clusters)
        scores = _estimate_scores({metrics.METRICS[key]: each for key, each in jackknives.items()})
        # Its balanced accuracy is the same on every sample.
        return scores | {metrics.BALANCED_ACCURACY: Estimate(100 / len(labels.names))}

    def _resample_group(self, group: RunGroup) -> dict[Metric, Jackknife]:
        marks = group.get_marks()
        jackknives = {self.metric: Jackknife.from_marks(marks, self.clusters)}
        if labels := group.class_labels:
            for key, jackknife in labels.resample_metrics(self.clusters).items():
                jackknives[metrics.METRICS[key]] = jackknife
        if group.members[0].averages_types:
            types = group.load_columns()["groups"]
            jackknives[metrics.GROUP_MEAN_ACCURACY] = resample_type_mean(
                marks, types, self.clusters
            )
        for metric in (metrics.JUDGED_ACCURACY, metrics.FRAME_HIT_RATE):
            column = group.get_column(metric.key)
            if column is not None and (metric is not metrics.JUDGED_ACCURACY or group.judge):
                jackknives[metric] = Jackknife.from_partial_marks(column, self.clusters)
        return jackknives

    def _is_comparable(self, metric: Metric, group: RunGroup, baseline: RunGroup) -> bool:
        if metric not in self._jackknives[baseline]:
            return False
        if metric is metrics.JUDGED_ACCURACY:
            return group.judge == baseline.judge
        if metric is metrics.FRAME_HIT_RATE:
            masks = [np.isnan(each.members[0].columns[metric.key]) for each in (group, baseline)]
            return np.array_equal(*masks)
        return True


def _estimate_scores(jackknives: dict[Metric, Jackknife]) -> dict[Metric, Estimate]:
    return {each: each.estimate(jackknives[each]).scale(each.scale) for each in jackknives}


def _drop_wide_bounds(offset: Estimate, max_margin: float) -> Estimate:
    is_informative = offset.excludes_zero or (offset.margin or 0) <= max_margin
    return offset if is_informative else Estimate(offset.value)
