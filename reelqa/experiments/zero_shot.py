"""Answer a dataset with a pretrained model, with no training, and keep the result as a run."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from reelqa.cluster import ClusterOptions
from reelqa.datasets import Dataset, open_dataset
from reelqa.evaluation.evaluate import evaluate as evaluate_zero_shot
from reelqa.evaluation.scoring import evaluate_predictor
from reelqa.inference.cached import CachedPredictor
from reelqa.inference.planning import SegmentPlanner, sample_questions
from reelqa.inference.prediction_cache import PredictionCache
from reelqa.inference.protocol import resolve_protocol_options
from reelqa.inference.run_description import create_label, create_zero_shot_record
from reelqa.inference.zero_shot import (
    PREDICTORS,
    SERVED,
    PredictorSpec,
    find_predictor,
    resolve_model,
)
from reelqa.runs.results import SplitResult
from reelqa.runs.run import Run, load_run_if_exists
from reelqa.runs.zero_shot_options import AnswerOptions, ServerOptions, ZeroShotOptions
from reelqa.streams.fingerprints import hash_questions
from reelqa.util.errors import ReelqaError
from reelqa.util.files import PathLike

__all__ = ["AnswerOptions", "ServerOptions", "ZeroShotOptions", "evaluate_zero_shot", "zero_shot"]

logger = logging.getLogger(__name__)

_DATA_OPTIONS = (
    *("annotations", "encoding", "columns"),
    *("clips", "relative_names", "store", "feature"),
)


def zero_shot(
    weights: PathLike,
    options: ZeroShotOptions,
    out: PathLike,
    split: str = "val",
    cluster: ClusterOptions | None = None,
    server: ServerOptions | None = None,
) -> SplitResult:
    """Answer `split` with the model `weights`: a Hugging Face name, a directory or FILE.py:Class.

    The run is kept in `out`. The same call resumes it, and one with another split adds that.
    With `server`, `weights` is the name by which that server knows the model.
    """
    run_directory = Path(out)
    existing_run = _load_zero_shot_run(run_directory)
    dataset = open_dataset(options)
    dataset.load(split)  # a mistyped path is refused before any download
    if split not in dataset.own_splits():
        logger.info(
            "A trained run validates on the same ones. To answer all, rename the table to val"
        )
    cluster = cluster or ClusterOptions()
    server = server or ServerOptions()
    spec, options = _resolve_run(
        str(weights), options, dataset, split, existing_run, cluster, server
    )
    planner = SegmentPlanner(spec, options, dataset, existing_run)
    record = create_zero_shot_record(planner.streams, split)

    run = Run(run_directory, record)
    with closing(CachedPredictor(run, spec, cluster)) as predictor:
        predictor.lock_run()
        cache = PredictionCache(run_directory, record.task)
        existing_run = _load_zero_shot_run(run_directory)
        if existing_run and cache.predictions:  # a run without any may be replaced
            existing_run.require_resumable(record)
            run.record = existing_run.record
        plan = planner.plan_split(split, options.sample)
        if any(run.record.option_values[n] != record.option_values[n] for n in _DATA_OPTIONS):
            _require_same_data(run, planner, split, cache)
        is_run_data = not _is_smaller_sample(run, split, options.sample)
        if is_run_data:
            run.update_record(
                options=record.option_values | {"folder_fps": plan.spec.options.folder_fps},
                features=record.features,
                is_folder_fps_inferred=record.is_folder_fps_inferred,
                input_conventions=record.input_conventions,
                label=create_label(planner.streams, record, plan),
            )
        else:
            logger.info("Reports still show the larger %s sample of %s", split, run_directory)
        result = evaluate_predictor(predictor, plan)
        predictor.save_result(plan, result, is_run_data=is_run_data)
    return result


def _resolve_run(
    source: str,
    options: ZeroShotOptions,
    dataset: Dataset,
    split: str,
    existing_run: Run | None,
    cluster: ClusterOptions,
    server: ServerOptions,
) -> tuple[PredictorSpec, ZeroShotOptions]:
    """Find the model, and give each unset option its value. A run that has begun keeps its own."""
    if server.base_url and cluster != ClusterOptions():
        raise ReelqaError("a served model needs no workers; use --concurrency with --base-url")
    revision = ""
    if existing_run and existing_run.record.weights["source"] == source:
        revision = existing_run.record.weights["revision"]
    started_run = existing_run if existing_run and _has_replies(existing_run) else None
    if started_run:
        recorded = started_run.record.option_values
        if SERVED in started_run.record.input_conventions and not server.base_url:
            raise ReelqaError(f"{started_run.path} is a run of a served model; give --base-url")
        if recorded["protocol"] == "none":  # as it is in every run that predates the option
            options = replace(options, protocol=options.protocol or "none")
        if options.precision == "auto":  # it may have begun on another device
            options = replace(options, precision=recorded["precision"])
    predictor_name, _ = resolve_model(source, revision, server)
    options = resolve_protocol_options(options, dataset, split, PREDICTORS[predictor_name])
    is_local = not (cluster.scheduler or cluster.slurm_partition)
    spec = find_predictor(
        source,
        options.answer_options,
        revision,
        local_copy_count=max(1, cluster.workers or 1) if is_local else 0,
        has_remote_gpu=bool(cluster.slurm_partition) and cluster.slurm_gpu,
        server=server,
    )
    spec = spec.for_run(started_run) if started_run else spec
    return spec, replace(options, precision=spec.options.precision)


def _load_zero_shot_run(directory: Path) -> Run | None:
    run = load_run_if_exists(directory)
    if run and not run.record.weights:
        raise ReelqaError(f"{directory} holds a {run.record.kind} run; choose a new --out")
    return run


def _has_replies(run: Run) -> bool:
    return bool(PredictionCache(run.path, run.record.task).predictions)


def _require_same_data(
    run: Run, planner: SegmentPlanner, split: str, cache: PredictionCache
) -> None:
    """A run's data may move, but other data must not replace its results."""
    dataset = planner.dataset
    for answered_split, fingerprint in run.record.data.items():
        sample_size = run.record.samples[answered_split]
        questions = dataset.load(answered_split) if answered_split in dataset.splits() else []
        is_same = hash_questions(sample_questions(questions, sample_size)) == fingerprint["asked"]
        if is_same and answered_split == split:  # another split's clips may be elsewhere
            input_keys = planner.plan_split(split, sample_size).input_keys.values()
            cached_count = sum(key in cache.predictions for key in input_keys)
            is_same = cached_count >= int(fingerprint["count"])
        if not is_same:
            raise ReelqaError(
                f"{run.path} holds {answered_split} results for other questions or clips than "
                "these; choose a new --out"
            )


def _is_smaller_sample(run: Run, split: str, sample_size: int | None) -> bool:
    fingerprint = run.record.data.get(split)
    if not (fingerprint and sample_size):
        return False
    return sample_size < int(fingerprint["count"]) + int(fingerprint["skipped"])
