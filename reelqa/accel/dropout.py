"""Dropout on a CPU, with masks from NumPy's 16-bit draws, which are much faster than torch's."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reelqa.accel.dispatch import make_check_tensor, require_same_gradients

_UINT16_RANGE = 2**16


def supports(x: Tensor, keep_probability: float) -> bool:
    return x.is_cpu


def run(x: Tensor, keep_probability: float) -> Tensor:
    seed = int(torch.randint(2**62, ()))  # torch's seed determines the mask
    return _apply_seeded_dropout(x, keep_probability, seed)


def check() -> None:
    x = make_check_tensor(4, 9).requires_grad_()
    actual = _apply_seeded_dropout(x, 0.5, seed=0)
    require_same_gradients(actual, 2 * x * (actual != 0), [x])


def _apply_seeded_dropout(x: Tensor, keep_probability: float, seed: int) -> Tensor:
    random_words = np.random.SFC64(seed).random_raw(math.ceil(x.numel() / 4))
    draws = random_words.view(np.uint16)[: x.numel()]
    threshold = min(max(1, round(keep_probability * _UINT16_RANGE)), _UINT16_RANGE - 1)
    mask = torch.from_numpy(draws < threshold).view(torch.uint8).view(x.shape)
    return _ScaledMask.apply(x, mask, _UINT16_RANGE / threshold)


class _ScaledMask(torch.autograd.Function):
    """Saves the mask as uint8 for the backward pass, a quarter of what torch's dropout saves."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.mask = mask
        ctx.scale = scale
        return mask.to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _ScaledMask.apply(grad, ctx.mask, ctx.scale), None, None
