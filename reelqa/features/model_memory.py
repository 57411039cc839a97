"""Select a generative model's precision and devices from its config, before its weights load."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from reelqa import accel
from reelqa.features import pretrained
from reelqa.features.hub import get_checkpoint_name
from reelqa.util.errors import ReelqaError
from reelqa.util.progress import format_bytes

_MEMORY_FACTOR = 1.2
"""A model's memory use as a multiple of its weights, allowing for activations and the cache."""
_SCALE_BITS = 0.25
"""The scales and zero points of a quantised matrix, for each weight."""


def read_checkpoint_dtype(directory: Path) -> torch.dtype | None:
    config = pretrained.load_pretrained(transformers.AutoConfig, directory)
    return config.dtype or config.get_text_config().dtype


def estimate_memory_bytes(directory: Path, precision: str) -> float:
    config = pretrained.load_pretrained(transformers.AutoConfig, directory)
    with pretrained.suppress_transformers_logging(), torch.device("meta"):
        network = transformers.AutoModelForImageTextToText.from_config(config)
    item_size = getattr(torch, precision).itemsize
    weight_bytes = network.num_parameters() * item_size
    if quantization := getattr(config, "quantization_config", None):
        # Quantisers leave the embeddings, and usually the vision encoder, in full precision.
        embeddings = network.get_input_embeddings().weight
        quantized_count = sum(
            weight.numel()
            for weight in network.get_decoder().parameters()
            if weight.ndim > 1 and weight is not embeddings
        )
        quantized_size = (_get_weight_bits(quantization) + _SCALE_BITS) / 8
        weight_bytes -= quantized_count * (item_size - quantized_size)
    return weight_bytes * _MEMORY_FACTOR


def _get_weight_bits(quantization: Mapping[str, Any]) -> int:
    """An unknown method counts as 4 bits, so that a model that may fit is not refused."""
    if "bits" in quantization:  # AWQ and GPTQ
        return quantization["bits"]
    for group in (quantization.get("config_groups") or {}).values():  # compressed-tensors
        if group.get("weights"):
            return group["weights"]["num_bits"]
    is_fp8 = "fp8" in quantization.get("quant_method", "")
    return 8 if is_fp8 or quantization.get("load_in_8bit") else 4


def get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    from distributed.system import MEMORY_LIMIT  # includes a container's or a SLURM job's limit

    return min(MEMORY_LIMIT, psutil.virtual_memory().available)


def _list_free_gpu_bytes() -> list[int]:
    gpu_count = torch.cuda.device_count()
    return [get_free_bytes(torch.device("cuda", index)) for index in range(gpu_count)]


def needs_several_gpus(directory: Path, precision: str) -> bool:
    """Whether this machine has several GPUs, and one of them cannot hold a copy of the model."""
    if torch.cuda.device_count() < 2:
        return False
    return estimate_memory_bytes(directory, precision) > min(_list_free_gpu_bytes())


def require_memory(directory: Path, precision: str, local_copy_count: int = 1) -> float:
    """Return the bytes that the model needs, or raise if this machine's devices lack them."""
    device = accel.default_device()
    copy_count = local_copy_count if device.type == "cpu" else 1
    required_bytes = copy_count * estimate_memory_bytes(directory, precision)
    if device.type == "cuda":
        free_bytes = sum(_list_free_gpu_bytes())
        location = "the GPU" if torch.cuda.device_count() == 1 else "all GPUs together"
    else:
        free_bytes = get_free_bytes(device)
        location = "the machine"
    if required_bytes <= free_bytes:
        return required_bytes
    remedies = ["a smaller model"]
    if precision == "float32":
        remedies.append("--precision bfloat16")
    if copy_count > 1:
        remedies.append(f"fewer --workers than {copy_count}")
    if device.type == "cuda":
        remedies.append("a process that sees more GPUs (--workers 0)")
    raise ReelqaError(
        f"{get_checkpoint_name(directory)} needs about {format_bytes(required_bytes)} of memory, "
        f"and {format_bytes(free_bytes)} is free on {location}; use {', or '.join(remedies)}"
    )


def select_device_options(directory: Path, precision: str) -> dict[str, Any]:
    """The options of `from_pretrained` that load onto the current GPU, or else across all GPUs."""
    required_bytes = require_memory(directory, precision)
    device = accel.default_device()
    if device.type != "cuda":
        return {}
    if required_bytes <= get_free_bytes(device):
        return {"device_map": {"": torch.cuda.current_device()}}
    # Every GPU keeps room for activations. With no "cpu" entry, nothing is offloaded to the host.
    limits = [int(free_bytes / _MEMORY_FACTOR) for free_bytes in _list_free_gpu_bytes()]
    return {"device_map": "balanced", "max_memory": dict(enumerate(limits))}
