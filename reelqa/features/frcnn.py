"""`regions` and `concepts` from the Visual Genome Faster R-CNN, on torchvision's operators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from reelqa import accel
from reelqa.features.deferred import frcnn_network, runtime, torch
from reelqa.features.extractor import Resolved
from reelqa.features.regions import (
    WEIGHTS_FLAG,
    Detections,
    Detector,
    DetectorInput,
    compute_scaled_size,
    read_labels,
)
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.util.errors import ReelqaError, require_positive

_BGR_MEAN = (102.9801, 115.9465, 122.7717)
_HEAD_DELTA_WEIGHTS = (10, 10, 5, 5)
_LABELS_URL = (
    "https://raw.githubusercontent.com/peteanderson80/bottom-up-attention/master/"
    "data/genome/1600-400-20/"
)
_LABEL_CHECKSUMS = {"objects": "d985096938db111f", "attributes": "19981b5a288f284c"}


class VisualGenomeRegions(Detector):
    checkpoint = Checkpoint("unc-nlp/frcnn-vg-finetuned", "pytorch_model.bin")
    published: ClassVar = {"frcnn": checkpoint}
    implied: ClassVar = {
        "proposals": 300,
        "threshold": 0.2,
        "concept_threshold": 0.4,
        "min_concepts": 10,
        "attribute_threshold": 0.1,
    }

    @classmethod
    def resolve(
        cls,
        *,
        weights: str | None = None,
        labels: str | None = None,
        count: int = 20,
        short_side: int = 600,
        selection: Literal["ranked", "caffe"] = "ranked",
        proposals: int = 300,
        threshold: float = 0.2,
        concept_threshold: float = 0.4,
        min_concepts: int = 10,
        attribute_threshold: float = 0.1,
    ) -> Resolved:
        """Thresholds default to the Caffe original's. `threshold` applies to `caffe` selection."""
        require_positive(count=count, short_side=short_side, proposals=proposals)
        errors = []
        try:
            fetched = fetch_weights(cls.checkpoint_named(weights), WEIGHTS_FLAG)
        except ReelqaError as error:
            errors.append(str(error))
        try:
            label_lists = {kind: _read_label_list(kind, labels) for kind in _LABEL_CHECKSUMS}
        except ReelqaError as error:
            errors.append(str(error))
        if errors:
            raise ReelqaError("\n".join(errors))
        settings = {
            "count": count,
            "short_side": short_side,
            "selection": selection,
            "proposals": proposals,
            "threshold": threshold,
            "concept_threshold": concept_threshold,
            "min_concepts": min_concepts,
            "attribute_threshold": attribute_threshold,
        }
        return Resolved(fetched, {**settings, **label_lists})

    def __init__(
        self,
        weights: Path,
        *,
        short_side: int,
        selection: str,
        proposals: int,
        threshold: float,
        **settings: Any,
    ) -> None:
        super().__init__(frcnn_network.FEATURE_WIDTH, **settings)
        counts = (len(self.objects), len(self.attributes))
        expected_counts = (frcnn_network.OBJECT_CLASS_COUNT, frcnn_network.ATTRIBUTE_CLASS_COUNT)
        if counts != expected_counts:
            raise ReelqaError(
                f"--regions-labels lists {counts[0]} objects and {counts[1]} attributes; "
                f"this detector has {expected_counts[0]} and {expected_counts[1]}"
            )
        self.short_side = short_side
        self.selection = selection
        self.proposal_count = proposals
        self.threshold = threshold

        with torch.device("meta"):
            layers = frcnn_network.FasterRcnnLayers()
        state = runtime.read_state_dict(weights)
        key_map = layers.get_checkpoint_key_map()
        runtime.load_strictly(layers, state, weights, "the Visual Genome Faster R-CNN", key_map)
        accel.speed_up(layers)
        self.backbone = accel.tune(layers.backbone, self.device)
        self.rpn_head = accel.tune(layers.rpn_head, self.device)
        self.head = frcnn_network.RegionHead(layers.res5, self.device)
        self.predictor = layers.box_predictor.to(self.device)
        self.anchors = layers.anchors.to(self.device)
        self.mean = torch.tensor(_BGR_MEAN, device=self.device)[:, None, None]
        self.delta_weights = torch.tensor(_HEAD_DELTA_WEIGHTS, device=self.device)

    def prepare(self, rgb: np.ndarray) -> DetectorInput:
        """Resizing must be in floating point, so it is deferred to the device."""
        height, width, _ = rgb.shape
        return DetectorInput(torch.from_numpy(rgb).permute(2, 0, 1), (height, width))

    def detect(self, images: Sequence[DetectorInput]) -> Iterator[Detections]:
        outputs = self.run(self._forward, images)
        counts = outputs.pop("counts").astype(int).tolist()
        del outputs["map_peaks"]
        by_image = {name: torch.from_numpy(array).split(counts) for name, array in outputs.items()}
        for index, image in enumerate(images):
            yield self._select({name: parts[index] for name, parts in by_image.items()}, image)

    def build_network_input(self, images: Sequence[DetectorInput]) -> torch.Tensor:
        """Return (n, 3, height, width) BGR, resized without antialiasing as in Caffe."""
        frames = [image.pixels.permute(1, 2, 0) for image in images]
        bgr = runtime.stack_on_device(self.device, frames).flip(-1).permute(0, 3, 1, 2).float()
        size = compute_scaled_size(images[0].source_size, self.short_side)
        return torch.nn.functional.interpolate(bgr, size, mode="bilinear") - self.mean

    def propose_regions(self, maps: torch.Tensor, size: Sequence[int]) -> list[torch.Tensor]:
        """Return each image's proposals. NMS runs on the host, after one synchronisation."""
        rpn_output = self.rpn_head(maps)
        boxes, logits = frcnn_network.select_candidate_boxes(rpn_output, self.anchors, size)
        on_host = runtime.to_host({"boxes": boxes, "logits": logits})
        proposals = []
        for boxes, logits in zip(on_host["boxes"], on_host["logits"], strict=True):
            keep = frcnn_network.select_proposals(boxes, logits, self.proposal_count)
            proposals.append(boxes[keep].to(self.device, non_blocking=True))
        return proposals

    def _forward(self, images: Sequence[DetectorInput]) -> dict[str, torch.Tensor]:
        """Return the concatenated proposals of all images, with the inputs to `_select`."""
        pixels = self.build_network_input(images)
        size = pixels.shape[2:]
        maps = self.backbone(pixels)
        by_image = self.propose_regions(maps, size)
        features = torch.cat(list(map(self.head, maps, by_image))).float()
        with torch.autocast(self.device.type, enabled=False):
            region_outputs = self.compute_region_features(torch.cat(by_image), features, size)
        return {
            **region_outputs,
            "counts": torch.tensor([len(boxes) for boxes in by_image]),
            # Exposes a float16 overflow in the backbone, which leaves no proposals, to the runner.
            "map_peaks": maps.flatten(1).amax(1),
        }

    def compute_region_features(
        self, proposals: torch.Tensor, features: torch.Tensor, size: Sequence[int]
    ) -> dict[str, torch.Tensor]:
        logits = self.predictor.cls_score(features)
        probabilities = logits.softmax(1)[:, :-1]
        classes = probabilities.argmax(1)
        deltas = self.predictor.compute_deltas(features, classes) / self.delta_weights
        attribute_logits = self.predictor.compute_attribute_logits(features, logits)
        attribute_scores, attributes = attribute_logits[:, :-1].softmax(1).max(1)
        return {
            "values": features,
            "proposals": proposals,
            "regressed": frcnn_network.apply_deltas(proposals, deltas, size),
            "probabilities": probabilities,
            "attributes": attributes,
            "attribute_scores": attribute_scores,
        }

    def _select(self, outputs: dict[str, torch.Tensor], image: DetectorInput) -> Detections:
        source_height, source_width = image.source_size
        height, width = compute_scaled_size(image.source_size, self.short_side)
        to_source = torch.tensor([source_width / width, source_height / height] * 2)
        probabilities = outputs["probabilities"]
        scores, classes = probabilities.max(1)
        if self.selection == "caffe":
            boxes = outputs["proposals"] * to_source
            scores, keep = frcnn_network.select_as_caffe(boxes, probabilities, self.threshold)
        else:
            boxes = outputs["regressed"] * to_source
            keep = frcnn_network.select_ranked(outputs["regressed"], scores, self.count)
        return Detections(
            outputs["values"][keep],
            boxes[keep],
            classes[keep],
            scores[keep],
            outputs["attributes"][keep].long(),
            outputs["attribute_scores"][keep],
        )


def _read_label_list(kind: str, directory: str | None) -> list[str]:
    file = f"{kind}_vocab.txt"
    if directory:
        return read_labels(Checkpoint(directory, file))
    return read_labels(Checkpoint(_LABELS_URL + file, file, "MIT", _LABEL_CHECKSUMS[kind]))
