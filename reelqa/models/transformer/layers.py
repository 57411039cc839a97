"""The transformer model's layers. They work on sequences joined end to end, with no padding."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reelqa.fusion.layers import Dropout
from reelqa.models.base import Model
from reelqa.models.config import ModelConfig

HEAD_COUNT = 4
_FREQUENCY_COUNT = 8
_POSITION_STD = 0.02  # small, so that at first a row's content outweighs its position
_INITIAL_GAIN = 0.1
_MIN_RELATIVE_STD = 0.1  # of the mean spread, so that a nearly constant column is not amplified


class SequenceLayout:
    """Where each joined row lies in its sequence. Made on the host, so that a GPU never waits."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        mask = np.arange(lengths.max()) < lengths[:, None]
        sequence_indices, positions = np.nonzero(mask)

        def to_device(table: np.ndarray) -> Tensor:
            return torch.from_numpy(table).to(device, non_blocking=True)

        self.mask = to_device(mask)
        self.lengths = to_device(lengths)
        self.sequence_indices = to_device(sequence_indices)
        self.positions = to_device(positions)
        self.has_previous = to_device(positions > 0)
        self._remaining = to_device(lengths[sequence_indices] - 1 - positions)
        self._padded_indices = to_device(np.flatnonzero(mask))

    def pad(self, rows: Tensor) -> Tensor:
        """(total, width) rows as (sequences, longest, width)."""
        zeros = rows.new_zeros(self.mask.numel(), rows.shape[1])
        return zeros.index_copy_(0, self._padded_indices, rows).unflatten(0, self.mask.shape)

    def join(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._padded_indices)

    def sum(self, rows: Tensor) -> Tensor:
        zeros = rows.new_zeros(len(self.lengths), rows.shape[1])
        return zeros.index_add_(0, self.sequence_indices, rows)

    def mean(self, rows: Tensor) -> Tensor:
        return self.sum(rows) / self.lengths[:, None]

    def max(self, rows: Tensor) -> Tensor:
        lowest = rows.new_full((self.mask.numel(), rows.shape[1]), -torch.inf)
        padded = lowest.index_copy_(0, self._padded_indices, rows).unflatten(0, self.mask.shape)
        return padded.max(1).values

    def compute_progress(self) -> Tensor:
        """Return each row's position as a fraction of its sequence's length."""
        return self.positions / self.lengths[self.sequence_indices]

    def broadcast(self, vectors: Tensor) -> Tensor:
        """Repeat each sequence's vector for all of its rows."""
        return vectors.index_select(0, self.sequence_indices)

    def gather_window(self, rows: Tensor, dilation: int = 1) -> Tensor:
        """Each row between its two neighbours, (total, 3 * width), with zeros past either end."""
        previous = rows.roll(dilation, 0) * (self.positions >= dilation)[:, None]
        following = rows.roll(-dilation, 0) * (self._remaining >= dilation)[:, None]
        return torch.cat([previous, rows, following], 1)


class Standardiser(nn.Module):
    """Gives each column a mean of 0 and a spread near 1, as measured on the training data."""

    mean: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def fit(self, rows: Tensor) -> None:
        spread = rows.std(0, correction=0)
        spread = spread + _MIN_RELATIVE_STD * spread.mean()
        self.mean.copy_(rows.mean(0))
        self.spread.copy_(torch.where(spread > 0, spread, 1))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean).div_(self.spread)


class RowStandardiser(Standardiser):
    """First takes the root of features that are never negative, which have a few huge values."""

    is_rectified: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.register_buffer("is_rectified", torch.tensor(False))

    def fit(self, rows: Tensor) -> None:
        self.is_rectified.copy_(rows.min() >= 0)
        super().fit(self._compress_range(rows))

    def forward(self, rows: Tensor) -> Tensor:
        return super().forward(self._compress_range(rows))

    def _compress_range(self, rows: Tensor) -> Tensor:
        if not rows.is_cpu:  # reading the flag would make the host wait
            return torch.where(self.is_rectified, _compute_signed_root(rows), rows)
        return _compute_signed_root(rows) if self.is_rectified else rows


