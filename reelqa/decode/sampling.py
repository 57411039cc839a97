"""The public sampling interface: `Sampling` and `sample_frames`."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import KW_ONLY, dataclass
from typing import Any

import av
import numpy as np

from reelqa.decode.clip_kinds import ClipKind, detect_clip_kind
from reelqa.decode.clip_path import ClipLike, ClipPath, to_clip_path
from reelqa.decode.container import get_time_base, open_container, select_video_stream
from reelqa.decode.frame_directories import Numbering, list_frame_files
from reelqa.decode.frame_sampler import ClipReader, FrameSampler, TimedFrames
from reelqa.decode.frames import Frame
from reelqa.decode.sampling_rules import SamplingRule, to_fraction
from reelqa.util.errors import ClipError, ReelqaError
from reelqa.util.prefetch import map_with_prefetch
from reelqa.util.process_resources import get_core_count


@dataclass(frozen=True)
class Sample:
    time_seconds: float
    rgb: np.ndarray
    """(height, width, 3) uint8, upright."""


@dataclass(frozen=True)
class Sampling(SamplingRule):
    """A sampling rule and the options for reading clips.

    These options select the files of a clip. They are covered by each clip's content hash, and so
    are not part of a feature's settings.
    """

    _: KW_ONLY
    folder_pattern: str = "*"
    """A glob that selects the frames in a directory."""
    folder_numbering: Numbering = "consecutive"
    """With `any`, frame numbers may start anywhere and have gaps."""
    stills: bool = False
    """Read only the first frame of an animated image."""

    def get_settings(self) -> dict[str, Any]:
        rule_settings = {"rate": {"fps": self.fps}, "every": {}}.get(
            self.rule, {"count": self.count}
        )
        return {"rule": self.rule, **rule_settings, "folder_fps": self.folder_fps}

    @property
    def row_fps(self) -> float | None:
        return float(self.fps) if self.rule == "rate" and not self.between else None

    def read_timed_frames(
        self,
        path: ClipPath,
        *,
        context_frames: int = 0,
        threads: int = 1,
        tick: Callable[[], None] = lambda: None,
        on_damage: Callable[[str], None] | None = None,
    ) -> TimedFrames:
        """Yield frames in order, each with the times of its rows, which may be empty.

        Args:
            context_frames: The number of frames required on each side of a row's frame. Other
                frames without rows may be omitted.
            threads: The number of cores to decode on.
            tick: A heartbeat, called regularly during reading even if no frame is yielded.
            on_damage: If given, damage after the first frame ends the clip without an error,
                and this is then called with the cause.
        """
        try:
            clip = self._create_reader(path, threads, tick, salvage=on_damage is not None)
            yield from FrameSampler(self, clip, context_frames).read_timed_frames()
        except OSError as error:
            raise ClipError(f"cannot be read: {error.strerror}") from error
        if on_damage and clip.damage:
            on_damage(clip.damage)

    def estimate_row_count(self, path: ClipPath) -> int:
        """Estimate a clip's row count, from its header if it has one."""
        if self.rule in ("inner", "even"):
            return self.count
        if self.rule == "at":
            return len(self.times)
        clip = self._create_reader(path, 1, lambda: None, salvage=False)
        if clip.kind in (ClipKind.VIDEO, ClipKind.GIF):
            frame_count, seconds = _read_header_length(path)
        else:
            ends = [frame.end for frame in clip.read_frames()]
            frame_count, seconds = len(ends), float(ends[-1])
        rows = {
            "rate": seconds * self.fps,
            "every": frame_count,
            "at-most": min(frame_count, self.count),
        }
        return max(1, math.ceil(rows[self.rule]))

    def _create_reader(
        self, path: ClipPath, core_count: int, heartbeat: Callable[[], None], salvage: bool
    ) -> ClipReader:
        kind = detect_clip_kind(path)
        if self.stills and kind in (ClipKind.ANIMATION, ClipKind.GIF):
            kind = ClipKind.STILL
        files: list[ClipPath] = []
        fps = self.fps
        if kind is ClipKind.DIRECTORY:
            files = list_frame_files(path, self.folder_pattern, self.folder_numbering)
            fps = self.folder_fps
        return ClipReader(path, kind, files, to_fraction(fps), core_count, heartbeat, salvage)


def _read_header_length(path: ClipPath) -> tuple[float, float]:
    """Return the frame count and duration in seconds that a video's header declares."""
    with open_container(path) as container:
        video = select_video_stream(container)
        seconds = (container.duration or 0) / av.time_base
        if video.duration:
            seconds = float(video.duration * get_time_base(video))
        return seconds * float(video.guessed_rate or 25), seconds


def sample_frames(
    path: ClipLike,
    fps: float | None = None,
    *,
    count: int | None = None,
    between: tuple[float, float] | None = None,
    folder_fps: float = 3,
    folder_pattern: str = "*",
    folder_numbering: Numbering = "consecutive",
) -> Iterator[Sample]:
    """Yield frames of a video, an animation or a frame directory, with their times.

    `path` may be an s3://, gs:// or az:// URL, of which only the required ranges are fetched.

    Damage raises `ReelqaError` when it is reached, which may be after the last sample. Samples
    that are far apart in a long video are reached by seeking, which misses damage between them.

    Args:
        fps: Sample the frame displayed at each k / fps seconds. The default is 3.
        count: Instead of `fps`, sample the midpoints of this many equal parts.
        between: The start and end, in seconds, of the span to sample.
    """
    if fps is not None and count is not None:
        raise ReelqaError(f"fps and count are mutually exclusive, got {fps=} and {count=}")
    sampling = Sampling(
        "rate" if count is None else "even",
        fps=3 if fps is None else fps,
        count=count or 0,
        folder_fps=folder_fps,
        between=between,
        fills_span=between is not None,
        folder_pattern=folder_pattern,
        folder_numbering=folder_numbering,
    )
    core_count = get_core_count()
    clip = to_clip_path(path)
    try:
        with closing(sampling.read_timed_frames(clip, threads=core_count)) as timed_frames:
            rows = ((frame, times) for frame, times in timed_frames if times)
            if clip.is_dir():
                batches: Iterable[Iterator[Sample]] = map_with_prefetch(
                    _to_samples, rows, core_count
                )
            else:  # a video decoder is already multithreaded
                batches = map(_to_samples, rows)
            for samples in batches:
                yield from samples
    except ClipError as error:
        raise ClipError(f"{path}: {error}") from error


def _to_samples(row: tuple[Frame, list[float]]) -> Iterator[Sample]:
    """Convert the frame eagerly, and lazily give each sample a separate array."""
    frame, times = row
    rgb = frame.rgb()
    last_index = len(times) - 1
    return (
        Sample(time, rgb if index == last_index else rgb.copy()) for index, time in enumerate(times)
    )
