"""Store the features of clips: videos, GIFs, frame directories and still images."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import av

from reelqa.cluster import Pool, WorkFunction
from reelqa.decode import Sampling
from reelqa.decode.clip_path import ClipLike, ClipPath, iterate_clip_paths, to_clip_path
from reelqa.extract.clips import find_clips
from reelqa.extract.estimate import CostEstimator
from reelqa.extract.extractor_spec import ExtractorSpec
from reelqa.extract.options import ExtractOptions
from reelqa.extract.plan import PendingClip, identify_sources, list_pending_clips
from reelqa.extract.run import (
    ExtractionInputs,
    RunOptions,
    require_features_produced,
    store_features,
)
from reelqa.extract.summary import Estimate, ItemResult, Summary
from reelqa.extract.worker import ClipJob, FeatureDescription
from reelqa.store import Destination, FeatureWriter, Source, log_run
from reelqa.util.errors import ClipError
from reelqa.util.files import PathLike
from reelqa.util.object_storage import Location, ObjectPath, parse_location

logger = logging.getLogger(__name__)

_SHORT_CLIP_BYTES = 20 * 2**20
_MAX_UNTUNED_ROWS = 24


def extract(
    inputs: ClipLike | Iterable[ClipLike],
    store: PathLike | ObjectPath,
    options: ExtractOptions | None = None,
    *,
    stages: Sequence[ExtractorSpec] | None = None,
    sampling: Sampling | None = None,
) -> Summary:
    """Store the features of every clip that the store lacks. Call it again to resume.

    Clips that fail are listed in the summary. `stages` and `sampling` replace the recipe's.
    Workers import the calling script, so it needs an `if __name__ == "__main__":` guard.
    """
    options = options or ExtractOptions()
    paths = [inputs] if isinstance(inputs, str | os.PathLike | ObjectPath) else inputs
    clips = find_clips(
        paths,
        options.relative_names,
        options.takes_stills,
        report=logger.info,
        encoding=options.encoding,
    )
    unaltered_recipe = None if stages or sampling else options.unaltered_recipe()
    specs = stages or options.resolve()
    require_features_produced(options.replace_feature, specs)
    run_options = RunOptions(
        cluster=options,
        replace_feature=options.replace_feature,
        drop_missing=options.drop_missing,
        dry_run=options.dry_run,
        timeout_seconds=options.timeout_seconds,
    )
    clip_inputs = ClipInputs(clips, sampling or options.get_sampling(), options, unaltered_recipe)
    return store_features(clip_inputs, specs, parse_location(store).absolute(), run_options)


@dataclass
class ClipInputs(ExtractionInputs):
    clips: Mapping[str, str]
    """Each clip's path, by its name."""
    sampling: Sampling
    options: ExtractOptions
    unaltered_recipe: str | None
    summary: Summary = field(default_factory=Summary)
    sources: Mapping[str, Source] = field(default_factory=dict)
    items: Sequence[PendingClip] = ()

    def get_settings(self, spec: ExtractorSpec) -> dict[str, Any]:
        return {"sampling": self.sampling.get_settings()} if spec.reads_frames else {}

    def plan_items(self, writers: Mapping[str, FeatureWriter]) -> Iterable[str]:
        pattern = self.sampling.folder_pattern
        self.sources = identify_sources(self.clips, writers, pattern, self.summary)
        self.items = list_pending_clips(self.sources, writers, self.options, self.summary)
        return self.clips

    def select_pending_specs(self, specs: Sequence[ExtractorSpec]) -> Sequence[ExtractorSpec]:
        features = {feature for clip in self.items for feature in clip.features}
        pending = [spec for spec in specs if not features.isdisjoint(spec.outputs.values())]
        if not self._is_one_short_clip():
            return pending
        path = to_clip_path(self.items[0].source.path)
        return skip_tuning_for_few_rows(pending, path, self.sampling)

    def get_probe_paths(self) -> list[str]:
        return [self.items[0].source.path, self.items[-1].source.path]

    def get_max_worker_count(self) -> int:
        return 0 if self._is_one_short_clip() else len(self.items)

    def _is_one_short_clip(self) -> bool:
        # Only a worker can be timed out, so a user who sets the limit gets one.
        has_default_timeout = self.options.timeout_seconds == ExtractOptions.timeout_seconds
        is_short = len(self.clips) == 1 and is_short_clip(self.items[0].source)
        return is_short and has_default_timeout

    def estimate_cost(
        self,
        pool: Pool,
        specs: Sequence[ExtractorSpec],
        row_bytes: Mapping[str, int],
        directory: Path | None,
    ) -> Estimate:
        estimator = CostEstimator(pool, self.items, self.sampling, self.options.timeout_seconds)
        estimate = estimator.estimate_disk_usage(
            row_bytes, directory, thorough=self.options.dry_run
        )
        if not self.options.dry_run:
            return estimate
        seconds_per_row = estimator.measure_seconds_per_row(specs)
        return replace(estimate, seconds=seconds_per_row and seconds_per_row * estimate.rows)

    def describe_feature(
        self, spec: ExtractorSpec, description: FeatureDescription
    ) -> FeatureDescription:
        layout = description.layout
        if spec.reads_frames:
            layout = replace(layout, fps=self.sampling.row_fps)
        recipe = {"recipe": self.options.recipe, "as_in_recipe": self.unaltered_recipe}
        return description._replace(layout=layout, provenance=recipe | description.provenance)

    def create_job(
        self, specs: Sequence[ExtractorSpec], destinations: Mapping[str, Destination]
    ) -> WorkFunction:
        for spec in specs:
            if spec.extractor_class.source == "windows":
                self._note_frame_directories(list(spec.outputs.values()))
        return ClipJob(self.sampling, self.options.keep_damaged, specs, destinations)

    def _note_frame_directories(self, features: Sequence[str]) -> None:
        pending = [clip for clip in self.items if not set(features).isdisjoint(clip.features)]
        paths = iterate_clip_paths(clip.source.path for clip in pending)
        if directory_count := sum(path.is_dir() for path in paths):
            self.summary.notes.append(
                f"{directory_count:,} clips are frame folders, so their {features[0]} spans "
                f"frames at {self.sampling.folder_fps:g} FPS and not at the video's own rate"
            )

    def get_item_costs(self) -> Sequence[float]:
        """The clip's size approximates its decoding cost, and the mean size its network cost."""
        mean_size = max(1.0, sum(clip.source.size for clip in self.items) / len(self.items))
        return [clip.source.size + mean_size for clip in self.items]

    def record_result(self, index: int, result: ItemResult) -> None:
        path = self.items[index].source.path
        if result.failure:
            self.summary.add_failure(path, result.failure)
            return
        self.summary.stored += 1
        if result.damage:
            self.summary.damaged[path] = result.damage

    def finish(self, store: Location, writers: Mapping[str, FeatureWriter]) -> None:
        for name, path in self.clips.items():
            if path in self.summary.failed:
                self._record_outdated_version(name, path, writers)
        if not self.options.dry_run and (self.items or self.summary.failed):
            record = {"options": asdict(self.options), "features": list(writers)}
            log_run(store, {**record, **vars(self.summary)})

    def _record_outdated_version(
        self, name: str, path: str, writers: Mapping[str, FeatureWriter]
    ) -> None:
        source = self.sources.get(name)
        entries = [writer.entries[name] for writer in writers.values() if name in writer.entries]
        modification_times = [
            e.modified_ns for e in entries if source is None or e.content != source.content
        ]
        if modification_times:
            self.summary.outdated[path] = modification_times
            self.summary.failed[path] += "; the store still holds an earlier version of this clip"


def is_short_clip(source: Source) -> bool:
    return source.size < _SHORT_CLIP_BYTES


def skip_tuning_for_few_rows(
    specs: Sequence[ExtractorSpec], path: ClipPath, sampling: Sampling
) -> Sequence[ExtractorSpec]:
    """Set `skip_tuning` if the clip has too few rows to repay the time that tuning takes."""
    with suppress(ClipError, OSError, av.FFmpegError):  # extraction reports the cause
        if sampling.estimate_row_count(path) <= _MAX_UNTUNED_ROWS:
            return [replace(spec, skip_tuning=True) for spec in specs]
    return specs
