"""The `Table` type, which every format renders, and the tables that summarize a section."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reelqa.experiments.report.comparisons import MajorityRow, Row
from reelqa.experiments.report.groups import RunGroup
from reelqa.experiments.report.labels import Footnotes, describe_options, partition
from reelqa.experiments.report.rates import (
    RATE,
    RateCandidate,
    RateSelection,
    describe_rate_selection,
)
from reelqa.tasks.intervals import Clusters, Estimate
from reelqa.tasks.metrics import FRAME_HIT_RATE, JUDGED_ACCURACY, Metric
from reelqa.util.progress import format_bytes

_MAJORITY_LABEL = "majority baseline"
_NOTES_BY_METRIC = {
    JUDGED_ACCURACY: "Exact matches, and the other answers that a language model accepted. It is "
    "comparable only between rows with one judge, and does not replace exact match.",
    FRAME_HIT_RATE: "Of the questions with a span or marked frames, the share for which the model "
    "saw a frame inside the span or near a marked frame.",
}


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""
    text_columns: int = 1
    """How many of the first columns are text; the rest are numbers."""
    footnotes: Sequence[str] = ()
    is_detail: bool = False
    """Whether a summary of the report omits it."""

    @classmethod
    def from_lines(
        cls, title: str, lines: Sequence[Mapping[str, str]], note: str = "", **fields: Any
    ) -> "Table":
        """The first line has every column. Columns that are always empty are dropped."""
        columns = [name for name in (lines[0] if lines else ()) if any(x.get(name) for x in lines)]
        rows = [[line.get(column, "") for column in columns] for line in lines]
        return cls(title, columns, rows, note, **fields)


@dataclass
class SummaryBuilder:
    rows: Sequence[Row]
    majority: MajorityRow | None
    clusters: Clusters
    footnotes: Footnotes

    def __post_init__(self) -> None:
        self._groups = [row.group for row in self.rows]
        self._metric = self.rows[0].metric

    def build_tables(self, selections: Sequence[RateSelection]) -> list[Table]:
        metrics = dict.fromkeys(metric for row in self.rows for metric in row.scores)
        return [
            self._build_scores(),
            *(self._build_other_metric(metric) for metric in metrics if metric != self._metric),
            self._build_other_options(),
            self._build_learning_rates(selections),
            self._build_published(),
        ]

    def _build_scores(self) -> Table:
        lines = [*map(self._format_score_line, self.rows), *self._list_majority(self._metric)]
        note = " ".join(self._iter_score_notes())
        footnotes = [*self.footnotes.lines, *self.footnotes.advice]
        return Table.from_lines(f"Mean {self._metric.name}", lines, note, footnotes=footnotes)

    def _format_score_line(self, row: Row) -> dict[str, str]:
        group = row.group
        judged = row.scores.get(JUDGED_ACCURACY)
        return {
            "setting": self.footnotes.format_label(group),
            "seeds": str(len(row.seeds)) if group.has_seeds else "",
            "picked rate": " / ".join(f"{rate:g}" for rate in list_picked_rates(group)),
            **_format_metric_cells(row, self._metric),
            "model-judged": f"{judged.value:.2f}" if judged else "",
            "seed range": _format_range(min(row.seeds), max(row.seeds)) if row.seeds[1:] else "",
            "published": f"{row.published.experiment.score:.2f}" if row.published else "",
            "differs in": ", ".join(row.published.differences) if row.published else "",
            "parameters": f"{row.parameters:,}" if row.parameters else "",
            "questions/s": f"{row.questions_per_second:,.1f}" if row.questions_per_second else "",
            "memory": format_bytes(row.peak_bytes) if row.peak_bytes else "",
        }

    def _list_majority(self, metric: Metric) -> list[dict[str, str]]:
        score = self.majority.scores.get(metric) if self.majority else None
        return [{"setting": _MAJORITY_LABEL, **_format_score_cells(score, metric)}] if score else []

    def _build_other_metric(self, metric: Metric) -> Table:
        lines = [
            {
                "setting": row.group.label,
                "judge": (row.group.judge or "") if metric is JUDGED_ACCURACY else "",
                **_format_metric_cells(row, metric),
            }
            for row in self.rows
            if metric in row.scores
        ]
        return Table.from_lines(
            metric.name[0].upper() + metric.name[1:],
            lines + self._list_majority(metric),
            _NOTES_BY_METRIC.get(metric, ""),
            text_columns=2 if metric is JUDGED_ACCURACY else 1,
        )

    def _iter_score_notes(self) -> Iterator[str]:
        rows = self.rows
        offsets = [offset for row in rows for offset in row.offsets.values()]
        if self._groups[0].fold_count:
            yield "Each question was answered once, by the fold that held it out."
        if any(row.score.bounds for row in rows):
            yield (
                f"Intervals come from resampling the {self.clusters.count:,} "
                f"{self.clusters.unit}s, widened by any spread between seeds."
            )
        if any(offset.bounds for offset in offsets):
            yield (
                "± after an offset is its paired 95% interval. * marks one that excludes zero, "
                "which about one in twenty will by chance."
            )
        if not all(offset.bounds for offset in offsets):
            yield "? marks an offset that so few seeds or clips cannot tell from zero."
        if any(
            row.group.has_seeds and not row.group.is_probe and len(row.seeds) == 1 for row in rows
        ):
            yield "With one seed, no interval includes the variance between seeds."
        if any(group.picks_rate for group in self._groups):
            yield describe_rate_selection(self._groups[0].split)
        if self.majority:
            yield f"The majority baseline is {self.majority.description}."
        elif "answer" not in self._groups[0].load_columns():
            yield "These results store no answers; `reelqa evaluate` adds a majority baseline."
        devices = {run.record.hardware.get("device") for row in rows for run in row.group.runs}
        if len(devices - {None}) > 1:
            yield "Speed and memory come from different devices."

    def _build_published(self) -> Table:
        lines = []
        other_scores: dict[str, float] = {}
        for row in self.rows:
            if not row.published:
                continue
            benchmark = row.published.benchmark
            if benchmark.authors_score:
                other_scores["the dataset's own baseline"] = benchmark.authors_score
            if benchmark.best_score:
                other_scores["the best that the paper lists"] = benchmark.best_score
            line = {
                "setting": self.footnotes.format_label(row.group),
                "published experiment": row.published.describe_experiment(),
                "what differs": row.published.describe_differences() or "nothing",
                self._metric.name: f"{row.score.value:.2f}",
                "published": f"{row.published.experiment.score:.2f}",
            }
            lines.append(line)
        note = "Published figures are single runs."
        if self._metric.is_error:
            note += " Published count errors are unrounded."
        if other_scores:
            listed = "; ".join(f"{name}, {score:.2f}" for name, score in other_scores.items())
            note += f" Also published on this split: {listed}."
        return Table.from_lines(
            "Published results", lines, note, text_columns=3, footnotes=self.footnotes.lines
        )

    def _build_other_options(self) -> Table:
        """An option that all rows of a model, or of a model and operator, share is listed once."""
        remaining = {group: describe_options(group.other_options) for group in self._groups}
        with_model = [group for group in self._groups if "fusion" in group.options]
        scopes = [
            (get_name(groups[0]), groups)
            for get_name in (_get_model_name, _get_model_and_fusion_name)
            for groups in partition(with_model, get_name)
        ]
        scopes += [(group.label, [group]) for group in self._groups]
        lines = []
        for name, groups in scopes:
            shared = [x for x in remaining[groups[0]] if all(x in remaining[g] for g in groups)]
            for group in groups:
                remaining[group] = [phrase for phrase in remaining[group] if phrase not in shared]
            if shared:
                lines.append({"rows": name, "options": ", ".join(shared)})
        if len(self._groups) == 1:
            return Table.from_lines("Options", lines, text_columns=2)
        note = "These are the defaults and presets that some other row lacks, or has set otherwise."
        if len(with_model) < len(self._groups):
            note += " A run of another kind of model lists all of its options."
        return Table.from_lines("Other differences", lines, note, text_columns=2)

    def _build_learning_rates(self, selections: Sequence[RateSelection]) -> Table:
        by_path = {run.path: each for each in selections for run in each.best.finished.values()}
        selected = [
            (group, run, by_path[run.path])
            for group in self._groups
            for run in group.members[0].runs
            if run.path in by_path
        ]
        rates = sorted({each.rate for *_, selection in selected for each in selection.candidates})
        rows = []
        for group, run, selection in selected:
            label = self.footnotes.format_label(group)
            if group.fold_count:
                label += f", fold {run.record.settings['fold']}"
            cells = {each.rate: _format_rate(each, selection) for each in selection.candidates}
            rows.append([label, *(cells.get(rate, "") for rate in rates)])
        note = "* marks the rate that was picked. Means are over the seeds that the rates share."
        if any(each.best in (each.candidates[0], each.candidates[-1]) for *_, each in selected):
            note += " Where that is a row's lowest or highest rate, a better one may lie beyond."
        metric_names = dict.fromkeys(selection.best.metric.name for *_, selection in selected)
        title = f"Validation {' or '.join(metric_names)} at each learning rate"
        columns = ["setting", *(f"{rate:g}" for rate in rates)]
        return Table(title, columns, rows, note, footnotes=self.footnotes.lines)


def _format_rate(candidate: RateCandidate, selection: RateSelection) -> str:
    if not candidate.finished:
        return "diverged" if candidate.diverged_count else "not finished"
    cell = f"{candidate.metric.scale * candidate.average_validation(selection.seeds):.2f}"
    if candidate.diverged_count:
        cell += f" ({candidate.diverged_count} diverged)"
    return f"* {cell}" if candidate is selection.best else cell


def list_picked_rates(group: RunGroup) -> list[float]:
    """Return the distinct rates, of which each fold picks its own."""
    rates = {run.record.settings[RATE] for run in group.runs} if group.picks_rate else ()
    return sorted(rates)


def _get_model_name(group: RunGroup) -> str:
    return group.options["model"]


def _get_model_and_fusion_name(group: RunGroup) -> str:
    return f"{group.options['model']} {group.options['fusion']}"


def _format_metric_cells(row: Row, metric: Metric) -> dict[str, str]:
    offset = row.offsets.get(metric)
    return {
        **_format_score_cells(row.scores[metric], metric),
        "offset": _format_offset(offset) if offset else "",
        "from": _describe_baseline(row.baseline, row.group) if offset and row.baseline else "",
    }


def _format_score_cells(score: Estimate, metric: Metric) -> dict[str, str]:
    interval = _format_range(*score.bounds) if score.bounds else ""
    return {metric.name: f"{score.value:.2f}", "95% interval": interval}


def _format_range(low: float, high: float) -> str:
    return f"{low:.2f} to {high:.2f}"


def _format_offset(offset: Estimate) -> str:
    if offset.margin is None:
        return f"{offset.value:+z.2f} ?"
    mark = " *" if offset.excludes_zero else ""
    return f"{offset.value:+z.2f} ± {offset.margin:.2f}{mark}"


def _describe_baseline(baseline: RunGroup, group: RunGroup) -> str:
    """Return the parts of the baseline's label that the group's lacks, or else the whole label."""
    if baseline.options.get("blind") and "weights" in baseline.options.keys() & group.options:
        return baseline.label if "weights" in baseline.diff_options(group) else "blind"
    if baseline.record.label or group.record.label:
        return baseline.label
    words = [word for word in baseline.heading.split() if word not in group.heading.split()]
    if qualifiers := [phrase for phrase in baseline.qualifiers if phrase not in group.qualifiers]:
        words.append(f"({', '.join(qualifiers)})")
    return " ".join(words) or baseline.label
