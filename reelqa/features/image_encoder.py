"""`frames` and `grid` from a transformers image encoder, such as SigLIP, CLIP, DINOv2 or ViT."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from reelqa.features.appearance import Pooling, Resize
from reelqa.features.deferred import pretrained, runtime, torch, transformers
from reelqa.features.extractor import Resolved, TorchExtractor
from reelqa.features.weights import Checkpoint, fetch_weights, is_joint
from reelqa.store import Layout
from reelqa.util.errors import ReelqaError, require_positive

SIGLIP = "google/siglip-base-patch16-224"
_KIND = "an image encoder"


class ImageEncoder(TorchExtractor):
    """An image-text model's rows are in its joint space, unless `layer` or `pooling` is set."""

    outputs = ("frames", "grid")
    checkpoint = Checkpoint(SIGLIP, licence="Apache-2.0", parts=("images",))
    only_for: ClassVar = {"pooling": "frames", "joint_space": "frames"}

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return "model_type" in config and "architecture" not in config

    @classmethod
    def resolve(
        cls,
        *,
        weights: str | None = None,
        resize: Resize = "checkpoint",
        size: int | None = None,
        layer: int | None = None,
        pooling: Pooling = "checkpoint",
    ) -> Resolved:
        require_positive(size=size)
        fetched = fetch_weights(cls.checkpoint_named(weights), "--frames-weights")
        settings: dict[str, Any] = {
            "resize": resize,
            "size": size,
            "layer": layer,
            "pooling": pooling,
        }
        if is_joint(fetched.read_config()) and layer is None and pooling == "checkpoint":
            settings["joint_space"] = fetched.sha256
        return Resolved(fetched, settings)

    def __init__(
        self,
        weights: Path,
        *,
        resize: Resize = "checkpoint",
        size: int | None = None,
        layer: int | None = None,
        pooling: Pooling = "checkpoint",
        joint_space: str | None = None,
    ) -> None:
        super().__init__()
        self.batch_rows = runtime.get_image_batch_size(self.device)
        self.layer = layer
        self.pooling = pooling
        self.network = _load_encoder(weights).to(self.device)
        if joint_space:
            self.details = pretrained.describe_joint_space(self.network, joint_space)
        self.encode = getattr(self.network, "get_image_features", self.network.forward)
        self.arguments = {"output_hidden_states": layer is not None}
        if size and pretrained.accepts_argument(self.encode, "interpolate_pos_encoding"):
            self.arguments["interpolate_pos_encoding"] = True
        self.config = getattr(self.network.config, "vision_config", self.network.config)
        with pretrained.wrap_model_kind_errors(weights, self.network, _KIND):
            self.processor = pretrained.load_pretrained(transformers.AutoImageProcessor, weights)
            self.resize_arguments = _get_resize_arguments(self.processor, resize, size)
            self.layouts = self._probe_layouts()

    def _probe_layouts(self) -> dict[str, Layout]:
        self.requested_outputs = self.outputs
        rgb = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
        outputs = self.compute([self.prepare(rgb)])
        return {output: Layout.dense(*rows.shape[1:]) for output, rows in outputs.items()}

    def prepare(self, rgb: np.ndarray) -> dict[str, torch.Tensor]:
        image = torch.from_numpy(rgb).permute(2, 0, 1)
        inputs = self.processor(
            image, input_data_format="channels_first", return_tensors="pt", **self.resize_arguments
        )
        return {name: batch[0] for name, batch in inputs.items()}

    def _forward(self, batch: Sequence[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        inputs = {
            name: runtime.stack_on_device(self.device, [image[name] for image in batch])
            for name in batch[0]
        }
        output = self.encode(**inputs, **self.arguments)
        features = self._select_layer(output)
        grid = self._to_grid(features, inputs["pixel_values"])
        rows = {"frames": self._pool(output, features, grid)}
        if "grid" in self.requested_outputs and grid is not None:
            rows["grid"] = grid
        return rows

    def _select_layer(self, output: Any) -> torch.Tensor:
        if self.layer is None:
            return output.last_hidden_state
        last = len(output.hidden_states) - 1  # index 0 is the input embedding
        if not 0 < abs(self.layer) <= last:
            raise ReelqaError(
                f"--frames-layer must be in 1..{last} or -{last}..-1, got {self.layer}"
            )
        return output.hidden_states[self.layer]

    def _to_grid(self, features: torch.Tensor, pixels: torch.Tensor) -> torch.Tensor | None:
        """Return (n, rows, columns, width), or None if the tokens do not form a fixed grid."""
        if features.ndim == 4:
            return features.permute(0, 2, 3, 1)
        patch = getattr(self.config, "patch_size", None)
        is_shuffled = hasattr(self.config, "mask_ratio")  # a masked autoencoder shuffles its tokens
        if pixels.ndim != 4 or not isinstance(patch, int) or is_shuffled:
            return None
        rows, columns = (side // patch for side in pixels.shape[2:])
        while rows * columns > features.shape[1]:  # each hierarchical stage halves both sides
            rows, columns = math.ceil(rows / 2), math.ceil(columns / 2)
        return features[:, -rows * columns :].unflatten(1, (rows, columns))

    def _pool(self, output: Any, features: torch.Tensor, grid: torch.Tensor | None) -> torch.Tensor:
        cells = features if grid is None else grid.flatten(1, 2)
        has_class_token = features.ndim == 3 and (grid is None or features.shape != cells.shape)
        pooling = self.pooling
        if pooling == "checkpoint":
            pooled = output.get("image_embeds", output.get("pooler_output"))
            if pooled is not None and self.layer is None:
                return pooled.flatten(1)
            pooling = "cls" if has_class_token else "mean"
        if pooling != "cls":
            return cells.amax(1) if pooling == "max" else cells.mean(1)
        if not has_class_token:
            raise ReelqaError(
                "--frames-pooling cls requires a class token; use mean for this model"
            )
        return features[:, 0]


def _load_encoder(directory: Path) -> Any:
    config = pretrained.load_pretrained(transformers.AutoConfig, directory)
    if config.is_encoder_decoder or hasattr(config, "tubelet_size"):
        raise pretrained.create_model_kind_error(directory, config, _KIND)
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0
    # AutoModel would drop the projection of a vision encoder that was saved separately.
    architecture = (config.architectures or [""])[0]
    model_class = transformers.AutoModel
    if architecture.endswith("VisionModelWithProjection"):
        model_class = getattr(transformers, architecture)
    network = pretrained.load_model(model_class, directory, config=config)
    if pretrained.has_joint_space(network):
        network.text_model = None
    elif hasattr(config, "text_config"):
        raise pretrained.create_model_kind_error(directory, config, _KIND)
    return network


def _get_resize_arguments(processor: Any, resize: Resize, side: int | None) -> dict[str, Any]:
    """Return the processor arguments for `resize` and `side`, keeping its resampling filter."""
    if resize == "checkpoint" and side is None:
        return {}
    default_size = {name: length for name, length in dict(processor.size).items() if length}
    is_cropping = bool(getattr(processor, "do_center_crop", False))
    final_size = dict(processor.crop_size) if is_cropping else default_size
    default_side = final_size.get("height") or final_size["shortest_edge"]
    side = side or default_side
    square = {"height": side, "width": side}
    if resize == "checkpoint":
        scaled = {
            name: round(length * side / default_side) for name, length in default_size.items()
        }
        return {"size": scaled, "crop_size": square}
    size = square if resize == "squash" else {"shortest_edge": side}
    return {"size": size, "do_center_crop": resize == "crop", "crop_size": square}
