"""Score a file of predictions that any program wrote, and keep it as a run."""

from pathlib import Path
from typing import Any

from reelqa.datasets import DatasetOptions
from reelqa.datasets.prediction_files import match_predictions, read_predictions
from reelqa.evaluation.scoring import score_predictions
from reelqa.inference.base import SplitPlan
from reelqa.inference.imported import ImportedPredictions, ImportedPredictor, plan_questions
from reelqa.runs.imported_options import ImportedOptions
from reelqa.runs.record import RunRecord
from reelqa.runs.results import SplitResult
from reelqa.runs.run import Run, load_run_if_exists, lock_run_directory
from reelqa.store import open_store
from reelqa.util.errors import ReelqaError


def score_file(
    path: Path, options: DatasetOptions, split: str, *, row_ids: bool = False
) -> dict[str, Any]:
    """Score a file of predictions by the dataset's own metric."""
    _, result = _read_and_score(path, plan_questions(options, split), row_ids)
    return result.scores


def import_predictions(
    path: Path, options: ImportedOptions, split: str, out: Path, *, row_ids: bool = False
) -> SplitResult:
    """Score a file of predictions, and keep it in the run `out`. Another call may add a split."""
    if options.store:
        open_store(options.store)  # raises for a mistyped path
    load_run_if_exists(out)  # raises for a directory of other files, before a lock is created in it
    plan = plan_questions(options, split)
    imported, result = _read_and_score(path, plan, row_ids)
    record = RunRecord.create(options, label=options.name, identity={"task": plan.task.name})
    with lock_run_directory(out):
        run = load_run_if_exists(out) or Run(out, record)
        run.require_resumable(record)
        if run.record.data and run.record.options.annotations != options.annotations:
            raise ReelqaError(
                f"{out} was scored on {run.record.options.annotations}; choose a new --out"
            )
        if ImportedPredictions.load(run, split) not in (None, imported):
            raise ReelqaError(f"{out} holds other {split} predictions; choose a new --out")
        store = options.store or run.record.options.store
        run.update_record(options=record.option_values | {"store": store})
        run.save()
        imported.save(run, split)
        ImportedPredictor(run).save_result(plan, result, is_run_data=True)
    return result


def _read_and_score(
    path: Path, plan: SplitPlan, row_ids: bool
) -> tuple[ImportedPredictions, SplitResult]:
    stored = read_predictions(path)
    matched = match_predictions(stored, plan.questions, path, row_ids=row_ids)
    imported = ImportedPredictions.from_questions(plan.questions, matched, path)
    predictions = imported.to_predictions(plan)
    counts = {"predictions for other questions": len(stored) - len(matched)}
    return imported, score_predictions(plan, predictions, counts)
