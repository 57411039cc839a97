"""Size the forward passes of fine-tuning for the free memory, before any weights are loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from reelqa.features import pretrained
from reelqa.features.model_memory import estimate_memory_bytes, get_free_bytes
from reelqa.inference.zero_shot import PredictorSpec
from reelqa.util.errors import ReelqaError
from reelqa.util.progress import format_bytes

_MAX_GPU_PASS_TOKENS = 16_384
_FLOAT_BYTES = 4  # peft keeps each adapted layer's input in float32, whatever the model's dtype
_SAFETY_FACTOR = 1.3
_COPIES_OF_ADAPTER = 6  # the weights, their gradient, two moments, and two copies for validation
_COPIES_OF_LOGITS = 3  # with their softmax and its gradient
_LAYERS_DURING_RECOMPUTATION = 2


@dataclass(frozen=True)
class MemoryPlan:
    max_pass_tokens: int
    """The padded size up to which packs share a forward pass. 0 gives each pack its own."""
    uses_checkpointing: bool


def load_text_config(spec: PredictorSpec) -> Any:
    config = pretrained.load_pretrained(transformers.AutoConfig, Path(spec.weights.path))
    if config.is_encoder_decoder or getattr(config, "quantization_config", None):
        kind = "an encoder-decoder" if config.is_encoder_decoder else "a quantised"
        raise ReelqaError(f"{spec.weights.source} is {kind} model, which cannot be fine-tuned")
    return config.get_text_config()


def plan_memory(
    spec: PredictorSpec,
    device: torch.device,
    *,
    lora_rank: int,
    pack_length: int,
    reply_share: float,
    copy_count: int = 1,
) -> MemoryPlan:
    """Raise if the longest pack does not fit, even with gradient checkpointing.

    Args:
        pack_length: The tokens of the longest pack, its prefix included.
        reply_share: The fraction of a pack's tokens for which logits are computed.
        copy_count: The number of processes that share the memory of `device`.
    """
    config = load_text_config(spec)
    layer_count = config.num_hidden_layers
    hidden_size = config.hidden_size
    intermediate_size = getattr(config, "intermediate_size", 4 * hidden_size)
    if isinstance(intermediate_size, list):  # one for each layer
        intermediate_size = max(intermediate_size)
    adapter_size = layer_count * lora_rank * (11 * hidden_size + 3 * intermediate_size)
    fixed_bytes = estimate_memory_bytes(Path(spec.weights.path), spec.options.precision)
    fixed_bytes += _COPIES_OF_ADAPTER * _FLOAT_BYTES * adapter_size

    # The values that the backward pass needs for each token. Attention keeps its row of the mask.
    layer_size = 12 * hidden_size + 4 * intermediate_size + pack_length
    if getattr(config, "num_key_value_heads", None) == 1 and device.type == "cuda":
        layer_size += 2 * config.num_attention_heads * pack_length  # the unfused kernel's weights
    logit_size = _COPIES_OF_LOGITS * reply_share * config.vocab_size
    sizes_by_checkpointing = {
        False: layer_count * layer_size + logit_size,
        True: layer_count * hidden_size + _LAYERS_DURING_RECOMPUTATION * layer_size + logit_size,
    }
    free_bytes = get_free_bytes(device) / copy_count
    for uses_checkpointing, token_size in sizes_by_checkpointing.items():
        token_bytes = _SAFETY_FACTOR * _FLOAT_BYTES * token_size
        token_count = int((free_bytes - fixed_bytes) / token_bytes)
        if token_count >= pack_length:
            # On a CPU, larger passes are no faster and their padding costs time.
            max_pass_tokens = min(token_count, _MAX_GPU_PASS_TOKENS) if device.type == "cuda" else 0
            return MemoryPlan(max_pass_tokens, uses_checkpointing)

    remedies = ["a smaller --model"]
    if spec.options.precision == "float32":
        remedies.append("--precision bf16")
    if fixed_bytes < free_bytes:
        remedies.append("a lower --frame-count, --frame-size or --model-options pack_tokens")
    raise ReelqaError(
        f"fine-tuning {spec.weights.source} on sequences of {pack_length:,} tokens needs about "
        f"{format_bytes(fixed_bytes + pack_length * token_bytes)} of memory, and "
        f"{format_bytes(free_bytes)} is free on the {'GPU' if device.type == 'cuda' else 'machine'}"
        f"; use {', or '.join(remedies)}"
    )
