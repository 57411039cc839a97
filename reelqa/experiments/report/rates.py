"""Select each row's learning rate on validation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from reelqa.experiments.grouping import group_by_identity
from reelqa.experiments.report.scored_runs import RunLocation
from reelqa.runs.run import Run
from reelqa.tasks import metrics

RATE = "learning_rate"


@dataclass(eq=False)
class RateCandidate:
    """The runs of one row at one learning rate."""

    rate: float
    finished: dict[int, Run] = field(default_factory=dict)
    """By seed."""
    diverged_count: int = 0

    @property
    def metric(self) -> metrics.Metric:
        """The one that its runs select on."""
        record = next(iter(self.finished.values())).record
        key = metrics.resolve_metric_name(record.val, record.settings.get("select_metric"))
        return metrics.METRICS[key]

    def average_validation(self, seeds: Collection[int]) -> float:
        """Return the mean over `seeds`, or over all of its seeds if it lacks one of those."""
        counted_seeds = seeds if seeds and self.finished.keys() >= set(seeds) else self.finished
        return fmean(self.finished[seed].record.val[self.metric.key] for seed in counted_seeds)


@dataclass(frozen=True)
class RateSelection:
    best: RateCandidate
    candidates: list[RateCandidate]
    """All of them, by increasing rate."""
    seeds: set[int]
    """The seeds on which they were compared."""

    @property
    def rejected_paths(self) -> list[Path]:
        others = [candidate for candidate in self.candidates if candidate is not self.best]
        return [run.path for candidate in others for run in candidate.finished.values()]


def select_rates(locations: Sequence[RunLocation]) -> list[RateSelection]:
    """Select by mean validation score, whichever split is reported. Each fold selects its own."""
    runs = {each.path: each.run for each in locations if each.run and each.entry.picks_rate}
    records = {path: run.record for path, run in runs.items()}
    selections = []
    for paths in group_by_identity(records, ignore=("seed", RATE)):
        candidates: dict[float, RateCandidate] = {}
        for path in sorted(paths, key=lambda path: records[path].settings[RATE]):
            settings = records[path].settings
            candidate = candidates.setdefault(settings[RATE], RateCandidate(settings[RATE]))
            candidate.diverged_count += records[path].status == "diverged"
            if records[path].status == "finished":
                candidate.finished[settings["seed"]] = runs[path]
        if any(candidate.finished for candidate in candidates.values()):
            selections.append(_select_rate(list(candidates.values())))
    return selections


def _select_rate(candidates: list[RateCandidate]) -> RateSelection:
    scored = [candidate for candidate in candidates if candidate.finished]
    # A rate at which a seed diverged must not win through its remaining seeds.
    min_diverged_count = min(candidate.diverged_count for candidate in scored)
    eligible = [candidate for candidate in scored if candidate.diverged_count == min_diverged_count]
    seeds = set.intersection(*(set(candidate.finished) for candidate in eligible))
    best = max(eligible, key=lambda each: each.metric.sign * each.average_validation(seeds))
    return RateSelection(best, candidates, seeds)


def describe_rate_selection(split: str) -> str:
    if split == "val":
        return (
            "Learning rates were picked on these validation scores, which are therefore selected "
            "and optimistic. Use --split test for scores that were not."
        )
    return "Learning rates were picked on validation scores alone."
