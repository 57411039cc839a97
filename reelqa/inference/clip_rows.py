"""The image-text rows of the raw clip that `ask` selects frames from."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from reelqa.decode import Sampling
from reelqa.extract import ExtractOptions, extract
from reelqa.extract.clips import has_source_changed
from reelqa.extract.from_metadata import (
    extract_clip_from_metadata,
    load_recorded_specs,
    release_networks,
)
from reelqa.inference.frame_selection import SelectionInputs
from reelqa.inference.joint_space import (
    DEFAULT_FEATURE,
    choose_joint_feature_name,
    find_joint_feature,
    is_joint_record,
    is_too_sparse,
)
from reelqa.inference.video_input import VideoInput
from reelqa.runs.zero_shot_options import DEFAULT_FRAME_COUNT, AnswerOptions
from reelqa.store import Feature, open_store
from reelqa.store.locking import is_store
from reelqa.util.errors import ClipError, ReelqaError

logger = logging.getLogger(__name__)


class ClipSelectionInputs(SelectionInputs):
    """Computes the rows on first use, in `video.store` or else in memory."""

    def __init__(self, video: VideoInput, options: AnswerOptions) -> None:
        store = open_store(video.store) if video.store and is_store(video.store) else None
        frame_count = options.frame_count or DEFAULT_FRAME_COUNT
        stored_rows = find_joint_feature(store, frame_count=frame_count)
        if stored_rows and is_too_sparse(stored_rows, frame_count):
            stored_rows = None
        super().__init__(store, stored_rows, video.selection.weights)
        self._video = video
        self._directory_fps = options.effective_folder_fps

    @cached_property
    def joint_feature(self) -> Feature:
        video = self._video
        name, record = self._select_record()
        if self._is_stored(name, record):
            assert self.store
            return self.store[name]
        logger.info("Computing the image-text rows of %s", video.video)
        moved = {name: self.moved_weights} if self.moved_weights else {}
        try:
            if video.store is None:
                records = {name: record}
                features = extract_clip_from_metadata(
                    video.video, records, span=video.span, moved=moved, trust_code=video.trust_code
                )
                return features[name]
            summary = extract(
                video.video,
                video.store,
                ExtractOptions(recipe="modern", workers=0),
                stages=load_recorded_specs({name: record}, moved, trust_code=video.trust_code),
                sampling=Sampling(**record["settings"]["sampling"]),
            )
        finally:
            release_networks()
        for path, cause in summary.failed.items():
            raise ClipError(f"{path}: {cause}")
        return open_store(video.store)[name]

    def _select_record(self) -> tuple[str, Mapping[str, Any]]:
        """The name and record of the run's rows, the store's, or else the `modern` recipe's."""
        if run_feature := self._video.selection.run_feature:
            return run_feature
        if self.stored_rows:
            return self.stored_rows.name, self.stored_rows.record
        options = ExtractOptions(
            recipe="modern",
            features=(DEFAULT_FEATURE,),
            frames_weights=self.moved_weights,
            folder_fps=self._directory_fps,
        )
        (spec,) = options.resolve()
        sampling = options.get_sampling().get_settings()
        settings = {"sampling": sampling, **spec.get_settings(DEFAULT_FEATURE)}
        record = {"settings": settings, "provenance": spec.get_provenance()}
        if not is_joint_record(record):
            raise ReelqaError(f"{self.moved_weights} is not an image-text model such as SigLIP")
        return choose_joint_feature_name(self.store), record

    def _is_stored(self, name: str, record: Mapping[str, Any]) -> bool:
        """Checked without a lock, so that a read-only store can be used."""
        if self.store is None or name not in self.store:
            return False
        feature = self.store[name]
        clip = self._video.get_clip_name()
        if clip not in feature or feature.settings != record["settings"]:
            return False
        return not has_source_changed(feature.entry(clip).source, self._video.get_clip_path())
