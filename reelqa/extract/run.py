"""The client's side of an extraction: lock the features, plan, run the workers and swap."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from reelqa.cluster import ClusterOptions, Pool, WorkerFailure, WorkFunction, open_pool
from reelqa.extract.extractor_spec import ExtractorSpec
from reelqa.extract.summary import Estimate, ItemResult, Summary
from reelqa.extract.worker import FeatureDescription, prepare_worker
from reelqa.store import (
    Destination,
    Feature,
    FeatureWriter,
    IncompleteError,
    open_store,
    swap_in,
    write_feature,
)
from reelqa.util.errors import AbortedError, ReelqaError, format_truncated_list
from reelqa.util.files import normalize_json
from reelqa.util.object_storage import Location
from reelqa.util.progress import show_progress

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_ERRORS = 20


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    cluster: ClusterOptions
    replace_feature: Collection[str] = ()
    drop_missing: bool = False
    dry_run: bool = False
    timeout_seconds: float = 600


class ExtractionInputs(ABC):
    """The clips or texts of an extraction, and the steps that differ between the two."""

    summary: Summary
    items: Sequence[Any] = ()
    """The pending work items, which `plan_items` sets."""

    def get_settings(self, spec: ExtractorSpec) -> dict[str, Any]:
        """The settings that a feature depends on, besides those of `spec`."""
        return {}

    @abstractmethod
    def plan_items(self, writers: Mapping[str, FeatureWriter]) -> Iterable[str]:
        """Fill `items`, and return the names that they will be stored under."""

    def select_pending_specs(self, specs: Sequence[ExtractorSpec]) -> Sequence[ExtractorSpec]:
        return specs

    def get_probe_paths(self) -> list[str]:
        """A few files that every worker must be able to see."""
        return []

    @abstractmethod
    def get_max_worker_count(self) -> int:
        """0 if starting a worker would take longer than the work."""

    def check_compatibility(self, pool: Pool, specs: Sequence[ExtractorSpec]) -> None:  # noqa: B027
        """Refuse to add to rows that the networks, which are now loaded, would not give."""

    @abstractmethod
    def estimate_cost(
        self,
        pool: Pool,
        specs: Sequence[ExtractorSpec],
        row_bytes: Mapping[str, int],
        directory: Path | None,
    ) -> Estimate: ...

    def describe_feature(
        self, spec: ExtractorSpec, description: FeatureDescription
    ) -> FeatureDescription:
        return description

    @abstractmethod
    def create_job(
        self, specs: Sequence[ExtractorSpec], destinations: Mapping[str, Destination]
    ) -> WorkFunction: ...

    @abstractmethod
    def get_item_costs(self) -> Sequence[float]:
        """Each item's share of the work, in any unit."""

    @abstractmethod
    def record_result(self, index: int, result: ItemResult) -> None:
        """Add an item's result to the summary."""

    def finish(self, store: Location, writers: Mapping[str, FeatureWriter]) -> None:  # noqa: B027
        """Called last, however the run ends."""


def require_features_produced(replaced: Collection[str], specs: Sequence[ExtractorSpec]) -> None:
    produced = [feature for spec in specs for feature in spec.outputs.values()]
    if unknown := [name for name in replaced if name not in produced]:
        raise ReelqaError(
            f"--replace-feature names {unknown[0]}, but this command makes {', '.join(produced)}"
        )


def store_features(
    inputs: ExtractionInputs, specs: Sequence[ExtractorSpec], store: Location, options: RunOptions
) -> Summary:
    """Compute and store the `inputs` that the features of `specs` lack."""
    start_time = time.monotonic()
    summary = inputs.summary
    specs = [_apply_legacy_options(spec, store, options.replace_feature) for spec in specs]
    with ExitStack() as stack:
        writers = {}
        for spec in specs:
            for output, feature in spec.outputs.items():
                writer_context = write_feature(
                    store,
                    feature,
                    {**inputs.get_settings(spec), **spec.get_settings(output)},
                    replace=feature in options.replace_feature,
                    dry_run=options.dry_run,
                )
                writers[feature] = stack.enter_context(writer_context)
                _discard_absent_entries(writers[feature])
        _warn_of_missing_entries(writers, list(inputs.plan_items(writers)), options.drop_missing)
        if options.dry_run:
            summary.estimate = Estimate(0, 0, 0, 0, summary.unit)
        try:
            if inputs.items:
                _run_on_pool(inputs, inputs.select_pending_specs(specs), writers, options)
            swap_in(list(writers.values()), drop_missing=options.drop_missing)
        except IncompleteError as error:
            summary.not_replaced = str(error)
        finally:
            summary.seconds = time.monotonic() - start_time
            inputs.finish(store, writers)
    return summary