def _compute_signed_root(rows: Tensor) -> Tensor:
    """As x / sqrt|x|, because a CPU takes ten times as long over the square root of zero."""
    magnitudes = rows.abs().clamp_min_(torch.finfo(rows.dtype).tiny)
    return magnitudes.rsqrt_().mul_(rows)


class SinusoidalEmbedding(nn.Module):
    """Embeds a time or a position through sinusoids whose periods lie between two bounds."""

    rates: Tensor

    def __init__(self, width: int, min_period: float, max_period: float) -> None:
        super().__init__()
        rates = 2 * math.pi / np.geomspace(min_period, max_period, _FREQUENCY_COUNT)
        self.register_buffer("rates", torch.tensor(rates, dtype=torch.float32), persistent=False)
        self.project = nn.Linear(2 * _FREQUENCY_COUNT, width, bias=False)
        nn.init.normal_(self.project.weight, std=_POSITION_STD)

    def forward(self, times: Tensor) -> Tensor:
        angles = times[:, None] * self.rates
        return self.project(torch.cat([angles.sin(), angles.cos()], 1))


class EncoderLayer(nn.Module):
    """Self-attention, then a feed-forward step that also sees each row's two neighbours.

    The neighbours give it word pairs and changes between frames, which attention alone needs far
    more data to find.
    """

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = create_zero_linear(width, width)  # so that it blurs nothing at first
        self.window_norm = nn.LayerNorm(width)
        self.window = nn.Linear(3 * width, width)
        self.dropout = Dropout(dropout)

    def forward(self, rows: Tensor, layout: SequenceLayout) -> Tensor:
        rows = rows + self.dropout(self._attend(self.attention_norm(rows), layout))
        return rows + self.dropout(self._convolve(self.window_norm(rows), layout))

    def _attend(self, rows: Tensor, layout: SequenceLayout) -> Tensor:
        projected = layout.pad(self.attention_in(rows))
        queries, keys, values = projected.chunk(3, -1)
        return self.attention_out(layout.join(attend(queries, keys, values, layout.mask)))

    def _convolve(self, rows: Tensor, layout: SequenceLayout) -> Tensor:
        return functional.gelu(self.window(layout.gather_window(rows)))


def create_zero_linear(in_width: int, out_width: int) -> nn.Linear:
    layer = nn.Linear(in_width, out_width)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Multi-head attention on (sequences, steps, width) tensors. `mask` masks the keys."""
    mixed = functional.scaled_dot_product_attention(
        _split_heads(queries),
        _split_heads(keys),
        _split_heads(values),
        attn_mask=mask[:, None, None],
    )
    return mixed.transpose(1, 2).flatten(2)


def _split_heads(x: Tensor) -> Tensor:
    return x.unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)


class Concatenation(nn.Module):
    """Hands the scorer the terms that the TVQA model concatenates: y and x * y, beside x itself.

    The terms share the scorer's weights. A learned map of all three overfitted in trials.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.context_weights = nn.Parameter(torch.zeros(width))

    def forward(self, query: Tensor, context: Tensor) -> Tensor:
        return (query + self.context_weights) * context


class NormalisedOperator(nn.Module):
    """An operator whose inputs and output have a set scale.

    Operators' outputs start orders of magnitude apart. Left so, a comparison between them would
    measure how soon training corrects each one's scale.
    """

    def __init__(self, operator: nn.Module, width: int) -> None:
        super().__init__()
        self.operator = operator
        self.gain = nn.Parameter(torch.full((width,), _INITIAL_GAIN))

    def forward(self, query: Tensor, context: Tensor) -> Tensor:
        fused = self.operator(_normalize(query), _normalize(context))
        query_scale = query.norm(dim=-1, keepdim=True) / math.sqrt(query.shape[-1])
        return self.gain * query_scale * _normalize(fused)


def create_fusion(config: ModelConfig, width: int) -> nn.Module:
    if config.fusion in Model.plain_fusions:
        return Concatenation(width)
    return NormalisedOperator(config.operator(width, width, width), width)


def _normalize(x: Tensor) -> Tensor:
    return functional.layer_norm(x.float(), x.shape[-1:], eps=1e-8)
