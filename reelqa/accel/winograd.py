"""3x3 convolutions with a quarter of the multiplications (Lavin and Gray, 2016).

Each input tile is transformed to a basis in which convolution is an elementwise product, so the
layer becomes one matrix product per basis element. A 3x3x3 kernel's depth axis is not transformed.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reelqa.accel.dispatch import make_check_tensor, require_close
from reelqa.accel.matmul import linear, prepare_linear

# Interpolation points for each tile size, chosen for low rounding error: from 2e-6 to 6e-5.
_INTERPOLATION_POINTS = {
    4: (0, 1, -1, 0.5, -2),
    5: (0, 1, -1, 0.5, -0.5, 2),
    7: (0, 1, -1, 0.5, -0.5, 2, -2, 0.25),
}
_TYPICAL_ROWS = 256
_MIN_INPUTS = 128  # channels x kernel depth; below this the transforms outweigh the gain
_MIN_TILES = 60  # below this the larger weights outweigh the gain; 3-D tiles count twice


def supports(conv: nn.Conv2d | nn.Conv3d) -> bool:
    depth = math.prod(conv.kernel_size[:-2])
    return (
        set(conv.kernel_size) == {3}
        and {*conv.padding, *conv.stride, *conv.dilation, conv.groups} == {1}
        and conv.in_channels * depth >= _MIN_INPUTS
    )


def has_enough_tiles(x: Tensor) -> bool:
    tile_weight = 1 if x.ndim == 4 else 2
    return tile_weight * x[:, 0].numel() >= _MIN_TILES * _select_tile_size(x) ** 2


def check() -> None:
    x = make_check_tensor(1, 2, 6, 5)
    weight, bias = make_check_tensor(3, 2, 3, 3), make_check_tensor(3)
    require_close(Convolution(weight, bias)(x), functional.conv2d(x, weight, bias, padding=1))


class Convolution:
    """A 2-D or 3-D convolution of size 3, stride 1 and padding 1, on torch's order of axes."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._is_2d = weight.ndim == 4
        self._weight = weight[:, :, None] if self._is_2d else weight
        self._bias = bias
        self._convolutions_by_tile: dict[int, _TiledConvolution] = {}

    def __call__(self, x: Tensor) -> Tensor:
        tile = _select_tile_size(x)
        if tile not in self._convolutions_by_tile:
            self._convolutions_by_tile[tile] = _TiledConvolution(self._weight, tile)
        volume = x[:, :, None] if self._is_2d else x
        y = self._convolutions_by_tile[tile](volume.movedim(1, -1)) + self._bias
        return (y[:, 0] if self._is_2d else y).movedim(-1, 1)


def _select_tile_size(x: Tensor) -> int:
    """Return 4, except for the two common feature map sizes that it would pad heavily."""
    return {(7, 7): 7, (14, 14): 5}.get((x.shape[-2], x.shape[-1]), 4)


class _Transforms(NamedTuple):
    """The 2-D maps into and out of the basis, which has (tile + 2)² elements."""

    inputs: Tensor
    kernels: Tensor
    outputs: Tensor


@cache
def _build_transforms(tile: int) -> _Transforms:
    def evaluate(terms: int) -> np.ndarray:  # a polynomial at each point, and at infinity
        powers = np.vander(_INTERPOLATION_POINTS[tile], terms, increasing=True)
        return np.vstack([powers, np.eye(terms)[-1]])

    def expand_to_2d(matrix: np.ndarray) -> Tensor:
        return torch.tensor(np.kron(matrix, matrix), dtype=torch.float32)

    return _Transforms(
        inputs=expand_to_2d(np.linalg.inv(evaluate(tile + 2)).T),
        kernels=expand_to_2d(evaluate(3)),
        outputs=expand_to_2d(evaluate(tile).T),
    )


class _TiledConvolution:
    """The convolution for one size of tile, on (n, depth, height, width, channels)."""

    def __init__(self, weight: Tensor, tile: int) -> None:
        """`weight` is (out, in, 1 or 3, 3, 3)."""
        self.tile = tile
        self.kernel_depth = weight.shape[2]
        taps = weight.transpose(1, 2).reshape(-1, 9)
        self.products = [
            prepare_linear((taps @ element).view(len(weight), -1), _TYPICAL_ROWS)
            for element in _build_transforms(tile).kernels
        ]

    def __call__(self, x: Tensor) -> Tensor:
        batch_size, depth, height, width, channels = x.shape
        tile = self.tile
        transformed = self._transform_input(x)
        transformed = transformed.view(len(self.products), batch_size, depth, -1, channels)
        pairs = zip(self.products, transformed, strict=True)
        sums = torch.stack([multiply(self._stack_depth_windows(rows)) for multiply, rows in pairs])
        tile_rows = math.ceil(height / tile)
        tile_columns = math.ceil(width / tile)
        out = linear(_build_transforms(tile).outputs, sums.flatten(1).T)
        out = out.view(tile, tile, batch_size, depth, tile_rows, tile_columns, -1)
        out = out.permute(2, 3, 4, 0, 5, 1, 6)
        grid = out.reshape(batch_size, depth, tile_rows * tile, tile_columns * tile, -1)
        return grid[:, :, :height, :width]

    def _transform_input(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:4]
        tile = self.tile
        side = tile + 2
        transform = _build_transforms(tile).inputs
        if height == width == tile:  # the border of the only tile is all padding
            transform = transform.view(-1, side, side)[:, 1:-1, 1:-1].flatten(1)
            tiles = x.permute(2, 3, 0, 1, 4)
        else:
            padded = functional.pad(x, (0, 0, 1, 1 + -width % tile, 1, 1 + -height % tile))
            tiles = padded.unfold(2, side, tile).unfold(3, side, tile).permute(5, 6, 0, 1, 2, 3, 4)
        return linear(transform, tiles.reshape(transform.shape[1], -1).T)

    def _stack_depth_windows(self, x: Tensor) -> Tensor:
        """(n, depth, tiles, channels) -> rows that concatenate each window of the depth axis."""
        if self.kernel_depth > 1:
            x = functional.pad(x, (0, 0, 0, 0, 1, 1)).unfold(1, self.kernel_depth, 1).mT.flatten(-2)
        return x.flatten(0, 2)
