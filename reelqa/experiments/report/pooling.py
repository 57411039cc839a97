"""Pool the held-out folds of each cross-validation into one result over all questions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from reelqa.experiments.grouping import group_folds
from reelqa.experiments.report.rates import RATE
from reelqa.experiments.report.scored_runs import (
    ScoredRun,
    UnscoredRun,
    concatenate_columns,
    remove_duplicates,
)
from reelqa.tasks.metrics import JUDGED_ACCURACY
from reelqa.util.files import hash_json

_FOLD_DEPENDENT_NAMES = ("candidates",)  # a dual encoder ranks the training answers


def pool_folds(runs: Sequence[ScoredRun]) -> tuple[list[ScoredRun], list[UnscoredRun]]:
    """Return `runs` with each complete set of folds as one, and the folds that were not pooled."""
    fold_runs = [each for each in runs if each.run.record.settings.get("folds")]
    scored = [each for each in runs if not each.run.record.settings.get("folds")]
    unscored = []
    for picks_rate in (False, True):
        records = {each: each.run.record for each in fold_runs if each.picks_rate == picks_rate}
        ignored_names = (*_FOLD_DEPENDENT_NAMES, RATE) if picks_rate else _FOLD_DEPENDENT_NAMES
        for members in group_folds(records, ignore=ignored_names):
            folds, duplicates = remove_duplicates(members, "fold")
            unscored += duplicates
            pooled = _concatenate_folds(folds)
            if cause := _find_incompleteness(pooled):
                unscored += [UnscoredRun.from_run(run, cause) for run in pooled.runs]
            else:
                scored.append(pooled)
    return scored, unscored


def _concatenate_folds(folds: Sequence[ScoredRun]) -> ScoredRun:
    scores = _merge_scores([fold.scores for fold in folds])
    fold_count = folds[0].run.record.settings["folds"]
    scores.get("adjustments", {}).pop(f"held out as one of {fold_count} folds", None)  # all were
    columns = concatenate_columns([fold.columns for fold in folds])
    if "judge" not in scores:
        columns.pop(JUDGED_ACCURACY.key, None)
    return replace(
        folds[0],
        runs=[fold.run for fold in folds],
        scores=scores,
        data={name: hash_json([fold.data.get(name) for fold in folds]) for name in folds[0].data},
        marks=concatenate_columns([fold.marks for fold in folds]),
        columns=columns,
    )


def _merge_scores(all_scores: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Keep the counts. Metrics, baselines and the warnings about them hold for one fold only."""
    merged: dict[str, Any] = {"gold_spans": any(each.get("gold_spans") for each in all_scores)}
    for name in ("questions", "skipped"):
        merged[name] = sum(scores.get(name, 0) for scores in all_scores)
    for name in ("adjustments", "token_usage"):
        if counts := sum((Counter[str](scores.get(name)) for scores in all_scores), Counter[str]()):
            merged[name] = dict(counts)
    for name in ("protocol", "judge"):
        value = all_scores[0].get(name)
        if value and all(scores.get(name) == value for scores in all_scores):
            merged[name] = value
    return merged


def _find_incompleteness(pooled: ScoredRun) -> str | None:
    """Return why `pooled` does not hold each question exactly once, if it does not."""
    fold_count = pooled.run.record.settings["folds"]
    missing = set(range(fold_count)) - {run.record.settings["fold"] for run in pooled.runs}
    if missing:
        listed = ", ".join(map(str, sorted(missing)))
        return f"not pooled: of its {fold_count} folds, these have no score: {listed}"
    ids = pooled.load_columns()["id"]
    if repeated_count := len(ids) - len(set(ids)):
        return f"not pooled: its folds share {repeated_count:,} questions, so their data differs"
    return None
