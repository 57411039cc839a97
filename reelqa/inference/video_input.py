"""The raw clip that `ask` is given, with its span, subtitles and proposals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from reelqa.datasets.subtitles import Cue, read_cues
from reelqa.decode import sample_frames
from reelqa.decode.captions import embedded_captions
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import Location


@dataclass(frozen=True)
class SelectionSettings:
    """How the frames of a raw clip are selected."""

    selector: str = "uniform"
    """A value of --frame-selection, whose code is trusted."""
    weights: str | None = None
    """The image-text model, or where the one that a run or a store names is now."""
    run_feature: tuple[str, Mapping[str, Any]] | None = None
    """The name and record of a run's image-text rows, which are computed again for the clip."""


@dataclass(frozen=True)
class VideoInput:
    video: Location
    span: tuple[float, float] | None = None
    subtitles: Path | None = None
    encoding: str = "utf-8"
    boxes: Sequence[Sequence[float]] = ()
    transcribe: bool = False
    moved_extractors: Mapping[str, str] = field(default_factory=dict)
    """By feature name: the new location of its checkpoint or of its extractor's code."""
    trust_code: bool = False
    selection: SelectionSettings = field(default_factory=SelectionSettings)
    store: Location | None = None
    """Where the clip's image-text rows are read and kept."""

    def __post_init__(self) -> None:
        if self.span and not 0 <= self.span[0] <= self.span[1] < math.inf:
            start, end = self.span
            raise ReelqaError(f"--span takes a start and a later end, got {start} and {end}")

    @cached_property
    def _name_and_path(self) -> tuple[str, str]:
        from reelqa.extract.clips import find_clips  # not imported for training

        clips = find_clips([self.video])
        if len(clips) > 1:
            raise ReelqaError(f"{self.video} holds {len(clips):,} clips; name one")
        return next(iter(clips.items()))

    def get_clip_name(self) -> str:
        return self._name_and_path[0]

    def get_clip_path(self) -> str:
        """`video` itself, unless that is a directory which contains the clip."""
        return self._name_and_path[1]

    def require_span_inside(self, directory_fps: float) -> None:
        """Only the decoder knows the clip's duration, whichever streams a model reads."""
        path = self.get_clip_path()
        if self.span:
            list(sample_frames(path, count=1, between=self.span, folder_fps=directory_fps))

    def read_subtitles(self, run_directory: Path | str) -> list[Cue]:
        """Read `subtitles`, or else the clip's subtitle track, for a run that needs either."""
        if self.subtitles:
            return read_cues(self.subtitles, self.encoding)
        captions = embedded_captions(self.get_clip_path())
        if captions is None:
            raise ReelqaError(f"{run_directory} reads subtitles; give the clip's with --subtitles")
        return [Cue(line.start_seconds, line.end_seconds, line.text) for line in captions]
