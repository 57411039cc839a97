"""Get each segment's prompt prefix from a store, or by decoding and encoding its frames."""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from reelqa.features import pretrained
from reelqa.features.prompt_prefix import PromptPrefix
from reelqa.features.segments import SPAN_SEPARATOR, VISUAL_TOKENS, FrameBatch, VideoSegment
from reelqa.features.visual_tokens import PROMPTS, VisualTokenExtractor, VisualTokenStore
from reelqa.inference.segment_sources import read_segment_frames
from reelqa.runs.zero_shot_options import DEFAULT_FRAME_COUNT, AnswerOptions
from reelqa.util.process_resources import get_core_count

FrameReader = Callable[[], FrameBatch]

_MAX_RECENT_FRAME_COUNT = 256
_MAX_PREFETCHED_FRAME_COUNT = 128
_MAX_PREFETCHED_SEGMENT_COUNT = 8


class PrefixLoader:
    def __init__(self, extractor: VisualTokenExtractor, options: AnswerOptions) -> None:
        self.extractor = extractor
        self._options = options
        self.token_store: VisualTokenStore | None = None
        self._last_encoded: tuple[VideoSegment, PromptPrefix] | None = None
        self._recent_frames: OrderedDict[str, PromptPrefix] = OrderedDict()
        self._executor: ThreadPoolExecutor | None = None
        self._upcoming: deque[VideoSegment] = deque()
        self._prefetched: dict[VideoSegment, Future[tuple[FrameBatch, PromptPrefix]]] = {}
        frame_count = options.frame_count or DEFAULT_FRAME_COUNT
        self._prefetch_count = min(
            get_core_count(),
            _MAX_PREFETCHED_SEGMENT_COUNT,
            max(1, _MAX_PREFETCHED_FRAME_COUNT // frame_count),
        )

    def is_stored(self, segment: VideoSegment) -> bool:
        return self.token_store is not None and segment in self.token_store

    @contextmanager
    def prefetch(self, segments: Iterable[VideoSegment]) -> Iterator[None]:
        """Decode and preprocess on threads the `segments` that are about to be loaded, in order."""
        unique_segments = dict.fromkeys(segments)
        self._upcoming = deque(s for s in unique_segments if s.source and not self.is_stored(s))
        executor = self._executor = ThreadPoolExecutor(self._prefetch_count, "reelqa-prefetch")
        # The log level is global, so a thread must not be the one that restores it.
        with pretrained.suppress_transformers_logging():
            try:
                self._submit_upcoming()
                yield
            finally:
                executor.shutdown(cancel_futures=True)
                self._upcoming.clear()
                self._prefetched.clear()

    def _submit_upcoming(self) -> None:
        while self._executor and self._upcoming and len(self._prefetched) < self._prefetch_count:
            segment = self._upcoming.popleft()
            read_frames = partial(read_segment_frames, segment, self._options)
            self._prefetched[segment] = self._executor.submit(self._prepare, read_frames)

    def _prepare(self, read_frames: FrameReader) -> tuple[FrameBatch, PromptPrefix]:
        batch = read_frames()
        return batch, self.extractor.prepare(batch)

    def _pop_prefetched(
        self, segment: VideoSegment
    ) -> Future[tuple[FrameBatch, PromptPrefix]] | None:
        future = self._prefetched.pop(segment, None)
        self._submit_upcoming()
        return future

    def load_pixels(self, segment: VideoSegment, read_frames: FrameReader) -> PromptPrefix:
        """The prefix with its pixels, for a model that takes no precomputed visual tokens."""
        future = self._pop_prefetched(segment)
        _, prefix = future.result() if future else self._prepare(read_frames)
        return prefix

    def load_tokens(self, segment: VideoSegment, read_frames: FrameReader) -> PromptPrefix:
        """The prefix with its visual tokens, which are added to `token_store` if it is writable."""
        future = self._pop_prefetched(segment)
        token_store = self.token_store
        if token_store and segment in token_store:
            return token_store.read(segment)
        if self._last_encoded is None or self._last_encoded[0] != replace(segment, speech=""):
            batch, prefix = future.result() if future else self._prepare(read_frames)
            self.cache_tokens(segment, self._encode_segment(segment, batch, prefix))
        assert self._last_encoded
        prefix = self._last_encoded[1]
        if token_store and token_store.is_writable:
            token_store.write(segment, prefix)
        return prefix

    def _encode_segment(
        self, segment: VideoSegment, batch: FrameBatch, prefix: PromptPrefix
    ) -> PromptPrefix:
        """Selected frames recur, so they are encoded one at a time if the model allows it."""
        chat_format = self.extractor.model.format
        as_video = chat_format.is_video(batch)
        if batch.is_uniform or (as_video and not chat_format.encodes_video_frames_separately):
            return self._encode_pixels(prefix)
        keys = []
        frames = []
        for pixels in batch.frames:
            digest = hashlib.sha256(f"{as_video} {pixels.shape}".encode() + pixels.tobytes())
            key = f"{segment.clip}{SPAN_SEPARATOR}frame-{digest.hexdigest()[:32]}"
            frame = self._recent_frames.pop(key, None)
            if frame is None and self.token_store:
                frame = self.token_store.find_frame(key)
            if frame is None:
                single_batch = FrameBatch([pixels], times=(0,), is_uniform=False)
                frame = PromptPrefix.from_frames(chat_format, single_batch, as_video=as_video)
                if frame.pixel_count * len(batch.frames) != prefix.pixel_count:
                    return self._encode_pixels(prefix)  # a frame's size depends on their count
                frame = self._encode_pixels(frame)
            self._recent_frames[key] = frame
            if len(self._recent_frames) > _MAX_RECENT_FRAME_COUNT:
                self._recent_frames.popitem(last=False)
            keys.append(key)
            frames.append(frame)
        return prefix.join_frames(frames, keys)

    def _encode_pixels(self, prefix: PromptPrefix) -> PromptPrefix:
        computed = self.extractor.compute([prefix])
        return PromptPrefix.from_stored(computed[VISUAL_TOKENS][0], computed[PROMPTS][0])

    def cache_tokens(self, segment: VideoSegment, prefix: PromptPrefix) -> None:
        """Keep `prefix` as a store would return it, so that a store never changes an answer."""
        restored = PromptPrefix.from_stored(*prefix.to_stored())
        self._last_encoded = replace(segment, speech=""), restored
