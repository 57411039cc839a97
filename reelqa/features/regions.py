"""The base class of detectors, which compute `regions` and `concepts` in one pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from reelqa.features.deferred import torch
from reelqa.features.extractor import TorchExtractor
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.store import Column, Layout, Rows, ragged_rows
from reelqa.util.errors import ReelqaError

WEIGHTS_FLAG = "--regions-weights"
_PHRASE_BYTES = 16


class DetectorInput(NamedTuple):
    pixels: torch.Tensor
    """(3, height, width)."""
    source_size: tuple[int, int]
    """The frame's height and width."""


class Detections(NamedTuple):
    """One frame's regions, in any order and number, on the host."""

    values: torch.Tensor
    """(n, width) features."""
    boxes: torch.Tensor
    """(n, 4) as x1, y1, x2, y2 in the source frame's pixels."""
    classes: torch.Tensor
    scores: torch.Tensor
    attributes: torch.Tensor | None = None
    attribute_scores: torch.Tensor | None = None


def compute_scaled_size(source_size: Sequence[int], short_side: int) -> tuple[int, int]:
    height, width = source_size
    long_side = max(1000, short_side * 5 // 3)  # 600 and 1000, or 800 and 1333, as published
    scale = min(short_side / min(height, width), long_side / max(height, width))
    return max(32, int(height * scale + 0.5)), max(32, int(width * scale + 0.5))


def read_labels(checkpoint: Checkpoint) -> list[str]:
    """Read one label per line, dropping synonyms after a comma."""
    path = Path(fetch_weights(checkpoint, "--regions-labels").path)
    try:
        lines = path.read_text("utf-8-sig").strip().splitlines()
    except UnicodeDecodeError as error:
        raise ReelqaError(f"{path} is not UTF-8 text: {error}") from error
    return [line.split(",")[0].strip().lower() for line in lines]


class Detector(TorchExtractor):
    """A subclass implements `prepare` and `detect`, and passes on the settings that all share.

    Concepts are the regions that score at least `concept_threshold`, and at least the top
    `min_concepts`. A phrase starts with the attribute if that scores above `attribute_threshold`.
    """

    outputs = ("regions", "concepts")
    only_for: ClassVar = dict.fromkeys(
        ("concept_threshold", "min_concepts", "attribute_threshold"), "concepts"
    )

    def __init__(
        self,
        width: int,
        count: int,
        objects: Sequence[str],
        concept_threshold: float,
        attributes: Sequence[str] = (),
        min_concepts: int = 0,
        attribute_threshold: float = 0,
    ) -> None:
        super().__init__()
        self.count = count
        self.objects = objects
        self.attributes = attributes
        self.concept_threshold = concept_threshold
        self.min_concepts = min_concepts
        self.attribute_threshold = attribute_threshold
        self.batch_rows = 8 if self.device.type == "cuda" else 1
        self.columns = {
            "values": Column("float16", (width,)),
            "boxes": Column("float32", (4,)),
            "classes": Column("int16"),
            "scores": Column("float32"),
        }
        if attributes:
            self.columns |= {"attributes": Column("int16"), "attribute_scores": Column("float32")}
        self.layouts = {"regions": Layout("ragged", self.columns), "concepts": Layout.strings()}
        region_bytes = sum(column.nbytes for column in self.columns.values())
        self.row_bytes = {"regions": count * region_bytes, "concepts": count * _PHRASE_BYTES}

    def detect(self, images: Sequence[DetectorInput]) -> Iterator[Detections]:
        """Yield the detections of each image. All images have the same size."""
        raise NotImplementedError

    def compute(self, batch: Sequence[DetectorInput]) -> dict[str, Any]:
        rows: list[Rows] = []
        for _, group in groupby(batch, key=lambda image: image.pixels.shape):
            rows += map(self._select_top_regions, self.detect(list(group)))
        return {"regions": ragged_rows(rows), "concepts": list(map(self._format_concepts, rows))}

    def _select_top_regions(self, detections: Detections) -> Rows:
        top_indices = detections.scores.argsort(descending=True, stable=True)[: self.count]
        return {name: getattr(detections, name)[top_indices].numpy() for name in self.columns}

    def _format_concepts(self, row: dict[str, np.ndarray]) -> str:
        phrases = []
        for rank, score in enumerate(row["scores"]):
            if score >= self.concept_threshold or rank < self.min_concepts:
                phrase = self.objects[row["classes"][rank]]
                if self.attributes and row["attribute_scores"][rank] > self.attribute_threshold:
                    phrase = f"{self.attributes[row['attributes'][rank]]} {phrase}"
                phrases.append(phrase)
        return ", ".join(phrases)
