"""The part of a generative model's prompt that holds the frames, and its stored form."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from reelqa.features.chat_format import ChatFormat
from reelqa.features.segments import FrameBatch
from reelqa.util.errors import ClipError, ReelqaError

VisionOutputs = Mapping[str, Mapping[str, Any]]
"""By modality and name: tensors, or nested lists of tensors."""

_TEXT_MARKER = "Wherethequestiongoes"
_ENCODER_INTERNALS = ("last_hidden_state", "hidden_states", "attentions")


class UnsupportedPrefixError(ReelqaError):
    """The model cannot reuse the part of its prompt that holds the frames."""


@dataclass(frozen=True)
class PromptPrefix:
    """The part of a prompt that does not depend on its text. Field names are stored keys."""

    head: list[int]
    """The token ids up to the last control token before the text."""
    frame: str
    """That token and all that follows it, with a marker in place of the text."""
    token_types: dict[str, list[int]]
    """The processor's other per-token outputs, for `head` and one token of text."""
    visual: dict[str, Any]
    """The remaining inputs: pixels, and small tensors such as each frame's grid."""
    tower: VisionOutputs = field(default_factory=dict)
    """The vision encoder's outputs, on the CPU. They replace the pixels."""
    frame_times: Sequence[float] = ()
    frame_keys: Sequence[str] = ()
    """If `tower` joins separately encoded frames: the key under which a store holds each."""

    @classmethod
    def from_frames(
        cls, chat_format: ChatFormat, batch: FrameBatch, *, as_video: bool = False
    ) -> "PromptPrefix":
        inputs = chat_format.create_inputs(batch, _TEXT_MARKER, as_video=as_video)
        token_ids = inputs.pop("input_ids")[0].tolist()
        for head_length in range(len(token_ids) - 1, 0, -1):
            if token_ids[head_length - 1] not in chat_format.control_tokens:
                continue
            suffix = chat_format.tokenizer.decode(
                token_ids[head_length - 1 :], clean_up_tokenization_spaces=False
            )
            if _TEXT_MARKER in suffix:
                break
        else:
            raise UnsupportedPrefixError("its prompt has no control token before the question")
        names = [name for name in inputs if name == "attention_mask" or "token_type" in name]
        token_types = {name: inputs.pop(name)[0, : head_length + 1].tolist() for name in names}
        prefix = cls(token_ids[:head_length], suffix, token_types, inputs, {}, batch.times)
        if prefix.encode_prompt(chat_format, _TEXT_MARKER) != token_ids:
            raise UnsupportedPrefixError("its prompt changes when decoded and encoded again")
        return prefix

    def encode_prompt(self, chat_format: ChatFormat, text: str) -> list[int]:
        """A tokenizer never merges across a control token, so the suffix is encoded alone."""
        before, _, after = self.frame.rpartition(_TEXT_MARKER)
        suffix = before + chat_format.escape_control_tokens(text) + after
        return self.head + chat_format.encode_text(suffix)[1:]

    def create_text_inputs(self, token_ids: Sequence[int]) -> dict[str, Any]:
        inputs = {"input_ids": torch.tensor([token_ids])}
        text_length = len(token_ids) - len(self.head)
        for name, types in self.token_types.items():
            inputs[name] = torch.tensor([types[:-1] + types[-1:] * text_length])
        return inputs

    @property
    def pixel_count(self) -> int:
        return sum(value.numel() for name, value in self.visual.items() if _is_pixel_input(name))

    @property
    def token_shape(self) -> tuple[int, int]:
        """The (count, width) of the visual tokens in `tower`."""
        token_count, width = self.to_stored()[0].shape
        return token_count, width

    def replace_pixels(self, vision_outputs: VisionOutputs) -> "PromptPrefix":
        """Return the prefix with `vision_outputs` as its `tower`, and without pixels."""
        if not vision_outputs:
            raise UnsupportedPrefixError("it does not accept precomputed vision encoder outputs")
        tower = {
            modality: {k: _to_cpu(v) for k, v in outputs.items() if k not in _ENCODER_INTERNALS}
            for modality, outputs in vision_outputs.items()
        }
        visual = {name: value for name, value in self.visual.items() if not _is_pixel_input(name)}
        return replace(self, tower=tower, visual=visual)

    def join_frames(self, frames: Sequence["PromptPrefix"], keys: Sequence[str]) -> "PromptPrefix":
        """Replace the pixels with the visual tokens of `frames`, which hold one frame each."""
        tower = tree_map(lambda *tensors: torch.cat(tensors), *(frame.tower for frame in frames))
        return replace(self.replace_pixels(tower), frame_keys=keys)

    def split_frames(self) -> Iterator[tuple[str, "PromptPrefix"]]:
        """The inverse of `join_frames`. Only the `tower` of each frame is filled."""
        for index, key in enumerate(self.frame_keys):
            get_chunk = partial(_get_chunk, index=index, chunk_count=len(self.frame_keys))
            yield key, PromptPrefix([], "", {}, {}, tree_map(get_chunk, self.tower))

    @classmethod
    def from_stored(cls, tokens: Tensor, prompt_json: str) -> "PromptPrefix":
        """The inverse of `to_stored`."""
        offset = 0

        def restore(shapes: Any) -> Any:
            nonlocal offset
            if isinstance(shapes, list):
                return [restore(item) for item in shapes]
            start = offset
            offset += math.prod(shapes["shape"][:-1])
            return tokens[start:offset].reshape(shapes["shape"])

        fields = json.loads(prompt_json)
        fields["visual"] = {name: torch.tensor(value) for name, value in fields["visual"].items()}
        for outputs in fields["tower"].values():
            for name, shapes in outputs.items():
                outputs[name] = restore(shapes)
        return cls(**fields)

    def to_stored(self) -> tuple[Tensor, str]:
        """Return `tower` as one (tokens, width) tensor, and the other fields as JSON."""
        tensors: list[Tensor] = []

        def flatten(value: Any) -> Any:
            if isinstance(value, list):
                return [flatten(item) for item in value]
            tensors.append(value.flatten(0, -2))
            return {"shape": list(value.shape)}

        tower = {
            modality: {name: flatten(value) for name, value in outputs.items()}
            for modality, outputs in self.tower.items()
        }
        if len(widths := {tensor.shape[1] for tensor in tensors}) != 1:
            raise UnsupportedPrefixError(f"its vision encoder's outputs have the widths {widths}")
        visual = {}
        for name, value in self.visual.items():
            try:
                visual[name] = torch.as_tensor(value).tolist()
            except (TypeError, ValueError, RuntimeError) as error:
                raise UnsupportedPrefixError(f"its input {name} is not a tensor") from error
        tokens = torch.cat(tensors)
        if not tokens.isfinite().all():
            raise ClipError("the visual tokens are not finite; try --precision float32")
        return tokens, json.dumps(vars(self) | {"tower": tower, "visual": visual})


def _is_pixel_input(name: str) -> bool:
    return name.startswith("pixel_") or name == "image_patches"


def _get_chunk(tensor: Tensor, index: int, chunk_count: int) -> Tensor:
    return tensor.chunk(chunk_count)[index]


def _to_cpu(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim > 1:
        return value.cpu()
    if isinstance(value, list | tuple):
        return [_to_cpu(item) for item in value]
    raise UnsupportedPrefixError(f"its vision encoder returns {value!r:.40}")
