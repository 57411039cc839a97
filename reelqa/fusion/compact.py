"""Multimodal compact bilinear pooling (Fukui et al., 2016)."""

from collections.abc import Sequence
from functools import reduce
from typing import ClassVar

import torch
from torch import Tensor, nn

from reelqa.fusion.layers import (
    PAPER_DROPOUT,
    Activation,
    OutputLayer,
    Preset,
    create_normaliser,
    resolve_dropout_rates,
)
from reelqa.util.errors import ReelqaError, require_positive


class CountSketch(nn.Module):
    """Adds each input, with a fixed random sign, into a fixed random bucket."""

    buckets: Tensor
    signs: Tensor

    def __init__(self, in_dim: int, hidden_dim: int) -> None:
        super().__init__()
        require_positive(hidden_dim=hidden_dim)
        self.hidden_dim = hidden_dim
        self.register_buffer("buckets", torch.randint(hidden_dim, (in_dim,)))
        self.register_buffer("signs", 2 * torch.randint(2, (in_dim,)) - 1)

    def forward(self, x: Tensor) -> Tensor:
        # On a GPU the summation order varies, unless deterministic algorithms are enabled.
        out = x.new_zeros(*x.shape[:-1], self.hidden_dim)
        return out.scatter_add_(-1, self.buckets.expand(x.shape), x * self.signs)


def _convolve_circularly(x: Tensor, y: Tensor) -> Tensor:
    spectrum = torch.fft.rfft(x) * torch.fft.rfft(y)
    return torch.fft.irfft(spectrum, n=x.shape[-1])


class CompactBilinear(nn.Module):
    """The count sketch of the outer product of two or more inputs. It has no parameters."""

    def __init__(self, dims: Sequence[int], hidden_dim: int, normalize: bool = False) -> None:
        super().__init__()
        self.hidden_dim = hidden_dim
        self.normalise = create_normaliser(normalize)
        self.sketches = nn.ModuleList(CountSketch(dim, hidden_dim) for dim in dims)

    def forward(self, *inputs: Tensor) -> Tensor:
        if len(inputs) != len(self.sketches):
            raise ReelqaError(f"this MCB takes {len(self.sketches)} inputs, not {len(inputs)}")
        # Half-precision FFTs need power-of-two lengths, and the product overflows float16.
        dtype = torch.promote_types(inputs[0].dtype, torch.float32)
        with torch.autocast(inputs[0].device.type, enabled=False):
            pairs = zip(self.sketches, inputs, strict=True)
            sketched = [sketch(x.to(dtype)) for sketch, x in pairs]
            return self.normalise(reduce(_convolve_circularly, sketched))


class MCB(nn.Module):
    """Compact bilinear pooling. `extra_dims` are the widths of any inputs after x and y."""

    paper_preset: ClassVar[Preset] = {"activation": "leaky_relu", "dropout": PAPER_DROPOUT}

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        out_dim: int,
        *,
        hidden_dim: int = 16000,
        extra_dims: Sequence[int] = (),
        normalize: bool = False,
        activation: Activation = "relu",
        dropout: float = 0,
        output_dropout: float | None = None,
    ) -> None:
        super().__init__()
        (output_rate,) = resolve_dropout_rates(dropout, output_dropout)
        self.pool = CompactBilinear((x_dim, y_dim, *extra_dims), hidden_dim, normalize)
        self.out = OutputLayer(hidden_dim, out_dim, activation, output_rate)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.out(self.pool(*inputs).to(self.out.weight.dtype))
