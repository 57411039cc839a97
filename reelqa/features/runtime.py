"""Device selection, strict checkpoint loading, resizing and batched inference for extractors."""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from reelqa.util.errors import ReelqaError, format_truncated_list

Network = Callable[[Any], Mapping[str, Tensor]]


def get_image_batch_size(device: torch.device) -> int:
    if device.type == "cuda":
        return 128
    # Small batches fit in the cache. Without AVX-512, Winograd pays off and needs 8 images.
    return 4 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


def stack_on_device(device: torch.device, tensors: Sequence[Tensor]) -> Tensor:
    """Stack in pinned memory, so that the copy to a GPU is asynchronous."""
    first = tensors[0]
    shape = (len(tensors), *first.shape)
    staging = torch.empty(shape, dtype=first.dtype, pin_memory=device.type == "cuda")
    torch.stack(list(tensors), out=staging)
    return staging.to(device, non_blocking=True)


def stack_windows(device: torch.device, windows: Sequence[Sequence[Tensor]]) -> Tensor:
    """Stack windows of frames into a (windows, frames, ...) tensor on `device`."""
    frames = [frame for window in windows for frame in window]
    return stack_on_device(device, frames).unflatten(0, (len(windows), -1))


def to_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors to the host as float32, with a single device synchronisation."""
    floats = {name: tensor.float() for name, tensor in tensors.items()}
    device_tensors = {name: tensor for name, tensor in floats.items() if not tensor.is_cpu}
    if device_tensors:
        joined = torch.cat([tensor.flatten() for tensor in device_tensors.values()]).cpu()
        parts = joined.split([tensor.numel() for tensor in device_tensors.values()])
        for (name, tensor), part in zip(device_tensors.items(), parts, strict=True):
            floats[name] = part.view(tensor.shape)
    return floats


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read a safetensors or torch checkpoint without running code from it."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ReelqaError(
            f"{path} contains objects other than tensors, and loading it could run code; "
            "convert it to safetensors"
        ) from error
    except Exception as error:  # the loaders' errors share no base class
        raise ReelqaError(f"{path} is not a checkpoint: {str(error).splitlines()[:1]}") from error
    for wrapper in ("state_dict", "model"):
        state = state.get(wrapper, state) if isinstance(state, Mapping) else state
    if not isinstance(state, Mapping):
        raise ReelqaError(f"{path} does not contain a state dict")
    return {key.removeprefix("module."): value for key, value in state.items()}


def load_strictly(
    network: nn.Module,
    state: Mapping[str, Tensor],
    path: Path,
    description: str,
    key_map: Mapping[str, str] | None = None,
) -> None:
    """Load `state`, which must have exactly the keys and shapes of `network`.

    `key_map` gives the file's key for each network key that differs. Errors name `description`.
    """
    network_shapes = _get_shapes(network.state_dict())
    file_keys = {key: (key_map or {}).get(key, key) for key in network_shapes}
    expected = {file_keys[key]: shape for key, shape in network_shapes.items()}
    actual = _get_shapes(state)
    problems = {
        "missing keys": [key for key in expected if key not in actual],
        "unexpected keys": [key for key in actual if key not in expected],
        "wrong shapes for": [
            f"{key} {actual[key]}, expected {shape}"
            for key, shape in expected.items()
            if actual.get(key, shape) != shape
        ],
    }
    if any(problems.values()):
        details = "; ".join(
            f"{kind} {format_truncated_list(keys, 3)}" for kind, keys in problems.items() if keys
        )
        raise ReelqaError(f"{path} is not a checkpoint of {description}: {details}")
    tensors = {key: state[name] for key, name in file_keys.items()}
    floats = {key: x.float() if x.is_floating_point() else x for key, x in tensors.items()}
    network.load_state_dict(floats, strict=False, assign=True)
    network.eval().requires_grad_(False)


def _get_shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    counters = "num_batches_tracked"  # unused in inference; absent, scalar or (1,)
    return {key: tuple(np.shape(x)) for key, x in tensors.items() if not key.endswith(counters)}


def resize(rgb: np.ndarray, size: Sequence[int]) -> Tensor:
    """(H, W, 3) uint8 -> (*size, 3) uint8, antialiased like Pillow's bilinear filter."""
    image = (
        torch.from_numpy(rgb).permute(2, 0, 1)[None].contiguous(memory_format=torch.channels_last)
    )
    resized = functional.interpolate(image, tuple(size), mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0)


def resize_and_crop(rgb: np.ndarray, size: Sequence[int], side: int) -> Tensor:
    """Return the centre crop of `resize(rgb, size)`, resizing little more than the crop."""
    top, left = ((length - side) // 2 for length in size)
    # Source and target columns align at the edges of equal strips, so whole strips can be skipped.
    # The filter extends past the crop by one source or target column.
    total_strips = math.gcd(rgb.shape[1], size[1])
    source_strip = rgb.shape[1] // total_strips
    strip = size[1] // total_strips
    margin = math.ceil(strip / source_strip)
    skipped = max(0, left - margin) // strip
    strip_count = total_strips - 2 * skipped
    centre = rgb[:, skipped * source_strip : (skipped + strip_count) * source_strip]
    left -= skipped * strip
    return resize(centre, (size[0], strip_count * strip))[top : top + side, left : left + side]


class FftDetector(TorchFunctionMode):
    """Records whether any `torch.fft` function is called within the block."""

    has_fft = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.has_fft |= getattr(function, "__name__", "").startswith("fft_")
        return function(*args, **(kwargs or {}))


class BatchRunner:
    """Runs a network in float16 on a GPU, halving the batch size when memory runs out.

    A batch with non-finite float16 outputs is run again in float32.
    """

    def __init__(self, device: torch.device) -> None:
        self.half = device.type == "cuda"
        self.max_batch_size: int | None = None

    def __call__(self, network: Network, items: Sequence[Any] | Tensor) -> dict[str, np.ndarray]:
        """Return the network's named outputs for all `items`, concatenated, as float32."""
        outputs = []
        offset = 0
        while offset < len(items):
            batch = items[offset : offset + (self.max_batch_size or len(items))]
            try:
                outputs.append(self._run(network, batch))
                offset += len(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.max_batch_size = len(batch) // 2
        return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}

    @torch.inference_mode()
    def _run(self, network: Network, batch: Any) -> dict[str, np.ndarray]:
        if self.half:
            with torch.autocast("cuda", torch.float16):
                arrays = _to_arrays(network(batch))
            if all(np.isfinite(array).all() for array in arrays.values()):
                return arrays
        return _to_arrays(network(batch))


def _to_arrays(outputs: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in to_host(outputs).items()}
