"""Build a report: a section for each set of questions, and one for the runs without a score."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reelqa.experiments.report.baselines import BaselineIndex
from reelqa.experiments.report.breakdowns import BreakdownBuilder
from reelqa.experiments.report.comparisons import MajorityRow, Row, RowBuilder
from reelqa.experiments.report.groups import HASH_LENGTH, RunGroup, group_runs
from reelqa.experiments.report.labels import Footnotes, label_groups
from reelqa.experiments.report.pooling import pool_folds
from reelqa.experiments.report.rates import RateSelection, select_rates
from reelqa.experiments.report.scored_runs import ScoredRun, UnscoredRun, find_runs
from reelqa.experiments.report.tables import SummaryBuilder, Table
from reelqa.tasks.intervals import Clusters
from reelqa.tasks.metrics import ACCURACY, Metric
from reelqa.util.errors import ReelqaError


@dataclass
class Section:
    """The runs that were scored on the same questions, or those that have no score."""

    title: str
    metric: Metric = ACCURACY
    rows: list[Row] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    majority: MajorityRow | None = None
    unscored: list[UnscoredRun] = field(default_factory=list)

    @property
    def majority_score(self) -> float | None:
        return self.majority.scores[self.metric].value if self.majority else None

    @property
    def input_paths(self) -> list[Path]:
        runs = [run for row in self.rows for run in row.group.runs]
        runs += [each.run for each in self.unscored if each.run]
        return [path for run in runs for path in run.input_paths]


def build_report(
    paths: Iterable[Path], split: str = "val", baseline: Path | None = None
) -> list[Section]:
    """`paths` are runs, sweeps or directories of runs. `baseline` replaces each row's own.

    The folds of a cross-validation are pooled on their held-out questions, whatever `split` is.
    """
    baseline = baseline.resolve() if baseline else None
    locations = find_runs([*paths, *([baseline] if baseline else [])])
    selections = select_rates(locations)
    rejected_paths = {path for selection in selections for path in selection.rejected_paths}
    runs = {each.path: each.load(split) for each in locations if each.path not in rejected_paths}
    if baseline in rejected_paths:
        raise ReelqaError(f"{baseline} cannot be the baseline: its learning rate was not picked")
    if baseline and baseline not in runs:
        raise ReelqaError(f"--baseline takes one run, and {baseline} is a directory of runs")

    scored, unscored = pool_folds([run for run in runs.values() if isinstance(run, ScoredRun)])
    unscored += [run for run in runs.values() if isinstance(run, UnscoredRun)]
    if failed := next((run for run in unscored if run.path == baseline), None):
        raise ReelqaError(f"{baseline} cannot be the baseline: {failed.failure.cause}")
    groups_by_questions, duplicates = group_runs(scored)
    unscored = duplicates + unscored
    sections = [_build_section(groups, selections, baseline) for groups in groups_by_questions]
    if len(sections) > 1:
        for section in sections:
            digest = str(section.rows[0].group.members[0].data["questions"])[:HASH_LENGTH]
            section.title += f" (question set {digest}: not comparable with the other sections)"
    if unscored:
        sections.append(_build_unscored_section(unscored))
    if not sections:
        raise ReelqaError("there are no runs to report")
    return sections


def _build_section(
    groups: Sequence[RunGroup], selections: Sequence[RateSelection], baseline_path: Path | None
) -> Section:
    groups = label_groups(groups)
    builder = RowBuilder(groups)
    index = BaselineIndex(groups)
    groups_by_path = {run.path: group for group in groups for run in group.runs}
    rows = []
    for group in groups:
        baseline = (
            groups_by_path.get(baseline_path) if baseline_path else index.find_baseline(group)
        )
        rows.append(builder.build_row(group, None if baseline is group else baseline))
    majority = builder.build_majority_row()
    footnotes = Footnotes(groups)
    tables = SummaryBuilder(rows, majority, builder.clusters, footnotes).build_tables(selections)
    if builder.metric is ACCURACY:
        tables += BreakdownBuilder(groups, index, footnotes).build_tables()
    title = _format_title(groups[0], builder.clusters)
    return Section(title, builder.metric, rows, [each for each in tables if each.rows], majority)


def _format_title(group: RunGroup, clusters: Clusters) -> str:
    clips = group.load_columns()["clip"]
    split = f"{group.fold_count} held-out folds" if group.fold_count else group.split
    title = f"{group.options['dataset']}, {split}: {len(clips):,} questions"
    title += f" on {len(set(clips)):,} clips"
    return f"{title} in {clusters.count:,} groups" if clusters.unit == "group" else title


def _build_unscored_section(runs: list[UnscoredRun]) -> Section:
    lines = [{"run": r.path.name, "setting": r.heading, "cause": r.failure.cause} for r in runs]
    note = "These runs are in none of the means above."
    table = Table.from_lines("Runs without a score", lines, note, text_columns=3)
    return Section("Not scored", tables=[table], unscored=runs)
