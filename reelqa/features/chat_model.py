"""An image-text-to-text model of transformers: its loading, and one call of `generate`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map
from transformers.modeling_outputs import BaseModelOutputWithPooling

from reelqa import accel
from reelqa.datasets.reply_parser import strip_reasoning
from reelqa.features import pretrained
from reelqa.features.chat_format import ChatFormat
from reelqa.features.model_memory import select_device_options
from reelqa.features.prompt_prefix import PromptPrefix, UnsupportedPrefixError
from reelqa.util.errors import Failure, ReelqaError

VISION_OUTPUTS_ARGUMENT = "mm_encoder_outputs"
"""The argument by which a model takes its vision encoder's outputs instead of pixels."""

# With one key-value head, keys and values are stride-0 expansions. Given those and a mask, the
# memory-efficient kernel of torch 2.11 returns wrong values for 65, 129, ... query tokens.
_SINGLE_HEAD_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


class NanLogitsError(ReelqaError):
    pass


class _ForwardInterrupt(Exception):
    """Ends `generate` before the language model runs."""


@dataclass(frozen=True)
class Generation:
    text: str
    """The reply without its reasoning."""
    first_logits: Tensor
    """(vocabulary,) float32: the logits of the reply's first token."""
    is_only_reasoning: bool
    is_truncated: bool
    """Whether the reply reached its token limit before an end-of-sequence token."""
    cache: Any = None


class ChatModel:
    def __init__(self, directory: Path, chat_format: ChatFormat, precision: str) -> None:
        self.format = chat_format
        self.device = accel.default_device()
        self.dtype = getattr(torch, precision)
        self.network = pretrained.load_model(
            transformers.AutoModelForImageTextToText,
            directory,
            dtype=self.dtype,
            **select_device_options(directory, precision),
        )
        self.text_config = self.network.config.get_text_config()

    @cached_property
    def stop_token_ids(self) -> set[int]:
        token_ids = self.network.generation_config.eos_token_id
        return {token_ids} if isinstance(token_ids, int) else set(token_ids or ())

    def attention_context(self) -> AbstractContextManager[None]:
        """Disable the attention kernels that are wrong for this model."""
        has_one_kv_head = getattr(self.text_config, "num_key_value_heads", None) == 1
        return sdpa_kernel(_SINGLE_HEAD_BACKENDS) if has_one_kv_head else nullcontext()

    def create_plain_inputs(self, prefix: PromptPrefix, token_ids: Sequence[int]) -> dict[str, Any]:
        """The network's arguments, on its device, for `token_ids` that start with `prefix`."""
        inputs = tree_map(self.to_device, prefix.create_text_inputs(token_ids) | prefix.visual)
        for modality, outputs in prefix.tower.items():
            model_output = BaseModelOutputWithPooling()
            for name, value in outputs.items():
                model_output[name] = tree_map(self.to_device, value)
            inputs.setdefault(VISION_OUTPUTS_ARGUMENT, {})[modality] = model_output
        return inputs

    @torch.no_grad()
    def generate(self, inputs: Mapping[str, Any], max_new_tokens: int) -> Generation:
        """Decode greedily, whatever sampling the checkpoint's generation config asks for."""
        device_inputs = {name: self.to_device(value) for name, value in inputs.items()}
        with self.attention_context(), pretrained.suppress_transformers_logging():
            output = self.network.generate(
                **device_inputs,
                max_new_tokens=max_new_tokens,
                do_sample=False,
                num_beams=1,
                use_cache=True,
                cache_implementation=None,
                output_logits=True,
                return_dict_in_generate=True,
            )
        prompt_ids = inputs["input_ids"][0].tolist()
        reply_ids = output.sequences[0, -len(output.logits) :].tolist()
        first_logits = output.logits[0][0].float().cpu()
        return self.create_generation(prompt_ids, reply_ids, first_logits, output.get("cache"))

    def create_generation(
        self, prompt_ids: list[int], reply_ids: list[int], first_logits: Tensor, cache: Any = None
    ) -> Generation:
        if first_logits.isnan().any():
            raise NanLogitsError(f"{self.format.name} gave NaN; try --precision float32")
        reply = self.format.decode_reply(prompt_ids, reply_ids)
        text = strip_reasoning(reply).strip()
        is_only_reasoning = bool(reply.strip()) and not text
        is_truncated = reply_ids[-1] not in self.stop_token_ids
        return Generation(text, first_logits, is_only_reasoning, is_truncated, cache)

    def to_device(self, value: Any) -> Any:
        """Vectors are metadata, such as second_per_grid_ts, which half precision would round."""
        if not isinstance(value, Tensor):
            return value
        is_activation = value.is_floating_point() and value.ndim > 1
        return value.to(self.device, self.dtype if is_activation else None)

    @contextmanager
    def capture_vision_outputs(self, *, stop: bool = False) -> Iterator[dict[str, Any]]:
        """Yield a dict that receives the vision encoder's outputs, by modality, on exit.

        It stays empty if the encoder runs inside the model's forward pass.
        """
        outputs: dict[str, Any] = {}
        with capture_arguments(self.network, stop=stop) as arguments:
            yield outputs
        outputs.update(arguments.get(VISION_OUTPUTS_ARGUMENT) or {})


@contextmanager
def capture_arguments(module: nn.Module, *, stop: bool = False) -> Iterator[dict[str, Any]]:
    """Yield a dict that receives the keyword arguments of the first call of `module`.

    With `stop`, the block ends before that call.
    """
    captured: dict[str, Any] = {}

    def capture(module: object, arguments: object, keywords: Mapping[str, Any]) -> None:
        if not captured:
            captured.update(keywords)
        if stop:
            raise _ForwardInterrupt

    with module.register_forward_pre_hook(capture, with_kwargs=True), suppress(_ForwardInterrupt):
        yield captured


@contextmanager
def wrap_rejected_inputs() -> Iterator[None]:
    """A model rejects a partial or packed prompt by validating arguments, or by a shape error."""
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (ValueError, IndexError, RuntimeError) as error:
        raise UnsupportedPrefixError(Failure.from_exception(error).cause) from error
