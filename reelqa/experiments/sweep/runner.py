"""Train a grid of runs on a cluster. Running it again resumes; a failed run stops no other."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from time import sleep
from typing import Literal

from reelqa.cluster import (
    CancelledError,
    ClusterOptions,
    TaskMonitor,
    make_inaccessible_path_error,
    open_pool,
)
from reelqa.datasets import open_dataset
from reelqa.experiments.adjustments import describe_adjustments
from reelqa.experiments.sweep.grid import Grid
from reelqa.experiments.sweep.manifest import ManifestEntry, read_manifest, write_manifest
from reelqa.experiments.sweep.planning import (
    Planner,
    assign_directories,
    check_external_components,
    deduplicate_logs,
)
from reelqa.runs.record import RunRecord
from reelqa.runs.results import is_scored
from reelqa.runs.run import RECORD, SWEEP, Run
from reelqa.tasks import metrics
from reelqa.train import TrainOptions, evaluate, resuming, train
from reelqa.util.errors import Failure, LockHeldError, is_debug_enabled
from reelqa.util.files import PathLike, acquire_lock, check_output_directory
from reelqa.util.progress import show_progress, suppress_logging
from reelqa.util.registry import is_external

logger = logging.getLogger(__name__)

_LOCK_RETRY_SECONDS = 1


@dataclass(frozen=True)
class Job:
    options: TrainOptions
    directory: Path


def run_sweep(
    common: TrainOptions, grid: Grid, out: PathLike, cluster: ClusterOptions | None = None
) -> dict[str, str]:
    """Train each run in a subdirectory of `out`. Return the cause of each failure, by name."""
    out = Path(out).absolute()
    check_output_directory(out, SWEEP, "sweep")
    planner = Planner(cluster)
    is_migrated = any(record.migrated for record in _read_records(out).values())
    with deduplicate_logs():
        planned = planner.plan(grid, common, is_migrated=is_migrated)
        check_external_components(planned)

    with acquire_lock(out / ".lock", str(out)):
        existing = _read_records(out)
        runs, outdated = assign_directories(planned, existing)
        jobs = [Job(run.point.options, out / name) for name, run in runs.items()]
        with deduplicate_logs():
            states = [_get_state(job, planner) for job in jobs]
        del planner  # it holds the questions, and the training may take days
        for component in dict.fromkeys(outdated.values()):
            logger.info("%s has been edited, so its runs restart in new directories", component)

        # Runs of a previous grid stay listed if they have started, unless they can never finish.
        abandoned = {name for name in outdated if existing[name].status != "finished"}
        previous = read_manifest(out) if (out / SWEEP).exists() else {}
        entries = {
            n: entry for n, entry in previous.items() if n in existing and n not in abandoned
        }
        for name, run in runs.items():
            point = run.point
            entries[name] = ManifestEntry(
                options=asdict(point.options), picks_rate=point.picks_rate
            )
        write_manifest(out, entries)

        logger.info("%d runs, of which %d are finished", len(runs), states.count("finished"))
        if "trained" in states:
            logger.info("%d more are trained, and only need scoring", states.count("trained"))
        pending = [job for job, state in zip(jobs, states, strict=True) if state != "finished"]
        if pending:
            _run_jobs(pending, entries, out, cluster or ClusterOptions())
    return {name: cause for name in runs if (cause := entries[name].failure)}


def _read_records(sweep_directory: Path) -> dict[str, RunRecord]:
    files = sorted(sweep_directory.glob(f"*/{RECORD}"))
    return {file.parent.name: Run.open(file.parent).record for file in files}


def _get_state(job: Job, planner: Planner) -> Literal["untrained", "trained", "finished"]:
    """Raise if the job's directory holds a run with other options or other data."""
    if not (job.directory / RECORD).exists():
        return "untrained"
    run = Run.open(job.directory)
    options = resuming.merge_recorded_options(run, job.options)
    current = planner.load_data(options)
    run.require_resumable(run.record.replace(**current.record_fields))
    if current.has_test:
        resuming.require_same_test_data(run, options, current.test)
    if not resuming.is_training_complete(run, options):
        return "untrained"
    is_current = options == run.options and is_scored(run, "val", run.record.data["val"])
    needs_test = current.has_test and not is_scored(run, "test", current.test)
    return "finished" if is_current and not needs_test else "trained"


def _run_jobs(
    jobs: Sequence[Job], entries: dict[str, ManifestEntry], out: Path, cluster: ClusterOptions
) -> None:
    with open_pool(cluster, len(jobs)) as pool, show_progress("Sweep", "runs") as update:
        for count, (index, result) in enumerate(pool.map(run_job, jobs, singly=True), 1):
            name = jobs[index].directory.name
            if isinstance(result, Failure):
                entries[name].failure = result.cause
                entries[name].traceback = result.traceback
                write_manifest(out, entries)
                logger.warning("%s: failed: %s", name, result)
                if result.traceback and not is_debug_enabled():
                    logger.info("  For the traceback, run: reelqa report %s --debug", out)
            else:
                logger.info("%s: %s", name, result)
            update(count / len(jobs), count, f"{count:,} of {len(jobs):,}")


def run_job(jobs: Sequence[Job], monitor: TaskMonitor) -> list[str | Failure]:
    """On a worker: return the one job's summary or failure, or nothing if it is cancelled."""
    (job,) = jobs
    if not job.options.annotations.exists():
        raise make_inaccessible_path_error(job.options.annotations)
    try:
        monitor.begin_item(0)
        with suppress_logging():
            record = _train_when_unlocked(job, monitor).record
            if "test" in open_dataset(job.options).splits():
                # Run only the code that this command names, whatever paths the record holds.
                code = {r: n for r, n in job.options.component_names.items() if is_external(n)}
                evaluate(job.directory, "test", code=code)
    except (CancelledError, KeyboardInterrupt):
        return []
    except Exception as error:  # any failure, such as running out of memory, is a reported row
        return [Failure.from_exception(error)]
    headline = metrics.format_score_line({**record.val, "skipped": 0})  # an adjustment gives it
    return ["; ".join([f"validation {headline}", *describe_adjustments(record.val, record)])]


def _train_when_unlocked(job: Job, monitor: TaskMonitor) -> Run:
    def is_cancelled() -> bool:
        try:
            monitor.send_heartbeat()
        except CancelledError:
            return True
        return False

    while True:
        try:
            return train(job.options, job.directory, is_cancelled, monitor.record_checkpoint)
        except LockHeldError:  # a retiring worker is still saving this run
            sleep(_LOCK_RETRY_SECONDS)
            monitor.send_heartbeat()
