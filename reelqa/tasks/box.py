"""The grounding task: select the proposal box that a phrase describes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from reelqa.datasets import Question
from reelqa.datasets.question import Box, Seed
from reelqa.tasks.base import Task

_MIN_IOU = 0.5


def _compute_iou(boxes: ArrayLike, target: ArrayLike) -> np.ndarray:
    """Intersection over union of (..., 4) boxes with one box, all as x1, y1, x2, y2."""
    boxes = np.asarray(boxes, float)
    target = np.asarray(target, float)
    sides = np.minimum(boxes[..., 2:], target[2:]) - np.maximum(boxes[..., :2], target[:2])
    intersection = sides.clip(0).prod(-1)
    areas = [(box[..., 2:] - box[..., :2]).clip(0).prod(-1) for box in (boxes, target)]
    return intersection / np.maximum(areas[0] + areas[1] - intersection, 1e-12)


class BoxChoice(Task):
    name = "box"
    selects_region = True
    unanswerable_description = "with an answer outside the proposals"

    def target(self, question: Question, boxes: np.ndarray | None, seed: Seed) -> int:
        if boxes is None or not isinstance(question.answer, tuple):
            return -1
        ious = _compute_iou(boxes, question.answer)
        return int(ious.argmax()) if ious.max() >= _MIN_IOU else -1

    def prediction(self, output: float, boxes: np.ndarray | None) -> Box:
        assert boxes is not None
        return tuple(boxes[int(output)].tolist())

    def mark(self, question: Question, prediction: Any) -> float:
        assert isinstance(question.answer, tuple)
        return int(_compute_iou(prediction, question.answer) >= _MIN_IOU)
