"""`regions` and `concepts` from a transformers DETR: one query for each region."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from reelqa import accel
from reelqa.features.deferred import pretrained, runtime, torch, torchvision, transformers
from reelqa.features.extractor import Resolved
from reelqa.features.regions import (
    WEIGHTS_FLAG,
    Detections,
    Detector,
    DetectorInput,
    compute_scaled_size,
)
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.util.errors import ReelqaError, require_positive


class TransformersRegions(Detector):
    checkpoint = Checkpoint("facebook/detr-resnet-50", licence="Apache-2.0", parts=("images",))
    published: ClassVar = {"detr": checkpoint}
    implied: ClassVar = {"threshold": 0.5, "concept_threshold": 0.7}

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "detr"

    @classmethod
    def resolve(
        cls,
        *,
        weights: str | None = None,
        count: int = 20,
        short_side: int = 600,
        threshold: float = 0.5,
        concept_threshold: float = 0.7,
    ) -> Resolved:
        """Most of DETR's 100 queries match no object, so regions below `threshold` are dropped."""
        require_positive(count=count, short_side=short_side)
        fetched = fetch_weights(cls.checkpoint_named(weights), WEIGHTS_FLAG)
        config = fetched.read_config()
        if not cls.recognises(config):
            raise ReelqaError(f"{fetched.source} is a {config['model_type']}, not a DETR model")
        labels = config.get("id2label", {})
        settings = {
            "count": count,
            "short_side": short_side,
            "objects": [labels[label_id] for label_id in sorted(labels, key=int)],
            "threshold": threshold,
            "concept_threshold": concept_threshold,
        }
        return Resolved(fetched, settings)

    def __init__(
        self, weights: Path, *, short_side: int, threshold: float, **settings: Any
    ) -> None:
        network = pretrained.load_model(transformers.AutoModelForObjectDetection, weights)
        super().__init__(network.config.d_model, **settings)
        self.short_side = short_side
        self.threshold = threshold
        self.network = network.to(self.device)
        for stack in (network.model.encoder, network.model.decoder):
            stack.register_forward_pre_hook(_remove_attention_masks, with_kwargs=True)
        accel.tune_stages(network.model.backbone, self.device)
        processor = pretrained.load_pretrained(transformers.AutoImageProcessor, weights)
        self.mean = 255 * torch.tensor(processor.image_mean, device=self.device)[:, None, None]
        self.std = 255 * torch.tensor(processor.image_std, device=self.device)[:, None, None]

    def prepare(self, rgb: np.ndarray) -> DetectorInput:
        height, width, _ = rgb.shape
        resized = runtime.resize(rgb, compute_scaled_size((height, width), self.short_side))
        return DetectorInput(resized.permute(2, 0, 1), (height, width))

    def detect(self, images: Sequence[DetectorInput]) -> Iterator[Detections]:
        outputs = self.run(self._forward, [image.pixels for image in images])
        for index, image in enumerate(images):
            queries = {name: torch.from_numpy(batch[index]) for name, batch in outputs.items()}
            scores, classes = queries["logits"].softmax(1)[:, :-1].max(1)
            height, width = image.source_size
            corners = torchvision.ops.box_convert(queries["boxes"], "cxcywh", "xyxy").clamp(0, 1)
            boxes = corners * torch.tensor([width, height, width, height])
            keep = ~(scores < self.threshold)  # NaN is kept so that the store rejects it
            yield Detections(queries["values"][keep], boxes[keep], classes[keep], scores[keep])

    def _forward(self, images: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        pixels = (runtime.stack_on_device(self.device, images) - self.mean) / self.std
        output = self.network(pixels)
        return {
            "values": output.last_hidden_state,
            "boxes": output.pred_boxes,
            "logits": output.logits,
        }


def _remove_attention_masks(
    _module: object, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Images are never padded, and inspecting the masks would synchronise with the device."""
    masks = [name for name in keywords if name.endswith("attention_mask")]
    return arguments, keywords | dict.fromkeys(masks)
