"""Load a timm model, and wrap it to return a pooled vector and a feature map."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reelqa import accel
from reelqa.features import runtime
from reelqa.util.errors import ReelqaError


class _SkipRandomInit(TorchFunctionMode):
    """Skips random initialisation, which costs as much as extracting a short clip."""

    _INITIALIZERS = ("normal_", "uniform_", "kaiming_uniform_")

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in self._INITIALIZERS:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))


def load_timm_model(
    weights: Path,
    architecture: str,
    model_args: Mapping[str, Any],
    projection: int,
    size: Sequence[int],
) -> Any:
    """Load the model without its classifier, unless that is a projection of width `projection`."""
    with _SkipRandomInit():
        model: Any = timm.create_model(architecture, **{**model_args, "num_classes": projection})
    heads = model.pretrained_cfg.get("classifier") or ()
    prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    model_keys = model.state_dict().keys()
    state = {
        key: tensor
        for key, tensor in runtime.read_state_dict(weights).items()
        if key in model_keys or not key.startswith(prefixes)
    }
    runtime.load_strictly(model, state, weights, f"{architecture} (see --frames-model)")
    native_size = getattr(getattr(model, "patch_embed", None), "img_size", None)
    if native_size and tuple(native_size) != tuple(size) and hasattr(model, "set_input_size"):
        model.set_input_size(tuple(size))  # resamples the position embeddings
    accel.speed_up(model)
    return model.eval().requires_grad_(False)


@dataclass(frozen=True)
class GridView:
    """Converts an NCHW or NHWC map, or transformer tokens, to (n, rows, columns, width)."""

    prefix_tokens: int | None
    """None for a model whose features are a map."""
    token_grid: tuple[int, int] | None
    channels_last: bool

    def __call__(self, features: Tensor) -> Tensor:
        if self.prefix_tokens is None:
            return features if self.channels_last else features.permute(0, 2, 3, 1)
        if self.token_grid is None:
            raise AttributeError("the model's tokens do not form a fixed grid")
        return features[:, self.prefix_tokens :].unflatten(1, self.token_grid)


class PooledAndMap(nn.Module):
    """`layer` counts from 1, or backwards from -1. None selects the model's final output."""

    def __init__(self, model: Any, layer: int | None, pooling: str) -> None:
        super().__init__()
        self.model: Any = model
        self.layer = layer
        self.prefix_tokens = getattr(model, "num_prefix_tokens", None)
        self.grid_view = GridView(
            self.prefix_tokens,
            getattr(getattr(model, "patch_embed", None), "grid_size", None),
            getattr(model, "output_fmt", "") == "NHWC",
        )
        has_class_token = getattr(model, "cls_token", None) is not None
        if pooling == "cls" and not has_class_token:
            raise ReelqaError(
                "--frames-pooling cls requires a class token; use mean for this model"
            )
        if layer == 0 or (layer and not hasattr(model, "forward_intermediates")):
            raise ReelqaError(f"--frames-layer {layer} is not available for this timm model")
        if layer and pooling == "checkpoint":
            pooling = "cls" if has_class_token else "mean"
        self.pooling = pooling

    def forward(self, pixels: Tensor) -> Tensor:
        """Concatenate both outputs, flattened, since `accel.tune` verifies a single tensor."""
        pooled, features = self.split_outputs(pixels)
        return torch.cat([pooled, features.flatten(1)], 1)

    def split_outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        forward = self._forward_to_layer if self.layer else self.model.forward_features
        features = forward(pixels)
        if self.pooling == "checkpoint":
            return self.model.forward_head(features), features
        if self.pooling == "cls":
            return features[:, 0], features
        cells = self.grid_view(features).flatten(1, 2)
        return cells.amax(1) if self.pooling == "max" else cells.mean(1), features

    def _forward_to_layer(self, pixels: Tensor) -> Tensor:
        """Return one layer's output in the format of `forward_features`."""
        assert self.layer
        index = self.layer - 1 if self.layer > 0 else self.layer
        arguments = {"indices": [index], "intermediates_only": True}
        if not self.prefix_tokens:
            (feature_map,) = self.model.forward_intermediates(pixels, **arguments)
            if self.prefix_tokens == 0:
                return feature_map.flatten(2).transpose(1, 2)
            return feature_map.permute(0, 2, 3, 1) if self.grid_view.channels_last else feature_map
        ((patches, prefix),) = self.model.forward_intermediates(
            pixels, return_prefix_tokens=True, output_fmt="NLC", **arguments
        )
        return torch.cat([prefix, patches], 1)
