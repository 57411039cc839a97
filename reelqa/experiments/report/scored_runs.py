"""Find a report's runs and load their results. No code that a run names is imported."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from reelqa.experiments.sweep.manifest import ManifestEntry, read_manifest
from reelqa.runs.judgements import Judgement
from reelqa.runs.record import Fingerprint, RunRecord
from reelqa.runs.results import SplitResult, find_staleness, load_result
from reelqa.runs.run import RECORD, SWEEP, Run
from reelqa.tasks import metrics
from reelqa.util.errors import Failure, ReelqaError
from reelqa.util.registry import to_short_name

PROBE_MODEL = "linear"
_DTYPES_BY_COLUMN = {
    "predicted_class": str,
    metrics.JUDGED_ACCURACY.key: float,
    metrics.FRAME_HIT_RATE.key: float,
}


@dataclass(eq=False)
class ScoredRun:
    """One seed's result, without the text columns, which are large."""

    runs: list[Run]
    """One run, or the folds of a cross-validation."""
    split: str
    sweep: Path | None
    picks_rate: bool
    metric: metrics.Metric
    averages_types: bool
    """Whether the dataset's published metric is the mean over its question types."""
    scores: dict[str, Any]
    data: Fingerprint
    marks: dict[str, np.ndarray]
    """Each question's credit or squared error: the model's under "", and each stream's vote's."""
    columns: dict[str, np.ndarray]
    """Those that other metrics are computed from. A mark that is not counted is NaN."""

    @property
    def run(self) -> Run:
        return self.runs[0]

    def load_columns(self) -> dict[str, Any]:
        """Return all columns. Format 1 has no choices, answers, spans or confidences."""
        results = [SplitResult.from_json(r.read_json(f"results-{self.split}")) for r in self.runs]
        return concatenate_columns([r.columns | {"group_key": r.group_keys} for r in results])


def concatenate_columns(tables: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the lists, arrays and nested tables that all of `tables` have."""
    columns: dict[str, Any] = {}
    for name, first in tables[0].items():
        parts = [table[name] for table in tables if name in table]
        if len(parts) < len(tables):
            continue
        if isinstance(first, Mapping):
            columns[name] = concatenate_columns(parts)
        elif isinstance(first, np.ndarray):
            columns[name] = np.concatenate(parts)
        elif isinstance(first, list):
            columns[name] = list(chain(*parts))
    return columns


@dataclass(eq=False)
class UnscoredRun:
    path: Path
    heading: str
    failure: Failure
    run: Run | None

    @classmethod
    def from_run(cls, run: Run, cause: str) -> "UnscoredRun":
        return cls(run.path, get_heading(run.record), Failure(cause), run)


@dataclass(eq=False)
class RunLocation:
    path: Path
    run: Run | None
    """None if it has not started, or cannot be read."""
    sweep: Path | None = None
    entry: ManifestEntry = field(default_factory=lambda: ManifestEntry(options={}))

    def load(self, split: str) -> ScoredRun | UnscoredRun:
        """A fold's result is always that of its held-out questions, which are its test split."""
        run = self.run
        if not run:
            return self._to_unscored(_format_heading(self.entry.options), "not started")
        if run.record.settings.get("folds"):
            split = "test"
        result = load_result(run, split)
        cause = find_staleness(run, split, result)
        if cause or not result or not result.columns["marks"]:
            cause = cause or f"the {split} answers are not public"
            return self._to_unscored(get_heading(run.record), cause)
        if judgement := Judgement.load(run, split, result):
            judgement.add_to_result(result)
        columns = result.columns
        dtypes = {name: dtype for name, dtype in _DTYPES_BY_COLUMN.items() if name in columns}
        return ScoredRun(
            runs=[run],
            split=split,
            sweep=self.sweep,
            picks_rate=self.entry.picks_rate,
            metric=metrics.METRICS[metrics.get_metric_name(result.scores)],
            averages_types=metrics.GROUP_MEAN_ACCURACY.key in result.scores,
            scores=result.scores,
            data=result.data,
            marks={name: np.array(marks, float) for name, marks in columns["marks"].items()},
            columns={name: np.array(columns[name], dtype) for name, dtype in dtypes.items()},
        )

    def _to_unscored(self, heading: str, cause: str) -> UnscoredRun:
        failure = Failure(self.entry.failure or cause, self.entry.traceback)
        return UnscoredRun(self.path, heading, failure, self.run)


def get_heading(record: RunRecord) -> str:
    return record.label or _format_heading(record.settings)


def _format_heading(options: Mapping[str, Any]) -> str:
    components = [to_short_name(options.get(role, "")) for role in ("model", "fusion")]
    if options.get("model") == PROBE_MODEL:
        components = ["linear probe"]
    streams = "blind" if options.get("blind") else "+".join(options.get("streams", ()))
    return " ".join(filter(None, [*components, streams, options.get("text")]))


def find_runs(paths: Iterable[Path]) -> list[RunLocation]:
    """`paths` are runs, sweeps, or directories of either. A run that is named twice counts once."""
    locations: dict[Path, RunLocation] = {}
    for path in paths:
        for location in _iter_runs(path.resolve()):
            if location.sweep or location.path not in locations:
                locations[location.path] = location
    return list(locations.values())


def _iter_runs(path: Path) -> Iterator[RunLocation]:
    if (path / SWEEP).exists():
        for name, entry in read_manifest(path).items():
            location = RunLocation((path / name).resolve(), None, path, entry)
            try:
                if (location.path / RECORD).exists():
                    location.run = Run.open(location.path)
            except ReelqaError as error:  # one corrupt run must not hide the others
                location.entry = ManifestEntry(options=entry.options, failure=str(error))
            yield location
        return
    children = {file.parent for name in (RECORD, SWEEP) for file in path.glob(f"*/{name}")}
    if (path / RECORD).exists() or not children:
        yield RunLocation(path, Run.open(path))
        return
    for child in sorted(children):
        yield from _iter_runs(child.resolve())


def remove_duplicates(
    runs: Iterable[ScoredRun], option: str
) -> tuple[list[ScoredRun], list[UnscoredRun]]:
    """Return one of `runs` for each value of `option`, in its order, and the remaining ones.

    A sweep of format 2 has duplicates if its grid varied an option without effect. Any other
    duplicate is a copy, and raises.
    """
    runs_by_value: dict[int, ScoredRun] = {}
    duplicates = []
    for scored in runs:
        first = runs_by_value.setdefault(scored.run.record.settings.get(option, 0), scored)
        if first is scored:
            continue
        if not scored.sweep or scored.sweep != first.sweep:
            raise ReelqaError(
                f"{first.run.path} and {scored.run.path} are the same run; it must count only once"
            )
        cause = f"the same run as {first.run.path.name}, which is counted"
        duplicates.append(UnscoredRun.from_run(scored.run, cause))
    return [runs_by_value[value] for value in sorted(runs_by_value)], duplicates
