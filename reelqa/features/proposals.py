"""`regions` for user-supplied boxes: a timm model's output on each crop."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reelqa.datasets.records import read_records
from reelqa.decode.images import is_image
from reelqa.features.appearance import Appearance, Pooling, Resize
from reelqa.features.deferred import torch
from reelqa.features.extractor import Extractor, Resolved
from reelqa.store import Column, Layout, Rows, ragged_rows
from reelqa.util.errors import ClipError, ReelqaError
from reelqa.util.files import hash_file

MAX_BOXES = 2000


class _Crops(NamedTuple):
    pixels: list[torch.Tensor]
    boxes: np.ndarray


class ProposalRegions(Extractor):
    outputs = ("regions",)
    checkpoint = Appearance.checkpoint
    published = Appearance.published
    implied = Appearance.implied
    batch_rows = 1

    @classmethod
    def resolve(
        cls,
        *,
        file: str | None = None,
        weights: str | None = None,
        model: str | None = None,
        resize: Resize = "squash",
        size: int | None = None,
        layer: int | None = None,
        pooling: Pooling = "checkpoint",
        recipe_model: str = "resnet152",
    ) -> Resolved:
        """`file` lists the boxes. The other options are those of `Appearance`."""
        if file is None:
            raise ReelqaError("--proposals must name a file of boxes")
        path = Path(file).absolute()
        read_proposals(path)
        network = Appearance.resolve(
            weights=weights,
            model=model,
            resize=resize,
            size=size,
            layer=layer,
            pooling=pooling,
            recipe_model=recipe_model,
        )
        boxes = {"proposals": hash_file(path)}
        settings = {**network.settings, **boxes}
        legacy_settings = {**(network.legacy_settings or network.settings), **boxes}
        return Resolved(network.weights, settings, {"file": str(path)}, legacy_settings)

    def __init__(self, weights: Path, *, file: str, proposals: str, **network: Any) -> None:
        """`proposals` is the hash of `file`, which makes it part of the feature's identity."""
        self.appearance = Appearance(weights, **network)
        self.boxes_by_image = read_proposals(Path(file))
        self.boxes: np.ndarray | None = None
        columns = {**self.appearance.layouts["frames"].columns, "boxes": Column("float32", (4,))}
        self.layouts = {"regions": Layout("ragged", columns)}
        mean_count = sum(map(len, self.boxes_by_image.values())) / len(self.boxes_by_image)
        box_bytes = sum(column.nbytes for column in columns.values())
        self.row_bytes = {"regions": round(mean_count * box_bytes)}

    def tune(self) -> None:
        self.appearance.tune()

    def for_clip(self, name: str) -> ProposalRegions:
        clip_extractor = copy.copy(self)
        clip_extractor.boxes = self.boxes_by_image.get(name)
        return clip_extractor

    def prepare(self, rgb: np.ndarray) -> _Crops:
        if self.boxes is None:
            raise ClipError("--proposals lists no boxes for this image")
        pixels = []
        for left, top, right, bottom in self.boxes.clip(0).tolist():
            crop = rgb[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
            if not crop.size:
                raise ClipError(f"the box {[left, top, right, bottom]} lies outside the image")
            pixels.append(self.appearance.prepare(crop))
        return _Crops(pixels, self.boxes)

    def compute(self, batch: Sequence[_Crops]) -> dict[str, Rows]:
        step = self.appearance.batch_rows
        rows = []
        for pixels, boxes in batch:
            groups = [pixels[start : start + step] for start in range(0, len(pixels), step)]
            values = [self.appearance.compute(group)["frames"] for group in groups]
            rows.append({"values": np.concatenate(values), "boxes": boxes})
        return {"regions": ragged_rows(rows)}


def read_proposals(path: Path) -> dict[str, np.ndarray]:
    """Each line is {"image": name, "boxes": [[x1, y1, x2, y2], ...]}, in upright pixels."""
    boxes_by_image = {}
    for record in read_records(path, ("image", "boxes")):
        name = record.text("image")
        if is_image(name):
            name = name.rpartition(".")[0]
        if name in boxes_by_image:
            raise record.error("image", f"{name} is listed twice")
        try:
            boxes = np.array(record.value("boxes"), np.float32)
        except (TypeError, ValueError):
            boxes = np.zeros(0, np.float32)
        if boxes.shape[1:] != (4,) or len(boxes) > MAX_BOXES or not np.isfinite(boxes).all():
            raise record.error("boxes", f"expected 1 to {MAX_BOXES:,} lists of x1, y1, x2, y2")
        if (boxes[:, 2:] <= boxes[:, :2]).any():
            raise record.error("boxes", "expected corners with x1 < x2 and y1 < y2, not sizes")
        boxes_by_image[name] = boxes
    return boxes_by_image
