"""Decide whether a command may resume the run in its output directory, and whether it must."""

from dataclasses import replace

from reelqa.runs.defaults import drop_inapplicable_options
from reelqa.runs.record import Fingerprint, RunRecord
from reelqa.runs.results import is_scored, load_result
from reelqa.runs.run import Run
from reelqa.runs.train_options import TrainOptions
from reelqa.train.config import (
    TrainingPlan,
    clear_unused_options,
    expand_shorthands,
    get_identity_overrides,
)
from reelqa.util.component_options import format_pairs
from reelqa.util.errors import ReelqaError


def merge_recorded_options(run: Run, requested: TrainOptions) -> TrainOptions:
    """Fill in the unset options from the run's. Raise if the result describes another run."""
    recorded = run.options
    requested = replace(requested, model=requested.model or recorded.model)
    # The components come first, since they define what the other options mean.
    components = replace(
        recorded, dataset=requested.dataset, model=requested.model, fusion=requested.fusion
    )
    run.require_resumable(RunRecord.create(components))

    requested = drop_inapplicable_options(expand_shorthands(requested))
    model_values = {**recorded.model_spec.options, **requested.model_spec.options}
    fusion_values = {**recorded.fusion_spec.options, **requested.fusion_spec.options}
    options = replace(
        requested.filled(vars(recorded)),
        model_options=format_pairs(model_values),
        fusion_options=format_pairs(fusion_values),
    )
    stream_kinds = [stream["kind"] for stream in run.record.model["streams"].values()]
    options = clear_unused_options(options, stream_kinds)
    overrides = get_identity_overrides(options)
    run.require_resumable(RunRecord.create(options, identity_overrides=overrides))
    _require_not_overtrained(run, options)
    return options


def _require_not_overtrained(run: Run, options: TrainOptions) -> None:
    plan = TrainingPlan.from_options(options)
    best = None
    for point in run.record.history[:-1]:
        if plan.is_improvement(point, best):
            best = point
        if point["epoch"] % 1 == 0 and plan.is_finished(int(point["epoch"]), best):
            raise ReelqaError(
                f"{run.path} has trained past epoch {point['epoch']:g}, where --epochs "
                f"{options.epochs} and --patience {options.patience} end. Choose a new --out"
            )


def require_same_test_data(run: Run, options: TrainOptions, test_data: Fingerprint | None) -> None:
    """A run follows its data when that is moved or edited, but not to a copy with other tests."""
    result = load_result(run, "test")
    recorded = result.data if result else run.record.test_data
    if recorded in (None, test_data):
        return
    paths_by_flag = {
        "--annotations": (run.options.annotations, options.annotations),
        "--store": (run.options.store, options.store),
    }
    for flag, (old_path, new_path) in paths_by_flag.items():
        if old_path and new_path and old_path.exists() and old_path.resolve() != new_path.resolve():
            raise ReelqaError(
                f"{run.path} belongs to {old_path}, and the test data in {new_path} is not the "
                f"same. Choose a new --out, or run `reelqa evaluate RUN {flag} {new_path}`"
            )


def require_weights(run: Run, options: TrainOptions) -> None:
    """Without its weights, a run would restart from step 0 and overwrite its results."""
    if not run.record.best:
        return
    if not run.best_weights.exists():
        raise ReelqaError(
            f"{run.path} has lost {run.best_weights.name}; restore it, or choose a new --out"
        )
    if not run.checkpoint.exists() and not is_training_complete(run, options):
        raise ReelqaError(
            f"{run.path} has lost {run.checkpoint.name}, so it cannot resume. Its kept weights are "
            f"unchanged; to start from them, give a new --out and --init-from {run.path}"
        )


def is_training_complete(run: Run, options: TrainOptions) -> bool:
    """Whether the run has finished, and `options` ask for no more epochs."""
    if run.record.status != "finished":
        return False
    completed_epochs = int(run.record.history[-1]["epoch"])
    return TrainingPlan.from_options(options).is_finished(completed_epochs, run.record.best)


def is_run_complete(run: Run, requested: Run) -> bool:
    """Whether resuming `run` as `requested` would neither train, score nor update its record."""
    if not is_training_complete(run, requested.options):
        return False
    if not run.checkpoint.exists():
        return True
    old, new = run.record, requested.record
    return (
        old.options == new.options
        and old.features == new.features
        and old.test_data == new.test_data
        and is_scored(run, "val", old.data["val"])
    )
