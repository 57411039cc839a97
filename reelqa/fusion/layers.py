"""Layers that the operators share: activations, dropout, normalisation and the output layer."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelqa.accel import fast_path, linear
from reelqa.util.errors import ReelqaError, get_by_name

Activation = Literal["relu", "leaky_relu", "tanh", "none"] | None
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": partial(nn.LeakyReLU, 0.01),
    "tanh": nn.Tanh,
    "none": nn.Identity,
}
_EPSILON = 1e-12

Preset = dict[str, int | float | str]
"""An operator's options in "Trying Bilinear Pooling in Video-QA"."""
PAPER_DROPOUT = 0.2


def create_activation(name: Activation) -> nn.Module:
    return get_by_name(_ACTIVATIONS, name or "none", "activation")()


def resolve_dropout_rates(dropout: float, *overrides: float | None) -> list[float]:
    """Return `overrides`, with each None replaced by `dropout`."""
    return [dropout if rate is None else rate for rate in overrides]


class Dropout(nn.Module):
    """Consecutive dropouts at `rates`, drawn as a single mask with the same distribution."""

    def __init__(self, *rates: float) -> None:
        super().__init__()
        for rate in rates:
            if not 0 <= rate < 1:
                raise ReelqaError(f"a dropout rate must be in [0, 1), got {rate}")
        self.keep_probability = math.prod(1 - rate for rate in rates)

    def forward(self, x: Tensor, batch_shape: Sequence[int] | None = None) -> Tensor:
        """`x` is first broadcast to `batch_shape`, so that every copy gets a separate mask."""
        if not self.training or self.keep_probability == 1:
            return x
        if batch_shape is not None:
            x = x.expand(*batch_shape, -1)
        return _apply_dropout(x, self.keep_probability)


@fast_path("dropout")
def _apply_dropout(x: Tensor, keep_probability: float) -> Tensor:
    return functional.dropout(x, 1 - keep_probability)


def apply_signed_root_norm(z: Tensor) -> Tensor:
    """l2(sign(z) sqrt|z|) over the last axis, in at least float32, with finite gradients at 0."""
    upcast = z.to(torch.promote_types(z.dtype, torch.float32))
    return _compute_normalised_root(upcast, _EPSILON).to(z.dtype)


@fast_path("signed_root")
def _compute_normalised_root(z: Tensor, epsilon: float) -> Tensor:
    value = z.detach()
    root = value.sign() * value.abs().sqrt()
    # The true slope is unbounded near 0. This one is capped there, and is 0 at 0 itself.
    slope = (value != 0) / (2 * value.abs().clamp_min(epsilon).sqrt())
    root_with_slope = root + slope * (z - value)
    return functional.normalize(root_with_slope, dim=-1, eps=epsilon)


def create_normaliser(enabled: bool) -> Callable[[Tensor], Tensor]:
    return apply_signed_root_norm if enabled else nn.Identity()


class OutputLayer(nn.Linear):
    """The last layer of an operator, with its activation and dropout."""

    def __init__(self, hidden_dim: int, out_dim: int, activation: Activation, dropout: float):
        super().__init__(hidden_dim, out_dim)
        self.activation = create_activation(activation)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.activation(linear(x, self.weight, self.bias)))


def broadcast_batch_shape(x: Tensor, y: Tensor) -> torch.Size:
    return torch.broadcast_shapes(x.shape[:-1], y.shape[:-1])
