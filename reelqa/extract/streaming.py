"""Decode a clip once, and prepare and batch the inputs of every extractor."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from reelqa.decode import Sampling
from reelqa.decode.clip_path import ClipPath
from reelqa.features import Extractor, Window
from reelqa.util.errors import ClipError
from reelqa.util.prefetch import map_with_prefetch

Timeline = Iterable[tuple[Callable[[], Any], list[float]]]
"""For each frame, a function that gives its pixels, and the times of the rows that show it."""


class ExtractorInput(NamedTuple):
    """One input of one network."""

    network: int
    time: float
    prepared: Any


class _LazyValue:
    """Like `functools.cache`, but it releases the function and its full-size frame after a call."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function: Callable[[], Any] | None = function
        self._result: Any = None
        self._lock = threading.Lock()

    def __call__(self) -> Any:
        with self._lock:
            if self._function:
                self._result = self._function()
                self._function = None
        return self._result


class _WindowBuffer:
    """Delays each row until the last frame of its window has been decoded."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.length = window.before + window.after
        self.frames: deque[_LazyValue] = deque(maxlen=self.length)
        self.pending_rows: deque[tuple[int, float]] = deque()
        self.frame_count = 0

    def push(self, prepared: _LazyValue, times: list[float]) -> Iterator[tuple[float, Any]]:
        self.pending_rows.extend((self.frame_count, time) for time in times)
        self.frames.append(prepared)
        self.frame_count += 1
        while (
            self.pending_rows
            and self._get_first_index(self.pending_rows[0][0]) + self.length <= self.frame_count
        ):
            yield self._release()

    def flush(self) -> Iterator[tuple[float, Any]]:
        while self.pending_rows:
            yield self._release()

    def _get_first_index(self, center_index: int) -> int:
        first = center_index - self.window.before
        return max(0, first) if self.window.shift_inside else first

    def _release(self) -> tuple[float, list[_LazyValue]]:
        center_index, time = self.pending_rows.popleft()
        first = self._get_first_index(center_index)
        if self.window.shift_inside:
            first = max(0, min(first, self.frame_count - self.length))
        oldest = self.frame_count - len(self.frames)
        indices = range(first, first + self.length, self.window.stride)
        clamped = [min(max(index, 0), self.frame_count - 1) for index in indices]
        return time, [self.frames[index - oldest] for index in clamped]


def read_extractor_inputs(
    path: ClipPath,
    sampling: Sampling,
    networks: Mapping[int, Extractor],
    *,
    threads: int = 1,
    heartbeat: Callable[[], None] = lambda: None,
    on_damage: Callable[[str], None] | None = None,
) -> Generator[ExtractorInput, None, None]:
    """Each network's inputs in order of time. With `on_damage`, damage only ends them early."""
    visual = {key: network for key, network in networks.items() if network.source != "sound"}
    if visual:
        windows = [network.window for network in visual.values() if network.window]
        context = max((window.before + window.after for window in windows), default=0)
        timeline = sampling.read_timed_frames(
            path, context_frames=context, threads=threads, tick=heartbeat, on_damage=on_damage
        )
        with closing(timeline):
            frames = ((frame.rgb, times) for frame, times in timeline)
            yield from prepare_frame_inputs(frames, visual, threads, heartbeat)
    for key in networks.keys() - visual.keys():
        try:
            for time, prepared in networks[key].listen(path):
                yield ExtractorInput(key, time, prepared)
        except ClipError as error:
            if on_damage is None:
                raise
            on_damage(str(error))


def prepare_frame_inputs(
    timeline: Timeline,
    networks: Mapping[int, Extractor],
    threads: int = 1,
    heartbeat: Callable[[], None] = lambda: None,
) -> Iterator[ExtractorInput]:
    """Frames are converted and prepared on `threads` threads, and only if some row needs them."""
    planned = _plan_inputs(timeline, networks, heartbeat)
    return (
        map_with_prefetch(_materialize, planned, threads)
        if threads > 1
        else map(_materialize, planned)
    )


def _materialize(item: ExtractorInput) -> ExtractorInput:
    if isinstance(item.prepared, list):
        return item._replace(prepared=[frame() for frame in item.prepared])
    return item._replace(prepared=item.prepared())


def _plan_inputs(
    timeline: Timeline, networks: Mapping[int, Extractor], heartbeat: Callable[[], None]
) -> Iterator[ExtractorInput]:
    windows = {
        key: _WindowBuffer(network.window) for key, network in networks.items() if network.window
    }
    for convert, times in timeline:
        heartbeat()
        if not times and not windows:
            continue
        rgb = _LazyValue(convert)
        for key, network in networks.items():
            prepared = _LazyValue(partial(_prepare, network, rgb))
            if key in windows:
                yield from (ExtractorInput(key, *row) for row in windows[key].push(prepared, times))
            else:
                yield from (ExtractorInput(key, time, prepared) for time in times)
    for key, window in windows.items():
        yield from (ExtractorInput(key, *row) for row in window.flush())


def _prepare(network: Extractor, rgb: _LazyValue) -> Any:
    return network.prepare(rgb())


def get_batch_size(network: Extractor) -> int:
    """Audio is not batched: a chunk gives any number of rows, so they could not be split."""
    return 1 if network.source == "sound" else network.batch_rows


def iterate_input_batches(
    inputs: Iterable[ExtractorInput], networks: Mapping[int, Extractor]
) -> Iterator[tuple[int, list[ExtractorInput]]]:
    """Yield (network index, batch) as each batch fills, and the partial batches last."""
    queues: dict[int, list[ExtractorInput]] = {}
    for item in inputs:
        queue = queues.setdefault(item.network, [])
        queue.append(item)
        if len(queue) == get_batch_size(networks[item.network]):
            yield item.network, queues.pop(item.network)
    yield from queues.items()