def _apply_legacy_options(
    spec: ExtractorSpec, store: Location, replaced: Collection[str]
) -> ExtractorSpec:
    """Use the options of reelqa 0.1 if the stored feature was created with them."""
    if spec.legacy_options is None or spec.legacy_options == spec.options:
        return spec
    legacy_spec = replace(spec, options=spec.legacy_options)
    for output, feature in spec.outputs.items():
        if feature in replaced:
            return spec
        with suppress(ReelqaError):  # no such store or feature yet
            stored = open_store(store)[feature].settings
            if normalize_json(legacy_spec.get_settings(output)).items() <= stored.items():
                logger.warning(
                    "%s keeps the preprocessing that it was created with; --replace-feature %s "
                    "would use the checkpoint's own",
                    feature,
                    feature,
                )
                return legacy_spec
    return spec


def _discard_absent_entries(writer: FeatureWriter) -> None:
    """Make entries pending again if their files are missing or truncated."""
    absent = Feature(writer.directory).absent(writer.entries) if writer.entries else {}
    for name in absent:
        del writer.entries[name]
    if absent:
        logger.warning("%s: %d entries have missing or truncated files", writer.name, len(absent))


def _warn_of_missing_entries(
    writers: Mapping[str, FeatureWriter], planned: Sequence[str], drop_missing: bool
) -> None:
    for feature, writer in writers.items():
        if lost := writer.would_lose(planned):
            consequence = "they will be dropped" if drop_missing else "it will stay in use for now"
            logger.warning(
                f"The old {feature} holds {len(lost):,} entries that these inputs lack "
                f"({format_truncated_list(lost, 3)}), so {consequence}"
            )


def _run_on_pool(
    inputs: ExtractionInputs,
    specs: Sequence[ExtractorSpec],
    writers: Mapping[str, FeatureWriter],
    options: RunOptions,
) -> None:
    writer = next(iter(writers.values()))
    # Workers stage a local store's parts in its scratch directory, and a bucket's on their disks.
    scratch = writer.scratch_directory if isinstance(writer.store, Path) else None
    cluster = options.cluster
    max_worker_count = inputs.get_max_worker_count()
    if not max_worker_count and cluster.workers is None and not cluster.scheduler:
        cluster = replace(cluster, workers=0)
    with open_pool(cluster, max(1, max_worker_count)) as pool:
        probe_paths = inputs.get_probe_paths()
        if not options.dry_run:
            probe_paths.append(str(scratch or writer.store))
        descriptions = pool.run_on_all_workers(partial(prepare_worker, specs, probe_paths))[0]
        inputs.check_compatibility(pool, specs)
        row_bytes = {feature: descriptions[feature].row_bytes for feature in descriptions}
        estimate = inputs.estimate_cost(pool, specs, row_bytes, scratch)
        if options.dry_run:
            inputs.summary.estimate = estimate
            return
        estimate.require_disk_space()
        destinations = {}
        for spec in specs:
            for feature in spec.outputs.values():
                layout, _, provenance = inputs.describe_feature(spec, descriptions[feature])
                destinations[feature] = writers[feature].destination(layout, provenance)
        specs = [_attach_fingerprint(spec, destinations) for spec in specs]
        _run_job(pool, inputs.create_job(specs, destinations), inputs, options.timeout_seconds)


def _attach_fingerprint(
    spec: ExtractorSpec, destinations: Mapping[str, Destination]
) -> ExtractorSpec:
    """Every worker, even one that joins later, then checks its network against the store."""
    feature = Feature(destinations[next(iter(spec.outputs.values()))].directory)
    return replace(spec, fingerprint=feature.record["provenance"].get("fingerprint"))


def _run_job(
    pool: Pool, job: WorkFunction, inputs: ExtractionInputs, timeout_seconds: float
) -> None:
    """Run the job under a progress bar, adding each result to the summary."""
    summary = inputs.summary
    costs = inputs.get_item_costs()
    total_cost = sum(costs)
    done_cost = 0.0
    done_count = 0
    error_streak = 0
    with show_progress(f"Storing {summary.unit}", "rows") as update:

        def report_progress(finished: list[int], rows: float) -> None:
            fraction = (done_cost + sum(costs[index] for index in finished)) / total_cost
            note = f"{done_count + len(finished):,} of {len(costs):,}"
            update(fraction, summary.rows + rows, note)

        results = pool.map(
            job, inputs.items, timeout_seconds=timeout_seconds, progress=report_progress
        )
        for index, value in results:
            result = ItemResult(failure=value) if isinstance(value, WorkerFailure) else value
            done_cost += costs[index]
            done_count += 1
            summary.rows += result.rows
            for stage, seconds in result.seconds.items():
                summary.stage_seconds[stage] += seconds
            inputs.record_result(index, result)
            # A broken GPU fails clips so quickly that it would otherwise take the whole backlog.
            error_streak = error_streak + 1 if result.unexpected else 0
            if error_streak == _MAX_CONSECUTIVE_ERRORS:
                raise AbortedError(
                    f"{error_streak} {summary.unit} in a row failed with {result.failure}"
                )
