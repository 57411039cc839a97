"""The Visual Genome Faster R-CNN (Anderson et al., 2018): its layers and box operations."""

import math
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision import ops

from reelqa import accel

OBJECT_CLASS_COUNT = 1600
ATTRIBUTE_CLASS_COUNT = 400
FEATURE_WIDTH = 2048
ANCHOR_COUNT = 12
STRIDE = 16
GRID = 14
_BOXES_PER_CHUNK = 50  # amortises reading the weights, while activations still fit in the cache
_PRE_NMS_COUNT = 6000
_PROPOSAL_IOU = 0.7
_RANKED_IOUS = (0.5, 0.6, 0.7)
_CAFFE_IOU = 0.3
_CAFFE_MIN_COUNT = 10
_CAFFE_MAX_COUNT = 100


def _build_conv_norm(
    in_channels: int, out_channels: int, kernel: int, stride: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(out_channels)))


class _Bottleneck(nn.Module):
    """Unlike torchvision's bottleneck, it applies the stride in its first convolution."""

    def __init__(self, in_channels: int, inner: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _build_conv_norm(in_channels, inner, 1, stride)
        self.conv2 = _build_conv_norm(inner, inner, 3)
        self.conv3 = _build_conv_norm(inner, 4 * inner, 1)
        self.shortcut = (
            nn.Identity()
            if in_channels == 4 * inner
            else _build_conv_norm(in_channels, 4 * inner, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_spatial(*self.forward_pointwise(x))

    def forward_pointwise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the 1x1 convolutions, which process each cell independently."""
        return torch.relu(self.conv1(x)), self.shortcut(x)

    def forward_spatial(self, inner: Tensor, shortcut: Tensor) -> Tensor:
        return torch.relu(self.conv3(torch.relu(self.conv2(inner))) + shortcut)


class _PointwiseHead(nn.Module):
    def __init__(self, res5: nn.Sequential) -> None:
        super().__init__()
        self.first_block: Any = res5[0]

    def forward(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        return self.first_block.forward_pointwise(cells)


class _SpatialHead(nn.Module):
    def __init__(self, res5: nn.Sequential) -> None:
        super().__init__()
        self.first_block: Any = res5[0]
        self.remaining_blocks = res5[1:]

    def forward(self, inner: Tensor, shortcut: Tensor) -> Tensor:
        return self.remaining_blocks(self.first_block.forward_spatial(inner, shortcut))


def _build_stage(in_channels: int, inner: int, block_count: int, stride: int) -> nn.Sequential:
    blocks = (_Bottleneck(4 * inner, inner, 1) for _ in range(block_count - 1))
    return nn.Sequential(_Bottleneck(in_channels, inner, stride), *blocks)


class _ProposalHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1024, 512, 3, padding=1)
        self.objectness_logits = nn.Conv2d(512, ANCHOR_COUNT, 1)
        self.anchor_deltas = nn.Conv2d(512, 4 * ANCHOR_COUNT, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the anchors' logits followed by their four deltas each, along the channel axis."""
        x = torch.relu(self.conv(x))
        return torch.cat([self.objectness_logits(x), self.anchor_deltas(x)], 1)


class _BoxPredictor(nn.Module):
    """The last object class and the last attribute class are the background."""

    def __init__(self) -> None:
        super().__init__()
        self.cls_score = nn.Linear(FEATURE_WIDTH, OBJECT_CLASS_COUNT + 1)
        self.bbox_pred = nn.Linear(FEATURE_WIDTH, 4 * OBJECT_CLASS_COUNT)
        self.cls_embedding = nn.Embedding(OBJECT_CLASS_COUNT + 1, 256)
        self.fc_attr = nn.Linear(FEATURE_WIDTH + 256, 512)
        self.attr_score = nn.Linear(512, ATTRIBUTE_CLASS_COUNT + 1)

    def compute_attribute_logits(self, features: Tensor, class_logits: Tensor) -> Tensor:
        joined = torch.cat([features, self.cls_embedding(class_logits.argmax(1))], 1)
        return self.attr_score(self.fc_attr(joined).relu())

    def compute_deltas(self, features: Tensor, classes: Tensor) -> Tensor:
        """Compute only the deltas of each proposal's class, instead of all 1,600."""
        weight, bias = (
            p.unflatten(0, (OBJECT_CLASS_COUNT, 4))[classes] for p in self.bbox_pred.parameters()
        )
        return (weight * features[:, None]).sum(-1) + bias


class FasterRcnnLayers(nn.Module):
    """The published res5 has dilation 2 on a 14x14 grid, so it never mixes odd and even cells.

    Here it is undilated and runs on the grid's four interleaved 7x7 subgrids.
    """

    anchors: Tensor

    def __init__(self) -> None:
        super().__init__()
        pool = nn.MaxPool2d(3, 2, ceil_mode=True)
        stem = nn.Sequential(
            OrderedDict(conv1=_build_conv_norm(3, 64, 7, 2), relu=nn.ReLU(), pool=pool)
        )
        stages = {"res2": (64, 64, 3, 1), "res3": (256, 128, 4, 2), "res4": (512, 256, 23, 2)}
        self.backbone = nn.Sequential(
            OrderedDict(stem=stem, **{k: _build_stage(*v) for k, v in stages.items()})
        )
        self.rpn_head = _ProposalHead()
        self.res5 = _build_stage(1024, 512, 3, 1)
        self.box_predictor = _BoxPredictor()
        self.register_buffer("anchors", torch.empty(ANCHOR_COUNT, 4))

    def get_checkpoint_key_map(self) -> Mapping[str, str]:
        """Map each `state_dict` key to its key in the checkpoint."""
        key_map = {}
        for key in self.state_dict():
            name = re.sub(r"^(res5|box_predictor)", r"roi_heads.\1", key)
            name = re.sub(r"(conv\d|shortcut)\.conv\.", r"\1.", name)
            key_map[key] = name.replace("rpn_head", "proposal_generator.rpn_head")
        return key_map | {"anchors": "proposal_generator.anchor_generator.cell_anchors.0"}


class RegionHead:
    """Computes each box's 2048 features from a (channels, rows, columns) map."""

    def __init__(self, res5: nn.Sequential, device: torch.device) -> None:
        self.pointwise = accel.tune(_PointwiseHead(res5), device)
        self.spatial = accel.tune(_SpatialHead(res5), device)

    def __call__(self, feature_map: Tensor, boxes: Tensor) -> Tensor:
        if not len(boxes):
            return boxes.new_zeros(0, FEATURE_WIDTH)
        if feature_map.is_cpu:
            return self.compute_from_distinct_cells(feature_map, boxes)
        return self.compute_from_pooled_grids(feature_map, boxes)

    def compute_from_pooled_grids(self, feature_map: Tensor, boxes: Tensor) -> Tensor:
        pooled = ops.roi_pool(feature_map[None], [boxes], GRID, 1 / STRIDE).permute(0, 2, 3, 1)
        return _pool_subgrids(
            self.spatial(*self.pointwise(_split_subgrids(pooled).permute(0, 3, 1, 2)))
        )

    def compute_from_distinct_cells(self, feature_map: Tensor, boxes: Tensor) -> Tensor:
        """Boxes overlap and small boxes repeat cells, so run the 1x1 layers once per cell."""
        cells, lookup = pool_distinct_cells(feature_map, boxes, GRID, STRIDE)
        activations = [part[0, :, 0].T for part in self.pointwise(cells.T[None, :, None])]
        features = []
        for chunk in lookup.split(_BOXES_PER_CHUNK):
            rows = _split_subgrids(chunk[..., None]).flatten()
            shape = (-1, GRID // 2, GRID // 2)
            grids = [part.index_select(0, rows).unflatten(0, shape) for part in activations]
            features.append(
                _pool_subgrids(self.spatial(*(grid.permute(0, 3, 1, 2) for grid in grids)))
            )
        return torch.cat(features)


def _split_subgrids(grids: Tensor) -> Tensor:
    """(n, 14, 14, channels) -> (4n, 7, 7, channels)."""
    half = GRID // 2
    split = grids.unflatten(2, (half, 2)).unflatten(1, (half, 2))
    return split.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)


def _pool_subgrids(subgrids: Tensor) -> Tensor:
    return subgrids.permute(0, 2, 3, 1).reshape(-1, GRID * GRID, FEATURE_WIDTH).mean(1)


def pool_distinct_cells(
    feature_map: Tensor, boxes: Tensor, grid: int, stride: int
) -> tuple[Tensor, Tensor]:
    """Compute RoIPool with each distinct rectangle of the feature map pooled only once.

    Returns (cells, channels) values and (boxes, grid, grid) indices into them, which together equal
    `torchvision.ops.roi_pool` of the (channels, height, width) map.
    """
    _, height, width = feature_map.shape
    corners = (boxes / stride + 0.5).floor()
    tops, heights = _compute_bins(corners[:, 1], corners[:, 3], grid, height)
    lefts, widths = _compute_bins(corners[:, 0], corners[:, 2], grid, width)
    # Encode each rectangle as an integer with its shape in the high digits, to group equal shapes.
    shapes = heights[:, :, None] * (width + 1) + widths[:, None]
    origins = tops[:, :, None] * width + lefts[:, None]
    radix = (height + 1) * (width + 1)
    rectangles, lookup = (shapes * radix + origins).unique(return_inverse=True)
    shapes, counts = (rectangles // radix).unique_consecutive(return_counts=True)

    pixels = feature_map.flatten(1).T.contiguous()
    cells = pixels.new_zeros(len(rectangles), pixels.shape[1])  # an empty rectangle gives 0
    groups = (x.split(counts.tolist()) for x in (rectangles % radix, cells))
    for shape, group_origins, out in zip(shapes.tolist(), *groups, strict=True):
        row_count, column_count = divmod(shape, width + 1)
        for step in range(row_count * column_count):
            values = pixels.index_select(
                0, group_origins + step // column_count * width + step % column_count
            )
            torch.maximum(out if step else values, values, out=out)
    return cells, lookup


def _compute_bins(first: Tensor, last: Tensor, grid: int, limit: int) -> tuple[Tensor, Tensor]:
    """Return the start and length of each bin of each box along one axis."""
    edges = torch.arange(grid + 1) * ((last - first + 1).clamp_min(1) / grid)[:, None]
    starts = (edges[:, :-1].floor() + first[:, None]).clamp(0, limit).long()
    stops = (edges[:, 1:].ceil() + first[:, None]).clamp(0, limit).long()
    return starts, stops - starts


def apply_deltas(boxes: Tensor, deltas: Tensor, size: Sequence[int]) -> Tensor:
    """Apply regression deltas to (x1, y1, x2, y2) boxes, and clip them to (height, width)."""
    sides = boxes[..., 2:] - boxes[..., :2]
    centres = boxes[..., :2] + sides / 2 + deltas[..., :2] * sides
    halves = sides / 2 * deltas[..., 2:].clamp(max=math.log(1000 / 16)).exp()
    return ops.clip_boxes_to_image(torch.cat([centres - halves, centres + halves], -1), tuple(size))


def select_candidate_boxes(
    rpn_output: Tensor, anchors: Tensor, size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return each image's top boxes and logits from the RPN's (n, 60, rows, columns) output."""
    count, _, _, columns = rpn_output.shape
    channels_last = rpn_output.float().permute(0, 2, 3, 1)
    logits, deltas = channels_last.split([ANCHOR_COUNT, 4 * ANCHOR_COUNT], -1)
    logits = logits.flatten(1)
    logits, top_indices = logits.topk(min(_PRE_NMS_COUNT, logits.shape[1]))
    row = top_indices // ANCHOR_COUNT // columns
    column = top_indices // ANCHOR_COUNT % columns
    anchor_boxes = anchors[top_indices % ANCHOR_COUNT] + STRIDE * torch.stack(
        [column, row, column, row], -1
    )
    top_deltas = deltas.reshape(count, -1, 4).take_along_dim(top_indices[..., None], 1)
    return apply_deltas(anchor_boxes, top_deltas, size), logits


def select_proposals(boxes: Tensor, logits: Tensor, count: int) -> Tensor:
    """Return the indices of at most `count` of one image's score-sorted candidates."""
    nonempty = (boxes[:, 2:] > boxes[:, :2]).all(1).nonzero().squeeze(1)
    # NMS is greedy and quadratic, so try the top candidates first: the rest cannot change them.
    for candidates in (nonempty[: 4 * count], nonempty):
        keep = candidates[ops.nms(boxes[candidates], logits[candidates], _PROPOSAL_IOU)[:count]]
        if len(keep) == count:
            break
    return keep


def select_ranked(boxes: Tensor, scores: Tensor, count: int) -> Tensor:
    """Run class-agnostic NMS, raising the IoU threshold until `count` boxes remain."""
    for iou_threshold in _RANKED_IOUS:
        keep = ops.nms(boxes, scores, iou_threshold)
        if len(keep) >= count:
            break
    return keep[:count]


def select_as_caffe(
    boxes: Tensor, probabilities: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """Return each box's top score after per-class NMS, and the indices of 10 to 100 boxes."""
    inclusive = boxes + torch.tensor([0, 0, 1, 1])  # Caffe counts both edge pixels
    overlapping = ops.box_iou(inclusive, inclusive) > _CAFFE_IOU
    is_retained = _run_classwise_nms(overlapping.numpy(), probabilities.T.numpy())
    scores = (probabilities * torch.from_numpy(is_retained).T).amax(1)
    keep = (scores >= threshold).nonzero().squeeze(1)
    if not _CAFFE_MIN_COUNT <= len(keep) <= _CAFFE_MAX_COUNT:
        count = min(max(len(keep), _CAFFE_MIN_COUNT), _CAFFE_MAX_COUNT)
        keep = scores.argsort(descending=True, stable=True)[:count]
    return scores, keep


def _run_classwise_nms(overlapping: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Run greedy NMS on (classes, boxes) scores, vectorised over the classes."""
    is_retained = np.zeros(scores.shape, bool)
    suppressed = np.zeros(scores.shape, bool)
    classes = np.arange(len(scores))
    for box_of_class in np.argsort(-scores, axis=1, kind="stable").T:
        active = classes[~suppressed[classes, box_of_class]]
        is_retained[active, box_of_class[active]] = True
        suppressed[active] |= overlapping[box_of_class[active]]
    return is_retained
