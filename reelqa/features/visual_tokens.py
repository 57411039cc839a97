"""Visual tokens: a generative model's vision encoder outputs for one segment of a clip.

A segment's tokens are the rows of one feature, and the rest of its prompt prefix is one JSON
string in a second. Neither has times, so training never takes them for streams. Selected frames
recur between segments, so each has an entry of its own, which the segments' prompts name.
"""

import json
import logging
import math
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from reelqa.features.chat_format import ChatFormat
from reelqa.features.chat_model import ChatModel
from reelqa.features.extractor import Extractor
from reelqa.features.prompt_prefix import PromptPrefix
from reelqa.features.segments import VISUAL_TOKENS, FrameBatch, VideoSegment
from reelqa.features.weights import Weights
from reelqa.store import (
    Destination,
    Feature,
    Layout,
    PartWriter,
    Source,
    string_rows,
    write_feature,
)
from reelqa.store.zarr_format import METADATA_FILE
from reelqa.util.errors import ReelqaError
from reelqa.util.files import hash_json, normalize_json
from reelqa.util.object_storage import Location
from reelqa.util.progress import format_bytes

logger = logging.getLogger(__name__)

PROMPTS = "prompts"

_STORED_DTYPES = {"float32": "float32", "float16": "float16", "bfloat16": "uint16"}


class VisualTokenExtractor(Extractor):
    """One input is all the sampled frames of a segment, and gives any number of rows."""

    source = "windows"
    outputs = (VISUAL_TOKENS, PROMPTS)
    implied: ClassVar[Mapping[str, Any]] = {
        "precision": "float32",
        "frames_as": "video",
        "frame_size": None,
        "folder_fps": 3,
        "processor_options": (),
    }

    def __init__(self, weights: Path, *, chat_format: ChatFormat, precision: str) -> None:
        self.model = ChatModel(weights, chat_format, precision)

    def prepare(self, batch: FrameBatch, /) -> PromptPrefix:
        return PromptPrefix.from_frames(self.model.format, batch)

    def compute(self, prefixes: Sequence[PromptPrefix], /) -> dict[str, list[Any]]:
        computed: dict[str, list[Any]] = {VISUAL_TOKENS: [], PROMPTS: []}
        for prefix in prefixes:
            token_ids = prefix.encode_prompt(self.model.format, "")
            with self.model.capture_vision_outputs(stop=True) as vision_outputs:
                self.model.generate(self.model.create_plain_inputs(prefix, token_ids), 1)
            tokens, prompt_json = prefix.replace_pixels(vision_outputs).to_stored()
            computed[VISUAL_TOKENS].append(tokens)
            computed[PROMPTS].append(prompt_json)
        return computed


def _count_distinct_segments(segments: Collection[VideoSegment]) -> float:
    """A selected frame counts once, as its share of a segment."""
    shares: dict[object, float] = {}
    for segment in segments:
        if times := segment.frame_times:
            shares |= {(segment.clip, seconds): 1 / len(times) for seconds in times}
        else:
            shares[segment.key] = 1
    return sum(shares.values())


def _to_array(tokens: Tensor, dtype: str) -> np.ndarray:
    """Zarr has no bfloat16, so a uint16 array holds its bit patterns."""
    if dtype == "uint16":
        return tokens.bfloat16().view(torch.uint16).numpy()
    return tokens.to(getattr(torch, dtype)).numpy()


def _to_tensor(array: np.ndarray) -> Tensor:
    tokens = torch.tensor(array)
    return tokens.view(torch.bfloat16) if tokens.dtype == torch.uint16 else tokens


