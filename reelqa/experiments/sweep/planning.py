"""Resolve a grid's points against the data into distinct runs, and assign each a directory."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from reelqa.cluster import ClusterOptions
from reelqa.datasets import Dataset, DatasetOptions, open_dataset
from reelqa.experiments.grouping import group_by_identity
from reelqa.experiments.sweep.grid import Grid, GridPoint, make_empty_grid_error
from reelqa.fusion import check_operator
from reelqa.inference.trained.inputs import Inputs, Sources
from reelqa.models import MODELS, DataSummary, ModelConfig, is_pretrained_name
from reelqa.models.factory import IncompatibleConfigError, require_compatible_config
from reelqa.runs.migrations import FORMAT_2_DEFAULT_MODEL, with_format_2_defaults
from reelqa.runs.options import get_option_group
from reelqa.runs.record import Fingerprint, RunRecord
from reelqa.runs.train_options import InputOptions, TrainOptions
from reelqa.train import setup
from reelqa.train.config import plan_record, resolve_config
from reelqa.train.initialization import initialize_model
from reelqa.util.component_options import get_option_traits
from reelqa.util.console import package_logger
from reelqa.util.errors import ReelqaError
from reelqa.util.files import hash_json
from reelqa.util.registry import is_external

logger = logging.getLogger(__name__)

_HASH_SUFFIX = re.compile(r"_[0-9a-f]{6}$")
_PROBE_OPTIONS = (
    *get_option_traits(DatasetOptions),
    *("store", "rename", "no_timestamps", "extra_data", "blind", "skip_missing"),
    *("select_metric", "balance_classes", "trackers"),
)
"""What a probe takes from the run that it is compared with."""


@dataclass(frozen=True, eq=False)
class PlannedRun:
    point: GridPoint
    record: RunRecord
    """As training will write it. With an `error`, it has only the unresolved options."""
    error: str | None = None
    """Why training it will fail."""


class CurrentData(NamedTuple):
    """What a run would read if it started now."""

    record_fields: dict[str, Any]
    """The `features` and `data` of its record."""
    has_test: bool
    test: Fingerprint | None
    """None if the test split cannot be read."""


class Planner:
    """Caches datasets and fingerprints, which take seconds to load and which most runs share."""

    def __init__(self, cluster: ClusterOptions | None = None) -> None:
        """`cluster` extracts the visual tokens that pretrained models lack, once for all runs."""
        self._cluster = cluster or ClusterOptions()
        self._fine_tuning_records: dict[TrainOptions, RunRecord] = {}
        self._datasets: dict[DatasetOptions, Dataset] = {}
        self._sources: dict[str, Sources] = {}
        self._data: dict[str, CurrentData] = {}
        self._seedless_runs: dict[str, PlannedRun] = {}

    def plan(
        self, grid: Grid, common: TrainOptions, *, is_migrated: bool = False
    ) -> list[PlannedRun]:
        """Return one run for each identity. Raises for a mistake in the grid, and writes no run.

        `is_migrated` says that the sweep began in run format 1 or 2, and so keeps its defaults.
        """
        points, exclusions = grid.expand(common, FORMAT_2_DEFAULT_MODEL if is_migrated else "")
        if is_migrated:
            points = [replace(p, options=with_format_2_defaults(p.options)) for p in points]
        runs = []
        listed_runs = []
        for point in points:
            try:
                runs.append(self._plan_point(point))
            except IncompatibleConfigError as error:
                exclusions.append(str(error))
                continue
            listed_runs.append(runs[-1])
            if grid.modalities:
                runs += self._iter_ablations(runs[-1])
        errors = [run.error for run in runs if run.error]
        if len(errors) == len(runs):
            raise make_empty_grid_error([*errors, *exclusions])
        for cause in dict.fromkeys(exclusions):
            logger.warning("Left out of the grid: %s", cause)
        for cause, count in Counter(errors).items():
            logger.warning("%s of the runs will fail: %s", f"{count:,}", cause)
        if grid.probe and not is_migrated:
            runs += self._iter_probes([run for run in listed_runs if not run.error])
        groups = group_by_identity({run: run.record for run in runs if not run.error})
        duplicates = {run for group in groups for run in group[1:]}
        return [run for run in runs if run not in duplicates]

    def load_data(self, resolved: TrainOptions) -> CurrentData:
        if is_pretrained_name(resolved.model):
            record = self._plan_fine_tuning(resolved)
            has_test = "test" in open_dataset(resolved).splits()
            fields = {"features": record.features, "data": record.data, "weights": record.weights}
            return CurrentData(fields, has_test, record.test_data)
        key = _get_data_key(resolved)
        if key not in self._data:
            inputs = Inputs(resolved, self._open_sources(resolved))
            data = {
                split: inputs.compute_fingerprint(inputs.load_split(split))
                for split in ("train", "val")
            }
            test = None
            with suppress(ReelqaError):  # no test split, or an invalid one that scoring reports
                test = inputs.compute_fingerprint(inputs.load_split("test"))
            record_fields = {"features": inputs.get_feature_records(), "data": data}
            self._data[key] = CurrentData(record_fields, "test" in inputs.dataset.splits(), test)
        return self._data[key]

    def _plan_fine_tuning(self, options: TrainOptions) -> RunRecord:
        from reelqa.train.fine_tuning.data import FineTuningData  # it imports transformers

        seedless = replace(options, seed=0)
        if seedless not in self._fine_tuning_records:
            data = FineTuningData(seedless, None, self._cluster)
            data.store_tokens()
            data.store_test_tokens()
            self._fine_tuning_records[seedless] = data.create_record()
        return self._fine_tuning_records[seedless]

    def _open_sources(self, options: TrainOptions) -> Sources:
        key = _get_data_key(options)
        if key not in self._sources:
            sources = Sources(options)
            dataset_options = get_option_group(options, DatasetOptions)
            sources.dataset = self._datasets.setdefault(dataset_options, sources.dataset)
            sources.dataset.splits()  # raises for a directory without questions
            self._sources[key] = sources
        return self._sources[key]

    def _plan_point(self, point: GridPoint) -> PlannedRun:
        key = repr(replace(point.options, seed=0))
        if key not in self._seedless_runs:
            self._seedless_runs[key] = self._resolve_point(point)
        run = self._seedless_runs[key]
        if MODELS[point.options.model].is_solved:  # its seeds and rates are one run
            return replace(run, point=replace(run.point, picks_rate=False))
        options = {**run.record.option_values, "seed": point.options.seed}
        return PlannedRun(point, run.record.replace(options=options), run.error)

    def _resolve_point(self, point: GridPoint) -> PlannedRun:
        if is_pretrained_name(point.options.model):
            try:
                return PlannedRun(point, self._plan_fine_tuning(point.options))
            except ReelqaError as error:
                return PlannedRun(point, RunRecord.create(point.options), str(error))
        sources = self._open_sources(point.options)
        try:
            resolved, summary = resolve_config(point.options, sources)
            require_compatible_config(_create_partial_config(resolved, summary))
            data = self.load_data(resolved)
        except IncompatibleConfigError:
            raise
        except ReelqaError as error:
            return PlannedRun(point, RunRecord.create(point.options), str(error))
        return PlannedRun(point, plan_record(resolved, summary).replace(**data.record_fields))

    def _iter_ablations(self, run: PlannedRun) -> Iterator[PlannedRun]:
        """Yield the blind and single-stream variants of a baseline that its model supports."""
        options = run.point.options
        if run.error or options.blind or options.fusion != TrainOptions.fusion:
            return
        variants = [replace(options, blind=True, streams=())]
        variants += [replace(options, streams=(name,)) for name in run.record.settings["streams"]]
        for variant in variants:
            with suppress(IncompatibleConfigError):
                ablation = self._plan_point(replace(run.point, options=variant))
                if not ablation.error:
                    yield ablation

    def _iter_probes(self, runs: Sequence[PlannedRun]) -> Iterator[PlannedRun]:
        """Yield a probe on the streams of each run. Blind runs get one only if all are blind.

        A fine-tuned model reads no streams. If all runs are such, the probe selects its own.
        """
        stream_runs = [run for run in runs if not run.record.is_fine_tuned]
        sighted_runs = [run for run in stream_runs if not run.point.options.blind]
        points = map(_create_probe_point, sighted_runs or stream_runs or runs)
        for point in {point.options: point for point in points}.values():
            probe = self._plan_point(point)
            if probe.error and not stream_runs:
                logger.info("The linear probe is blind, because %s", probe.error)
                blind_options = replace(point.options, blind=True)
                probe = self._plan_point(replace(point, options=blind_options))
            if probe.error:
                logger.info("The sweep has no linear probe, because %s", probe.error)
            else:
                yield probe


def _create_probe_point(run: PlannedRun) -> GridPoint:
    options = run.point.options
    values = {name: getattr(options, name) for name in _PROBE_OPTIONS}
    streams = () if options.blind else tuple(run.record.settings["streams"])
    varied = {
        name: value
        for name, value in run.point.varied.items()
        if name in _PROBE_OPTIONS or name.startswith("dataset.")
    }
    if options.blind and run.record.is_fine_tuned:
        values["store"] = None  # no tokens were stored, so it may not exist
    return GridPoint(TrainOptions(**values, model="linear", streams=streams), varied)


def _get_data_key(options: TrainOptions) -> str:
    groups = [get_option_group(options, group) for group in (DatasetOptions, InputOptions)]
    selection = options.store, options.streams, options.text, options.blind, options.skip_missing
    return repr([groups, selection])


def _create_partial_config(options: TrainOptions, data: DataSummary) -> ModelConfig:
    """Omit the sizes that depend on the lexicon."""
    return ModelConfig(
        model=options.model,
        options=options.model_spec.options,
        fusion=options.fusion,
        fusion_options=options.fusion_spec.options,
        streams=data.streams,
        withheld=options.streams if options.blind else (),
        task=data.task,
        label_smoothing=options.label_smoothing or 0.0,
    )


def check_external_components(runs: Iterable[PlannedRun]) -> None:
    """Check the contract of each component from outside reelqa, in the first run that uses it."""
    all_options = [run.point.options for run in runs if not run.error][::-1]
    for name, options in {options.fusion: options for options in all_options}.items():
        if is_external(name):
            check_operator(name, **options.fusion_spec.options)
    for name, options in {options.model: options for options in all_options}.items():
        if is_external(name):
            with TemporaryDirectory() as directory, torch.random.fork_rng(devices=[]):
                prepared = setup.prepare_run(options, Path(directory))
                examples = prepared.inputs.build_examples(prepared.training, prepared.lexicon)
                initialize_model(prepared.config, prepared.inputs, prepared.lexicon, examples)


def assign_directories(
    runs: Sequence[PlannedRun], existing: Mapping[str, RunRecord]
) -> tuple[dict[str, PlannedRun], dict[str, str]]:
    """Return the runs by directory name, and the edited component of each outdated directory.

    A run keeps the `existing` directory with its identity, even if a new axis changes its name.
    Otherwise it gets its default name, and resuming decides whether a run in there is the same.
    """
    names = _match_existing(runs, existing)
    used_names = set(names.values())
    versions = defaultdict(list)
    for name in existing:
        versions[_HASH_SUFFIX.sub("", name)].append(name)
    outdated = {}
    for run in [run for run in runs if run not in names]:
        name = run.point.directory_name
        for version in versions[name]:
            for role, digest in run.record.sources.items():
                is_edited = existing[version].sources.get(role, digest) != digest
                if is_edited and version not in used_names:
                    outdated[version] = run.record.settings[role]
        if name in used_names or name in outdated:
            name += f"_{hash_json([run.record.settings, run.record.data])[:6]}"
        names[run] = name
        used_names.add(name)
    return {names[run]: run for run in runs}, outdated


def _match_existing(
    runs: Sequence[PlannedRun], existing: Mapping[str, RunRecord]
) -> dict[PlannedRun, str]:
    records: dict[PlannedRun | str, RunRecord] = {run: run.record for run in runs if not run.error}
    names = {}
    for run, *others in group_by_identity(records | dict(existing)):
        matches = [name for name in others if isinstance(name, str)]
        if isinstance(run, PlannedRun) and matches:
            default_name = run.point.directory_name
            names[run] = default_name if default_name in matches else matches[0]
    return names


@contextmanager
def deduplicate_logs() -> Iterator[None]:
    """Print each message once, since many runs of a grid log the same ones."""
    counts: Counter[tuple[logging.Handler, str]] = Counter()

    def is_first(handler: logging.Handler, record: logging.LogRecord) -> bool:
        counts[handler, record.getMessage()] += 1
        return counts[handler, record.getMessage()] == 1

    with ExitStack() as stack:
        for handler in (*package_logger.handlers, *logging.root.handlers):
            log_filter = partial(is_first, handler)
            handler.addFilter(log_filter)
            stack.callback(handler.removeFilter, log_filter)
        yield
