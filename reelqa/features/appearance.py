"""`frames` and `grid` from a timm model: its pooled output and its feature map."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image

from reelqa import accel
from reelqa.features.deferred import runtime, timm, timm_layers, torch
from reelqa.features.extractor import Resolved, TorchExtractor
from reelqa.features.hub import Repository
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.store import Layout
from reelqa.util.errors import ReelqaError, format_truncated_list, require_positive

Resize = Literal["checkpoint", "squash", "crop"]
Pooling = Literal["checkpoint", "cls", "mean", "max"]

_FLAG = "--frames-weights"
_IMAGENET = {
    "input_size": [3, 224, 224],
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}


class Appearance(TorchExtractor):
    outputs = ("frames", "grid")
    published: ClassVar = {
        "resnet101": Checkpoint("timm/resnet101.tv_in1k", licence="BSD-3-Clause"),
        "resnet152": Checkpoint("timm/resnet152.tv_in1k", licence="BSD-3-Clause"),
        "resnet50": Checkpoint("timm/resnet50.a1_in1k", licence="Apache-2.0"),
        "vgg16": Checkpoint("timm/vgg16.tv_in1k", licence="BSD-3-Clause"),
    }
    checkpoint = published["resnet101"]
    implied: ClassVar = {"crop": None, "layer": None, "pooling": "checkpoint", "projection": 0}
    only_for: ClassVar = {"pooling": "frames"}

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return "architecture" in config or not config  # weight files and timm names have no config

    @classmethod
    def resolve(
        cls,
        *,
        weights: str | None = None,
        model: str | None = None,
        resize: Resize | None = None,
        size: int | None = None,
        layer: int | None = None,
        pooling: Pooling = "checkpoint",
        recipe_model: str | None = None,
        recipe_size: int | None = None,
    ) -> Resolved:
        """`recipe_model` is the default model, and the default architecture of a weights file.

        With `recipe_size`, frames are squashed, to that size if the model supports it.
        """
        require_positive(size=size)
        checkpoint = cls.checkpoint_named(weights or recipe_model)
        is_weights_file = Repository(checkpoint.source, _FLAG).is_one_file
        if is_weights_file and _is_timm_name(checkpoint.source):
            checkpoint = cls.checkpoint_named(_get_timm_repository(checkpoint.source))
            is_weights_file = False
        if model and not is_weights_file:
            raise ReelqaError(f"--frames-model {model} describes a checkpoint file; got {weights=}")
        fetched = fetch_weights(checkpoint, _FLAG)
        if is_weights_file:
            config = _build_file_config(model, recipe_model)
            is_recipe_model = model in (None, recipe_model)
        else:
            config = Repository(checkpoint.source, _FLAG, fetched.revision).load_config()
            is_recipe_model = checkpoint == cls.published.get(str(recipe_model))
        if "architecture" not in config:
            raise ReelqaError(f"{checkpoint.source} is neither a timm nor a transformers model")

        default_resize: Resize = "squash" if is_recipe_model or recipe_size else "checkpoint"
        settings = {
            **_get_base_settings(config, recipe_size),
            **({"size": [size, size]} if size else {}),
            "crop": _get_crop_arguments(config, resize or default_resize),
            "layer": layer,
            "pooling": pooling,
            "projection": _get_projection_width(config),
        }
        legacy_crop = _get_crop_arguments(config, resize or "squash")
        legacy_settings = {**settings, "crop": legacy_crop, "projection": 0}
        return Resolved(fetched, settings, legacy_settings=legacy_settings)

    def __init__(
        self,
        weights: Path,
        *,
        architecture: str,
        model_args: Mapping[str, Any],
        size: Sequence[int],
        mean: Sequence[float],
        std: Sequence[float],
        crop: Mapping[str, Any] | None = None,
        layer: int | None = None,
        pooling: Pooling = "checkpoint",
        projection: int = 0,
        grid: bool = False,  # unused, but present in the mcb recipe's stored settings
    ) -> None:
        super().__init__()
        self.size = size
        self.mean = 255 * torch.tensor(mean, device=self.device)
        self.std = 255 * torch.tensor(std, device=self.device)
        self.batch_rows = runtime.get_image_batch_size(self.device)
        self.transform = None
        if crop:
            height, width = size
            self.transform = timm.data.create_transform((3, height, width), normalize=False, **crop)

        model = timm_layers.load_timm_model(weights, architecture, model_args, projection, size)
        network = timm_layers.PooledAndMap(model, layer, pooling).to(self.device)
        try:
            pooled, features = network.split_outputs(torch.zeros(1, 3, *size, device=self.device))
        except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
            raise ReelqaError(
                f"{architecture} cannot run with --frames-size {size}, --frames-layer {layer} and "
                f"--frames-pooling {pooling}: {error}"
            ) from error
        self.width = pooled.shape[1]
        self.map_shape = features.shape[1:]
        self.to_grid = network.grid_view
        self.network: torch.nn.Module = network
        self.layouts = {"frames": Layout.dense(self.width)}
        with suppress(AttributeError, RuntimeError):  # some models' tokens form no grid
            self.layouts["grid"] = Layout.dense(*self.to_grid(features).shape[1:])

    def tune(self) -> None:
        """`accel.tune` verifies its rewrite on a probe, since timm's architectures vary widely."""
        probe = torch.randn(2, 3, *self.size, generator=torch.Generator().manual_seed(0))
        self.network = accel.tune(self.network, self.device, probe)

    def prepare(self, rgb: np.ndarray) -> torch.Tensor:
        """Return (height, width, 3) uint8 at the network's input size."""
        if self.transform is None:
            return runtime.resize(rgb, self.size)
        return self.transform(Image.fromarray(rgb)).permute(1, 2, 0)

    def _forward(self, batch: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        pixels = (runtime.stack_on_device(self.device, batch) - self.mean) / self.std
        output = self.network(pixels.permute(0, 3, 1, 2))
        rows = {"frames": output[:, : self.width]}
        if "grid" in self.requested_outputs:
            rows["grid"] = self.to_grid(output[:, self.width :].unflatten(1, self.map_shape))
        return rows


def _get_base_settings(config: Mapping[str, Any], recipe_size: int | None) -> dict[str, Any]:
    preprocessing = config.get("pretrained_cfg", config)
    settings = {
        "architecture": config["architecture"],
        "model_args": config.get("model_args", {}),
        "size": list(preprocessing["input_size"][1:]),
        "mean": list(preprocessing["mean"]),
        "std": list(preprocessing["std"]),
    }
    if recipe_size:
        settings["grid"] = True
        if not preprocessing.get("fixed_input_size"):
            settings["size"] = [recipe_size, recipe_size]
    return settings


def _get_crop_arguments(config: Mapping[str, Any], resize: Resize) -> dict[str, Any] | None:
    """Return the arguments of timm's transform, with timm's defaults, or None to squash."""
    if resize == "squash":
        return None
    preprocessing = config.get("pretrained_cfg", config)
    crop = {
        "crop_pct": preprocessing.get("crop_pct") or 0.875,
        "crop_mode": preprocessing.get("crop_mode") or "center",
        "interpolation": preprocessing.get("interpolation") or "bicubic",
    }
    return crop if resize == "checkpoint" else {**crop, "crop_pct": 1.0, "crop_mode": "center"}


def _get_projection_width(config: Mapping[str, Any]) -> int:
    """timm stores a CLIP encoder's projection as its classifier, unless ImageNet fine-tuned."""
    preprocessing = config.get("pretrained_cfg", config)
    name = f"{config['architecture']}.{preprocessing.get('tag')}"
    if "clip" not in name or re.search(r"in\d+k", name):
        return 0
    return config.get("num_classes", preprocessing.get("num_classes", 0))


def _is_timm_name(source: str) -> bool:
    return "/" not in source and not Path(source).expanduser().exists()


def _build_file_config(model: str | None, recipe_model: str | None) -> dict[str, Any]:
    if model is None:
        if recipe_model is None:
            raise ReelqaError("a weights file requires its timm architecture in --frames-model")
        return {"architecture": recipe_model, "pretrained_cfg": _IMAGENET}
    _require_one_preprocessing(model)
    preprocessing = vars(_get_timm_config(model))
    return {"architecture": model.partition(".")[0], "pretrained_cfg": preprocessing}


def _get_timm_config(name: str) -> Any:
    try:
        return timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        raise ReelqaError(f"{name} is neither a file nor a timm model; see {_FLAG}") from None


def _require_one_preprocessing(name: str) -> None:
    """A weights file records no normalisation, so all of the model's tags must agree on it."""
    tags = [] if "." in name else timm.list_pretrained(f"{name}.*")
    configs = map(_get_timm_config, tags)
    normalizations = {(tuple(config.mean), tuple(config.std)) for config in configs}
    if len(normalizations) > 1:
        raise ReelqaError(
            f"checkpoints of {name} differ in their mean and std; set --frames-model to the "
            f"matching tag: {format_truncated_list(tags, 20)}"
        )


def _get_timm_repository(name: str) -> str:
    repository = _get_timm_config(name).hf_hub_id
    if not repository:
        raise ReelqaError(f"timm publishes no weights for {name}")
    return repository
