"""Convert frames and text to the inputs of an image-text-to-text model, without its weights."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers.video_utils import VideoMetadata

from reelqa.features import pretrained
from reelqa.features.hub import get_checkpoint_name
from reelqa.features.input_conventions import NO_THINKING, PIXEL_CAP, UNTILED_FRAME
from reelqa.features.segments import FrameBatch
from reelqa.util.component_options import parse_pairs
from reelqa.util.errors import ReelqaError

_PIXEL_CAP_OPTION = "cap_pixels_per_frame"
_MAX_TOKENS_PER_FRAME = 768
"""VIDEO_MAX_TOKEN_NUM in qwen-vl-utils."""
_SIZE_OPTIONS = {"size", "min_pixels", "max_pixels"}
_TICKS_PER_SECOND = 1000
_MAX_RELATIVE_GAP_ERROR = 0.25
_REASONING_TAGS = ("<think>", "</think>")
_PROMPT_SUFFIX_TOKEN_COUNT = 16
_SAMPLING_OPTIONS = {"fps", "num_frames", "min_frames", "max_frames", "do_sample_frames"}
_PROBE_SIZES = ((24, 40), (1080, 1920))
"""(height, width). A lower or upper size limit may affect other clips than the first."""
_MAX_PROBE_FRAME_COUNT = 8


def list_input_conventions(
    directory: Path, *, allows_reasoning: bool, is_frame_untiled: bool = False
) -> tuple[str, ...]:
    """The changes that reelqa makes to the default inputs of the checkpoint in `directory`."""
    processor = pretrained.load_pretrained(transformers.AutoProcessor, directory)
    conventions = []
    if not allows_reasoning and "enable_thinking" in str(processor.chat_template):
        conventions.append(NO_THINKING)
    if _PIXEL_CAP_OPTION in _list_option_names(processor, "video"):
        conventions.append(PIXEL_CAP)
    image_processor = getattr(processor, "image_processor", None)
    if is_frame_untiled and getattr(image_processor, "do_image_splitting", False):
        conventions.append(UNTILED_FRAME)
    return tuple(conventions)


def _list_option_names(processor: Any, modality: str) -> set[str]:
    component = getattr(processor, f"{modality}_processor", None)
    return set(component.valid_kwargs.__annotations__) if component else set()


class ChatFormat:
    def __init__(
        self,
        directory: Path,
        frames_as: str = "video",
        processor_options: Sequence[str] = (),
        input_conventions: Sequence[str] = (),
    ) -> None:
        self.name = get_checkpoint_name(directory)
        self.processor = pretrained.load_pretrained(transformers.AutoProcessor, directory)
        self.tokenizer = self.processor.tokenizer
        config = pretrained.load_pretrained(transformers.AutoConfig, directory).get_text_config()
        self.max_token_count = (
            getattr(config, "max_position_embeddings", None) or self.tokenizer.model_max_length
        )
        self._is_video_requested = frames_as == "video"
        self._caps_pixels = PIXEL_CAP in input_conventions
        self._is_frame_untiled = UNTILED_FRAME in input_conventions
        self._takes_video = frames_as == "video" and hasattr(self.processor, "video_processor")
        self._processor_options = parse_pairs(processor_options, "--processor-options")
        self._require_known_options()
        disables_thinking = NO_THINKING in input_conventions
        self.template_variables = {"enable_thinking": False} if disables_thinking else {}
        self.control_tokens = {
            token_id: str(token)
            for token_id, token in self.tokenizer.added_tokens_decoder.items()
            if token.special
        }
        alternatives = "|".join(map(re.escape, self.control_tokens.values()))
        self._control_pattern = re.compile(alternatives or "(?!)")

    def _require_known_options(self) -> None:
        """A processor only warns about a mistyped option, and then ignores it."""
        known_names = _list_option_names(self.processor, "image")
        known_names |= _list_option_names(self.processor, "video")
        if unknown_names := self._processor_options.keys() - known_names:
            raise ReelqaError(
                f"the processor of {self.name} has no option {', '.join(sorted(unknown_names))}; "
                f"it has {', '.join(sorted(known_names))}"
            )

    def require_effective_options(self, batch: FrameBatch) -> None:
        """Each processor option must change the inputs for `batch`, or for other frame sizes.

        A value that equals the processor's own default is accepted.
        """
        modality = "video" if self.is_video(batch) else "image"
        for name, value in self._processor_options.items():
            option = f"--processor-options {name}={value}"
            if not batch.frames:
                raise ReelqaError(f"{option} has no effect with --blind")
            if name in _SAMPLING_OPTIONS:
                raise ReelqaError(
                    f"{option} has no effect, because reelqa samples the frames; use --frame-count"
                )
            default = getattr(getattr(self.processor, f"{modality}_processor"), name, None)
            if self._get_default_options(batch, modality == "video").get(name, default) == value:
                continue
            if not any(self._has_effect(name, probe) for probe in _iter_probes(batch)):
                raise ReelqaError(
                    f"{option} has no effect on the {modality} inputs of {self.name}; remove it. "
                    "--frame-size limits the resolution, and --frames-as selects video or images"
                )

    def _has_effect(self, option_name: str, batch: FrameBatch) -> bool:
        inputs = self.create_inputs(batch, "")
        try:
            default_inputs = self.create_inputs(batch, "", omitted_option=option_name)
        except ReelqaError:
            return True  # the processor fails without the option
        return inputs.keys() != default_inputs.keys() or not all(
            np.array_equal(inputs[name], default_inputs[name]) for name in inputs
        )

    def escape_control_tokens(self, text: str) -> str:
        """Split any part of a user's `text`, such as <image>, that would be a control token."""
        return self._control_pattern.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    def is_video(self, batch: FrameBatch) -> bool:
        """Whether the frames are passed as one video. Otherwise they are separate images."""
        if not self._takes_video or len(batch.frames) < 2 or batch.texts:
            return False
        return _is_evenly_spaced(batch) or self._labels_video_frames

    @cached_property
    def _labels_video_frames(self) -> bool:
        """Whether the video processor keeps frames separate, and writes each one's time as text."""
        if not self.encodes_video_frames_separately:
            return False
        frames = [np.ones((64, 64, 3), np.uint8)] * 2
        batches = [FrameBatch(frames, 9, (time, 9), is_uniform=False) for time in (1, 3)]
        first, second = (self.create_inputs(batch, "", as_video=True) for batch in batches)
        return first["input_ids"].tolist() != second["input_ids"].tolist()

    @property
    def encodes_video_frames_separately(self) -> bool:
        return getattr(self.processor.video_processor, "temporal_patch_size", None) in (None, 1)

    def _get_default_options(self, batch: FrameBatch, as_video: bool) -> dict[str, Any]:
        """The processor options that --processor-options may override."""
        options: dict[str, Any] = {}
        is_untiled_frame = self._is_frame_untiled and bool(batch.times)  # a still has no times
        is_video_as_images = self._is_video_requested and (
            batch.texts or not batch.is_uniform or is_untiled_frame
        )
        if not (as_video or is_video_as_images):
            return options
        if not as_video and "do_image_splitting" in _list_option_names(self.processor, "image"):
            options["do_image_splitting"] = False  # as for a video's frames
        if not (self._caps_pixels and self._processor_options.get(_PIXEL_CAP_OPTION, True)):
            return options
        if as_video:
            options[_PIXEL_CAP_OPTION] = True
        component = self.processor.video_processor if as_video else self.processor.image_processor
        # Qwen3-VL's video processor applies the limit itself, and its `size` covers all frames.
        is_limited = getattr(component, "max_video_tokens", None) == _MAX_TOKENS_PER_FRAME
        if not (is_limited or _SIZE_OPTIONS & self._processor_options.keys()):
            max_pixels = _MAX_TOKENS_PER_FRAME * (component.patch_size * component.merge_size) ** 2
            options["size"] = {
                "shortest_edge": component.size["shortest_edge"],
                "longest_edge": min(component.size["longest_edge"], max_pixels),
            }
        return options

    def _list_image_content(self, batch: FrameBatch) -> list[dict[str, str]]:
        """The frames, with any interleaved texts, and with their times if those are uneven."""
        texts = list(batch.texts or [""] * (len(batch.frames) + 1))
        if not _is_evenly_spaced(batch):
            for index, seconds in enumerate(batch.times):
                texts[index] += f"\nFrame at {seconds:.1f} s:"
        content = []
        for index, text in enumerate(texts):
            if text:
                content.append({"type": "text", "text": self.escape_control_tokens(text)})
            if index < len(batch.frames):
                content.append({"type": "image"})
        return content

    def create_inputs(
        self,
        batch: FrameBatch,
        text: str,
        omitted_option: str | None = None,
        *,
        as_video: bool = False,
    ) -> dict[str, Any]:
        """`as_video` selects the video processor even where `is_video` does not."""
        frames = batch.frames
        as_video = as_video or self.is_video(batch)
        arguments: dict[str, Any] = {}
        media = []
        if as_video:
            media.append({"type": "video"})
            arguments["videos"] = [[np.stack(frames)]]
            arguments["video_metadata"] = [[_create_video_metadata(batch)]]
            arguments["do_sample_frames"] = False
        elif frames:
            media += self._list_image_content(batch)
            arguments["images"] = [frames]
        if frames:
            arguments["input_data_format"] = "channels_last"
            arguments |= self._get_default_options(batch, as_video)
            for name, value in self._processor_options.items():
                if name != omitted_option:
                    arguments[name] = value
        prompt = self._apply_template(media, self.escape_control_tokens(text))
        if self.tokenizer.bos_token and prompt.startswith(self.tokenizer.bos_token):
            arguments["add_special_tokens"] = False
        try:
            with pretrained.suppress_transformers_logging():
                return dict(self.processor(text=[prompt], return_tensors="pt", **arguments))
        except (ValueError, TypeError) as error:
            cause = pretrained.get_first_line(error)
            raise ReelqaError(f"{self.name} cannot take {len(frames)} frames: {cause}") from error

    def _apply_template(self, media: list[dict[str, str]], text: str) -> str:
        if self.processor.chat_template:
            messages = [{"role": "user", "content": [*media, {"type": "text", "text": text}]}]
            return self.processor.apply_chat_template(
                messages, add_generation_prompt=True, **self.template_variables
            )
        if sum(item["type"] == "image" for item in media) > 1:
            raise ReelqaError(
                f"{self.name} has no chat template, so it takes one image; give --frame-count 1"
            )
        return "".join(item.get("text", "") for item in media) + text

    def encode_text(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def decode_reply(self, prompt_ids: list[int], reply_ids: list[int]) -> str:
        """The reply with its reasoning tags, including one that the chat template opened."""
        visible_ids = [
            token_id
            for token_id in reply_ids
            if self.control_tokens.get(token_id) in (None, *_REASONING_TAGS)
        ]
        reply = self.tokenizer.decode(visible_ids)
        prompt_suffix = self.tokenizer.decode(prompt_ids[-_PROMPT_SUFFIX_TOKEN_COUNT:])
        opening_tag = _REASONING_TAGS[0]
        return opening_tag + reply if prompt_suffix.rstrip().endswith(opening_tag) else reply

    def require_prompt_fits(self, token_count: int, description: str) -> None:
        """`token_count` includes the longest reply."""
        if token_count > self.max_token_count:
            raise ReelqaError(
                f"the prompt for {description} is too long: with its frames and reply it takes "
                f"{token_count:,} tokens, and {self.name} reads {self.max_token_count:,}. Lower "
                "--frame-count or --frame-size, or give less speech"
            )


def _iter_probes(batch: FrameBatch) -> Iterator[FrameBatch]:
    yield batch
    frame_count = min(len(batch.frames), _MAX_PROBE_FRAME_COUNT)
    for size in _PROBE_SIZES:
        frame = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        yield FrameBatch([frame] * frame_count, batch.interval_seconds)


def _is_evenly_spaced(batch: FrameBatch) -> bool:
    """Whether a frame rate describes the times: equal gaps, from the start of the clip."""
    if batch.is_uniform:
        return True
    interval = batch.interval_seconds
    has_equal_gaps = np.allclose(np.diff(batch.times), interval, rtol=_MAX_RELATIVE_GAP_ERROR)
    return has_equal_gaps and batch.times[0] <= interval


def _create_video_metadata(batch: FrameBatch) -> VideoMetadata:
    """Processors derive times from frame indices and a rate.

    Time 0 is the span's start for uniform sampling, and the clip's start for selected frames.
    """
    frame_count = len(batch.frames)
    interval_ticks = max(1, batch.interval_seconds * _TICKS_PER_SECOND)
    if batch.is_uniform:
        ticks = [(index + 0.5) * interval_ticks for index in range(frame_count)]
        duration_seconds = frame_count * batch.interval_seconds
    else:
        ticks = [seconds * _TICKS_PER_SECOND for seconds in batch.times]
        duration_seconds = max(batch.duration_seconds, batch.times[-1])
    height, width, _ = batch.frames[0].shape
    return VideoMetadata(
        total_num_frames=round(frame_count * interval_ticks),
        fps=_TICKS_PER_SECOND,
        width=width,
        height=height,
        duration=round(duration_seconds, 3),
        frames_indices=list(map(round, ticks)),
    )