class VisualTokenStore:
    """A store's two features for one model and one way of sampling and processing frames."""

    def __init__(
        self,
        store: Location,
        weights: Weights,
        options: Mapping[str, Any],
        input_conventions: Sequence[str] = (),
    ) -> None:
        """`options` holds `frame_count` and the extractor's `implied` settings."""
        self._store = store
        self._weights = weights
        self._parts: list[PartWriter] = []
        self._dtype = _STORED_DTYPES[options["precision"]]
        settings = VisualTokenExtractor.identity(VISUAL_TOKENS, options)
        settings |= {"version": VisualTokenExtractor.version, "weights": weights.sha256}
        if input_conventions:  # the stored prompts depend on them
            settings["input_conventions"] = input_conventions
        self._settings = normalize_json(settings)
        name = f"tokens-{hash_json(self._settings)[:8]}"  # a store may hold many models' tokens
        self._names = {VISUAL_TOKENS: name, PROMPTS: f"{name}-{PROMPTS}"}

    @cached_property
    def _features(self) -> list[Feature]:
        """Both features, or an empty list if no run has stored any."""
        directories = [self._store / name for name in self._names.values()]
        if not all((directory / METADATA_FILE).exists() for directory in directories):
            return []
        return [Feature(directory) for directory in directories]

    def __contains__(self, segment: VideoSegment) -> bool:
        """Another dataset may have another clip of the same name, so the content must match."""
        assert segment.source
        for feature in self._features:
            entry = feature.catalog.entries.get(segment.key)
            if entry is None or entry.content != segment.source.content:
                return False
        return bool(self._features)

    def _has_key(self, key: str) -> bool:
        return bool(self._features) and all(key in each.catalog.entries for each in self._features)

    def read(self, segment: VideoSegment) -> PromptPrefix:
        prefix = self._read_entry(segment.key)
        if not prefix.frame_keys:
            return prefix
        return prefix.join_frames(list(map(self._read_entry, prefix.frame_keys)), prefix.frame_keys)

    def find_frame(self, key: str) -> PromptPrefix | None:
        return self._read_entry(key) if self._has_key(key) else None

    def _read_entry(self, key: str) -> PromptPrefix:
        tokens, prompts = self._features
        return PromptPrefix.from_stored(_to_tensor(tokens.values(key)), prompts.values(key)[0])

    def read_prefix_length(self, segment: VideoSegment, chat_format: ChatFormat) -> int:
        """The token count of a prompt with no text. The visual tokens are not read."""
        _, prompts = self._features
        fields = json.loads(prompts.values(segment.key)[0])
        return len(PromptPrefix(**fields).encode_prompt(chat_format, ""))

    def write(self, segment: VideoSegment, prefix: PromptPrefix) -> None:
        assert segment.source
        for key, frame in prefix.split_frames():
            if not self._has_key(key):
                self._write_entry(key, segment.source, *frame.to_stored())
        tokens, prompt_json = prefix.to_stored()
        if prefix.frame_keys:
            tokens, prompt_json = tokens[:0], json.dumps(json.loads(prompt_json) | {"tower": {}})
        self._write_entry(segment.key, segment.source, tokens, prompt_json)

    def _write_entry(self, key: str, source: Source, tokens: Tensor, prompt_json: str) -> None:
        token_part, prompt_part = self._parts
        if key in token_part.entries:  # from an earlier batch of the same task
            return
        dtype = token_part.destination.layout.columns["values"].dtype
        token_part.append({"values": _to_array(tokens, dtype)})
        prompt_part.append(string_rows([prompt_json]))
        for part in self._parts:
            part.commit(key, source)

    @property
    def is_writable(self) -> bool:
        return bool(self._parts)

    @contextmanager
    def lock_features(
        self, token_shape: tuple[int, int], missing: Collection[VideoSegment]
    ) -> Iterator[list[Destination]]:
        """Lock both features for one run, and yield the destinations of its workers.

        `token_shape` is one segment's (count, width), from which the disk space is estimated.
        """
        self._require_disk_space(token_shape, missing)
        with ExitStack() as stack:
            destinations = []
            layouts = {
                VISUAL_TOKENS: Layout.dense(token_shape[1], dtype=self._dtype, timed=False),
                PROMPTS: replace(Layout.strings(), timed=False),
            }
            for output, layout in layouts.items():
                name = self._names[output]
                writer = stack.enter_context(write_feature(self._store, name, self._settings))
                provenance = {"weights": self._weights.to_record()}
                # An existing feature may hold half-precision tokens as float32.
                destinations.append(writer.destination(writer.layout or layout, provenance))
            yield destinations

    def _require_disk_space(
        self, token_shape: tuple[int, int], segments: Collection[VideoSegment]
    ) -> None:
        segment_bytes = math.prod(token_shape) * np.dtype(self._dtype).itemsize
        required_bytes = _count_distinct_segments(segments) * segment_bytes
        estimate = (
            f"visual tokens of {len(segments):,} segments need about "
            f"{format_bytes(required_bytes)} in {self._store}"
        )
        if isinstance(self._store, Path):  # object storage has no such limit
            directories = (self._store.absolute(), *self._store.absolute().parents)
            free_bytes = shutil.disk_usage(next(filter(Path.exists, directories))).free
            if required_bytes > free_bytes:
                raise ReelqaError(
                    f"the {estimate}, and {format_bytes(free_bytes)} is free; use another --store, "
                    "or lower --frame-count or --frame-size"
                )
        logger.info("The %s", estimate)

    @contextmanager
    def open_parts(self, destinations: Sequence[Destination]) -> Iterator[None]:
        """Allow `write` within the block, and publish its rows on exit."""
        with ExitStack() as stack:
            self._parts = [stack.enter_context(PartWriter(each)) for each in destinations]
            stack.callback(self._parts.clear)
            yield
