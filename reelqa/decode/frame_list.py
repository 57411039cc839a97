"""Count a clip's frames, and look up the times of some of them by index."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import av

from reelqa.decode.clip_kinds import ClipKind, detect_clip_kind
from reelqa.decode.clip_path import ClipPath
from reelqa.decode.container import open_container
from reelqa.decode.frames import FastPathError
from reelqa.decode.index import VideoIndex
from reelqa.decode.sampling import Sampling


class IndexedFrames(NamedTuple):
    indices: Sequence[int]
    times: Sequence[float]
    """When each frame starts, in seconds."""
    fps: float
    """The clip's average frame rate."""


def select_frames_by_index(
    path: ClipPath, sampling: Sampling, select_indices: Callable[[int, float], Sequence[int]]
) -> IndexedFrames:
    """`select_indices` gets the frame count and the rate. Only an unindexed clip is decoded.

    `sampling` has the rule "every", and says how to read a frame directory.
    """
    if detect_clip_kind(path) is ClipKind.VIDEO:
        with suppress(FastPathError, av.FFmpegError), open_container(path) as container:
            index = VideoIndex(path, container, lambda: None)
            frame_count = index.count_frames()
            fps = float(index.stream.average_rate or frame_count / index.duration_seconds)
            indices = select_indices(frame_count, fps)
            times = [max(0.0, float(time)) for time in index.get_frame_start_times(indices)]
            return IndexedFrames(indices, times, fps)
    intervals = [(frame.start, frame.end) for frame, _ in sampling.read_timed_frames(path)]
    fps = float(len(intervals) / (intervals[-1][1] - intervals[0][0]))
    indices = select_indices(len(intervals), fps)
    return IndexedFrames(indices, [float(intervals[index][0]) for index in indices], fps)
