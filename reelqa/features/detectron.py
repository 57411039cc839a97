"""`regions` and `concepts` from any detectron2 R-CNN, where detectron2 is installed."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import yaml

from reelqa import accel
from reelqa.features.deferred import runtime, torch
from reelqa.features.extractor import Resolved
from reelqa.features.regions import WEIGHTS_FLAG, Detections, Detector, DetectorInput, read_labels
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.util.errors import ReelqaError, require_positive
from reelqa.util.pickles import load_restricted_pickle

# Older checkpoints store these buffers, which detectron2 now derives from the config.
_DERIVED_KEYS = ("pixel_mean", "pixel_std", "cell_anchors")


class DetectronRegions(Detector):
    implied: ClassVar = {"concept_threshold": 0.5}

    @classmethod
    def resolve(
        cls,
        *,
        weights: str | None = None,
        config: str | None = None,
        labels: str | None = None,
        count: int = 20,
        concept_threshold: float = 0.5,
    ) -> Resolved:
        require_positive(count=count)
        if not (config and weights):
            raise ReelqaError(f"--detector detectron2 requires --regions-config and {WEIGHTS_FLAG}")
        if importlib.util.find_spec("detectron2") is None:
            raise ReelqaError(
                "--detector detectron2 requires detectron2; install it from conda-forge or source"
            )
        merged, objects = _read_config(config)
        if labels:
            objects = read_labels(Checkpoint(labels, "objects_vocab.txt"))
        settings = {
            "count": count,
            "config": merged,
            "objects": objects,
            "concept_threshold": concept_threshold,
        }
        return Resolved(fetch_weights(Checkpoint(weights), WEIGHTS_FLAG), settings)

    def __init__(
        self, weights: Path, *, config: dict[str, Any], objects: Sequence[str], **settings: Any
    ) -> None:
        from detectron2.config import CfgNode, get_cfg
        from detectron2.modeling import build_model

        device = accel.default_device()
        self.config = get_cfg()
        self.config.merge_from_other_cfg(CfgNode(config))
        class_count = self.config.MODEL.ROI_HEADS.NUM_CLASSES
        if len(objects) != class_count:
            raise ReelqaError(
                f"the detector has {class_count} classes, but --regions-labels lists {len(objects)}"
            )
        self.config.MODEL.DEVICE = device.type
        self.network = build_model(self.config)
        state = _read_state(weights)
        runtime.load_strictly(self.network, state, weights, "the model in --regions-config")
        self.network.to(device)
        with torch.inference_mode():
            maps = self.network.backbone(torch.zeros(1, 3, 64, 64, device=device))
            probe = self._compute_box_features(
                maps, torch.tensor([[0, 0, 32, 32.0]], device=device)
            )
        super().__init__(probe.shape[1], objects=objects, **settings)

    def prepare(self, rgb: np.ndarray) -> DetectorInput:
        from detectron2.data.transforms import ResizeShortestEdge

        options = self.config.INPUT
        image = rgb[..., ::-1] if options.FORMAT == "BGR" else rgb
        resizer = ResizeShortestEdge([options.MIN_SIZE_TEST] * 2, options.MAX_SIZE_TEST)
        resized = resizer.get_transform(image).apply_image(image).astype(np.float32)
        return DetectorInput(torch.from_numpy(resized).permute(2, 0, 1), (len(rgb), rgb.shape[1]))

    def detect(self, images: Sequence[DetectorInput]) -> Iterator[Detections]:
        return map(self._detect_one, images)

    def _detect_one(self, detector_input: DetectorInput) -> Detections:
        from detectron2.modeling import detector_postprocess

        with torch.inference_mode():
            images = self.network.preprocess_image([{"image": detector_input.pixels}])
            maps = self.network.backbone(images.tensor)
            proposals, _ = self.network.proposal_generator(images, maps)
            (candidates,), _ = self.network.roi_heads(images, maps, proposals)
            instances = candidates[: self.count]
            instances.features = self._compute_box_features(maps, instances.pred_boxes.tensor)
            for unused in {"pred_masks", "pred_keypoints"} & instances.get_fields().keys():
                instances.remove(unused)
            instances = detector_postprocess(instances, *detector_input.source_size).to("cpu")
        return Detections(
            instances.features,
            instances.pred_boxes.tensor,
            instances.pred_classes,
            instances.scores,
        )

    def _compute_box_features(
        self, maps: dict[str, torch.Tensor], boxes: torch.Tensor
    ) -> torch.Tensor:
        """Return the box head's features for each final box."""
        from detectron2.structures import Boxes

        heads = self.network.roi_heads
        inputs = [maps[name] for name in self.config.MODEL.ROI_HEADS.IN_FEATURES]
        if hasattr(heads, "res5"):
            features = heads.res5(heads.pooler(inputs, [Boxes(boxes)]))
        else:
            is_cascade = isinstance(heads.box_head, torch.nn.ModuleList)
            head = heads.box_head[-1] if is_cascade else heads.box_head
            features = head(heads.box_pooler(inputs, [Boxes(boxes)]))
        return features.mean((2, 3)) if features.ndim == 4 else features


def _read_config(path: str) -> tuple[dict[str, Any], list[str]]:
    """Return the config with its bases merged in, and its class names."""
    from detectron2.config import get_cfg
    from detectron2.data import MetadataCatalog

    try:
        config = get_cfg()
        config.merge_from_file(path, allow_unsafe=False)
    except Exception as error:  # YAML, yacs and the file system share no base class
        raise ReelqaError(f"{path} is not a detectron2 config: {error}") from error
    if config.MODEL.META_ARCHITECTURE != "GeneralizedRCNN":
        raise ReelqaError(f"{path} describes a {config.MODEL.META_ARCHITECTURE}, not an R-CNN")
    config.MODEL.WEIGHTS = config.MODEL.DEVICE = ""
    datasets = (*config.DATASETS.TEST, *config.DATASETS.TRAIN)
    names = MetadataCatalog.get(datasets[0]).get("thing_classes", []) if datasets else []
    return yaml.safe_load(config.dump()), list(names)


def _read_state(path: Path) -> dict[str, torch.Tensor]:
    state = _read_pickled_state(path) if path.suffix == ".pkl" else runtime.read_state_dict(path)
    return {key: x for key, x in state.items() if not any(name in key for name in _DERIVED_KEYS)}


def _read_pickled_state(path: Path) -> dict[str, torch.Tensor]:
    """Read the model zoo's format: a pickled dict of NumPy arrays."""
    content = load_restricted_pickle(path)
    try:
        return {key: torch.as_tensor(value) for key, value in content.get("model", content).items()}
    except (AttributeError, TypeError, RuntimeError) as error:
        raise ReelqaError(f"{path} does not contain a dict of arrays") from error
